"""Sampling parameters. Clients import this, so it needs no NumPy."""

import math
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from ..errors import RequestError

MAX_LOGPROBS = 20
MAX_INT = 2**31 - 1
WHOLE_CONTEXT = MAX_INT  # as a `repeat_window`


class _UnsetFloat(float):
    """A built-in default. Its type tells it from an equal value that a caller chose, and outlasts copying."""


class _UnsetInt(int):
    """Likewise."""


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Applied in llama.cpp's order: bias, penalties, grammar, top-k, top-p, min-p, temperature.

    A field that is left unset takes the model's own default, and the one below if the model has none.
    """

    temperature: float = _UnsetFloat(0.8)  # 0 is greedy
    top_k: int = _UnsetInt(40)  # 0 keeps every token
    top_p: float = _UnsetFloat(0.95)
    min_p: float = _UnsetFloat(0.05)
    repeat_penalty: float = _UnsetFloat(1.0)
    repeat_window: int = _UnsetInt(64)  # how many of the latest tokens that penalty sees
    seed: int | None = None
    presence_penalty: float = _UnsetFloat(0.0)  # these two count the answer's tokens only, as OpenAI's do
    frequency_penalty: float = _UnsetFloat(0.0)
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # report each token's log-probability, with this many of the likeliest

    def __post_init__(self) -> None:
        check_range("temperature", self.temperature, 0, 100)
        check_range("top_k", self.top_k, 0, MAX_INT)
        check_range("top_p", self.top_p, 0, 1)
        check_range("min_p", self.min_p, 0, 1)
        check_range("repeat_penalty", self.repeat_penalty, 0.01, 100)
        check_range("repeat_window", self.repeat_window, 0, MAX_INT)
        check_range("seed", self.seed or 0, -(2**63), 2**63 - 1)
        check_range("presence_penalty", self.presence_penalty, -2, 2)
        check_range("frequency_penalty", self.frequency_penalty, -2, 2)
        check_range("the number of logprobs", self.logprobs or 0, 0, MAX_LOGPROBS)
        if biases := self.logit_bias.values():  # there may be one for every token
            for bias in min(biases), max(biases), 0 * sum(biases):  # the last is NaN if any is
                check_range("a logit_bias", bias, -100, 100)

    @classmethod
    def of(cls, **settings: Any) -> "Sampling":
        """None leaves a field unset."""
        return cls(**{name: value for name, value in settings.items() if value is not None})

    def chosen(self) -> dict[str, Any]:
        """The fields, but for those that are left to the model."""
        return {name: value for name, value in vars(self).items() if not isinstance(value, _UnsetFloat | _UnsetInt)}

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Sampling":
        chosen = {name: value for name, value in self.chosen().items() if value is not None}
        return Sampling(**{**defaults, **chosen}) if defaults else self

    def seeded(self, choice: int = 0) -> "Sampling":
        """With a definite seed, which differs for each of a request's choices."""
        return replace(self, seed=secrets.randbits(63) if self.seed is None else self.seed ^ choice << 48)


def check_range(name: str, value: float, low: float, high: float) -> None:
    if (isinstance(value, float) and math.isnan(value)) or not low <= value <= high:
        raise RequestError(f"{name} is {value}: use a value from {low} to {high}")


class Scores(NamedTuple):
    """Log-probabilities at one position, from the model's own logits: before bias, penalties and grammar."""

    logprob: float  # of the token that was drawn
    top: Sequence[tuple[int, float]]  # the likeliest tokens, best first
