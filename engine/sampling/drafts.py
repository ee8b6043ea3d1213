"""Draws a draft token, from the logits of a draft model or a draft head."""

import numpy as np

from ..arrays import Floats
from ..errors import NumericError
from .sampler import Sampler, top_tokens

LEAST_CHANCE = 0.2  # that all of a draft so far is right, for it to be continued

_RIVALS = 32  # the rest of a vocabulary weighs little, and takes long to add up


def draw_draft(sampler: Sampler, logits: Floats) -> tuple[int, float]:
    """(a token, the drafter's confidence in it). `logits` is overwritten.

    The sampler has the target's own random numbers, so where the two agree on the odds, their tokens agree too.
    """
    if not np.isfinite(peak := logits.max()):
        raise NumericError
    rivals = top_tokens(logits, min(_RIVALS, len(logits)))
    weights = np.exp(logits[rivals] - peak)
    token = sampler.sample(logits)
    return token, float(weights[rivals == token].sum() / weights.sum())
