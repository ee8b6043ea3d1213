"""The launches of a mixture of experts. Routing never leaves the GPU, so the step stays one graph."""

from collections.abc import Iterator

from ...graph import ops
from ...units import ceil_div
from ..cpu.handoff import ExchangeData
from . import one_row
from .activations import Activations
from .compiler import kernel
from .launch import BufferView, Epilogue, ExpertsData, Launch, Layout, RmsNorm, Router, StepData, address
from .one_row import MOST_SPANS, OneRow
from .sources import routing_defines
from .tiling import SPAN, TILE_ROWS
from .weights import Matrix, Weights

_MOST_WARPS = 8
_GROUPED_TOKEN_TILES, _MOST_TOKEN_TILES = 4, 8  # from the former on, grouped_experts.cu is the faster
FUSED_ROUTE_ROWS = 32  # up to here, the launch that groups the jobs can route them too


def route_launch(op: ops.Route, rows: int, weights: Weights, activations: Activations, step: StepData) -> Launch:
    function = kernel("routing.cu", "route", **routing_defines(op.count, op.used, op.gates_shared, op))
    arguments = _router(op, weights, activations), step, activations.floats(op.out)
    return Launch(function, (ceil_div(rows, 4),), 128, arguments)


def takes_one_row(op: ops.ExpertFfn) -> bool:
    """Whether one_row_experts.cu can do it."""
    spans = ceil_div(op.x.width, SPAN), op.used * ceil_div(op.inner, SPAN)
    return has_one_format(op) and max(spans) <= MOST_SPANS


def expert_matrices(op: ops.ExpertFfn, weights: Weights) -> list[Matrix]:
    """The gate and up projections, as one if they can be, and then the down projection.

    They have no biases and scales, since layers may share the slots of an expert cache.
    """
    *first, down = (ops.Projection(part.weight) for part in (*op.gate_and_up, op.down))
    if not (op.has_gate and has_one_format(op)):
        return [weights.stacked([part])[0] for part in (*first, down)]
    both = weights.interleaved(*first) if len(first) == 2 else weights.unfused_experts(first[0].weight)
    return [both, *weights.stacked([down])]


