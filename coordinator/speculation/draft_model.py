"""Draft tokens from a draft model, which runs on a thread of the coordinator's, also while the stages verify."""

import asyncio
import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, WeakSet

from ...engine.errors import LayerlineError
from ...engine.loaded_model import DraftSource
from ...engine.runtime.draft_model import LANES
from ...engine.sampling.drafts import LEAST_CHANCE
from ...engine.scheduling.sequence import Sequence
from .acceptance import Calibration, Offer
from .cost_model import MAX_DRAFT_TOKENS, CostModel

log = logging.getLogger(__name__)


@dataclass(eq=False)
class _Draft:
    """How the draft model goes on from one point of a text. It lasts for as long as the answer agrees."""

    source: Iterator[tuple[int, float]]
    start: int  # the position of the first token in `made`
    made: list[tuple[int, float]] = field(default_factory=list)  # with confidences; the answer has not reached these
    task: asyncio.Task[None] | None = None  # that makes the next


class ModelDrafter:
    def __init__(self, model: DraftSource, on_ready: Callable[[], None]) -> None:
        self._model, self._on_ready = model, on_ready
        self._calibrations: defaultdict[str, Calibration] = defaultdict(Calibration)  # by tenant
        self._has_failed = False
        self._drafts: WeakKeyDictionary[Sequence, _Draft] = WeakKeyDictionary()
        self._lengths: WeakKeyDictionary[Sequence, int] = WeakKeyDictionary()  # when each was last drafted for
        self._beyond: WeakSet[Sequence] = WeakSet()  # the draft model's context or vocabulary
        self._reading: asyncio.Task[None] | None = None

    def usual_rate(self, sequence: Sequence, streams: int) -> float:
        """0 if it cannot draft for this sequence now."""
        is_reading = self._reading and not self._reading.done()
        if streams > LANES or self._has_failed or is_reading or sequence in self._beyond:
            return 0.0
        return self._calibrations[sequence.tenant].overall.value

    def rest(self, tenant: str) -> None:
        """For one plain token."""
        self._calibrations[tenant].overall.forget()

    def has_read(self, sequence: Sequence) -> bool:
        """If not, it begins to. That takes long, and the draft model does one thing at a time: nobody waits for it."""
        if len(sequence.tokens) - self._lengths.get(sequence, -math.inf) <= 2 * MAX_DRAFT_TOKENS:
            return True
        if not self._reading or self._reading.done():
            self._lengths[sequence] = len(sequence.tokens)
            self._reading = asyncio.create_task(self._make(sequence, self._new_draft(sequence), None))
        return False

    def offer(self, sequence: Sequence) -> Offer:
        """What has been made so far."""
        draft, calibration = self._drafts.get(sequence), self._calibrations[sequence.tenant]
        if draft and (answer := sequence.tokens[draft.start :]):
            if calibration.score(draft.made, answer) and len(answer) <= len(draft.made):
                draft.start, draft.made = len(sequence.tokens), draft.made[len(answer) :]
            else:
                del self._drafts[sequence]
                draft = None
        return calibration.offer(draft.made if draft else [])

    def go_on(self, sequence: Sequence, costs: CostModel) -> bool:
        """Has another token made, unless the draft is unlikely to be right as it is. Says whether one is on its way."""
        offer = self.offer(sequence)
        is_long = len(offer.tokens) >= min(MAX_DRAFT_TOKENS, sequence.max_length - len(sequence.tokens) - 1)
        if is_long or math.prod(offer.rates) < LEAST_CHANCE or self._has_failed or sequence in self._beyond:
            return False
        if sequence not in self._drafts:
            self._drafts[sequence] = self._new_draft(sequence)
        draft, self._lengths[sequence] = self._drafts[sequence], len(sequence.tokens)
        draft.task = draft.task or asyncio.create_task(self._make(sequence, draft, costs))
        return True

    def _new_draft(self, sequence: Sequence) -> _Draft:
        tokens = sequence.tokens[:]
        return _Draft(self._model.drafts(tokens, sequence.sampling, sequence.tenant), len(tokens))

    async def _make(self, sequence: Sequence, draft: _Draft, costs: CostModel | None) -> None:
        started = time.perf_counter()
        try:
            if made := await asyncio.to_thread(next, draft.source, None):
                draft.made.append(made)
            else:
                self._beyond.add(sequence)
        except LayerlineError as error:
            log.error("Going on without the draft model: %s", error)
            self._has_failed = True
        if costs:
            costs.record_drafting(time.perf_counter() - started)
        draft.task = None
        self._on_ready()
