"""A sequence that is served: it outlives plans, and may be blamed for a stage's failure."""

from abc import ABC, abstractmethod
from collections.abc import Callable

from ...engine.arrays import Floats
from ...engine.errors import LayerlineError
from ...engine.requests.outputs import StageInfo
from ...engine.scheduling.sequence import Sequence
from .counters import Traffic


class ServedSequence(ABC):
    def __init__(self, sequence: Sequence, on_news: Callable[[], None], traffic: Traffic) -> None:
        self.sequence, self.prompt_length, self.wanted_length = sequence, sequence.prompt_length, sequence.max_length
        self.suspicion = 0  # from stages that have failed on it since its latest token
        self.stages: list[StageInfo] = []
        self.error: LayerlineError | None = None
        self._on_news, self._traffic, self._counted_prompt = on_news, traffic, 0

    @property
    @abstractmethod
    def is_over(self) -> bool: ...

    @abstractmethod
    def confine(self, context: int) -> bool:
        """Fits it to a plan's context, which may be shorter than the first. False if it is too long already."""

    def fail(self, error: LayerlineError) -> None:
        self.error = error
        self._on_news()

    def count_prompt(self) -> None:
        """Adds to the traffic what has been sent of the prompt since the last call."""
        computed = min(self.sequence.sent, self.prompt_length) - (self.sequence.reused or 0)
        if computed > self._counted_prompt:
            self._traffic.prompt_tokens += computed - self._counted_prompt
            self._counted_prompt = computed


class PooledText(ServedSequence):
    """One text of a request for embeddings or scores."""

    row: Floats | None = None

    @property
    def is_over(self) -> bool:
        return self.error is not None or self.row is not None

    def confine(self, context: int) -> bool:
        return self.prompt_length <= context

    def end(self, row: Floats) -> None:
        self.row = row
        self.count_prompt()
        self._on_news()
