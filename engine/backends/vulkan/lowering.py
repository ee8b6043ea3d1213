"""Turns a program into the dispatches of one step, for a given number of rows."""

from collections.abc import Hashable, Iterator
from enum import IntEnum
from typing import assert_never

import numpy as np

from ...arrays import Ints
from ...graph import ops
from ...graph.batch import Batch, Limits
from ...graph.program import Program
from ...graph.sparse_ops import CachedRowsOp, Rotate, RowCache, SparseAttention
from ...graph.stream_ops import StreamOp
from ...graph.tensors import Tensor, TensorSource
from ...sampling.top_k import TOP_K, TOP_K_LEAST, TOP_K_MOST
from ...units import ceil_div
from ..gpu.host_experts import HostExperts
from ..gpu.recording import Bucket
from ..gpu.step_buffer import StepBuffer
from .attention import SPLIT_ROWS, cache_constants, head_kernel, needs_plain_shader, plan_attention
from .commands import Argument, Commands, Copy, Dispatch, Region
from .gpu import Kernel, power_of_two_from, power_of_two_within
from .host_experts import MIXING_WORDS, ExpertStream
from .memory import Memory
from .products import Operand, Product, Routing, is_few, multiply, operand_for
from .sparse import attend_sparsely, row_dispatches, stream_dispatch
from .tiling import GROUP, stride_of
from .weights import Matrix, Weights

_THREADS = 64  # of the shaders in which threads hardly meet
_MOST_ROW_THREADS = 1024
_NO_WINDOW = 2**32 - 1


class _Function(IntEnum):
    """pointwise.comp's, after the activations."""

    COPY = 5
    SELECT = 6
    DROP_GATES = 7
    GATE_HEADS = 8
    SOFT_CAP = 9
    KEEP_RANKS = 10
    KEEP_OUTPUT_RANKS = 11
    SELECT_FIRST = 12
    SELECT_MEAN = 13


