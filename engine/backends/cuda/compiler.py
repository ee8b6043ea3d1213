"""Compiles kernel sources with NVRTC. The results are kept on disk, in CuPy's folder."""

import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import cupy  # pyright: ignore[reportMissingImports]
from cuda.bindings import driver  # pyright: ignore[reportAttributeAccessIssue]

from ..host import default_threads
from .driver import checked
from .nvrtc import cached_cubin
from .sources import CUPY_OPTIONS, OWN_TARGETS, options_for, source_of

Defines = tuple[tuple[str, Any], ...]

_compiled: set["Kernel"] = set()  # without their names


class Kernel(NamedTuple):
    """It is compiled when it is first needed."""

    device: int
    file: str
    name: str
    defines: Defines

    @property
    def function(self) -> int:
        """The CUfunction."""
        return _function(*self)


def kernel(file: str, name: str, **defines: Any) -> Kernel:
    """For the current device."""
    return Kernel(cupy.cuda.Device().id, file, name, tuple(defines.items()))


def compile_together(kernels: Iterable[Kernel]) -> None:
    """Each takes about a second on a machine's first run, and a step may need twenty."""

    def load(one: Kernel) -> int:
        cupy.cuda.runtime.setDevice(one.device)
        return one.function

    if missing := {one._replace(name=""): one for one in kernels if one._replace(name="") not in _compiled}:
        with ThreadPoolExecutor(default_threads(), "compiler") as pool:
            list(pool.map(load, missing.values()))
        _compiled.update(missing)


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
