"""N-gram drafts (prompt lookup): proposes that a text goes on as it did when its latest tokens last occurred.

There is no index, which a long prompt would have to wait for. One pass over 30,000 tokens takes some microseconds.
"""

from array import array
from collections import defaultdict
from weakref import WeakKeyDictionary

import numpy as np

from ...engine.scheduling.sequence import Sequence
from .acceptance import AcceptanceRate, Offer
from .cost_model import MAX_DRAFT_TOKENS

_SHORTEST, _LONGEST = 2, 12  # of a match; longer ones are no better
_MOST_PLACES = 256  # of the shortest match, that are followed further back


class _Match:
    """Follows an earlier passage for as long as the text repeats it."""

    def __init__(self, tokens: list[int]) -> None:
        self.text = array("i", tokens)
        self.source, self.run = self._search()  # where the next token is expected from, and how many before it match

    def advance(self, token: int) -> bool:
        """Says whether it was the expected one."""
        is_right = bool(self.run) and self.text[self.source] == token
        self.text.append(token)
        self.source, self.run = (self.source + 1, self.run + 1) if is_right else self._search()
        return is_right

    def _search(self) -> tuple[int, int]:
        """The latest of the longest matches."""
        text, found = np.frombuffer(self.text, np.int32), (0, 0)
        places = (text[:-1] == text[-1]).nonzero()[0]  # of a match's last token
        for run in range(_SHORTEST, _LONGEST + 1):
            places = places[places >= run - 1]
            if not len(places) or not len(places := places[text[places - (run - 1)] == text[-run]][-_MOST_PLACES:]):
                break
            found = int(places[-1]) + 1, run
        return found


class NgramDrafter:
    """Its drafts cost nothing, so it scores them against the answer even while none are sent."""

    def __init__(self) -> None:
        # By tenant, then by the length of the match.
        self._rates: defaultdict[str, list[AcceptanceRate]] = defaultdict(
            lambda: [AcceptanceRate(run / (run + 3)) for run in range(_LONGEST + 1)]
        )
        self._matches: WeakKeyDictionary[Sequence, _Match] = WeakKeyDictionary()

    def offer(self, sequence: Sequence) -> Offer:
        tokens, rates = sequence.tokens, self._rates[sequence.tenant]
        match = self._matches.get(sequence)
        if match is None or len(tokens) - len(match.text) > 2 * MAX_DRAFT_TOKENS:  # as after a time of many streams
            match = self._matches[sequence] = _Match(tokens)
        for token in tokens[len(match.text) :]:
            run, was_right = match.run, match.advance(token)
            if run:
                rates[min(run, _LONGEST)].record(was_right)
        if not match.run:
            return Offer([], [])
        passage = tokens[match.source : match.source + MAX_DRAFT_TOKENS]
        runs = range(match.run, match.run + MAX_DRAFT_TOKENS)
        looped = (passage * MAX_DRAFT_TOKENS)[:MAX_DRAFT_TOKENS]  # a short passage is a loop
        return Offer(looped, [rates[min(run, _LONGEST)].value for run in runs])
