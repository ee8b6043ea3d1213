"""N-gram drafts (prompt lookup): proposes that a text goes on as it did when its latest tokens last occurred."""

from collections import defaultdict
from weakref import WeakKeyDictionary

from ...engine.scheduling.sequence import Sequence
from .cost_model import MAX_DRAFT_TOKENS, AcceptanceRate, CostModel

_KEY_TOKENS = 2
_RUNS = 12  # matches this long, or longer, are equally good


class _Match:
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
    """Its drafts cost nothing, so it scores them against the answer even while none are sent."""

    def __init__(self, costs: CostModel) -> None:
        self._costs = costs
        # By tenant, then by the length of the match.
        self._rates: defaultdict[str, list[AcceptanceRate]] = defaultdict(
            lambda: [AcceptanceRate(n / (n + 2)) for n in range(_RUNS + 1)]
        )
        self._matches: WeakKeyDictionary[Sequence, _Match] = WeakKeyDictionary()

    def would_draft(self, sequence: Sequence, streams: int) -> int:
        match, tokens = self._matches.setdefault(sequence, _Match()), sequence.tokens
        rates = self._rates[sequence.tenant]
        while match.seen < len(tokens):
            run, is_answer = match.run, match.seen >= sequence.prompt_length
            was_right = match.advance(tokens)
            if run and is_answer:
                rates[min(run, _RUNS)].record(was_right)
        chances = (rates[min(run, _RUNS)].value for run in range(match.run, match.run + MAX_DRAFT_TOKENS))
        return self._costs.best_count(chances, streams) if match.run else 0

    def draft(self, sequence: Sequence, streams: int) -> list[int] | None:
        count, source = self.would_draft(sequence, streams), self._matches[sequence].source
        passage = sequence.tokens[source : source + count]
        return (passage * count)[:count]  # a short one is a loop
