"""Runs a stage's steps in the order they arrive, for as long as one plan lasts."""

import time
from contextlib import closing

import numpy as np

from ...engine.backends.names import backend_kind
from ...engine.graph.batch import Batch
from ...engine.runtime.stage import Stage
from ...engine.sampling.verify import is_void
from ...proto import worker_pb2 as pb
from ..devices import Devices
from ..services import Services
from ..transport import wire
from ..transport.chunking import Incoming
from .assignment import Assignment
from .cpu_affinity import CpuAffinity
from .next_batch import NextBatch
from .samplers import StepSampler


def may_pin_threads(stage: Stage, devices: Devices, device_index: int) -> bool:
    """Not if it needs the other cores, to compute or to read experts."""
    is_on_gpu = backend_kind(devices.backends[device_index].device.backend) not in ("cpu", "reference")
    return is_on_gpu and not (stage.needs_host or devices.tab)


class StepLoop:
    def __init__(self, stage: Stage, sampler: StepSampler, assignment: Assignment, services: Services) -> None:
        self.assignment = assignment
        self.step_id = 0  # of the latest step
        self._stage, self._sampler, self._services = stage, sampler, services
        self.busy_seconds, self.rows = 0.0, 0
        sampler.clear()

    def run(self) -> None:
        assignment, sender, next_batch = self.assignment, self.assignment.sender, NextBatch(self._stage)
        with closing(
            CpuAffinity(
                bool(sender) and may_pin_threads(self._stage, self._services.devices, assignment.load.device_index)
            )
        ) as affinity:
            while (incoming := assignment.inbox.get()) is not None and not assignment.is_over:
                self.step_id, started = incoming.step.id, time.perf_counter()
                batch = next_batch.batch_of(incoming.step)
                can_draw = self._stage.can_draw(batch) and not incoming.step.head_drafts
                draws = self._sampler.draws_for(incoming.step, batch) if can_draw else None
                if draws is not None and self._stage.can_run_ahead:
                    self._run_ahead(incoming.step, batch, draws, started)
                    continue
                with affinity.around(batch.rows):
                    if (result := self._run_step(incoming, batch, draws, started)) is not None:
                        affinity.let_step_leave()  # the next iteration first: it is what the next token waits for
                        result.busy_seconds.extend(incoming.step.busy_seconds)
                        self._services.tell_coordinator(pb.WorkerEvent(result=result))
                if sender:
                    sender.keeps_warm = affinity.is_pinned
                affinity.poll(assignment.inbox.empty, next_batch.prepare)

    def _run_ahead(self, step: pb.Step, batch: Batch, draws: np.ndarray, started: float) -> None:
        """Multi-step decode on a GPU that has the whole model: it starts each iteration before the last is reported.

        An iteration that has begun is always reported, so the step goes on for one more after a token that ends it.
        """
        assignment, should_end = self.assignment, False
        device = self._stage.start_drawing(batch, None, draws, step.iterations)
        for left in reversed(range(max(1, step.iterations))):
            should_end |= step.id in assignment.ended_early or not assignment.inbox.empty()
            if not (is_final := should_end or not left):
                device.draw_again()
            result = self._sampler.take_drawn(step, batch, device.drawn())
            should_end, result.is_final = result.is_final, is_final
            self.busy_seconds, started = self.busy_seconds + (now := time.perf_counter()) - started, now
            result.busy_seconds.append(self.busy_seconds)
            self._services.tell_coordinator(pb.WorkerEvent(result=result))
            if is_final:
                return

    def _run_step(
        self, incoming: Incoming, batch: Batch, draws: np.ndarray | None, started: float
    ) -> pb.StepResult | None:
        """Sends the step on. Only the last stage has a result."""
        step, hidden = incoming.step, wire.hidden_of(incoming)
        if step.HasField("image"):
            hidden = self._stage.image_rows(batch, wire.image_of(step.image))
            step.ClearField("image")
        if self._stage.is_last and self._stage.pools:
            rows = self._stage.pooled(batch, hidden).tobytes()
            result = pb.StepResult(address=step.address, step=step.id, pooled=rows, is_final=True)
        elif self._stage.is_last:
            if is_void(self._sampler.samplers, batch) and not len(batch.copies):
                result = self._sampler.sample(step, batch, hidden[:0])
            elif draws is None:
                result = self._sampler.sample(step, batch, self._stage.logits(batch, hidden))
                if step.head_drafts and self._stage.head and not result.failures:
                    self._sampler.add_drafts(result, self._stage.head, batch, step.head_drafts)
            else:
                result = self._sampler.take_drawn(step, batch, self._stage.start_drawing(batch, hidden, draws).drawn())
            result.is_final |= step.iterations <= 1 or step.id in self.assignment.ended_early
        else:
            result, hidden = None, self._stage.forward(batch, hidden)
            step.address.stage += 1
        self.busy_seconds += time.perf_counter() - started
        self.rows += batch.rows
        step.busy_seconds.append(self.busy_seconds)
        if result is None:
            self.assignment.send(step, hidden)
        elif not result.is_final:
            self.assignment.send(wire.next_iteration(step, batch, list(result.tokens)))
        return result
