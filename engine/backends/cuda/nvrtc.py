"""NVRTC, called directly. CuPy cannot compile for a target with instructions of its own, such as sm_90a."""

import hashlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from cuda.bindings import nvrtc  # pyright: ignore[reportAttributeAccessIssue]

from ...errors import BackendError, ModelError

_CHECKSUM_BYTES = 32


def compile_cubin(source: str, options: Sequence[str]) -> bytes:
    status, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    if status:
        raise MemoryError
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])[0]:
            nvrtc.nvrtcGetProgramLog(program, log := bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1]))
            reason = " ".join(log.rstrip(b"\0").decode(errors="replace").split())[:300]
            raise BackendError(f"a CUDA kernel did not compile ({reason}): try --backend cpu")
        nvrtc.nvrtcGetCUBIN(program, image := bytearray(nvrtc.nvrtcGetCUBINSize(program)[1]))
        return bytes(image)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def cached_cubin(source: str, options: Sequence[str], folder: Path) -> bytes:
    """Keeps the cubin in `folder` if it can, behind its SHA-256. A damaged one is compiled again."""
    version = nvrtc.nvrtcVersion()[1:]
    path = folder / f"layerline-v1-{hashlib.sha256(repr((version, source, *options)).encode()).hexdigest()}"
    with suppress(OSError):
        stored = path.read_bytes()
        if stored[:_CHECKSUM_BYTES] == hashlib.sha256(stored[_CHECKSUM_BYTES:]).digest():
            return stored[_CHECKSUM_BYTES:]
    from ...files.atomic import replacing

    image = compile_cubin(source, options)
    with suppress(ModelError), replacing(path) as scratch:
        scratch.write_bytes(hashlib.sha256(image).digest() + image)
    return image
