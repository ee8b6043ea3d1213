"""Builds a stage's training program. It keeps only what passes between layers, and computes the rest again."""

from collections.abc import Callable, Collection, Sequence
from itertools import accumulate, pairwise

from ..graph import training_ops as t
from ..graph.training_ops import TrainingOp, Value, View
from ..graph.training_program import Sizes, TrainingProgram
from ..models import Family
from ..units import round_up
from .backward import Gradients
from .forward import LoraShape, Tracer, check_trainable

_ALIGNMENT = 64  # floats


class StageOps:
    """The ops of a range of layers, whose values have yet to be given places."""

    def __init__(self, family: Family, layers: range, shape: LoraShape) -> None:
        check_trainable(family, shape.targets)
        family.check_range(layers)
        tracer, (embedding, *blocks, head) = Tracer(family, shape), family.parts(layers)
        self.inputs = tracer.take_input() if layers.start else ()
        self.parts = [tracer.trace(part) for part in (embedding, *blocks)]  # the embedding's ops, then each layer's
        carried = tracer.carried
        self.loss = tracer.trace_loss(head) if head else []
        self.loras, self.used_experts = tuple(tracer.loras), tracer.used_experts
        self.kept = {view.value for view in (*self.inputs, *carried)}
        for part in self.parts:
            self.kept |= {value for op in part for value in op.reads}.difference(*(op.writes for op in part))

        self.forward = [op for part in self.parts for op in part]
        gradients = Gradients([*self.forward, *self.loss], self.inputs[:1], tracer.new)
        self.outputs = (self.loss[-1].views["out"],) if head else carried
        self.output_gradient = gradients.target(carried[0]) if gradients.needs(carried[0]) else None
        self.loss_backward = gradients.backward(self.loss)
        if head:  # tokens with no target are in no piece
            assert self.output_gradient
            self.forward.append(t.Sum(None, None, None, self.output_gradient))
            self.output_gradient = None
        self.backward: list[TrainingOp] = []
        for part in reversed(self.parts):
            self.backward += _with_recomputation(part, gradients.backward(part), self.kept, tracer.new)
        self.input_gradient = gradients.complete(self.inputs[0]) if self.inputs else None

    def program(self, sizes: Sizes) -> TrainingProgram:
        sizes = sizes._replace(used_experts=self.used_experts)
        passes = self.forward, self.loss, self.loss_backward, self.backward
        ops = [op for one in passes for op in one]
        ranges = [range(*ends) for ends in pairwise(accumulate(map(len, passes), initial=0))]
        kept = sorted(self.kept)
        *starts, slot_floats = accumulate((floats_of(value, sizes) for value in kept), initial=0)
        places = {value: value._replace(offset=at, is_kept=True) for value, at in zip(kept, starts, strict=True)}
        uses = [[value for value in (*op.reads, *op.writes) if value not in places] for op in ops]
        if self.output_gradient and self.backward:
            uses[ranges[3].start].append(self.output_gradient.value)
        if self.input_gradient:
            uses.append([self.input_gradient.value])
        offsets, scratch_floats = _share_memory(uses, lambda value: floats_of(value, sizes))
        places |= {value: value._replace(offset=offset) for value, offset in offsets.items()}

        def placed(view: View) -> View:
            return view._replace(value=places[view.value])

        return TrainingProgram(
            tuple(op.with_values(places.__getitem__) for op in ops),
            sizes,
            scratch_floats,
            slot_floats,
            self.loras,
            *ranges,
            inputs=tuple(map(placed, self.inputs)),
            outputs=tuple(map(placed, self.outputs)),
            output_gradient=self.output_gradient and placed(self.output_gradient),
            input_gradient=self.input_gradient and placed(self.input_gradient),
        )


def floats_of(value: Value, sizes: Sizes) -> int:
    return round_up(sizes.rows(value.rows) * value.width, _ALIGNMENT)


def _with_recomputation(
    forward: Sequence[TrainingOp], backward: list[TrainingOp], kept: Collection[Value], new: Callable[..., View]
) -> list[TrainingOp]:
    """`backward`, after those of a layer's forward ops that it needs. They write new values, which live shorter."""
    needed, again = {value for op in backward for value in op.reads}.difference(kept), list[TrainingOp]()
    for op in reversed(forward):
        if needed.intersection(op.writes):
            needed.update(value for value in op.reads if value not in kept)
            again.insert(0, op)
    renamed = {value: new(value.width, value.rows).value for op in again for value in op.writes}
    return [op.with_values(lambda value: renamed.get(value, value)) for op in (*again, *backward)]


def _share_memory(uses: Sequence[Sequence[Value]], size_of: Callable[[Value], int]) -> tuple[dict[Value, int], int]:
    """First fit. A value holds its place from its first use to its last. Gives the offsets, and the size in all."""
    last_use = {value: index for index, values in enumerate(uses) for value in values}
    offsets, live, total = dict[Value, int](), dict[Value, tuple[int, int]](), 0
    for index, values in enumerate(uses):
        for value in (value for value in values if value not in offsets):
            start, size = 0, size_of(value)
            for begin, end in sorted(live.values()):
                if begin - start >= size:
                    break
                start = end
            offsets[value], live[value], total = start, (start, start + size), max(total, start + size)
        live = {value: span for value, span in live.items() if last_use[value] > index}
    return offsets, total
