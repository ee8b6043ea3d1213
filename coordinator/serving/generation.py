"""A request, from the moment it is accepted until its answers have been read."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Sequence, Sized

from ...engine.prepare import Prepared
from ...engine.requests.outputs import Piece
from ...engine.requests.resume import Received
from ...engine.sampling.params import Scores
from ...engine.sampling.sampler import LogitBias
from .counters import Traffic
from .packed_scores import packed
from .served import ServedSequence

# Writing a piece costs ten times what a token does. So beyond a few answers at once, each gets its tokens several at a
# time, and the pieces of all together stay within this rate.
_UNHURRIED, _PIECES_A_SECOND = 8, 2500


class Generation(ServedSequence):
    """One choice of one prompt."""

    def __init__(
        self,
        prepared: Prepared,
        received: Received,
        index: int,
        on_news: Callable[[], None],
        traffic: Traffic,
        tenant: str,
        crowd: Sized,
    ) -> None:
        self.sampling = prepared.request.sampling.seeded(index)  # fixed here, so that a replay draws the same numbers
        self.grammar, self.logit_bias = prepared.grammar, LogitBias.of(self.sampling.logit_bias)
        self.thinking, self.answer = prepared.thinking, prepared.new_answer()
        super().__init__(prepared.new_sequence(self.sampling), on_news, traffic)
        if received.tokens:  # from here on, it is as after a new plan
            self.answer.resume(received)
            self.sequence.tokens += received.tokens
        self.sequence.adapter = prepared.model.adapter_number(prepared.request.model)
        self.sequence.tenant = tenant
        self.sequence.options_bytes = len(self.grammar.encode()) + sum(array.nbytes for array in self.logit_bias)
        self._wanted_tokens, self._unread = prepared.budget, Piece(index=index)
        self._waits_since, self._has_begun = time.monotonic(), False
        self._crowd, self._next_news = crowd, 0.0

    @property
    def is_over(self) -> bool:
        return self.error is not None or self.answer.finish_reason is not None

    def add(self, token: int, scores: Scores | None) -> None:
        self.suspicion = 0
        self._count_token()
        self._unread.extend(self.answer.add(token, scores and packed(scores)))
        if self.answer.finish_reason:
            self._unread.completion = self.answer.completion(self.stages, self.sequence.reused or 0)
        if self.answer.finish_reason or self._waits_since >= self._next_news:
            self._next_news = self._waits_since + (len(self._crowd) - _UNHURRIED) / _PIECES_A_SECOND
            self._on_news()

    def score(self, position: int, rows: list[Scores]) -> None:
        """Of the prompt's tokens after `position`. A replay sends them again."""
        kept = (packed(Scores(row.logprob, row.top[: self.sampling.logprobs or 0])) for row in rows)
        self.answer.prompt_scores[position : position + len(rows)] = kept

    def confine(self, context: int) -> bool:
        self.sequence.max_length = min(self.wanted_length, context)
        self.answer.budget = min(self._wanted_tokens, self.sequence.max_length - self.prompt_length)
        return len(self.sequence.tokens) < context

    def take_unread(self) -> Piece:
        piece, self._unread = self._unread, Piece(index=self._unread.index)
        return piece

    def _count_token(self) -> None:
        now = time.monotonic()
        if not self._has_begun:
            self.count_prompt()
        (self._traffic.later if self._has_begun else self._traffic.first).add(now - self._waits_since)
        self._waits_since, self._has_begun = now, True


class Reply:
    """All the choices of a request."""

    def __init__(
        self, prompts: Sequence[Prepared], traffic: Traffic | None = None, tenant: str = "", crowd: Sized = ()
    ) -> None:
        """`crowd` has all the answers that the model is writing."""
        self.on_finish: Callable[[], None] = lambda: None  # of a choice
        self._has_news, traffic = asyncio.Event(), traffic or Traffic()
        self.checkpoint = prompts[0].checkpoint
        choices = [(prepared, received) for prepared in prompts for received in prepared.received]
        self.generations = [
            Generation(prepared, received, index, self._has_news.set, traffic, tenant, crowd)
            for index, (prepared, received) in enumerate(choices)
            if not received.is_finished
        ]

    async def pieces(self) -> AsyncIterator[Piece]:
        """A slow reader gets fewer and longer pieces, and holds up nobody."""
        unfinished = len(self.generations)
        while unfinished:
            await self._has_news.wait()
            self._has_news.clear()
            for generation in self.generations:
                error, piece = generation.error, generation.take_unread()
                if piece.completion:
                    unfinished -= 1
                    self.on_finish()
                if piece.tokens or piece.completion:
                    yield piece
                if error:
                    raise error
