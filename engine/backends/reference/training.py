"""The ops of training, in NumPy. Every array of a view is [rows, groups, size]."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import pairwise
from typing import assert_never

import numpy as np

from ...arrays import Floats
from ...graph import training_ops as t
from ...graph.ops import CONVOLUTION_TAPS, Projection
from ...graph.tensors import TensorSource, read_floats
from ...graph.training_ops import Curve, Rows, View
from ...graph.training_program import RowTables, TrainingProgram, rope_table
from ..host_training import HostTraining
from .functions import sigmoid

Reader = Callable[[View], Floats]


class ReferenceTraining(HostTraining):
    def __init__(self, program: TrainingProgram, source: TensorSource) -> None:
        super().__init__(program, np.zeros(program.floats, np.float32))
        self._source, self._weights = source, cache(partial(read_floats, source))

    def run(self, ops: range, slot: int, tables: RowTables) -> None:
        def at(view: View) -> Floats:
            return self.program.array(self.memory, view, slot, tables.rows(view.value.rows))

        for op in self.program.ops[ops.start : ops.stop]:
            assert not isinstance(op, t.HostOp)
            for name, result in zip(op.results, self._results(op, at, tables), strict=True):
                if view := op.views.get(name):
                    at(view)[:] = np.reshape(result, at(view).shape) + (at(view) if view.adds else 0)

    def close(self) -> None:
        self._weights.cache_clear()

    def _results(self, op: t.DeviceOp, at: Reader, tables: RowTables) -> tuple[np.ndarray, ...]:
        weights = self._weights
        match op:
            case t.Lookup():
                return (op.scale * weights(op.table)[tables.tokens],)
            case t.Linear():
                return (self._linear(op, at(op.x)[:, 0], tables),)
            case t.LinearBackward():
                return (self._linear_backward(op, at, tables),)
            case t.Norm() | t.NormBackward():
                x, gain = at(op.x), op.scale * (weights(op.weight) if op.weight else 1)
                inverse = ((x * x).mean(axis=2, keepdims=True) + op.epsilon) ** -0.5
                if isinstance(op, t.Norm):
                    return (gain * x * inverse,)
                dy = at(op.dy) * gain
                return (inverse * (dy - x * inverse**2 * (dy * x).mean(axis=2, keepdims=True)),)
            case t.Rotate():
                table = rope_table(op.rope, self._source, self.program.sizes.longest)[tables.positions, None]
                cos, sin, pair = table[:, :, 0], table[:, :, 1] * (-1 if op.is_back else 1), np.arange(table.shape[-1])
                first, second = (pair, pair + len(pair)) if op.rope.half_split else (2 * pair, 2 * pair + 1)
                out, a, b = at(op.x).copy(), at(op.x)[..., first], at(op.x)[..., second]
                out[..., first], out[..., second] = a * cos - b * sin, a * sin + b * cos
                return (out,)
            case t.Sum():
                total = sum((at(term) for term in (op.x, op.y) if term), np.zeros_like(at(op.out)))
                return (total * (weights(op.scale) if op.scale else 1),)
            case t.Gate():
                return (_curve(op.curve, at(op.x))[0] * (at(op.y) if op.y else 1),)
            case t.GateBackward():
                value, slope = _curve(op.curve, at(op.x))
                return at(op.dy) * slope * (at(op.y) if op.y else 1), at(op.dy) * value
            case t.ScaleRows():
                return (at(op.x) * at(op.y),)
            case t.RowDots():
                return ((at(op.x) * at(op.y)).sum(axis=2),)
            case t.Gather():
                return (at(op.x)[tables.job_tokens if op.out.value.rows == Rows.JOBS else tables.piece_tokens],)
            case t.Scatter() if op.x.value.rows == Rows.JOBS:
                return (at(op.x)[tables.token_jobs.reshape(len(tables.tokens), -1)].sum(axis=1),)
            case t.Scatter():
                out = np.zeros_like(at(op.out)) if op.out.adds else at(op.out).copy()
                out[tables.piece_tokens] = at(op.x)
                return (out,)
            case t.Convolve():
                x, out = at(op.x), np.zeros_like(at(op.x))
                for distance, tap in zip(range(CONVOLUTION_TAPS), weights(op.taps).T[::-1], strict=True):
                    later = np.flatnonzero(tables.positions >= distance)
                    source, target = (later, later - distance) if op.is_back else (later - distance, later)
                    out[target] += tap * x[source]
                return (out,)
            case t.Attention() | t.AttentionBackward():
                return _by_sequence(partial(_attention, op), at, tables)
            case t.DeltaRule() | t.DeltaRuleBackward():
                forward = op if isinstance(op, t.DeltaRule) else op.forward
                return _by_sequence(partial(_delta_rule, op, weights(forward.decay), weights(forward.bias)), at, tables)
            case t.CrossEntropy():
                logits, rows = at(op.logits)[:, 0], np.arange(len(tables.targets))
                capped = op.cap * np.tanh(logits / op.cap) if op.cap else logits
                log_shares = capped - np.logaddexp.reduce(capped, axis=1, keepdims=True, dtype=np.float64)
                slope = np.exp(log_shares)
                slope[rows, tables.targets] -= 1
                logits[:] = slope * (1 - (capped / op.cap) ** 2 if op.cap else 1)
                return (-log_shares[rows, tables.targets],)
            case _:
                assert_never(op)

    def _matrices(self, part: Projection, tables: RowTables) -> Iterator[tuple[slice, Floats]]:
        """Each with its scale, and the rows that it applies to."""
        weight, scales = self._weights(part.weight), part.read_scales(self._source)
        if len(part.weight.shape) < 3:
            yield slice(None), weight * scales
            return
        experts = np.split(weight, part.weight.shape[2])
        for number, (first, end) in enumerate(pairwise(tables.first_jobs)):
            yield slice(first, end), experts[number] * scales[number % len(scales)]

    def _linear(self, op: t.Linear, x: Floats, tables: RowTables) -> Floats:
        parts = [np.vstack([x[rows] @ w.T for rows, w in self._matrices(part, tables)]) for part in op.projections]
        for out, part in zip(parts, op.projections, strict=True):
            out += self._weights(part.bias) if part.bias else 0
        if op.lora:
            for out, (a, b) in zip(parts, op.lora.matrices(self.parameters), strict=True):
                out += op.lora.scale * (x @ a.T) @ b.T
        return np.hstack(parts)

    def _linear_backward(self, op: t.LinearBackward, at: Reader, tables: RowTables) -> Floats:
        dy, start = at(op.dy)[:, 0], 0
        dx = np.zeros((len(dy), op.projections[0].weight.shape[0]), np.float32)
        for index, part in enumerate(op.projections):
            own = dy[:, start : (start := start + t.outputs_of(part))]
            for rows, matrix in self._matrices(part, tables):
                dx[rows] += own[rows] @ matrix
            if op.lora and op.x:
                (a, b), (da, db) = (op.lora.matrices(vector)[index] for vector in (self.parameters, self.gradients))
                x, d_ranks = at(op.x)[:, 0], op.lora.scale * own @ b
                da += d_ranks.T @ x
                db += op.lora.scale * own.T @ (x @ a.T)
                dx += d_ranks @ a
        return dx


def _curve(curve: Curve, x: Floats) -> tuple[np.ndarray, np.ndarray]:
    """Its value and its slope."""
    if curve == Curve.SIGMOID:
        return sigmoid(x), sigmoid(x) * sigmoid(-x)
    root = (8 / np.pi) ** 0.5
    inner, slope = (x, 1) if curve == Curve.SILU else (root * (x + 0.044715 * x**3), root * (1 + 3 * 0.044715 * x**2))
    return x * sigmoid(inner), sigmoid(inner) * (1 + x * slope * sigmoid(-inner))


def _by_sequence(
    compute: Callable[[Reader], tuple[np.ndarray, ...]], at: Reader, tables: RowTables
) -> tuple[np.ndarray, ...]:
    spans = (slice(first, first + count) for first, count in zip(tables.first_rows, tables.counts, strict=True))
    results = [compute(lambda view, rows=rows: at(view)[rows].astype(np.float64)) for rows in spans]  # pyright: ignore[reportArgumentType]
    return tuple(map(np.concatenate, zip(*results, strict=True)))


def _attention(op: t.Attention | t.AttentionBackward, at: Reader) -> tuple[np.ndarray, ...]:
    forward = op if isinstance(op, t.Attention) else op.forward
    rows, kv_heads, size = at(forward.k).shape

    def by_head(view: View) -> np.ndarray:
        """[KV heads, the heads that share one, rows, size]"""
        return at(view).reshape(rows, kv_heads, -1, size).transpose(1, 2, 0, 3)

    q, k, v = map(by_head, (forward.q, forward.k, forward.v))
    distances = np.arange(rows)[:, None] - np.arange(rows)
    is_seen = (distances >= 0) & (distances < (forward.window or rows))
    scores = np.where(is_seen, forward.scale * q @ k.swapaxes(2, 3), -np.inf)
    log_totals = np.logaddexp.reduce(scores, axis=3, keepdims=True)
    shares = np.exp(scores - log_totals)
    results = shares @ v, log_totals
    if isinstance(op, t.AttentionBackward):
        dy = by_head(op.dy)
        d_shares = dy @ v.swapaxes(2, 3)
        d_scores = forward.scale * shares * (d_shares - (shares * d_shares).sum(axis=3, keepdims=True))
        dk, dv = (d_scores.swapaxes(2, 3) @ q), (shares.swapaxes(2, 3) @ dy)
        results = d_scores @ k, dk.sum(axis=1, keepdims=True), dv.sum(axis=1, keepdims=True)
    return tuple(result.transpose(2, 0, 1, 3) for result in results)


def _delta_rule(
    op: t.DeltaRule | t.DeltaRuleBackward, decay: Floats, bias: Floats, at: Reader
) -> tuple[np.ndarray, ...]:
    forward = op if isinstance(op, t.DeltaRule) else op.forward
    q, k, v = (at(view)[:, :, None] for view in (forward.q, forward.k, forward.v))  # [rows, heads, 1, size]
    rates, a = sigmoid(at(forward.b)[:, 0])[..., None, None], at(forward.a)[:, 0] + bias
    kept = np.exp(decay * np.logaddexp(0, a))[..., None, None]
    matrix = np.zeros((v.shape[1], v.shape[3], v.shape[3]))
    out, errors, decayed, updated = np.empty_like(v), np.empty_like(v), [], []
    for row in range(len(v)):
        decayed.append(kept[row] * matrix)
        errors[row] = v[row] - k[row] @ decayed[row]
        updated.append(matrix := decayed[row] + k[row].swapaxes(1, 2) * rates[row] * errors[row])
        out[row] = q[row] @ matrix
    if isinstance(op, t.DeltaRule):
        return out, errors
    dy, d_matrix = at(op.dy)[:, :, None], np.zeros_like(matrix)
    dq, dk, dv, d_log_kept = map(np.empty_like, (q, k, v, a))
    for row in reversed(range(len(v))):
        d_matrix += q[row].swapaxes(1, 2) * dy[row]
        dq[row], dv[row] = dy[row] @ updated[row].swapaxes(1, 2), rates[row] * (k[row] @ d_matrix)
        dk[row] = rates[row] * errors[row] @ d_matrix.swapaxes(1, 2) - dv[row] @ decayed[row].swapaxes(1, 2)
        d_matrix -= k[row].swapaxes(1, 2) * dv[row]
        d_log_kept[row] = (d_matrix * decayed[row]).sum(axis=(1, 2))
        d_matrix *= kept[row]
    return dq, dk, dv, ((1 - rates) * dv * errors).sum(axis=3), d_log_kept * decay * sigmoid(a)
