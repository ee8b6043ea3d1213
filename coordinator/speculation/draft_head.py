"""Draft tokens from the model's own head, which the last stage sends with its results."""

from collections import Counter, defaultdict
from weakref import WeakKeyDictionary, WeakSet

from ...engine.scheduling.sequence import ScheduledStep, Sequence
from .acceptance import Calibration, Offer
from .head_cache import HeadCache


class HeadDrafter:
    def __init__(self, cache: HeadCache | None) -> None:
        """With no `cache`, the head has none of its own."""
        self._cache = cache
        self._calibrations: defaultdict[str, Calibration] = defaultdict(Calibration)  # by tenant
        self._rested: Counter[str] = Counter()  # by tenant: plain tokens since its latest prompt
        # The position of each sequence's first draft token, and those tokens with their confidences.
        self._drafts: WeakKeyDictionary[Sequence, tuple[int, list[tuple[int, float]]]] = WeakKeyDictionary()
        self._barred: WeakSet[Sequence] = WeakSet()  # their drafts would depend on another tenant's text

    def usual_rate(self, sequence: Sequence) -> float:
        return self._calibrations[sequence.tenant].overall.value * (sequence not in self._barred)

    def rest(self, tenant: str) -> None:
        """For one plain token."""
        self._rested[tenant] += 1

    def begin_prompt(self, tenant: str) -> None:
        """A head that has stopped paying gets its next try here. Within an answer its cache would be stale."""
        self._calibrations[tenant].overall.forget(self._rested.pop(tenant, 0))

    def note_sent(self, step: ScheduledStep) -> None:
        if self._cache:
            self._barred.update(self._cache.apply(step))

    def take(self, sequence: Sequence, drafts: list[tuple[int, float]]) -> None:
        """After a step in which the head ran, once the sequence has its new tokens."""
        if earlier := self._drafts.pop(sequence, None):
            self._calibrations[sequence.tenant].score(earlier[1], sequence.tokens[earlier[0] :])
        if not drafts:
            self._calibrations[sequence.tenant].overall.record(False)
        elif sequence not in self._barred:
            self._drafts[sequence] = len(sequence.tokens), drafts

    def offer(self, sequence: Sequence) -> Offer:
        start, drafts = self._drafts.get(sequence, (0, []))
        return self._calibrations[sequence.tenant].offer(drafts if start == len(sequence.tokens) else [])
