"""Gets a stage its tensors: from a local copy of the model, from the cache, or from the coordinator."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import grpc

from ...engine.arrays import Bytes
from ...engine.errors import ModelError
from ...engine.graph.tensors import Table, Tensor, TensorSource, map_table, tensor_digest
from ...engine.models.draft_head import is_beside
from ...engine.models.lora import is_adapters
from ...engine.models.vision import is_encoders
from ...engine.progress import Progress, no_progress
from ...engine.units import format_size
from ...proto import worker_pb2 as pb
from ...proto.net.channels import is_unreachable, status_of
from ...proto.worker_pb2_grpc import WeightsStub
from .cache import TensorCache
from .copies import LocalCopies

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


class _Combined:
    """A `TensorSource` for tensors that lie in several places."""

    def __init__(self, sources: Mapping[Tensor, TensorSource]) -> None:
        self._sources = sources

    def read_rows(self, tensor: Tensor, rows: range | None = None) -> Iterator[tuple[int, Bytes]]:
        return self._sources[tensor].read_rows(tensor, rows)

    def map_table(self, tensor: Tensor) -> Table:
        return map_table(self._sources[tensor], tensor)


def _by_file(tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """The model's own, and its encoder's. Adapters' and a draft head file's always come from the coordinator."""
    stored = [tensor for tensor in tensors if not (is_adapters(tensor) or is_beside(tensor))]
    return [t for t in stored if not is_encoders(t.name)], [t for t in stored if is_encoders(t.name)]


class WeightStore:
    def __init__(self, dial: Callable[[], grpc.Channel], cache: TensorCache, copies: LocalCopies) -> None:
        """`dial` opens a connection of its own to the coordinator, so that no token waits behind weights."""
        self._dial, self._cache, self._copies = dial, cache, copies

    def source_for(self, model: pb.Model, tensors: Sequence[Tensor], progress: Progress) -> TensorSource:
        sources = self._in_very_files(model, tensors)
        if rest := [tensor for tensor in tensors if tensor not in sources]:
            sources |= self.persist(
                "the weights could not be fetched", lambda control: self._find(control, model, rest, progress), progress
            )
        return _Combined(sources)

    def stored(self, model: pb.Model, tensors: Sequence[Tensor]) -> set[Tensor]:
        """Those that seem to be here already. No weights are read, so this is a guess."""
        cached, here = (
            self._cache.names(model.name),
            {*self._in_very_files(model, tensors), *self._copies.named_tensors()},
        )
        here |= {tensor for tensor in tensors if tensor.name in cached}
        for group in _by_file(tensors):
            if not here.issuperset(group) and next(self._copies.candidates(group), None):
                here.update(group)
        return here.intersection(tensors)

    def vocabulary(self, model: pb.Model) -> pb.Vocabulary:
        request = pb.VocabularyRequest(model=model.key)
        return self.persist(
            "the vocabulary could not be fetched", lambda control: control.FetchVocabulary(request), no_progress
        )

    def persist(self, failure: str, call: Callable[[WeightsStub], T], progress: Progress) -> T:
        """A broken connection is tried again, and a transfer goes on where it stopped."""
        for _ in range(int(_PATIENCE_SECONDS / _RETRY_SECONDS)):
            try:
                with self._dial() as channel:
                    return call(WeightsStub(channel))
            except grpc.RpcError as error:
                if not is_unreachable(error):
                    raise ModelError(f"{failure}: {status_of(error)[1]}") from None
            progress("waiting for the coordinator", 0, 0)
            time.sleep(_RETRY_SECONDS)
        raise ModelError(f"{failure}, since the connection keeps breaking: check the network")

    def _in_very_files(self, model: pb.Model, tensors: Sequence[Tensor]) -> dict[Tensor, TensorSource]:
        """Those that can be read from the files that the coordinator has open."""
        own, encoders = _by_file(tensors)
        last = model.additions.rpartition(" ")[2]  # an mmproj file's identity follows the adapters' digests
        sources: dict[Tensor, TensorSource] = {}
        for group, identity in ((own, model.file_identity), (encoders, last if ":" in last else model.file_identity)):
            if group and (file := self._copies.very_file(identity)):
                sources |= {tensor: file for tensor in group if file.header.tensors.get(tensor.name) == tensor}
        return sources

    def _find(
        self, control: WeightsStub, model: pb.Model, tensors: Sequence[Tensor], progress: Progress
    ) -> dict[Tensor, TensorSource]:
        digests: dict[Tensor, str] = {}
        total = sum(tensor.nbytes for tensor in tensors)
        for start in range(0, len(tensors), _DIGESTS_PER_CALL):
            progress("checking weights", sum(tensor.nbytes for tensor in digests), total)
            some = tensors[start : start + _DIGESTS_PER_CALL]
            names = pb.TensorNames(model=model.key, names=[tensor.name for tensor in some])
            digests.update(zip(some, control.DigestTensors(names).digests, strict=True))
        sources: dict[Tensor, TensorSource] = {}
        for group in filter(None, _by_file(tensors)):
            for copy in self._copies.candidates(group):
                watched = Watched(copy, group, progress)
                if all(tensor_digest(watched, tensor) == digests[tensor] for tensor in group):
                    log.info("Reading %s from %s", model.name, copy.path)
                    sources |= dict.fromkeys(group, copy)
                    break
        if missing := {tensor: digest for tensor, digest in digests.items() if tensor not in sources}:
            sources |= dict.fromkeys(missing, self._through_cache(control, model, missing, progress))
        return sources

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
