"""Turns ops into the dispatches of one step, for a given number of rows."""

from collections.abc import Iterator
from enum import IntEnum
from typing import NamedTuple

from ...graph import ops
from ...graph.batch import Limits
from ...graph.program import Program
from ...graph.sparse_ops import CachedRowsOp, Rotate
from ...graph.stream_ops import StreamOp
from ...sampling.top_k import TOP_K, TOP_K_LEAST, TOP_K_MOST
from ...units import ceil_div
from ..gpu.recording import Bucket
from .attention import MOST_HEAD_SIZE, attend, rope_and_cache, rope_and_cache_latent
from .gpu import MOST_THREADS, Dispatch, Region
from .memory import stride_of
from .products import Products, Routing
from .recurrent import delta_rule, selective_scan
from .resources import Resources, power_of_two_from
from .tiling import GROUP, SUPPORTED_FORMATS, TILE_ROWS

_THREADS = 64  # of the shaders in which threads hardly meet
_MOST_EXPERTS = 2048  # whose merits fit in workgroup memory
_INDEX_WORDS = {ops.RowIndex.TOKEN: 0, ops.RowIndex.POSITION: 1, ops.RowIndex.TOKEN_TYPE: 7}  # of a row of the step


class _Function(IntEnum):
    """pointwise.wgsl's. Those of ops.Function and ops.Activation are found by name."""

    COPY, ADD, SIGMOID_GATE, GELU_GATE, SILU_GATE, SQUARED_RELU, SILU, GELU, EXACT_GELU, CLAMP = range(10)
    CLAMPED_SWIGLU, CLAMPED_SILU, SOFT_CAP, KEY_DECAY, KEEP_OWN_RANKS = range(10, 15)


class _Columns(NamedTuple):
    """Of a buffer: the same ones in each head."""

    buffer: ops.Buffer
    start: int = 0
    head: int = 0  # from one head to the next


def can_lower(op: ops.Op) -> bool:
    if isinstance(op, Rotate | CachedRowsOp | StreamOp):
        return False
    if isinstance(op, ops.CacheOp):
        return not (op.cache.codec or op.cache.sinks) and op.cache.head_size <= MOST_HEAD_SIZE
    if isinstance(op, ops.Route):
        return op.count <= _MOST_EXPERTS
    return all(tensor.format in SUPPORTED_FORMATS for tensor in Program((op,), None, op.flow.main).matrices)


def largest_buffer_bytes(program: Program, limits: Limits) -> int:
    """Of a dense program's activations, which are not cut to fit a binding."""
    buffers = *program.buffers, *(_gate_and_up(op) for op in program.ops if isinstance(op, ops.GatedMatmul))
    return max(4 * Bucket.largest(limits).rows_of(buffer) * stride_of(buffer) for buffer in buffers)


def _gate_and_up(op: ops.GatedMatmul) -> ops.Buffer:
    return ops.Buffer("gate_and_up", 2 * op.out.width, op.out.per_output)


