"""Perplexity by the method of llama.cpp's `llama-perplexity`, so that the two can be compared."""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from ..backends.detect import Choice
from ..errors import ModelError, RequestError
from ..loaded_model import COMPLETION, LoadedModel
from ..progress import Progress, no_progress
from .offload import open_with_fallback
from .single_stage import SingleStage

DEFAULT_CONTEXT = 512


@dataclass(frozen=True)
class Perplexity:
    perplexity: float
    standard_error: float
    context: int
    windows: int
    scored_tokens: int
    backend: str


def measure_perplexity(
    model: LoadedModel, text: str, choice: Choice, context: int | None = None, progress: Progress = no_progress
) -> Perplexity:
    """Cuts the text into windows of `context` tokens, runs each from an empty cache, and scores its second half."""
    model.require(COMPLETION)
    family, tokenizer = model.family, model.tokenizer
    context = context or min(DEFAULT_CONTEXT, family.trained_context)
    if context < 3:
        raise RequestError(f"a context of {context} leaves no token to score: give a larger one")
    start = tokenizer.prompt_start
    tokens = start + tokenizer.encode(text.removesuffix("\n"))
    windows = len(tokens) // context
    if not windows:
        raise RequestError(
            f"the text has {len(tokens)} tokens, fewer than one context of {context}: "
            "give a longer text, or a smaller --context"
        )
    backend = open_with_fallback(choice)
    losses: list[float] = []
    with closing(SingleStage(model, backend, context)) as stage:
        for window in range(windows):
            losses += losses_from(
                context // 2, stage, start + tokens[window * context + len(start) : (window + 1) * context]
            )
            progress("Scoring", len(text) * (window + 1) // windows, len(text))
    mean = float(np.mean(losses))
    if not mean < math.log(np.finfo(np.float64).max):
        raise ModelError("the model's logits are not finite or far out of range: download or convert it again")
    error = math.exp(mean) * float(np.std(losses)) / math.sqrt(max(1, len(losses) - 1))
    return Perplexity(math.exp(mean), error, context, windows, len(losses), backend.device.backend)


def losses_from(first: int, stage: SingleStage, tokens: Sequence[int]) -> Iterator[float]:
    """Of each token after the one at `first`. Logits exist for one step at a time: all would outgrow the model."""
    last, rows = len(tokens) - 1, stage.limits.rows
    for start in range(0, first, rows):
        stage.feed(tokens[start : min(first, start + rows)], start, 0)
    step = min(rows, stage.limits.sequences)
    for start in range(first, last, step):
        stop = min(last, start + step)
        yield from (-logprob for logprob in stage.score(tokens[start:stop], start, tokens[stop]))
