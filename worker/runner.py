"""One stage's thread: it loads the stage, then runs steps in the order they arrive, for one plan after another."""

import logging
import threading
import time
from contextlib import closing
from queue import SimpleQueue

from ..engine.backends.names import family_of
from ..engine.errors import BackendError, LayerlineError, NumericError, internal_problem
from ..engine.expert_cache import CachedExperts
from ..engine.stage import Stage
from ..engine.units import format_size
from ..proto import worker_pb2 as pb
from ..proto.allocator import expect_messages_of
from . import messages
from .assignment import Assignment
from .devices import Devices
from .host import Host
from .huddle import Huddle
from .lookahead import Lookahead
from .parcels import Incoming
from .samplers import StepSampler
from .weights import Watched

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 0.25


class _Stopped(Exception):
    pass


def may_huddle(stage: Stage, devices: Devices, slot: int) -> bool:
    """Not if it needs the other cores, to compute or to read experts."""
    is_on_gpu = family_of(devices.backends[slot].device.backend) not in ("cpu", "reference")
    return is_on_gpu and not devices.overrides and not isinstance(stage.executable, CachedExperts)


class StageRunner:
    def __init__(self, assignment: Assignment, host: Host, after: list["StageRunner"]) -> None:
        """Loading starts once the runners in `after` have given back their memory."""
        self.assignment = assignment  # the latest
        self.is_loaded = False
        self._load, self._host = assignment.load, host
        self._assignments: SimpleQueue[Assignment | None] = SimpleQueue()
        self._assignments.put(assignment)
        self._lock, self._is_stopping = threading.Lock(), False
        self._running: tuple[Assignment, int] | None = None  # with the step's id
        self._busy_seconds = self._last_progress = 0.0
        self.thread = threading.Thread(target=self._run, args=(after,), name="stage", daemon=True)
        self.thread.start()

    def take(self, assignment: Assignment) -> bool:
        """Serves a new plan with the weights that it has, if they are the ones needed."""
        with self._lock:
            if self._is_stopping or not messages.can_serve(self._load, assignment.load):
                return False
            self.assignment = assignment
            self._assignments.put(assignment)
        log.info("Keeping layers %d-%d of %s", self._load.first_layer, self._load.last_layer, self._load.model.name)
        return True

    def stop(self) -> None:
        self._is_stopping = True
        self.assignment.end()
        self._assignments.put(None)

    def _run(self, after: list["StageRunner"]) -> None:
        while after:
            after.pop().thread.join()
        try:
            with closing(self._open_stage()) as stage:
                self.is_loaded = True
                sampler = StepSampler(stage, lambda: self._host.weights.vocabulary(self.assignment.load.model))
                while assignment := self._assignments.get():
                    self._serve(stage, sampler, assignment)
            log.info("Freed layers %d-%d of %s", self._load.first_layer, self._load.last_layer, self._load.model.name)
        except _Stopped:
            pass
        except LayerlineError as error:
            self._fail(str(error), error)
        except Exception as error:  # the coordinator must hear of a bug too, or its requests would hang
            log.exception("A stage failed")
            self._fail(internal_problem(error), error)

    def _open_stage(self) -> Stage:
        load = self._load
        family = messages.family_of(load.model)
        layers, limits = messages.layers_of(load, family), messages.limits_of(load)
        backend, tensors = self._host.devices.for_stage(load.slot), family.program(layers).tensors
        source = self._host.weights.source_for(load.model, tensors, self._report_progress)
        self.assignment.report(progress="loading weights")
        stage = Stage(family, layers, backend, Watched(source, tensors, self._report_progress), limits)
        if len(layers) < family.layers:
            expect_messages_of(4 * limits.rows * family.width)
        log.info("Holding layers %d-%d of %s", load.first_layer, load.last_layer, load.model.name)
        return stage

    def _serve(self, stage: Stage, sampler: StepSampler, assignment: Assignment) -> None:
        stage.samplers.clear()
        self._busy_seconds = 0.0
        assignment.report(loaded=True)
        link, lookahead = assignment.link, Lookahead(stage)
        with closing(Huddle(bool(link) and may_huddle(stage, self._host.devices, self._load.slot))) as huddle:
            while (parcel := assignment.inbox.get()) is not None and not assignment.is_over:
                self._running = assignment, parcel.step.id
                with huddle.around(len(parcel.step.tokens) // 4):
                    result = self._run_step(stage, sampler, lookahead, parcel, assignment)
                    if result is not None:
                        huddle.let_step_leave()  # the ring first: it is what the next token waits for
                        result.busy_seconds.extend(parcel.step.busy_seconds)
                        self._host.tell_coordinator(pb.WorkerEvent(result=result))
                if link:
                    link.keeps_warm = huddle.is_gathered
                huddle.poll(assignment.inbox.empty, lookahead.prepare)

    def _run_step(
        self, stage: Stage, sampler: StepSampler, lookahead: Lookahead, parcel: Incoming, assignment: Assignment
    ) -> pb.StepResult | None:
        """Sends the step on. Only the last stage has a result."""
        started, step = time.perf_counter(), parcel.step
        batch = lookahead.batch_of(step)
        hidden = messages.hidden_of(parcel)
        if stage.is_last:
            result = sampler.sample(step, batch, stage.score(batch, hidden))
            result.is_final |= step.laps <= 1 or step.id in assignment.recalled
        else:
            result, hidden = None, stage.forward(batch, hidden)
            step.address.stage += 1
        self._busy_seconds += time.perf_counter() - started
        step.busy_seconds.append(self._busy_seconds)
        if result is None:
            assignment.send(step, hidden)
        elif not result.is_final:
            assignment.send(messages.next_lap(step, batch, list(result.tokens)))
        return result

    def _report_progress(self, what: str, done: int, total: int) -> None:
        if self._is_stopping:
            raise _Stopped
        if time.monotonic() - self._last_progress > _PROGRESS_SECONDS:
            self._last_progress = time.monotonic()
            self.assignment.report(progress=f"{what}: {format_size(done)} of {format_size(total)}" if total else what)

    def _fail(self, failure: str, error: Exception) -> None:
        with self._lock:
            was_stopping, self._is_stopping = self._is_stopping, True
        if was_stopping:
            return
        log.error("Layers %d-%d: %s", self._load.first_layer, self._load.last_layer, failure)
        step = self._running[1] if self._running and self._running[0] is self.assignment else 0
        sequences = error.sequences if isinstance(error, NumericError) else ()
        self.assignment.report(failure=failure, step=step, sequences=sequences)
        if self.is_loaded or isinstance(error, BackendError):
            self._host.check_device(self._load.slot)
