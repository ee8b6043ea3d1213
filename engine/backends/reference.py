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
            op.rope: op.rope.frequencies(source) for op in program.ops if isinstance(op, ops.RopeAndCache)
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
            case ops.Matmul():
                joined = np.hstack([self._project(values[op.x], projection) for projection in op.projections])
                values[op.out] = values[op.out] + joined if op.accumulate else joined
            case ops.GatedMatmul():
                gate, up = (self._project(values[op.x], projection) for projection in (op.gate, op.up))
                values[op.out] = _activate(gate, op.activation) * up
            case ops.Gate():
                gate, up = np.split(values[op.x], 2, axis=1)
                values[op.out] = _activate(gate, op.activation) * up
            case ops.KeepOwnRanks():
                adapters = batch.row_adapters[batch.output_rows] if op.out.per_output else batch.row_adapters
                values[op.out] = np.where(self._weights[op.owners] == adapters[:, None], values[op.out], 0)
            case ops.Route():
                values[op.out] = _route(op, values[op.scores])
            case ops.ExpertFfn():
                values[op.out] = values[op.out] + self._experts(op, values[op.x], values[op.routes])
                if op.shared:
                    values[op.out] += values[op.routes][:, -1:] * values[op.shared]
            case ops.RopeAndCache():
                self._rope_and_cache(op, batch, values)
            case ops.Attention():
                values[op.out] = self._attend(op, batch, values)
            case ops.DropGates():
                pairs, rest = np.split(values[op.x], [2 * op.heads * op.head_size], axis=1)
                queries = pairs.reshape(batch.rows, -1, 2, op.head_size)[:, :, 0]
                values[op.out] = np.hstack([queries.reshape(batch.rows, -1), rest])
            case ops.GateHeads():
                gates = values[op.x][:, : 2 * op.out.width].reshape(batch.rows, -1, 2, op.head_size)[:, :, 1]
                values[op.out] = values[op.out] * _sigmoid(gates.reshape(batch.rows, -1))
            case ops.DeltaNet():
                parts = zip(np.split(values[op.x], batch.first_rows[1:]), batch.states, batch.positions, strict=True)
                values[op.out] = np.vstack([self._delta_net(op, *part) for part in parts])
            case ops.SoftCap():
                values[op.out] = (op.limit * np.tanh(values[op.out] / op.limit)).astype(np.float32)
            case ops.SelectOutputs():
                values[op.out] = values[op.x][batch.output_rows]
            case _:
                assert_never(op)

    def _project(self, x: Floats, projection: ops.Projection) -> Floats:
        scale = self._weights[projection.scale] if projection.scale else 1
        bias = self._weights[projection.bias] if projection.bias else 0
        return scale * (x @ self._weights[projection.weight].T) + bias

    def _experts(self, op: ops.ExpertFfn, x: Floats, routes: Floats) -> Floats:
        chosen, shares = routes[:, : 2 * op.used : 2].astype(np.intp), routes[:, 1::2]
        out = np.zeros_like(x)
        for expert in np.unique(chosen):
            rows, ranks = np.nonzero(chosen == expert)
            *gate_and_up, down = (np.split(self._weights[t], op.count)[expert] for t in (*op.gate_and_up, op.down))
            gate, up = np.split(x[rows] @ np.vstack(gate_and_up).T, 2, axis=1)
            out[rows] += shares[rows, ranks, None] * (_activate(gate, op.activation) * up @ down.T)
        return out

    def _delta_net(self, op: ops.DeltaNet, x: Floats, slot: int, position: int) -> Floats:
        """One sequence's rows."""
        rows, state, size, past = len(x), op.state, op.state.head_size, ops.CONVOLUTION_TAPS - 1
        memory = self._states[state][slot]
        if position == 0:
            memory[:] = 0
        history = memory[: past * state.channels].reshape(past, -1)
        matrices = memory[history.size :].reshape(-1, size, size)
        mixed, z, b, a = np.split(x, np.cumsum([state.channels, op.out.width, state.value_heads]), axis=1)
        mixed = np.vstack([history, mixed])
        history[:] = mixed[-past:]
        taps = self._weights[op.taps].T
        heads = _activate(np.sum([tap * mixed[at : at + rows] for at, tap in enumerate(taps)], axis=0))
        q, k, v = np.split(heads.reshape(rows, -1, 1, size), [state.key_heads, 2 * state.key_heads], axis=1)
        key_head = np.arange(state.value_heads) % state.key_heads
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

    def _norm(self, x: Floats, weight: Tensor, epsilon: float) -> Floats:
        return self._weights[weight] * x / np.sqrt((x * x).sum(axis=-1, keepdims=True) / x.shape[-1] + epsilon)

    def _rope_and_cache(self, op: ops.RopeAndCache, batch: Batch, buffers: dict[ops.Buffer, Floats]) -> None:
        cache, positions = op.cache, batch.row_positions
        heads = buffers[op.qkv].reshape(batch.rows, -1, cache.head_size)
        queries, keys, values = np.split(heads, [op.heads, op.heads + cache.kv_heads], axis=1)
        for x, weight in ((queries, op.query_norm), (keys, op.key_norm)):
            if weight is not None:
                x[:] = self._norm(x, weight, op.epsilon)
        if op.sink_queries and cache.sinks:
            places = np.minimum(positions, cache.sinks.last_place)
            buffers[op.sink_queries] = self._turned(queries, op.rope, places).reshape(batch.rows, -1)
        queries[:], keys = (self._turned(x, op.rope, positions) for x in (queries, keys))
        pages = self._block_table(cache, batch)[batch.row_sequences, _table_columns(cache, positions)]
        stored = cache.codec.rounded(keys, values) if cache.codec else (keys, values)
        self._caches[cache][pages, positions % PAGE_TOKENS] = np.stack(stored, axis=1)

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
                buffers[source][rows, : op.out.width].reshape(count, kv_heads, -1, size).transpose(1, 2, 0, 3)
                for source in (op.qkv, op.sink_queries or op.qkv)
            )
            keys = keys.swapaxes(-1, -2) * op.scale
            scores = np.concatenate([of_sinks @ keys[..., :sinks], usual @ keys[..., sinks:]], axis=-1)
            distances = np.arange(position, length)[:, None] - seen
            scores[..., (distances < 0) | ((distances >= window) & (seen >= sinks))] = -np.inf
            weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
            attended = weights / weights.sum(axis=-1, keepdims=True) @ values
            out[rows] = attended.transpose(2, 0, 1, 3).reshape(count, -1)
        return out


def _route(op: ops.Route, scores: Floats) -> Floats:
    chosen = np.argsort(-scores[:, : op.count], axis=1, kind="stable")[:, : op.used]
    best = np.take_along_axis(scores, chosen, axis=1)
    shares = np.exp(best - best[:, :1])
    pairs = np.stack([chosen, shares / shares.sum(axis=1, keepdims=True)], axis=2).reshape(len(scores), -1)
    return np.hstack([pairs, _sigmoid(scores[:, op.count :])]).astype(np.float32)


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
