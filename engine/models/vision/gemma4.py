"""Gemma 4's encoders: a transformer like its text model's, or for the 12B model only an embedding of large patches."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from ...arrays import Floats, Ints
from ...graph.ops import (
    Activation,
    Buffer,
    Function,
    GatedMatmul,
    Matmul,
    Norm,
    NormGroups,
    Op,
    Pointwise,
    Projection,
    RopeAndCache,
)
from ...graph.program import Program
from ...graph.tensors import Header, Tensor
from .projector import BICUBIC, Projector, Size
from .vit import VisionTransformer, X, Y, axial_rope

if TYPE_CHECKING:
    from PIL.Image import Image

_USUAL_ROWS, _MOST_ROWS = 280, 1120
_TORCH_EPSILON = 1e-5


class Gemma4Projector(Projector):
    """An image is scaled, up or down, to nearly `most_rows` tokens."""

    text_models = ("gemma4",)
    placeholder = row_token = "<|image|>"

    def __init__(self, header: Header, text_width: int, image_tokens: int) -> None:
        super().__init__(header, text_width, image_tokens)
        self.most_rows = min(image_tokens or _USUAL_ROWS, _MOST_ROWS)

    def layout(self, size: Size) -> list[str | Size]:
        return ["<|image>", self._resized(size), "<image|>"]

    def tiles(self, image: "Image") -> list["Image"]:
        return [image.resize(self._resized(Size(*image.size)), BICUBIC)]

    def takes(self, tile: Size) -> bool:
        return super().takes(tile) and max(self.grid(tile)) <= self._longest_side

    def position_table(self) -> Tensor:
        """One for x, and one for y."""
        table = self.tensor("v.position_embd.weight", self.width, None, 2)
        self.require(table.shape[1] >= self.merge, "it has too few positions")
        return table

    def positions(self, table: Floats, ys: Ints, xs: Ints) -> Floats:
        return table[xs] + table[len(table) // 2 + ys]

    def project(self) -> Program:
        x, out = Buffer("merged", self.width), Buffer("projected", self.text_width)
        product = Matmul(x, (self.projection("mm.input_projection", x.width, out.width),), out)
        return Program((NormGroups(x, None, self.epsilon, x.width), product), x, out)

    @property
    def _longest_side(self) -> int:
        """In tokens."""
        return min(self.most_rows, self.position_table().shape[1] // self.merge)

    def _resized(self, size: Size) -> Size:
        step = self.patch * self.merge
        scale = math.sqrt(self.most_rows * step**2 / (size.width * size.height))
        grid = [math.floor(scale * side / step) for side in size]
        if not min(grid):
            grid = [max(1, side // min(size)) for side in size]
        return Size(*(step * min(count, self._longest_side) for count in grid))


class Gemma4Unified(Gemma4Projector):
    merge = 1
    usual_mean, usual_deviation = 0.0, 1.0

    def patch_size(self) -> int:
        size = math.isqrt(self.tensor("v.patch_embd.weight", None, self.width).columns // 3)
        self.require(size > 0 == size % 2, f"its patches are {size} pixels wide")
        return size

    def encode(self) -> tuple[list[Op], Buffer]:
        patches, hidden = Buffer("patch", 3 * self.patch**2), self.hidden
        return [
            Pointwise(Function.COPY, self.input, patches),
            self.layer_norm("v.patch_norm.1", patches, _TORCH_EPSILON),
            Matmul(patches, (self.projection("v.patch_embd", patches.width, self.width),), hidden),
            self.layer_norm("v.patch_norm.2", hidden, _TORCH_EPSILON),
            Pointwise(Function.ADD, self.input, hidden, self.patches.width),
            self.layer_norm("v.patch_norm.3", hidden, _TORCH_EPSILON),
        ], hidden


class Gemma4Vision(Gemma4Projector, VisionTransformer):
    usual_mean, usual_deviation = 0.0, 1.0

    def __init__(self, header: Header, text_width: int, image_tokens: int) -> None:
        super().__init__(header, text_width, image_tokens)
        self.merge = self.count("projector.scale_factor", 3)
        self.mean, self.deviation = self.mean + self.deviation / 2, self.deviation / 2  # the model takes 2v - 1
        self.rope, self.score_scale = axial_rope(self.head_size, 100.0, X, Y), 1.0
        self._block_result = Buffer("block_result", self.width)

    def head_order(self, name: str) -> Ints:
        """In the file, each half of a head is split into pairs by itself."""
        order = super().head_order(name)
        return order if name.endswith("attn_v") else order.reshape(2, 2, -1).swapaxes(0, 1).ravel()

    def host_tensors(self) -> list[Tensor]:
        return [*super().host_tensors(), *self._standardizers()]

    def encode(self) -> tuple[list[Op], Buffer]:
        layers = (op for index in range(self.layers) for op in self.layer(index))
        return [*self.embed_patches(self.kernel()), *layers], self.hidden

    def merged(self, groups: Floats, tables: dict[Tensor, Floats]) -> Floats:
        bias, scale = [tables[tensor] for tensor in self._standardizers()] or (0, 1)
        return (groups.mean(axis=1) * np.float32(self.width**0.5) - bias) * scale

    def layer(self, index: int) -> list[Op]:
        prefix, result = f"v.blk.{index}.", self._block_result
        self.require(not self.find(f"{prefix}attn_qkv.weight"), "its queries, keys and values are one matrix")
        # A head's padding lowers its mean square by this share.
        share = self.head_size / self.cache.head_size
        self.require(share == 1 or not self._is_clamped(prefix + "attn_out"), f"it clamps heads of {self.head_size}")
        query_norm, key_norm = (
            self.padded_vector(self.tensor(f"{name}_norm.weight", self.head_size), name, factor=share**0.5)
            for name in (prefix + "attn_q", prefix + "attn_k")
        )
        store = RopeAndCache(
            self.qkv, self.heads, self.cache, self.rope, query_norm, key_norm, share * self.epsilon, norms_values=True
        )
        back = self.projection(prefix + "attn_out", self.attended.width, self.width)
        ops = [self._norm(prefix + "ln1"), *self._products(self.normed, self.head_projections(prefix), self.qkv)]
        ops += self.attend(store)
        ops += self._products(self.attended, {prefix + "attn_out": replace(back, factor=share**0.5)}, result)
        ops += self._add_normed(prefix + "attn_post_norm"), self._norm(prefix + "ln2")
        scale = self.optional(prefix + "out_scale.weight", 1)
        return [*ops, *self._feed_forward(prefix), replace(self._add_normed(prefix + "ffn_post_norm"), scale=scale)]

    def _feed_forward(self, prefix: str) -> list[Op]:
        names = [f"{prefix}ffn_{part}" for part in ("gate", "up", "down")]
        inner = self.tensor(f"{names[0]}.weight", self.width, None).shape[1]
        gate, up = (self.projection(name, self.width, inner) for name in names[:2])
        gated, ups = Buffer("gated", inner), Buffer("up", inner)
        ops: list[Op] = [GatedMatmul(self.normed, gate, up, gated, Activation.GELU)]
        if self._is_clamped(names[0]) or self._is_clamped(names[1]):
            ops = self._products(self.normed, {names[0]: gate}, gated) + self._products(
                self.normed, {names[1]: up}, ups
            )
            ops.append(Pointwise(Function.GELU_GATE, ups, gated))
        return ops + self._products(gated, {names[2]: self.projection(names[2], inner, self.width)}, self._block_result)

    def _products(self, x: Buffer, projections: dict[str, Projection], out: Buffer) -> list[Op]:
        """As a Matmul. In the small models, each projection clamps its input and its result to bounds of its own."""
        if not any(map(self._is_clamped, projections)):
            return [Matmul(x, tuple(projections.values()), out)]
        ops, start, clamped = list[Op](), 0, Buffer("clamped", x.width)
        for name, projection in projections.items():
            part = out if len(projections) == 1 else Buffer("part", projection.weight.rows)
            ops += [
                Pointwise(Function.CLAMP, x, clamped, bounds=self._bounds(name, "input")),
                Matmul(clamped, (projection,), part),
                Pointwise(
                    Function.CLAMP, part, out, start, not start and part != out, bounds=self._bounds(name, "output")
                ),
            ]
            start += part.width
        return ops

    def _is_clamped(self, name: str) -> bool:
        return bool(self.find(f"{name}.input_min"))

    def _bounds(self, name: str, side: str) -> tuple[Tensor, Tensor]:
        return self.tensor(f"{name}.{side}_min", 1), self.tensor(f"{name}.{side}_max", 1)

    def _norm(self, name: str) -> Norm:
        return Norm(self.hidden, self.tensor(f"{name}.weight", self.width), self.epsilon, self.normed)

    def _add_normed(self, name: str) -> Norm:
        return replace(self._norm(name), x=self._block_result, out=self.hidden, accumulate=True)

    def _standardizers(self) -> list[Tensor]:
        return [self.tensor(f"v.std_{part}", self.width) for part in ("bias", "scale") if self.find("v.std_bias")]
