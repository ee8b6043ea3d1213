"""Training's attention on CUDA: cuBLAS's products for a block of queries at a time, with the heads as its batch."""

from collections.abc import Iterator
from ctypes import c_void_p
from typing import NamedTuple

from ...graph import training_ops as t
from ...graph.training_program import RowTables, Sizes
from ...units import ceil_div, round_up
from ..training_workspace import cuda_query_block
from .cublas import Block
from .training_abi import RowOp, Scores, View
from .training_launcher import Launcher, block_of


class _Span(NamedTuple):
    """Each is the first and the count of some rows."""

    queries: tuple[int, int]
    keys: tuple[int, int]


def attend(
    launcher: Launcher, op: t.Attention, views: dict[str, View], sizes: Sizes, tables: RowTables, positions: int
) -> None:
    """Backward, if `views` has a dy. `positions` is their address."""
    rows, heads, size, multiply = len(tables.tokens), op.q.groups, op.q.size, launcher.cublas.multiply
    group, is_backward, most = heads // op.k.groups, "dy" in views, cuda_query_block(sizes)

    def by_head(block: Block) -> Block:
        return block._replace(columns=size, step=size)

    q, k, v = (by_head(launcher.operands(views[name], rows, 1 if name == "q" else group)) for name in "qkv")
    kinds = (4, 0, 4, 0) if is_backward else (4, 0)
    squares = [launcher.take(heads * most, max(most, sizes.longest), item_bytes) for item_bytes in kinds]
    dy, sums = None, []
    if is_backward:
        dy = by_head(launcher.operands(views["dy"], rows))
        sums = [View(launcher.take(rows, heads * size, 4).address, heads * size, size, heads, size) for _ in "kv"]
        for one in sums:
            launcher.rows("sum", RowOp(out=one, rows=rows))
    for span in _spans(tables, most, op.window):
        (queries, keys), stride = span, round_up(span.keys[1], 8)
        scores, shares, *more = (Block(*one[:2], queries[1], keys[1], stride, queries[1] * stride) for one in squares)
        multiply(q.part(*queries), k.part(*keys).transposed, scores, batch=heads)
        described = Scores(scores.address, positions, views["log_totals"], *queries, *keys, stride, op.window, op.scale)
        shape = (ceil_div(queries[1], 8), heads), 256
        if not dy:
            launcher.launch("train_softmax.cu", "softmax", *shape, described, c_void_p(shares.address))
            multiply(shares, v.part(*keys), block_of(views["out"], rows).part(*queries), batch=heads)
            continue
        (d_shares, d_scores), (dk, dv) = more, (block_of(one, rows).part(*keys) for one in sums)
        multiply(dy.part(*queries), v.part(*keys).transposed, d_shares, batch=heads)
        addresses = (c_void_p(one.address) for one in (d_shares, shares, d_scores))
        launcher.launch("train_softmax.cu", "softmax_backward", *shape, described, *addresses)
        multiply(d_scores, k.part(*keys), block_of(views["dq"], rows).part(*queries), batch=heads)
        multiply(d_scores.transposed, q.part(*queries), dk, adds=True, batch=heads)
        multiply(shares.transposed, dy.part(*queries), dv, adds=True, batch=heads)
    for one, name in zip(sums, ("dk", "dv"), strict=False):
        launcher.rows("sum_groups", RowOp(x=one, out=views[name], count=group, rows=rows))


def _spans(tables: RowTables, most: int, window: int) -> Iterator[_Span]:
    """Short sequences share a block, in which the softmax keeps them apart. A long one is cut into several."""
    start = 0
    for first, count in zip(tables.first_rows.tolist(), tables.counts.tolist(), strict=True):
        if first + count - start > most and first > start:
            yield _Span((start, first - start), (start, first - start))
            start = first
        for start in range(first, first + count, most) if count > most else ():
            end, oldest = min(start + most, first + count), max(first, start - window + 1) if window else first
            yield _Span((start, end - start), (oldest, end - oldest))
        start = first + count if count > most else start
    if left := len(tables.tokens) - start:
        yield _Span((start, left), (start, left))
