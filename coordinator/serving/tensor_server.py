"""Reads a served model's tensors for its workers, and makes sure that all of them get the same model."""

import asyncio
import logging
from pathlib import Path

from ...engine.errors import ModelError, UnavailableError
from ...engine.files.gguf.file import GgufFile
from ...engine.files.layouts.found import file_status
from ...engine.graph.tensors import Tensor, tensor_digest
from ...engine.loaded_model import LoadedModel
from ...engine.models.draft_head import is_beside
from ...engine.models.lora import is_adapters
from ...engine.models.vision import is_encoders

log = logging.getLogger(__name__)


class TensorServer:
    """A file whose time stamp has changed is served on if it still has every digest that workers were given."""

    def __init__(self, model: LoadedModel) -> None:
        self._model, self._file = model, model.file
        self._inode = _inode(model.file.path)
        self._digests: dict[Tensor, str] = {}
        self._checking = asyncio.Lock()
        self._rejected = ""  # the identity of the latest file that differed

    def is_at_its_path(self) -> bool:
        return _inode(self._file.path) == self._inode

    async def is_intact(self) -> bool:
        if self._model.mmproj and self._model.mmproj.has_changed():
            return False
        if not self._file.has_changed():
            return True
        async with self._checking:
            if self._file.has_changed():
                await asyncio.to_thread(self._take_up_if_equal)
        return not self._file.has_changed()

    async def source_of(self, tensor: Tensor) -> GgufFile:
        if not await self.is_intact():
            raise UnavailableError("the model's file has changed under the coordinator: restore it, or let it finish")
        return self._file if self._is_in_file(tensor) else self._model.file

    async def digest(self, tensor: Tensor) -> str:
        source = await self.source_of(tensor)
        if tensor not in self._digests:
            self._digests[tensor] = await asyncio.to_thread(tensor_digest, source, tensor)
        return self._digests[tensor]

    def _is_in_file(self, tensor: Tensor) -> bool:
        return not (is_adapters(tensor) or is_beside(tensor) or (self._model.mmproj and is_encoders(tensor.name)))

    def _take_up_if_equal(self) -> None:
        family = self._model.family
        tensors = list(filter(self._is_in_file, family.stage_tensors(range(family.layers))))
        try:
            file = self._file.reopened()
            if file.identity == self._rejected or file.header_digest != self._file.header_digest:
                return
            # A worker that maps this very file asks for no digests, so nothing tells what it has read.
            if all(t in self._digests for t in tensors) and all(
                tensor_digest(file, t) == self._digests[t] for t in tensors
            ):
                log.info("%s was touched, and still holds the same model", file.path)
                self._file, self._inode = file, _inode(file.path)
            else:
                self._rejected = file.identity
        except ModelError:  # it may be half written
            pass


def _inode(path: Path) -> int | None:
    return status.st_ino if (status := file_status(path)) else None
