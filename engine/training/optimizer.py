"""AdamW, with warm-up and cosine decay.

A stage updates its own parameters, and the coordinator a copy of all of them. Both use only operations that IEEE 754
rounds in one way, so the two stay equal.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from ..arrays import Floats
from ..backends.host import default_threads
from ..graph.training_ops import LowRank

T = TypeVar("T")

_BETAS, _EPSILON = (0.9, 0.999), 1e-8
_SLICE = 1 << 18  # parameters: enough that threads seldom wait for the GIL, and few enough for the cache
_MOST_THREADS = 8


class Update(NamedTuple):
    """One step's numbers, worked out once for all the stages."""

    gradient_scale: float  # makes a mean of the sum, and clips it
    step_size: float  # the learning rate, over the first moment's bias correction
    root_correction: float  # the root of the second moment's
    decay: float  # multiplies the parameters

    @classmethod
    def of(cls, step: int, rate: float, weight_decay: float, gradient_scale: float) -> "Update":
        """`step` counts from 1."""
        first, second = (1 - beta**step for beta in _BETAS)
        return cls(gradient_scale, rate / first, math.sqrt(second), 1 - rate * weight_decay)


@dataclass(frozen=True)
class AdamW:
    state: Floats  # [parameters, first moments, second moments][count]

    @classmethod
    def start(cls, loras: Sequence[LowRank], seed: int) -> "AdamW":
        """As PEFT does: A is uniform within 1 / sqrt(inputs), and B is zero."""
        state, random = np.zeros((3, loras[-1].end), np.float32), np.random.default_rng(seed)
        for lora in loras:
            uniform = random.random(lora.b_offset - lora.offset, np.float32)
            state[0, lora.offset : lora.b_offset] = (2 * uniform - 1) / np.float32(math.sqrt(lora.inputs))
        return cls(state)

    @property
    def parameters(self) -> Floats:
        return self.state[0]

    def apply(self, gradients: Floats, update: Update) -> None:
        def apply_to(part: slice) -> None:
            (parameters, first, second), gradient = self.state[:, part], gradients[part] * update.gradient_scale
            scratch = np.multiply(gradient, 1 - _BETAS[0])
            first *= _BETAS[0]
            first += scratch
            second *= _BETAS[1]
            second += np.multiply(np.square(gradient, out=gradient), 1 - _BETAS[1], out=gradient)
            np.sqrt(second, out=scratch)
            scratch += _EPSILON * update.root_correction
            if update.decay != 1:
                parameters *= update.decay
            parameters -= np.multiply(
                np.divide(first, scratch, out=scratch), update.step_size * update.root_correction, out=scratch
            )

        _map(apply_to, (slice(start, start + _SLICE) for start in range(0, len(gradients), _SLICE)))


def sums_of_squares(gradients: Floats, loras: Iterable[LowRank]) -> list[float]:
    """One for each, so that their total can be made independent of the split."""
    return _map(lambda lora: float(np.square(gradients[lora.offset : lora.end], dtype=np.float64).sum()), loras)


def learning_rate(peak: float, step: int, warmup: int, steps: int) -> float:
    """`step` counts from 1. Neither the first step nor the last has a rate of zero."""
    if step <= warmup:
        return peak * step / warmup
    return peak * (1 + math.cos(math.pi * (step - 1 - warmup) / (steps - warmup))) / 2


def _map(function: Callable[..., T], items: Iterable[object]) -> list[T]:
    with ThreadPoolExecutor(min(default_threads(), _MOST_THREADS), "optimizer") as pool:
        return list(pool.map(function, items))
