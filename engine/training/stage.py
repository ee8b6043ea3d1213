"""One stage of a training job: its layers' forward and backward passes, and the loss if it is the last."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..arrays import Floats, Ints
from ..backends.base import TrainingBackend
from ..errors import RequestError
from ..graph.tensors import TensorSource
from ..graph.training_ops import HostOp, Route, RouteBackward, View
from ..graph.training_program import RowTables, Sizes, TrainingProgram
from ..models import Family
from .forward import LoraShape
from .program import StageOps

NO_TARGET = -1


@dataclass(frozen=True)
class MicroBatch:
    """Sequences, one after another."""

    tokens: Ints
    targets: Ints  # the token that follows each, or NO_TARGET where that does not count
    counts: Ints

    @classmethod
    def joined(cls, batches: Sequence["MicroBatch"]) -> "MicroBatch":
        return cls(*(np.concatenate([getattr(one, name) for one in batches]) for name in vars(batches[0])))

    @property
    def target_count(self) -> int:
        return int(np.count_nonzero(self.targets != NO_TARGET))

    def check(self, sizes: Sizes, vocabulary: int) -> None:
        """Native code trusts it."""
        rows = len(self.tokens)
        if not (0 < rows == len(self.targets) == self.counts.sum() <= sizes.tokens):
            raise RequestError("a micro-batch has more tokens than its stage was planned for, or its lists differ")
        if self.counts.min() < 1 or self.counts.max() > sizes.longest:
            raise RequestError("a micro-batch has a sequence that is empty, or longer than was planned for")
        if (
            self.tokens.min() < 0
            or self.targets.min() < NO_TARGET
            or max(self.tokens.max(), self.targets.max()) >= vocabulary
        ):
            raise RequestError("a micro-batch has a token outside the vocabulary")


class TrainingStage:
    """Backward passes come in the order of their forward passes, so gradients add up in one order for every split."""

    def __init__(
        self,
        family: Family,
        layers: range,
        backend: TrainingBackend,
        source: TensorSource,
        shape: LoraShape,
        sizes: Sizes,
    ) -> None:
        self.program: TrainingProgram = StageOps(family, layers, shape).program(sizes)
        self.is_first, self.is_last = layers.start == 0, layers.stop == family.layers
        self._vocabulary = family.vocabulary
        self._device = backend.compile_training(self.program, source)
        self._in_flight: deque[tuple[int, RowTables]] = deque()  # with their slots
        self._chosen = np.zeros((0, 0), np.intp)  # [tokens, used]: the experts of the latest Route

    def set_parameters(self, parameters: Floats) -> None:
        self._device.set_parameters(parameters)

    def take_gradients(self) -> Floats:
        """Of the sum of the losses since the last call."""
        return self._device.take_gradients()

    def forward(self, batch: MicroBatch, hidden: Floats | None, trains: bool = True) -> Floats:
        """Gives the next stage's input, or the loss of each target. With `trains`, `backward` must follow."""
        program, taken = self.program, {slot for slot, _ in self._in_flight}
        batch.check(program.sizes, self._vocabulary)
        slot = next((slot for slot in range(program.sizes.slots) if slot not in taken), None)
        if slot is None:
            raise RequestError("more micro-batches are in flight than their stage was planned for")
        tables = RowTables(batch.tokens, batch.counts)
        self._write(program.inputs, slot, tables, hidden)
        self._run(program.forward, slot, tables)
        if trains:
            self._in_flight.append((slot, tables))
        if not self.is_last:
            return np.hstack([self._device.read(view, slot, len(batch.tokens)) for view in program.outputs])
        counted, losses = np.flatnonzero(batch.targets != NO_TARGET).astype(np.int32), [np.zeros(0, np.float32)]
        for start in range(0, len(counted), program.sizes.piece):
            rows = counted[start : start + program.sizes.piece]
            piece = replace(tables, piece_tokens=rows, targets=batch.targets[rows])
            self._device.run(program.loss, slot, piece)
            losses.append(self._device.read(program.outputs[0], slot, len(rows)).ravel())
            if trains:
                self._device.run(program.loss_backward, slot, piece)
        return np.concatenate(losses)

    def backward(self, gradient: Floats | None) -> Floats | None:
        """Of the oldest micro-batch in flight. Gives the gradient of this stage's input."""
        if not self._in_flight:
            raise RequestError("a gradient has come for no micro-batch")
        program, (slot, tables) = self.program, self._in_flight.popleft()
        if program.output_gradient:
            self._write([program.output_gradient], slot, tables, gradient)
        self._run(program.backward, slot, tables)
        return program.input_gradient and self._device.read(program.input_gradient, slot, len(tables.tokens))

    def close(self) -> None:
        self._device.close()

    def _write(self, views: Sequence[View], slot: int, tables: RowTables, values: Floats | None) -> None:
        rows, start = len(tables.tokens), 0
        values = np.zeros(0, np.float32) if values is None else values
        if values.size != rows * sum(view.width for view in views):
            raise RequestError("a micro-batch's activations do not match its tokens")
        for view in views:
            self._device.write(view, slot, values.reshape(rows, -1)[:, start : (start := start + view.width)])

    def _run(self, ops: range, slot: int, tables: RowTables) -> None:
        start = ops.start
        for index in ops:
            if isinstance(op := self.program.ops[index], HostOp):
                self._device.run(range(start, index), slot, tables)
                start = index + 1
                if isinstance(op, Route):
                    tables = self._route(op, slot, tables)
                else:
                    self._route_backward(op, slot, tables)
        self._device.run(range(start, ops.stop), slot, tables)

    def _route(self, op: Route, slot: int, tables: RowTables) -> RowTables:
        scores = self._device.read(op.x, slot, len(tables.tokens))
        self._chosen = chosen = np.argsort(-scores, kind="stable")[:, : op.used]
        best = np.take_along_axis(scores, chosen, axis=1)
        with np.errstate(invalid="ignore"):  # the loss shows that
            shares = np.exp(best - best[:, :1])
            shares /= np.add.accumulate(shares, axis=1)[:, -1:]  # in one order, whatever the number of rows
        order = np.argsort(chosen, axis=None, kind="stable").astype(np.int32)
        self._device.write(op.out, slot, shares.reshape(-1, 1)[order])
        return replace(
            tables,
            token_jobs=np.argsort(order).astype(np.int32),
            job_tokens=order // op.used,
            first_jobs=np.searchsorted(chosen.ravel()[order], np.arange(op.x.width + 1)).astype(np.int32),
        )

    def _route_backward(self, op: RouteBackward, slot: int, tables: RowTables) -> None:
        jobs = tables.token_jobs.reshape(self._chosen.shape)
        shares, dy = (self._device.read(view, slot, jobs.size).ravel()[jobs] for view in (op.shares, op.dy))
        dx = np.zeros((len(jobs), op.dx.width), np.float32)
        np.put_along_axis(dx, self._chosen, shares * (dy - np.add.accumulate(shares * dy, axis=1)[:, -1:]), axis=1)
        self._device.write(op.dx, slot, dx)
