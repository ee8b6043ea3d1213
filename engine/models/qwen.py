"""Qwen2, Qwen2.5, Qwen3 and Qwen3-VL's text model, dense or with experts."""

from dataclasses import replace

from ..features import Features
from ..graph.ops import Function, Op, Pointwise
from ..graph.tensors import Header
from .rope_keys import read_axes
from .transformer import Transformer


class Qwen2(Transformer):
    """Its Q, K and V biases are found like any projection's."""


class Qwen3(Transformer):
    norms_heads = True


class Qwen3Vl(Qwen3):
    def __init__(self, header: Header, features: Features) -> None:
        super().__init__(header, features)
        if self.projector:
            self.rope = replace(self.rope, axes=read_axes(self, self.rope.dimensions // 2, (24, 20, 20)))

    def layer(self, index: int) -> list[Op]:
        """Deepstack: what the encoder's inner layers saw is added after the first layers."""
        start = (index + 1) * self.width
        if not self.image_rows or start >= self.image_rows.width:
            return super().layer(index)
        return [*super().layer(index), Pointwise(Function.ADD, self.image_rows, self.hidden, start, only_images=True)]
