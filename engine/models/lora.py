"""LoRA adapters, as a rewrite of a program's ops.

For each op with adapted weights, all adapters share three tensors: `lora_a` stacks their A matrices, `lora_b` has their
scaled B matrices in the rows of the projection that each changes, and `lora_owners` says whose each rank is. A row
keeps only its own adapter's ranks, so adapters mix within a batch, and a row with none gets exactly zero added.
"""

from collections.abc import Iterator
from typing import Protocol

from ..graph.ops import Buffer, Embed, Gate, GatedMatmul, KeepOwnRanks, Matmul, Op, Projection
from ..graph.tensors import Header, Tensor


class _Model(Protocol):
    """What the rewrite needs of a family."""

    header: Header
    vocabulary: int

    def tensor(self, name: str, *shape: int | None) -> Tensor: ...


def adaptable_weights(op: Op) -> tuple[Tensor, ...]:
    """In the order of the op's results."""
    match op:
        case Matmul():
            return tuple(projection.weight for projection in op.projections)
        case GatedMatmul():
            return op.gate.weight, op.up.weight
        case Embed():
            return (op.table,)
        case _:
            return ()


def lora_prefix(op: Op) -> str:
    is_head = isinstance(op, Matmul) and op.out.per_output  # whose weight may be the embedding's
    return "output.weight.lora_" if is_head else f"{adaptable_weights(op)[0].name}.lora_"


def is_adapters(tensor: Tensor) -> bool:
    return ".lora_" in tensor.name


def adapted(family: _Model, ops: list[Op]) -> list[Op]:
    return [new for op in ops for new in _adapted(family, op)]


def _adapted(family: _Model, op: Op) -> Iterator[Op]:
    prefix = lora_prefix(op) if adaptable_weights(op) else ""
    if not isinstance(op, Matmul | GatedMatmul | Embed) or f"{prefix}owners" not in family.header.tensors:
        yield op
        return
    owners = family.tensor(f"{prefix}owners", None)
    ranks, out = Buffer("ranks", owners.shape[0], op.out.per_output), op.out
    if isinstance(op, Embed):
        yield Embed(family.tensor(f"{prefix}a", ranks.width, family.vocabulary), ranks, op.scale)
    else:
        yield Matmul(op.x, (Projection(family.tensor(f"{prefix}a", op.x.width, ranks.width)),), ranks)
    yield KeepOwnRanks(owners, ranks)
    if isinstance(op, GatedMatmul):
        out = Buffer("adapted_gate_and_up", 2 * op.out.width)
    yield Matmul(op.x, (op.gate, op.up), out) if isinstance(op, GatedMatmul) else op
    factor = op.projections[0].factor if isinstance(op, Matmul) else 1.0  # all of a product's are alike
    change = Projection(family.tensor(f"{prefix}b", ranks.width, out.width), factor=factor)
    yield Matmul(ranks, (change,), out, accumulate=True)
    if isinstance(op, GatedMatmul):
        yield Gate(out, op.out, op.activation)
