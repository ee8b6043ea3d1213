"""The cost model: how many draft tokens pay, going by measured step times and acceptance rates."""

from collections.abc import Iterable

MAX_DRAFT_TOKENS = 15
WORTH_IT = 1.1  # the least gain for which to give up multi-step decode

_FIRST_ROW_COST = 0.1  # as a share of a step; low, so that drafting gets a try
_MEMORY = 0.8  # of earlier steps, in each estimate
_RETURN_TO_PRIOR = 0.002  # per plain step: an estimate that stops all drafting is otherwise never corrected


class AcceptanceRate:
    """How often a kind of draft token has lately been accepted."""

    def __init__(self, prior: float) -> None:
        self.value = self._prior = prior

    def record(self, was_right: bool) -> None:
        self.value += 0.08 * (was_right - self.value)

    def forget(self) -> None:
        self.value += _RETURN_TO_PRIOR * (self._prior - self.value)


class CostModel:
    def __init__(self) -> None:
        self._step_seconds = 0.0  # with no draft tokens
        self._row_cost = _FIRST_ROW_COST  # what a draft token adds to a step, as a share of it
        self._draft_seconds = 0.0  # to make one

    def record_step(self, seconds: float, draft_tokens: int) -> None:
        if not draft_tokens:
            self._step_seconds = _blend(
                self._step_seconds or seconds, min(seconds, 2 * (self._step_seconds or seconds))
            )
            self._row_cost += _RETURN_TO_PRIOR * (_FIRST_ROW_COST - self._row_cost)
        elif self._step_seconds:
            # Limited, because the first step of a new size may include compiling.
            self._row_cost = _blend(self._row_cost, min(1.5, max(0.0, seconds / self._step_seconds - 1) / draft_tokens))

    def record_drafting(self, seconds_each: float) -> None:
        earlier = self._draft_seconds or seconds_each
        self._draft_seconds = _blend(earlier, min(seconds_each, 2 * earlier))

    def best_count(self, rates: Iterable[float], streams: int) -> int:
        """`rates` has each draft token's acceptance rate, given those before it. Other streams wait too."""
        if not self._step_seconds:
            return 0
        cost = streams * self._row_cost + self._draft_seconds / self._step_seconds
        best, best_gain, tokens, chance = 0, WORTH_IT, 1.0, 1.0
        for count, rate in zip(range(1, MAX_DRAFT_TOKENS + 1), rates, strict=False):
            chance *= rate
            tokens += chance
            if (gain := tokens / (1 + count * cost)) > best_gain:
                best, best_gain = count, gain
        return best


def _blend(earlier: float, latest: float) -> float:
    return _MEMORY * earlier + (1 - _MEMORY) * latest
