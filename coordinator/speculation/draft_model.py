"""Draft tokens from a draft model, which runs on a thread of the coordinator's."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import repeat
from weakref import WeakKeyDictionary, WeakSet

from ...engine.errors import LayerlineError
from ...engine.loaded_model import DraftSource
from ...engine.runtime.draft_model import LANES
from ...engine.scheduling.sequence import Sequence
from .cost_model import AcceptanceRate, CostModel

log = logging.getLogger(__name__)


class ModelDrafter:
    def __init__(self, model: DraftSource, costs: CostModel, on_ready: Callable[[], None]) -> None:
        self._model, self._costs, self._on_ready = model, costs, on_ready
        self._rates: defaultdict[str, AcceptanceRate] = defaultdict(lambda: AcceptanceRate(0.75))  # by tenant
        self._has_failed = False
        self._read: WeakSet[Sequence] = WeakSet()  # whose prompts the draft model has been given
        self._reading: asyncio.Task[list[int]] | None = None
        # How long the text was, and the draft tokens for what follows, once they are made.
        self._latest: WeakKeyDictionary[Sequence, tuple[int, asyncio.Task[list[int]]]] = WeakKeyDictionary()

    def would_draft(self, sequence: Sequence, streams: int) -> int:
        rates = self._rates[sequence.tenant]
        rates.forget()
        length, task = self._latest.get(sequence, (0, None))
        if streams > LANES or self._has_failed or (task and task.done() and not task.result()):
            return 0
        if task and task.done() and length < len(sequence.tokens):
            del self._latest[sequence]
            for draft, token in zip(task.result(), sequence.tokens[length:], strict=False):
                rates.record(draft == token)
                if draft != token:
                    break
        count = self._costs.best_count(repeat(rates.value), streams)
        # Reading a prompt takes long, and the draft model does one thing at a time: nobody waits for it meanwhile.
        if self._reading and not self._reading.done():
            return 0
        if count and sequence not in self._read:
            self._read.add(sequence)
            self._reading = asyncio.create_task(self._make(sequence, 1, is_timed=False))
            return 0
        return count

    def draft(self, sequence: Sequence, streams: int) -> list[int] | None:
        length, task = self._latest.get(sequence, (0, None))
        if task and length == len(sequence.tokens):
            return task.result() if task.done() else None
        if not (count := self.would_draft(sequence, streams)):
            return []
        task = asyncio.create_task(self._make(sequence, count))
        task.add_done_callback(lambda task: task.cancelled() or self._on_ready())
        self._latest[sequence] = len(sequence.tokens), task
        return None

    async def _make(self, sequence: Sequence, count: int, is_timed: bool = True) -> list[int]:
        started = time.perf_counter()
        try:
            drafts = await asyncio.to_thread(
                self._model.draft, sequence.tokens[:], sequence.sampling, count, sequence.tenant
            )
        except LayerlineError as error:
            log.error("Going on without the draft model: %s", error)
            self._has_failed = True
            return []
        if drafts and is_timed:
            self._costs.record_drafting((time.perf_counter() - started) / count)
        return drafts