class ExpertLayer:
    """`route` is the op that writes the routes, if it has been left to these launches."""

    def __init__(
        self, op: ops.ExpertFfn, route: ops.Route | None, weights: Weights, activations: Activations, step: StepData
    ) -> None:
        self._op, self._weights, self._activations, self._step = op, weights, activations, step
        self._router = _router(route, weights, activations) if route else Router()
        self._routing = routing_defines(op.count, op.used, op.shared is not None, route)
        self._routes, self._out = activations.floats(op.routes), activations.floats(op.out)
        self._layer_routes, self._shared = (one and activations.floats(one) for one in (op.layer_routes, op.shared))
        self._first_epilogue = Epilogue.GATED if op.has_gate else Epilogue.ACTIVATED

    def on_host(self, rows: int, exchange: ExchangeData, turn: int) -> Iterator[Launch]:
        op, step = self._op, self._step
        arguments = self._router, step, self._routes, self._activations.matmul_input(op.x, rows), exchange, turn
        yield Launch(kernel("routing.cu", "send_to_host", **self._routing), (rows,), 512, arguments)
        arguments = exchange, turn, self._routes, self._shared, step, self._out, op.x.width, op.accumulate
        grid = ceil_div(op.x.width, 1024), rows
        yield Launch(kernel("routing.cu", "mix_from_host", **self._routing), grid, 1024, arguments)

    def one_row(self, matrices: list[Matrix], norm: ops.Norm | None) -> Iterator[Launch]:
        op, (first, down) = self._op, matrices
        x, gated = OneRow.of(op.x, norm, self._weights, self._activations), OneRow(self._gated(op.used), RmsNorm())
        for matrix, parts, given, rest in (
            (first, op.gate_and_up, x, (x.norm, gated.view, self._first_epilogue)),
            (down, (op.down,), gated, (self._shared, self._out, op.accumulate)),
        ):
            is_down, strips = matrix is down, matrix.rows // op.count // TILE_ROWS
            spans, ways = (op.used * matrix.spans, 1) if is_down else (matrix.spans, op.used)
            own, affine = (
                one_row.block_strips(strips, spans, ways),
                self._weights.affine(parts, op.has_gate and not is_down),
            )
            experts = ExpertsData(address(matrix.tiles), affine, address(self._layer_routes), strips, own, matrix.spans)
            defines = {"FORMAT": matrix.format.name, "ACTIVATION": int(op.activation), "IS_DOWN": int(is_down)}
            function = kernel("one_row_experts.cu", "multiply", **defines, **given.defines, **self._routing)
            arguments = experts, self._router, self._step, self._routes, given.view, *rest
            yield one_row.launch(function, (ceil_div(strips, own), ways), own, spans, arguments)

    def grouped(self, matrices: list[Matrix], rows: int) -> Iterator[Launch]:
        op, activations, step, floats = self._op, self._activations, self._step, self._activations.floats
        jobs, most_jobs, width = rows * op.used, activations.largest.rows * op.used, op.x.width
        # Groups of about twice an expert's average load are seldom split, and not mostly empty.
        load = jobs / (op.layer_experts or op.count)
        token_tiles = next((tiles for tiles in (1, 2, 4) if 2 * load <= 8 * tiles), _MOST_TOKEN_TILES)
        group_size, most_members = 8 * token_tiles, most_jobs + 8 * _MOST_TOKEN_TILES * op.count
        groups, members = (activations.array((name, most_members), 8 * most_members) for name in ("groups", "members"))

        def multiply(
            matrix: Matrix,
            parts: tuple[ops.Projection, ...],
            x: BufferView,
            jobs_per_input: int,
            out: BufferView,
            column: int = 0,
            epilogue: Epilogue = Epilogue.STORE,
        ) -> Launch:
            affine = self._weights.affine(parts, epilogue == Epilogue.GATED)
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

        arguments = self._router, step, self._routes, self._layer_routes, group_size, groups, members
        threads = 32 * min(FUSED_ROUTE_ROWS, max(4, rows))
        yield Launch(kernel("routing.cu", "group_jobs", **self._routing), (1,), threads, arguments)

        x, gated = activations.matmul_input(op.x, rows), self._gated(jobs)
        if has_one_format(op):
            yield multiply(matrices[0], op.gate_and_up, x, op.used, gated, epilogue=self._first_epilogue)
        else:
            both = activations.array((op.gated, "gate_and_up"), 8 * most_jobs * op.inner)
            side_by_side = BufferView(both.data.ptr, 2 * op.inner, Layout.FLOATS)
            for half, part in enumerate(op.gate_and_up):
                yield multiply(matrices[half], (part,), x, op.used, side_by_side, half * op.inner)
            arguments = both, 2 * op.inner, op.inner, gated, op.activation
            yield Launch(kernel("rowwise.cu", "gate"), (ceil_div(op.inner, 1024), jobs), 256, arguments)

        yield multiply(
            matrices[-1], (op.down,), gated, 1, BufferView(floats(op.results).data.ptr, width, Layout.FLOATS)
        )
        arguments = floats(op.results), self._routes, self._shared, step, self._out, width, op.accumulate
        yield Launch(kernel("routing.cu", "mix", **self._routing), (ceil_div(width, 256), rows), 256, arguments)

    def _gated(self, jobs: int) -> BufferView:
        op, activations = self._op, self._activations
        halves = activations.array((op.gated, "jobs"), 2 * activations.largest.rows * op.gated.width)
        return activations.guarded(BufferView(halves.data.ptr, op.inner, Layout.HALVES), op.gated, jobs)


def _router(op: ops.Route, weights: Weights, activations: Activations) -> Router:
    arrays = activations.floats(op.scores), weights.vector(op.bias), weights.vector(op.table)
    return Router(*map(address, arrays), op.gating.scale)


def has_one_format(op: ops.ExpertFfn) -> bool:
    return len({part.weight.held.format for part in op.gate_and_up}) == 1
