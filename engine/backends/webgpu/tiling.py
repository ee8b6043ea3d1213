"""Repacks weights into tiles of 8 rows, so that neighbouring threads read neighbouring words.

A group is 32 values of a row. A tile has three planes, and is padded to 16 bytes:
    low codes    [group][vector][row] vectors of 16 bytes, or [group][row] if a group has fewer
    high codes   [group][row]
    factors      [block][row] the rest of a block's bytes, in the file's order
Codes of n bits take n words in a group. The four of quad q are in word q % n, at bit q // n * n of each byte.
"""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from ...arrays import Bytes
from ...graph.formats import FORMATS, Field, WeightFormat
from ...units import ceil_div, round_up

GROUP = 32
TILE_ROWS = 8

_NAMES = "F32 F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4"
SUPPORTED_FORMATS = tuple(FORMATS[name] for name in _NAMES.split())


@dataclass(frozen=True)
class Tiling:
    format: WeightFormat

    @property
    def is_dense(self) -> bool:
        return self.format.block_values == 1

    @property
    def has_offset(self) -> bool:
        return self.format.name in ("Q4_1", "Q5_1", "Q2_K", "Q4_K", "Q5_K")

    @property
    def has_two_scales(self) -> bool:
        """In a group."""
        return self.format.name in ("Q2_K", "Q3_K", "Q6_K")

    @property
    def block_groups(self) -> int:
        return ceil_div(self.format.block_values, GROUP)

    @cached_property
    def fields(self) -> tuple[Field, ...]:
        """Of a block of whole groups. Codes of 8 bits or more lie one after another."""
        if self.is_dense:
            return (Field(GROUP * self.format.block_bytes, 4, 8 * self.format.block_bytes),)
        *first, last = self.format.fields
        return *first, last._replace(bits=8) if self.format.name == "Q8_0" else last

    @cached_property
    def bits(self) -> tuple[int, int]:
        """(low, high)"""
        low, high, *_ = sorted((0, *(field.bits for field in self.fields)), reverse=True)
        return low, high

    @property
    def factor_bytes(self) -> int:
        return sum(field.size for field in self.fields if not field.bits)

    def row_bytes(self, columns: int) -> int:
        """As `repack` takes it: a dense row is padded to whole groups."""
        return self.format.row_bytes(round_up(columns, GROUP))

    def tile_bytes(self, columns: int) -> int:
        return round_up(TILE_ROWS * self.row_bytes(columns), 16)

    def repack(self, rows: Bytes) -> Bytes:
        """From [rows, row_bytes] to [tiles, tile_bytes]."""
        sizes, tiles = [field.size for field in self.fields], len(rows) // TILE_ROWS
        blocks = rows.reshape(-1, sum(sizes))
        parts = list(zip(self.fields, np.split(blocks, np.cumsum(sizes[:-1]), axis=1), strict=True))
        codes = sorted((part for part in parts if part[0].bits), key=lambda part: -part[0].bits)
        planes = [(_in_group_order(field, stored), min(16, 4 * field.bits)) for field, stored in codes]
        if self.factor_bytes:
            planes.append((np.hstack([stored for field, stored in parts if not field.bits]), self.factor_bytes))
        packed, start = np.zeros((tiles, round_up(TILE_ROWS * rows.shape[1], 16)), np.uint8), 0
        for plane, unit in planes:
            items = np.ascontiguousarray(plane).view(f"V{unit}").reshape(tiles, TILE_ROWS, -1)
            end = start + plane.size // tiles
            packed[:, start:end].view(items.dtype).reshape(tiles, -1, TILE_ROWS)[:] = items.swapaxes(1, 2)
            start = end
        return packed


@cache
def tiling_of(fmt: WeightFormat) -> Tiling:
    return Tiling(fmt)


def _in_group_order(field: Field, stored: Bytes) -> Bytes:
    """Of [blocks, field.size]. It moves four bytes at a time, where the runs allow it."""
    if field.bits >= 8 or field.run == 4 * field.bits:
        return stored
    units = np.ascontiguousarray(stored).view(np.uint8 if field.run % 4 else np.uint32)
    kind, slots = units.dtype.type, 8 // field.bits
    mask, first_bytes = (
        kind((2**field.bits - 1) * (256**units.itemsize // 255)),
        np.arange(0, field.size, units.itemsize),
    )
    ordered = np.zeros_like(units)
    for slot in range(slots):
        group, byte = np.divmod(first_bytes, 4 * field.bits)
        run, place = np.divmod(group * GROUP + slot * 4 * field.bits + byte, field.run)
        codes = units.take((run // slots * field.run + place) // units.itemsize, axis=1)
        codes >>= (run % slots * field.bits).astype(kind)
        codes &= mask
        codes <<= kind(slot * field.bits)
        ordered |= codes
    return ordered.view(np.uint8)
