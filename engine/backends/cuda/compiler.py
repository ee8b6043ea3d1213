"""Compiles kernel sources with NVRTC. CuPy keeps the results on disk."""

from functools import cache
from pathlib import Path
from typing import Any

import cupy  # pyright: ignore[reportMissingImports]

_KERNELS = Path(__file__).parent / "kernels"
_HEADERS = ("common.cuh", "formats.cuh")


def source_of(file: str) -> str:
    # Joined here, not #included, because CuPy's cache would not notice a change in an included file.
    return "".join(f'#line 1 "{name}"\n{(_KERNELS / name).read_text()}' for name in (*_HEADERS, file))


def options_for(defines: dict[str, Any]) -> tuple[str, ...]:
    return ("--std=c++17", *(f"-D{name}={value}" for name, value in defines.items()))


def kernel(file: str, name: str, **defines: Any) -> int:
    """The CUfunction, on the current device."""
    return _function(cupy.cuda.Device().id, file, name, tuple(defines.items())).ptr


@cache
def _function(device: int, file: str, name: str, defines: tuple[tuple[str, Any], ...]) -> Any:
    return _module(device, file, defines).get_function(name).kernel


@cache
def _module(device: int, file: str, defines: tuple[tuple[str, Any], ...]) -> Any:
    return cupy.RawModule(code=source_of(file), options=options_for(dict(defines)))
