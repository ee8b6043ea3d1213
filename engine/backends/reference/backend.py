"""Runs a program op by op. The ops of sparse attention and of residual streams are in files of their own."""

from functools import partial
from typing import assert_never

import numpy as np

from ...arrays import Floats, Ints
from ...graph import ops, sparse_ops, stream_ops
from ...graph.batch import Batch, Limits
from ...graph.program import Program
from ...graph.rope import Rope
from ...graph.tensors import Tensor, TensorSource, dequantize, read_floats
from ...graph.training_program import TrainingProgram
from ...kv_cache.pages import PAGE_TOKENS
from ..base import Device
from .functions import activate, gated, pointwise, route, sigmoid
from .sparse import row_result
from .streams import stream_result
from .training import ReferenceTraining

CACHE_TYPE = np.float16


class ReferenceBackend:
    max_rows = 256
    nominal_speed = 2e9

    def __init__(self, device: Device) -> None:
        self.device = device

    def supports(self, op: ops.Op) -> bool:
        return True

    def compile(self, program: Program, source: TensorSource, limits: Limits) -> "ReferenceExecutable":
        return ReferenceExecutable(program, source, limits)

    def compile_training(self, program: TrainingProgram, source: TensorSource) -> ReferenceTraining:
        return ReferenceTraining(program, source)


