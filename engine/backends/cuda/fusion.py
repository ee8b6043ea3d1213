"""Finds the norms that need no launch of their own in a step of one row."""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from ... import ops

_WIDTH_STEP = 8  # matvec.cu loads this many values at a time


def fusable_norms(program: ops.Program) -> Iterator[ops.Norm]:
    """Those that only the plain products right after them read. Each product then norms its input itself."""
    start = 0
    for segment in program.segments:
        for index, op in enumerate(segment.ops, 1):
            if isinstance(op, ops.Norm) and not op.accumulate and op.x.width % _WIDTH_STEP == 0:
                products = len([*takewhile(lambda later, norm=op: _can_apply(later, norm), segment.ops[index:])])
                if not _is_read(op.out, program.ops[start + index + products :]):
                    yield op
        start += len(segment.ops)


def _can_apply(op: ops.Op, norm: ops.Norm) -> bool:
    return isinstance(op, ops.Matmul | ops.GatedMatmul) and op.x == norm.out and op.out not in (norm.x, norm.out)


def _is_read(buffer: ops.Buffer, later: Sequence[ops.Op]) -> bool:
    """Before a norm overwrites it."""
    for op in later:
        if getattr(op, "x", None) == buffer:
            return True
        if isinstance(op, ops.Norm) and op.out == buffer:
            return op.accumulate
    return False
