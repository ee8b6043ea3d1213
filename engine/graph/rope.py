"""Rotary position embedding: which values pair up, and how fast each pair turns."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .tensors import Tensor, TensorSource, read_floats


def yarn_magnitude(factor: float) -> float:
    return 1 + 0.1 * math.log(max(factor, 1))


@dataclass(frozen=True)
class Rope:
    dimensions: int  # only this many values of a head turn
    base: float
    half_split: bool  # pairs are (i, i + dimensions/2), not (2i, 2i + 1)
    factor: float = 1.0  # context stretch: linear, or YaRN's if `yarn_context` is set
    yarn_context: int = 0  # the context before stretching
    divisors: Tensor | None = None  # Llama 3.1's slow-down of each pair
    attention_factor: float = 1.0  # multiplies cosine and sine, on top of YaRN's own factor
    beta_fast: float = 32.0  # YaRN keeps the speed of pairs that turn more often than this in `yarn_context`
    beta_slow: float = 1.0  # and fully stretches those that turn less often than this

    @property
    def magnitude(self) -> float:
        """Multiplies both cosine and sine."""
        return self.attention_factor * (yarn_magnitude(self.factor) if self.yarn_context else 1.0)

    def frequencies(self, source: TensorSource) -> NDArray[np.float64]:
        """Radians per position, for each pair."""
        pair = np.arange(self.dimensions // 2, dtype=np.float64)
        speed = self.base ** (-2 * pair / self.dimensions)
        if self.divisors is not None:
            speed /= read_floats(source, self.divisors)[0]
        if not self.yarn_context:
            return speed / self.factor
        low = max(0, math.floor(self._pair_that_turns(self.beta_fast)))
        high = min(self.dimensions - 1, math.ceil(self._pair_that_turns(self.beta_slow)))
        stretched = np.clip((pair - low) / max(high - low, 0.001), 0, 1)
        return speed * (1 - stretched + stretched / self.factor)

    def _pair_that_turns(self, turns: float) -> float:
        return self.dimensions * math.log(self.yarn_context / (2 * math.pi * turns)) / (2 * math.log(self.base))
