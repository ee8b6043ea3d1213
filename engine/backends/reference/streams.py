"""The ops of `graph/stream_ops.py`."""

from collections.abc import Mapping

import numpy as np

from ...arrays import Floats
from ...graph.buffers import Buffer
from ...graph.stream_ops import STREAMS, GateStreams, ReadStreams, StreamOp, WeighStreams, WriteStreams
from ...graph.tensors import Tensor
from .functions import sigmoid, softmax


def stream_result(op: StreamOp, values: Mapping[Buffer, Floats], weights: Mapping[Tensor, Floats]) -> Floats:
    def streams(buffer: Buffer) -> Floats:
        return values[buffer].reshape(-1, STREAMS, buffer.width // STREAMS)

    match op:
        case WeighStreams():
            return _weighed(op, values[op.streams], values[op.out], weights[op.scale][0], weights[op.base])
        case ReadStreams():
            a = values[op.weights][:, :STREAMS, None] if op.weights else np.float32(1 / STREAMS)
            return (a * streams(op.streams)).sum(axis=1)
        case WriteStreams():
            given, old = values[op.weights], streams(op.out)
            b = given[:, STREAMS : 2 * STREAMS] if op.mixes else 2 * sigmoid(given[:, -STREAMS:])
            if op.mixes:
                old = given[:, 2 * STREAMS :].reshape(-1, STREAMS, STREAMS).swapaxes(1, 2) @ old
            return (old + b[:, :, None] * values[op.x][:, None]).reshape(-1, op.out.width).astype(np.float32)
        case GateStreams():
            s = (streams(op.out) * streams(op.queries)).sum(axis=2, keepdims=True) * op.value.width**-0.5
            gates = sigmoid(np.sign(s) * np.sqrt(np.maximum(np.abs(s), 1e-6)))
            return (gates * values[op.value][:, None]).reshape(-1, op.out.width)


def _weighed(op: WeighStreams, streams: Floats, product: Floats, scale: Floats, base: Floats) -> Floats:
    scales = scale[np.minimum(np.arange(op.out.width) // STREAMS, 2)]
    m = scales * product / np.sqrt((streams**2).mean(axis=1, keepdims=True) + op.epsilon) + base
    a, b, c = np.split(m, [STREAMS, 2 * STREAMS], axis=1)
    if c.size:
        c = softmax(c.reshape(-1, STREAMS, STREAMS), 2) + op.floor
        for axis in (1, *(2, 1) * (op.iterations - 1)):
            c /= c.sum(axis=axis, keepdims=True) + op.floor
    return np.hstack([sigmoid(a) + op.floor, 2 * sigmoid(b), c.reshape(len(m), c.size // len(m))])
