"""Starts `layerline` by forking a process that has imported it already, which saves a second each time.

The result is a real process with its own sockets, environment and signals. Only start-up and the interpreter's shutdown
are skipped, so the tests of those use `subprocess`.
"""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys

_FORKS = multiprocessing.get_context("forkserver")
# None of these may read a test's environment variables on import, as huggingface_hub does.
_FORKS.set_forkserver_preload(
    [
        "pytest",  # the main module, which each child imports
        "gguf",
        "llguidance",
        "layerline.cli.main",
        "layerline.cli.local_cluster",
        "layerline.coordinator.http_server",
        "layerline.coordinator.security.vault",
        "layerline.engine.backends.cpu.backend",
        "layerline.worker.agent",
    ]
)


class Forked:
    """As much of `Popen` as the tests use, for `python -P -m MODULE ...` or `python -P SCRIPT ...`."""

    def __init__(self, command, stdin, stdout, stderr):
        """The streams are paths."""
        self.args = command
        self._process = _FORKS.Process(target=_run, args=(command[2:], dict(os.environ), stdin, stdout, stderr))
        self._process.start()
        self.pid = self._process.pid

    @staticmethod
    def can_run(command):
        """Benchmarks share these helpers, and start processes as users do."""
        return "PYTEST_VERSION" in os.environ and command[:2] == [sys.executable, "-P"] and command[2] != "-c"

    def poll(self):
        return self._process.exitcode

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.poll()

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _run(arguments, environment, *paths):
    os.environ.clear()
    os.environ.update(environment)
    for descriptor, (path, mode) in enumerate(zip(paths, "raa", strict=True)):
        with open(path, mode) as file:
            os.dup2(file.fileno(), descriptor)
    sys.stdin = sys.__stdin__ = open(0, closefd=False)  # noqa: SIM115
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__")
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
