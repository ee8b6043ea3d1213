"""Keeps a sequence's tokens within a grammar."""

import time
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from ..arrays import Floats
from ..errors import RequestError
from ..sampling.sampler import Constraint, top_tokens
from .budget import TOO_COSTLY, Budget
from .deep_stack import on_deep_stack
from .lark import first_line
from .thinking_limit import ThinkingBudget, ThinkingLimit

_QUICK_TOKENS = 128
_QUICK_SECONDS = 0.003  # a full mask shares work among tokens, so it wins where each is slow to check
_NO_TEXT = b"\xff<%d>"  # llguidance's mark for a token that no text can match


class _Spellings(SimpleNamespace):
    def __call__(self, text: Any) -> list[int]:
        return []  # asked only for forced text, which our grammars turn off


class TokenTable:
    """A model's vocabulary, as grammars need it. Built once, in some tenths of a second."""

    def __init__(self, token_bytes: Sequence[bytes], end_tokens: Sequence[int]) -> None:
        if not end_tokens:
            raise RequestError("the model has no end token, so a grammar could never finish: leave the grammar out")
        # One-character lexemes (see gbnf.py) take far more parser items per mask than llguidance allows by default.
        items = 1_000_000 + 15 * len(token_bytes)
        self.limits = LLParserLimits(step_max_items=items, step_lexer_fuel=2_000_000, max_items_in_row=10_000)
        self.token_bytes, self.end_tokens = token_bytes, frozenset(end_tokens)
        tokens = [
            data if data and token not in self.end_tokens and data[0] != 0xFF else _NO_TEXT % token
            for token, data in enumerate(token_bytes)
        ]
        spellings = _Spellings(tokens=tokens, eos_token_id=end_tokens[0], bos_token_id=None)
        self.tokenizer = LLTokenizer(TokenizerWrapper(spellings), eos_token=list(end_tokens))


class Matcher:
    def __init__(self, table: TokenTable, grammar: str) -> None:
        self._end_tokens, self._budget = table.end_tokens, Budget()
        self._matcher = on_deep_stack(lambda: LLMatcher(table.tokenizer, grammar, log_level=0, limits=table.limits))

    def mask(self, logits: Floats, needed: int) -> None:
        """Rules out what the grammar forbids. If `needed` is not 0, only that many of the best tokens need survive."""
        # A full mask is slow exactly where the grammar allows most tokens, and there the best few are soon found.
        is_few = 0 < needed <= _QUICK_TOKENS // 2 and len(logits) > _QUICK_TOKENS
        if is_few and (kept := self._best_allowed(logits, needed)):
            values = logits[kept]
            logits.fill(-np.inf)
            logits[kept] = values
            return
        with self._budget.for_mask(len(logits)):
            allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)
        self._check()
        logits[allowed[: len(logits)] == 0] = -np.inf

    def consume(self, token: int) -> None:
        if token not in self._end_tokens:
            with self._budget.for_token():
                self._matcher.consume_token(token)
            self._check()

    def allows(self, token: int) -> bool:
        return self._matcher.is_accepting() if token in self._end_tokens else self._matcher.validate_tokens([token]) > 0

    def _best_allowed(self, logits: Floats, needed: int) -> list[int] | None:
        """None if they are not soon found."""
        kept: list[int] = []
        candidates, deadline = top_tokens(logits, _QUICK_TOKENS).tolist(), time.perf_counter() + _QUICK_SECONDS
        with self._budget.spending():
            for token in candidates:
                if self.allows(token):
                    kept.append(token)
                if len(kept) == needed or time.perf_counter() > deadline:
                    break
        return kept if len(kept) == needed else None

    def _check(self) -> None:
        if not self._matcher.is_error():
            return
        problem = first_line(self._matcher.get_error())
        if "items" in problem:  # one of the table's limits
            raise RequestError(TOO_COSTLY)
        raise RequestError(f"the grammar could not go on ({problem}): simplify it")


def constraint_of(table: TokenTable, grammar: str, budget: ThinkingBudget | None) -> Constraint | None:
    matcher = Matcher(table, grammar) if grammar else None
    return ThinkingLimit(budget, table.token_bytes, matcher) if budget else matcher
