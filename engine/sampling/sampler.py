"""Turns logits into tokens. Randomness is a function of (seed, position), so a replay needs no saved state."""

import copy
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ..arrays import Floats, Ints
from ..errors import NumericError, RequestError
from .params import Sampling, Scores

Tokens = NDArray[np.integer]
Gaps = NDArray[np.float64]  # logits, less the best one

_MASK = 2**64 - 1
_GROUPS = 1024
_LEAST = np.finfo(np.float32).min  # what a grammar has ruled out lies below


class Constraint(Protocol):
    def mask(self, logits: Floats, needed: int) -> None: ...
    def consume(self, token: int) -> None: ...


class LogitBias(NamedTuple):
    """As arrays, since it may name the whole vocabulary."""

    tokens: Ints
    values: Floats

    @classmethod
    def of(cls, bias: Mapping[int, float]) -> "LogitBias":
        return cls(np.fromiter(bias, np.int32), np.fromiter(bias.values(), np.float32))


class Sampler:
    """Samples one sequence. All of its state follows from the request and the tokens so far."""

    def __init__(
        self,
        sampling: Sampling,
        prompt: Sequence[int],
        answered: Sequence[int] = (),
        pause_tokens: Iterable[int] = (),
        matcher: Constraint | None = None,
        bias: LogitBias | None = None,
    ) -> None:
        self.scores: Scores | None = None  # of the latest token, if they are asked for
        self.sampling = sampling.seeded()
        self._history = list(prompt)
        self._counts: Counter[int] = Counter()  # of the answer's tokens
        self.pause_tokens = frozenset(pause_tokens)  # that may end the answer, which is the coordinator's to decide
        self._matcher = matcher
        self._penalizes = sampling.repeat_penalty != 1 or bool(sampling.presence_penalty or sampling.frequency_penalty)
        self._bias = bias or LogitBias.of(sampling.logit_bias)
        self._biased = len(self._bias.tokens) > 0
        # Its next token depends on nothing but the best logits and the position.
        self.is_plain = not (self._penalizes or self._biased or matcher) and sampling.logprobs is None
        for token in answered:
            self.append(token)

    @property
    def latest(self) -> tuple[int, int]:
        """(position, token)"""
        return len(self._history) - 1, self._history[-1]

    def fork(self) -> "Sampler":
        """A copy to draw draft tokens with. It has no grammar, which could not take them back."""
        fork = copy.copy(self)
        fork._history, fork._counts, fork._matcher = self._history[:], self._counts.copy(), None
        return fork

    def sample(self, logits: Floats) -> int:
        """Picks the next token and adds it to the history. `logits` is overwritten."""
        sampling = self.sampling
        best = int(logits.argmax())  # a NaN counts as the largest
        if not math.isfinite(logits[best]):
            raise NumericError
        logprobs = None if sampling.logprobs is None else log_softmax(logits, logits[best])
        if self._adjust(logits):
            best = int(logits.argmax())
            if logits[best] == -np.inf:
                raise RequestError("the grammar allows no token of this model here: correct it")
        token = best if sampling.temperature == 0 else self._draw(*candidates(logits, float(logits[best]), sampling))
        if logprobs is not None:
            self.scores = scores_of(logprobs, token, sampling.logprobs or 0)
        self.append(token)
        return token

    def sample_ranked(self, tokens: Ints, logits: Floats) -> int | None:
        """As `sample`, from the likeliest tokens alone, best first. None if one of the others could matter."""
        sampling, needed = self.sampling, 1 if self.sampling.temperature == 0 else self.sampling.top_k
        can_raise = sampling.repeat_penalty < 1 or min(sampling.presence_penalty, sampling.frequency_penalty) < 0
        if can_raise or self._biased or self._matcher or sampling.logprobs is not None or not 0 < needed <= len(tokens):
            return None
        if self._penalizes:
            least, logits = logits[-1], self._penalized(tokens.tolist(), logits)
            order = np.lexsort((tokens, -logits))
            tokens, logits = tokens[order], logits[order]
            if logits[needed - 1] <= least:
                return None
        token = int(tokens[0])
        if needed > 1:
            token = self._draw(*_filtered(tokens[:needed], logits[:needed], float(logits[0]), sampling))
        self.append(token)
        return token

    def append(self, token: int) -> None:
        self._history.append(token)
        self._counts[token] += 1
        if self._matcher:
            self._matcher.consume(token)

    def _adjust(self, logits: Floats) -> bool:
        """Applies bias, penalties and the grammar. Returns whether there were any."""
        if self._biased:
            logits[self._bias.tokens] += self._bias.values
        if self._penalizes:
            seen = list(self._recent().union(self._counts))
            logits[seen] = self._penalized(seen, logits[seen])
        if self._matcher:
            self._matcher.mask(logits, needed=1 if self.sampling.temperature == 0 else self.sampling.top_k)
        return self._biased or self._penalizes or self._matcher is not None

    def _recent(self) -> set[int]:
        """The tokens that the repeat penalty applies to."""
        window = self.sampling.repeat_window if self.sampling.repeat_penalty != 1 else 0
        return set(self._history[-window:] if window else ())

    def _penalized(self, tokens: list[int], logits: Floats) -> Floats:
        """`logits` are those of `tokens`."""
        sampling = self.sampling
        if recent := self._recent():
            repeated = np.where(logits > 0, logits / sampling.repeat_penalty, logits * sampling.repeat_penalty)
            logits = np.where([token in recent for token in tokens], repeated, logits)
        if sampling.presence_penalty or sampling.frequency_penalty:
            counts = np.array([self._counts.get(token, 0) for token in tokens], np.float32)
            logits = logits - np.where(counts, sampling.presence_penalty + sampling.frequency_penalty * counts, 0)
        return logits

    def _draw(self, tokens: Tokens, gaps: Gaps) -> int:
        cumulative = np.exp(gaps / self.sampling.temperature).cumsum()
        point = uniform(self.sampling.seed or 0, len(self._history)) * cumulative[-1]
        return int(tokens[cumulative.searchsorted(point, "right")])


