"""A long-lived gRPC stream that carries steps to the next worker, and mends itself."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from itertools import count
from queue import Empty, SimpleQueue

from ...proto import worker_pb2 as pb
from .chunking import Outgoing
from .connections import BROKEN, Connection, LinkError, greet

_RETRY_SECONDS = 0.2
_LEAD_SECONDS = 0.0007  # long enough for the empty message to be out of the way
_LONGEST_ITERATION_SECONDS = 0.025  # of a longer one, less than a hundredth could be saved


class Sender:
    """`send` returns at once: a thread of gRPC's does the sending while the stage computes.

    A step's latest message is kept for as long as the step may be in flight, and sent again after a break. The
    receiver knows by its number whether it has had it.
    """

    def __init__(
        self, route: pb.Route, connect: Callable[[pb.Route], Connection], on_change: Callable[[str], None]
    ) -> None:
        """`on_change` gets the problem when the link goes down, and an empty string when it is up again."""
        self._route, self._connect, self._on_change = route, connect, on_change
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._numbers = count(1)
        self._kept: dict[int, Outgoing] = {}  # by id, in the order sent
        self._outbox: SimpleQueue[Outgoing | None] | None = None
        self._connection: Connection | None = None
        self._is_down = False
        self.keeps_warm = False
        threading.Thread(target=self._run, name="link", daemon=True).start()

    def send(self, message: Outgoing) -> None:
        step = message.step
        with self._lock:
            step.number = next(self._numbers)
            self._kept = {id: old for id, old in self._kept.items() if id >= step.oldest_in_flight and id != step.id}
            self._kept[step.id] = message
            if self._outbox:
                self._outbox.put(message)

    def redirect(self, route: pb.Route) -> None:
        self._disconnect(route)

    def close(self) -> None:
        self._closed.set()
        self._disconnect()

    def _run(self) -> None:
        while not self._closed.is_set():
            route, problem = self._route, BROKEN
            try:
                self._stream(route)
            except LinkError as error:
                problem = str(error)
            self._disconnect()
            if route is not self._route:  # it was redirected, which is no break
                continue
            if not (self._is_down or self._closed.is_set()):
                self._is_down = True
                self._on_change(problem)
            self._closed.wait(_RETRY_SECONDS)

    def _stream(self, route: pb.Route) -> None:
        connection = self._connect(route)
        with self._lock:
            self._connection = connection
            if self._closed.is_set() or route is not self._route:
                return
        greet(connection, route)
        with self._lock:
            self._outbox = outbox = SimpleQueue()
            for message in self._kept.values():
                outbox.put(message)
        if self._is_down:
            self._is_down = False
            self._on_change("")
        connection.carry(self._messages(outbox))

    def _messages(self, outbox: SimpleQueue[Outgoing | None]) -> Iterator[pb.Step]:
        timer = WarmUpTimer()
        while True:
            try:
                message = outbox.get(timeout=timer.seconds_to_warm_up() if self.keeps_warm else None)
            except Empty:
                yield pb.Step()  # addressed to no stage, so the receiver drops it
                message = outbox.get()
            if message is None:
                return
            timer.beat(message.step.id)
            yield from message.messages()

    def _disconnect(self, new_route: pb.Route | None = None) -> None:
        with self._lock:
            self._route = new_route or self._route
            outbox, connection, self._outbox, self._connection = self._outbox, self._connection, None, None
        if outbox:
            outbox.put(None)
        if connection:
            connection.close()


class WarmUpTimer:
    """Foresees when a multi-step decode will next leave, so that an empty message can be sent just before it.

    Between two iterations, whatever shares a core's caches pushes gRPC's code out of them, at both ends of the link.
    The empty message brings it back. In a virtual machine, the step then crosses in little over half the time.
    """

    def __init__(self) -> None:
        self._step, self._beats = 0, deque[float](maxlen=3)

    def beat(self, step: int) -> None:
        if step != self._step:
            self._step = step
            self._beats.clear()
        self._beats.append(time.monotonic())

    def seconds_to_warm_up(self) -> float | None:
        """None if there is no call for it, or no time."""
        if len(self._beats) < 3:
            return None
        first, second, latest = self._beats
        period = min(second - first, latest - second)
        wait = latest + period - _LEAD_SECONDS - time.monotonic()
        return wait if wait > 0 and period < _LONGEST_ITERATION_SECONDS else None
