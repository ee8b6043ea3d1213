"""One request, from the moment it is accepted until its answer has been read."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..engine.errors import LayerlineError, UnavailableError
from ..engine.request import Completion, Piece, Sampling, StageInfo
from ..engine.text.answer import Answer
from . import scheduler


@dataclass(frozen=True, kw_only=True)
class Request:
    """What every front end turns its own requests into."""

    prompt: str | Sequence[Any]  # text to continue, chat messages, or token ids
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    ignore_end: bool = False


class Generation:
    def __init__(self, request: Request, prompt: list[int], answer: Answer, budget: int) -> None:
        self.sampling = request.sampling.seeded()  # fixed here, so that a replay draws the same numbers
        self.answer = answer
        self.prompt_length = len(prompt)
        self.sequence = scheduler.Sequence(list(prompt), len(prompt) + budget, owner=self)
        self.failures_seen = 0
        self.stages: list[StageInfo] = []
        self._unread_text = ""
        self._read_tokens = 0
        self._error: LayerlineError | None = None
        self._has_news = asyncio.Event()

    def add(self, token: int) -> None:
        self._unread_text += self.answer.add(token)
        self._has_news.set()

    def confine(self, context: int) -> None:
        """A new plan may have a shorter context than the one that the request was accepted under."""
        if self.is_over or self.sequence.max_length <= context:
            return
        if len(self.sequence.tokens) >= context:
            self.fail(UnavailableError(f"the remaining workers hold only {context} tokens of context: add a worker"))
        self.sequence.max_length = context
        self.answer.budget = context - self.prompt_length

    def fail(self, error: LayerlineError) -> None:
        self._error = error
        self._has_news.set()

    @property
    def is_over(self) -> bool:
        return self._error is not None or self.answer.finish_reason is not None

    async def pieces(self) -> AsyncIterator[Piece]:
        """A slow reader gets fewer and longer pieces. The last one carries the completion."""
        while True:
            await self._has_news.wait()
            self._has_news.clear()
            text, tokens = self._unread_text, self.answer.tokens[self._read_tokens :]
            self._unread_text, self._read_tokens = "", len(self.answer.tokens)
            if self.answer.finish_reason:
                yield Piece(text, tokens, self._completion())
                return
            error = self._error
            if tokens:
                yield Piece(text, tokens)
            if error:
                raise error

    def _completion(self) -> Completion:
        return self.answer.completion(self.stages, cached_tokens=self.sequence.reused or 0)
