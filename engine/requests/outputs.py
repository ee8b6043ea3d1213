"""What a caller gets back."""

from dataclasses import dataclass, field, replace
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


@dataclass(frozen=True)
class CallDelta:
    """More of a call that is being written. Those with one id add up to its arguments."""

    id: str
    name: str
    arguments: str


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
    reasoning_tokens: int = 0
    stop_string: str | None = None  # the one that ended it
    dropped_messages: int = 0  # the oldest ones, for which the context had no room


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
    call_deltas: list[CallDelta] = field(default_factory=list)  # `tool_calls` has each call once it is whole
    cut_call: str = ""  # the end of `text`, if that is a call which was cut short
    prompt_logprobs: list[Scores] = field(default_factory=list)  # on a choice's first piece, from the second token on

    @property
    def written_bytes(self) -> int:
        texts = self.text, self.reasoning, *(delta.arguments for delta in self.call_deltas)
        return sum(len(text.encode()) for text in texts)

    def add_call_delta(self, delta: CallDelta) -> None:
        if self.call_deltas and self.call_deltas[-1].id == delta.id:
            delta = replace(delta, arguments=self.call_deltas.pop().arguments + delta.arguments)
        self.call_deltas.append(delta)

    def extend(self, other: "Piece") -> None:
        self.text += other.text
        self.tokens += other.tokens
        self.reasoning += other.reasoning
        self.tool_calls += other.tool_calls
        self.logprobs += other.logprobs
        self.call_deltas += other.call_deltas
        self.cut_call += other.cut_call
        self.prompt_logprobs += other.prompt_logprobs

    def completed(self, **facts: Any) -> Completion:
        """This piece as a whole answer, with the rest of a `Completion`'s fields."""
        names = "text", "tokens", "reasoning", "tool_calls", "logprobs"
        return Completion(**{name: getattr(self, name) for name in names}, **facts)
