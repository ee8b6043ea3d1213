"""Kernel launches. They go through the driver, because CuPy cannot let one kernel overlap the one before it."""

import ctypes
from collections.abc import Sequence
from ctypes import Structure, c_float, c_int, c_void_p
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from cuda.bindings import driver  # pyright: ignore[reportAttributeAccessIssue]

from ...units import round_up
from .compiler import Kernel
from .driver import checked
from .tiling import SPAN

_USUAL_SHARED_BYTES = 40 << 10  # a kernel must ask for more than 48 KiB, with what it declares


class Layout(IntEnum):
    FLOATS = 0
    HALVES = 1
    FRAGMENTS = 2


class Epilogue(IntEnum):
    STORE = 0
    ACCUMULATE = 1
    ACTIVATED = 2
    GATED = 3  # plus an Activation


class BufferView(Structure):
    _fields_ = (
        ("data", c_void_p),
        ("width", c_int),
        ("layout", c_int),
        ("peaks", c_void_p),
        ("originals", c_void_p),
        ("spare", c_void_p),
    )

    def from_row(self, row: int) -> "BufferView":
        """Without the rows before it, and with no spare. For fragments, `row` is a multiple of 8."""
        width = round_up(self.width, SPAN) if self.layout == Layout.FRAGMENTS else self.width
        data = self.data + row * width * (4 if self.layout == Layout.FLOATS else 2)
        peaks, originals = self.peaks and self.peaks + 4 * row, self.originals and self.originals + 4 * row * self.width
        return BufferView(data, self.width, self.layout, peaks, originals)


class StepData(Structure):
    _fields_ = tuple(
        (name, c_void_p) for name in ("sizes", "rows", "output_rows", "first_rows", "query_tiles", "block_table")
    )


class Heads(Structure):
    _fields_ = (
        ("pages", c_void_p),
        ("qkv", c_void_p),
        ("heads", c_int),
        ("kv_heads", c_int),
        ("row_heads", c_int),
        ("sink_queries", c_void_p),
        ("sketches", c_void_p),
    )


class RopeData(Structure):
    _fields_ = (
        ("turns", c_void_p),
        ("axes", c_void_p),
        ("pairs", c_int),
        ("half_split", c_int),
        ("original_context", c_int),
        ("magnitude", c_float),
        ("temperature", c_float),
    )


class RowCacheData(Structure):
    _fields_ = (
        ("pages", c_void_p),
        ("block_table", c_void_p),
        *((name, c_int) for name in ("width", "block", "page_rows", "cache_groups")),
    )


class Router(Structure):
    _fields_ = (("scores", c_void_p), ("bias", c_void_p), ("table", c_void_p), ("scale", c_float))


class Affine(Structure):
    _fields_ = (("scales", c_void_p), ("biases", c_void_p))


class RmsNorm(Structure):
    _fields_ = (("weight", c_void_p), ("epsilon", c_float))


class MatrixData(Structure):
    _fields_ = (("weights", c_void_p), ("bias", c_void_p), ("rows", c_int), ("first_column", c_int), ("scale", c_float))


class ExpertsData(Structure):
    _fields_ = (
        ("weights", c_void_p),
        ("affine", Affine),
        ("layer_routes", c_void_p),
        *((name, c_int) for name in ("strips", "block_strips", "spans")),
    )


def address(array: Any | None) -> int | None:
    """For a field of a structure."""
    return None if array is None else array.data.ptr


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    grid: tuple[int, ...]
    threads: int
    arguments: Sequence[Any]  # ints, floats, ctypes values, CuPy arrays, or None for a null pointer
    shared_bytes: int = 0  # besides what the kernel declares
    is_early: bool = False  # it needs nothing from the work since the previous such launch, so it runs beside that

    def __call__(self, stream: int, overlap: bool = False) -> None:
        """With `overlap`, the kernel may start before the one ahead of it has ended (see common.cuh)."""
        values = [_as_ctype(argument) for argument in self.arguments]
        pointers = (c_void_p * len(values))(*map(ctypes.addressof, values))
        function, config = driver.CUfunction(self.kernel.function), driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = (*self.grid, 1, 1)[:3]
        config.blockDimX, config.blockDimY, config.blockDimZ = self.threads, 1, 1
        config.sharedMemBytes, config.hStream = self.shared_bytes, driver.CUstream(stream)
        if overlap:
            attribute = driver.CUlaunchAttribute()
            attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [attribute], 1
        if self.shared_bytes > _USUAL_SHARED_BYTES:
            limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(driver.cuFuncSetAttribute(function, limit, self.shared_bytes))
        checked(driver.cuLaunchKernelEx(config, function, ctypes.addressof(pointers), 0))


def _as_ctype(argument: Any) -> Any:
    if isinstance(argument, int):
        return c_int(argument)
    if isinstance(argument, float):
        return c_float(argument)
    if argument is None:
        return c_void_p()
    return argument if isinstance(argument, Structure | c_void_p) else c_void_p(argument.data.ptr)
