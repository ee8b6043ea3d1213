"""The thread of a stage that trains. Micro-batches come from one neighbour, and their gradients from the other."""

import logging
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from queue import SimpleQueue

import numpy as np

from ...engine.arrays import Floats
from ...engine.errors import LayerlineError, ModelError
from ...engine.graph.training_program import Sizes
from ...engine.progress import no_progress
from ...engine.training.forward import LoraShape
from ...engine.training.optimizer import AdamW, Update, sums_of_squares
from ...engine.training.stage import MicroBatch, TrainingStage
from ...proto import worker_pb2 as pb
from ...proto.net.channels import MAX_HIDDEN_BYTES, MICRO_BATCH_IDS
from ...proto.worker_pb2_grpc import WeightsStub
from ..services import Services
from ..transport import wire
from ..transport.chunking import PART_BYTES
from ..weights.store import Watched
from .assignment import Assignment, Stopped, reporting_failure

log = logging.getLogger(__name__)


class TrainingRunner:
    def __init__(self, load: pb.LoadTraining, services: Services, after: Sequence[threading.Thread]) -> None:
        """Loading starts once the threads in `after` have given back their memory."""
        self.forward, self.backward = Assignment(load.forward, services), Assignment(load.backward, services)
        self.backward.inbox = self.forward.inbox
        self.updates: SimpleQueue[Sequence[float] | None] = SimpleQueue()  # the fields of an Update
        self._load, self._services = load, services
        self._uploader, self._loaded = ThreadPoolExecutor(1, "gradients"), pb.Loaded()
        self._steps = 0  # of the optimizer, in this plan
        self.thread = threading.Thread(target=self._run, args=(after,), name="training", daemon=True)
        self.thread.start()

    def stop(self) -> None:
        self.forward.end()
        self.backward.end()
        self.updates.put(None)

    def _run(self, after: Sequence[threading.Thread]) -> None:
        for thread in after:
            thread.join()
        with reporting_failure(self._fail), self._uploader, closing(self._open_stage()) as stage:
            self._train(stage, self._fetch_optimizer(stage))

    def _report_progress(self, what: str, done: int, total: int) -> None:
        if self.forward.is_over:
            raise Stopped
        self.forward.report_progress(what, done, total)

    def _fail(self, failure: str, _: Exception) -> None:
        if not self.forward.is_over:
            log.error("Training: %s", failure)
            self.forward.report(failure=failure)

    def _open_stage(self) -> TrainingStage:
        load, progress = self._load, self._report_progress
        family = wire.family_of(load.forward.model)
        layers, sizes = wire.layers_of(load.forward, family), Sizes(load.tokens, load.longest, load.slots)
        if min(*sizes[:3], load.rank) < 1:
            raise ModelError("a stage's limits are not all positive")
        backend, tensors = self._services.devices.for_training(load.forward.device_index), family.stage_tensors(layers)
        source = Watched(self._services.weights.source_for(load.forward.model, tensors, progress), tensors, progress)
        stage = TrainingStage(family, layers, backend, source, LoraShape(load.rank, load.alpha, load.targets), sizes)
        self._loaded = pb.Loaded(backend=backend.device.backend, device=backend.device.name)
        log.info(
            "Training layers %d-%d of %s on %s", layers[0], layers[-1], load.forward.model.name, backend.device.backend
        )
        return stage

    def _fetch_optimizer(self, stage: TrainingStage) -> AdamW:
        optimizer = AdamW(np.zeros((3, stage.program.parameters), np.float32))

        def fetch(coordinator: WeightsStub) -> None:
            data, filled = optimizer.state.reshape(-1).view(np.uint8), 0
            for piece in coordinator.FetchTrainingState(self.forward.load.address):
                data[filled : (filled := filled + len(piece.data))] = np.frombuffer(piece.data, np.uint8)

        self._services.weights.persist("the adapter could not be fetched", fetch, self._report_progress)
        stage.set_parameters(optimizer.parameters)
        return optimizer

    def _train(self, stage: TrainingStage, optimizer: AdamW) -> None:
        self.forward.report(loaded=self._loaded)
        ends_step: deque[bool] = deque()  # of each micro-batch in flight
        for step, values in self._arrivals():
            if step.address.stage >= 0:
                given = step.micro_batch
                batch = MicroBatch(*map(wire.ints_of, (given.tokens, given.targets, given.counts)))
                values = stage.forward(batch, values, given.trains)
                ends_step += [given.ends_step] * given.trains
                if not stage.is_last:
                    _pass_on(self.forward, step, step.address.stage + 1, values)
                    continue
                self.forward.report(training=pb.TrainingReport(losses=values.tobytes(), is_through=not given.trains))
                if not given.trains:
                    continue
            if (gradient := stage.backward(None if stage.is_last else values)) is None:
                self.forward.report(training=pb.TrainingReport(is_through=True))
            else:
                step.micro_batch.Clear()
                _pass_on(self.backward, step, ~(self.forward.load.address.stage - 1), gradient)
            if ends_step.popleft():
                self._end_step(stage, optimizer)

    def _arrivals(self) -> Iterator[tuple[pb.Step, Floats]]:
        """Each with all its activations, which may have come in several steps."""
        pieces: dict[int, list[Floats]] = {}  # by the address, which tells the direction
        while (incoming := self.forward.inbox.get()) is not None and not self.forward.is_over:
            step = incoming.step
            pieces.setdefault(step.address.stage, []).append(wire.hidden_of(incoming))
            if not step.micro_batch.has_more:
                yield step, np.concatenate(pieces.pop(step.address.stage))

    def _end_step(self, stage: TrainingStage, optimizer: AdamW) -> None:
        gradients = stage.take_gradients()
        squares = sums_of_squares(gradients, stage.program.loras)
        self.forward.report(training=pb.TrainingReport(ends_step=True, sums_of_squares=squares))
        self._uploader.submit(self._store, gradients, self._steps)
        if (update := self.updates.get()) is None:
            raise Stopped
        optimizer.apply(gradients, Update(*update))
        stage.set_parameters(optimizer.parameters)
        self._steps += 1

    def _store(self, gradients: Floats, number: int) -> None:
        data = gradients.view(np.uint8)

        def pieces() -> Iterator[pb.GradientPiece]:
            for start in range(0, max(1, len(data)), PART_BYTES):
                part = data[start : start + PART_BYTES].tobytes()
                yield pb.GradientPiece(address=self.forward.load.address, number=number, data=part)

        def store(coordinator: WeightsStub) -> None:
            if not self.forward.is_over:
                coordinator.StoreGradients(pieces())

        try:
            self._services.weights.persist("the gradients could not be sent", store, no_progress)
        except LayerlineError as error:
            self._fail(str(error), error)


def _pass_on(link: Assignment, step: pb.Step, stage: int, values: Floats) -> None:
    """A link keeps one message for each id, so each piece has its own. The coordinator leaves room for those."""
    flat, size = values.reshape(-1), MAX_HIDDEN_BYTES // values.itemsize
    address = pb.StageAddress(pipeline=step.address.pipeline, epoch=step.address.epoch, stage=stage)
    for index, start in enumerate(range(0, len(flat), size)):
        piece = pb.Step(
            address=address, id=step.id - step.id % MICRO_BATCH_IDS + index, oldest_in_flight=step.oldest_in_flight
        )
        piece.micro_batch.CopyFrom(step.micro_batch)
        piece.micro_batch.has_more = start + size < len(flat)
        link.send(piece, flat[start : start + size])