def candidates(logits: Floats, peak: float, sampling: Sampling) -> tuple[Tokens, Gaps]:
    """The tokens that top-k, top-p and min-p leave. Sorting a vocabulary is slow, so most are ruled out before."""
    floor, total = peak + math.log(sampling.min_p) - 1 if sampling.min_p else -math.inf, None
    if 0 < sampling.top_k <= len(logits):
        tokens = top_tokens(logits, sampling.top_k)
    elif sampling.top_p < 1:
        # Tokens this unlikely cannot, even all together, reach into the nucleus.
        total = float(np.exp(logits - peak).sum(dtype=np.float64))
        negligible = peak + math.log((1 - sampling.top_p) * total / len(logits))
        tokens = _most_likely_first(logits, np.flatnonzero(logits >= min(max(floor, negligible), peak)))
    else:
        tokens = np.flatnonzero(logits >= floor)
    return _filtered(tokens, logits[tokens], peak, sampling, total)


def _filtered(
    tokens: Tokens, logits: Floats, peak: float, sampling: Sampling, total: float | None = None
) -> tuple[Tokens, Gaps]:
    """Applies top-p, for which the best must come first, and min-p. `total` is the weight of all that top-k left."""
    gaps = np.subtract(logits, peak, dtype=np.float64)
    if sampling.top_p < 1:
        cumulative = np.exp(gaps).cumsum()
        kept = cumulative.searchsorted(sampling.top_p * (total or cumulative[-1])) + 1
        tokens, gaps = tokens[:kept], gaps[:kept]
    if sampling.min_p:
        is_kept = gaps >= math.log(sampling.min_p)
        tokens, gaps = tokens[is_kept], gaps[is_kept]
    return tokens, gaps


def top_tokens(logits: Floats, count: int) -> NDArray[np.intp]:
    """The `count` most likely tokens, best first; the lower id wins a tie."""
    pool = logits
    if count * 4 <= _GROUPS <= len(logits):
        # The count-th largest of some groups' maxima bounds the answer, and is far cheaper than a full partition.
        pool = logits[: len(logits) // _GROUPS * _GROUPS].reshape(-1, _GROUPS).max(axis=0)
    bound = np.partition(pool, -count)[-count]
    return _most_likely_first(logits, np.flatnonzero(logits >= max(bound, _LEAST)))[:count]


def scores_of(logprobs: Floats, token: int, alternatives: int) -> Scores:
    top = top_tokens(logprobs, alternatives).tolist() if alternatives else []
    return Scores(float(logprobs[token]), [(other, float(logprobs[other])) for other in top])


def log_softmax(logits: Floats, peak: float) -> Floats:
    shifted = logits - peak
    return shifted - np.float32(math.log(np.exp(shifted).sum(dtype=np.float64)))


def _most_likely_first(logits: Floats, tokens: NDArray[np.intp]) -> NDArray[np.intp]:
    return tokens[np.argsort(-logits[tokens], kind="stable")]


def uniform(seed: int, position: int) -> float:
    """A number in [0, 1): the position-th output of SplitMix64, started from the mixed seed."""
    return (_mix(_mix(seed & _MASK) + (position + 1) * 0x9E3779B97F4A7C15 & _MASK) >> 11) / 2**53


def _mix(state: int) -> int:
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    state = (state ^ state >> 27) * 0x94D049BB133111EB & _MASK
    return state ^ state >> 31
