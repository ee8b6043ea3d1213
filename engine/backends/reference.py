"""Every op in plain NumPy. This is the specification that the other backends are tested against."""

from typing import assert_never

import numpy as np

from .. import ops
from ..batch import PAGE_TOKENS, Batch, Limits, pages_for
from ..tensors import Floats, Tensor, TensorSource, read_floats
from .base import Device


class ReferenceBackend:
    efficient_rows = 64
    max_rows = 256
    nominal_speed = 2e9

    def __init__(self, device: Device) -> None:
        self.device = device

    def compile(self, program: ops.Program, source: TensorSource, limits: Limits) -> "ReferenceExecutable":
        return ReferenceExecutable(program, source, limits)


class ReferenceExecutable:
    def __init__(self, program: ops.Program, source: TensorSource, limits: Limits) -> None:
        self._program = program
        self._weights = {tensor: read_floats(source, tensor) for tensor in program.tensors}
        self._frequencies = {
            op.rope: op.rope.frequencies(source) for op in program.ops if isinstance(op, ops.RopeAndCache)
        }
        self._caches = {
            cache: np.zeros((limits.pages, PAGE_TOKENS, 2, cache.kv_heads, cache.head_size), np.float16)
            for cache in program.caches
        }

    def run(self, batch: Batch, hidden: Floats | None, segment: int = 0) -> Floats:
        program = self._program.segments[segment]
        for pages in self._caches.values() if segment == 0 else ():
            for source, target in batch.copies:
                pages[target] = pages[source]
        values: dict[ops.Buffer, Floats] = {}
        if program.input is not None and hidden is not None:
            values[program.input] = hidden.copy()
        for op in program.ops:
            self._apply(op, batch, values)
        return values[program.result]

    def close(self) -> None:
        self._weights.clear()
        self._caches.clear()

    def _apply(self, op: ops.Op, batch: Batch, values: dict[ops.Buffer, Floats]) -> None:
        match op:
            case ops.Embed():
                values[op.out] = self._weights[op.table][batch.tokens]
            case ops.Norm():
                values[op.out] = self._norm(values[op.x], op.weight, op.epsilon)
            case ops.Matmul():
                product = np.hstack([self._project(values[op.x], projection) for projection in op.projections])
                values[op.out] = values[op.out] + product if op.accumulate else product
            case ops.GatedMatmul():
                gate = self._project(values[op.x], op.gate)
                sigmoid = (1 + np.tanh(gate / 2)) / 2
                values[op.out] = (gate * sigmoid * self._project(values[op.x], op.up)).astype(np.float32)
            case ops.RopeAndCache():
                self._rope_and_cache(op, batch, values[op.qkv])
            case ops.Attention():
                values[op.out] = self._attend(op, batch, values[op.qkv])
            case ops.SelectOutputs():
                values[op.out] = values[op.x][batch.output_rows]
            case _:
                assert_never(op)

    def _project(self, x: Floats, projection: ops.Projection) -> Floats:
        product = x @ self._weights[projection.weight].T
        return product if projection.bias is None else product + self._weights[projection.bias]

    def _norm(self, x: Floats, weight: Tensor, epsilon: float) -> Floats:
        return self._weights[weight] * x / np.sqrt((x * x).sum(axis=-1, keepdims=True) / x.shape[-1] + epsilon)

    def _rope_and_cache(self, op: ops.RopeAndCache, batch: Batch, qkv: Floats) -> None:
        heads = qkv.reshape(batch.rows, -1, op.cache.head_size)
        queries, keys, values = np.split(heads, [op.heads, op.heads + op.cache.kv_heads], axis=1)
        angles = batch.row_positions[:, None, None] * self._frequencies[op.rope]
        cos, sin = np.cos(angles) * op.rope.magnitude, np.sin(angles) * op.rope.magnitude
        pair = np.arange(op.rope.dimensions // 2)
        first, second = (pair, pair + len(pair)) if op.rope.half_split else (2 * pair, 2 * pair + 1)
        for x, weight in ((queries, op.query_norm), (keys, op.key_norm)):
            if weight is not None:
                x[:] = self._norm(x, weight, op.epsilon)
            a, b = x[..., first], x[..., second]
            x[..., first], x[..., second] = a * cos - b * sin, a * sin + b * cos
        pages = batch.page_table[batch.row_sequences, batch.row_positions // PAGE_TOKENS]
        self._caches[op.cache][pages, batch.row_positions % PAGE_TOKENS] = np.stack([keys, values], axis=1)

    def _attend(self, op: ops.Attention, batch: Batch, qkv: Floats) -> Floats:
        kv_heads, size = op.cache.kv_heads, op.cache.head_size
        out = np.empty((batch.rows, op.out.width), np.float32)
        for first, count, position, pages in zip(
            batch.first_rows, batch.counts, batch.positions, batch.page_table, strict=True
        ):
            length = position + count
            cached = self._caches[op.cache][pages[: pages_for(length)]].reshape(-1, 2, kv_heads, 1, size)[:length]
            keys, values = cached.astype(np.float32).transpose(1, 2, 3, 0, 4)  # each [kv_heads, 1, length, size]
            queries = qkv[first : first + count, : op.out.width].reshape(count, kv_heads, -1, size)
            scores = queries.transpose(1, 2, 0, 3) @ keys.swapaxes(-1, -2) * op.scale
            scores[..., np.arange(length) > np.arange(position, length)[:, None]] = -np.inf
            weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
            attended = weights / weights.sum(axis=-1, keepdims=True) @ values
            out[first : first + count] = attended.transpose(2, 0, 1, 3).reshape(count, -1)
        return out
