"""Gets a stage its tensors: from a local copy of the model, from the cache, or from the coordinator."""

import logging
from collections.abc import Iterator, Sequence

import grpc

from ..engine.digest import tensor_digest
from ..engine.errors import ModelError
from ..engine.files.gguf_file import GgufFile
from ..engine.progress import Progress
from ..engine.tensors import Tensor, TensorSource
from ..engine.units import format_size
from ..proto import worker_pb2 as pb
from ..proto.channels import status_of
from ..proto.worker_pb2_grpc import ControlStub
from .tensor_cache import TensorCache

log = logging.getLogger(__name__)


class WeightStore:
    def __init__(self, control: ControlStub, cache: TensorCache, local_copies: Sequence[GgufFile]) -> None:
        self._control, self._cache, self._local_copies = control, cache, local_copies

    def source_for(self, model: pb.Model, tensors: Sequence[Tensor], progress: Progress) -> TensorSource:
        for copy in self._local_copies:
            if copy.identity == model.file_identity:
                return copy
        try:
            names = pb.TensorNames(model=model.key, names=[tensor.name for tensor in tensors])
            digests = dict(zip(tensors, self._control.DigestTensors(names).digests, strict=True))
            for copy in self._local_copies:
                if all(_holds(copy, tensor, digest) for tensor, digest in digests.items()):
                    return copy
            return self._through_cache(model, digests, progress)
        except grpc.RpcError as error:
            code, details = status_of(error)
            remedy = "" if code == grpc.StatusCode.FAILED_PRECONDITION else "; check the network"
            raise ModelError(f"the weights could not be fetched: {details}{remedy}") from None

    def vocabulary(self, model: pb.Model) -> pb.Vocabulary:
        try:
            return self._control.FetchVocabulary(pb.VocabularyRequest(model=model.key))
        except grpc.RpcError as error:
            raise ModelError(f"the vocabulary could not be fetched ({status_of(error)[1]}): try again") from None

    def _through_cache(self, model: pb.Model, digests: dict[Tensor, str], progress: Progress) -> TensorSource:
        received = resumed = 0

        def fetch(tensor: Tensor, offset: int, total: int) -> Iterator[bytes]:
            nonlocal received, resumed
            resumed += offset
            pieces = self._control.FetchTensor(pb.TensorRequest(model=model.key, name=tensor.name, offset=offset))
            for piece in pieces:
                data = piece.data
                received += len(data)
                yield data
                progress("fetching weights", received + resumed, total)

        files = self._cache.fill(model.name, digests, fetch)
        size = format_size(sum(tensor.nbytes for tensor in digests))
        log.info("Fetched %d bytes for %s of %s's weights", received, size, model.name)
        return files


def _holds(copy: GgufFile, tensor: Tensor, digest: str) -> bool:
    return copy.header.tensors.get(tensor.name) == tensor and tensor_digest(copy, tensor) == digest
