"""Counts each request as it ends, for `metrics`."""

from prometheus_client import Counter, Histogram

from .serving.generation import Generation

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2, 5)]
_FIRST_TOKEN = Histogram("layerline_time_to_first_token_seconds", "With queueing.", ["model"], buckets=_SECONDS)
_PER_TOKEN = Histogram("layerline_time_per_token_seconds", "Each answer's mean.", ["model"], buckets=_SECONDS)
_REQUESTS = Counter("layerline_requests", "Choices, by how they ended.", ["model", "outcome"])
_TOKENS = Counter("layerline_tokens", "Cached tokens are among the prompt's.", ["model", "kind"])


def count_ended(model: str, generation: Generation) -> None:
    whole = generation.answer.completion([], generation.sequence.reused or 0)
    _REQUESTS.labels(model, "error" if generation.error else generation.answer.finish_reason or "cancelled").inc()
    if not whole.tokens:
        return
    counts = {"prompt": len(whole.prompt_tokens), "cached": whole.cached_tokens, "generated": len(whole.tokens)}
    for kind, count in counts.items():
        _TOKENS.labels(model, kind).inc(count)
    _FIRST_TOKEN.labels(model).observe((counts["prompt"] - counts["cached"]) / whole.prefill_tokens_per_s)
    if whole.decode_tokens_per_s:
        _PER_TOKEN.labels(model).observe(1 / whole.decode_tokens_per_s)
