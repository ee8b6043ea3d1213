"""Probes a GPU driver in a child process, so that a driver that crashes or hangs takes nothing else with it."""

import json
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import asdict
from importlib import import_module

from .device import Device

_PATIENCE_SECONDS = 30


def probe_isolated(module: str, names: Sequence[str]) -> list[Device]:
    """`module` has a function `probe(names)`."""
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__, module, *names],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PATIENCE_SECONDS,
        )
    except subprocess.TimeoutExpired:
        trouble = f"hung for {_PATIENCE_SECONDS} s"
    else:
        if child.returncode == 0:
            return [Device(**fields) for fields in json.loads(child.stdout.splitlines()[-1])]
        trouble = f"crashed (exit code {child.returncode})"
    return [Device(names[0], 0, "the GPU", 0, f"its driver {trouble} when probed: install it again, or reboot")]


if __name__ == "__main__":
    print("\n" + json.dumps([asdict(device) for device in import_module(sys.argv[1]).probe(sys.argv[2:])]))
