"""One stage's thread: it loads the stage, serves one plan after another with it, and reports a failure."""

import logging
import threading
from contextlib import closing
from queue import SimpleQueue
from typing import NamedTuple

from ...engine.errors import BackendError, LayerlineError, NumericError
from ...engine.models.draft_head import DraftHead, load_draft_head
from ...engine.runtime.stage import Stage
from ...proto import worker_pb2 as pb
from ...proto.net.allocator import expect_messages_of
from ..services import Services
from ..transport import wire
from ..weights.store import Watched
from .assignment import Assignment, Stopped, reporting_failure
from .samplers import StepSampler
from .step_loop import StepLoop

log = logging.getLogger(__name__)


class Summary(NamedTuple):
    """Of a stage, for a tab to show."""

    model: str
    layers: tuple[int, int]
    is_loaded: bool
    progress: tuple[str, int, int]  # what it is doing, with the bytes that are done and their total
    rows: int
    busy_seconds: float


class StageRunner:
    def __init__(self, assignment: Assignment, services: Services, after: list[threading.Thread]) -> None:
        """Loading starts once the threads in `after` have given back their memory."""
        self.assignment = assignment  # the latest
        self.is_loaded = False
        self._load, self._services = assignment.load, services
        self._assignments: SimpleQueue[Assignment | None] = SimpleQueue()
        self._assignments.put(assignment)
        self._lock, self._is_stopping = threading.Lock(), False
        self._loop: StepLoop | None = None  # of the latest plan that it has served
        self._on_cpu, self._progress = "", ("starting", 0, 0)
        self.thread = threading.Thread(target=self._run, args=(after,), name="stage", daemon=True)
        self.thread.start()

    def take(self, assignment: Assignment) -> bool:
        """Serves a new plan with the weights that it has, if they are the ones needed."""
        with self._lock:
            if self._is_stopping or not wire.can_serve(self._load, assignment.load):
                return False
            self.assignment = assignment
            self._assignments.put(assignment)
        log.info("Keeping layers %d-%d of %s", self._load.first_layer, self._load.last_layer, self._load.model.name)
        return True

    def summary(self) -> Summary:
        load, work = self._load, (self._loop.rows, self._loop.busy_seconds) if self._loop else (0, 0)
        return Summary(load.model.name, (load.first_layer, load.last_layer), self.is_loaded, self._progress, *work)

    def stop(self) -> None:
        self._is_stopping = True
        self.assignment.end()
        self._assignments.put(None)

    def _run(self, after: list[threading.Thread]) -> None:
        while after:
            after.pop().join()
        with reporting_failure(self._fail):
            with closing(self._open_stage()) as stage:
                self.is_loaded = True
                sampler = StepSampler(
                    stage.vocabulary, lambda: self._services.weights.vocabulary(self.assignment.load.model)
                )
                while assignment := self._assignments.get():
                    self._loop = StepLoop(stage, sampler, assignment, self._services)
                    assignment.report(loaded=pb.Loaded(on_cpu=self._on_cpu, has_draft_head=bool(stage.head)))
                    self._loop.run()
            log.info("Freed layers %d-%d of %s", self._load.first_layer, self._load.last_layer, self._load.model.name)

    def _open_stage(self) -> Stage:
        load = self._load
        family = wire.family_of(load.model)
        layers, limits = wire.layers_of(load, family), wire.limits_of(load)
        backend = self._services.devices.for_stage(load.device_index, load.ram_layers, load.streams_experts)
        self._on_cpu = backend.describe_fallback(family.program(layers))

        def open_with(head: DraftHead | None) -> Stage:
            tensors = tuple(dict.fromkeys([*family.stage_tensors(layers), *(head.draft.tensors if head else ())]))
            source = self._services.weights.source_for(load.model, tensors, self._report_progress)
            self.assignment.report(progress="loading weights")
            return Stage(family, layers, backend, Watched(source, tensors, self._report_progress), limits, head)

        stage = None
        try:
            if load.with_draft_head and not self._on_cpu:
                stage = open_with(load_draft_head(family))
        except LayerlineError as error:
            log.warning("Going on without the draft head: %s", error)
        stage = stage or open_with(None)
        if len(layers) < family.layers:
            expect_messages_of(4 * limits.rows * family.carried.width)
        log.info("Holding layers %d-%d of %s", load.first_layer, load.last_layer, load.model.name)
        if stage.head:
            log.info("Holding its draft head too")
        if self._on_cpu:
            log.warning("Running on the CPU: %s", self._on_cpu)
        return stage

    def _report_progress(self, what: str, done: int, total: int) -> None:
        if self._is_stopping:
            raise Stopped
        self._progress = what, done, total
        self.assignment.report_progress(what, done, total)

    def _fail(self, failure: str, error: Exception) -> None:
        with self._lock:
            was_stopping, self._is_stopping = self._is_stopping, True
        if was_stopping:
            return
        log.error("Layers %d-%d: %s", self._load.first_layer, self._load.last_layer, failure)
        step = self._loop.step_id if self._loop and self._loop.assignment is self.assignment else 0
        sequences = error.sequences if isinstance(error, NumericError) else ()
        self.assignment.report(failure=failure, step=step, sequences=sequences)
        if self.is_loaded or isinstance(error, BackendError):
            self._services.check_device(self._load.device_index)
