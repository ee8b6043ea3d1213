"""A worker's stream to its coordinator. What it says while that is broken is sent when the next one opens."""

import threading
from collections.abc import Generator, Iterator
from queue import Empty, SimpleQueue

import grpc

from ...proto import worker_pb2 as pb
from ...proto.net.ledger import Ledger
from ...proto.worker_pb2_grpc import ControlStub


class ControlStream:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._ledger: Ledger[pb.WorkerEvent] = Ledger()
        self._outbox: SimpleQueue[pb.WorkerEvent | None] | None = None

    @property
    def is_connected(self) -> bool:
        return self._outbox is not None

    def tell(self, event: pb.WorkerEvent) -> None:
        with self._lock:
            self._ledger.stamp(event)
            if self._outbox:
                self._outbox.put(event)

    def session(
        self, channel: grpc.Channel, hello: pb.Hello, beat_seconds: float
    ) -> Generator[pb.WorkerOrder, None, None]:
        """Yields each order once, until the coordinator ends the session. Raises if the connection breaks."""
        with self._lock:
            if not hello.resumes:
                self._ledger = Ledger()
            self._outbox = outbox = SimpleQueue()
            for event in (pb.WorkerEvent(hello=hello), *self._ledger.unconfirmed):
                outbox.put(event)
        try:
            for order in ControlStub(channel).Session(self._events(outbox, beat_seconds)):
                with self._lock:
                    is_new = self._ledger.is_new(order)
                if is_new:
                    yield order
        finally:
            self.hang_up()

    def hang_up(self) -> None:
        """After what has been told so far."""
        with self._lock:
            if self._outbox:
                self._outbox.put(None)
            self._outbox = None

    def _events(self, outbox: SimpleQueue[pb.WorkerEvent | None], beat_seconds: float) -> Iterator[pb.WorkerEvent]:
        while True:
            try:
                event = outbox.get(timeout=beat_seconds)
            except Empty:
                event = pb.WorkerEvent(received=self._ledger.received)
            if event is None:
                return
            yield event
