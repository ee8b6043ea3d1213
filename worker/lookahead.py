"""A step that laps the ring alone comes back one position further on. Its stage gets ready for that meanwhile."""

from contextlib import suppress
from dataclasses import replace
from operator import attrgetter

import numpy as np

from ..engine.batch import Batch
from ..engine.errors import RequestError
from ..engine.stage import Stage
from ..proto import worker_pb2 as pb
from . import messages

# All that `messages.batch_of` reads, but for the tokens.
_layout_of = attrgetter(
    "sequences", "counts", "positions", "outputs", "page_table", "copies", "states", "state_copies", "adapters"
)


class Lookahead:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._latest: tuple[pb.Step, Batch] | None = None
        self._expected: tuple[tuple[bytes, ...], Batch] | None = None
        self._is_alone = False

    def batch_of(self, step: pb.Step) -> Batch:
        (layout, batch), self._expected = self._expected or ((), None), None
        if batch and layout == _layout_of(step) and len(step.tokens) == batch.tokens.nbytes:
            batch.tokens.data.cast("B")[:] = step.tokens
        else:
            batch = messages.batch_of(step)
        self._is_alone = self._latest is not None and self._latest[0].id == step.id
        self._latest = step, batch
        return batch

    def prepare(self) -> None:
        """For the lap after the latest. Any other step may come instead."""
        if self._latest and self._is_alone and self._latest[0].laps > 1:
            step, batch = self._latest
            following = messages.next_lap(step, batch, [0] * len(batch.counts))
            with suppress(RequestError):
                batch = replace(messages.batch_of(following), tokens=np.zeros(len(batch.counts), np.int32))
                self._stage.expect(batch)
                self._expected = _layout_of(following), batch
