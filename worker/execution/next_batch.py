"""Multi-step decode: a step that has the pipeline to itself comes back one position further on.

While its stage waits, it decodes and checks that next batch, so that only the tokens are left to fill in.
"""

from contextlib import suppress

from ...engine.errors import RequestError
from ...engine.graph.batch import Batch
from ...engine.runtime.stage import Stage
from ...proto import worker_pb2 as pb


class NextBatch:
    def __init__(self, stage: Stage) -> None:
        self._stage = stage
        self._latest: tuple[pb.Step, Batch] | None = None
        self._expected: tuple[bytes, Batch] | None = None  # with its encoding, up to the tokens
        self._is_alone = False

    def batch_of(self, step: pb.Step) -> Batch:
        (start, batch), self._expected, data = self._expected or (b"", None), None, step.batch
        if batch and data.startswith(start) and len(data) == len(start) + batch.tokens.nbytes:
            batch.tokens.data.cast("B")[:] = data[len(start) :]
        else:
            batch = Batch.decode(data)
        self._is_alone = self._latest is not None and self._latest[0].id == step.id
        self._latest = step, batch
        return batch

    def prepare(self) -> None:
        """For the iteration after the latest. Any other step may come instead."""
        if self._latest and self._is_alone and self._latest[0].iterations > 1:
            batch = self._latest[1].followed_by([0] * len(self._latest[1].counts))
            with suppress(RequestError):
                self._stage.expect(batch)
                self._expected = batch.encode()[: -batch.tokens.nbytes], batch
