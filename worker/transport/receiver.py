"""Where a worker receives steps from the stage before its own: its gRPC service, and the calls that it makes back."""

import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue

import grpc

from ...engine.arrays import Bytes
from ...engine.errors import AccessError, RequestError
from ...proto import worker_pb2 as pb
from ...proto import worker_pb2_grpc as rpc
from ...proto.auth.trust import peer_identity
from ...proto.net.addresses import Address
from ...proto.net.channels import Tls, listen, renewing_credentials, server_options
from ...proto.net.ways import TICKET
from .chunking import gathered
from .dialer import Dialer

_MAX_LINKS = 64  # each incoming stream holds a thread
_REVOKED = "this worker has been revoked"


class Receiver(rpc.PeerServicer):
    def __init__(
        self,
        address: Address,
        receive: Callable[[pb.Step, str, Bytes | None], None],
        dialer: Dialer,
        current_tls: Callable[[], Tls | None],
        silence: float,
    ) -> None:
        """`receive` gets each step with its sender's identity, and its hidden states if they came in parts."""
        self.pong = pb.Pong()
        self.revoked: Collection[str] = ()
        self._receive, self._dialer = receive, dialer
        self._server = grpc.server(ThreadPoolExecutor(_MAX_LINKS), options=server_options(silence))
        rpc.add_PeerServicer_to_server(self, self._server)
        self.address = listen(self._server, address, _credentials(current_tls))
        self._server.start()

    def Forward(self, request_iterator: Iterator[pb.Step], context: grpc.ServicerContext) -> pb.ForwardEnd:
        sender = self._caller(context)
        try:
            self._take(request_iterator, sender)
        except (AccessError, RequestError) as error:
            context.abort(grpc.StatusCode[error.code], str(error))
        return pb.ForwardEnd()

    def Collect(self, request_iterator: Iterator[pb.Pong], context: grpc.ServicerContext) -> Iterator[pb.Step]:
        ticket = str(dict(context.invocation_metadata()).get(TICKET))
        try:
            connection = self._dialer.claim(ticket, self._caller(context))
        except AccessError as error:
            context.abort(grpc.StatusCode[error.code], str(error))
        if not context.add_callback(connection.close):  # the call has ended already
            connection.close()
        return connection.serve(request_iterator)

    def Echo(self, request: pb.Ping, context: grpc.ServicerContext) -> pb.Pong:
        self._caller(context)
        return self.pong

    def call_back(self, order: pb.Callback) -> None:
        """For a sender that cannot dial this worker."""
        if order.identity not in self.revoked:
            threading.Thread(target=self._collect, args=(order,), name="link", daemon=True).start()

    def close(self) -> None:
        self._server.stop(grace=None).wait()

    def _collect(self, order: pb.Callback) -> None:
        """The sender reports any trouble, and asks again."""
        pongs: SimpleQueue[pb.Pong | None] = SimpleQueue()

        def without_pings(messages: Iterable[pb.Step]) -> Iterator[pb.Step]:
            for message in messages:
                if message.is_ping:
                    pongs.put(self.pong)
                else:
                    yield message

        dialer = self._dialer
        channel = dialer.to_worker(order.identity, order.address) if order.address else dialer.to_coordinator()
        with channel, suppress(grpc.RpcError, AccessError, RequestError):
            source = rpc.PeerStub(channel) if order.address else rpc.RelayStub(channel)
            try:
                messages = source.Collect(iter(pongs.get, None), metadata=[(TICKET, order.ticket)])
                self._take(without_pings(messages), order.identity)
            finally:
                pongs.put(None)

    def _take(self, messages: Iterable[pb.Step], sender: str) -> None:
        for step, hidden in gathered(messages):
            if sender in self.revoked:
                raise AccessError(_REVOKED)
            self._receive(step, sender, hidden)

    def _caller(self, context: grpc.ServicerContext) -> str:
        identity = peer_identity(context)
        if identity in self.revoked:
            context.abort(grpc.StatusCode[AccessError.code], _REVOKED)
        return identity


def _credentials(current_tls: Callable[[], Tls | None]) -> grpc.ServerCredentials | None:
    def pairs() -> list[tuple[bytes, bytes]]:
        tls = current_tls() or Tls()
        return [(tls.key or b"", tls.certificate or b"")]

    first = current_tls()
    return renewing_credentials(pairs, first.authority) if first else None
