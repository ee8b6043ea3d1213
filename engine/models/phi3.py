"""Phi-3, 3.5 and 4, whose FFN has its gate and up rows in one matrix."""

from ..graph.ops import Buffer, Gate, Matmul, Op
from .transformer import Transformer


class Phi3(Transformer):
    has_sliding_window = True

    def read_local_layers(self) -> list[bool]:
        return [self.window < self.trained_context] * self.layers

    def feed_forward(self, index: int) -> list[Op]:
        gated = Buffer("gated", self.count("feed_forward_length"))
        both = Buffer("fused_gate_and_up", 2 * gated.width)
        return [
            Matmul(self.normed, (self.projection(f"blk.{index}.ffn_up", self.width, both.width),), both),
            Gate(both, gated, self.activation),
            *self.add_back(index, "ffn_down", gated),
        ]
