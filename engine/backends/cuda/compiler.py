"""Compiles kernel sources with NVRTC. CuPy keeps the results on disk."""

from functools import cache
from typing import Any

import cupy  # pyright: ignore[reportMissingImports]

from .sources import options_for, source_of


def kernel(file: str, name: str, **defines: Any) -> int:
    """The CUfunction, on the current device."""
    return _function(cupy.cuda.Device().id, file, name, tuple(defines.items())).ptr


@cache
def _function(device: int, file: str, name: str, defines: tuple[tuple[str, Any], ...]) -> Any:
    return _module(device, file, defines).get_function(name).kernel


@cache
def _module(device: int, file: str, defines: tuple[tuple[str, Any], ...]) -> Any:
    return cupy.RawModule(code=source_of(file), options=options_for(dict(defines)))
