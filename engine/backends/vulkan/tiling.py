"""How a weight format's blocks divide into the planes of tiles.glsl."""

from functools import cache
from itertools import accumulate
from typing import NamedTuple

from ...graph.buffers import Buffer
from ...graph.formats import Q8_0, WeightFormat
from ...units import ceil_div, round_up

GROUP = 32
TILE_ROWS = 16


class Codes(NamedTuple):
    """repack.comp's Field."""

    start: int = 0
    bits: int = 0
    run: int = 0
    highest_first: bool = False


class Tiling(NamedTuple):
    type_id: int
    low: Codes
    high: Codes
    block_groups: int
    block_bytes: int

    @property
    def is_dense(self) -> bool:
        return self.low.bits > 8

    @property
    def factor_bytes(self) -> int:
        return self.block_bytes - self.block_groups * GROUP * (self.low.bits + self.high.bits) // 8

    @property
    def constants(self) -> tuple[tuple[int, int], ...]:
        """formats.glsl's."""
        return tuple(enumerate((self.type_id, self.low.bits, self.high.bits, self.block_groups, self.factor_bytes), 10))

    def tile_bytes(self, columns: int) -> int:
        return TILE_ROWS * ceil_div(columns, GROUP * self.block_groups) * self.block_bytes


def stride_of(buffer: Buffer) -> int:
    """The values in a row, with its padding."""
    return round_up(buffer.width, GROUP)


@cache
def tiling_of(fmt: WeightFormat) -> Tiling:
    if fmt.block_values == 1:
        return Tiling(fmt.type_id, Codes(0, 8 * fmt.block_bytes), Codes(), 1, GROUP * fmt.block_bytes)
    starts = list(accumulate((field.size for field in fmt.fields), initial=0))
    codes = [Codes(start, *field[2:]) for start, field in zip(starts, fmt.fields, strict=False) if field.bits]
    if fmt == Q8_0:
        codes = [Codes(fmt.fields[0].size, 8)]
    if fmt.has_grid:  # fields of one or two words a group make planes, as they are: runs of 4 move no bit
        sizes = (field.size for field in fmt.fields)
        codes = [Codes(start, size // GROUP, 4) for start, size in zip(starts, sizes, strict=False) if size >= GROUP]
    low, high, *_ = *sorted(codes, key=lambda field: -field.bits), Codes(), Codes()
    return Tiling(fmt.type_id, low, high, fmt.block_values // GROUP, fmt.block_bytes)
