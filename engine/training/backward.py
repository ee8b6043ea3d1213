"""Reverse-mode differentiation: the backward ops of a list of forward ops."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

from ..graph import training_ops as t
from ..graph.training_ops import Rows, TrainingOp, Value, View


class Gradients:
    """A value's gradient is laid out as the value is. The first op to reach a column writes it, and later ones add."""

    def __init__(self, forward: Iterable[TrainingOp], given: Iterable[View], new: Callable[[int, Rows], View]) -> None:
        """`given` are the inputs that need a gradient."""
        self._new, self._of = new, dict[Value, Value]()
        self._written: dict[Value, int] = {}  # a bit for each column
        self._needed = {view.value for view in given}
        for op in forward:
            if (isinstance(op, t.Linear) and op.lora) or not self._needed.isdisjoint(op.reads):
                self._needed.update(op.writes)

    def needs(self, view: View) -> bool:
        return view.value in self._needed

    def target(self, view: View) -> View:
        """Where an op puts its share of the view's gradient."""
        value, columns = view.value, _columns(view)
        if value not in self._of:
            self._of[value] = self._new(value.width, value.rows).value
        written = self._written.get(value, 0)
        assert written & columns in (0, columns)
        self._written[value] = written | columns
        return view._replace(value=self._of[value], adds=bool(written & columns))

    def complete(self, view: View) -> View:
        assert self._written[view.value] & _columns(view) == _columns(view)
        return view._replace(value=self._of[view.value])

    def backward(self, forward: Sequence[TrainingOp]) -> list[TrainingOp]:
        return [back for op in reversed(forward) if self._needed.intersection(op.writes) for back in self._of_op(op)]

    def _if_needed(self, view: View | None) -> View | None:
        return self.target(view) if view and self.needs(view) else None

    def _of_op(self, op: TrainingOp) -> Iterator[TrainingOp]:
        target = self.target
        if isinstance(op, t.CrossEntropy):
            self._of[op.logits.value], self._written[op.logits.value] = op.logits.value, _columns(op.logits)
            return
        dy = self.complete(op.out)  # pyright: ignore[reportAttributeAccessIssue]
        match op:
            case t.Linear():
                yield t.LinearBackward(op.x if op.lora else None, op.projections, op.lora, dy, self._if_needed(op.x))
            case t.Norm():
                yield t.NormBackward(op.x, op.weight, op.epsilon, op.scale, dy, target(op.x))
            case t.Rotate() | t.Convolve():
                yield replace(op, x=dy, is_back=True, out=target(op.x))
            case t.Sum():
                yield from (t.Sum(dy, None, op.scale, dx) for term in (op.x, op.y) if (dx := self._if_needed(term)))
            case t.Gate():
                yield t.GateBackward(op.curve, op.x, op.y, dy, target(op.x), self._if_needed(op.y))
            case t.ScaleRows():
                yield t.ScaleRows(dy, op.y, target(op.x))
                yield t.RowDots(dy, op.x, target(op.y))
            case t.Gather():
                yield t.Scatter(dy, target(op.x))
            case t.Scatter():
                yield t.Gather(dy, target(op.x))
            case t.Route():
                yield t.RouteBackward(op.out, dy, target(op.x))
            case t.Attention():
                yield t.AttentionBackward(op, dy, target(op.q), target(op.k), target(op.v))
            case t.DeltaRule():
                yield t.DeltaRuleBackward(op, dy, *map(target, (op.q, op.k, op.v, op.b, op.a)))
            case _:
                raise AssertionError(f"{type(op).__name__} has no backward op")


def _columns(view: View) -> int:
    return sum(((1 << view.size) - 1) << view.start + group * view.step for group in range(view.groups))
