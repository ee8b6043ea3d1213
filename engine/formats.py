"""Weight formats. A format is this record plus one unpack function in each backend's kernels."""

from dataclasses import dataclass
from typing import NamedTuple


class Field(NamedTuple):
    """A run of bytes in a block. Repacking moves it in pieces of `unit` bytes, the width that kernels load."""

    size: int
    unit: int


@dataclass(frozen=True)
class WeightFormat:
    name: str
    type_id: int  # ggml's number
    block_values: int
    fields: tuple[Field, ...]  # in file order

    @property
    def block_bytes(self) -> int:
        return sum(field.size for field in self.fields)

    def row_bytes(self, values: int) -> int:
        return values // self.block_values * self.block_bytes


_F16_SCALE = Field(2, 2)

F32 = WeightFormat("F32", 0, 1, (Field(4, 4),))
F16 = WeightFormat("F16", 1, 1, (Field(2, 2),))
BF16 = WeightFormat("BF16", 30, 1, (Field(2, 2),))
Q8_0 = WeightFormat("Q8_0", 8, 32, (_F16_SCALE, Field(32, 4)))
Q4_0 = WeightFormat("Q4_0", 2, 32, (_F16_SCALE, Field(16, 4)))

FORMATS = {fmt.name: fmt for fmt in (F32, F16, BF16, Q8_0, Q4_0)}
FORMATS_BY_ID = {fmt.type_id: fmt for fmt in FORMATS.values()}


def type_name(type_id: int) -> str:
    """The name of any ggml type, supported or not."""
    from gguf import GGMLQuantizationType

    return next((kind.name for kind in GGMLQuantizationType if kind == type_id), f"number {type_id}")