class Lowering:
    """Knows where everything of a program lies on the device."""

    def __init__(
        self,
        program: Program,
        source: TensorSource,
        limits: Limits,
        memory: Memory,
        commands: Commands,
        host: HostExperts | None,
    ) -> None:
        self._program, self.limits, self._memory, self._gpu = program, limits, memory, commands.gpu
        self.largest = Bucket.largest(limits)
        self.weights = Weights(source, memory, commands)
        self.reload, self.open_pinned_staging = self.weights.reload, self.weights.open_pinned_staging
        self.stream = ExpertStream(host, self.weights, memory, commands, self.largest.rows) if host else None
        self._scratch: dict[Hashable, Region] = {}
        self.step_buffer = StepBuffer(limits, self._allocate_step)
        self.step = {name: self._step_on_device.part(offset) for name, offset in self.step_buffer.offsets.items()}
        self._pools = program.pools(limits)
        self._items = {owner: memory.pool(p.on_device, p.item_bytes, p.on_host) for owner, p in self._pools.items()}
        self._multiplied = {x for op in program.ops for x in op.flow.multiplies}
        self._multiplied |= {op.gated for op in program.ops if isinstance(op, ops.ExpertFfn)}
        self._multiplied |= {op.x for op in program.ops if isinstance(op, ops.HeadMatmul)}
        # Of the step being lowered:
        self._bucket = self.largest
        self._has_operand: set[ops.Buffer] = set()

    def work(self, bucket: Bucket, segment: int) -> list[Dispatch | Copy | ops.ExpertFfn]:
        """Uploads and allocates whatever is missing. At an op in the list, the host has its turn."""
        self._bucket, self._has_operand = bucket, set()
        return [dispatch for op in self._program.segments[segment].ops for dispatch in self._lower(op)]

    def step_upload(self, rows: int) -> Copy:
        """Enough for any step of that many rows."""
        return Copy(self._step_on_host.part(0, self.step_buffer.most_bytes(rows)), self._step_on_device)

    def copies(self, batch: Batch) -> Iterator[Copy]:
        """Of pages and states."""
        for group, source, target in batch.copies.tolist():
            pools = [items for owner, items in self._items.items() if self._pools[owner].group == group]
            for index, items in enumerate(pools if source != target else ()):
                yield Copy(items.item(source), items.item(target), waits=index == 0)

    def top_k(self, outputs: int) -> Dispatch:
        """Of the program's logits, into TOP_K."""
        logits, threads = self._program.result, min(1024, power_of_two_within(self._gpu.hardware.max_threads))
        kernel = Kernel("top_k", threads, ((1, TOP_K_LEAST), (2, TOP_K_MOST)))
        return Dispatch(kernel, (outputs,), [self.floats(logits), self.floats(TOP_K), logits.width])

    def floats(self, buffer: ops.Buffer) -> Region:
        return self.scratch(buffer, self.largest.rows_of(buffer) * stride_of(buffer) * 4)

    def row_cache(self, cache: RowCache) -> list[Argument]:
        table = self.step["block_table"].part(4 * self._pools[cache].group)
        return [self._items[cache].addresses, table, cache.width // 4, cache.block, self.limits.tables]

    def _allocate_step(self, size: int) -> Ints:
        (self._step_on_host, contents), self._step_on_device = self._memory.mapped(size), self._memory.take(size)
        return contents.view(np.int32)

    def _lower(self, op: ops.Op) -> Iterator[Dispatch | Copy | ops.ExpertFfn]:
        if not self._bucket.rows_of(op.flow.main):
            return
        self._has_operand.difference_update(op.flow.writes)
        if isinstance(op, StreamOp):
            yield stream_dispatch(op, self._bucket.rows, self)
            return
        if isinstance(op, Rotate | CachedRowsOp):
            yield from (
                self._sparse_attention(op)
                if isinstance(op, SparseAttention)
                else row_dispatches(op, self._bucket.rows, self)
            )
            return
        match op:
            case ops.Embed():
                yield from self._embed(op)
            case ops.Norm():
                yield self._norm(op)
            case ops.NormGroups():
                yield self._norm_groups(op)
            case ops.Pointwise():
                yield self._combine(op)
            case ops.HeadMatmul():
                yield from self._head_matmul(op)
            case ops.Matmul():
                yield from self._multiply(self.weights.stacked(op.projections), op.x, op.out, op.accumulate)
            case ops.GatedMatmul():
                both = ops.Buffer("gate_and_up", 2 * stride_of(op.out), op.out.per_output)
                yield from self._multiply(self.weights.stacked((op.gate, op.up), GROUP), op.x, both)
                yield self._pointwise(op.activation, both, op.out, run=stride_of(op.out))
            case ops.Route():
                yield self._route(op)
            case ops.ExpertFfn() if self.stream and op in self.stream.host.layers:
                yield from self._host_experts(op, self.stream)
            case ops.ExpertFfn():
                yield from self._experts(op)
            case ops.RopeAndCache():
                yield from self._rope(op)
            case ops.RopeAndCacheLatent():
                yield self._rope_latent(op)
            case ops.Attention():
                yield from self._attention(op)
            case ops.DropGates():
                yield self._pointwise(_Function.DROP_GATES, op.x, op.out, op.head_size, op.heads * op.head_size)
            case ops.GateHeads():
                yield self._pointwise(_Function.GATE_HEADS, op.x, op.out, op.head_size)
            case ops.DeltaNet():
                yield from self._delta_net(op)
            case ops.Mamba2():
                yield from self._mamba(op)
            case ops.KeyDecay():
                arguments = [
                    self.floats(op.out),
                    *map(self.weights.floats, (op.decay, op.bias)),
                    op.out.width,
                    op.head_size,
                ]
                grid = ceil_div(op.out.width // 4, _THREADS), self._bucket.rows
                yield Dispatch(Kernel("key_decay", _THREADS), grid, [*arguments, float(op.least)])
            case ops.SoftCap():
                yield self._pointwise(_Function.SOFT_CAP, op.out, op.out, limit=op.limit)
            case ops.SelectOutputs():
                function = (_Function.SELECT, _Function.SELECT_FIRST, _Function.SELECT_MEAN)[op.pooling]
                yield self._pointwise(function, op.x, op.out)
            case ops.Gate():
                yield self._pointwise(op.activation, op.x, op.out)
            case ops.KeepOwnRanks():
                function = _Function.KEEP_OUTPUT_RANKS if op.out.per_output else _Function.KEEP_RANKS
                arguments = [
                    self.weights.floats(op.owners),
                    0,
                    0,
                    0,
                    0.0,
                    self.step["output_rows"],
                    self.step["rows"],
                ]
                yield self._rowwise("pointwise", op.out, arguments, (2, function))
            case _:
                assert_never(op)

    def _embed(self, op: ops.Embed) -> Iterator[Dispatch]:
        for index, piece in enumerate(self.weights.stacked((ops.Projection(op.table),))):
            pointers = piece.tiles, piece.grid, self.step["rows"], self.floats(op.out)
            arguments = [*pointers, piece.groups, piece.first_row, piece.rows, float(op.scale), op.index]
            grid = ceil_div(piece.groups, _THREADS), self._bucket.rows
            yield Dispatch(Kernel("embed", _THREADS, piece.tiling.constants), grid, arguments, index == 0)

    def _combine(self, op: ops.Pointwise) -> Dispatch:
        quads = stride_of(op.x) // 4, op.x.width // op.heads // 4, *(start // 4 for start in op.starts)
        arguments = [self.floats(op.x), *quads, op.width, op.heads, self.step["rows"]]
        arguments += map(self.weights.floats, op.bounds or (None, None))
        return self._rowwise("combine", op.out, arguments, (2, op.function), (3, op.only_images))

    def _norm(self, op: ops.Norm) -> Dispatch:
        threads, (operand, target) = self._threads_for_a_row(op.x), self._output(op.out)
        weights = map(self.weights.floats, (op.weight, op.scale))
        arguments = [target, self.floats(op.x), *weights, float(op.epsilon), op.accumulate]
        return Dispatch(Kernel("norm", threads, ((1, operand),)), (self._bucket.rows_of(op.out),), arguments)

    def _norm_groups(self, op: ops.NormGroups) -> Dispatch:
        pointers = self.floats(op.out).part(4 * op.start), *map(self.weights.floats, (op.weight, op.bias))
        arguments = [*pointers, stride_of(op.out) // 4, op.size // 4, op.weight_step // 4, float(op.epsilon)]
        return Dispatch(Kernel("norm_groups", _THREADS), (op.groups, self._bucket.rows_of(op.out)), arguments)

    def _multiply(
        self,
        matrices: list[Matrix],
        x: ops.Buffer,
        out: ops.Buffer,
        accumulate: bool = False,
        routing: Routing | None = None,
    ) -> Iterator[Dispatch]:
        rows, operand = self._bucket.rows_of(x), (None, None)
        if operand_for(self._gpu, rows) != Operand.FLOATS:
            operand = self._operand(x)
            if x not in self._has_operand:
                yield self._pointwise(_Function.COPY, x, x)
        stride = stride_of(out) // (routing.used if routing else 1)
        product = Product(self.floats(x), *operand, rows, self.floats(out), stride, accumulate, routing)
        yield from multiply(self._gpu, matrices, product)

    def _route(self, op: ops.Route) -> Dispatch:
        gating = op.gating
        constants = op.count, bool(op.bias), gating.score, gating.normalizes, gating.groups, gating.used_groups
        kernel = Kernel("route", min(256, max(_THREADS, power_of_two_from(op.count))), tuple(enumerate(constants, 1)))
        pointers = (
            self.floats(op.scores),
            *map(self.weights.floats, (op.bias, op.table)),
            self.step["rows"],
            self.floats(op.out),
        )
        sizes = stride_of(op.scores), stride_of(op.out), op.used, op.gates_shared
        return Dispatch(kernel, (self._bucket.rows_of(op.out),), [*pointers, *sizes, float(gating.scale)])

    def _routing(
        self, x: ops.Buffer, routes: Region, stride: int, count: int, used: int
    ) -> tuple[Routing, list[Dispatch]]:
        """With what must run first: many rows are multiplied expert by expert, from lists."""
        rows, routing = self._bucket.rows_of(x), Routing(routes, count, used, 1, stride, routes)
        if is_few(self._gpu, rows):
            return routing, []
        lists = self.scratch("lists", count * (self.largest.rows_of(x) + 1) * 4)
        gather = Dispatch(Kernel("gather", 256), (count,), [self.step["rows"], routes, lists, rows, used, stride])
        return routing._replace(table=lists), [gather]

    def _head_matmul(self, op: ops.HeadMatmul) -> Iterator[Dispatch]:
        """Each head is an expert that every row uses."""
        routing, first = self._routing(op.x, self.weights.head_routes(op.heads), 0, op.heads, op.heads)
        yield from first
        matrices = self.weights.experts((ops.Projection(op.weight),), op.heads, op.heads)
        yield from self._multiply(matrices, op.x, op.out, routing=routing)

    def _experts(self, op: ops.ExpertFfn) -> Iterator[Dispatch]:
        routes, stride, count = self.floats(op.routes), stride_of(op.routes), op.layer_experts or op.count
        each, first = self._routing(op.x, routes, stride, op.count, op.used)
        each = each._replace(layer_routes=self.floats(op.layer_routes or op.routes))
        yield from first
        both = ops.Buffer("gate_and_up", (1 + op.has_gate) * op.gated.width, op.x.per_output)
        spread = each._replace(sharing=op.used)
        yield from self._multiply(self.weights.experts(op.gate_and_up, op.count, count), op.x, both, routing=spread)
        yield self._pointwise(op.activation, both, op.gated, run=op.inner, has_gate=op.has_gate)
        yield from self._multiply(self.weights.experts((op.down,), op.count, count), op.gated, op.results, routing=each)
        pointers = routes, self.floats(op.results), op.shared and self.floats(op.shared)
        yield self._rowwise("mix", op.out, [*pointers, stride, op.used, op.accumulate])

    def _host_experts(self, op: ops.ExpertFfn, stream: ExpertStream) -> Iterator[Dispatch | Copy | ops.ExpertFfn]:
        if (rows := self._bucket.rows) > stream.host.cpu_rows:
            yield op
            yield from self._experts(op)
            return
        for buffer, mirror in (op.x, stream.x), (op.routes, stream.routes):
            yield Copy(self.floats(buffer).part(0, 4 * rows * stride_of(buffer)), mirror.region, waits=buffer is op.x)
        yield op
        pointers = stream.mixing.region, stream.sums.region, op.shared and self.floats(op.shared)
        yield self._rowwise("mix", op.out, [*pointers, MIXING_WORDS, 1, op.accumulate])

    def _rope(self, op: ops.RopeAndCache) -> Iterator[Dispatch]:
        rope, cache, norms = op.rope, op.cache, map(self.weights.floats, (op.query_norm, op.key_norm))
        heads, turns, rows = self._heads(op, op.qkv), self.weights.turns(rope, self.limits.context), self._bucket.rows
        sinks = op.sink_queries and self.floats(op.sink_queries), cache.sinks.last_place if cache.sinks else 0
        arguments = [heads, turns, self.weights.axes(rope), *norms, *sinks, rope.dimensions // 2, rope.half_split]
        arguments += [
            *map(float, (rope.magnitude, op.epsilon, rope.temperature)),
            rope.original_context,
            op.norms_values,
        ]
        constants = *cache_constants(cache), (18, bool(rope.axes))
        kernel = Kernel("rope", max(32, power_of_two_from(cache.head_size // 4)), constants)
        yield Dispatch(self._for_tables(kernel), (op.qkv.width // cache.head_size, rows), arguments)
        if cache.codec and op.stores:
            kernel = self._for_tables(head_kernel("encode", cache))
            yield Dispatch(kernel, (2 * cache.kv_heads, rows), [heads, self.weights.levels(cache.codec)])

    def _rope_latent(self, op: ops.RopeAndCacheLatent) -> Dispatch:
        arguments = [self._heads(op, op.out), self.weights.turns(op.rope, self.limits.context)]
        arguments += [self.floats(op.queries), self.floats(op.compressed), self.weights.floats(op.norm)]
        arguments += [
            self.floats(op.plain),
            op.plain.width // op.heads // 4,
            float(op.rope.magnitude),
            float(op.epsilon),
        ]
        kernel = self._for_tables(Kernel("rope_latent", _THREADS, cache_constants(op.cache)))
        return Dispatch(kernel, (op.heads + 1, self._bucket.rows), arguments)

    def _attention(self, op: ops.Attention) -> Iterator[Dispatch]:
        rows = self._bucket.rows
        kernel, queries, splits = plan_attention(self._gpu, op, rows, self.limits.context)
        kernel = kernel._replace(constants=(*kernel.constants, (19, op.ahead), (22, op.ahead_only_in_images)))
        parts = self._parts(op)
        grid = op.cache.kv_heads * ceil_div(op.heads // op.cache.kv_heads, queries), splits, rows
        arguments = [
            self._heads(op, op.qkv),
            parts,
            self.weights.levels(op.cache.codec),
            float(op.scale),
            op.window or _NO_WINDOW,
        ]
        turns = op.cache.codec and not needs_plain_shader(op.cache)
        if needs_plain_shader(op.cache):
            arguments.insert(3, op.sink_queries and self.floats(op.sink_queries))
            arguments.append(op.sink_tokens)
        if turns:
            yield self._turn(op, op.qkv, is_back=False)
        yield Dispatch(self._for_tables(kernel), grid, arguments)
        yield self._merge(op, parts, splits)
        if turns:
            yield self._turn(op, op.out, is_back=True)

    def _sparse_attention(self, op: SparseAttention) -> Iterator[Dispatch]:
        parts = self._parts(op)
        yield (attend := attend_sparsely(op, self._bucket.rows, parts, self))
        yield self._merge(op, parts, attend.grid[1])

    def _parts(self, op: ops.Attention | SparseAttention) -> Region:
        return self.scratch("parts", max(SPLIT_ROWS, self.largest.rows) * (op.out.width + 4 * op.heads) * 4)

    def _merge(self, op: ops.Attention | SparseAttention, parts: Region, splits: int) -> Dispatch:
        pointers = self.step["rows"], parts, self.weights.floats(op.sink_logits)
        return self._rowwise("merge", op.out, [*pointers, op.out.width // op.heads // 4, splits])

    def _turn(self, op: ops.Attention, buffer: ops.Buffer, is_back: bool) -> Dispatch:
        self._has_operand.discard(buffer)
        arguments: list[Argument] = [self.floats(buffer), stride_of(buffer), is_back]
        # Queries need not wait for keys and values to be encoded, if there are any.
        waits = is_back or buffer.width == op.heads * op.cache.head_size
        return Dispatch(head_kernel("turn", op.cache), (op.heads, self._bucket.rows), arguments, waits)

    def _convolve(self, op: ops.RecurrentOp, first_column: int, bias: Tensor | None) -> Dispatch:
        x, channels = self.floats(op.x).part(4 * first_column), op.state.channels
        arguments = [
            self.step["rows"],
            self._items[op.state].addresses,
            x,
            *map(self.weights.floats, (op.taps, bias)),
        ]
        arguments += [self.floats(op.convolved), channels, stride_of(op.x), stride_of(op.convolved)]
        return Dispatch(Kernel("convolve", _THREADS), (ceil_div(channels, _THREADS), self._bucket.rows), arguments)

    def _scan_inputs(self, op: ops.RecurrentOp) -> list[Argument]:
        return [
            self.step["rows"],
            self.step["first_rows"],
            self._items[op.state].addresses,
            self.floats(op.convolved),
        ]

    def _delta_net(self, op: ops.DeltaNet) -> Iterator[Dispatch]:
        yield self._convolve(op, 0, None)
        state, size, rows, threads = op.state, op.state.key_size, self._bucket.rows, self._gpu.tuning.delta_threads
        decay, bias, norm = map(self.weights.floats, (op.decay, op.bias, op.norm))
        x, stride, unnormed = self.floats(op.x), stride_of(op.x), self.floats(ops.Buffer("unnormed", op.out.width))
        arguments = [*self._scan_inputs(op), x.part(4 * (state.channels + op.out.width)), decay, bias]
        arguments += [op.kept and self.floats(op.kept), unnormed]
        arguments += [state.key_heads, stride, float(op.epsilon)]
        grid = ceil_div(4 * size, threads), state.value_heads, min(rows, self.limits.sequences)
        kernel = Kernel("delta", threads, ((2, size), (3, op.is_grouped), (4, bool(op.kept))))
        yield Dispatch(kernel, grid, arguments, operations=16 * rows * op.out.width * size)
        arguments = [
            unnormed,
            norm,
            x.part(4 * state.channels),
            size // 4,
            stride // 4,
            float(op.epsilon),
            op.gates_by_sigmoid,
        ]
        yield self._rowwise("gated_norm", op.out, arguments)

    def _mamba(self, op: ops.Mamba2) -> Iterator[Dispatch]:
        yield self._convolve(op, op.out.width, op.taps_bias)
        state, rows = op.state, self._bucket.rows
        arguments = [
            *self._scan_inputs(op),
            self.floats(op.x),
            *map(self.weights.floats, (op.decay, op.bias, op.skip)),
        ]
        arguments += [self.floats(op.out), state.key_heads, state.value_heads, state.value_size, stride_of(op.x)]
        grid = ceil_div(op.out.width, _THREADS), min(rows, self.limits.sequences)
        kernel = Kernel("scan", _THREADS, ((2, state.key_size),))
        yield Dispatch(kernel, grid, arguments, operations=8 * rows * op.out.width * state.key_size)

    def _heads(self, op: ops.CacheOp, qkv: ops.Buffer) -> list[Argument]:
        table, pages = self.step["block_table"].part(4 * self._pools[op.cache].group), self._items[op.cache].addresses
        return [self.step["rows"], table, pages, self.floats(qkv), op.heads, op.cache.kv_heads, stride_of(qkv) // 4]

    def _for_tables(self, kernel: Kernel) -> Kernel:
        """Tells heads.glsl how many block tables there are."""
        return kernel._replace(constants=(*kernel.constants, (16, self.limits.tables)))

    def _pointwise(
        self,
        function: int,
        x: ops.Buffer,
        out: ops.Buffer,
        run: int = 0,
        paired: int = 0,
        limit: float = 0,
        has_gate: bool = True,
    ) -> Dispatch:
        arguments = [self.floats(x), stride_of(x) // 4, run // 4, paired // 4, float(limit)]
        arguments += self.step["output_rows"], self.step["rows"]
        return self._rowwise("pointwise", out, arguments, (2, function), (3, has_gate))

    def _rowwise(
        self, shader: str, out: ops.Buffer, arguments: list[Argument], *constants: tuple[int, int]
    ) -> Dispatch:
        """A thread for each quad of `out` or, to find a row's unit, a workgroup for each row."""
        operand, target = self._output(out)
        threads, across = _THREADS, ceil_div(stride_of(out) // 4, _THREADS)
        if operand == Operand.HALVES and shader != "merge":
            threads, across = self._threads_for_a_row(out), 1
        kernel = Kernel(shader, threads, ((1, operand), *constants))
        return Dispatch(kernel, (across, self._bucket.rows_of(out)), [target, *arguments])

    def _threads_for_a_row(self, buffer: ops.Buffer) -> int:
        most = min(_MOST_ROW_THREADS, power_of_two_within(self._gpu.hardware.max_threads))
        return min(most, max(_THREADS, power_of_two_from(stride_of(buffer) // 4)))

    def _output(self, buffer: ops.Buffer) -> tuple[Operand, list[Argument]]:
        form = operand_for(self._gpu, self._bucket.rows_of(buffer)) if buffer in self._multiplied else Operand.FLOATS
        self._has_operand.add(buffer)
        operand = (None, None) if form == Operand.FLOATS else self._operand(buffer)
        return form, [self.floats(buffer), *operand, buffer.width, stride_of(buffer) // 4]

    def _operand(self, buffer: ops.Buffer) -> tuple[Region, Region]:
        """With its rows' units."""
        units = self.scratch((buffer, "units"), 4 * self.largest.rows_of(buffer))
        return self.scratch((buffer, "operand"), self.floats(buffer).size // 2), units

    def scratch(self, name: Hashable, size: int) -> Region:
        if (name, size) not in self._scratch:
            self._scratch[name, size] = self._memory.take(size)
        return self._scratch[name, size]
