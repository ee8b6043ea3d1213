"""BitNet: ternary weights, and a norm before each block's last projection. Two graphs go by the name."""

from ..graph.ops import Activation, Buffer, Op
from .transformer import Transformer

_SUB_NORMS = {"attn_output": "attn_sub_norm", "ffn_down": "ffn_sub_norm"}


class BitNet(Transformer):
    """As llama.cpp has it."""

    def add_back(self, index: int, name: str, x: Buffer) -> list[Op]:
        normed = Buffer(f"{x.name}_normed", x.width)
        return [self.norm(f"blk.{index}.{_SUB_NORMS[name]}", x, normed), *super().add_back(index, name, normed)]


class BitNet158(BitNet):
    """Microsoft's b1.58 2B-4T."""

    activation = Activation.SQUARED_RELU
