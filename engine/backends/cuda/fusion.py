"""Finds the ops that need no launch of their own in a small step, since the ops after them can do their work."""

from collections.abc import Callable, Iterator
from itertools import pairwise

from ...graph import ops
from ...graph.program import Program, live_after
from .one_row import MOST_SPANS
from .tiling import SPAN

_WIDTH_STEP = 8  # matvec.cuh loads this many values at a time


def fusable_norms(
    program: Program, takes_one_row: Callable[[ops.ExpertFfn], bool]
) -> Iterator[tuple[ops.Norm, list[int]]]:
    """Those that only products read, while their input stays as it is. Each of those then norms that input itself.

    They are given by their places in the program, since layers that share an expert cache's slots have equal ops.
    """
    steps, live = program.ops, live_after(program.ops, [segment.result for segment in program.segments])

    def can_apply(op: ops.Op, norm: ops.Norm) -> bool:
        if isinstance(op, ops.ExpertFfn):  # it reads in one launch, and writes in the next
            return takes_one_row(op) and norm.out not in op.flow.reads
        return isinstance(op, ops.Matmul | ops.GatedMatmul) and {norm.x, norm.out}.isdisjoint(op.flow.writes)

    for index, norm in enumerate(steps):
        if not isinstance(norm, ops.Norm) or norm.accumulate or norm.x == norm.out:
            continue
        if norm.x.width % _WIDTH_STEP or norm.x.width > MOST_SPANS * SPAN:
            continue
        readers = []
        for at in range(index + 1, len(steps)):
            op, still_live = steps[at], live[at]
            if norm.out in op.flow.inputs:
                readers.append(at)
                if not can_apply(op, norm):
                    break
            if norm.out not in still_live:
                yield norm, readers
            if norm.out not in still_live or not {norm.x, norm.out}.isdisjoint(op.flow.writes):
                break


def fusable_routes(program: Program) -> Iterator[tuple[ops.ExpertFfn, ops.Route]]:
    """Each FFN that comes right after its routing, and so can do it."""
    for segment in program.segments:
        for op, following in pairwise(segment.ops):
            if isinstance(op, ops.Route) and isinstance(following, ops.ExpertFfn) and following.routes == op.out:
                yield following, op
