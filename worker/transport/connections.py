"""The sender's end of a link, for as long as it stays up. There is a class for each way of making one."""

import threading
from collections.abc import Callable, Iterable, Iterator
from queue import Empty, SimpleQueue
from typing import Protocol

import grpc

from ...proto import worker_pb2 as pb
from ...proto.net.addresses import Address, resolved
from ...proto.net.channels import status_of
from ...proto.net.ways import CONNECT_SECONDS, RECEIVER, RECEIVER_IDENTITY
from ...proto.worker_pb2_grpc import PeerStub, RelayStub

BROKEN, _NO_ANSWER, _NO_CONNECTION = "the connection broke", "no answer", "no connection"


class LinkError(Exception):
    """A few words on why steps cannot cross."""


class Connection(Protocol):
    def ping(self, padding: bytes = b"") -> pb.Pong:
        """One round trip. The first also waits for the connection."""
        ...

    def carry(self, steps: Iterator[pb.Step]) -> None:
        """Blocks until the connection ends."""
        ...

    def close(self) -> None:
        """From any thread."""
        ...


class DirectConnection:
    def __init__(self, channel: grpc.Channel, address: Address) -> None:
        self._channel, self._address, self._peer = channel, address, PeerStub(channel)

    def ping(self, padding: bytes = b"") -> pb.Pong:
        try:
            return self._peer.Echo(pb.Ping(padding=padding), timeout=CONNECT_SECONDS)
        except (grpc.RpcError, ValueError) as error:
            problem = problem_of(error, _NO_CONNECTION) if resolved(self._address) else "its host is unknown"
            raise LinkError(problem) from None

    def carry(self, steps: Iterator[pb.Step]) -> None:
        try:
            self._peer.Forward(steps)
        except (grpc.RpcError, ValueError) as error:
            raise LinkError(problem_of(error, BROKEN)) from None

    def close(self) -> None:
        self._channel.close()


class _Stream:
    """One call carries pings and then steps one way, and pongs the other."""

    def __init__(self) -> None:
        self._sources: SimpleQueue[Iterable[pb.Step] | None] = SimpleQueue()
        self._pongs: SimpleQueue[pb.Pong | None] = SimpleQueue()
        self._closed, self._problem = threading.Event(), ""

    def ping(self, padding: bytes = b"") -> pb.Pong:
        self._sources.put([pb.Step(is_ping=True, hidden=padding)])
        try:
            pong = None if self._closed.is_set() else self._pongs.get(timeout=CONNECT_SECONDS)
        except Empty:
            raise LinkError(_NO_ANSWER) from None
        if pong is None:
            raise LinkError(self._problem or _NO_CONNECTION)
        return pong

    def carry(self, steps: Iterator[pb.Step]) -> None:
        self._sources.put(steps)
        self._closed.wait()
        raise LinkError(self._problem or BROKEN)

    def close(self) -> None:
        self._closed.set()
        self._sources.put(None)
        self._pongs.put(None)

    def _messages(self) -> Iterator[pb.Step]:
        while (source := self._sources.get()) is not None:
            yield from source


class ReversedConnection(_Stream):
    """Waits for the receiver's call."""

    def __init__(self, identity: str, on_close: Callable[[], object]) -> None:
        super().__init__()
        self.identity, self._on_close = identity, on_close  # the receiver's

    def serve(self, pongs: Iterator[pb.Pong]) -> Iterator[pb.Step]:
        """For the thread of that call."""
        for step in self._messages():
            yield step
            if step.is_ping:
                self._pongs.put(next(pongs, None))

    def close(self) -> None:
        super().close()
        self._on_close()


class RelayedConnection(_Stream):
    def __init__(self, channel: grpc.Channel, route: pb.Route) -> None:
        """`channel` leads to the coordinator."""
        super().__init__()
        self._channel = channel
        metadata = (RECEIVER, route.worker.encode()), (RECEIVER_IDENTITY, route.identity)
        pongs = RelayStub(channel).Send(self._messages(), metadata=metadata)
        threading.Thread(target=self._read, args=(pongs,), name="relay", daemon=True).start()

    def close(self) -> None:
        super().close()
        self._channel.close()

    def _read(self, pongs: Iterator[pb.Pong]) -> None:
        try:
            for pong in pongs:
                self._pongs.put(pong)
        except grpc.RpcError as error:
            self._problem = problem_of(error, "")
        finally:
            super().close()


def problem_of(error: Exception, usual: str) -> str:
    """gRPC raises ValueError if the channel was closed between two calls."""
    if not isinstance(error, grpc.RpcError):
        return usual
    code, details = status_of(error)
    if code in (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.FAILED_PRECONDITION):
        return details
    return _NO_ANSWER if code == grpc.StatusCode.DEADLINE_EXCEEDED else usual


def greet(connection: Connection, route: pb.Route) -> None:
    if route.peer_id not in ("", connection.ping().peer_id):
        raise LinkError("another worker answers there")
