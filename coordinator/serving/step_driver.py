"""A pipeline's main loop: sends the scheduler's steps, and gives the tokens that come back to their answers."""

import math
import operator
import time
from collections.abc import Collection
from itertools import accumulate

from ...engine.errors import BackendError, RequestError
from ...engine.features import NGRAM
from ...engine.graph.batch import NO_TOKEN, Purpose
from ...engine.loaded_model import LoadedModel
from ...engine.sampling.params import Scores
from ...engine.scheduling.scheduler import Drafter, PipelineShape, Scheduler
from ...engine.scheduling.sequence import ScheduledStep, Sequence
from ...proto import worker_pb2 as pb
from ...proto.convert import unpack_scores
from ..fleet.member import Member
from ..speculation.cost_model import CostModel
from ..speculation.draft_model import ModelDrafter
from ..speculation.ngram import NgramDrafter
from .generation import Generation
from .wire import step_message


class StepDriver:
    def __init__(
        self,
        model: LoadedModel,
        shape: PipelineShape,
        keeps_prefixes: bool,
        stages: list[tuple[Member, pb.StageAddress]],
    ) -> None:
        self.generations: dict[Sequence, Generation] = {}
        self.is_closed = False
        self.busy_seconds = [0.0] * len(stages)
        self.sampling_seconds = self.scheduling_seconds = 0.0
        self.row_seconds = math.inf  # the least that the slowest stage has taken for a row
        self._model, self._stages, self._costs = model, stages, CostModel()
        self._sent_at: dict[int, float] = {}  # by step: when its present iteration began
        self.scheduler = Scheduler(shape, keeps_prefixes, self._drafter())

    def add(self, generation: Generation) -> None:
        self.generations[generation.sequence] = generation
        self.scheduler.add(generation.sequence)
        self._send_steps()

    def remove(self, generation: Generation) -> None:
        if self.generations.pop(generation.sequence, None):
            self.scheduler.finish(generation.sequence)
            self._send_steps()

    def in_flight(self, step_id: int | None = None, sequence_ids: Collection[int] = ()) -> list[Generation]:
        """Those in any step, or in that one, and perhaps only those with these ids."""
        steps = (step for step in self.scheduler.in_flight.values() if step_id in (None, step.id))
        members = {one: None for step in steps for one in step.members if not sequence_ids or one.id in sequence_ids}
        return [self.generations[sequence] for sequence in members if sequence in self.generations]

    def take_result(self, result: pb.StepResult) -> bool:
        """Returns False if it makes no sense."""
        started, step = time.perf_counter(), self.scheduler.in_flight.get(result.step)
        if step is None or not self._is_sound(result, step):
            return False
        self._record_times(result, step, started)
        for generation in self.in_flight(step.id, list(result.failures)) if result.failures else ():
            if not generation.is_over:
                failure = result.failures[generation.sequence.id]
                generation.fail((RequestError if failure.blames_request else BackendError)(failure.reason))
                self.scheduler.finish(generation.sequence)

        for sequence, chunk in zip(step.members, step.chunks, strict=True) if result.scored else ():
            if chunk.purpose == Purpose.SCORE and sequence in self.generations:
                rows = [Scores(*unpack_scores(scores)) for scores in result.scored[chunk.sequence].rows]
                self.generations[sequence].score(chunk.position, rows)

        def accept(sequence: Sequence, token: int) -> bool:
            generation, scores = self.generations[sequence], result.scores.get(sequence.id)
            if not generation.is_over:
                generation.add(token, Scores(*unpack_scores(scores)) if scores else None)
            return generation.is_over

        self.scheduler.complete(result.step, list(result.tokens), result.is_final, accept)
        self._send_steps()
        self.scheduling_seconds += time.perf_counter() - started
        return True

    def _send_steps(self) -> None:
        (first, first_address), (last, last_address) = self._stages[0], self._stages[-1]
        while not self.is_closed and (step := self.scheduler.next_step()):
            self._sent_at[step.id] = time.perf_counter()
            starting = (self.generations[sequence] for sequence in step.begin_sampling)
            first.send(pb.WorkerOrder(step=step_message(first_address, step, starting, min(self.scheduler.in_flight))))
        for step_id in self.scheduler.steps_to_end_early():
            last.send(pb.WorkerOrder(end_iterations=pb.EndIterations(address=last_address, step=step_id)))

    def _is_sound(self, result: pb.StepResult, step: ScheduledStep) -> bool:
        tokens, vocabulary = result.tokens, self._model.family.vocabulary
        if (len(tokens), len(result.busy_seconds)) != (len(step.sampled), len(self._stages)):
            return False
        if step.draft_tokens:  # each sequence gets one token at least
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
        seconds = max(map(operator.sub, result.busy_seconds, self.busy_seconds))
        self.row_seconds = min(self.row_seconds, seconds / sum(len(chunk.tokens) for chunk in step.chunks))
        self.busy_seconds = list(result.busy_seconds)
        self.sampling_seconds += result.sampling_seconds
        sent_at = self._sent_at.pop(step.id)
        if not result.is_final:
            self._sent_at[step.id] = arrived_at
        if not (step.begin_sampling or result.scored) and all(
            chunk.outputs for chunk in step.chunks
        ):  # it only decodes
            self._costs.record_step(arrived_at - sent_at, step.draft_tokens)

    def _drafter(self) -> Drafter | None:
        if self._model.draft:
            return ModelDrafter(self._model.draft, self._costs, self._send_steps)
        return NgramDrafter(self._costs) if self._model.features.draft == NGRAM else None
