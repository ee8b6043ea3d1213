"""Turns logits into tokens. Randomness is a function of (seed, position), so a replay needs no saved state."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from .errors import BackendError
from .request import Sampling
from .tensors import Floats

_MASK = 2**64 - 1
_GROUPS = 1024


class Sampler:
    """Samples one sequence. `history` is every token so far, the prompt included."""

    def __init__(self, sampling: Sampling, history: Sequence[int], end_tokens: Iterable[int] = ()) -> None:
        self._sampling = sampling.seeded()
        self._history = list(history)
        self._end_tokens = frozenset(end_tokens)

    @property
    def has_ended(self) -> bool:
        return self._history[-1] in self._end_tokens

    def sample(self, logits: Floats) -> int:
        """Picks the next token and adds it to the history. `logits` is overwritten."""
        self._penalize(logits)
        best = int(logits.argmax())  # a NaN counts as the largest
        if not math.isfinite(logits[best]):
            raise BackendError("the model gave logits that are not numbers: check the file, or try another backend")
        token = best if self._sampling.temperature == 0 else self._draw(logits, float(logits[best]))
        self._history.append(token)
        return token

    def _penalize(self, logits: Floats) -> None:
        penalty, window = self._sampling.repeat_penalty, self._sampling.repeat_window
        if penalty != 1 and window:
            recent = np.array(self._history[-window:])
            values = logits[recent]
            logits[recent] = np.where(values > 0, values / penalty, values * penalty)

    def _draw(self, logits: Floats, peak: float) -> int:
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
    return _most_likely_first(logits, np.flatnonzero(logits >= bound))[:count]


def _most_likely_first(logits: Floats, tokens: NDArray[np.intp]) -> NDArray[np.intp]:
    return tokens[np.argsort(-logits[tokens], kind="stable")]


def uniform(seed: int, position: int) -> float:
    """A number in [0, 1): the position-th output of SplitMix64, started from the mixed seed."""
    return (_mix(_mix(seed & _MASK) + (position + 1) * 0x9E3779B97F4A7C15 & _MASK) >> 11) / 2**53


def _mix(state: int) -> int:
    state = (state ^ state >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    state = (state ^ state >> 27) * 0x94D049BB133111EB & _MASK
    return state ^ state >> 31
