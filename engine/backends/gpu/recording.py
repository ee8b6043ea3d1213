"""Recorded steps. A GPU backend records a step once for each bucket of batch sizes, and then replays it."""

from abc import ABC, abstractmethod
from contextlib import AbstractContextManager
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from ...arrays import Floats
from ...errors import BackendError
from ...graph.batch import Batch, Limits
from ...graph.ops import Buffer
from ...graph.program import Program
from ...sampling.top_k import TOP_K, TopK
from ...units import round_up

Recording = TypeVar("Recording")


def bucket_size(rows: int) -> int:
    if rows <= 64:
        return rows and 1 << (rows - 1).bit_length()
    return round_up(rows, 64 if rows <= 512 else 128)


class Bucket(NamedTuple):
    """The sizes that a step is recorded for. Rows beyond a step's own hold leftovers, and are ignored."""

    rows: int
    outputs: int

    @classmethod
    def largest(cls, limits: Limits) -> "Bucket":
        return cls(bucket_size(limits.rows), bucket_size(limits.sequences))

    def rows_of(self, buffer: Buffer) -> int:
        return self.outputs if buffer.per_output else self.rows


class Task(NamedTuple):
    """What one recording does."""

    bucket: Bucket
    segment: int
    result: Buffer  # that goes to the host: the segment's own, or the best of its logits
    has_input: bool
    is_prompt: bool = False  # its sequences have many rows each, if the backend tells such steps apart


class RecordingExecutable(ABC, Generic[Recording]):
    def __init__(self, program: Program) -> None:
        self.program, self.is_closed = program, False
        self.recordings: dict[Task, Recording] = {}

    @abstractmethod
    def on_device(self) -> AbstractContextManager[object]:
        """Makes the device current, and turns its errors into ours."""

    @abstractmethod
    def record(self, task: Task) -> Recording: ...

    @abstractmethod
    def replay(self, recording: Recording, task: Task, batch: Batch, hidden: Floats | None, rows: int) -> Floats:
        """Gives the first `rows` of the task's result. The first segment uploads the step, and copies pages."""

    @abstractmethod
    def read_logits(self, row: int) -> Floats:
        """Of the latest step."""

    @abstractmethod
    def release(self) -> None:
        """Gives the device's memory back."""

    def run(self, batch: Batch, hidden: Floats | None, segment: int = 0) -> Floats:
        return self._step(batch, hidden, segment, self.program.segments[segment].result)

    def run_top_k(self, batch: Batch, hidden: Floats | None) -> TopK:
        def whole_row(row: int) -> Floats:
            with self.on_device():
                return self.read_logits(row)

        return TopK(self._step(batch, hidden, 0, TOP_K).view(np.int32), whole_row)

    def record_single_rows(self) -> None:
        """That uploads every weight, so that serving starts with none missing."""
        for index, segment in enumerate(self.program.segments):
            self.recording_of(Task(Bucket(1, int(segment.gives_logits)), index, segment.result, bool(segment.input)))

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self.recordings.clear()
            self.release()

    def is_prompt(self, batch: Batch) -> bool:
        return False

    def task_for(self, batch: Batch, hidden: Floats | None, segment: int, result: Buffer) -> Task:
        if self.is_closed:
            raise BackendError("the model was closed: load it again")
        bucket = Bucket(bucket_size(batch.rows), bucket_size(len(batch.output_rows)) if result.per_output else 0)
        return Task(bucket, segment, result, hidden is not None, self.is_prompt(batch))

    def _step(self, batch: Batch, hidden: Floats | None, segment: int, result: Buffer) -> Floats:
        task, rows = (
            self.task_for(batch, hidden, segment, result),
            len(batch.output_rows) if result.per_output else batch.rows,
        )
        with self.on_device():
            return self.replay(self.recording_of(task), task, batch, hidden, rows)

    def recording_of(self, task: Task) -> Recording:
        if task not in self.recordings:
            self.recordings[task] = self.record(task)
        return self.recordings[task]
