"""The cost model: how many draft tokens pay, going by measured step times and acceptance rates."""

import operator
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

MAX_DRAFT_TOKENS = 15  # of one sequence, in flight
_MOST_EXTRA_ROWS = 63  # of a step

_FIRST_ROW_COST = 0.1  # as a share of a plain step's computing; low, so that drafting gets a try
_MOST_ERROR = 1.0  # that one step may correct, in the same unit
_NEARLY_FREE = 0.25
_MOST_SLOWDOWN = 1.25  # of steps that overlap, beyond which their stages evidently share a processor
_FIRST_SAMPLES = 3
_LATEST = 0.25  # the latest step's weight in each estimate
_RETURN_TO_PRIOR = 0.005  # per plain step


class Choice(NamedTuple):
    counts: list[int]  # of draft tokens, for each sequence
    gain: float  # over multi-step decode


class _Overhead:
    """Seconds that drafting costs. Too high an estimate stops it, and so would never be corrected."""

    def __init__(self) -> None:
        self.seconds = 0.0  # until there are enough samples
        self._first: list[float] = []

    def record(self, seconds: float) -> None:
        if len(self._first) == _FIRST_SAMPLES:
            self.seconds = _blend(self.seconds, seconds)
            return
        self._first.append(seconds)
        self.seconds = min(self._first) if len(self._first) == _FIRST_SAMPLES else 0.0


class CostModel:
    """Of one pipeline, with one number of streams."""

    def __init__(self) -> None:
        self._compute = 0.0  # the seconds of all stages, for a step with no draft tokens
        self._hops = 0.0  # the rest of an iteration of a multi-step decode
        self._trip = _Overhead()  # and of a step that starts at the coordinator
        self._drafting = _Overhead()  # to make one draft token
        # What so many extra rows add to `_compute`, as a share of it. That is no line: a CPU has time for a few while
        # it waits for memory, and a GPU pays most for the first.
        self._extra = [_FIRST_ROW_COST * rows for rows in range(_MOST_EXTRA_ROWS + 1)]
        self._plain_steps = 0  # since the latest with extra rows
        self._slowdown = 1.0  # of a step's computing, while another is in flight

    @property
    def plain_seconds(self) -> float:
        """0 until a plain step has been timed."""
        return self._compute and self._compute + self._hops

    @property
    def trip_cost(self) -> float:
        """Of interrupting a multi-step decode, in iterations."""
        return max(0.0, self._trip.seconds - self._hops) / self.plain_seconds if self._compute else 0.0

    @property
    def nearly_free_rows(self) -> int:
        return sum(cost <= _NEARLY_FREE for cost in self._extra[1:])

    @property
    def overlap_pays(self) -> bool:
        return self._slowdown < _MOST_SLOWDOWN

    def record_overlap(self, seconds: float, extra_rows: int) -> None:
        """In place of `record_compute`, for one of a stream's several steps in flight."""
        if self._compute:
            slowdown = seconds / (self._compute * (1 + self._extra[extra_rows]))
            self._slowdown += _LATEST / 2 * (min(2.0, slowdown) - self._slowdown)

    def record_compute(self, seconds: float, extra_rows: int) -> None:
        self._slowdown += _RETURN_TO_PRIOR * (1 - self._slowdown)
        if not extra_rows:
            self._compute, self._plain_steps = _blend(self._compute, seconds), self._plain_steps + 1
            if self._plain_steps % 16 == 0:  # or a cost that stops all drafting would never be corrected
                pull = 16 * _RETURN_TO_PRIOR
                self._drafting.seconds *= 1 - pull
                self._extra = [old + pull * min(0, _FIRST_ROW_COST * n - old) for n, old in enumerate(self._extra)]
        elif self._compute and extra_rows <= _MOST_EXTRA_ROWS:
            error = min(_MOST_ERROR, seconds / self._compute - 1 - self._extra[extra_rows])
            moved = (old + _LATEST * error * min(1, n / extra_rows) ** 3 for n, old in enumerate(self._extra))
            self._extra, self._plain_steps = list(accumulate(moved, max)), 0

    def record_transit(self, seconds: float, is_iteration: bool) -> None:
        if is_iteration:
            self._hops = _blend(self._hops, max(0.0, seconds))
        else:
            self._trip.record(max(0.0, seconds))

    def record_drafting(self, seconds_each: float) -> None:
        self._drafting.record(seconds_each)

    def choose(self, rates: Sequence[Sequence[float]], made: int = MAX_DRAFT_TOKENS, in_turn: bool = False) -> Choice:
        """The likeliest draft tokens of a step, as many as give the most tokens a second.

        `rates` has a list for each of its sequences. Tokens after the first `made` of a list take time to make: for all
        sequences at once, or `in_turn`.
        """
        counts = [0] * len(rates)
        if not self._compute:
            return Choice(counts, 0.0)
        chances = [(chance, at) for at, own in enumerate(rates) for chance in accumulate(own, operator.mul)]
        chances.sort(reverse=True)
        fixed, scale = self._compute + max(self._trip.seconds, self._hops), self.plain_seconds / len(rates)
        tokens, best = len(rates), Choice(counts[:], self.plain_seconds / fixed)
        for extra, (chance, at) in zip(self._extra[1:], chances, strict=False):
            tokens, counts[at] = tokens + chance, counts[at] + 1
            unmade = (sum if in_turn else max)(max(0, count - made) for count in counts)
            seconds = fixed + extra * self._compute + unmade * self._drafting.seconds
            if (gain := scale * tokens / seconds) > best.gain:
                best = Choice(counts[:], gain)
        return best


def _blend(earlier: float, latest: float) -> float:
    """One slow step moves an estimate little. If the estimate itself was such a step, it is dropped."""
    if not earlier or latest < earlier / 4:
        return latest
    return earlier + _LATEST * (min(latest, 2 * earlier) - earlier)
