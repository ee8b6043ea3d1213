"""The end of a step: samples each sequence's next token, verifies its draft tokens, or scores its own."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from ..arrays import Floats
from ..errors import BackendError, LayerlineError, NumericError, RequestError
from ..graph.batch import NO_TOKEN, Batch, Purpose
from .params import Scores
from .sampler import Sampler, log_softmax, scores_of
from .top_k import TopK


@dataclass
class Sampled:
    tokens: list[int] = field(default_factory=list)  # one per row of logits; NO_TOKEN if scored, or after a wrong draft
    scores: dict[int, Scores] = field(default_factory=dict)  # by sequence, where its sampler was asked for them
    scored: dict[int, list[Scores]] = field(default_factory=dict)  # by sequence, for chunks that are scored
    failures: dict[int, LayerlineError] = field(default_factory=dict)
    should_pause: bool = False  # multi-step decode: a sequence has failed, or may have ended


def sample_batch(
    samplers: Mapping[int, Sampler], batch: Batch, logits: Floats | TopK, alternatives: int = 0
) -> Sampled:
    """One sequence's failure leaves the others alone, unless it is numeric. `alternatives` is for scored rows."""
    sampled, inputs = Sampled(), batch.tokens.tolist()
    if is_void(samplers, batch):
        return Sampled([NO_TOKEN] * batch.rows)
    columns = batch.sequences, batch.purposes, batch.outputs, batch.first_rows + batch.counts, batch.next_tokens
    for sequence, purpose, outputs, end, next_token in zip(*(column.tolist() for column in columns), strict=True):
        if not outputs:
            continue
        last_row, following = len(sampled.tokens) + outputs, [*inputs[end - outputs + 1 : end], next_token]
        if purpose == Purpose.SCORE:
            sampled.scored[sequence] = [_score(sampled, token, logits, alternatives) for token in following]
            continue
        for draft in [NO_TOKEN] if purpose == Purpose.SAMPLE else following:
            if not _draw(sampled, samplers, sequence, logits) or sampled.tokens[-1] != draft:
                break
        sampled.tokens += [NO_TOKEN] * (last_row - len(sampled.tokens))
    return sampled


def is_void(samplers: Mapping[int, Sampler], batch: Batch) -> bool:
    """Whether it was sent ahead of a result that has turned out otherwise. Such a step has one sequence."""
    if batch.purposes.tolist() != [Purpose.VERIFY_AHEAD] or not batch.rows:
        return False
    sampler = samplers.get(int(batch.sequences[0]))
    return not sampler or sampler.latest != (batch.positions[0], batch.tokens[0])


def _score(sampled: Sampled, token: int, logits: Floats | TopK, alternatives: int) -> Scores:
    row = len(sampled.tokens)
    values = logits.whole_row(row) if isinstance(logits, TopK) else logits[row]
    if not 0 <= token < len(values):
        raise RequestError("a step scores a token outside the vocabulary")
    sampled.tokens.append(NO_TOKEN)
    with np.errstate(invalid="ignore"):  # the caller reports NaN
        return scores_of(log_softmax(values, values.max()), token, alternatives)


def _draw(sampled: Sampled, samplers: Mapping[int, Sampler], sequence: int, logits: Floats | TopK) -> bool:
    """Adds the next row's token. Returns whether the sequence goes on."""
    row = len(sampled.tokens)
    try:
        if sequence not in samplers:
            raise BackendError("a step asks for a token of a sequence that has no sampler")
        sampler = samplers[sequence]
        if not isinstance(logits, TopK):
            token = sampler.sample(logits[row])
        elif (token := sampler.sample_ranked(*logits.ranked(row))) is None:
            token = sampler.sample(logits.whole_row(row))
    except NumericError:
        raise NumericError([sequence]) from None
    except LayerlineError as error:
        sampled.tokens.append(0)
        sampled.failures[sequence], sampled.should_pause = error, True
        return False
    sampled.tokens.append(token)
    sampled.should_pause |= token in sampler.pause_tokens
    if sampler.scores:
        sampled.scores[sequence] = sampler.scores
    return token not in sampler.pause_tokens
