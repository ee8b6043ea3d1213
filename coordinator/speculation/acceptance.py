"""Acceptance rates: how often a kind of draft token has lately been right, given that those before it were."""

from typing import NamedTuple

_PRIOR_WEIGHT, _MOST_WEIGHT = 4, 48  # in draft tokens: what the prior counts for, and how far back a rate looks
_RETURN_TO_PRIOR = 0.002  # per plain token: a rate that stops all drafting is otherwise never corrected
_USUAL_RATE = 0.8  # high, so that a drafter gets a try
_BY_CONFIDENCE = 0.2, 0.35, 0.6, 0.7, 0.95  # SmolLM2-135M's for the 1.7B model, for each fifth of the range


class Offer(NamedTuple):
    """A sequence's draft tokens, each with its acceptance rate."""

    tokens: list[int]
    rates: list[float]


class AcceptanceRate:
    def __init__(self, prior: float) -> None:
        self.value = self._prior = prior
        self._weight = _PRIOR_WEIGHT

    def record(self, was_right: bool) -> None:
        self._weight = min(self._weight + 1, _MOST_WEIGHT)
        self.value += (was_right - self.value) / self._weight

    def forget(self, tokens: int = 1) -> None:
        self.value = self._prior + (self.value - self._prior) * (1 - _RETURN_TO_PRIOR) ** tokens


class Calibration:
    """Of a draft model or a draft head, whose confidence in a token is the probability that it gives it."""

    def __init__(self) -> None:
        self.overall = AcceptanceRate(_USUAL_RATE)
        self._by_confidence = list(map(AcceptanceRate, _BY_CONFIDENCE))

    def offer(self, drafts: list[tuple[int, float]]) -> Offer:
        """`drafts` has (token, confidence) pairs."""
        return Offer([token for token, _ in drafts], [self._rate(confidence).value for _, confidence in drafts])

    def score(self, drafts: list[tuple[int, float]], answer: list[int]) -> bool:
        """Whether all were right, as far as the answer goes. Those that were never sent count too."""
        for (draft, confidence), token in zip(drafts, answer, strict=False):
            self.overall.record(draft == token)
            self._rate(confidence).record(draft == token)
            if draft != token:
                return False
        return True

    def _rate(self, confidence: float) -> AcceptanceRate:
        return self._by_confidence[min(int(confidence * len(_BY_CONFIDENCE)), len(_BY_CONFIDENCE) - 1)]
