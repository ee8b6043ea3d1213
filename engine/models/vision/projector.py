"""What all image encoders share. Each is two programs, with a step on the host before each.

    tile -> `encoder_input` -> encoder, a row for each patch -> `merged` -> projector, a row for each token

Patches are ordered so that the `merge` x `merge` which become one token are consecutive.
"""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple, Self

import numpy as np

from ...arrays import Bytes, Floats, Ints
from ...errors import ModelError
from ...graph.batch import Limits
from ...graph.formats import F32, WeightFormat
from ...graph.ops import Buffer, Function, Matmul, NormGroups, Op, Pointwise, Projection
from ...graph.program import Program
from ...graph.tensors import Header, Tensor, TensorSource, read_floats
from ...kv_cache.pages import pages_for
from ...units import round_up
from ..reader import HeaderReader
from .derived import Recipe

if TYPE_CHECKING:
    from PIL.Image import Image

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3  # Pillow's filters. Workers never import it

_COLUMN_STEP = 32  # a patch's values are padded to whole blocks
_MOST_PATCHES, _MOST_PIXELS = 32768, 8 << 20  # of a tile, which must fit in a step


class Size(NamedTuple):
    width: int
    height: int


def is_encoders(tensor_name: str) -> bool:
    """Of the image encoder. `mm.a` is for sound."""
    return tensor_name.startswith(("v.", "mm.")) and not tensor_name.startswith("mm.a.")


