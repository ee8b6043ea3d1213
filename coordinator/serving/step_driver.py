"""A pipeline's main loop: sends the scheduler's steps, and gives the tokens that come back to their answers."""

import math
import operator
import time
from collections.abc import Collection
from itertools import accumulate

import numpy as np

from ...engine.errors import BackendError, RequestError
from ...engine.features import NO_DRAFT
from ...engine.graph.batch import NO_TOKEN, Purpose
from ...engine.loaded_model import LoadedModel
from ...engine.models.draft_head import usable_draft_head
from ...engine.sampling.params import Scores
from ...engine.scheduling.scheduler import PipelineShape, Scheduler
from ...engine.scheduling.sequence import ScheduledStep, Sequence
from ...proto import worker_pb2 as pb
from ...proto.convert import unpack_scores
from ..fleet.member import Member
from ..speculation.draft_head import HeadDrafter
from ..speculation.draft_model import ModelDrafter
from ..speculation.head_cache import HeadCache
from ..speculation.ngram import NgramDrafter
from ..speculation.speculator import Speculator, Timing
from .generation import Generation
from .served import PooledText, ServedSequence
from .wire import step_message


class StepDriver:
    def __init__(
        self,
        model: LoadedModel,
        shape: PipelineShape,
        keeps_prefixes: bool,
        stages: list[tuple[Member, pb.StageAddress]],
    ) -> None:
        self.served: dict[Sequence, ServedSequence] = {}
        self.is_closed = False
        self.busy_seconds = [0.0] * len(stages)
        self.sampling_seconds = self.scheduling_seconds = 0.0
        self.row_seconds = math.inf  # the least that the slowest stage has taken for a row
        self._model, self._stages = model, stages
        # By step: when its present iteration began, and whether that is a later one than the first.
        self._sent_at: dict[int, tuple[float, bool]] = {}
        self._speculator = self._new_speculator()
        self._head: HeadDrafter | None = None
        self.scheduler = Scheduler(shape, keeps_prefixes, self._speculator)

    def use_draft_head(self) -> None:
        """The last stage has loaded it."""
        if self._speculator and (head := usable_draft_head(self._model.family)):
            cache = HeadCache(self.scheduler.limits, {cache.group for cache in head.draft.caches})
            self._speculator.head = self._head = HeadDrafter(cache if head.has_cache else None)

    def add(self, served: ServedSequence) -> None:
        """A prompt leaves at once, so that the next can share its pages. Texts to pool wait for `send_steps`."""
        self.served[served.sequence] = served
        self.scheduler.add(served.sequence)
        if isinstance(served, Generation):
            self.send_steps()

    def remove(self, served: ServedSequence) -> None:
        if self.served.pop(served.sequence, None):
            self.scheduler.finish(served.sequence)
            self.send_steps()

    def in_flight(self, step_id: int | None = None, sequence_ids: Collection[int] = ()) -> list[ServedSequence]:
        """Those in any step, or in that one, and perhaps only those with these ids."""
        steps = (step for step in self.scheduler.in_flight.values() if step_id in (None, step.id))
        members = {one: None for step in steps for one in step.members if not sequence_ids or one.id in sequence_ids}
        return [self.served[sequence] for sequence in members if sequence in self.served]

    def take_result(self, result: pb.StepResult) -> bool:
        """Returns False if it makes no sense."""
        started, step = time.perf_counter(), self.scheduler.in_flight.get(result.step)
        if step is None or not self._is_sound(result, step):
            return False
        self._record_times(result, step, started)
        (self._take_rows if step.chunks[0].purpose == Purpose.POOL else self._take_tokens)(result, step)
        self.send_steps()
        self.scheduling_seconds += time.perf_counter() - started
        return True

    def send_steps(self) -> None:
        (first, first_address), (last, last_address) = self._stages[0], self._stages[-1]
        while not self.is_closed and (step := self.scheduler.next_step()):
            self._sent_at[step.id] = time.perf_counter(), False
            if self._head:
                self._head.note_sent(step)
            starting = map(self._generation, step.begin_sampling)
            first.send(pb.WorkerOrder(step=step_message(first_address, step, starting, min(self.scheduler.in_flight))))
        for step_id in self.scheduler.steps_to_end_early():
            last.send(pb.WorkerOrder(end_iterations=pb.EndIterations(address=last_address, step=step_id)))

    def _take_rows(self, result: pb.StepResult, step: ScheduledStep) -> None:
        rows = np.frombuffer(result.pooled, np.float32).reshape(-1, self._model.family.result.width)
        for sequence, row in zip(self.scheduler.complete_pooled(step.id), rows, strict=True):
            if isinstance(text := self.served.pop(sequence, None), PooledText):
                text.end(row)

    def _take_tokens(self, result: pb.StepResult, step: ScheduledStep) -> None:
        for generation in self.in_flight(step.id, list(result.failures)) if result.failures else ():
            if not generation.is_over:
                failure = result.failures[generation.sequence.id]
                generation.fail((RequestError if failure.blames_request else BackendError)(failure.reason))
                self.scheduler.finish(generation.sequence)

        for sequence, chunk in zip(step.members, step.chunks, strict=True) if result.scored else ():
            if chunk.purpose == Purpose.SCORE and sequence in self.served:
                rows = [Scores(*unpack_scores(scores)) for scores in result.scored[chunk.sequence].rows]
                self._generation(sequence).score(chunk.position, rows)

        def accept(sequence: Sequence, token: int) -> bool:
            generation, scores = self._generation(sequence), result.scores.get(sequence.id)
            if not generation.is_over:
                generation.add(token, Scores(*unpack_scores(scores)) if scores else None)
            return generation.is_over

        self.scheduler.complete(result.step, list(result.tokens), result.is_final, accept)
        for sequence, chunk in zip(step.members, step.chunks, strict=True) if result.drafts else ():
            if self._head and (drafts := result.drafts.get(chunk.sequence)) is not None:
                self._head.take(sequence, list(zip(drafts.tokens, drafts.confidences, strict=True)))

    def _generation(self, sequence: Sequence) -> Generation:
        generation = self.served[sequence]
        assert isinstance(generation, Generation)
        return generation

    def _is_sound(self, result: pb.StepResult, step: ScheduledStep) -> bool:
        tokens, vocabulary = result.tokens, self._model.family.vocabulary
        if len(result.busy_seconds) != len(self._stages):
            return False
        if step.chunks[0].purpose == Purpose.POOL:
            return len(result.pooled) == 4 * len(step.sampled) * self._model.family.result.width
        if len(tokens) != len(step.sampled):
            return False
        if not all(_are_sound(drafts, vocabulary) for drafts in result.drafts.values()):
            return False
        if step.is_void:
            return True
        if step.is_speculative:  # each sequence gets one token at least
            firsts = accumulate((chunk.outputs for chunk in step.chunks[:-1]), initial=0)
            return all(NO_TOKEN <= token < vocabulary for token in tokens) and all(tokens[at] >= 0 for at in firsts)
        if scored := {chunk.sequence: chunk.outputs for chunk in step.chunks if chunk.purpose == Purpose.SCORE}:
            rows = (chunk.purpose == Purpose.SCORE for chunk in step.chunks for _ in range(chunk.outputs))
            return scored == {sequence: len(one.rows) for sequence, one in result.scored.items()} and all(
                token == NO_TOKEN if is_scored else 0 <= token < vocabulary
                for token, is_scored in zip(tokens, rows, strict=True)
            )
        return all(0 <= token < vocabulary for token in tokens)

    def _record_times(self, result: pb.StepResult, step: ScheduledStep, arrived_at: float) -> None:
        seconds = list(map(operator.sub, result.busy_seconds, self.busy_seconds))
        self.busy_seconds = list(result.busy_seconds)
        self.sampling_seconds += result.sampling_seconds
        sent_at, is_iteration = self._sent_at.pop(step.id)
        if not result.is_final:
            self._sent_at[step.id] = arrived_at, True
        if step.is_void:  # the last stage has skipped it
            return
        self.row_seconds = min(self.row_seconds, max(seconds) / sum(len(chunk.tokens) for chunk in step.chunks))
        if self._speculator and self.scheduler.drafter:
            drafting = result.draft_seconds / max([1, *(len(drafts.tokens) for drafts in result.drafts.values())])
            timing = Timing(sent_at, arrived_at, sum(seconds) - result.draft_seconds, drafting, is_iteration)
            tokens = sum(token != NO_TOKEN for token in result.tokens)
            self._speculator.record(step, len(self.scheduler.running), timing, tokens, result.is_final)

    def _new_speculator(self) -> Speculator | None:
        model = self._model
        if model.draft:
            return Speculator(model=ModelDrafter(model.draft, self.send_steps))
        return None if model.features.draft == NO_DRAFT or model.family.pooled else Speculator(NgramDrafter())


def _are_sound(drafts: pb.HeadDrafts, vocabulary: int) -> bool:
    pairs = zip(drafts.tokens, drafts.confidences, strict=False)
    return len(drafts.tokens) == len(drafts.confidences) and all(0 <= t < vocabulary and 0 <= c <= 1 for t, c in pairs)
