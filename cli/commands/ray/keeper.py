"""The Ray actor that holds one worker process. It dies with that process, and so Ray restarts both."""

import os
import socket
import subprocess
import sys
import threading
import time

from ....proto.health import probe_health
from ....proto.net.addresses import Address

_WAIT = {"LAYERLINE_WAIT": "30"}  # for the coordinator, so that `ray up` can say that there is none
_RESTART_PAUSE_SECONDS = 2.0  # lets the reason be fetched, and keeps a worker that cannot start from spinning


class Keeper:
    def __init__(self, flags: list[str], token: str | None) -> None:
        self._settings, self._last_line, self._problem, self._is_stopping = (flags, token), "", "", False
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._health = Address(*free.getsockname())
        command = [sys.executable, "-P", "-m", "layerline.cli", "worker", *flags]
        self._worker = subprocess.Popen(
            [*command, "--ends-with-input", f"--health={self._health}"],
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            errors="replace",
            # A command line is there for all to read.
            env=_WAIT | os.environ | ({"LAYERLINE_TOKEN": token} if token else {}),
        )
        threading.Thread(target=self._watch, daemon=True).start()

    def runs_with(self, flags: list[str], token: str | None) -> bool:
        return self._settings == (flags, token)

    def outcome(self) -> str | None:
        """Empty if the worker has joined, the reason if it has ended, and None meanwhile."""
        return self._problem or ("" if probe_health(self._health) else None)

    def stop(self) -> None:
        self._is_stopping = True
        self._worker.terminate()
        self._worker.wait()

    def _watch(self) -> None:
        for line in self._worker.stderr or ():
            print(line, end="", file=sys.stderr, flush=True)  # into Ray's log
            self._last_line = line.strip()
        code = self._worker.wait()
        kind, _, reason = self._last_line.partition(": ")
        self._problem = reason if kind.lower() == "error" else f"it exited with code {code}: see Ray's logs"
        time.sleep(_RESTART_PAUSE_SECONDS)
        if not self._is_stopping:
            os._exit(1)
