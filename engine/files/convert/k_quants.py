"""Encodes the K-quants, which the gguf package only decodes. k_quants.c finds the numbers, and this packs them."""

import ctypes
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np

from ...arrays import Bytes, Floats
from ...errors import ModelError
from ...graph.formats import Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, Field, WeightFormat


class _Grid(NamedTuple):
    """Mirrors the struct in k_quants.c."""

    group_values: int
    code_bits: int
    scale_bits: int
    has_minimums: bool


_GRIDS = {
    Q2_K: _Grid(16, 2, 4, True),
    Q3_K: _Grid(16, 3, 6, False),
    Q4_K: _Grid(32, 4, 6, True),
    Q5_K: _Grid(32, 5, 6, True),
    Q6_K: _Grid(16, 6, 8, False),
}
K_FORMATS = frozenset(_GRIDS)


def quantize_k(values: Floats, fmt: WeightFormat) -> Bytes:
    """[rows, values] to [rows, bytes]. The values must be within F16's range."""
    grid, blocks = _GRIDS[fmt], np.ascontiguousarray(values, np.float32).reshape(-1, fmt.block_values)
    factors = np.empty((len(blocks), 2), np.float32)
    scales, minimums = np.empty((2, len(blocks), fmt.block_values // grid.group_values), np.uint8)
    codes = np.empty(blocks.shape, np.uint8)
    arrays = np.array(grid, np.int32), blocks, factors, scales, minimums, codes
    _fit_blocks()(len(blocks), *(array.ctypes.data for array in arrays))
    fields = _fields(fmt, factors.astype("<f2").view(np.uint8), scales, minimums, codes)
    return np.hstack(fields).reshape(*values.shape[:-1], -1)


@cache
def _fit_blocks() -> Callable[..., None]:
    # Not a Python module, but named like one: the import system then finds it in an editable install too.
    spec = find_spec("._kernels_k_quants", __package__)
    if spec is None:
        raise ModelError("the K-quant encoder was not built: install Layerline with pip, or convert to Q8_0 or Q4_0")
    function = ctypes.CDLL(spec.origin).fit_blocks  # calls release the GIL
    function.restype, function.argtypes = None, [ctypes.c_int64, *[ctypes.c_void_p] * 6]
    return function


def _fields(fmt: WeightFormat, factors: Bytes, scales: Bytes, minimums: Bytes, codes: Bytes) -> list[Bytes]:
    """Each is [blocks, bytes], in file order. `factors` is two F16s, and negative scales are two's complement."""

    def code_bits(field: Field, lowest: int = 0) -> Bytes:
        return _packed(codes >> np.uint8(lowest), field.bits, field.run)

    fields = fmt.fields
    if fmt == Q2_K:
        return [scales | minimums << np.uint8(4), code_bits(fields[1]), factors]
    if fmt == Q3_K:
        biased = scales + np.uint8(32)
        split_scales = _packed(biased, 4, 8), _packed(biased >> np.uint8(4), 2, 4)
        return [code_bits(fields[0], 2), code_bits(fields[1]), *split_scales, factors[:, :2]]
    if fmt == Q6_K:
        return [code_bits(fields[0]), code_bits(fields[1], 4), scales, factors[:, :2]]
    # The first four scales and minimums have a byte each. Its spare bits hold the top two of one of the last four.
    first, last = (np.hstack([scales[:, half], minimums[:, half]]) for half in (slice(4), slice(4, 8)))
    fifth_bits = [code_bits(fields[1], 4)] if fmt == Q5_K else []
    return [
        factors,
        first | last >> np.uint8(4) << np.uint8(6),
        _packed(last, 4, 4),
        *fifth_bits,
        code_bits(fields[-1]),
    ]


def _packed(numbers: Bytes, bits: int, run: int) -> Bytes:
    """The lowest `bits` of each of [blocks, numbers], laid out as `Field` describes."""
    # Four bytes at a time: the mask leaves no bit that a shift could carry into the next byte.
    words = numbers.view(np.uint32).reshape(len(numbers), -1, 8 // bits, run // 4) & 0x01010101 * (2**bits - 1)
    packed = words[:, :, 0].copy()
    for part in range(1, 8 // bits):
        packed |= words[:, :, part] << part * bits
    return packed.reshape(len(numbers), -1).view(np.uint8)
