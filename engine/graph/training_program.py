"""A training program: a layer range's forward and backward ops, with a place in one array for each of their values."""

from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ..arrays import Floats, Ints
from ..units import round_up
from .rope import Rope
from .tensors import Tensor, TensorSource
from .training_ops import Linear, LinearBackward, Lookup, LowRank, Rows, TrainingOp, Value, View

_PIECE_STEP, _LEAST_PIECE, _MOST_PIECE = 32, 96, 1024

_no_indices = partial(np.zeros, 0, np.int32)


class Sizes(NamedTuple):
    """What a stage has room for."""

    tokens: int  # of a micro-batch
    longest: int  # sequence
    slots: int = 1  # micro-batches between their forward and backward passes
    used_experts: int = 0

    @property
    def piece(self) -> int:
        """The rows whose logits exist at once."""
        return min(self.tokens, max(_LEAST_PIECE, min(_MOST_PIECE, round_up(self.tokens // 4, _PIECE_STEP))))

    def rows(self, kind: Rows) -> int:
        return (self.tokens, self.tokens * self.used_experts, self.piece)[kind]


@dataclass(frozen=True, eq=False)
class RowTables:
    """What the rows of each kind stand for, in one call of a backend."""

    tokens: Ints
    counts: Ints  # the tokens of each sequence
    token_jobs: Ints = field(default_factory=_no_indices)  # [tokens x used], the best expert's first
    job_tokens: Ints = field(default_factory=_no_indices)
    first_jobs: Ints = field(default_factory=_no_indices)  # [experts + 1]
    piece_tokens: Ints = field(default_factory=_no_indices)
    targets: Ints = field(default_factory=_no_indices)  # of the piece

    @cached_property
    def first_rows(self) -> Ints:
        return self.counts.cumsum(dtype=np.int32) - self.counts

    @cached_property
    def positions(self) -> Ints:
        return np.arange(len(self.tokens), dtype=np.int32) - self.first_rows.repeat(self.counts)

    def rows(self, kind: Rows) -> int:
        return len((self.tokens, self.job_tokens, self.piece_tokens)[kind])


@dataclass(frozen=True)
class TrainingProgram:
    """Memory is `scratch_floats` that all micro-batches share, and then `slot_floats` for each one in flight."""

    ops: tuple[TrainingOp, ...]
    sizes: Sizes
    scratch_floats: int
    slot_floats: int
    loras: tuple[LowRank, ...] = ()
    forward: range = range(0)  # these four are of `ops`
    loss: range = range(0)  # this and the next are run for each piece
    loss_backward: range = range(0)
    backward: range = range(0)  # layer by layer: it is computed again, and then its gradients are
    inputs: tuple[View, ...] = ()  # side by side they cross a cut. Only the first has a gradient
    outputs: tuple[View, ...] = ()  # of the last stage: the piece's losses
    output_gradient: View | None = None
    input_gradient: View | None = None

    @property
    def floats(self) -> int:
        return self.scratch_floats + self.sizes.slots * self.slot_floats

    @property
    def parameters(self) -> int:
        return self.loras[-1].end if self.loras else 0

    @cached_property
    def matrices(self) -> tuple[Tensor, ...]:
        products = (op for op in self.ops if isinstance(op, Linear | LinearBackward))
        tables = (op.table for op in self.ops if isinstance(op, Lookup))
        return tuple(dict.fromkeys([*tables, *(part.weight for op in products for part in op.projections)]))

    def offset(self, value: Value, slot: int) -> int:
        return value.offset + (self.scratch_floats + slot * self.slot_floats if value.is_kept else 0)

    def array(self, memory: Floats, view: View, slot: int, rows: int) -> Floats:
        """The view, as [rows, groups, size] of the host's memory."""
        start = memory[self.offset(view.value, slot) + view.start :]
        strides = 4 * view.value.width, 4 * view.step, 4
        return np.lib.stride_tricks.as_strided(start, (rows, view.groups, view.size), strides)


def rope_table(rope: Rope, source: TensorSource, positions: int) -> Floats:
    """[positions, cosine then sine, pairs]"""
    angles = np.arange(positions)[:, None] * rope.frequencies(source, positions)
    return (rope.magnitude * np.stack([np.cos(angles), np.sin(angles)], axis=1)).astype(np.float32)
