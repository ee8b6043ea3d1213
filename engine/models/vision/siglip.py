"""The encoders that take square tiles through SigLIP: Idefics3's, which SmolVLM has, and Gemma 3's."""

import math
from typing import TYPE_CHECKING

import numpy as np

from ...arrays import Floats, Ints
from ...graph.formats import F16, F32
from ...graph.ops import Buffer, Matmul, Norm, Op, Projection
from ...graph.program import Program
from ...graph.tensors import Header, Tensor, read_floats
from ...units import round_up
from .projector import BILINEAR, LANCZOS, Size
from .vit import VisionTransformer

if TYPE_CHECKING:
    from PIL.Image import Image

_LONGEST_EDGE = 4096  # as in transformers


class Siglip(VisionTransformer):
    usual_merge: int

    def __init__(self, header: Header, text_width: int, image_tokens: int) -> None:
        super().__init__(header, text_width, image_tokens)
        self.merge, side = self.count("projector.scale_factor", self.usual_merge), self.count("image_size")
        self.require(side % (self.patch * self.merge) == 0, f"its tiles of {side} pixels are not whole tokens")
        self.tile, self._patches_across = Size(side, side), side // self.patch
        self.most_rows = math.prod(self.grid(self.tile))
        self.out = Buffer("projected", text_width)

    def takes(self, tile: Size) -> bool:
        return tile == self.tile

    def position_table(self) -> Tensor:
        return self.tensor("v.position_embd.weight", self.width, self._patches_across**2)

    def positions(self, table: Floats, ys: Ints, xs: Ints) -> Floats:
        return table[ys * self._patches_across + xs]

    def encode(self) -> tuple[list[Op], Buffer]:
        layers = (op for index in range(self.layers) for op in self.layer(index))
        return [*self.embed_patches(self.kernel()), *layers, self.layer_norm("v.post_ln", self.hidden)], self.hidden


class Idefics3(Siglip):
    """An image is scaled to its longest edge, stretched to whole tiles, and followed by a small copy of itself."""

    text_models = ("llama",)
    placeholder = row_token = "<image>"
    usual_merge = 2

    def __init__(self, header: Header, text_width: int, image_tokens: int) -> None:
        super().__init__(header, text_width, image_tokens)
        self._edge = min(self.count("preproc_image_size", self.tile.width), _LONGEST_EDGE)
        if image_tokens:
            across = math.isqrt(max(1, image_tokens // self.most_rows - 1))
            self._edge = min(self._edge, across * self.tile.width)

    def layout(self, size: Size) -> list[str | Size]:
        columns, rows = (side // self.tile.width for side in self._stretched(self._scaled(size)))
        parts: list[str | Size] = []
        for row in range(rows if rows * columns > 1 else 0):
            for column in range(columns):
                parts += f"<fake_token_around_image><row_{row + 1}_col_{column + 1}>", self.tile
            parts.append("\n\n" if row == rows - 1 else "\n")
        return [*parts, "<fake_token_around_image><global-img>", self.tile, "<fake_token_around_image>"]

    def tiles(self, image: "Image") -> list["Image"]:
        scaled, side = self._scaled(Size(*image.size)), self.tile.width
        whole = image.resize(scaled, LANCZOS).resize(self._stretched(scaled), LANCZOS)
        corners = [(x, y) for y in range(0, whole.height, side) for x in range(0, whole.width, side)]
        parts = [whole.crop((x, y, x + side, y + side)) for x, y in corners if len(corners) > 1]
        return [*parts, whole.resize(self.tile, LANCZOS)]

    def project(self) -> Program:
        x = Buffer("merged", self.merge**2 * self.width)
        return Program((Matmul(x, (self.projection("mm.model.fc", x.width, self.text_width),), self.out),), x, self.out)

    def _scaled(self, size: Size) -> Size:
        return _with_longer_side(size, self._edge, 2)

    def _stretched(self, size: Size) -> Size:
        return _with_longer_side(size, round_up(max(size), self.tile.width), self.tile.width)


class Gemma3Vision(Siglip):
    text_models = ("gemma3",)
    placeholder, row_token = "<start_of_image>", "<image_soft_token>"
    usual_merge = 4
    other_names = (
        ("patch_embd", "patch_embedding"),
        ("position_embd", "position_embedding"),
        ("post_ln", "post_layernorm"),
        (".ln", ".layer_norm"),
        ("attn_out", "attn_output"),
        ("ffn_up", "mlp.fc1"),
        ("ffn_down", "mlp.fc2"),
        ("mm.", "mm.mm_"),
    )

    def layout(self, size: Size) -> list[str | Size]:
        return ["\n\n<start_of_image>", self.tile, "<end_of_image>\n\n"]

    def tiles(self, image: "Image") -> list["Image"]:
        return [image.resize(self.tile, BILINEAR)]

    def merged(self, groups: Floats, tables: dict[Tensor, Floats]) -> Floats:
        return groups.mean(axis=1)

    def project(self) -> Program:
        x, normed = Buffer("merged", self.width), Buffer("normed", self.width)
        stored = self.tensor("mm.input_projection.weight", self.text_width, self.width)  # transposed
        fmt, kind = (F16, np.float16) if stored.format == F16 else (F32, np.float32)
        weight = self.derived(stored, fmt, stored.shape[1::-1], lambda file: read_floats(file, stored).T.astype(kind))
        norm = Norm(x, self.tensor("mm.soft_emb_norm.weight", self.width), self.epsilon, normed)
        return Program((norm, Matmul(normed, (Projection(weight),), self.out)), x, self.out)


def _with_longer_side(size: Size, longer: int, step: int) -> Size:
    """The other side keeps the proportion, rounded up to `step`. The floats round as in transformers."""
    ratio = size.width / size.height
    shorter = round_up(int(longer / ratio if ratio >= 1 else longer * ratio), step) or step
    return Size(longer, shorter) if ratio >= 1 else Size(shorter, longer)
