"""The gRPC service on which a worker receives steps from the stage before its own."""

from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc

from ...engine.arrays import Bytes
from ...engine.errors import AccessError, RequestError
from ...proto import worker_pb2 as pb
from ...proto import worker_pb2_grpc as rpc
from ...proto.auth.trust import peer_identity
from ...proto.net.addresses import Address
from ...proto.net.channels import Tls, listen, renewing_credentials, server_options
from .chunking import gathered

_MAX_LINKS = 64  # each incoming stream holds a thread


class Receiver(rpc.PeerServicer):
    def __init__(
        self,
        address: Address,
        receive: Callable[[pb.Step, str, Bytes | None], None],
        current_tls: Callable[[], Tls | None],
        silence: float,
    ) -> None:
        """`receive` gets each step with its sender's identity, and its hidden states if they came in parts."""
        self.announced = ""
        self.revoked: Collection[str] = ()
        self._receive = receive
        self._server = grpc.server(ThreadPoolExecutor(_MAX_LINKS), options=server_options(silence))
        rpc.add_PeerServicer_to_server(self, self._server)
        self.address = listen(self._server, address, _credentials(current_tls))
        self._server.start()

    def Forward(self, request_iterator: Iterator[pb.Step], context: grpc.ServicerContext) -> pb.ForwardEnd:
        sender = self._caller(context)
        try:
            for step, hidden in gathered(request_iterator):
                self._receive(step, sender, hidden)
        except (AccessError, RequestError) as error:
            context.abort(grpc.StatusCode[error.code], str(error))
        return pb.ForwardEnd()

    def Echo(self, request: pb.Ping, context: grpc.ServicerContext) -> pb.Pong:
        self._caller(context)
        return pb.Pong(address=self.announced)

    def close(self) -> None:
        self._server.stop(grace=None).wait()

    def _caller(self, context: grpc.ServicerContext) -> str:
        identity = peer_identity(context)
        if identity in self.revoked:
            context.abort(grpc.StatusCode[AccessError.code], "this worker has been revoked")
        return identity


def _credentials(current_tls: Callable[[], Tls | None]) -> grpc.ServerCredentials | None:
    def pairs() -> list[tuple[bytes, bytes]]:
        tls = current_tls() or Tls()
        return [(tls.key or b"", tls.certificate or b"")]

    first = current_tls()
    return renewing_credentials(pairs, first.authority) if first else None
