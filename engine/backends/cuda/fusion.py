"""Finds the ops that need no launch of their own in a small step, since the ops after them can do their work."""

from collections.abc import Iterator
from itertools import pairwise, takewhile

from ...graph import ops
from ...graph.program import Program, live_after

_WIDTH_STEP = 8  # matvec.cu loads this many values at a time


def fusable_norms(program: Program) -> Iterator[ops.Norm]:
    """Those that only the plain products right after them read. Each product then norms its input itself."""
    live, start = live_after(program.ops, [segment.result for segment in program.segments]), 0
    for segment in program.segments:
        for index, op in enumerate(segment.ops):
            if isinstance(op, ops.Norm) and not op.accumulate and op.x.width % _WIDTH_STEP == 0:
                products = len([*takewhile(lambda later, norm=op: _can_apply(later, norm), segment.ops[index + 1 :])])
                if op.out not in live[start + index + products]:
                    yield op
        start += len(segment.ops)


def fusable_routes(program: Program) -> Iterator[tuple[ops.ExpertFfn, ops.Route]]:
    """Each FFN that comes right after its routing, and so can do it."""
    for segment in program.segments:
        for op, following in pairwise(segment.ops):
            if isinstance(op, ops.Route) and isinstance(following, ops.ExpertFfn) and following.routes == op.out:
                yield following, op


def _can_apply(op: ops.Op, norm: ops.Norm) -> bool:
    if not isinstance(op, ops.Matmul | ops.GatedMatmul):
        return False
    return op.x == norm.out and {norm.x, norm.out}.isdisjoint(op.flow.writes)