class Lowering:
    """For one bucket. It uploads and allocates whatever is missing."""

    def __init__(self, resources: Resources, bucket: Bucket) -> None:
        self._resources, self._bucket, self._products = resources, bucket, Products(resources, bucket)
        self._weights, self._floats, self._dispatch = resources.weights, resources.floats, resources.dispatch
        self._tuning = resources.tuning

    def lower(self, op: ops.Op) -> Iterator[Dispatch]:
        if not (rows := self._bucket.rows_of(op.flow.main)):
            return
        self._products.packed.difference_update(op.flow.writes)
        match op:
            case ops.Embed():
                yield from self._embed(op)
            case ops.Norm():
                yield self._norm(op)
            case ops.NormGroups():
                yield self._norm_groups(op)
            case ops.Matmul():
                yield from self._products.multiply(self._weights.stacked(op.projections), op.x, op.out, op.accumulate)
            case ops.GatedMatmul():
                both = _gate_and_up(op)
                yield from self._products.multiply(self._weights.stacked((op.gate, op.up)), op.x, both)
                yield from self.lower(ops.Gate(both, op.out, op.activation))
            case ops.HeadMatmul():  # each head is an expert that every row uses
                routes = self._weights.head_routes(op.heads)
                routing = Routing(routes, routes, 0, op.heads, op.heads)
                matrices = self._weights.experts((ops.Projection(op.weight),), op.heads, op.heads)
                yield from self._products.gather(op.x, routing)
                yield from self._products.multiply(matrices, op.x, op.out, routing=routing)
            case ops.Route():
                yield self._route(op)
            case ops.ExpertFfn():
                yield from self._experts(op)
            case ops.RopeAndCache():
                yield from rope_and_cache(self._resources, op, rows)
            case ops.RopeAndCacheLatent():
                yield from rope_and_cache_latent(self._resources, op, rows)
            case ops.Attention():
                yield from attend(self._resources, op, rows, self._products.packing(op.out))
            case ops.DeltaNet():
                yield from delta_rule(self._resources, op, rows)
                yield self._norm_groups(
                    ops.NormGroups(op.out, op.norm, op.epsilon, op.state.value_size, op.state.value_heads)
                )
                gate = "SIGMOID_GATE" if op.gates_by_sigmoid else "SILU_GATE"
                yield self._pointwise(gate, _Columns(op.x, op.state.channels), _Columns(op.out), op.out.width)
            case ops.Mamba2():
                yield from selective_scan(self._resources, op, rows)
            case ops.SelectOutputs():
                yield self._select(op)
            case _:
                yield from self._lower_pointwise(op)

    def top_k(self, logits: ops.Buffer) -> Dispatch:
        """Into TOP_K."""
        constants = {"least": TOP_K_LEAST, "most": TOP_K_MOST, "in_flight": 4 * self._tuning.in_flight}
        buffers = {"logits": self._floats(logits), "table": self._floats(TOP_K)}
        return self._dispatch("top_k", MOST_THREADS, (self._bucket.outputs,), constants, width=logits.width, **buffers)

    def _lower_pointwise(self, op: ops.Op) -> Iterator[Dispatch]:
        out = _Columns(op.flow.main)
        width = out.buffer.width
        match op:
            case ops.Pointwise():
                x, out = (
                    _Columns(side, at, side.width // op.heads)
                    for side, at in zip((op.x, op.out), op.starts, strict=True)
                )
                bounds = self._weights.floats(*op.bounds or ())
                yield self._pointwise(op.function.name, x, out, op.width, op.heads, bounds, only_images=op.only_images)
            case ops.Gate():
                yield self._pointwise(op.activation.name, _Columns(op.x), out, width, up_gap=width)
            case ops.DropGates():
                size, queries = op.head_size, op.heads * op.head_size
                yield self._pointwise("COPY", _Columns(op.x, 0, 2 * size), out._replace(head=size), size, op.heads)
                if width > queries:
                    yield self._pointwise(
                        "COPY", _Columns(op.x, 2 * queries), _Columns(op.out, queries), width - queries
                    )
            case ops.GateHeads():
                size = op.head_size
                gates = _Columns(op.x, size, 2 * size)
                yield self._pointwise("SIGMOID_GATE", gates, out._replace(head=size), size, width // size)
            case ops.KeyDecay():
                heads, both = out._replace(head=op.head_size), self._weights.floats(op.bias, op.decay)
                yield self._pointwise("KEY_DECAY", heads, heads, op.head_size, op.decay.columns, both, limit=op.least)
            case ops.SoftCap():
                yield self._pointwise("SOFT_CAP", out, out, width, limit=op.limit)
            case ops.KeepOwnRanks():
                yield self._pointwise("KEEP_OWN_RANKS", out, out, width, 1, self._weights.floats(op.owners))
            case _:
                raise AssertionError(f"{type(op).__name__} has no shader")

    def _pointwise(
        self,
        function: str,
        x: _Columns,
        out: _Columns,
        width: int,
        heads: int = 1,
        parameters: Region | None = None,
        up_gap: int = 0,
        limit: float = 0,
        only_images: bool = False,
    ) -> Dispatch:
        is_in_place, threads = x.buffer == out.buffer, self._tuning.row_threads
        is_whole = heads * width == out.buffer.width and not only_images
        packing = self._products.packing(out.buffer) if is_whole else {}
        return self._dispatch(
            "pointwise",
            threads,
            (ceil_div(heads * width, threads), self._bucket.rows_of(out.buffer)),
            {"functions": _Function, "is_in_place": is_in_place, "packs": bool(packing)},
            **packing,
            choice=_Function[function],
            width=width,
            heads=heads,
            x_stride=stride_of(x.buffer),
            x_head=x.head,
            x_start=x.start,
            out_stride=stride_of(out.buffer),
            out_head=out.head,
            out_start=out.start,
            up_gap=up_gap,
            only_images=only_images,
            output_rows=self._resources.section("output_rows") if out.buffer.per_output else 0,
            limit=limit,
            parameters=parameters,
            out=self._floats(out.buffer),
            **{} if is_in_place else {"x": self._floats(x.buffer)},
        )

    def _embed(self, op: ops.Embed) -> Iterator[Dispatch]:
        for matrix in self._weights.stacked((ops.Projection(op.table),)):
            yield self._dispatch(
                "embed",
                _THREADS,
                (ceil_div(matrix.groups, _THREADS), self._bucket.rows),
                {"tiling": matrix.tiling, "tile_rows": TILE_ROWS, "is_packed": False},
                groups=matrix.groups,
                first_row=matrix.first_row,
                rows=matrix.rows,
                index_word=_INDEX_WORDS[op.index],
                scale=op.scale,
                weight_quads=matrix.tiles,
                weight_words=matrix.tiles,
                out=self._floats(op.out),
            )

    def _norm(self, op: ops.Norm) -> Dispatch:
        packing = self._products.packing(op.out)
        return self._dispatch(
            "norm",
            min(self._tuning.row_threads, max(32, power_of_two_from(stride_of(op.x) // GROUP))),
            (self._bucket.rows_of(op.out),),
            {"is_in_place": op.x == op.out, "packs": bool(packing)},
            **packing,
            width=op.x.width,
            accumulate=op.accumulate,
            epsilon=op.epsilon,
            scale=self._weights.number(op.scale) if op.scale else 1,
            weight=self._weights.floats(op.weight),
            out=self._floats(op.out),
            **{} if op.x == op.out else {"x": self._floats(op.x)},
        )

    def _norm_groups(self, op: ops.NormGroups) -> Dispatch:
        return self._dispatch(
            "norm_groups",
            min(self._tuning.row_threads, max(32, power_of_two_from(op.size // 4))),
            (op.groups, self._bucket.rows_of(op.out)),
            {},
            stride=stride_of(op.out) // 4,
            start=op.start // 4,
            size=op.size // 4,
            weight_step=op.weight_step // 4,
            has_weight=bool(op.weight),
            has_bias=bool(op.bias),
            epsilon=op.epsilon,
            weight=self._weights.floats(op.weight),
            bias=self._weights.floats(op.bias),
            out=self._floats(op.out),
        )

    def _select(self, op: ops.SelectOutputs) -> Dispatch:
        return self._dispatch(
            "select",
            _THREADS,
            (ceil_div(stride_of(op.out) // 4, _THREADS), self._bucket.outputs),
            {},
            quads=stride_of(op.out) // 4,
            output_rows=self._resources.section("output_rows"),
            starts_at_first=op.pooling != ops.Pooling.OWN,
            ends_at_first=op.pooling == ops.Pooling.FIRST,
            x=self._floats(op.x),
            out=self._floats(op.out),
        )

    def _route(self, op: ops.Route) -> Dispatch:
        return self._dispatch(
            "route",
            self._tuning.row_threads,
            (self._bucket.rows_of(op.out),),
            {"most_experts": max(512, power_of_two_from(op.count))},
            experts=op.count,
            used=op.used,
            gates_shared=op.gates_shared,
            score=op.gating.score,
            normalizes=op.gating.normalizes,
            groups=op.gating.groups,
            used_groups=op.gating.used_groups,
            has_bias=bool(op.bias),
            has_table=bool(op.table),
            scale=op.gating.scale,
            scores=self._floats(op.scores),
            bias=self._weights.floats(op.bias),
            table=self._weights.floats(op.table),
            routes=self._floats(op.out),
        )

    def _experts(self, op: ops.ExpertFfn) -> Iterator[Dispatch]:
        routes, counts = self._floats(op.routes), (op.count, op.layer_experts or op.count)
        routing = Routing(routes, self._floats(op.layer_routes or op.routes), stride_of(op.routes), op.count, op.used)
        inner = (1 + op.has_gate) * op.inner
        both = ops.Buffer("gate_and_up", op.used * inner, op.x.per_output)
        first, down = self._weights.experts(op.gate_and_up, *counts), self._weights.experts((op.down,), *counts)
        yield from self._products.gather(op.x, routing)
        yield from self._products.multiply(first, op.x, both, routing=routing._replace(sharing=op.used))
        sides = _Columns(both, 0, inner), _Columns(op.gated, 0, op.inner)
        yield self._pointwise(op.activation.name, *sides, op.inner, op.used, up_gap=inner - op.inner)
        yield from self._products.multiply(down, op.gated, op.results, routing=routing)
        yield self._dispatch(
            "mix",
            _THREADS,
            (ceil_div(op.out.width // 4, _THREADS), self._bucket.rows_of(op.out)),
            {},
            quads=op.out.width // 4,
            used=op.used,
            routes_stride=routing.stride,
            has_shared=bool(op.shared),
            accumulate=op.accumulate,
            routes=routes,
            results=self._floats(op.results),
            shared_result=op.shared and self._floats(op.shared),
            out=self._floats(op.out),
        )
