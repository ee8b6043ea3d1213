"""The functions of single rows: activations and routing."""

import math
from collections.abc import Sequence

import numpy as np

from ...arrays import Floats
from ...graph import ops


def route(op: ops.Route, scores: Floats, bias: Floats | None, listed: Floats | None) -> Floats:
    """`listed` has each row's row of the table."""
    gating, (scores, shared) = op.gating, np.split(scores, [op.count], axis=1)
    p = _shares(scores, gating.score)
    merits = scores.copy() if bias is None else p + bias
    if listed is not None:
        merits = (listed[:, :, None] == np.arange(op.count)).sum(axis=1).astype(np.float32)
        p = p * merits
    merits = merits.reshape(len(scores), gating.groups, -1)
    group_merits = np.sort(merits)[..., -1 if bias is None else -2 :].sum(axis=2)
    group_ranks = np.argsort(np.argsort(-group_merits, kind="stable"))
    merits[group_ranks >= gating.used_groups] = -np.inf
    chosen = np.argsort(-merits.reshape(scores.shape), kind="stable")[:, : op.used]
    shares = np.take_along_axis(p, chosen, axis=1)
    shares *= gating.scale / (shares.sum(axis=1, keepdims=True) + 1e-20 if gating.normalizes else 1)
    return np.hstack([np.stack([chosen, shares], axis=2).reshape(len(scores), -1), sigmoid(shared)]).astype(np.float32)


def _shares(scores: Floats, score: ops.Score) -> Floats:
    match score:
        case ops.Score.SOFTMAX:
            return softmax(scores, 1)
        case ops.Score.SIGMOID:
            return sigmoid(scores)
        case ops.Score.ROOT_OF_SOFTPLUS:
            return np.sqrt(np.logaddexp(0, scores))


def softmax(x: Floats, axis: int) -> Floats:
    return np.exp(x - np.logaddexp.reduce(x, axis=axis, keepdims=True))


def pointwise(function: ops.Function, x: Floats, out: Floats, bounds: Sequence[float]) -> Floats:
    match function:
        case ops.Function.COPY:
            return x
        case ops.Function.ADD:
            return out + x
        case ops.Function.SIGMOID_GATE:
            return out * sigmoid(x)
        case ops.Function.GELU_GATE:
            return activate(out, ops.Activation.GELU) * x
        case ops.Function.SQUARED_RELU:
            return activate(x, ops.Activation.SQUARED_RELU)
        case ops.Function.SILU:
            return activate(x)
        case ops.Function.GELU:
            return activate(x, ops.Activation.GELU)
        case ops.Function.EXACT_GELU:
            return x / 2 * np.vectorize(math.erfc, [np.float32])(-x / 2**0.5)
        case ops.Function.CLAMP:
            return np.clip(x, bounds[0], bounds[1])


def sigmoid(x: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -x))


def activate(x: Floats, activation: ops.Activation = ops.Activation.SILU) -> Floats:
    match activation:
        case ops.Activation.SILU:
            return x * sigmoid(x)
        case ops.Activation.GELU:
            return x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3)))
        case ops.Activation.SQUARED_RELU:
            return np.maximum(x, 0) ** 2
        case ops.Activation.CLAMPED_SWIGLU:
            return np.minimum(x, 7) * sigmoid(np.float32(1.702) * np.minimum(x, 7))
        case ops.Activation.CLAMPED_SILU:
            return activate(np.minimum(x, 10))


def gated(gate: Floats, up: Floats, activation: ops.Activation) -> Floats:
    if activation == ops.Activation.CLAMPED_SWIGLU:
        up = np.clip(up, -7, 7) + 1
    return activate(gate, activation) * (np.clip(up, -10, 10) if activation == ops.Activation.CLAMPED_SILU else up)
