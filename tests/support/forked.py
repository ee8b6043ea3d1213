"""Starts `layerline` by forking a process that has imported it already, which saves a second each time.

The result is a real process with its own sockets, environment and signals. Only start-up and the interpreter's shutdown
are skipped, so the tests of those use `subprocess`.
"""

import ctypes
import gc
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
        "cryptography.x509",
        "gguf",
        "llguidance",
        "ml_dtypes",  # its import takes most of a second
        "numpy.random",
        "layerline.cli.coordinating",
        "layerline.cli.flags.policy",
        "layerline.cli.main",
        "layerline.cli.local_cluster",
        "layerline.coordinator.http_server",
        "layerline.coordinator.security.vault",
        "layerline.engine.backends.cpu.backend",
        "layerline.worker.agent",
    ]
)


class Forked:
    """As much of `Popen` as the tests use, for `python -P -m MODULE ...` or `python -P SCRIPT ...`.

    Either may follow `ip netns exec NAME`.
    """

    def __init__(self, command, stdin, stdout, stderr, environment=None):
        """The streams are paths."""
        self.args = command
        arguments = *_parts(command), os.environ | (environment or {}), stdin, stdout, stderr
        self._process = _FORKS.Process(target=_run, args=arguments)
        self._process.start()
        self.pid = self._process.pid

    @staticmethod
    def can_run(command):
        """Benchmarks share these helpers, and start processes as users do."""
        _, command = _parts(command)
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


def enter_namespace(name):
    """Only this thread moves, and those that it starts."""
    with open(f"/run/netns/{name}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0


def _parts(command):
    return (command[3], command[4:]) if command[:3] == ["ip", "netns", "exec"] else (None, command)


def _run(namespace, command, environment, *paths):
    gc.freeze()  # a collection would write to each object of the server's, and so copy every page
    if namespace:
        enter_namespace(namespace)
    arguments = command[2:]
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
