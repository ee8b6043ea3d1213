"""CPU backends on other processors: the engine runs under qemu-user, and calls reach it through a pipe.

ARM needs what `.ci/cross-build` sets up. This file is also the program that runs under the emulator.
"""

import os
import pickle
import platform
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

from layerline.engine.backends import cpu, detect
from layerline.engine.errors import LayerlineError

_AARCH64 = Path(__file__).parents[2] / "build" / "aarch64"
# By the best backend that each can run.
PROCESSORS = {"avx": "SandyBridge", "neon": "cortex-a53", "neondot": "neoverse-n1", "generic": "Nehalem"}


def is_available(name):
    if name.startswith("neon"):
        return bool(shutil.which("qemu-aarch64")) and (_AARCH64 / "packages" / "layerline").exists()
    return bool(shutil.which("qemu-x86_64")) and platform.machine() == "x86_64"


class Emulator:
    def __init__(self, command, environment):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._process = subprocess.Popen(command, env=os.environ | environment, **pipes)

    def call(self, method, *arguments):
        pickle.dump((method, arguments), self._process.stdin)
        self._process.stdin.flush()
        try:
            result = pickle.load(self._process.stdout)
        except EOFError:
            raise AssertionError(f"the emulated process ended with {self._process.wait()}; -4 is SIGILL") from None
        if isinstance(result, LayerlineError):
            raise result
        return result


@cache
def emulator(name):
    options = "-cpu", PROCESSORS[name]
    if not name.startswith("neon"):
        return Emulator(["qemu-x86_64", *options, sys.executable, "-P", __file__], {})
    python = "-L", "/usr/aarch64-linux-gnu", _AARCH64 / "python/bin/python3.11", "-P", __file__
    return Emulator(["qemu-aarch64", *options, *python, _AARCH64 / "kernels"], {"PYTHONPATH": _AARCH64 / "packages"})


class EmulatedBackend:
    def __init__(self, emulator, pin, threads):
        self._emulator = emulator
        self._key, self.device = emulator.call("open", pin, threads)

    def supports(self, op):
        return True

    def compile(self, program, source, limits):
        pieces = {
            tensor: [(first, rows.copy()) for first, rows in source.read_rows(tensor)] for tensor in program.tensors
        }
        return _EmulatedExecutable(self._emulator, self._emulator.call("compile", self._key, program, pieces, limits))


class _EmulatedExecutable:
    def __init__(self, emulator, key):
        self._emulator, self._key = emulator, key

    def run(self, batch, hidden, segment=0):
        return self._emulator.call("run", self._key, batch, hidden, segment)

    def close(self):
        self._emulator.call("close", self._key)


class _Pieces(dict):
    read_rows = dict.__getitem__


class _Server:
    def __init__(self):
        self._things = []

    def open(self, pin, threads):
        backend, _ = detect.open_backend(detect.Choice(pin=pin, threads=threads))
        return self._keep(backend), backend.device

    def compile(self, key, program, pieces, limits):
        return self._keep(self._things[key].compile(program, _Pieces(pieces), limits))

    def run(self, key, *arguments):
        return self._things[key].run(*arguments)

    def close(self, key):
        self._things[key].close()

    def _keep(self, thing):
        self._things.append(thing)
        return len(self._things) - 1


if __name__ == "__main__":
    cpu.__path__ = [*sys.argv[1:], *cpu.__path__]
    server = _Server()
    while sys.stdin.buffer.peek():
        method, arguments = pickle.load(sys.stdin.buffer)
        try:
            result = getattr(server, method)(*arguments)
        except LayerlineError as error:
            result = error
        pickle.dump(result, sys.stdout.buffer)
        sys.stdout.buffer.flush()
