"""Guesses that a text goes on as it did when its latest tokens last occurred."""

from collections.abc import Iterator
from weakref import WeakKeyDictionary

from ..steps import Sequence
from .economy import Economy, Odds

_KEY_TOKENS = 2
_RUNS = 12  # matches this long, or longer, are equally good


class _Echo:
    """Follows an earlier passage for as long as the text repeats it."""

    def __init__(self) -> None:
        self.seen = _KEY_TOKENS
        self.source = self.run = 0  # where the next token is expected from, and how many before it match
        self._after: dict[tuple[int, ...], int] = {}

    def advance(self, tokens: list[int]) -> bool:
        """Takes in one more token, and says whether it was the expected one."""
        token, at = tokens[self.seen], self.seen
        is_right = bool(self.run) and tokens[self.source] == token
        self._after[tuple(tokens[at - _KEY_TOKENS : at])] = at
        self.seen, self.source, self.run = at + 1, self.source + 1, self.run + 1
        if not is_right:
            self.source, self.run = self._after.get(tuple(tokens[at + 1 - _KEY_TOKENS : at + 1]), 0), 0
            while self.run < min(_RUNS, self.source) and tokens[self.source - 1 - self.run] == tokens[at - self.run]:
                self.run += 1
        return is_right


class NgramDrafter:
    """Its guesses cost nothing, so it scores them against the answer even while none are sent."""

    def __init__(self, economy: Economy) -> None:
        self._economy = economy
        self._odds = [Odds(run / (run + 2)) for run in range(_RUNS + 1)]  # by the length of the match
        self._echoes: WeakKeyDictionary[Sequence, _Echo] = WeakKeyDictionary()

    def would_guess(self, sequence: Sequence, streams: int) -> int:
        echo, tokens = self._echoes.setdefault(sequence, _Echo()), sequence.tokens
        while echo.seen < len(tokens):
            run, is_answer = echo.run, echo.seen >= sequence.owner.prompt_length
            was_right = echo.advance(tokens)
            if run and is_answer:
                self._odds[min(run, _RUNS)].record(was_right)
        return self._economy.best_count(self._odds_from(echo.run), streams) if echo.run else 0

    def guess(self, sequence: Sequence, streams: int) -> list[int] | None:
        count, source = self.would_guess(sequence, streams), self._echoes[sequence].source
        passage = sequence.tokens[source : source + count]
        return (passage * count)[:count]  # a short one is a loop

    def _odds_from(self, run: int) -> Iterator[float]:
        while True:
            yield self._odds[min(run, _RUNS)].value
            run += 1
