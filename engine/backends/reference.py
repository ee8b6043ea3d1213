"""Every op in plain NumPy. This is the specification that the other backends are tested against."""

from typing import assert_never

import numpy as np

from ..arrays import Floats, Ints
from ..graph import ops
from ..graph.batch import Batch, Limits
from ..graph.program import Program
from ..graph.rope import Rope
from ..graph.tensors import Tensor, TensorSource, dequantize, read_floats
from ..kv_cache.pages import PAGE_TOKENS
from .base import Device


class ReferenceBackend:
    efficient_rows = 64
    max_rows = 256
    nominal_speed = 2e9

    def __init__(self, device: Device) -> None:
        self.device = device

    def supports(self, op: ops.Op) -> bool:
        return True

    def compile(self, program: Program, source: TensorSource, limits: Limits) -> "ReferenceExecutable":
        return ReferenceExecutable(program, source, limits)


class ReferenceExecutable:
    def __init__(self, program: Program, source: TensorSource, limits: Limits) -> None:
        self._program, self._source, self._pools = program, source, program.pools(limits)
        self._values: dict[ops.Buffer, Floats] = {}  # they last from one segment to the next
        self._weights = {tensor: read_floats(source, tensor) for tensor in program.tensors}
        self._frequencies = {
            op.rope: op.rope.frequencies(source, limits.context)
            for op in program.ops
            if isinstance(op, ops.RopeAndCache | ops.RopeAndCacheLatent)
        }
        self._caches = {
            cache: np.zeros(
                (sum(limits.pool_size(self._pools[cache].group)), PAGE_TOKENS, 2, cache.kv_heads, cache.head_size),
                np.float32 if cache.codec else np.float16,  # what the codes stand for
            )
            for cache in program.caches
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
                values[op.out] = self._weights[op.table][batch.tokens] * op.scale
            case ops.Norm():
                normed = self._norm(values[op.x], op.weight, op.epsilon)
                values[op.out] = values[op.out] + normed if op.accumulate else normed
                if op.scale:
                    values[op.out] *= self._weights[op.scale]
            case ops.NormGroups():
                columns = values[op.out][:, op.start : op.start + op.groups * op.size]
                weight = self._weights[op.weight].reshape(-1, op.size) if op.weight else 1
                normed = weight * self._norm(columns.reshape(len(columns), -1, op.size), None, op.epsilon)
                columns[:] = normed.reshape(columns.shape)
            case ops.Pointwise():
                x = values[op.x][:, op.starts[0] :][:, : op.width]
                out = _target(op, len(x), values)[:, op.starts[1] :][:, : op.width]
                out[:] = _pointwise(op.function, x, out)
            case ops.HeadMatmul():
                matrices = self._weights[op.weight].reshape(op.weight.shape[::-1])
                sides = values[op.x], _target(op, batch.rows, values)
                x, out = (side.reshape(batch.rows, op.heads, -1).swapaxes(0, 1) for side in sides)
                out[..., : matrices.shape[1]] = x @ matrices.swapaxes(1, 2)
            case ops.Matmul():
                joined = np.hstack([self._project(values[op.x], projection) for projection in op.projections])
                values[op.out] = values[op.out] + joined if op.accumulate else joined
            case ops.GatedMatmul():
                gate, up = (self._project(values[op.x], projection) for projection in (op.gate, op.up))
                values[op.out] = _gated(gate, up, op.activation)
            case ops.Gate():
                gate, up = np.split(values[op.x], 2, axis=1)
                values[op.out] = _gated(gate, up, op.activation)
            case ops.KeepOwnRanks():
                adapters = batch.row_adapters[batch.output_rows] if op.out.per_output else batch.row_adapters
                values[op.out] = np.where(self._weights[op.owners] == adapters[:, None], values[op.out], 0)
            case ops.Route():
                values[op.out] = _route(op, values[op.scores], self._weights[op.bias] if op.bias else None)
            case ops.ExpertFfn():
                mixed = self._experts(op, values[op.x], values[op.routes], values[op.layer_routes or op.routes])
                values[op.out] = values[op.out] + mixed if op.accumulate else mixed
                if op.shared:
                    values[op.out] += values[op.routes][:, -1:] * values[op.shared]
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
                values[op.out] = values[op.out] * _sigmoid(gates.reshape(batch.rows, -1))
            case ops.DeltaNet() | ops.Mamba2():
                parts = zip(np.split(values[op.x], batch.first_rows[1:]), batch.states, batch.positions, strict=True)
                values[op.out] = np.vstack([self._recurrent(op, *part) for part in parts])
            case ops.SoftCap():
                values[op.out] = (op.limit * np.tanh(values[op.out] / op.limit)).astype(np.float32)
            case ops.SelectOutputs():
                values[op.out] = values[op.x][batch.output_rows]
            case _:
                assert_never(op)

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
            inner = _gated(gate, up, op.activation) if op.has_gate else _activate(up, op.activation)
            out[rows] += routes[rows, 2 * ranks + 1, None] * self._project(inner, op.down, *which)
        return out

    def _recurrent(self, op: ops.RecurrentOp, x: Floats, slot: int, position: int) -> Floats:
        """One sequence's rows."""
        state, past, memory = op.state, ops.CONVOLUTION_TAPS - 1, self._states[op.state][slot]
        if position == 0:
            memory[:] = 0
        history = memory[: past * state.channels].reshape(past, -1)
        matrices = memory[history.size :].reshape(-1, state.key_size, state.value_size)
        start = op.out.width if isinstance(op, ops.Mamba2) else 0
        mixed = np.vstack([history, x[:, start : start + state.channels]])
        history[:] = mixed[-past:]
        convolved = np.sum([tap * mixed[at : at + len(x)] for at, tap in enumerate(self._weights[op.taps].T)], axis=0)
        if isinstance(op, ops.DeltaNet):
            return self._delta_rule(op, x, _activate(convolved), matrices)
        return self._scan(op, x, _activate(convolved + (self._weights[op.taps_bias] if op.taps_bias else 0)), matrices)

    def _delta_rule(self, op: ops.DeltaNet, x: Floats, convolved: Floats, matrices: Floats) -> Floats:
        rows, state, size = len(x), op.state, op.state.key_size
        _, z, gates = np.split(x, [state.channels, state.channels + op.out.width], axis=1)
        runs, head = state.key_heads if op.is_grouped else 1, np.arange(state.value_heads)
        b, a = np.moveaxis(gates.reshape(rows, runs, 2, -1), 2, 0).reshape(2, rows, -1)
        q, k, v = np.split(convolved.reshape(rows, -1, 1, size), [state.key_heads, 2 * state.key_heads], axis=1)
        key_head = head * state.key_heads // state.value_heads if op.is_grouped else head % state.key_heads
        q, k = (
            part[:, key_head] / np.sqrt((part**2).sum(-1, keepdims=True) + op.epsilon)[:, key_head] for part in (q, k)
        )
        kept = np.exp(self._weights[op.decay] * np.logaddexp(0, a + self._weights[op.bias]))
        out = np.empty_like(v)
        for row in range(rows):
            matrices *= kept[row, :, None, None]
            matrices += k[row].swapaxes(1, 2) * (_sigmoid(b[row, :, None, None]) * (v[row] - k[row] @ matrices))
            out[row] = q[row] @ matrices * size**-0.5
        return self._norm(out, op.norm, op.epsilon).reshape(rows, -1) * _activate(z)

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
        return out.reshape(rows, -1) * _activate(x[:, :width])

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
        queries[:], keys = (self._turned(x, rope, positions) for x in (queries, keys))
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
        angles = positions[:, None, None] * self._frequencies[rope]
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
            scores[..., (distances < 0) | ((distances >= window) & (seen >= sinks))] = -np.inf
            learned = self._weights[op.sink_logits].reshape(kv_heads, -1, 1, 1) if op.sink_logits else -np.inf
            peaks = np.maximum(scores.max(axis=-1, keepdims=True), learned)
            weights = np.exp(scores - peaks)
            totals = weights.sum(axis=-1, keepdims=True) + np.exp(learned - peaks)
            attended = weights / totals @ values[..., : cache.value_size]
            out[rows] = attended.transpose(2, 0, 1, 3).reshape(count, -1)
        return out


def _target(op: ops.Pointwise | ops.HeadMatmul, rows: int, values: dict[ops.Buffer, Floats]) -> Floats:
    """Of an op that may write only a part of it."""
    values[op.out] = out = values[op.out] if op.out in op.flow.reads else np.zeros((rows, op.out.width), np.float32)
    return out


def _route(op: ops.Route, scores: Floats, bias: Floats | None) -> Floats:
    gating, (scores, shared) = op.gating, np.split(scores, [op.count], axis=1)
    p = _sigmoid(scores) if gating.is_sigmoid else np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True))
    merits = (scores.copy() if bias is None else p + bias).reshape(len(scores), gating.groups, -1)
    group_merits = np.sort(merits)[..., -1 if bias is None else -2 :].sum(axis=2)
    group_ranks = np.argsort(np.argsort(-group_merits, kind="stable"))
    merits[group_ranks >= gating.used_groups] = -np.inf
    chosen = np.argsort(-merits.reshape(scores.shape), kind="stable")[:, : op.used]
    shares = np.take_along_axis(p, chosen, axis=1)
    shares *= gating.scale / (shares.sum(axis=1, keepdims=True) + 1e-20 if gating.normalizes else 1)
    return np.hstack([np.stack([chosen, shares], axis=2).reshape(len(scores), -1), _sigmoid(shared)]).astype(np.float32)


