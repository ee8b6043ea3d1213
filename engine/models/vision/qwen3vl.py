"""The encoder of Qwen3-VL and Qwen3.5, which takes an image at about its own size."""

import math
from typing import TYPE_CHECKING

import numpy as np

from ...arrays import Floats, Ints
from ...graph.ops import Buffer, Function, Matmul, Op, Pointwise
from ...graph.program import Program
from ...graph.tensors import Header, Tensor
from .projector import BICUBIC, Size
from .vit import VisionTransformer, X, Y, axial_rope

if TYPE_CHECKING:
    from PIL.Image import Image

_LEAST_ROWS, _USUAL_MOST_ROWS = 64, 2048  # the latter holds a 1920 x 1080 screen at its own size


class Qwen3VlMerger(VisionTransformer):
    text_models = "qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"
    placeholder, row_token = "<|vision_start|><|image_pad|><|vision_end|>", "<|image_pad|>"
    has_places = True
    other_names = (
        ("patch_embd", "patch_embed"),
        ("position_embd", "pos_embed"),
        ("post_ln", "merger.norm"),
        (".ln", ".norm"),
        ("ffn_up", "mlp.linear_fc1"),
        ("ffn_down", "mlp.linear_fc2"),
        ("mm.0", "v.merger.linear_fc1"),
        ("mm.2", "v.merger.linear_fc2"),
    )

    def __init__(self, header: Header, text_width: int, image_tokens: int) -> None:
        super().__init__(header, text_width, image_tokens)
        self.merge, self.rope = self.count("spatial_merge_size", 2), axial_rope(self.head_size, 1e4, Y, X)
        pixels = (self.patch * self.merge) ** 2
        most = min(_USUAL_MOST_ROWS, self.count("image_max_pixels", _USUAL_MOST_ROWS * pixels) // pixels)
        self.most_rows = image_tokens or most
        self._least_rows = min(self.most_rows, self.count("image_min_pixels", _LEAST_ROWS * pixels) // pixels)
        self._deepstack = self._deepstack_names()
        has_deepstack = header.value("general.architecture", str).startswith("qwen3vl")
        self.require(has_deepstack or not self._deepstack, "it has deepstack layers, which this model does not take")
        self.out_width = text_width * (1 + len(self._deepstack))

    def layout(self, size: Size) -> list[str | Size]:
        return ["<|vision_start|>", self._resized(size), "<|vision_end|>"]

    def tiles(self, image: "Image") -> list["Image"]:
        return [image.resize(self._resized(Size(*image.size)), BICUBIC)]

    def position_table(self) -> Tensor:
        table = self.tensor("v.position_embd.weight", self.width, None)
        self.require(math.isqrt(table.rows) ** 2 == table.rows, "its positions are no square")
        return table

    def positions(self, table: Floats, ys: Ints, xs: Ints) -> Floats:
        """The learned square is stretched over the image, bilinearly and with the corners aligned."""
        side = math.isqrt(len(table))
        down, across = (_interpolation(side, int(places.max()) + 1) for places in (ys, xs))
        stretched = across @ (down @ table.reshape(side, -1)).reshape(len(down), side, -1)
        return np.asarray(stretched[ys, xs], np.float32)

    def encode(self) -> tuple[list[Op], Buffer]:
        """A row of the result has the last hidden state, then that of each deepstack layer."""
        result = Buffer("encoded", self.width * (1 + len(self._deepstack)))
        if self.find("v.patch_embd.weight.1"):
            ops = self.embed_patches(self.kernel(), self.kernel("v.patch_embd.weight.1"))
        else:  # Ollama keeps both frames in one tensor
            ops = self.embed_patches(
                self.tensor("v.patch_embd.weight", self.patch, self.patch, 2, 3 * self.width), frames=2
            )
        starts = {layer: (at + 1) * self.width for at, layer in enumerate(self._deepstack)}
        for index in range(self.layers):
            ops += self.layer(index)
            if start := starts.get(index):
                ops.append(Pointwise(Function.COPY, self.hidden, result, start, is_first=start == self.width))
        return [*ops, self.layer_norm("v.post_ln", self.hidden), Pointwise(Function.COPY, self.hidden, result)], result

    def merged(self, groups: Floats, tables: dict[Tensor, Floats]) -> Floats:
        return groups.reshape(*groups.shape[:2], -1, self.width).swapaxes(1, 2).reshape(len(groups), -1)

    def project(self) -> Program:
        mergers = [("", "mm.0", "mm.2"), *self._deepstack.values()]
        group, inner = (Buffer(name, self.merge**2 * self.width) for name in ("group", "inner"))
        x, part = Buffer("merged", len(mergers) * group.width), Buffer("part", self.text_width)
        out, ops = Buffer("projected", self.out_width), list[Op]()
        for at, (norm, up, down) in enumerate(mergers):
            ops.append(Pointwise(Function.COPY, x, group, at * group.width))
            ops += [self.layer_norm(norm, group)] if norm else []
            ops += [
                Matmul(group, (self.projection(up, group.width, inner.width),), inner),
                Pointwise(Function.EXACT_GELU, inner, inner),
                Matmul(inner, (self.projection(down, inner.width, part.width),), part),
                Pointwise(Function.COPY, part, out, at * part.width, is_first=at == 0),
            ]
        return Program(tuple(ops), x, out)

    def _deepstack_names(self) -> dict[int, tuple[str, ...]]:
        """By layer: its merger's norm and two projections."""
        if self.find("v.deepstack_merger.0.norm.weight"):  # Ollama counts the mergers, not the layers
            layers, parts = self.numbers("deepstack_visual_indexes"), ("norm", "linear_fc1", "linear_fc2")
            self.require(list(layers) == sorted(set(layers) & set(range(self.layers))), "its deepstack is not in order")
            return {
                layer: tuple(f"v.deepstack_merger.{at}.{part}" for part in parts) for at, layer in enumerate(layers)
            }
        layers = [layer for layer in range(min(self.layers, 1024)) if self.find(f"v.deepstack.{layer}.norm.weight")]
        return {layer: tuple(f"v.deepstack.{layer}.{part}" for part in ("norm", "fc1", "fc2")) for layer in layers}

    def _resized(self, size: Size) -> Size:
        """To whole tokens, within the limits. It is transformers' `smart_resize`, but takes any proportions."""
        step, area = self.patch * self.merge, size.width * size.height
        grid = [round(side / step) for side in size]
        if math.prod(grid) < max(1, self._least_rows):
            grid = [math.ceil(side * math.sqrt(max(1, self._least_rows) * step**2 / area) / step) for side in size]
        if math.prod(grid) > self.most_rows:
            shrink = math.sqrt(area / (self.most_rows * step**2))
            grid = [min(max(1, math.floor(side / shrink / step)), self.most_rows) for side in size]
        return Size(*(step * count for count in grid))


def _interpolation(given: int, wanted: int) -> Floats:
    """[wanted, given] weights."""
    distances = np.abs(np.linspace(0, given - 1, wanted)[:, None] - np.arange(given))
    return np.maximum(0, 1 - distances).astype(np.float32)
