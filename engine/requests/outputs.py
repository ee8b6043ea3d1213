"""What a caller gets back."""

from dataclasses import dataclass, field
from typing import Any

from ..sampling.params import Scores


@dataclass(frozen=True)
class StageInfo:
    worker: str
    backend: str
    device: str
    layers: tuple[int, int]  # both ends included


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True, kw_only=True)
class Completion:
    text: str
    tokens: list[int]  # includes the end token, if the model wrote one
    prompt_tokens: list[int]
    finish_reason: str  # "stop", "length" or "tool_calls"
    prefill_tokens_per_s: float
    decode_tokens_per_s: float
    stages: list[StageInfo] = field(default_factory=list)
    cached_tokens: int = 0  # of the prompt, which were not computed again
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[Scores] = field(default_factory=list)  # one per token, if asked for


@dataclass
class Piece:
    """What is new in a streamed answer. The text is always whole characters, and may be empty."""

    text: str = ""
    tokens: list[int] = field(default_factory=list)
    completion: Completion | None = None  # on a choice's last piece
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    logprobs: list[Scores] = field(default_factory=list)
    index: int = 0  # which of the n choices

    def extend(self, other: "Piece") -> None:
        self.text += other.text
        self.tokens += other.tokens
        self.reasoning += other.reasoning
        self.tool_calls += other.tool_calls
        self.logprobs += other.logprobs

    def completed(self, **facts: Any) -> Completion:
        """This piece as a whole answer, with the rest of a `Completion`'s fields."""
        parts = {name: getattr(self, name) for name in ("text", "tokens", "reasoning", "tool_calls", "logprobs")}
        return Completion(**parts, **facts)
