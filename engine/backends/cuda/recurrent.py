"""The launches of the layers that keep a recurrent state."""

from collections.abc import Iterator
from typing import Any

from ...graph import ops
from ...units import ceil_div
from .activations import Activations
from .compiler import kernel
from .launch import Launch, StepData
from .sources import recurrent_defines
from .weights import Weights

_BLOCK_COLUMNS = 16  # recurrent.cuh: four warps of COLUMNS


def recurrent_launches(
    op: ops.RecurrentOp,
    rows: int,
    sequences: int,
    slots: Any,
    weights: Weights,
    activations: Activations,
    step: StepData,
) -> Iterator[Launch]:
    def launch(name: str, grid: tuple[int, int], *arguments: Any) -> Launch:
        file = "delta_net.cu" if isinstance(op, ops.DeltaNet) else "mamba.cu"
        return Launch(kernel(file, name, **recurrent_defines(op)), grid, 128, arguments)

    state, floats = op.state, activations.floats
    x, convolved, gates = map(floats, (op.x, op.convolved, ops.Buffer("recurrent_gates", 2 * state.value_heads)))
    taps, decay, bias = map(weights.vector, (op.taps, op.decay, op.bias))
    by_sequence = op.out.width // _BLOCK_COLUMNS, min(rows, sequences)
    if isinstance(op, ops.Mamba2):
        by_channel, taps_bias = (ceil_div(state.channels, 128), rows), weights.vector(op.taps_bias)
        yield launch("convolve", by_channel, x, slots, step, taps, taps_bias, decay, bias, convolved, gates)
        yield launch(
            "selective_scan", by_sequence, x, convolved, gates, slots, step, weights.vector(op.skip), floats(op.out)
        )
        return
    by_head, recalled = (
        (ceil_div(state.channels // state.key_size, 4), rows),
        floats(ops.Buffer("recalled", op.out.width)),
    )
    out = activations.destination(op.out, rows, may_overflow=True)
    yield launch("convolve", by_head, x, slots, step, taps, decay, bias, op.epsilon, convolved, gates)
    yield launch("delta_rule", by_sequence, convolved, gates, op.kept and floats(op.kept), slots, step, recalled)
    yield launch("finish", by_head, x, recalled, slots, step, weights.vector(op.norm), op.epsilon, out)