def _pointwise(function: ops.Function, x: Floats, out: Floats) -> Floats:
    match function:
        case ops.Function.COPY:
            return x
        case ops.Function.ADD:
            return out + x
        case ops.Function.SIGMOID_GATE:
            return out * _sigmoid(x)
        case ops.Function.GELU_GATE:
            return _activate(out, ops.Activation.GELU) * x
        case ops.Function.SQUARED_RELU:
            return _activate(x, ops.Activation.SQUARED_RELU)


def _table_columns(cache: ops.KvCache, positions: Ints) -> Ints:
    return cache.sinks.table_columns(positions) if cache.sinks else positions // PAGE_TOKENS


def _sigmoid(x: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -x))


def _activate(x: Floats, activation: ops.Activation = ops.Activation.SILU) -> Floats:
    match activation:
        case ops.Activation.SILU:
            return x * _sigmoid(x)
        case ops.Activation.GELU:
            return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))
        case ops.Activation.SQUARED_RELU:
            return np.maximum(x, 0) ** 2
        case ops.Activation.CLAMPED_SWIGLU:
            return np.minimum(x, 7) * _sigmoid(np.float32(1.702) * np.minimum(x, 7))


def _gated(gate: Floats, up: Floats, activation: ops.Activation) -> Floats:
    return _activate(gate, activation) * (np.clip(up, -7, 7) + 1 if activation == ops.Activation.CLAMPED_SWIGLU else up)
