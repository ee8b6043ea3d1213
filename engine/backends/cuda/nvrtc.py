"""NVRTC, called directly. CuPy cannot compile for a target with instructions of its own, such as sm_90a."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from ctypes import CDLL, byref, c_char_p, c_int, c_size_t, c_void_p, create_string_buffer
from pathlib import Path

from ...errors import BackendError, ModelError

_CHECKSUM_BYTES = 32


class Nvrtc:
    def __init__(self, path: str) -> None:
        self._library = CDLL(path)

    @property
    def version(self) -> tuple[int, int]:
        major, minor = c_int(), c_int()
        self._library.nvrtcVersion(byref(major), byref(minor))
        return major.value, minor.value

    def compile(self, source: str, options: Sequence[str]) -> bytes:
        """Gives a cubin."""
        library, program = self._library, c_void_p()
        if library.nvrtcCreateProgram(byref(program), source.encode(), None, 0, None, None):
            raise MemoryError
        try:
            if library.nvrtcCompileProgram(program, len(options), (c_char_p * len(options))(*map(str.encode, options))):
                log = self._fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
                raise BackendError(f"a CUDA kernel did not compile ({' '.join(log.split())[:300]}): try --backend cpu")
            return self._fetch(program, "CUBIN")
        finally:
            library.nvrtcDestroyProgram(byref(program))

    def compile_once(self, source: str, options: Sequence[str], folder: Path) -> bytes:
        """Keeps the cubin in `folder` if it can, behind its SHA-256. A damaged one is compiled again."""
        path = folder / f"layerline-v1-{hashlib.sha256(repr((self.version, source, *options)).encode()).hexdigest()}"
        with suppress(OSError):
            stored = path.read_bytes()
            if stored[:_CHECKSUM_BYTES] == hashlib.sha256(stored[_CHECKSUM_BYTES:]).digest():
                return stored[_CHECKSUM_BYTES:]
        from ...files.gguf.writing import replacing

        image = self.compile(source, options)
        with suppress(ModelError), replacing(path) as scratch:
            scratch.write_bytes(hashlib.sha256(image).digest() + image)
        return image

    def _fetch(self, program: c_void_p, what: str) -> bytes:
        self._library[f"nvrtcGet{what}Size"](program, byref(size := c_size_t()))
        self._library[f"nvrtcGet{what}"](program, content := create_string_buffer(size.value))
        return content.raw
