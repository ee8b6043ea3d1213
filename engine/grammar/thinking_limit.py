"""Ends a thought when it has used its budget of tokens."""

import codecs
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..arrays import Floats
from ..sampling.sampler import Constraint


@dataclass(frozen=True)
class ThinkingBudget:
    tokens: int
    opening: str  # empty if the prompt has opened the thought
    closing: str
    closing_tokens: Sequence[int]
    may_reopen: bool = False  # a thought may follow a closing, and shares the budget


class ThinkingLimit:
    """Forces the closing, and otherwise leaves the choice to `inner`. Its state follows from the answer's tokens."""

    def __init__(self, budget: ThinkingBudget, token_bytes: Sequence[bytes], inner: Constraint | None) -> None:
        self._budget, self._token_bytes, self._inner = budget, token_bytes, inner
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._is_thinking, self._may_open = not budget.opening, bool(budget.opening)
        self._text, self._left = "", budget.tokens
        self._forced = list(budget.closing_tokens) if self._is_thinking and not self._left else []

    def mask(self, logits: Floats, needed: int) -> None:
        if self._forced:
            logits.fill(-np.inf)
            logits[self._forced[0]] = 0
        elif self._inner:
            self._inner.mask(logits, needed)

    def consume(self, token: int) -> None:
        budget = self._budget
        if self._inner:
            self._inner.consume(token)
        self._text += self._decoder.decode(self._token_bytes[token])
        del self._forced[:1]
        if self._is_thinking:
            self._left -= 1
            if budget.closing in self._text:
                self._is_thinking, self._may_open, self._text, self._forced = False, budget.may_reopen, "", []
        elif self._may_open:
            self._text = self._text.lstrip()
            self._is_thinking = self._text.startswith(budget.opening)
            self._may_open = budget.opening.startswith(self._text)
        if not self._may_open or self._is_thinking:
            self._text = self._text[-len(budget.closing) :]
        is_within_a_character = bool(self._decoder.getstate()[0])
        if self._is_thinking and self._left <= 0 and not (self._forced or is_within_a_character):
            self._forced = list(budget.closing_tokens)
