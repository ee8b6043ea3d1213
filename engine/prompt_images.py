"""A chat's images: their marks in its text, their tokens in its prompt, and at last their tiles."""

import hashlib
import secrets
import threading
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from .arrays import Bytes
from .chat.image_marks import MARK, mark_of
from .errors import OverloadedError, RequestError
from .images import MAX_IMAGES, Image, image_of
from .loaded_model import VISION, LoadedModel
from .models.vision.projector import Projector, Size
from .scheduling.tiles import Tile

_KEY = secrets.token_bytes(16)  # so that nobody can make two images with one label
_MOST_BYTES, _MOST_IDLE_BYTES = (
    2 << 30,
    128 << 20,
)  # of tiles: all that the process holds, and those kept for next turns


class PlacedTile(NamedTuple):
    start: int  # in the prompt
    image: Image
    number: int  # among the image's tiles
    grid: Size


class PromptImages:
    """Images are decoded only once the prompt is known to fit: their headers tell how many tokens they take."""

    def __init__(self, model: LoadedModel, tenant: str) -> None:
        self._model, self._tenant, self._projector = model, tenant, model.family.projector
        self._images: dict[str, Image] = {}  # by mark

    def text_for(self, part: dict[str, Any], where: str, role: str) -> str:
        if role == "tool" and not self._projector:  # an agent cannot take it out of its history
            return "\n[image left out: this model reads text only]\n"
        self._model.require(VISION)
        if len(self._images) == MAX_IMAGES:
            raise RequestError(f"the messages have more than {MAX_IMAGES} images: send fewer")
        try:
            image = image_of(part, where)
        except RequestError as error:
            if role != "tool":
                raise
            return f"\n[image left out: {str(error).removeprefix(where).strip()}]\n"
        self._images[mark := mark_of(len(self._images))] = image
        return mark

    def tokenize(self, text: str) -> tuple[list[int], list[PlacedTile]]:
        tokenizer, projector = self._model.tokenizer, self._projector
        if not (projector and self._images):
            return tokenizer.encode_prompt(text), []
        tokens, placed, pending = list[int](), list[PlacedTile](), ""
        row_token = tokenizer.vocabulary.special.get(projector.row_token, 0)
        for piece in MARK.split(text):
            image, first = self._images.get(piece), len(placed)
            for part in projector.layout(Size(*image.size)) if image else [piece]:
                if isinstance(part, str):
                    pending += part
                elif image:
                    tokens += tokenizer.encode(pending, special=True) if placed else tokenizer.encode_prompt(pending)
                    grid, pending = projector.grid(part), ""
                    placed.append(PlacedTile(len(tokens), image, len(placed) - first, grid))
                    tokens += [row_token] * (grid.width * grid.height)
        return tokens + (
            tokenizer.encode(pending, special=True) if placed else tokenizer.encode_prompt(pending)
        ), placed

    def tiles(self, placed: list[PlacedTile]) -> tuple[Tile, ...]:
        tiles, projector, cut = [], self._projector, None
        for start, image, number, grid in placed:
            assert projector
            if cut is None or number == 0:
                cut = _TILES.of(image, projector, self._tenant)
            label = _digest(cut.digest, str(number).encode())
            tiles.append(
                Tile(
                    start,
                    start + grid.width * grid.height,
                    -1 - (int.from_bytes(label[:8]) >> 1),
                    cut.pixels[number],
                    grid.width if projector.has_places else 0,
                    self._model.family.sees_whole_images,
                    cut,
                )
            )
        return tuple(tiles)


@dataclass(eq=False)
class _CutImage:
    digest: bytes
    pixels: list[Bytes]

    @property
    def nbytes(self) -> int:
        return sum(tile.nbytes for tile in self.pixels)


class _TileCache:
    """Spares a follow-up turn the decoding, and bounds the memory: an image of one pixel becomes megabytes of tiles."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._held: WeakValueDictionary[bytes, _CutImage] = WeakValueDictionary()  # by a request, or as recent
        self._recent: OrderedDict[bytes, _CutImage] = OrderedDict()

    def of(self, image: Image, projector: Projector, tenant: str) -> _CutImage:
        layout = type(projector).__name__, projector.layout(Size(*image.size)), tenant
        digest = _digest(repr(layout).encode(), image.data)
        with self._lock:
            cut = self._held.get(digest)
            if not cut and sum(one.nbytes for one in self._held.values()) > _MOST_BYTES:
                raise OverloadedError("too many images are waiting to be read: try again shortly")
        cut = cut or _CutImage(digest, [np.asarray(tile) for tile in projector.tiles(image.decode())])
        with self._lock:
            self._held[digest] = self._recent[digest] = cut
            self._recent.move_to_end(digest)
            while sum(one.nbytes for one in self._recent.values()) > _MOST_IDLE_BYTES:
                self._recent.popitem(last=False)
        return cut


def _digest(*parts: bytes) -> bytes:
    digest = hashlib.blake2b(key=_KEY, digest_size=16)
    for part in parts:
        digest.update(len(part).to_bytes(8))
        digest.update(part)
    return digest.digest()


_TILES = _TileCache()
