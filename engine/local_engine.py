"""Continuous batching and prefix reuse in one process: the cluster's scheduler, over a single stage."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from .arrays import Floats
from .chat.answer import Answer
from .errors import LayerlineError
from .grammar.matcher import TokenTable, constraint_of
from .graph.batch import Batch
from .loaded_model import LoadedModel
from .prepare import Prepared
from .requests.outputs import Piece, StageInfo
from .runtime.single_stage import SingleStage
from .sampling.sampler import Sampler
from .sampling.verify import sample_batch
from .scheduling.scheduler import Scheduler
from .scheduling.sequence import Sequence


@dataclass(eq=False)
class LocalRequest:
    prepared: Prepared
    sequence: Sequence
    answer: Answer
    unread: Piece = field(default_factory=Piece)
    error: LayerlineError | None = None


class LocalEngine:
    """Its caller keeps threads apart."""

    def __init__(self, model: LoadedModel, stage: SingleStage, info: StageInfo) -> None:
        self._model, self._stage, self._info = model, stage, info
        self._requests: dict[Sequence, LocalRequest] = {}
        self.forget_cache()

    def forget_cache(self) -> None:
        """After something else has written to the stage's cache. Open requests carry on with a prefill."""
        stage = self._stage
        self._scheduler = Scheduler(self._model.pipeline_shape(1, stage.limits, stage.limits.rows, stage.window))
        self._samplers: dict[int, Sampler] = {}
        for sequence in self._requests:
            if not sequence.is_finished:
                self._scheduler.add(sequence)

    def add(self, prepared: Prepared) -> LocalRequest:
        sequence = prepared.new_sequence(prepared.request.sampling.seeded())
        sequence.adapter = self._stage.adapter
        request = self._requests[sequence] = LocalRequest(prepared, sequence, prepared.new_answer())
        self._scheduler.add(sequence)
        return request

    def remove(self, request: LocalRequest) -> None:
        self._scheduler.finish(self._requests.pop(request.sequence).sequence)

    def step(self) -> None:
        """Advances all open requests."""
        try:
            self._step()
        except BaseException:  # a step that broke off, as by Ctrl-C, has left the cache half written
            self.forget_cache()
            raise

    def pool(self, sequences: list[Sequence]) -> Floats:
        """For a model that pools: runs these to their ends, and gives each one's row."""
        rows: dict[Sequence, Floats] = {}
        try:
            for sequence in sequences:
                sequence.adapter = self._stage.adapter
                self._scheduler.add(sequence)
            while step := self._scheduler.next_step():
                pooled = self._stage.pooled(Batch.of(step.chunks, step.copies)).copy()
                rows.update(zip(self._scheduler.complete_pooled(step.id), pooled, strict=True))
        except BaseException:
            self.forget_cache()
            raise
        return np.stack([rows[sequence] for sequence in sequences])

    def _step(self) -> None:
        step = self._scheduler.next_step()
        assert step is not None, "a request is open, and no step is in flight"
        for identifier in step.end_sampling:
            self._samplers.pop(identifier, None)
        self._samplers |= {sequence.id: self._sampler(sequence) for sequence in step.begin_sampling}
        batch = Batch.of(step.chunks, step.copies)
        images = self._stage.image_rows(batch, step.image) if step.image else None
        sampled = sample_batch(self._samplers, batch, self._stage.forward(batch, images))

        def accept(sequence: Sequence, token: int) -> bool:
            request = self._requests[sequence]
            request.error = sampled.failures.get(sequence.id)
            if not request.error:
                request.unread.extend(request.answer.add(token, sampled.scores.get(sequence.id)))
            if request.answer.finish_reason:
                request.unread.completion = request.answer.completion([self._info], sequence.reused or 0)
            return bool(request.error or request.answer.finish_reason)

        self._scheduler.complete(step.id, sampled.tokens, True, accept)

    def _sampler(self, sequence: Sequence) -> Sampler:
        prepared, length = self._requests[sequence].prepared, sequence.prompt_length
        is_bound = prepared.grammar or prepared.thinking
        constraint = constraint_of(self._token_table, prepared.grammar, prepared.thinking) if is_bound else None
        return Sampler(sequence.sampling, sequence.tokens[:length], sequence.tokens[length:], matcher=constraint)

    @cached_property
    def _token_table(self) -> TokenTable:
        return TokenTable(self._model.token_bytes(), sorted(self._model.tokenizer.vocabulary.end_tokens))
