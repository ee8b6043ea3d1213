"""The launches of a mixture of experts. Routing never leaves the GPU, so the step stays one graph."""

from collections.abc import Iterator

from ...graph import ops
from ...units import ceil_div
from .activations import Activations
from .compiler import kernel
from .launch import BufferView, Epilogue, Launch, Layout, Router, StepData, address
from .sources import routing_defines
from .tiling import TILE_ROWS
from .weights import Matrix, Weights

_MOST_WARPS = 8
_GROUPED_TOKEN_TILES, _MOST_TOKEN_TILES = 4, 8  # from the former on, grouped_experts.cu is the faster
FUSED_ROUTE_ROWS = 32  # up to here, the launch that groups the jobs can route them too


def route_launch(op: ops.Route, rows: int, weights: Weights, activations: Activations, step: StepData) -> Launch:
    function = kernel("routing.cu", "route", **routing_defines(op.count, op.used, op.gates_shared, op))
    arguments = _router(op, weights, activations), step, activations.floats(op.out)
    return Launch(function, (ceil_div(rows, 4),), 128, arguments)


def _router(op: ops.Route, weights: Weights, activations: Activations) -> Router:
    arrays = activations.floats(op.scores), weights.vector(op.bias), weights.vector(op.table)
    return Router(*map(address, arrays), op.gating.scale)


def expert_launches(
    op: ops.ExpertFfn, route: ops.Route | None, rows: int, weights: Weights, activations: Activations, step: StepData
) -> Iterator[Launch]:
    """`route` is the op that writes the routes, if it has been left to these launches."""
    jobs, most_jobs, width, floats = rows * op.used, activations.largest.rows * op.used, op.x.width, activations.floats
    # Groups of about twice an expert's average load are seldom split, and not mostly empty.
    load = jobs / (op.layer_experts or op.count)
    token_tiles = next((tiles for tiles in (1, 2, 4) if 2 * load <= 8 * tiles), _MOST_TOKEN_TILES)
    group_size, most_members = 8 * token_tiles, most_jobs + 8 * _MOST_TOKEN_TILES * op.count
    groups, members = (activations.array((name, most_members), 8 * most_members) for name in ("groups", "members"))
    routing = routing_defines(op.count, op.used, op.shared is not None, route)

    def multiply(
        parts: tuple[ops.Projection, ...],
        x: BufferView,
        jobs_per_input: int,
        out: BufferView,
        column: int,
        epilogue: Epilogue,
    ) -> Launch:
        matrix, affine = _matrix(parts, epilogue, weights), weights.affine(parts, epilogue == Epilogue.GATED)
        blocks = tiles = matrix.rows // op.count // TILE_ROWS
        arguments = matrix.tiles, matrix.spans, affine, groups, members, x, jobs_per_input, out, column, epilogue
        file, warps = "experts.cu", min(_MOST_WARPS, matrix.spans)
        if token_tiles >= _GROUPED_TOKEN_TILES:
            file, warps, blocks = "grouped_experts.cu", _MOST_WARPS, ceil_div(tiles, _MOST_WARPS)
            arguments += (tiles,)
        defines = {"FORMAT": matrix.format.name, "ACTIVATION": int(op.activation), "TOKEN_TILES": token_tiles}
        if file == "experts.cu":  # a block is so short that what it does not need is compiled out
            defines |= {"MAY_OVERFLOW": int(bool(x.peaks)), "IS_AFFINE": int(bool(affine.scales or affine.biases))}
        function = kernel(file, "multiply_experts", WARPS=warps, **defines)
        return Launch(function, (blocks, min(jobs, op.count + jobs // group_size)), 32 * warps, arguments)

    router = _router(route, weights, activations) if route else Router()
    arguments = (
        router,
        step,
        floats(op.routes),
        op.layer_routes and floats(op.layer_routes),
        group_size,
        groups,
        members,
    )
    threads = 32 * min(FUSED_ROUTE_ROWS, max(4, rows))
    yield Launch(kernel("routing.cu", "group_jobs", **routing), (1,), threads, arguments)

    x = activations.matmul_input(op.x, rows)
    gated = BufferView(
        activations.array((op.gated, "jobs"), 2 * most_jobs * op.inner).data.ptr, op.inner, Layout.HALVES
    )
    gated = activations.guarded(gated, op.gated, jobs)
    if len({part.weight.held.format for part in op.gate_and_up}) == 1:
        yield multiply(op.gate_and_up, x, op.used, gated, 0, Epilogue.GATED if op.has_gate else Epilogue.ACTIVATED)
    else:
        both = activations.array((op.gated, "gate_and_up"), 8 * most_jobs * op.inner)
        for half, part in enumerate(op.gate_and_up):
            side_by_side = BufferView(both.data.ptr, 2 * op.inner, Layout.FLOATS)
            yield multiply((part,), x, op.used, side_by_side, half * op.inner, Epilogue.STORE)
        arguments = both, 2 * op.inner, op.inner, gated, op.activation
        yield Launch(kernel("rowwise.cu", "gate"), (ceil_div(op.inner, 1024), jobs), 256, arguments)

    yield multiply(
        (op.down,), gated, 1, BufferView(floats(op.results).data.ptr, width, Layout.FLOATS), 0, Epilogue.STORE
    )
    arguments = floats(op.results), floats(op.routes), op.shared and floats(op.shared), step, floats(op.out)
    yield Launch(
        kernel("routing.cu", "mix", **routing), (ceil_div(width, 256), rows), 256, (*arguments, width, op.accumulate)
    )


def _matrix(parts: tuple[ops.Projection, ...], epilogue: Epilogue, weights: Weights) -> Matrix:
    """Without the biases and scales, since layers may share the slots of an expert cache."""
    bare = [ops.Projection(part.weight) for part in parts]
    if epilogue != Epilogue.GATED:
        return weights.stacked(bare)[0]
    return weights.interleaved(*bare) if len(bare) == 2 else weights.unfused_experts(bare[0].weight)
