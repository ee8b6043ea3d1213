"""The memory and the work of training any range of a model's layers, worked out from the header alone."""

from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from ..backends.names import row_step
from ..backends.training_workspace import cpu_workspace_bytes, cuda_workspace_bytes
from ..graph.footprint import footprint
from ..graph.program import Program
from ..graph.training_ops import Linear, TrainingOp, outputs_of
from ..graph.training_program import Sizes
from ..models import Family
from .forward import LoraShape
from .program import StageOps, floats_of

_LAYER_PASSES, _HEAD_PASSES = 3, 2  # forward, again, and backward
# For a parameter: itself and its gradient in the backend, the optimizer's three, and two gradients on their way out.
_HOST_FLOATS, _GPU_FLOATS = 7, 3


class _Scratch(NamedTuple):
    """Bytes that do not grow with the number of layers."""

    layers: int
    with_head: int


class TrainingFootprint:
    """It keeps running totals by layer. The embedding counts with the first, and the head with the last."""

    def __init__(self, family: Family, shape: LoraShape) -> None:
        self._family, self._ops = family, StageOps(family, range(family.layers), shape)
        self.loras, self.cuts = self._ops.loras, sorted(family.legal_cuts)
        self.crossing_bytes = 4 * family.carried.width  # of a token, forward
        embedding, *parts = self._ops.parts
        parts = [[*embedding, *parts[0]], *parts[1:]]
        self._parameters = _totals(
            [sum(op.lora.end - op.lora.offset for op in _linears(part) if op.lora) for part in parts]
        )
        self._kept = _totals([sum(one.width for one in self._ops.kept.intersection(_results(part))) for part in parts])
        work = [_LAYER_PASSES * self._products(part) for part in parts]
        self._work = _totals([*work[:-1], work[-1] + _HEAD_PASSES * self._products(self._ops.loss)])
        self._weights: dict[int, list[int]] = {}  # by row step
        self._scratch: dict[tuple[bool, Sizes], _Scratch] = {}

    def parameters(self, layers: range) -> slice:
        """Of the whole model's vector."""
        return slice(self._parameters[layers.start], self._parameters[layers.stop])

    def work(self, layers: range) -> int:
        """A token's multiplications by a weight."""
        return self._work[layers.stop] - self._work[layers.start]

    def memory(self, layers: range, sizes: Sizes, is_gpu: bool) -> int:
        is_last, own = layers.stop == self._family.layers, self.parameters(layers)
        kept = 4 * (self._kept[layers.stop] - self._kept[layers.start]) + self.crossing_bytes * (layers.start > 0)
        messages = 0 if is_gpu else 3 * self.crossing_bytes  # on their way in, and kept in case a link breaks
        scratch = self._scratch_for(is_gpu, sizes._replace(slots=1))[is_last]
        parameters = 4 * (own.stop - own.start) * (_GPU_FLOATS if is_gpu else _HOST_FLOATS)
        return (
            self._weight_bytes(layers, is_gpu) + parameters + scratch + sizes.slots * sizes.tokens * (kept + messages)
        )

    def _products(self, part: list[TrainingOp]) -> int:
        used = max(1, self._ops.used_experts)
        return sum(
            op.x.width * outputs_of(one) * (used if len(one.weight.shape) == 3 else 1)
            for op in _linears(part)
            for one in op.projections
        )

    def _weight_bytes(self, layers: range, is_gpu: bool) -> int:
        family, step = self._family, row_step("cuda" if is_gpu else "cpu")
        if step not in self._weights:
            ranges = [range(index, index + 1) for index in range(family.layers)] + [range(family.layers)]
            programs: list[Program] = list(map(family.program, ranges))
            self._weights[step] = _totals([footprint(program, 0, step).weights for program in programs])
        totals = self._weights[step]
        if len(layers) == family.layers:  # a tied head shares the embedding
            return totals[-1] - totals[-2]
        return totals[layers.stop] - totals[layers.start]

    def _scratch_for(self, is_gpu: bool, sizes: Sizes) -> _Scratch:
        if (is_gpu, sizes) not in self._scratch:
            program = self._ops.program(sizes)
            layers = replace(program, ops=program.ops[: program.loss.start] + program.ops[program.backward.start :])
            values = {value for op in layers.ops for value in op.writes if not value.is_kept}
            floats = max(value.offset + floats_of(value, program.sizes) for value in values)
            workspace = cuda_workspace_bytes if is_gpu else cpu_workspace_bytes
            # A stage's own values may fit together a little worse than the whole model's, and its input is uploaded.
            spare = floats + 2 * sizes.tokens * self.crossing_bytes
            both = 4 * floats + workspace(layers), 4 * program.scratch_floats + workspace(program)
            self._scratch[is_gpu, sizes] = _Scratch(*(size + spare for size in both))
        return self._scratch[is_gpu, sizes]


def _linears(part: list[TrainingOp]) -> list[Linear]:
    return [op for op in part if isinstance(op, Linear)]


def _results(part: list[TrainingOp]) -> set[object]:
    return {value for op in part for value in op.writes}


def _totals(sizes: list[int]) -> list[int]:
    return list(accumulate(sizes, initial=0))
