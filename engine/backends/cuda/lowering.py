"""Turns a program into the launches of one step, for a given number of rows."""

from collections.abc import Iterator
from ctypes import c_void_p
from itertools import count, pairwise
from typing import Any, assert_never

import cupy  # pyright: ignore[reportMissingImports]
import cupyx  # pyright: ignore[reportMissingImports]
import numpy as np

from ...graph import ops
from ...graph.batch import Batch, Limits
from ...graph.program import Program
from ...graph.sparse_ops import CachedRowsOp, Rotate, RowCache
from ...graph.stream_ops import StreamOp
from ...graph.tensors import TensorSource
from ...kv_cache.pages import CacheGroup
from ...sampling.on_device import DRAW, DRAWN
from ...sampling.top_k import TOP_K, TOP_K_LEAST, TOP_K_MOST
from ...units import ceil_div, round_up
from ..gpu.host_experts import HostExperts
from ..gpu.recording import Task
from ..gpu.step_buffer import StepBuffer, Tiling
from .activations import Activations
from .attention import AttentionLayer, tile_queries
from .compiler import kernel
from .experts import FUSED_ROUTE_ROWS, ExpertLayer, expert_matrices, route_launch, takes_one_row
from .fusion import fusable_norms, fusable_routes
from .host_experts import ExpertStream
from .launch import BufferView, Launch, RowCacheData, StepData
from .matmuls import Matmuls, Work
from .pools import Pools
from .recurrent import recurrent_launches
from .sparse import SparseLayers, stream_launch
from .weights import Weights


