"""Turns logits into tokens. Randomness is a function of (seed, position), so a replay needs no saved state."""

import math
import operator
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from .errors import NumericError, RequestError
from .reply import Scores
from .request import Sampling
from .tensors import Floats, Ints

_MASK = 2**64 - 1
_GROUPS = 1024
_FEW = 128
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
        end_tokens: Iterable[int] = (),
        matcher: Constraint | None = None,
        bias: LogitBias | None = None,
    ) -> None:
        self.scores: Scores | None = None  # of the latest token, if they are asked for
        self._sampling = sampling.seeded()
        self._history = list(prompt)
        self._counts: Counter[int] = Counter()  # of the answer's tokens
        self._end_tokens, self._matcher = frozenset(end_tokens), matcher
        self._bias = bias or LogitBias.of(sampling.logit_bias)
        self._biased = len(self._bias.tokens) > 0
        for token in answered:
            self._append(token)

    @property
    def has_ended(self) -> bool:
        return self._history[-1] in self._end_tokens

    def sample(self, logits: Floats) -> int:
        """Picks the next token and adds it to the history. `logits` is overwritten."""
        sampling = self._sampling
        best = int(logits.argmax())  # a NaN counts as the largest
        if not math.isfinite(logits[best]):
            raise NumericError
        logprobs = None if sampling.logprobs is None else _log_softmax(logits, logits[best])
        if self._adjust(logits):
            best = int(logits.argmax())
            if logits[best] == -np.inf:
                raise RequestError("the grammar allows no token of this model here: correct it")
        token = best if sampling.temperature == 0 else self._draw(logits, float(logits[best]))
        if logprobs is not None:
            top = top_tokens(logprobs, sampling.logprobs).tolist() if sampling.logprobs else []
            self.scores = Scores(float(logprobs[token]), [(other, float(logprobs[other])) for other in top])
        self._append(token)
        return token

    def sample_ranked(self, tokens: list[int], logits: list[float]) -> int | None:
        """As `sample`, from the likeliest tokens alone, best first. None if one of the others could matter."""
        sampling, needed = self._sampling, 1 if self._sampling.temperature == 0 else self._sampling.top_k
        can_raise = sampling.repeat_penalty < 1 or min(sampling.presence_penalty, sampling.frequency_penalty) < 0
        if can_raise or self._biased or self._matcher or sampling.logprobs is not None or not 0 < needed <= len(tokens):
            return None
        if sampling.repeat_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty:
            least = logits[-1]
            tokens, logits = self._penalized(tokens, logits)
            if logits[needed - 1] < least:
                return None
        self._append(token := self._pick(tokens[:needed], logits[:needed]) if needed > 1 else tokens[0])
        return token

    def _penalized(self, tokens: list[int], logits: list[float]) -> tuple[list[int], list[float]]:
        sampling, ranked = self._sampling, []
        recent = set(self._history[-sampling.repeat_window :] if sampling.repeat_window else ())
        for token, logit in zip(tokens, logits, strict=True):
            if token in recent:
                logit = logit / sampling.repeat_penalty if logit > 0 else logit * sampling.repeat_penalty
            if token in self._counts:
                logit -= sampling.presence_penalty + sampling.frequency_penalty * self._counts[token]
            ranked.append((-logit, token))
        ranked.sort()
        return [token for _, token in ranked], [-logit for logit, _ in ranked]

    def _pick(self, tokens: list[int], logits: list[float]) -> int:
        """From what top-k has left, best first. For so few, plain Python is quicker than NumPy."""
        sampling, peak = self._sampling, logits[0]
        weights = [math.exp(logit - peak) for logit in logits]
        cumulative = list(accumulate(weights))
        kept = bisect_left(cumulative, sampling.top_p * cumulative[-1]) + 1
        kept = min(kept, bisect_right(weights, -sampling.min_p, key=operator.neg))
        cumulative = list(accumulate(math.exp((logit - peak) / sampling.temperature) for logit in logits[:kept]))
        return tokens[bisect_right(cumulative, uniform(sampling.seed or 0, len(self._history)) * cumulative[-1])]

    def _append(self, token: int) -> None:
        self._history.append(token)
        self._counts[token] += 1
        if self._matcher:
            self._matcher.consume(token)

    def _adjust(self, logits: Floats) -> bool:
        """Applies bias, penalties and the grammar. Returns whether there were any."""
        sampling = self._sampling
        penalizes_repeats = sampling.repeat_penalty != 1 and sampling.repeat_window > 0
        penalizes_counts = bool(self._counts and (sampling.presence_penalty or sampling.frequency_penalty))
        if self._biased:
            logits[self._bias.tokens] += self._bias.values
        if penalizes_repeats:
            recent = np.array(self._history[-sampling.repeat_window :])
            values = logits[recent]
            logits[recent] = np.where(values > 0, values / sampling.repeat_penalty, values * sampling.repeat_penalty)
        if penalizes_counts:
            counts = np.fromiter(self._counts.values(), np.float32)
            logits[list(self._counts)] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        if self._matcher:
            self._matcher.mask(logits, needed=1 if sampling.temperature == 0 else sampling.top_k)
        return bool(self._biased or penalizes_repeats or penalizes_counts or self._matcher)

    def _draw(self, logits: Floats, peak: float) -> int:
        if 0 < self._sampling.top_k <= min(_FEW, len(logits)):
            tokens = top_tokens(logits, self._sampling.top_k)
            return self._pick(tokens.tolist(), logits[tokens].tolist())
        tokens = candidates(logits, peak, self._sampling)
        cumulative = np.exp((logits[tokens].astype(np.float64) - peak) / self._sampling.temperature).cumsum()
        point = uniform(self._sampling.seed or 0, len(self._history)) * cumulative[-1]
        return int(tokens[cumulative.searchsorted(point, side="right")])


def candidates(logits: Floats, peak: float, sampling: Sampling) -> NDArray[np.intp]:
    """The tokens that top-k, top-p and min-p leave."""
    floor = peak + math.log(sampling.min_p) if sampling.min_p else -math.inf
    if 0 < sampling.top_k < len(logits):
        tokens = top_tokens(logits, sampling.top_k)
        total = None
    elif sampling.top_p < 1:
        # Sorting a vocabulary is slow. Tokens this unlikely cannot, even all together, reach into the nucleus.
        total = float(np.exp(logits - peak).sum(dtype=np.float64))
        negligible = peak + math.log((1 - sampling.top_p) * total / len(logits))
        tokens = _most_likely_first(logits, np.flatnonzero(logits >= min(max(floor, negligible), peak)))
    else:
        return np.flatnonzero(logits >= floor)
    values = logits[tokens]
    if sampling.top_p < 1:
        cumulative = np.exp(values - peak).cumsum(dtype=np.float64)
        kept = cumulative.searchsorted(sampling.top_p * (total or cumulative[-1])) + 1
        tokens, values = tokens[:kept], values[:kept]
    return tokens[values >= floor]


def top_tokens(logits: Floats, count: int) -> NDArray[np.intp]:
    """The `count` most likely tokens, best first; the lower id wins a tie."""
    pool = logits
    if count * 4 <= _GROUPS <= len(logits):
        # The count-th largest of some groups' maxima bounds the answer, and is far cheaper than a full partition.
        pool = logits[: len(logits) // _GROUPS * _GROUPS].reshape(-1, _GROUPS).max(axis=0)
    bound = np.partition(pool, -count)[-count]
    return _most_likely_first(logits, np.flatnonzero(logits >= max(bound, _LEAST)))[:count]


def _log_softmax(logits: Floats, peak: float) -> Floats:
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
