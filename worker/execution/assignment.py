"""A stage's place in one plan: where its steps come from, and where they go."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from queue import SimpleQueue
from typing import Any

from ...engine.arrays import Floats
from ...engine.errors import AccessError, LayerlineError, internal_problem
from ...engine.units import format_size
from ...proto import worker_pb2 as pb
from ..services import Services
from ..transport.chunking import Incoming, Outgoing
from ..transport.sender import Sender

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 0.25


class Stopped(Exception):
    """Ends the thread of a stage that is no longer wanted."""


@contextmanager
def reporting_failure(fail: Callable[[str, Exception], None]) -> Iterator[None]:
    """Surrounds the work of a stage's thread. `fail` is given the message for the user, and the error."""
    try:
        yield
    except Stopped:
        pass
    except LayerlineError as error:
        fail(str(error), error)
    except Exception as error:  # the coordinator must hear of a bug too, or its requests would hang
        log.exception("A stage failed")
        fail(internal_problem(error), error)


class Assignment:
    def __init__(self, load: pb.LoadStage, services: Services) -> None:
        self.load, self._services = load, services
        self.inbox: SimpleQueue[Incoming | None] = SimpleQueue()
        self.ended_early: set[int] = set()  # multi-step decodes, by the id of their step
        self.is_over = False
        self._lock, self._received = threading.Lock(), 0
        self._last_progress = 0.0
        self.sender = None
        if load.HasField("next"):
            self.sender = Sender(load.next, services.connect, lambda problem: self.report(link_problem=problem))

    def send(self, step: pb.Step, hidden: Floats | None = None) -> None:
        if self.sender:
            self.sender.send(Outgoing(step) if hidden is None else Outgoing.of(step, hidden))
            return
        if hidden is not None:
            step.hidden = hidden.tobytes()
        self._services.deliver_here(step)

    def receive(self, message: Incoming, sender: str) -> None:
        """From another worker, which sends a step again if it may have been lost."""
        if sender != self.load.previous_identity:
            raise AccessError("this stage takes steps only from the one before it")
        step = message.step
        with self._lock:
            if step.number > self._received + 1:
                self.report(failure="a step was lost on its way here", blames_link=True)
            elif step.number > self._received:
                self._received = step.number
                self.inbox.put(message)

    def end_iterations(self, step: int) -> None:
        # An order that comes too late leaves its id behind; only the latest few can still matter.
        self.ended_early = {step, *sorted(self.ended_early)[-256:]}

    def report(self, **fields: Any) -> None:
        if not self.is_over:
            self._services.tell_coordinator(pb.WorkerEvent(report=pb.StageReport(address=self.load.address, **fields)))

    def report_progress(self, what: str, done: int, total: int) -> None:
        if time.monotonic() - self._last_progress > _PROGRESS_SECONDS:
            self._last_progress = time.monotonic()
            self.report(progress=f"{what}: {format_size(done)} of {format_size(total)}" if total else what)

    def end(self) -> None:
        self.is_over = True
        self.inbox.put(None)
        if self.sender:
            self.sender.close()
