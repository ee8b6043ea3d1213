"""Compiles kernel sources with NVRTC. The results are kept on disk, in CuPy's folder."""

import os
from ctypes import byref, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import cupy  # pyright: ignore[reportMissingImports]
from cuda.pathfinder import load_nvidia_dynamic_lib  # pyright: ignore[reportMissingImports]

from .driver import call
from .nvrtc import Nvrtc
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
    call("cuModuleGetFunction", byref(function := c_void_p()), module, name.encode())
    return function.value or 0


@cache
def _module(device: int, file: str, defines: Defines) -> Any:
    source, options = source_of(file), options_for(dict(defines))
    if file not in OWN_TARGETS:
        return cupy.RawModule(code=source, options=options)
    folder = Path(os.environ.get("CUPY_CACHE_DIR") or os.path.expanduser("~/.cupy/kernel_cache"))
    options = *options, *CUPY_OPTIONS, f"-arch=sm_{OWN_TARGETS[file]}"
    image = Nvrtc(load_nvidia_dynamic_lib("nvrtc").abs_path).compile_once(source, options, folder)
    call("cuModuleLoadData", byref(module := c_void_p()), image)
    return module
