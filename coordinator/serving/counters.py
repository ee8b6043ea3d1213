"""Counts tokens as they pass, for the dashboard's live plots, and requests as they end, for Prometheus."""

from dataclasses import dataclass, field, replace

from prometheus_client import Counter, Histogram

from ...engine.requests.outputs import Completion

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2, 5)]
_FIRST_TOKEN = Histogram("layerline_time_to_first_token_seconds", "With queueing.", ["model"], buckets=_SECONDS)
_PER_TOKEN = Histogram("layerline_time_per_token_seconds", "Each answer's mean.", ["model"], buckets=_SECONDS)
_REQUESTS = Counter("layerline_requests", "Choices, by how they ended.", ["model", "outcome"])
_TOKENS = Counter("layerline_tokens", "Cached tokens are among the prompt's.", ["model", "kind"])


@dataclass
class Waits:
    """Of clients, each for one token."""

    count: int = 0
    seconds: float = 0.0

    def add(self, seconds: float) -> None:
        self.count += 1
        self.seconds += seconds

    @property
    def mean_ms(self) -> float | None:
        return 1000 * self.seconds / self.count if self.count else None


@dataclass
class Traffic:
    prompt_tokens: int = 0  # that were not cached
    first: Waits = field(default_factory=Waits)  # for an answer's first token, with queueing
    later: Waits = field(default_factory=Waits)

    def take(self) -> "Traffic":
        """Returns the counts, and starts them afresh."""
        taken = replace(self)
        self.prompt_tokens, self.first, self.later = 0, Waits(), Waits()
        return taken


def count_ended(model: str, outcome: str, whole: Completion) -> None:
    _REQUESTS.labels(model, outcome).inc()
    if not whole.tokens:
        return
    counts = {"prompt": len(whole.prompt_tokens), "cached": whole.cached_tokens, "generated": len(whole.tokens)}
    for kind, count in counts.items():
        _TOKENS.labels(model, kind).inc(count)
    _FIRST_TOKEN.labels(model).observe((counts["prompt"] - counts["cached"]) / whole.prefill_tokens_per_s)
    if whole.decode_tokens_per_s:
        _PER_TOKEN.labels(model).observe(1 / whole.decode_tokens_per_s)


def count_pooled(model: str, outcome: str, tokens: int) -> None:
    _REQUESTS.labels(model, outcome).inc()
    _TOKENS.labels(model, "prompt").inc(tokens)
