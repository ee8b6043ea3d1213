"""Turns a program into the table of phases that the thread pool walks."""

import ctypes
from collections.abc import Iterable
from typing import Any, assert_never

import numpy as np

from ...arrays import Floats
from ...graph import ops
from ...graph.batch import Limits
from ...graph.program import Program
from ...graph.rope import Rope
from ...graph.sparse_ops import CachedRowsOp, Rotate, RowCache
from ...graph.stream_ops import StreamOp
from ...graph.tensors import Tensor, TensorSource, read_floats
from . import abi
from .library import symbol_address
from .memory import allocate
from .sparse import cached_rows_phases, stream_phase
from .weights import Weights


class PhaseTable:
    """Owns all the memory that its phases point at."""

    def __init__(self, library: ctypes.CDLL, program: Program, source: TensorSource, limits: Limits) -> None:
        self._source, self._limits = source, limits
        self.weights = Weights(library, program.matrices, source)
        self._input_block_bytes = ctypes.c_int32.in_dll(library, "input_block_bytes").value
        self._kept: list[Any] = []
        self._routings: dict[tuple[int, int], abi.Routing] = {}
        self._angles: dict[tuple[Rope, int], int] = {}
        self._quantized: dict[ops.Buffer, int] = {}
        self._scratch: dict[tuple[int, int], Floats] = {}
        self._steps: list[tuple[str, ctypes.Structure]] = []
        self.buffers = {buffer: self._floats(self._rows(buffer), buffer.width) for buffer in program.buffers}
        self._pools = program.pools(limits)
        self._items = {  # [page or slot, bytes]
            owner: allocate((pool.on_device + pool.on_host) * pool.item_bytes).reshape(-1, pool.item_bytes)
            for owner, pool in self._pools.items()
        }
        self.segment_starts = [0]  # in phases; the last is the end
        for segment in program.segments:
            if segment.has_own_batch:
                self._angles.clear()
            for op in segment.ops:
                self._lower(op)
            self.segment_starts.append(len(self._steps))
        self.phases = (abi.Phase * len(self._steps))(
            *((symbol_address(library, f"kernel_{name}"), ctypes.addressof(op)) for name, op in self._steps)
        )

    def copy(self, group: int, source: int, target: int) -> None:
        for owner, items in self._items.items():
            if self._pools[owner].group == group:
                items[target] = items[source]

    def row_cache(self, cache: RowCache) -> abi.RowCache:
        layout = cache.width, cache.block, cache.page_rows, self._pools[cache].group, self._limits.tables
        return abi.RowCache(self._items[cache].ctypes.data, *layout)

    def scratch(self, rows: int, width: int) -> int:
        """Floats that all ops share."""
        if (rows, width) not in self._scratch:
            self._scratch[rows, width] = self._floats(rows, width)
        return self._scratch[rows, width].ctypes.data

    def _lower(self, op: ops.Op) -> None:
        at, floats = self.address, self.weights.floats
        if isinstance(op, StreamOp):
            return self._add(*stream_phase(op, self))
        if isinstance(op, CachedRowsOp):
            return self._steps.extend(cached_rows_phases(op, self, self._limits))
        match op:
            case ops.Embed():
                table = self.weights.matrix(ops.Projection(op.table))
                table.scale = op.scale
                self._add("embed", abi.EmbedOp(table, at(op.out), op.index))
            case ops.Norm():
                settings = op.x.width, op.x.per_output, op.epsilon, op.accumulate
                scale = read_floats(self._source, op.scale).item() if op.scale else 1.0
                self._add("norm", abi.NormOp(at(op.x), floats(op.weight), at(op.out), None, *settings, scale))
            case ops.NormGroups():
                sizes = op.out.width, op.size, op.groups, op.weight_step
                self._add(
                    "norm_groups",
                    abi.NormGroupsOp(at(op.out) + 4 * op.start, floats(op.weight), floats(op.bias), *sizes, op.epsilon),
                )
            case ops.Pointwise():
                sides = at(op.x) + 4 * op.starts[0], at(op.out) + 4 * op.starts[1]
                sizes = op.x.width // op.heads, op.out.width // op.heads, op.width
                bounds = (read_floats(self._source, bound).item() for bound in op.bounds or ())
                self._add("pointwise", abi.PointwiseOp(*sides, *sizes, op.function, op.heads, op.only_images, *bounds))
            case ops.HeadMatmul():
                matrix, stride = self.weights.first_expert(ops.Projection(op.weight), 0, op.rows, op.rows)
                sides = *self._inputs(op.x, [op.weight]), at(op.out), op.x.width, op.out.width
                self._add(
                    "head_matmul", abi.HeadMatmulOp(abi.MatmulOp(*sides, count=1, matrices=(matrix,)), stride, op.heads)
                )
            case ops.Matmul():
                self._matmul(op.x, op.projections, op.out, accumulate=op.accumulate)
            case ops.GatedMatmul():
                self._matmul(op.x, (op.gate, op.up), op.out, gated=True, activation=op.activation)
            case ops.Gate():
                self._add("gate", abi.AdapterOp(at(op.x), at(op.out), op.out.width, op.out.per_output, op.activation))
            case ops.KeepOwnRanks():
                self._add(
                    "keep_own_ranks", abi.AdapterOp(floats(op.owners), at(op.out), op.out.width, op.out.per_output)
                )
            case ops.Route():
                gating, choice = op.gating, (op.count, op.used, op.gates_shared)
                rule = gating.score, gating.normalizes, gating.groups, gating.used_groups, gating.scale
                self._add(
                    "route", abi.RouteOp(at(op.scores), at(op.out), floats(op.bias), floats(op.table), *choice, *rule)
                )
            case ops.ExpertFfn():
                self._experts(op)
            case ops.RopeAndCache():
                of_sinks = op.sink_queries and op.cache.sinks and self._cos_sin(op.rope, op.cache.sinks.last_place)
                tables = self._cos_sin(op.rope), of_sinks, floats(op.query_norm), floats(op.key_norm)
                rope = op.rope
                settings = rope.dimensions // 2, rope.half_split, op.norms_values, rope.original_context
                self._add("rope", abi.RopeOp(self._heads(op), *tables, *settings, op.epsilon, rope.temperature))
            case ops.RopeAndCacheLatent():
                memory = self._cos_sin(op.rope), at(op.queries), at(op.compressed), floats(op.norm), at(op.plain)
                self._add("latent", abi.LatentOp(self._heads(op), *memory, op.plain.width // op.heads, op.epsilon))
            case ops.Attention():
                settings = (
                    floats(op.sink_logits),
                    op.scale,
                    op.window,
                    op.sink_tokens,
                    op.ahead,
                    op.ahead_only_in_images,
                )
                self._add("attention", abi.AttentionOp(self._heads(op), at(op.out), *settings))
            case ops.DropGates():
                self._add("drop_gates", abi.GatesOp(at(op.x), at(op.out), op.x.width, op.heads, op.head_size))
            case ops.GateHeads():
                heads = op.out.width // op.head_size
                self._add("gate_heads", abi.GatesOp(at(op.x), at(op.out), op.x.width, heads, op.head_size))
            case ops.DeltaNet() | ops.Mamba2():
                self._recurrent(op)
            case ops.KeyDecay():
                settings = floats(op.decay), floats(op.bias), op.out.width, op.head_size, op.least
                self._add("key_decay", abi.KeyDecayOp(at(op.out), *settings))
            case Rotate():
                rope, frequencies = op.rope, self._keep(op.rope.frequencies(self._source, self._limits.context))
                settings = op.heads, op.head_size, rope.dimensions // 2, rope.half_split, op.block, op.is_back
                self._add(
                    "rotate",
                    abi.RotateOp(at(op.out) + 4 * op.start, frequencies, op.out.width, *settings, rope.magnitude),
                )
            case ops.SoftCap():
                self._add("soft_cap", abi.SoftCapOp(at(op.out), op.out.width, op.out.per_output, op.limit))
            case ops.SelectOutputs():
                self._add("select", abi.SelectOp(at(op.x), at(op.out), op.x.width, op.pooling))
            case _:
                assert_never(op)

    def _matmul(self, x: ops.Buffer, projections: tuple[ops.Projection, ...], out: ops.Buffer, **options: int) -> None:
        inputs = self._inputs(x, (projection.weight for projection in projections))
        matrices = tuple(map(self.weights.matrix, projections))
        outputs = self.address(out), x.width, out.width, out.per_output
        self._add("matmul", abi.MatmulOp(*inputs, *outputs, count=len(matrices), matrices=matrices, **options))

    def _recurrent(self, op: ops.RecurrentOp) -> None:
        at, floats, state = self.address, self.weights.floats, op.state
        memory = (
            at(op.x),
            self._items[state].ctypes.data,
            at(op.convolved),
            at(op.out),
            floats(op.taps, transposed=True),
        )
        heads = state.key_heads, state.value_heads, state.key_size
        if isinstance(op, ops.DeltaNet):
            weights, kernels = map(floats, (op.decay, op.bias, op.norm)), ("convolve", "delta_rule")
            settings = abi.DeltaNetOp(
                *memory, *weights, op.kept and at(op.kept), *heads, op.is_grouped, op.gates_by_sigmoid, op.epsilon
            )
        else:
            weights, kernels = map(floats, (op.taps_bias, op.decay, op.bias, op.skip)), ("mamba_convolve", "mamba_scan")
            settings = abi.MambaOp(*memory, *weights, *heads, state.value_size)
        for kernel in kernels:
            self._add(kernel, settings)

    def _experts(self, op: ops.ExpertFfn) -> None:
        at, width, routing = self.address, op.x.width, self._routing(op)
        routes = at(op.routes), at(op.layer_routes or op.routes)
        mixing = abi.ExpertsOp(
            routing, *routes, op.shared and at(op.shared), at(op.results), at(op.out), width, op.accumulate
        )
        weights = [part.weight for part in op.gate_and_up]
        floats, quantized = self._inputs(op.x, weights)
        self._add("sort_jobs", mixing)
        # The jobs' inputs borrow `results`, in whichever forms the gate and up need.
        if quantized:
            row_bytes = width // abi.BLOCK_VALUES * self._input_block_bytes
            self._add("deal", abi.DealOp(routing, quantized, self._blocks(op.results), row_bytes))
        if any(tensor.format.block_values == 1 for tensor in weights):
            self._add("deal", abi.DealOp(routing, floats, at(op.results), 4 * width))
        gate = self.weights.first_expert(op.gate_and_up[0], 0, op.inner)
        up = self.weights.first_expert(op.gate_and_up[-1], weights[-1].shape[1] - op.inner, op.inner)
        options = {"gated": op.has_gate, "activates": not op.has_gate, "activation": op.activation}
        dealt = at(op.results), self._blocks(op.results)
        self._expert_matmul(routing, dealt, (gate, up) if op.has_gate else (up,), op.gated, **options)
        down = self.weights.first_expert(op.down, 0, width)
        self._expert_matmul(routing, self._inputs(op.gated, [op.down.weight]), (down,), op.results)
        self._add("mix", mixing)

    def _expert_matmul(
        self,
        routing: int,
        inputs: tuple[int, int | None],
        parts: tuple[tuple[abi.Matrix, abi.Stride], ...],
        out: ops.Buffer,
        **options: int,
    ) -> None:
        matrices, strides = zip(*parts, strict=True)
        outputs = self.address(out), matrices[0].columns, matrices[0].rows
        first = abi.MatmulOp(*inputs, *outputs, count=len(parts), matrices=matrices, **options)
        self._add("expert_matmul", abi.ExpertMatmulOp(first, routing, strides))

    def _routing(self, op: ops.ExpertFfn) -> int:
        key, jobs = (op.count, op.used), self._limits.rows * op.used
        if key not in self._routings:
            arrays = (self._keep(np.zeros(size, np.int32)) for size in (op.count, op.count + 1, jobs, op.count))
            self._routings[key] = abi.Routing(*key, 0, *arrays)
        return ctypes.addressof(self._routings[key])

    def _inputs(self, x: ops.Buffer, weights: Iterable[Tensor]) -> tuple[int, int | None]:
        """x as floats, and quantized if an integer kernel needs that: by the norm that has just written it, if any."""
        if all(weight.format.block_values == 1 for weight in weights):
            return self.address(x), None
        previous = self._steps[-1][1] if len(self._steps) > self.segment_starts[-1] else None
        if isinstance(previous, abi.NormOp) and previous.out == self.address(x):
            previous.quantized = self._blocks(x)
        else:
            self._add("norm", abi.NormOp(self.address(x), None, None, self._blocks(x), x.width, x.per_output))
        return self.address(x), self._blocks(x)

    def _blocks(self, x: ops.Buffer) -> int:
        if x not in self._quantized:
            blocks = self._rows(x) * x.width // abi.BLOCK_VALUES
            self._quantized[x] = self._keep(allocate(blocks * self._input_block_bytes))
        return self._quantized[x]

    def _cos_sin(self, rope: Rope, last_place: int = 2**31 - 1) -> int:
        """Angles are worked out once a step, for all the layers that share them."""
        if (rope, last_place) not in self._angles:
            self._angles[rope, last_place] = table = self._keep(self._floats(self._limits.rows, rope.dimensions))
            frequencies = self._keep(rope.frequencies(self._source, self._limits.context))
            axes = self._keep(np.array(rope.axes, np.int32)) if rope.axes else None
            self._add(
                "angles", abi.AnglesOp(frequencies, table, rope.dimensions // 2, rope.magnitude, last_place, axes)
            )
        return self._angles[rope, last_place]

    def _heads(self, op: ops.CacheOp) -> abi.Heads:
        cache, qkv, offset = op.cache, op.out if isinstance(op, ops.RopeAndCacheLatent) else op.qkv, 0
        sizes = qkv.width, op.heads, cache.kv_heads, cache.head_size, cache.page_bytes // cache.kv_heads // 2
        heads = abi.Heads(self._items[cache].ctypes.data, self.address(qkv), *sizes, cache.latent)
        heads.cache_group, heads.cache_groups = self._pools[cache].group, self._limits.tables
        if cache.sinks and not isinstance(op, ops.RopeAndCacheLatent):
            heads.sink_pages, heads.ring_pages = cache.sinks.sink_pages, cache.sinks.ring_pages
            heads.sink_queries = op.sink_queries and self.address(op.sink_queries)
        for index, part in enumerate(cache.codec.parts if cache.codec else ()):
            heads.codings[index] = abi.Coding(part.bits, part.is_turbo, offset, tuple(part.levels[:16]))
            offset += part.part_bytes(cache.head_size)
        return heads

    def _rows(self, buffer: ops.Buffer) -> int:
        return self._limits.sequences if buffer.per_output else self._limits.rows

    def _floats(self, rows: int, width: int) -> Floats:
        return allocate(rows * width * 4).view(np.float32).reshape(rows, width)

    def address(self, buffer: ops.Buffer) -> int:
        return self.buffers[buffer].ctypes.data

    def _keep(self, array: np.ndarray) -> int:
        self._kept.append(array)
        return array.ctypes.data

    def _add(self, kernel: str, op: ctypes.Structure) -> None:
        self._steps.append((kernel, op))
