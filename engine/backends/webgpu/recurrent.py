"""Lowers the scans of the recurrent layers."""

from collections.abc import Iterator

from ...graph import ops
from ...units import ceil_div
from .gpu import Dispatch
from .memory import Slab, stride_of
from .resources import Argument, Resources

_THREADS = 64


def delta_rule(resources: Resources, op: ops.DeltaNet, rows: int) -> Iterator[Dispatch]:
    """It leaves `out` to be normed and gated."""
    state, threads = op.state, min(128, resources.tuning.row_threads)
    for slab in resources.pools[state].slabs:
        yield _convolve(resources, op, rows, slab)
        yield resources.dispatch(
            "delta",
            threads,
            (ceil_div(4 * state.key_size, threads), state.value_heads, min(rows, resources.limits.sequences)),
            {"size": state.key_size},
            **_scanning(resources, op, slab),
            is_grouped=op.is_grouped,
            has_kept=bool(op.kept),
            gates=state.channels + op.out.width,
            epsilon=op.epsilon,
            parameters=resources.weights.floats(op.decay, op.bias),
            kept_of_keys=op.kept and resources.floats(op.kept),
        )


def selective_scan(resources: Resources, op: ops.Mamba2, rows: int) -> Iterator[Dispatch]:
    for slab in resources.pools[op.state].slabs:
        yield _convolve(resources, op, rows, slab)
        yield resources.dispatch(
            "scan",
            _THREADS,
            (ceil_div(op.out.width, _THREADS), min(rows, resources.limits.sequences)),
            {"key_quads": op.state.key_size // 4},
            **_scanning(resources, op, slab),
            heads=op.state.value_heads,
            value_size=op.state.value_size,
            parameters=resources.weights.floats(op.decay, op.bias, op.skip),
        )


def _convolve(resources: Resources, op: ops.RecurrentOp, rows: int, slab: Slab) -> Dispatch:
    start, bias = (op.out.width, op.taps_bias) if isinstance(op, ops.Mamba2) else (0, None)
    return resources.dispatch(
        "convolve",
        _THREADS,
        (ceil_div(op.state.channels, _THREADS), rows),
        {},
        **_slots(resources, op, slab),
        channels=op.state.channels,
        x_start=start,
        has_bias=bool(bias),
        taps=resources.weights.floats(*op.taps if isinstance(op.taps, tuple) else [op.taps]),
        bias=resources.weights.floats(bias),
    )


def _scanning(resources: Resources, op: ops.RecurrentOp, slab: Slab) -> dict[str, Argument]:
    own = {"first_rows": resources.section("first_rows"), "key_heads": op.state.key_heads}
    return _slots(resources, op, slab) | own | {"out": resources.floats(op.out)}


def _slots(resources: Resources, op: ops.RecurrentOp, slab: Slab) -> dict[str, Argument]:
    return {
        "first_slot": slab.first,
        "slots": slab.items,
        "slot_quads": op.state.slot_bytes // 16,
        "states": slab.region,
        "x_stride": stride_of(op.x),
        "x": resources.floats(op.x),
        "convolved": resources.floats(op.convolved),
    }
