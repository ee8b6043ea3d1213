"""Rotary position embedding: which values pair up, and how fast each pair turns."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .tensors import Tensor, TensorSource, read_floats


def yarn_magnitude(factor: float, slope: float = 0.1) -> float:
    return 1 + slope * math.log(max(factor, 1))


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
    rounds_ramp: bool = True  # YaRN's ramp between those two starts and ends at whole pairs
    long_divisors: Tensor | None = None  # LongRoPE: these serve instead if the context exceeds `original_context`
    temperature: float = 0.0  # queries are multiplied by 1 + temperature * ln(1 + position // original_context)
    original_context: int = 1
    axes: tuple[int, ...] = ()  # M-RoPE: which of its row's three places each pair turns by, instead of the position
    repeats: int = 1  # 2-D RoPE: the pairs form so many runs, each with the speeds of that much shorter a head

    @property
    def magnitude(self) -> float:
        """Multiplies both cosine and sine."""
        return self.attention_factor * (yarn_magnitude(self.factor) if self.yarn_context else 1.0)

    def frequencies(self, source: TensorSource, context: int) -> NDArray[np.float64]:
        """Radians per position, for each pair."""
        pair = np.arange(self.dimensions // 2, dtype=np.float64)
        speed = self.base ** (-2 * (pair * self.repeats % max(1, len(pair))) / self.dimensions)
        if divisors := self.long_divisors if self.long_divisors and context > self.original_context else self.divisors:
            speed /= read_floats(source, divisors)[0]
        if not self.yarn_context:
            return speed / self.factor
        low, high = self._pair_that_turns(self.beta_fast), self._pair_that_turns(self.beta_slow)
        if self.rounds_ramp:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(0, low), min(self.dimensions - 1, high)
        stretched = np.clip((pair - low) / max(high - low, 0.001), 0, 1)
        return speed * (1 - stretched + stretched / self.factor)

    def _pair_that_turns(self, turns: float) -> float:
        return self.dimensions * math.log(self.yarn_context / (2 * math.pi * turns)) / (2 * math.log(self.base))


NO_ROPE = Rope(0, 1e4, half_split=False)
