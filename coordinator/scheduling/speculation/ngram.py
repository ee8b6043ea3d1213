"""Guesses that a text goes on as it did when its latest tokens last occurred."""

from collections import defaultdict
from weakref import WeakKeyDictionary

from ..sequence import Sequence
from .cost_model import MAX_GUESSES, Economy, Odds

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
        # By tenant, then by the length of the match.
        self._odds: defaultdict[str, list[Odds]] = defaultdict(lambda: [Odds(n / (n + 2)) for n in range(_RUNS + 1)])
        self._echoes: WeakKeyDictionary[Sequence, _Echo] = WeakKeyDictionary()

    def would_draft(self, sequence: Sequence, streams: int) -> int:
        echo, tokens = self._echoes.setdefault(sequence, _Echo()), sequence.tokens
        odds = self._odds[sequence.tenant]
        while echo.seen < len(tokens):
            run, is_answer = echo.run, echo.seen >= sequence.prompt_length
            was_right = echo.advance(tokens)
            if run and is_answer:
                odds[min(run, _RUNS)].record(was_right)
        chances = (odds[min(run, _RUNS)].value for run in range(echo.run, echo.run + MAX_GUESSES))
        return self._economy.best_count(chances, streams) if echo.run else 0

    def draft(self, sequence: Sequence, streams: int) -> list[int] | None:
        count, source = self.would_draft(sequence, streams), self._echoes[sequence].source
        passage = sequence.tokens[source : source + count]
        return (passage * count)[:count]  # a short one is a loop