class Projector(HeaderReader, ABC):
    text_models: tuple[str, ...]  # the architectures that it serves
    placeholder: str  # the token that stands for an image in a chat template
    row_token: str  # and for one of its rows in a prompt
    has_places = False  # the text model sees an image's rows in two dimensions, by M-RoPE
    usual_mean = usual_deviation = 0.5
    merge: int
    most_rows: int  # of a tile

    def __init__(self, header: Header, text_width: int, image_tokens: int) -> None:
        """`image_tokens` limits the rows of an image, if the encoder takes any size."""
        is_own_file = "clip.vision.embedding_length" in header.metadata
        super().__init__(header, f"{'clip' if is_own_file else header.value('general.architecture', str)}.vision")
        self._stored: dict[Tensor, None] = {}
        self.recipes: dict[Tensor, Recipe] = {}
        self.text_width = self.out_width = text_width
        self.width = self.count("embedding_length")
        self.patch = self.patch_size()
        self.require(self.width % 4 == text_width % 4 == 0, "its widths do not divide by 4")
        self.epsilon = self.positive("attention.layer_norm_epsilon", 1e-6)
        self.mean, self.deviation = self._colours("mean", self.usual_mean), self._colours("std", self.usual_deviation)
        self.hidden, self.patches = (
            Buffer("hidden", self.width),
            Buffer("patches", round_up(3 * self.patch**2, _COLUMN_STEP)),
        )
        self.input = Buffer("patches_and_positions", self.patches.width + self.width)

    @abstractmethod
    def layout(self, size: Size) -> list[str | Size]:
        """What an image of this size becomes in a prompt: text with control tokens, and tiles."""

    @abstractmethod
    def tiles(self, image: "Image") -> list["Image"]:
        """Those of its layout."""

    @abstractmethod
    def position_table(self) -> Tensor: ...

    @abstractmethod
    def positions(self, table: Floats, ys: Ints, xs: Ints) -> Floats:
        """The embedding of each patch's place. `table` has the rows of `position_table`."""

    @abstractmethod
    def encode(self) -> tuple[list[Op], Buffer]:
        """The ops that follow `self.input`, and their result."""

    @abstractmethod
    def project(self) -> Program:
        """From what `merged` gives."""

    def patch_size(self) -> int:
        return self.count("patch_size")

    def merged(self, groups: Floats, tables: dict[Tensor, Floats]) -> Floats:
        """`groups` is [tokens, patches of a token, the encoder's result]. `tables` has the `host_tensors`."""
        return groups.reshape(len(groups), -1)

    def host_tensors(self) -> list[Tensor]:
        return [self.position_table()]

    @cached_property
    def programs(self) -> dict[Program, Limits]:
        """The encoder and the projector."""
        ops, result = self.encode()
        patches = self.most_rows * self.merge**2
        return {
            Program(tuple(ops), self.input, result): Limits(pages_for(patches), patches, patches, 1),
            self.project(): Limits(pages_for(self.most_rows), self.most_rows, self.most_rows, 1),
        }

    @cached_property
    def stored(self) -> tuple[Tensor, ...]:
        """The tensors of the file that all this is made of."""
        _ = self.programs, self.host_tensors()
        return tuple(self._stored)

    def checked(self) -> Self:
        patches = self.most_rows * self.merge**2
        self.require(0 < patches <= min(_MOST_PATCHES, _MOST_PIXELS // self.patch**2), f"a tile has {patches} patches")
        unused = set(filter(is_encoders, self.header.tensors)) - {tensor.name for tensor in self.stored}
        self.require(not unused, f"it has a tensor, {min(unused, default='')!r}, that Layerline does not know")
        return self

    def grid(self, tile: Size) -> Size:
        """In tokens."""
        return Size(*(side // (self.patch * self.merge) for side in tile))

    def takes(self, tile: Size) -> bool:
        grid, is_whole = self.grid(tile), not any(side % (self.patch * self.merge) for side in tile)
        return is_whole and min(grid) > 0 and grid.width * grid.height <= self.most_rows

    def encoder_input(self, pixels: Bytes, table: Floats) -> tuple[Floats, Ints]:
        """From a tile [y, x, colour]: each patch as [colour][y][x] with its position embedding; and its places."""
        (columns, rows), merge, patch = self.grid(Size(*pixels.shape[1::-1])), self.merge, self.patch
        group_ys, group_xs, inner_ys, inner_xs = np.indices((rows, columns, merge, merge), np.int32).reshape(4, -1)
        ys, xs = group_ys * merge + inner_ys, group_xs * merge + inner_xs
        patches = pixels.reshape(rows, merge, patch, columns, merge, patch, 3).transpose(0, 3, 1, 4, 6, 2, 5)
        values = (patches.reshape(len(ys), 3, -1) / np.float32(255) - self.mean) / self.deviation
        joined = np.zeros((len(ys), self.input.width), np.float32)
        joined[:, : values[0].size] = values.reshape(len(ys), -1)
        joined[:, self.patches.width :] = self.positions(table, ys, xs)
        return joined, np.stack([np.zeros_like(ys), ys, xs], axis=1)

    def embed_patches(self, *kernels: Tensor, frames: int = 1) -> list[Op]:
        """A convolution whose stride is its size is a product. A still image is the same in every frame."""

        def summed(source: TensorSource) -> Floats:
            weight = np.sum([read_floats(source, kernel) for kernel in kernels], axis=0)
            weight = weight.reshape(self.width, 3, frames, -1).sum(axis=2).reshape(self.width, -1)
            return np.pad(weight, ((0, 0), (0, self.patches.width - weight.shape[1])))

        weight = self.derived(kernels[0], F32, (self.patches.width, self.width), summed)
        return [
            Pointwise(Function.COPY, self.input, self.patches),
            Pointwise(Function.COPY, self.input, self.hidden, self.patches.width),
            Matmul(
                self.patches, (Projection(weight, self.optional("v.patch_embd.bias", self.width)),), self.hidden, True
            ),
        ]

    def kernel(self, name: str = "v.patch_embd.weight") -> Tensor:
        return self.tensor(name, self.patch, self.patch, 3, self.width)

    def layer_norm(self, name: str, out: Buffer, epsilon: float = 0.0) -> NormGroups:
        weight, bias = (self.tensor(f"{name}.{part}", out.width) for part in ("weight", "bias"))
        return NormGroups(out, weight, epsilon or self.epsilon, out.width, bias=bias)

    def derived(self, origin: Tensor, fmt: WeightFormat, shape: tuple[int, ...], recipe: Recipe) -> Tensor:
        self.recipes[tensor := Tensor(f"{origin.name}.derived", fmt, shape)] = recipe
        return tensor

    def tensor(self, name: str, *shape: int | None) -> Tensor:
        self._stored[tensor := super().tensor(name, *shape)] = None
        return tensor

    def require(self, condition: bool, problem: str) -> None:
        if not condition:
            raise ModelError(f"its image encoder cannot be run ({problem}): use another mmproj file")

    def _colours(self, name: str, usual: float) -> Floats:
        given = self.header.metadata.get(f"{self.architecture}.image_{name}", [usual] * 3)
        values = given.tolist() if isinstance(given, np.ndarray) else given
        is_sound = isinstance(values, list) and len(values) == 3 and all(type(value) is float for value in values)
        self.require(is_sound and (name == "mean" or min(values) > 0), f"its image_{name} is not valid")
        return np.array(values, np.float32)[:, None]
