"""The blocks of a vision transformer."""

from dataclasses import replace

import numpy as np

from ...arrays import Ints
from ...graph.formats import F32
from ...graph.ops import (
    ALL_AHEAD,
    Attention,
    Buffer,
    Function,
    KvCache,
    Matmul,
    Op,
    Pointwise,
    Projection,
    RopeAndCache,
)
from ...graph.rope import NO_ROPE, Rope
from ...graph.tensors import Header, Tensor
from ...units import round_up
from .derived import ZEROS, gathered_rows, gathered_values
from .projector import Projector

Y, X = 1, 2  # among a row's places

_HEAD_SIZE_STEP, _MAX_HEAD_SIZE = 16, 256


def axial_rope(head_size: int, base: float, first: int, second: int) -> Rope:
    """Half of the pairs turn by one axis, and half by the other."""
    return Rope(
        head_size, base, half_split=True, axes=(first,) * (head_size // 4) + (second,) * (head_size // 4), repeats=2
    )


class VisionTransformer(Projector):
    """Heads are padded with zeros to a size that attention takes, such as SigLIP's from 72 to 80."""

    def __init__(self, header: Header, text_width: int, image_tokens: int) -> None:
        super().__init__(header, text_width, image_tokens)
        self.layers, self.heads = self.count("block_count"), self.count("attention.head_count")
        self.kv_heads = self.count("attention.head_count_kv", self.heads)
        self.head_size = self.count("attention.head_dim", self.width // self.heads)
        is_sound = self.heads % self.kv_heads == self.head_size % 4 == 0 and self.head_size <= _MAX_HEAD_SIZE
        self.require(is_sound, f"it has {self.heads} heads of {self.head_size} values")
        self.require(not header.metadata.get("clip.use_silu"), "its activation is SiLU")
        self.rope, self.score_scale = NO_ROPE, self.head_size**-0.5
        # No layer reads another's keys, and none outlast a tile. So one cache does for all.
        self.cache = KvCache(0, self.kv_heads, round_up(self.head_size, _HEAD_SIZE_STEP))
        self.normed = Buffer("normed", self.width)
        self.qkv = Buffer("qkv", (self.heads + 2 * self.kv_heads) * self.cache.head_size)
        self.attended = Buffer("attended", self.heads * self.head_size)

    def layer(self, index: int) -> list[Op]:
        """With LayerNorms, and an FFN that has no gate."""
        prefix, hidden = f"v.blk.{index}.", self.hidden
        up, down = prefix + "ffn_up", prefix + "ffn_down"
        columns, rows = self.tensor(f"{up}.weight", None, None).shape[:2]
        if columns != self.width:  # older converters swapped the two names
            up, down, rows = down, up, columns
        inner = Buffer("inner", rows)
        return [
            Pointwise(Function.COPY, hidden, self.normed),
            self.layer_norm(prefix + "ln1", self.normed),
            Matmul(self.normed, tuple(self.head_projections(prefix).values()), self.qkv),
            *self.attend(RopeAndCache(self.qkv, self.heads, self.cache, self.rope)),
            Matmul(
                self.attended, (self.projection(prefix + "attn_out", self.attended.width, self.width),), hidden, True
            ),
            Pointwise(Function.COPY, hidden, self.normed),
            self.layer_norm(prefix + "ln2", self.normed),
            Matmul(self.normed, (self.projection(up, self.width, inner.width),), inner),
            Pointwise(Function.GELU, inner, inner),
            Matmul(inner, (self.projection(down, inner.width, self.width),), hidden, True),
        ]

    def attend(self, store: RopeAndCache) -> list[Op]:
        """From `self.qkv` to `self.attended`."""
        padded = Buffer("attended", self.heads * self.cache.head_size)
        attention = Attention(self.qkv, self.heads, self.cache, self.score_scale, padded, ahead=ALL_AHEAD)
        unpadding = Pointwise(Function.COPY, padded, self.attended, heads=self.heads)
        return [store, attention, *[unpadding] * (padded != self.attended)]

    def head_projections(self, prefix: str) -> dict[str, Projection]:
        """By name. Their results side by side are `self.qkv`."""
        heads = {"attn_q": self.heads, "attn_k": self.kv_heads, "attn_v": self.kv_heads}
        heads = {"attn_qkv": sum(heads.values())} if self.find(f"{prefix}attn_qkv.weight") else heads
        return {prefix + name: self._padded(prefix + name, count) for name, count in heads.items()}

    def head_order(self, name: str) -> Ints:
        """For each value of a head of this projection, where it is in the file's."""
        return np.arange(self.head_size, dtype=np.int32)

    def padded_vector(self, vector: Tensor, name: str, heads: int = 1, factor: float = 1.0) -> Tensor:
        order = self._order(name, heads)
        return self.derived(vector, F32, (len(order),), gathered_values(vector, order, factor))

    def _padded(self, name: str, heads: int) -> Projection:
        stored, order = self.projection(name, self.width, heads * self.head_size), self._order(name, heads)
        if np.array_equal(order, np.arange(len(order))):
            return stored
        self.require(not stored.weight.format.trailer_bytes, f"its weights are {stored.weight.format.name}")
        shape, recipe = (self.width, len(order)), gathered_rows(stored.weight, order)
        weight = self.derived(stored.weight, stored.weight.format, shape, recipe)
        return replace(stored, weight=weight, bias=stored.bias and self.padded_vector(stored.bias, name, heads))

    def _order(self, name: str, heads: int) -> Ints:
        order = np.full((heads, self.cache.head_size), ZEROS, np.int32)
        order[:, : self.head_size] = self.head_size * np.arange(heads)[:, None] + self.head_order(name)
        return order.ravel()
