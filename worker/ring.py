"""Long-lived gRPC streams that carry steps from worker to worker."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import grpc

from ..engine.errors import UnavailableError
from ..proto import worker_pb2 as pb
from ..proto import worker_pb2_grpc as rpc
from ..proto.addresses import Address
from ..proto.channels import SERVER_OPTIONS, listen, open_channel, status_of

_MAX_LINKS = 64  # each incoming stream holds a thread
_CONNECT_SECONDS = 5.0


class RingServer(rpc.RingServicer):
    def __init__(self, address: Address, deliver: Callable[[pb.Step], None]) -> None:
        self.announced = ""
        self._deliver = deliver
        self._server = grpc.server(ThreadPoolExecutor(_MAX_LINKS), options=SERVER_OPTIONS)
        rpc.add_RingServicer_to_server(self, self._server)
        self.address = listen(self._server, address)
        self._server.start()

    def Forward(self, request_iterator: Iterator[pb.Step], context: grpc.ServicerContext) -> pb.ForwardEnd:
        for step in request_iterator:
            self._deliver(step)
        return pb.ForwardEnd()

    def Echo(self, request: pb.Ping, context: grpc.ServicerContext) -> pb.Pong:
        return pb.Pong(address=self.announced)

    def close(self) -> None:
        self._server.stop(grace=None)


class Link:
    """To the next stage. `send` returns at once: a thread of gRPC's does the sending while the stage computes."""

    def __init__(self, worker: str, address: str, on_break: Callable[[str], None]) -> None:
        self._peer, self._on_break = f"worker {worker} at {address}", on_break
        self._outbox: SimpleQueue[pb.Step | None] = SimpleQueue()
        self._is_closed = False
        self._channel = open_channel(Address.parse(address))
        ring = rpc.RingStub(self._channel)
        try:
            ring.Echo(pb.Ping(), timeout=_CONNECT_SECONDS)
        except grpc.RpcError:
            self._channel.close()
            raise UnavailableError(f"cannot reach {self._peer}: open that port, or set its --advertise") from None
        self._call = ring.Forward.future(iter(self._outbox.get, None))
        self._call.add_done_callback(self._ended)

    def send(self, step: pb.Step) -> None:
        self._outbox.put(step)

    def close(self) -> None:
        self._is_closed = True
        self._outbox.put(None)
        self._channel.close()

    def _ended(self, call: grpc.RpcError) -> None:
        if not self._is_closed:
            self._on_break(f"the link to {self._peer} broke ({status_of(call)[1]})")
