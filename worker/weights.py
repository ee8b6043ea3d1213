"""Gets a stage its tensors: from a local copy of the model, from the cache, or from the coordinator."""

import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

import grpc

from ..engine.digest import tensor_digest
from ..engine.errors import ModelError
from ..engine.files.gguf_file import GgufFile
from ..engine.files.mapping import map_file, mapped_rows
from ..engine.progress import Progress
from ..engine.tensors import Bytes, Tensor, TensorSource
from ..proto import worker_pb2 as pb
from ..proto.channels import status_of
from ..proto.worker_pb2_grpc import ControlStub

_FOLDER = "tensors-v1"  # a file per tensor: its stored bytes, named by their digest
_DIGEST_LETTERS = frozenset("0123456789abcdef")


class TensorFiles:
    """A `TensorSource` over a file per tensor."""

    def __init__(self, paths: dict[Tensor, Path]) -> None:
        self._paths = paths

    def read_rows(self, tensor: Tensor) -> Iterator[tuple[int, Bytes]]:
        return mapped_rows(map_file(self._paths[tensor]), 0, tensor)


class WeightStore:
    def __init__(self, control: ControlStub, cache_dir: Path, local_copies: Sequence[GgufFile]) -> None:
        self._control, self._folder, self._local_copies = control, cache_dir / _FOLDER, local_copies

    def source_for(self, load: pb.LoadStage, tensors: Sequence[Tensor], progress: Progress) -> TensorSource:
        for copy in self._local_copies:
            if copy.identity == load.file_identity:
                return copy
        try:
            names = pb.TensorNames(model=load.model, names=[tensor.name for tensor in tensors])
            digests = dict(zip(tensors, self._control.DigestTensors(names).digests, strict=True))
            for copy in self._local_copies:
                if all(_holds(copy, tensor, digest) for tensor, digest in digests.items()):
                    return copy
            return self._fetch_missing(load.model, digests, progress)
        except grpc.RpcError as error:
            raise ModelError(f"the weights could not be fetched ({status_of(error)[1]}): check the network") from None
        except OSError as error:
            raise ModelError(
                f"cannot store weights in {self._folder} ({error.strerror}): make room, or set --cache-dir"
            ) from None

    def vocabulary(self, model: str) -> pb.Vocabulary:
        try:
            return self._control.FetchVocabulary(pb.VocabularyRequest(model=model))
        except grpc.RpcError as error:
            raise ModelError(f"the vocabulary could not be fetched ({status_of(error)[1]}): try again") from None

    def _fetch_missing(self, model: str, digests: dict[Tensor, str], progress: Progress) -> TensorFiles:
        if not all(len(digest) == 32 and set(digest) <= _DIGEST_LETTERS for digest in digests.values()):
            raise ModelError("the coordinator sent a malformed digest: run the same release on both")
        self._folder.mkdir(parents=True, exist_ok=True)
        paths = {tensor: self._folder / digest for tensor, digest in digests.items()}
        missing = [tensor for tensor, path in paths.items() if not _is_intact(path, tensor, digests[tensor])]
        done, total = 0, sum(tensor.nbytes for tensor in missing)
        for tensor in missing:
            # Workers may share the folder, so each writes under a name of its own.
            partial = paths[tensor].with_suffix(f".{os.getpid()}-{threading.get_ident()}.part")
            try:
                with partial.open("wb") as file:
                    for piece in self._control.FetchTensor(pb.TensorRequest(model=model, name=tensor.name)):
                        done += file.write(piece.data)
                        progress("fetching weights", done, total)
                if not _is_intact(partial, tensor, digests[tensor]):
                    raise ModelError(f"{tensor.name} arrived damaged: check the network, and the coordinator's file")
                partial.replace(paths[tensor])
            finally:
                partial.unlink(missing_ok=True)
        return TensorFiles(paths)


def _holds(copy: GgufFile, tensor: Tensor, digest: str) -> bool:
    return copy.header.tensors.get(tensor.name) == tensor and tensor_digest(copy, tensor) == digest


def _is_intact(path: Path, tensor: Tensor, digest: str) -> bool:
    is_whole = path.is_file() and path.stat().st_size == tensor.nbytes
    return is_whole and tensor_digest(TensorFiles({tensor: path}), tensor) == digest
