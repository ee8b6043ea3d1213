"""Gets a stage its tensors: from a local copy of the model, from the cache, or from the coordinator."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import TypeVar

import grpc

from ...engine.arrays import Bytes
from ...engine.errors import ModelError
from ...engine.files.gguf.file import GgufFile
from ...engine.graph.tensors import Table, Tensor, TensorSource, map_table, tensor_digest
from ...engine.models.lora import is_adapters
from ...engine.models.vision import is_encoders
from ...engine.progress import Progress, no_progress
from ...engine.units import format_size
from ...proto import worker_pb2 as pb
from ...proto.net.channels import is_unreachable, status_of
from ...proto.worker_pb2_grpc import WeightsStub
from .cache import TensorCache

log = logging.getLogger(__name__)

T = TypeVar("T")

_DIGESTS_PER_CALL = 16
_RETRY_SECONDS = 0.3
_PATIENCE_SECONDS = 120.0  # for a coordinator that cannot be reached


class Watched:
    """A `TensorSource` that says how far its reader has got."""

    def __init__(self, source: TensorSource, tensors: Sequence[Tensor], progress: Progress) -> None:
        self._source, self._progress = source, progress
        self._done, self._total = 0, sum(tensor.nbytes for tensor in tensors)

    def read_rows(self, tensor: Tensor, rows: range | None = None) -> Iterator[tuple[int, Bytes]]:
        if rows:  # an expert, long after loading
            return self._source.read_rows(tensor, rows)
        self._progress("loading weights", min(self._done, self._total), self._total)
        self._done += tensor.nbytes
        return self._source.read_rows(tensor)

    def map_table(self, tensor: Tensor) -> Table:
        return map_table(self._source, tensor)


def _is_added(tensor: Tensor) -> bool:
    """Whether it may come from another file than the model's."""
    return is_adapters(tensor) or is_encoders(tensor.name)


class _Supplemented:
    """The model's own tensors from one source, which may be a local copy, and those that were added from another."""

    def __init__(self, own: TensorSource, added: TensorSource) -> None:
        self._own, self._added = own, added

    def read_rows(self, tensor: Tensor, rows: range | None = None) -> Iterator[tuple[int, Bytes]]:
        return (self._added if _is_added(tensor) else self._own).read_rows(tensor, rows)

    def map_table(self, tensor: Tensor) -> Table:
        return map_table(self._own, tensor)


class WeightStore:
    def __init__(self, dial: Callable[[], grpc.Channel], cache: TensorCache, local_copies: Sequence[GgufFile]) -> None:
        """`dial` opens a connection of its own to the coordinator, so that no token waits behind weights."""
        self._dial, self._cache, self._local_copies = dial, cache, list(local_copies)

    def source_for(self, model: pb.Model, tensors: Sequence[Tensor], progress: Progress) -> TensorSource:
        def find(wanted: Sequence[Tensor]) -> TensorSource:
            return self._persist("the weights", lambda control: self._find(control, model, wanted, progress), progress)

        own = [tensor for tensor in tensors if not _is_added(tensor)]
        added = list(filter(_is_added, tensors))
        copy = next((copy for copy in self._intact_copies() if copy.identity == model.file_identity), None)
        if not (added and self._local_copies):
            return copy or find(tensors)
        return _Supplemented(copy or find(own), find(added))

    def stored(self, model: pb.Model, tensors: Sequence[Tensor]) -> set[Tensor]:
        """Those that seem to be here already. Nothing is read, so this is a guess."""
        cached = self._cache.names(model.name)
        return {
            tensor
            for tensor in tensors
            if tensor.name in cached or any(c.header.tensors.get(tensor.name) == tensor for c in self._local_copies)
        }

    def vocabulary(self, model: pb.Model) -> pb.Vocabulary:
        request = pb.VocabularyRequest(model=model.key)
        return self._persist("the vocabulary", lambda control: control.FetchVocabulary(request), no_progress)

    def _intact_copies(self) -> list[GgufFile]:
        """One that has changed is opened again: its digests will tell whether it still holds the model."""
        for index, copy in enumerate(self._local_copies):
            with suppress(ModelError):
                self._local_copies[index] = copy.reopened() if copy.has_changed() else copy
        return [copy for copy in self._local_copies if not copy.has_changed()]

    def _persist(self, what: str, fetch: Callable[[WeightsStub], T], progress: Progress) -> T:
        """A broken connection is tried again, and a transfer goes on where it stopped."""
        for _ in range(int(_PATIENCE_SECONDS / _RETRY_SECONDS)):
            try:
                with self._dial() as channel:
                    return fetch(WeightsStub(channel))
            except grpc.RpcError as error:
                if not is_unreachable(error):
                    raise ModelError(f"{what} could not be fetched: {status_of(error)[1]}") from None
            progress("waiting for the coordinator", 0, 0)
            time.sleep(_RETRY_SECONDS)
        raise ModelError(f"{what} could not be fetched, since the connection keeps breaking: check the network")

    def _find(
        self, control: WeightsStub, model: pb.Model, tensors: Sequence[Tensor], progress: Progress
    ) -> TensorSource:
        digests: dict[Tensor, str] = {}
        total = sum(tensor.nbytes for tensor in tensors)
        for start in range(0, len(tensors), _DIGESTS_PER_CALL):
            progress("checking weights", sum(tensor.nbytes for tensor in digests), total)
            some = tensors[start : start + _DIGESTS_PER_CALL]
            names = pb.TensorNames(model=model.key, names=[tensor.name for tensor in some])
            digests.update(zip(some, control.DigestTensors(names).digests, strict=True))
        for copy in self._intact_copies():
            source = Watched(copy, tensors, progress)
            if all(copy.header.tensors.get(t.name) == t and tensor_digest(source, t) == d for t, d in digests.items()):
                return copy
        return self._through_cache(control, model, digests, progress)

    def _through_cache(
        self, control: WeightsStub, model: pb.Model, digests: dict[Tensor, str], progress: Progress
    ) -> TensorSource:
        received = resumed = 0

        def fetch(tensor: Tensor, offset: int, total: int) -> Iterator[bytes]:
            nonlocal received, resumed
            resumed += offset
            for piece in control.FetchTensor(pb.TensorRequest(model=model.key, name=tensor.name, offset=offset)):
                data = piece.data
                received += len(data)
                yield data
                progress("fetching weights", received + resumed, total)

        files = self._cache.fill(model.name, digests, fetch, progress)
        size = format_size(sum(tensor.nbytes for tensor in digests))
        log.info("Fetched %d bytes for %s of %s's weights", received, size, model.name)
        return files
