"""Calls a GPU driver in a child process, so that a driver that crashes or hangs takes nothing else with it."""

import json
import pkgutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from .device import Device

_PATIENCE_SECONDS = 30


class ChildError(Exception):
    """Says that the child crashed or hung."""


def call_isolated(function: str, arguments: Sequence[object], patience: float) -> Any:
    """`function` is `module:name`. Its arguments and its result travel as JSON."""
    command = [sys.executable, "-P", "-m", __name__, function, json.dumps(arguments)]
    try:
        child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=patience)
    except subprocess.TimeoutExpired:
        raise ChildError(f"hung for {patience} s") from None
    # A driver may print too, even as the process ends.
    results = [line.removeprefix(b"result ") for line in child.stdout.splitlines() if line.startswith(b"result ")]
    if child.returncode or not results:
        raise ChildError(f"crashed (exit code {child.returncode})")
    return json.loads(results[-1])


def probe_isolated(module: str, names: Sequence[str]) -> list[Device]:
    """`module` has a function `probe(names)`."""
    try:
        return [Device.of(fields) for fields in call_isolated(f"{module}:probe", [names], _PATIENCE_SECONDS)]
    except ChildError as error:
        return [Device(names[0], 0, "the GPU", 0, f"its driver {error} when probed: install it again, or reboot")]


if __name__ == "__main__":
    print("\nresult " + json.dumps(pkgutil.resolve_name(sys.argv[1])(*json.loads(sys.argv[2])), default=asdict))
