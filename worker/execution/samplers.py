"""The last stage's part of a step: set samplers up, sample, and say what came of it."""

import math
import time
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ...engine.arrays import Floats, Ints
from ...engine.errors import LayerlineError, NumericError, RequestError
from ...engine.graph.batch import NO_TOKEN, Batch
from ...engine.runtime.draft_head import HeadRunner
from ...engine.sampling.on_device import draws_of
from ...engine.sampling.params import MAX_LOGPROBS, Sampling
from ...engine.sampling.sampler import Constraint, LogitBias, Sampler
from ...engine.sampling.top_k import TopK
from ...engine.sampling.verify import sample_batch
from ...proto import worker_pb2 as pb
from ...proto.convert import pack_scores, set_fields
from ..transport.wire import ints_of

if TYPE_CHECKING:
    from ...engine.grammar.matcher import TokenTable


_MAX_REASON_LETTERS = 2000  # it may quote a grammar, and a result must fit in a message


class StepSampler:
    def __init__(self, vocabulary: int, fetch_vocabulary: Callable[[], pb.Vocabulary]) -> None:
        self.samplers: dict[int, Sampler] = {}  # by sequence
        self._vocabulary, self._fetch_vocabulary = vocabulary, fetch_vocabulary
        # The latest sequences that `draws_for` was asked about, their samplers, and its answer.
        self._drawing_for, self._drawing, self._draws = b"", list[Sampler](), None

    def sample(self, step: pb.Step, batch: Batch, logits: Floats | TopK) -> pb.StepResult:
        started = time.perf_counter()
        samplers, unfit = self.samplers, {}
        self._forget([*step.end_sampling, *(setup.sequence for setup in step.begin_sampling)])
        for setup in step.begin_sampling:
            try:
                samplers[setup.sequence] = self._sampler(setup)
            except LayerlineError as error:
                unfit[setup.sequence] = error
        sampled = sample_batch(samplers, batch, logits, MAX_LOGPROBS)
        result = pb.StepResult(address=step.address, step=step.id, tokens=sampled.tokens, is_final=sampled.should_pause)
        for sequence, error in (sampled.failures | unfit).items():
            result.failures[sequence].CopyFrom(
                pb.Failure(reason=str(error)[:_MAX_REASON_LETTERS], blames_request=isinstance(error, RequestError))
            )
        for sequence, scores in sampled.scores.items():
            result.scores[sequence].CopyFrom(pack_scores(*scores))
        for sequence, rows in sampled.scored.items():
            if any(math.isnan(scores.logprob) for scores in rows):
                raise NumericError([sequence])
            result.scored[sequence].rows.extend(pack_scores(*scores) for scores in rows)
        result.sampling_seconds = time.perf_counter() - started
        return result

    def add_drafts(self, result: pb.StepResult, head: HeadRunner, batch: Batch, most: int) -> None:
        started = time.perf_counter()
        for sequence, drafts in head.drafts(batch, list(result.tokens), self.samplers, most).items():
            result.drafts[sequence].tokens.extend(token for token, _ in drafts)
            result.drafts[sequence].confidences.extend(confidence for _, confidence in drafts)
        result.draft_seconds = time.perf_counter() - started

    def draws_for(self, step: pb.Step, batch: Batch) -> np.ndarray | None:
        """What a GPU needs to sample this decode step by itself, if it can."""
        if step.begin_sampling:
            return None
        self._forget(step.end_sampling)
        if (sequences := batch.sequences.tobytes()) != self._drawing_for:
            self._drawing_for = sequences
            self._drawing = [self.samplers[one] for one in batch.sequences.tolist() if one in self.samplers]
            self._draws = draws_of(self._drawing) if len(self._drawing) == len(batch.sequences) else None
        return self._draws

    def take_drawn(self, step: pb.Step, batch: Batch, drawn: Ints) -> pb.StepResult:
        """After `draws_for`."""
        started, tokens = time.perf_counter(), drawn.tolist()
        if NO_TOKEN in tokens:
            raise NumericError(batch.sequences[drawn == NO_TOKEN].tolist())
        result = pb.StepResult(address=step.address, step=step.id, tokens=tokens)
        for sampler, token in zip(self._drawing, tokens, strict=True):
            sampler.append(token)
            if token in sampler.pause_tokens:
                result.is_final = True
        result.sampling_seconds = time.perf_counter() - started
        return result

    def clear(self) -> None:
        self._forget(list(self.samplers))

    def _forget(self, sequences: Iterable[int]) -> None:
        for sequence in sequences:
            self.samplers.pop(sequence, None)
            self._drawing_for = b""

    def _sampler(self, setup: pb.SamplerSetup) -> Sampler:
        history = ints_of(setup.history)
        bias = LogitBias(ints_of(setup.biased_tokens), ints_of(setup.biases).view(np.float32))
        named = np.concatenate(
            [history, bias.tokens, np.array([*setup.pause_tokens, *setup.thinking.closing_tokens], np.int32)]
        )
        is_whole = len(history) > 0 and len(bias.tokens) == len(bias.values)
        if not (is_whole and 0 <= named.min() <= named.max() < self._vocabulary):
            raise RequestError("a sampler names a token outside the vocabulary")
        prompt, answered = history[: setup.prompt_length].tolist(), history[setup.prompt_length :].tolist()
        matcher = self._constraint(setup) if setup.grammar or setup.HasField("thinking") else None
        return Sampler(Sampling(**set_fields(setup.sampling)), prompt, answered, setup.pause_tokens, matcher, bias)

    def _constraint(self, setup: pb.SamplerSetup) -> Constraint | None:
        from ...engine.grammar.matcher import constraint_of
        from ...engine.grammar.thinking_limit import ThinkingBudget

        given = setup.thinking
        budget = ThinkingBudget(
            given.tokens, given.opening, given.closing, list(given.closing_tokens), given.may_reopen
        )
        return constraint_of(self._token_table, setup.grammar, budget if setup.HasField("thinking") else None)

    @cached_property
    def _token_table(self) -> "TokenTable":
        from ...engine.grammar.matcher import TokenTable

        vocabulary = self._fetch_vocabulary()
        return TokenTable(vocabulary.tokens, vocabulary.end_tokens)
