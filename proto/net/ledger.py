"""Numbers the messages of a worker's sessions, so that each arrives exactly once, however often a session breaks."""

from collections import deque
from typing import Generic, TypeVar

from ..worker_pb2 import WorkerEvent, WorkerOrder

Sent = TypeVar("Sent", WorkerEvent, WorkerOrder)


class Ledger(Generic[Sent]):
    """One end's record. A new session starts by sending `unconfirmed` again."""

    def __init__(self) -> None:
        self.unconfirmed: deque[Sent] = deque()
        self.received = 0
        self._sent = 0

    def stamp(self, message: Sent) -> None:
        self._sent += 1
        message.number, message.received = self._sent, self.received
        self.unconfirmed.append(message)

    def is_new(self, message: WorkerEvent | WorkerOrder) -> bool:
        """Call it once for each message from the other end."""
        while self.unconfirmed and self.unconfirmed[0].number <= message.received:
            self.unconfirmed.popleft()
        if 0 < message.number <= self.received:
            return False
        self.received = message.number or self.received
        return True
