"""Runs an image encoder on the first stage, and keeps the rows of the latest tile."""

from contextlib import ExitStack, closing

import numpy as np

from ..arrays import Bytes, Floats, Ints
from ..backends.base import Backend
from ..errors import RequestError
from ..graph.batch import Batch, Chunk, ImagePart
from ..graph.tensors import TensorSource, read_floats
from ..kv_cache.pages import pages_for
from ..models.vision.derived import DerivedTensors
from ..models.vision.projector import Projector, Size


class ImageEncoder:
    def __init__(self, projector: Projector, backend: Backend, source: TensorSource) -> None:
        self._projector, derived = projector, DerivedTensors(source, projector.recipes)
        self._tables = {tensor: read_floats(source, tensor) for tensor in projector.host_tensors()}
        self._rows = np.empty((0, projector.out_width), np.float32)
        with ExitStack() as opened:
            self._encode, self._project = (
                opened.enter_context(closing(backend.compile(program, derived, limits)))
                for program, limits in projector.programs.items()
            )
            self.close = opened.pop_all().close

    def input_for(self, batch: Batch, part: ImagePart) -> Floats:
        """[rows, width], with the tile's rows where the token type is 1."""
        if part.pixels is not None:
            self._rows = self.encoded(part.pixels)
        (rows,) = batch.token_types.nonzero()
        if not 0 <= part.first_row <= len(self._rows) - len(rows):
            raise RequestError("a step names rows that its image does not have")
        given = np.zeros((batch.rows, self._rows.shape[1]), np.float32)
        given[rows] = self._rows[part.first_row :][: len(rows)]
        return given

    def encoded(self, pixels: Bytes) -> Floats:
        projector = self._projector
        if not projector.takes(Size(pixels.shape[1], pixels.shape[0])):
            raise RequestError("a step's image has a size that the encoder does not take")
        patches, places = projector.encoder_input(pixels, self._tables[projector.position_table()])
        encoded = self._encode.run(_one_chunk(len(patches), places), patches)
        merged = projector.merged(encoded.reshape(-1, projector.merge**2, encoded.shape[1]), self._tables)
        return self._project.run(_one_chunk(len(merged)), merged).copy()


def _one_chunk(rows: int, places: Ints | None = None) -> Batch:
    return Batch.of([Chunk(0, [0] * rows, 0, range(pages_for(rows)), 0, places=places)])
