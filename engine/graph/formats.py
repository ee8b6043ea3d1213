"""Weight formats. A format is this record plus one unpack function in each backend's kernels."""

from dataclasses import dataclass
from typing import NamedTuple


class Field(NamedTuple):
    """A run of bytes in a block. Repacking moves it in pieces of `unit` bytes, the width that CPU kernels load.

    A field with `bits` holds that many bits of every value's code. Consecutive values take the lowest bits of `run`
    consecutive bytes, then the next bits of the same bytes, and so on until those bytes are full.
    """

    size: int
    unit: int
    bits: int = 0
    run: int = 0
    highest_first: bool = False


@dataclass(frozen=True)
class WeightFormat:
    name: str
    type_id: int  # ggml's number
    block_values: int
    fields: tuple[Field, ...]  # in file order
    held_as: "WeightFormat | None" = None  # what it becomes at load, if kernels do not read it as it is stored
    trailer_bytes: int = 0  # after a tensor's last block
    has_grid: bool = False  # its codes are indices into a table of 4 or 8 values each: see backends/grids.py

    @property
    def block_bytes(self) -> int:
        return sum(field.size for field in self.fields)

    def row_bytes(self, values: int) -> int:
        return values // self.block_values * self.block_bytes + self.trailer_bytes


def _codes(values: int, bits: int, run: int) -> Field:
    return Field(values * bits // 8, 4, bits, run)


_F16_SCALE = Field(2, 2)
_F16_SCALE_AND_OFFSET = Field(4, 2)
_K_SCALES = Field(16, 2)  # two F16 factors, then eight 6-bit scales and minimums
_NIBBLES = _codes(32, 4, 16)

F32 = WeightFormat("F32", 0, 1, (Field(4, 4),))
F16 = WeightFormat("F16", 1, 1, (Field(2, 2),))
BF16 = WeightFormat("BF16", 30, 1, (Field(2, 2),))
Q8_0 = WeightFormat("Q8_0", 8, 32, (_F16_SCALE, Field(32, 4)))
Q4_0 = WeightFormat("Q4_0", 2, 32, (_F16_SCALE, _NIBBLES))
Q4_1 = WeightFormat("Q4_1", 3, 32, (_F16_SCALE_AND_OFFSET, _NIBBLES))
Q5_0 = WeightFormat("Q5_0", 6, 32, (_F16_SCALE, _codes(32, 1, 1), _NIBBLES))
Q5_1 = WeightFormat("Q5_1", 7, 32, (_F16_SCALE_AND_OFFSET, _codes(32, 1, 1), _NIBBLES))
Q2_K = WeightFormat("Q2_K", 10, 256, (Field(16, 1), _codes(256, 2, 32), _F16_SCALE_AND_OFFSET))
Q3_K = WeightFormat("Q3_K", 11, 256, (_codes(256, 1, 32), _codes(256, 2, 32), Field(12, 1), _F16_SCALE))
Q4_K = WeightFormat("Q4_K", 12, 256, (_K_SCALES, _codes(256, 4, 32)))
Q5_K = WeightFormat("Q5_K", 13, 256, (_K_SCALES, _codes(256, 1, 32), _codes(256, 4, 32)))
Q6_K = WeightFormat("Q6_K", 14, 256, (_codes(256, 4, 64), _codes(256, 2, 32), Field(16, 1), _F16_SCALE))
IQ4_NL = WeightFormat("IQ4_NL", 20, 32, (_F16_SCALE, _NIBBLES))
IQ4_XS = WeightFormat("IQ4_XS", 23, 256, (Field(4, 2), Field(4, 1), _codes(256, 4, 16)))
MXFP4 = WeightFormat("MXFP4", 39, 32, (Field(1, 1), _NIBBLES))
NVFP4 = WeightFormat("NVFP4", 40, 64, (Field(4, 1), _codes(64, 4, 8)))
TQ1_0 = WeightFormat("TQ1_0", 34, 256, (Field(48, 4), Field(4, 4), _F16_SCALE))
TQ2_0 = WeightFormat("TQ2_0", 35, 256, (_codes(256, 2, 32), _F16_SCALE))
Q1_0 = WeightFormat("Q1_0", 41, 128, (_F16_SCALE, _codes(128, 1, 1)))


def _with_grid(name: str, type_id: int, *fields: Field) -> WeightFormat:
    return WeightFormat(name, type_id, 256, fields, has_grid=True)


IQ1_S = _with_grid("IQ1_S", 19, _F16_SCALE, Field(32, 1), Field(16, 2))
IQ1_M = _with_grid("IQ1_M", 29, Field(32, 1), Field(16, 2), Field(8, 2))
IQ2_XXS = _with_grid("IQ2_XXS", 16, _F16_SCALE, Field(64, 4))
IQ2_XS = _with_grid("IQ2_XS", 17, _F16_SCALE, Field(64, 2), Field(8, 1))
IQ2_S = _with_grid("IQ2_S", 22, _F16_SCALE, Field(32, 1), Field(32, 4), Field(8, 1), Field(8, 1))
IQ3_XXS = _with_grid("IQ3_XXS", 18, _F16_SCALE, Field(64, 2), Field(32, 4))
IQ3_S = _with_grid("IQ3_S", 21, _F16_SCALE, Field(64, 2), Field(8, 1), Field(32, 4), Field(4, 1))

# The trailer starts with the whole tensor's F32 scale. In memory, each block has a copy of it in front.
_I2_S_CODES = Field(32, 4, bits=2, run=32, highest_first=True)
_I2_S_HELD = WeightFormat("I2_S", 36, 128, (Field(4, 4), _I2_S_CODES))
I2_S = WeightFormat("I2_S", 36, 128, (_I2_S_CODES,), held_as=_I2_S_HELD, trailer_bytes=32)

ALL_FORMATS = (
    *(F32, F16, BF16, Q8_0, Q4_0, Q4_1, Q5_0, Q5_1, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K),
    *(IQ1_S, IQ1_M, IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, IQ4_NL, IQ4_XS),
    *(MXFP4, NVFP4, TQ1_0, TQ2_0, Q1_0, I2_S),
)
I32 = WeightFormat("I32", 26, 1, (Field(4, 4),))  # only for tables of experts' numbers, and has no kernels
FORMATS_BY_ID = {fmt.type_id: fmt for fmt in (*ALL_FORMATS, I32)}
# By the gguf package's names. I2_S is bitnet.cpp's own, and has none.
FORMATS = {fmt.name: fmt for fmt in ALL_FORMATS if fmt != I2_S}


def type_name(type_id: int) -> str:
    """The name of any ggml type, supported or not."""
    from gguf import GGMLQuantizationType

    return next((kind.name for kind in GGMLQuantizationType if kind == type_id), f"number {type_id}")