class Lowering:
    """Owns a program's device memory."""

    def __init__(
        self, program: Program, source: TensorSource, limits: Limits, stream: Any, host: HostExperts | None
    ) -> None:
        self._program, self._limits = program, limits
        self._weights, self._activations = Weights(source, stream), Activations(program, source, limits)
        self._matmuls = Matmuls(program, self._weights, self._activations, stream.ptr)
        self._host_layers = host.layers if host else ()
        norms = fusable_norms(program, lambda op: takes_one_row(op) and op not in self._host_layers)
        fusable = [(norm, readers) for norm, readers in norms if norm.out in self._activations.halves]
        self._fusable_norms = {norm for norm, _ in fusable}
        self._owed_norms = {reader: norm for norm, readers in fusable for reader in readers}
        self._fusable_routes: dict[ops.Op | None, ops.Route] = dict(fusable_routes(program))
        self.floats, self.reload = self._activations.floats, self._weights.fill
        self.open_pinned_staging = self._weights.staging.open_pinned_staging
        self._pools = program.pools(limits)
        self._items = {owner: cupy.zeros(p.on_device * p.item_bytes, np.uint8) for owner, p in self._pools.items()}
        self.copiers = {
            group: Pools([(self._items[owner], pool) for owner, pool in self._pools.items() if pool.group == group])
            for group in CacheGroup
        }
        attentions = [op for op in program.ops if isinstance(op, ops.Attention)]
        self._tilings = [{_tiling(op, is_prompt) for op in attentions} for is_prompt in (False, True)]
        tilings = self._tilings[0] | self._tilings[1]
        self._step_buffer = StepBuffer(limits, lambda size: cupyx.zeros_pinned(size // 4, np.int32), tilings)
        self._step_on_device = cupy.zeros(len(self._step_buffer.words), np.int32)
        self._step = self._step_for(None)
        self.draws = cupy.zeros(limits.sequences * DRAW.itemsize, np.uint8)
        self._turns = count(1)  # at the exchange, in the segment that is being lowered
        self.stream = ExpertStream(host, stream, self._activations.largest.rows) if host else None

    def close(self) -> None:
        self._matmuls.close()
        if self.stream:
            self.stream.close()

    def upload_step(self, batch: Batch, is_prompt: bool, stream: Any) -> None:
        size = self._step_buffer.write(batch, self._tilings[is_prompt])
        self._step_on_device.data.copy_from_host_async(self._step_buffer.words.ctypes.data, size, stream)

    def work(self, task: Task) -> list[Work | ops.ExpertFfn]:
        """Uploads, allocates and compiles whatever is missing, so that recording the result does none of that.

        An op in the list stands for the arrival of its experts from host memory.
        """
        self._activations.begin_segment()
        self._turns, segments = count(1), self._program.segments
        steps = enumerate(
            pairwise([*segments[task.segment].ops, None]), sum(len(one.ops) for one in segments[: task.segment])
        )
        work = [item for at, (op, following) in steps if op for item in self._lower(at, op, following, task)]
        if task.result in (TOP_K, DRAWN) and task.bucket.outputs:
            work.append(self._sampling(task.result, task.bucket.outputs))
        return [*self._activations.clear_peaks(), *work]

    def _sampling(self, result: ops.Buffer, outputs: int) -> Launch:
        logits, name = self._program.result, "top_k" if result == TOP_K else "draw"
        drawing = () if result == TOP_K else (self.draws, c_void_p(self._step.sizes), c_void_p(self._step.rows))
        arguments = self.floats(logits), logits.width, *drawing, self.floats(result)
        return Launch(kernel("top_k.cu", name, LEAST=TOP_K_LEAST, MOST=TOP_K_MOST), (outputs,), 1024, arguments)

    def _lower(self, at: int, op: ops.Op, following: ops.Op | None, task: Task) -> Iterator[Work | ops.ExpertFfn]:
        rows, step = task.bucket.rows_of(op.flow.main), self._step
        if not rows:
            return
        norm = self._owed_norms.get(at) if rows == 1 else None
        for x in op.flow.multiplies:
            if x not in self._activations.halves:
                yield self._norm(x, None, 0.0, self._activations.operand(x, rows, may_overflow=True), rows)
        fused_routes = self._fusable_routes if rows <= FUSED_ROUTE_ROWS else {}
        if isinstance(op, StreamOp):
            yield stream_launch(op, rows, self._weights, self._activations)
            return
        if isinstance(op, Rotate | CachedRowsOp):
            yield from SparseLayers(self._weights, self._activations, step, self._limits, self._view).launches(op, rows)
            return
        match op:
            case ops.Embed():
                (table,) = self._weights.stacked([ops.Projection(op.table)])
                arguments = table.tiles, table.spans, step, self.floats(op.out), op.out.width, float(op.scale), op.index
                yield Launch(kernel("unpack.cu", "embed", FORMAT=table.format.name), (rows,), 64, arguments)
            case ops.Norm() if rows == 1 and op in self._fusable_norms:
                pass
            case ops.Norm():
                out = self._activations.destination(op.out, rows)
                adding = op.accumulate, self._weights.scalar(op.scale)
                yield self._norm(op.x, self._weights.vector(op.weight), op.epsilon, out, rows, *adding)
            case ops.NormGroups():
                arguments = *self._columns_from(op.out, op.start), op.size, self._weights.vector(op.weight)
                arguments += op.weight_step, self._weights.vector(op.bias), float(op.epsilon)
                threads = min(1024, round_up(ceil_div(op.size, 4), 32))
                yield Launch(kernel("rowwise.cu", "norm_groups"), (op.groups, rows), threads, arguments)
            case ops.Pointwise():
                x, out = map(self._columns_from, (op.x, op.out), op.starts)
                grid = ceil_div(op.width * op.heads, 256), rows
                bounds = map(self._weights.scalar, op.bounds or (None, None))
                arguments = op.function, op.width, op.heads, *x, *out, step, op.only_images, *bounds
                yield Launch(kernel("rowwise.cu", "pointwise"), grid, 256, arguments)
            case ops.HeadMatmul():
                yield self._matmuls.by_head(op, rows)
            case ops.Matmul():
                yield from self._matmuls.plain(op, rows, norm)
            case ops.GatedMatmul():
                yield from self._matmuls.gated(op, rows, norm)
            case ops.Route():
                if following not in fused_routes:
                    yield route_launch(op, rows, self._weights, self._activations, step)
            case ops.ExpertFfn():
                yield from self._experts(op, fused_routes.get(op), norm, rows)
            case ops.Gate():
                out = self._activations.destination(op.out, rows, may_overflow=True)
                arguments = self.floats(op.x), op.x.width, op.out.width, out
                grid = ceil_div(op.out.width, 1024), rows
                yield Launch(kernel("rowwise.cu", "gate"), grid, 256, (*arguments, op.activation))
            case ops.KeepOwnRanks():
                arguments = self._weights.vector(op.owners), step, op.out.per_output, self.floats(op.out), op.out.width
                yield Launch(kernel("rowwise.cu", "keep_own_ranks"), (rows,), 128, arguments)
            case ops.RopeAndCache():
                yield from self._attention(op).store(op, rows)
            case ops.RopeAndCacheLatent():
                yield self._attention(op).store_latent(op, rows)
            case ops.Attention():
                tiling = _tiling(op, task.is_prompt)
                yield from self._attention(op, tiling).attend(op, rows, tiling.queries)
            case ops.DropGates():
                sizes = op.heads * op.head_size, op.head_size
                yield self._elementwise("drop_gates", op.out, rows, self.floats(op.x), *sizes)
            case ops.GateHeads():
                yield self._elementwise("gate_heads", op.out, rows, self.floats(op.x), op.x.width, op.head_size)
            case ops.DeltaNet() | ops.Mamba2():
                sizes, slots = (rows, self._limits.sequences), self._items[op.state]
                yield from recurrent_launches(op, *sizes, slots, self._weights, self._activations, step)
            case ops.KeyDecay():
                vectors = map(self._weights.vector, (op.decay, op.bias))
                yield self._elementwise("key_decay", op.out, rows, *vectors, op.head_size, float(op.least))
            case ops.SoftCap():
                yield self._elementwise("soft_cap", op.out, rows, float(op.limit))
            case ops.SelectOutputs():
                arguments = self.floats(op.x), op.x.width, step, self.floats(op.out), op.pooling
                yield Launch(kernel("rowwise.cu", "select_outputs"), (rows,), 1024, arguments)
            case _:
                assert_never(op)

    def _experts(
        self, op: ops.ExpertFfn, route: ops.Route | None, norm: ops.Norm | None, rows: int
    ) -> Iterator[Work | ops.ExpertFfn]:
        layer = ExpertLayer(op, route, self._weights, self._activations, self._step)
        if not self.stream or op not in self._host_layers:
            matrices = expert_matrices(op, self._weights)
            yield from (
                layer.one_row(matrices, norm) if rows == 1 and takes_one_row(op) else layer.grouped(matrices, rows)
            )
        elif rows <= self.stream.host.cpu_rows:
            yield from layer.on_host(rows, self.stream.exchange, next(self._turns))
        else:
            yield op
            yield from layer.grouped(self.stream.matrices(op), rows)

    def _attention(self, op: ops.CacheOp, tiling: Tiling | None = None) -> AttentionLayer:
        pages, step = self._items[op.cache], self._step_for(op, tiling)
        return AttentionLayer(op, pages, self._weights, self._activations, step, self._limits)

    def _view(self, cache: RowCache) -> RowCacheData:
        table = self._step_on_device.data.ptr + self._step_buffer.offsets["block_table"] + 4 * self._pools[cache].group
        return RowCacheData(
            self._items[cache].data.ptr, table, cache.width, cache.block, cache.page_rows, self._limits.tables
        )

    def _step_for(self, op: ops.CacheOp | None, tiling: Tiling | None = None) -> StepData:
        at = {name: self._step_on_device.data.ptr + offset for name, offset in self._step_buffer.offsets.items()}
        step = StepData(at["sizes"], at["rows"], at["output_rows"], at["first_rows"])
        if op:
            step.query_tiles = tiling and at[tiling]
            step.block_table = at["block_table"] + 4 * self._pools[op.cache].group
        return step

    def _norm(
        self,
        x: ops.Buffer,
        weight: Any,
        epsilon: float,
        out: BufferView,
        rows: int,
        adds: bool = False,
        factor: float = 1.0,
    ) -> Launch:
        threads = min(1024, round_up(ceil_div(x.width, 8), 32))
        return Launch(
            kernel("rowwise.cu", "rms_norm"), (rows,), threads, (self.floats(x), weight, epsilon, out, adds, factor)
        )

    def _elementwise(self, name: str, out: ops.Buffer, rows: int, *arguments: Any) -> Launch:
        grid = ceil_div(out.width, 256), rows
        return Launch(kernel("rowwise.cu", name), grid, 256, (*arguments, self.floats(out), out.width))

    def _columns_from(self, buffer: ops.Buffer, start: int) -> tuple[c_void_p, int]:
        return c_void_p(self.floats(buffer).data.ptr + 4 * start), buffer.width


def _tiling(op: ops.Attention, is_prompt: bool) -> Tiling:
    return Tiling(op.heads // op.cache.kv_heads, tile_queries(op, is_prompt))
