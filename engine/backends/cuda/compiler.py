"""Compiles kernel sources with NVRTC. The results are kept on disk, in CuPy's folder."""

import os
from functools import cache
from pathlib import Path
from typing import Any

import cupy  # pyright: ignore[reportMissingImports]
from cuda.bindings import driver  # pyright: ignore[reportAttributeAccessIssue]

from .driver import checked
from .nvrtc import cached_cubin
from .sources import CUPY_OPTIONS, OWN_TARGETS, options_for, source_of

Defines = tuple[tuple[str, Any], ...]


def kernel(file: str, name: str, **defines: Any) -> int:
    """The CUfunction, on the current device."""
    return _function(cupy.cuda.Device().id, file, name, tuple(defines.items()))


@cache
def _function(device: int, file: str, name: str, defines: Defines) -> int:
    module = _module(device, file, defines)
    if file not in OWN_TARGETS:
        return module.get_function(name).kernel.ptr
    return int(checked(driver.cuModuleGetFunction(module, name.encode())))


@cache
def _module(device: int, file: str, defines: Defines) -> Any:
    source, options = source_of(file, dict(defines)), options_for(dict(defines))
    if file not in OWN_TARGETS:
        return cupy.RawModule(code=source, options=options)
    folder = Path(os.environ.get("CUPY_CACHE_DIR") or os.path.expanduser("~/.cupy/kernel_cache"))
    options = *options, *CUPY_OPTIONS, f"-arch=sm_{OWN_TARGETS[file]}"
    return checked(driver.cuModuleLoadData(cached_cubin(source, options, folder)))
