"""The client for administration."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any

import grpc

from ..engine.errors import RequestError
from ..engine.progress import Progress, no_progress
from ..proto import coordinator_pb2 as pb
from ..proto.convert import as_dicts
from ..proto.coordinator_pb2_grpc import AdminStub
from ..proto.net.addresses import DEFAULT_COORDINATOR
from ..proto.net.channels import open_channel
from ..proto.training import pieces_of
from .connection import Connection

_CALL_SECONDS = 30.0


class Admin:
    def __init__(
        self,
        address: str = DEFAULT_COORDINATOR,
        *,
        admin_key: str | None = None,
        ca: str | os.PathLike[str] | None = None,
        insecure: bool = False,
    ) -> None:
        self._connection = Connection(address, admin_key, ca, insecure)

    def drain(self, worker: str, force: bool = False) -> None:
        """Returns once others serve its layers. With `force`, even if they cannot."""
        self._call("Drain", pb.DrainRequest(name=_text(worker), force=force), seconds=None)

    def resume(self, worker: str) -> None:
        self._call("Resume", pb.WorkerName(name=_text(worker)))

    def revoke(self, worker: str) -> tuple[str, str]:
        """Rotates the token too, and returns what `token` does."""
        reply = self._call("Revoke", pb.WorkerName(name=_text(worker)))
        return reply.address, reply.token

    def token(self, rotate: bool = False) -> tuple[str, str]:
        """(the address that workers join, the token that they need)"""
        reply = self._call("GetToken", pb.TokenRequest(rotate=rotate))
        return reply.address, reply.token

    def key_names(self) -> list[str]:
        return list(self._call("EditKeys", pb.KeysRequest()).names)

    def keys(self) -> list[dict[str, Any]]:
        """Each key's usage and limits, with the fields of `KeyStatus` in coordinator.proto."""
        return as_dicts(self._call("EditKeys", pb.KeysRequest()).keys)

    def add_key(
        self,
        name: str,
        *,
        models: Sequence[str] | None = None,
        max_requests: int | None = None,
        sees_usage: bool | None = None,
    ) -> str:
        """Returns the key, which cannot be asked for again."""
        request = _with_limits(models, max_requests, sees_usage)
        request.add = _text(name)
        return self._call("EditKeys", request).new_key

    def change_key(
        self,
        name: str,
        *,
        models: Sequence[str] | None = None,
        max_requests: int | None = None,
        sees_usage: bool | None = None,
    ) -> None:
        """What is None stays as it is. `models=[]` and `max_requests=0` lift those limits."""
        request = _with_limits(models, max_requests, sees_usage)
        request.change = _text(name)
        self._call("EditKeys", request)

    def remove_key(self, name: str) -> None:
        self._call("EditKeys", pb.KeysRequest(remove=_text(name)))

    def rotate_admin_key(self) -> str:
        """This client's own key is then no longer valid."""
        return self._call("RotateAdminKey", pb.Done()).new_key

    def load(self, model: str) -> None:
        """Returns once it is ready. Idle models make room for it."""
        self._call("Load", pb.ModelName(name=_text(model)), seconds=None)

    def unload(self, model: str) -> None:
        """Returns once its open answers are complete. The next request loads it again."""
        self._call("Unload", pb.ModelName(name=_text(model)), seconds=None)

    def add_model(self, source: str, name: str = "", progress: Progress = no_progress) -> str:
        """Has the coordinator download a model if need be, and offer it. Returns what requests call it."""
        request, served = pb.AddModelRequest(source=_text(source), name=name and _text(name)), ""
        with self._stub() as stub:
            for event in stub.AddModel(request, metadata=self._connection.metadata):
                served = event.name
                if event.total:
                    progress(event.task, event.done, event.total)
        return served

    def remove_model(self, name: str) -> None:
        """Undoes `add_model`. The file stays."""
        self._call("RemoveModel", pb.ModelName(name=_text(name)))

    def train(
        self, start: pb.TrainStart, files: Mapping[str, bytes], stop: SimpleQueue[bool]
    ) -> Iterator[pb.TrainEvent]:
        """For `layerline train`. Putting True into `stop`, as a signal handler may, ends the job with a checkpoint."""

        def requests() -> Iterator[pb.TrainRequest]:
            yield from (pb.TrainRequest(piece=piece) for name, data in files.items() for piece in pieces_of(name, data))
            yield pb.TrainRequest(start=start)
            if stop.get():
                yield pb.TrainRequest(stop=True)

        try:
            with self._stub() as stub:
                yield from stub.Train(requests(), metadata=self._connection.metadata)
        finally:
            stop.put(False)

    def requests(self) -> list[dict[str, Any]]:
        """Those that are running or queued, with the fields of `RequestStatus` in coordinator.proto."""
        return as_dicts(self._call("ListRequests", pb.Done()).requests)

    def cancel(self, request_id: str) -> None:
        self._call("CancelRequests", pb.CancelRequest(id=_text(request_id)))

    def cancel_all(self, key_name: str) -> int:
        """Returns how many requests that key had."""
        return len(self._call("CancelRequests", pb.CancelRequest(key=_text(key_name))).requests)

    def _call(self, method: str, request: Any, seconds: float | None = _CALL_SECONDS) -> Any:
        with self._stub() as stub:
            return getattr(stub, method)(request, timeout=seconds, metadata=self._connection.metadata)

    @contextmanager
    def _stub(self) -> Iterator[AdminStub]:
        connection = self._connection
        with open_channel(connection.address, connection.trust()) as channel:
            try:
                yield AdminStub(channel)
            except grpc.RpcError as error:
                raise connection.explain(error) from None


def _with_limits(models: Sequence[str] | None, max_requests: int | None, sees_usage: bool | None) -> pb.KeysRequest:
    if max_requests is not None and not 0 <= max_requests < 2**32:
        raise RequestError(f"max_requests is {max_requests}: give a count, or 0 for no limit")
    if isinstance(models, str):
        raise RequestError("models is one string: give a list of names")
    names = None if models is None else pb.ModelNames(names=map(_text, models))
    return pb.KeysRequest(models=names, max_requests=max_requests, sees_usage=sees_usage)


def _text(name: str) -> str:
    """Never empty, which a message could not tell from no name at all."""
    return name.encode(errors="replace").decode() or "?"
