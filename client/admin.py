"""The client for administration."""

import os
from typing import Any

import grpc

from ..proto import coordinator_pb2 as pb
from ..proto.coordinator_pb2_grpc import AdminStub
from ..proto.net.addresses import DEFAULT_COORDINATOR
from ..proto.net.channels import open_channel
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

    def add_key(self, name: str) -> str:
        return self._call("EditKeys", pb.KeysRequest(add=_text(name))).new_key

    def remove_key(self, name: str) -> None:
        self._call("EditKeys", pb.KeysRequest(remove=_text(name)))

    def rotate_admin_key(self) -> str:
        """This client's own key is then no longer valid."""
        return self._call("RotateAdminKey", pb.Done()).new_key

    def _call(self, method: str, request: Any, seconds: float | None = _CALL_SECONDS) -> Any:
        connection = self._connection
        with open_channel(connection.address, connection.trust()) as channel:
            try:
                return getattr(AdminStub(channel), method)(request, timeout=seconds, metadata=connection.metadata)
            except grpc.RpcError as error:
                raise connection.explain(error) from None


def _text(name: str) -> str:
    """Never empty, which a message could not tell from no name at all."""
    return name.encode(errors="replace").decode() or "?"
