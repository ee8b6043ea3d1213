"""One stage's thread: it loads the stage, then runs steps in the order they arrive."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from queue import SimpleQueue
from typing import Any

from ..engine.errors import LayerlineError, UnavailableError
from ..engine.models import load_family
from ..engine.stage import Stage
from ..engine.units import format_size
from ..proto import worker_pb2 as pb
from . import messages
from .devices import Devices
from .ring import Link
from .samplers import StepSampler
from .weights import WeightStore

log = logging.getLogger(__name__)

_PROGRESS_SECONDS = 0.25


@dataclass(frozen=True)
class Host:
    """What a worker lends to its stages."""

    devices: Devices
    weights: WeightStore
    tell_coordinator: Callable[[pb.WorkerEvent], None]
    deliver_here: Callable[[pb.Step], None]


class _Stopped(Exception):
    pass


class StageRunner:
    def __init__(self, load: pb.LoadStage, host: Host, after: list["StageRunner"]) -> None:
        """Loading starts once the runners in `after` have given back their memory."""
        self._load, self._host = load, host
        self._inbox: SimpleQueue[pb.Step | None] = SimpleQueue()
        self._recalled: set[int] = set()
        self._is_stopping = False
        self._busy_seconds = 0.0
        self._last_progress = 0.0
        self.thread = threading.Thread(target=self._run, args=(after,), name="stage", daemon=True)
        self.thread.start()

    def submit(self, step: pb.Step) -> None:
        self._inbox.put(step)

    def recall(self, step: int) -> None:
        # A recall that comes too late leaves its id behind; only the latest few can still matter.
        self._recalled = {step, *sorted(self._recalled)[-256:]}

    def stop(self) -> None:
        self._is_stopping = True
        self._inbox.put(None)

    def _run(self, after: list["StageRunner"]) -> None:
        while after:
            after.pop().thread.join()
        try:
            with ExitStack() as cleanup:
                send = self._host.deliver_here
                if self._load.next_worker:
                    link = Link(
                        self._load.next_worker, self._load.next_address, partial(self._report_failure, blames_link=True)
                    )
                    send = cleanup.enter_context(closing(link)).send
                stage = cleanup.enter_context(closing(self._open_stage()))
                sampler = StepSampler(stage, partial(self._host.weights.vocabulary, self._load.model))
                self._report(loaded=True)
                while (step := self._inbox.get()) is not None and not self._is_stopping:
                    self._run_step(stage, sampler, step, send)
        except _Stopped:
            pass
        except LayerlineError as error:
            self._report_failure(str(error), blames_link=isinstance(error, UnavailableError))
        except Exception as error:  # the coordinator must hear of a bug too, or its requests would hang
            log.exception("A stage failed")
            self._report_failure(f"an internal error, {error!r}: please report it")

    def _open_stage(self) -> Stage:
        load = self._load
        family = load_family(messages.header_of(load.model))
        layers = range(load.first_layer, load.last_layer + 1)
        source = self._host.weights.source_for(load.model, family.program(layers).tensors, self._report_progress)
        self._report(progress="loading weights")
        stage = Stage(family, layers, self._host.devices.for_stage(load.slot), source, messages.limits_of(load))
        log.info("Holding layers %d-%d of %s", load.first_layer, load.last_layer, load.model.name)
        return stage

    def _run_step(self, stage: Stage, sampler: StepSampler, step: pb.Step, send: Callable[[pb.Step], None]) -> None:
        started = time.perf_counter()
        batch = messages.batch_of(step)
        values = stage.forward(batch, messages.hidden_of(step))
        if stage.is_last:
            result = sampler.sample(step, batch, values)
            result.is_final |= step.laps <= 1 or step.id in self._recalled
        else:
            result, step.hidden = None, values.tobytes()
            step.address.stage += 1
        self._busy_seconds += time.perf_counter() - started
        step.busy_seconds.append(self._busy_seconds)
        if result is None:
            send(step)
            return
        if not result.is_final:  # the ring first: it is what the next token waits for
            send(messages.next_lap(step, batch, list(result.tokens)))
        result.busy_seconds.extend(step.busy_seconds)
        self._host.tell_coordinator(pb.WorkerEvent(result=result))

    def _report_progress(self, what: str, done: int, total: int) -> None:
        if self._is_stopping:
            raise _Stopped
        if time.monotonic() - self._last_progress > _PROGRESS_SECONDS:
            self._last_progress = time.monotonic()
            self._report(progress=f"{what}: {format_size(done)} of {format_size(total)}")

    def _report_failure(self, failure: str, blames_link: bool = False) -> None:
        if not self._is_stopping:
            log.error("Layers %d-%d: %s", self._load.first_layer, self._load.last_layer, failure)
            self._report(failure=failure, blames_link=blames_link)

    def _report(self, **fields: Any) -> None:
        self._host.tell_coordinator(pb.WorkerEvent(report=pb.StageReport(address=self._load.address, **fields)))
