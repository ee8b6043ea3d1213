"""How many tokens are worth guessing, going by what has been measured."""

from collections.abc import Iterable

MAX_GUESSES = 15
WORTH_IT = 1.1  # the least gain for which to give up running ahead

_FIRST_ROW_COST = 0.1  # as a share of a lap; hopeful, so that guessing gets a try
_MEMORY = 0.8  # of earlier laps, in each estimate
_RETURN_TO_HOPE = 0.002  # per plain lap: an estimate that stops all guessing is otherwise never corrected


class Odds:
    """How often a kind of guess has lately been right."""

    def __init__(self, hoped: float) -> None:
        self.value = self._hoped = hoped

    def record(self, was_right: bool) -> None:
        self.value += 0.08 * (was_right - self.value)

    def forget(self) -> None:
        self.value += _RETURN_TO_HOPE * (self._hoped - self.value)


class Economy:
    def __init__(self) -> None:
        self._lap = 0.0  # seconds, with no guesses
        self._row_cost = _FIRST_ROW_COST  # what a guess adds to a lap, as a share of it
        self._guess_seconds = 0.0  # to make one

    def record_lap(self, seconds: float, guesses: int) -> None:
        if not guesses:
            self._lap = _blend(self._lap or seconds, min(seconds, 2 * (self._lap or seconds)))
            self._row_cost += _RETURN_TO_HOPE * (_FIRST_ROW_COST - self._row_cost)
        elif self._lap:
            # Limited, because the first step of a new size may include compiling.
            self._row_cost = _blend(self._row_cost, min(1.5, max(0.0, seconds / self._lap - 1) / guesses))

    def record_guessing(self, seconds_each: float) -> None:
        earlier = self._guess_seconds or seconds_each
        self._guess_seconds = _blend(earlier, min(seconds_each, 2 * earlier))

    def best_count(self, odds: Iterable[float], streams: int) -> int:
        """`odds` has, for each guess, the chance that it is right if all before it are. Other streams wait as well."""
        if not self._lap:
            return 0
        cost = streams * self._row_cost + self._guess_seconds / self._lap
        best, best_gain, tokens, chance = 0, WORTH_IT, 1.0, 1.0
        for count, next_odds in zip(range(1, MAX_GUESSES + 1), odds, strict=False):
            chance *= next_odds
            tokens += chance
            if (gain := tokens / (1 + count * cost)) > best_gain:
                best, best_gain = count, gain
        return best


def _blend(earlier: float, latest: float) -> float:
    return _MEMORY * earlier + (1 - _MEMORY) * latest