class ReferenceExecutable:
    def __init__(self, program: Program, source: TensorSource, limits: Limits) -> None:
        self._program, self._source, self._pools = program, source, program.pools(limits)
        self._values: dict[ops.Buffer, Floats] = {}  # they last from one segment to the next
        self._weights = {tensor: read_floats(source, tensor) for tensor in program.tensors}
        self._frequencies = {
            op.rope: op.rope.frequencies(source, limits.context)
            for op in program.ops
            if isinstance(op, ops.RopeAndCache | ops.RopeAndCacheLatent | sparse_ops.Rotate)
        }
        self._caches = {
            cache: _blank(cache, sum(limits.pool_size(self._pools[cache].group))) for cache in program.caches
        }
        self._states = {state: np.zeros((limits.states, state.slot_bytes // 4), np.float32) for state in program.states}

    def run(self, batch: Batch, hidden: Floats | None, segment: int = 0) -> Floats:
        program = self._program.segments[segment]
        for group, source, target in batch.copies.tolist() if segment == 0 else ():
            for owner, array in (*self._caches.items(), *self._states.items()):
                if self._pools[owner].group == group:
                    array[target] = array[source]
        values = self._values
        if program.input is not None and hidden is not None:
            values[program.input] = hidden.copy()
        for op in program.ops:
            self._apply(op, batch, values)
        return values[program.result]

    def reload(self, tensor: Tensor) -> None:
        for first, piece in self._source.read_rows(tensor):
            self._weights[tensor][first : first + len(piece)] = dequantize(piece, tensor.format)

    def close(self) -> None:
        self._weights.clear()
        self._caches.clear()
        self._states.clear()

    def _apply(self, op: ops.Op, batch: Batch, values: dict[ops.Buffer, Floats]) -> None:
        match op:
            case ops.Embed():
                indices = batch.tokens, batch.row_positions, batch.row_types
                values[op.out] = self._weights[op.table][indices[op.index]] * op.scale
            case ops.Norm():
                normed = self._norm(values[op.x], op.weight, op.epsilon)
                values[op.out] = values[op.out] + normed if op.accumulate else normed
                if op.scale:
                    values[op.out] *= self._weights[op.scale]
            case ops.NormGroups():
                columns = values[op.out][:, op.start : op.start + op.groups * op.size]
                weight = self._weights[op.weight].reshape(-1, op.size) if op.weight else 1
                groups = columns.reshape(len(columns), -1, op.size)
                if op.bias:
                    groups = groups - groups.mean(axis=2, keepdims=True)
                normed = weight * self._norm(groups, None, op.epsilon) + (self._weights[op.bias] if op.bias else 0)
                columns[:] = normed.reshape(columns.shape)
            case ops.Pointwise() if op.only_images and not batch.row_types.any():
                pass
            case ops.Pointwise():
                sides = values[op.x], _target(op, len(values[op.x]), values)
                x, out = (
                    side.reshape(len(side), op.heads, -1)[..., start : start + op.width]
                    for side, start in zip(sides, op.starts, strict=True)
                )
                rows = batch.row_types > 0 if op.only_images else slice(None)
                bounds = [self._weights[bound].item() for bound in op.bounds or ()]
                out[rows] = pointwise(op.function, x, out, bounds)[rows]
            case ops.HeadMatmul():
                matrices = self._weights[op.weight].reshape(op.heads, op.rows, -1)
                sides = values[op.x], _target(op, batch.rows, values)
                x, out = (side.reshape(batch.rows, op.heads, -1).swapaxes(0, 1) for side in sides)
                out[..., : op.rows] = x @ matrices.swapaxes(1, 2)
            case ops.Matmul():
                joined = np.hstack([self._project(values[op.x], projection) for projection in op.projections])
                values[op.out] = values[op.out] + joined if op.accumulate else joined
            case ops.GatedMatmul():
                gate, up = (self._project(values[op.x], projection) for projection in (op.gate, op.up))
                values[op.out] = gated(gate, up, op.activation)
            case ops.Gate():
                gate, up = np.split(values[op.x], 2, axis=1)
                values[op.out] = gated(gate, up, op.activation)
            case ops.KeepOwnRanks():
                adapters = batch.row_adapters[batch.output_rows] if op.out.per_output else batch.row_adapters
                values[op.out] = np.where(self._weights[op.owners] == adapters[:, None], values[op.out], 0)
            case ops.Route():
                listed = self._weights[op.table][batch.tokens] if op.table else None
                values[op.out] = route(op, values[op.scores], self._weights[op.bias] if op.bias else None, listed)
            case ops.ExpertFfn():
                mixed = self._experts(op, values[op.x], values[op.routes], values[op.layer_routes or op.routes])
                out = values[op.out] + mixed if op.accumulate else mixed
                values[op.out] = out + values[op.routes][:, -1:] * values[op.shared] if op.shared else out
            case ops.RopeAndCache():
                self._rope_and_cache(op, batch, values)
            case ops.RopeAndCacheLatent():
                self._rope_and_cache_latent(op, batch, values)
            case ops.Attention():
                values[op.out] = self._attend(op, batch, values)
            case ops.DropGates():
                pairs, rest = np.split(values[op.x], [2 * op.heads * op.head_size], axis=1)
                queries = pairs.reshape(batch.rows, -1, 2, op.head_size)[:, :, 0]
                values[op.out] = np.hstack([queries.reshape(batch.rows, -1), rest])
            case ops.GateHeads():
                gates = values[op.x][:, : 2 * op.out.width].reshape(batch.rows, -1, 2, op.head_size)[:, :, 1]
                values[op.out] = values[op.out] * sigmoid(gates.reshape(batch.rows, -1))
            case ops.DeltaNet() | ops.Mamba2():
                x = np.hstack([values[buffer] for buffer in op.flow.reads])
                parts = zip(np.split(x, batch.first_rows[1:]), batch.states, batch.positions, strict=True)
                values[op.out] = np.vstack([self._recurrent(op, *part) for part in parts])
            case ops.KeyDecay():
                x = -self._weights[op.decay].repeat(op.head_size) * (values[op.out] + self._weights[op.bias])
                values[op.out] = np.exp(op.least * sigmoid(x.astype(np.float32)))
            case (
                stream_ops.WeighStreams()
                | stream_ops.ReadStreams()
                | stream_ops.WriteStreams()
                | stream_ops.GateStreams()
            ):
                values[op.out] = stream_result(op, values, self._weights)
            case sparse_ops.Rotate():
                places = batch.row_positions // op.block * op.block * (-1 if op.is_back else 1)
                columns = op.start + op.head_size * np.arange(op.heads)[:, None] + np.arange(op.rope.dimensions)
                values[op.out][:, columns] = self._turned(values[op.out][:, columns], op.rope, places)
            case sparse_ops.StoreRows():
                (rows,) = np.nonzero((batch.row_positions + 1) % op.cache.block == 0)
                at = self._row_places(
                    op.cache, batch, batch.row_sequences[rows], batch.row_positions[rows] // op.cache.block
                )
                self._caches[op.cache][at] = values[op.x][rows, -op.cache.width :]
            case (
                sparse_ops.PoolBlock()
                | sparse_ops.ConvolveRows()
                | sparse_ops.ChooseBlocks()
                | sparse_ops.SparseAttention()
            ):
                inputs, results = {buffer: values[buffer] for buffer in op.flow.reads}, []
                for row, (sequence, position) in enumerate(zip(batch.row_sequences, batch.row_positions, strict=True)):
                    own, read = {buffer: x[row] for buffer, x in inputs.items()}, partial(self._read, batch, sequence)
                    results.append(row_result(op, int(position) + 1, own, read, self._weights))
                values[op.out] = np.array(results, np.float32)
            case ops.SoftCap():
                values[op.out] = (op.limit * np.tanh(values[op.out] / op.limit)).astype(np.float32)
            case ops.SelectOutputs():
                values[op.out] = _pooled(values[op.x], batch, op.pooling)
            case _:
                assert_never(op)

    def _row_places(
        self, cache: sparse_ops.RowCache, batch: Batch, sequences: np.ndarray, numbers: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """(page, row in it) of each of these rows."""
        columns, places = np.divmod((numbers + 1) * cache.block - 1, PAGE_TOKENS)
        return batch.block_table[sequences, columns, self._pools[cache].group], places // cache.block

    def _read(self, batch: Batch, sequence: np.ndarray, cache: sparse_ops.RowCache, numbers: np.ndarray) -> Floats:
        return self._caches[cache][self._row_places(cache, batch, sequence, numbers)].astype(np.float32)

    def _project(self, x: Floats, projection: ops.Projection, slot: int = 0, expert: int = 0) -> Floats:
        weight = self._weights[projection.weight]
        if len(projection.weight.shape) == 3:
            weight = np.split(weight, projection.weight.shape[2])[slot]
        scale = self._weights[projection.scale][0, expert] if projection.scale else 1
        bias = self._weights[projection.bias][expert] if projection.bias else 0
        return projection.factor * scale * (x @ weight.T) + bias

    def _experts(self, op: ops.ExpertFfn, x: Floats, routes: Floats, layer_routes: Floats) -> Floats:
        slots, out = routes[:, : 2 * op.used : 2].astype(np.intp), np.zeros_like(x)
        for slot in np.unique(slots):
            rows, ranks = np.nonzero(slots == slot)
            which = slot, int(layer_routes[rows[0], 2 * ranks[0]])
            both = np.hstack([self._project(x[rows], part, *which) for part in op.gate_and_up])
            gate, up = both[:, : op.inner], both[:, -op.inner :]
            inner = gated(gate, up, op.activation) if op.has_gate else activate(up, op.activation)
            out[rows] += routes[rows, 2 * ranks + 1, None] * self._project(inner, op.down, *which)
        return out

    def _recurrent(self, op: ops.RecurrentOp, x: Floats, slot: int, position: int) -> Floats:
        """One sequence's rows. x has all the op's inputs side by side."""
        state, past, memory = op.state, ops.CONVOLUTION_TAPS - 1, self._states[op.state][slot]
        if position == 0:
            memory[:] = 0
        history = memory[: past * state.channels].reshape(past, -1)
        matrices = memory[history.size :].reshape(-1, state.key_size, state.value_size)
        start = op.out.width if isinstance(op, ops.Mamba2) else 0
        mixed = np.vstack([history, x[:, start : start + state.channels]])
        history[:] = mixed[-past:]
        taps = np.vstack([self._weights[part] for part in (op.taps if isinstance(op.taps, tuple) else [op.taps])])
        convolved = np.sum([tap * mixed[at : at + len(x)] for at, tap in enumerate(taps.T)], axis=0)
        if isinstance(op, ops.DeltaNet):
            return self._delta_rule(op, x, activate(convolved), matrices)
        return self._scan(op, x, activate(convolved + (self._weights[op.taps_bias] if op.taps_bias else 0)), matrices)

    def _delta_rule(self, op: ops.DeltaNet, x: Floats, convolved: Floats, matrices: Floats) -> Floats:
        rows, state, size = len(x), op.state, op.state.key_size
        _, z, gates = np.split(x, [state.channels, state.channels + op.out.width], axis=1)
        runs, head = state.key_heads if op.is_grouped else 1, np.arange(state.value_heads)
        if op.decay and op.bias:
            b, a = np.moveaxis(gates.reshape(rows, runs, 2, -1), 2, 0).reshape(2, rows, -1)
            kept = np.exp(self._weights[op.decay] * np.logaddexp(0, a + self._weights[op.bias]))
        else:
            b, kept = np.split(gates, [state.value_heads], axis=1)
        q, k, v = np.split(convolved.reshape(rows, -1, 1, size), [state.key_heads, 2 * state.key_heads], axis=1)
        key_head = head * state.key_heads // state.value_heads if op.is_grouped else head % state.key_heads
        q, k = (
            part[:, key_head] / np.sqrt((part**2).sum(-1, keepdims=True) + op.epsilon)[:, key_head] for part in (q, k)
        )
        out = np.empty_like(v)
        for row in range(rows):
            matrices *= kept[row].reshape(state.value_heads, -1, 1)
            matrices += k[row].swapaxes(1, 2) * (sigmoid(b[row, :, None, None]) * (v[row] - k[row] @ matrices))
            out[row] = q[row] @ matrices * size**-0.5
        return self._norm(out, op.norm, op.epsilon).reshape(rows, -1) * (
            sigmoid(z) if op.gates_by_sigmoid else activate(z)
        )

    def _scan(self, op: ops.Mamba2, x: Floats, convolved: Floats, matrices: Floats) -> Floats:
        rows, state, width = len(x), op.state, op.out.width
        decay, bias, skip = (self._weights[tensor].reshape(-1, 1, 1) for tensor in (op.decay, op.bias, op.skip))
        steps = np.logaddexp(0, x[:, -state.value_heads :, None, None] + bias)
        v, shared = convolved[:, :width].reshape(rows, -1, 1, state.value_size), convolved[:, width:]
        shared = shared.reshape(rows, -1, 1, state.key_size).repeat(state.value_heads // state.key_heads, axis=1)
        (k, q), out = np.split(shared, 2, axis=1), skip * v
        for row in range(rows):
            matrices *= np.exp(decay * steps[row])
            matrices += k[row].swapaxes(1, 2) * (steps[row] * v[row])
            out[row] += q[row] @ matrices
        return out.reshape(rows, -1) * activate(x[:, :width])

    def _norm(self, x: Floats, weight: Tensor | None, epsilon: float) -> Floats:
        weighted = self._weights[weight] * x if weight else x
        return weighted / np.sqrt((x * x).sum(axis=-1, keepdims=True) / x.shape[-1] + epsilon)

    def _rope_and_cache(self, op: ops.RopeAndCache, batch: Batch, buffers: dict[ops.Buffer, Floats]) -> None:
        cache, rope, positions = op.cache, op.rope, batch.row_positions
        heads = buffers[op.qkv].reshape(batch.rows, -1, cache.head_size)
        queries, keys, values = np.split(heads, [op.heads, op.heads + cache.kv_heads], axis=1)
        for x, weight in ((queries, op.query_norm), (keys, op.key_norm)):
            if weight is not None:
                x[:] = self._norm(x, weight, op.epsilon)
        queries *= 1 + rope.temperature * np.log1p(positions // rope.original_context)[:, None, None]
        if op.sink_queries and cache.sinks:
            places = np.minimum(positions, cache.sinks.last_place)
            buffers[op.sink_queries] = self._turned(queries, rope, places).reshape(batch.rows, -1)
        by_pair = batch.row_places[:, list(rope.axes)] if rope.axes else positions
        queries[:], keys = (self._turned(x, rope, by_pair) for x in (queries, keys))
        if op.stores:
            self._store(cache, batch, keys, self._norm(values, None, op.epsilon) if op.norms_values else values)

    def _rope_and_cache_latent(
        self, op: ops.RopeAndCacheLatent, batch: Batch, buffers: dict[ops.Buffer, Floats]
    ) -> None:
        (plain, queries), (latent, keys) = (
            np.split(buffers[x].reshape(batch.rows, heads, -1), [-op.rope.dimensions], axis=2)
            for x, heads in ((op.queries, op.heads), (op.compressed, 1))
        )
        queries, keys = (self._turned(x, op.rope, batch.row_positions) for x in (queries, keys))
        buffers[op.plain] = plain.reshape(batch.rows, -1)
        buffers[op.out] = np.pad(queries, ((0, 0), (0, 0), (op.cache.latent, 0))).reshape(batch.rows, -1)
        keys = np.concatenate([self._norm(latent, op.norm, op.epsilon), keys], axis=2)
        self._store(op.cache, batch, keys, keys)

    def _store(self, cache: ops.KvCache, batch: Batch, keys: Floats, values: Floats) -> None:
        pages = self._block_table(cache, batch)[batch.row_sequences, _table_columns(cache, batch.row_positions)]
        stored = cache.codec.rounded(keys, values) if cache.codec else (keys, values)
        self._caches[cache][pages, batch.row_positions % PAGE_TOKENS] = np.stack(stored, axis=1)

    def _block_table(self, cache: ops.KvCache, batch: Batch) -> Ints:
        return batch.block_table[..., self._pools[cache].group]

    def _turned(self, heads: Floats, rope: Rope, positions: Ints) -> Floats:
        """`positions` is [rows], or [rows, pairs]."""
        angles = positions.reshape(len(positions), 1, -1) * self._frequencies[rope]
        cos, sin = np.cos(angles) * rope.magnitude, np.sin(angles) * rope.magnitude
        pair = np.arange(rope.dimensions // 2)
        first, second = (pair, pair + len(pair)) if rope.half_split else (2 * pair, 2 * pair + 1)
        turned, a, b = heads.copy(), heads[..., first], heads[..., second]
        turned[..., first], turned[..., second] = a * cos - b * sin, a * sin + b * cos
        return turned

    def _attend(self, op: ops.Attention, batch: Batch, buffers: dict[ops.Buffer, Floats]) -> Floats:
        cache, kv_heads, size = op.cache, op.cache.kv_heads, op.cache.head_size
        sinks = op.sink_tokens
        out = np.empty((batch.rows, op.out.width), np.float32)
        for first, count, position, pages in zip(
            batch.first_rows, batch.counts, batch.positions, self._block_table(cache, batch), strict=True
        ):
            length, rows = position + count, slice(first, first + count)
            window = op.window or length
            seen = np.r_[: min(sinks, length), max(sinks, position + 1 - window) : length].astype(np.int32)
            cached = self._caches[cache][pages[_table_columns(cache, seen)], seen % PAGE_TOKENS, :, :, None]
            keys, values = cached.astype(np.float32).transpose(1, 2, 3, 0, 4)  # each [kv_heads, 1, seen, size]
            usual, of_sinks = (
                buffers[source][rows, : op.heads * size].reshape(count, kv_heads, -1, size).transpose(1, 2, 0, 3)
                for source in (op.qkv, op.sink_queries or op.qkv)
            )
            keys = keys.swapaxes(-1, -2) * op.scale
            scores = np.concatenate([of_sinks @ keys[..., :sinks], usual @ keys[..., sinks:]], axis=-1)
            distances = np.arange(position, length)[:, None] - seen
            ahead = op.ahead if batch.row_types[first] or not op.ahead_only_in_images else 0
            scores[..., (distances < -ahead) | ((distances >= window) & (seen >= sinks))] = -np.inf
            learned = self._weights[op.sink_logits].reshape(kv_heads, -1, 1, 1) if op.sink_logits else -np.inf
            peaks = np.maximum(scores.max(axis=-1, keepdims=True), learned)
            weights = np.exp(scores - peaks)
            totals = weights.sum(axis=-1, keepdims=True) + np.exp(learned - peaks)
            attended = weights / totals @ values[..., : cache.value_size]
            out[rows] = attended.transpose(2, 0, 1, 3).reshape(count, -1)
        return out


def _pooled(x: Floats, batch: Batch, pooling: ops.Pooling) -> Floats:
    rows = batch.output_rows
    firsts = batch.first_rows[batch.row_sequences[rows]]
    if pooling != ops.Pooling.MEAN:
        return x[firsts if pooling == ops.Pooling.FIRST else rows]
    means = [x[first : row + 1].mean(axis=0) for first, row in zip(firsts, rows, strict=True)]
    return np.array(means, np.float32).reshape(len(rows), x.shape[1])


def _blank(cache: ops.KvCache | sparse_ops.RowCache, pages: int) -> np.ndarray:
    if isinstance(cache, sparse_ops.RowCache):
        return np.zeros((pages, cache.page_rows, cache.width), CACHE_TYPE)
    kind = np.float32 if cache.codec else CACHE_TYPE  # what the codes stand for
    return np.zeros((pages, PAGE_TOKENS, 2, cache.kv_heads, cache.head_size), kind)


def _target(op: ops.Pointwise | ops.HeadMatmul, rows: int, values: dict[ops.Buffer, Floats]) -> Floats:
    """Of an op that may write only a part of it."""
    values[op.out] = out = values[op.out] if op.out in op.flow.reads else np.zeros((rows, op.out.width), np.float32)
    return out


def _table_columns(cache: ops.KvCache, positions: Ints) -> Ints:
    return cache.sinks.table_columns(positions) if cache.sinks else positions // PAGE_TOKENS
