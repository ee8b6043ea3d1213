"""Has each device timed once, in a child process, and keeps the results.

timings-v1/DIGEST.json has one outcome, under a digest of all that it depends on.
"""

import hashlib
import json
import logging
from contextlib import ExitStack, suppress
from dataclasses import asdict
from functools import cached_property
from importlib import metadata
from pathlib import Path

from filelock import FileLock

from ..errors import ModelError
from ..files.atomic import replacing
from .device import Device
from .isolated import ChildError, call_isolated
from .names import backend_kind
from .trial import Timing

log = logging.getLogger(__name__)

_FOLDER = "timings-v1"
_TRIAL = f"{__package__}.detect:run_trial"
_PATIENCE_SECONDS = 120  # it includes compiling the kernels

# A text says how the driver crashed, hung or failed. None is for a device that is full or does not open just now.
Outcome = Timing | str | None


class Timings:
    def __init__(self, cache_dir: Path, threads: int) -> None:
        self._folder, self._threads = cache_dir / _FOLDER, threads
        self._known: dict[str, Outcome] = {}

    def of(self, device: Device) -> Outcome:
        key = self._key(device)
        digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]
        if digest not in self._known:
            path = self._folder / f"{digest}.json"
            self._known[digest] = _read(path) or self._measure(device, key, path)
        outcome = self._known[digest]
        if isinstance(outcome, str):
            return f"its driver {outcome} when timed: update it, or delete {self._folder} to try again"
        return outcome

    def _key(self, device: Device) -> dict[str, object]:
        key = {name: getattr(device, name) for name in ("backend", "name", "uuid", "driver", "fast_paths", "left_out")}
        threads = self._threads if backend_kind(device.backend) == "cpu" else None
        return {**key, "threads": threads, "layerline": self._version}

    @cached_property
    def _version(self) -> str:
        return next((found.version for found in metadata.distributions(name="layerline")), "")

    def _measure(self, device: Device, key: dict[str, object], path: Path) -> Outcome:
        with ExitStack() as turn:
            with suppress(OSError):  # with a read-only cache, it is timed at each start
                self._folder.mkdir(parents=True, exist_ok=True)
                turn.enter_context(FileLock(self._folder / "lock"))  # workers that start together would slow each other
            if outcome := _read(path):
                return outcome
            without = f" without {' and '.join(device.left_out)}" if device.left_out else ""
            log.warning("Timing %s on %s%s, once", device.backend, device.name, without)  # so that `run` shows it
            try:
                result = call_isolated(_TRIAL, [asdict(device), self._threads], _PATIENCE_SECONDS)
                outcome = Timing(*result) if isinstance(result, list) else result
            except ChildError as error:
                outcome = str(error)
            if outcome:
                stored = {"trouble": outcome} if isinstance(outcome, str) else outcome._asdict()
                with suppress(ModelError), replacing(path) as scratch:
                    scratch.write_text(json.dumps(key | stored) + "\n")
            return outcome


def _read(path: Path) -> Outcome:
    with suppress(OSError, ValueError, TypeError, KeyError):  # a damaged file is measured again
        stored = json.loads(path.read_text())
        if "trouble" in stored:
            return str(stored["trouble"])
        timing = Timing(float(stored["prefill"]), float(stored["decode"]))
        return timing if all(0 < seconds < _PATIENCE_SECONDS for seconds in timing) else None
    return None
