"""Joins all of a model's adapters into the tensors that `models/lora.py` describes."""

from collections.abc import Iterator, Sequence

import numpy as np

from ...errors import ModelError
from ...features import Lora
from ...graph.ops import Embed, Op
from ...graph.tensors import TensorSource
from ...models import Family
from ...models.lora import adaptable_weights, lora_prefix
from ...units import round_up
from .reading import Change, read_adapter

_RANK_STEP = 8  # keeps rows of F16 aligned
# Adapters name the parts of a fused weight. Each part starts so many of its own lengths before the end, or else at 0.
_FUSED = {
    "attn_qkv": {"attn_q": None, "attn_k": 2, "attn_v": 1},
    "attn_qkv_gate": {"attn_qkv": None, "attn_gate": 1},
    "ssm_beta_alpha": {"ssm_beta": None, "ssm_alpha": 1},
}


Parts = list[
    tuple[int, int, Change]
]  # each with its adapter's number, and the first of the op's results that it adds to


def adapter_tensors(family: Family, adapters: Sequence[Lora], weights: TensorSource | None) -> dict[str, np.ndarray]:
    tensors = {
        lora_prefix(op) + name: values
        for op, parts in changes_by_op(family, adapters, weights)
        for name, values in _joined(op, parts).items()
    }
    if not all(np.isfinite(values).all() for values in tensors.values()):
        raise ModelError("an adapter has weights that are too large, or not numbers: lower its scale, or use another")
    return tensors


def changes_by_op(family: Family, adapters: Sequence[Lora], weights: TensorSource | None) -> list[tuple[Op, Parts]]:
    """With the adapters' scales. Raises unless every change has found its op."""
    changes, found = [read_adapter(adapter.path, family, weights) for adapter in adapters], []
    for op in filter(adaptable_weights, family.program(range(family.layers)).ops):
        parts = [
            (owner, first_row, Change(change.a, change.b * adapter.scale))
            for owner, (adapter, own) in enumerate(zip(adapters, changes, strict=True), 1)
            for first_row, change in _taken(op, own, adapter)
        ]
        found += [(op, parts)] if parts else []
    for adapter, left in zip(adapters, changes, strict=True):
        if left:
            raise ModelError(
                f"{adapter.path} changes {min(left)}, which this model lacks or cannot adapt: use its own model"
            )
    return found


def _taken(op: Op, changes: dict[str, Change], adapter: Lora) -> Iterator[tuple[int, Change]]:
    """Removes the op's changes from `changes`, and yields each with the first of the op's results that it adds to."""
    first, offered = 0, dict(changes)  # Gemma 4 uses one weight for both keys and values
    for weight in adaptable_weights(op):
        inputs, outputs = weight.shape[0], weight.held.rows
        if isinstance(op, Embed):
            inputs, outputs = outputs, inputs
        name = lora_prefix(op).removesuffix(".lora_") if first == 0 else weight.name
        role = name.split(".")[-2]
        for part, from_end in {role: None, **_FUSED.get(role, {})}.items():
            if change := offered.get(name.replace(role, part)):
                changes.pop(name.replace(role, part), None)
                rows = len(change.b)
                start = outputs - from_end * rows if from_end else 0
                if change.a.shape[1] != inputs or not (
                    rows == outputs if part == role else start >= 0 and rows < outputs
                ):
                    raise ModelError(
                        f"{adapter.path} is for another model: its {name.replace(role, part)} is {change.a.shape[1]} "
                        f"by {rows}, and this model's {name} is {inputs} by {outputs}"
                    )
                yield first + start, change
        first += outputs


def _joined(op: Op, parts: Parts) -> dict[str, np.ndarray]:
    ranks = round_up(sum(len(change.a) for *_, change in parts), _RANK_STEP)
    outputs = op.out.width if isinstance(op, Embed) else sum(weight.held.rows for weight in adaptable_weights(op))
    a, b = np.zeros((ranks, parts[0][2].a.shape[1]), np.float16), np.zeros((outputs, ranks), np.float16)
    owners, at = np.full(ranks, -1, np.float32), 0
    for owner, first_row, change in parts:
        own = slice(at, at := at + len(change.a))
        with np.errstate(over="ignore"):
            a[own], b[first_row : first_row + len(change.b), own], owners[own] = change.a, change.b, owner
    return {"a": np.ascontiguousarray(a.T) if isinstance(op, Embed) else a, "b": b, "owners": owners}
