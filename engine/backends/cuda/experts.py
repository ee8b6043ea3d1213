"""The launches of a mixture of experts. Routing never leaves the GPU, so the step stays one graph."""

from collections.abc import Iterator

from ... import ops
from ...units import ceil_div
from .activations import Activations
from .compiler import kernel
from .launch import Epilogue, Launch, Layout, Sink
from .step_buffer import Step
from .tiling import TILE_ROWS
from .weights import Matrix, Weights

_MOST_WARPS = 8
_CROWDED_TOKEN_TILES, _MOST_TOKEN_TILES = 4, 8  # from the former on, crowded_experts.cu is the faster
_ROUTE_WARPS = 32  # at most


def expert_launches(
    op: ops.Experts, rows: int, weights: Weights, activations: Activations, step: Step
) -> Iterator[Launch]:
    jobs, most_jobs, width, floats = rows * op.used, activations.largest.rows * op.used, op.x.width, activations.floats
    # Crews of about twice an expert's average load are seldom split, and not mostly empty.
    load = jobs / (op.stands_for or op.count)
    token_tiles = next((tiles for tiles in (1, 2, 4) if 2 * load <= 8 * tiles), _MOST_TOKEN_TILES)
    crew_size, most_seats = 8 * token_tiles, most_jobs + 8 * _MOST_TOKEN_TILES * op.count
    chosen, shares, crews, members = (
        activations.array((name, most_seats), 4 * most_seats) for name in ("chosen", "shares", "crews", "members")
    )
    routing = {"EXPERTS": op.count, "USED": op.used}

    def multiply(matrix: Matrix, x: Sink, jobs_per_input: int, out: Sink, column: int, epilogue: Epilogue) -> Launch:
        blocks = tiles = matrix.rows // op.count // TILE_ROWS
        arguments = matrix.tiles, matrix.spans, crews, members, x, jobs_per_input, out, column, epilogue
        file, warps = "experts.cu", min(_MOST_WARPS, matrix.spans)
        if token_tiles >= _CROWDED_TOKEN_TILES:
            file, warps, blocks = "crowded_experts.cu", _MOST_WARPS, ceil_div(tiles, _MOST_WARPS)
            arguments += (tiles,)
        function = kernel(file, "multiply_experts", FORMAT=matrix.format.name, TOKEN_TILES=token_tiles, WARPS=warps)
        return Launch(function, (blocks, min(jobs, op.count + jobs // crew_size)), 32 * warps, arguments)

    scores = floats(op.scores)
    if rows > _ROUTE_WARPS:
        arguments = scores, op.scores.width, step, chosen, shares
        yield Launch(kernel("routing.cu", "choose", **routing), (ceil_div(rows, 4),), 128, arguments)
        scores = None
    arguments = scores, op.scores.width, step, crew_size, chosen, shares, crews, members
    yield Launch(kernel("routing.cu", "route", **routing), (1,), 32 * min(_ROUTE_WARPS, max(4, rows)), arguments)

    x = activations.matmul_input(op.x, rows)
    gated = Sink(activations.array((op.gated, "jobs"), 2 * most_jobs * op.inner).data.ptr, op.inner, Layout.HALVES)
    gated = activations.guarded(gated, op.gated, jobs)
    parts = [ops.Projection(tensor) for tensor in op.gate_and_up]
    if len(parts) == 1:
        yield multiply(weights.unfused_experts(parts[0].weight), x, op.used, gated, 0, Epilogue.GATED)
    elif parts[0].weight.held.format == parts[1].weight.held.format:
        yield multiply(weights.interleaved(*parts), x, op.used, gated, 0, Epilogue.GATED)
    else:
        both = activations.array((op.gated, "gate_and_up"), 8 * most_jobs * op.inner)
        for half, matrix in enumerate(weights.stacked(parts)):
            side_by_side = Sink(both.data.ptr, 2 * op.inner, Layout.FLOATS)
            yield multiply(matrix, x, op.used, side_by_side, half * op.inner, Epilogue.STORE)
        arguments = both, 2 * op.inner, op.inner, gated, ops.Activation.SILU
        yield Launch(kernel("rowwise.cu", "gate"), (ceil_div(op.inner, 1024), jobs), 256, arguments)

    (down,) = weights.stacked([ops.Projection(op.down)])
    yield multiply(down, gated, 1, Sink(floats(op.results).data.ptr, width, Layout.FLOATS), 0, Epilogue.STORE)
    arguments = floats(op.results), shares, op.shared and floats(op.shared), floats(op.scores), step, floats(op.out)
    yield Launch(kernel("routing.cu", "mix", **routing), (ceil_div(width, 256), rows), 256, (*arguments, width))
