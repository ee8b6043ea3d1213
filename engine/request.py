"""What a caller asks for and gets back, in a cluster or in one process."""

import math
import secrets
from dataclasses import dataclass, field, replace
from typing import Any

from .errors import RequestError

Message = dict[str, Any]  # {"role": ..., "content": ...}, as chat templates take it


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """Applied in llama.cpp's order: penalty, top-k, top-p, min-p, temperature."""

    temperature: float = 0.8  # 0 is greedy
    top_k: int = 40  # 0 keeps every token
    top_p: float = 0.95
    min_p: float = 0.05
    repeat_penalty: float = 1.0
    repeat_window: int = 64  # how many of the latest tokens the penalty sees
    seed: int | None = None

    def __post_init__(self) -> None:
        check_range("temperature", self.temperature, 0, 100)
        check_range("top_k", self.top_k, 0, 2**31 - 1)
        check_range("top_p", self.top_p, 0, 1)
        check_range("min_p", self.min_p, 0, 1)
        check_range("repeat_penalty", self.repeat_penalty, 0.01, 100)
        check_range("repeat_window", self.repeat_window, 0, 2**31 - 1)
        if self.seed is not None:
            check_range("seed", self.seed, -(2**63), 2**63 - 1)

    def seeded(self) -> "Sampling":
        return self if self.seed is not None else replace(self, seed=secrets.randbits(63))


@dataclass(frozen=True)
class StageInfo:
    worker: str
    backend: str
    device: str
    layers: tuple[int, int]  # both ends included


@dataclass(frozen=True, kw_only=True)
class Completion:
    text: str
    tokens: list[int]  # includes the end token, if the model wrote one
    prompt_tokens: list[int]
    finish_reason: str  # "stop" or "length"
    prefill_tokens_per_s: float
    decode_tokens_per_s: float
    stages: list[StageInfo] = field(default_factory=list)
    cached_tokens: int = 0  # of the prompt, which were not computed again


@dataclass(frozen=True)
class Piece:
    """What is new in a streamed answer. The text is always whole characters, and may be empty."""

    text: str
    tokens: list[int]
    completion: Completion | None = None  # on the last piece


def chat_messages(prompt: str, system: str | None = None) -> list[Message]:
    opening = [{"role": "system", "content": system}] if system is not None else []
    return [*opening, {"role": "user", "content": prompt}]


def check_range(name: str, value: float, low: float, high: float) -> None:
    if (isinstance(value, float) and math.isnan(value)) or not low <= value <= high:
        raise RequestError(f"{name} is {value}: use a value from {low} to {high}")


def answer_budget(prompt_length: int, max_tokens: int | None, context: int) -> int:
    """How many tokens an answer may have."""
    if prompt_length == 0:
        raise RequestError("the prompt is empty: give some text to continue")
    if prompt_length >= context:
        raise RequestError(
            f"the prompt has {prompt_length} tokens, but the context holds {context} with the answer: "
            "shorten the prompt or raise the context"
        )
    if max_tokens is None:
        return context - prompt_length
    check_range("max_tokens", max_tokens, 1, 2**31 - 1)
    return min(max_tokens, context - prompt_length)
