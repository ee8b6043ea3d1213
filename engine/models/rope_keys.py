"""Reads a file's `rope.*` keys."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ..graph.batch import AXES
from ..graph.rope import NO_ROPE, Rope, yarn_magnitude
from .family import Family


def read_rope(family: Family, head_size: int, usual: Rope) -> Rope:
    """`usual` has what the family does where its file says nothing. Any `yarn_context` there makes YaRN the default."""
    if usual is NO_ROPE:
        return usual
    dimensions = family.count("rope.dimension_count", head_size)
    family.require(dimensions % 2 == 0 and dimensions <= head_size, f"it rotates {dimensions} values of a head")
    base = family.positive(family.spelling("rope.freq_base", "rope.global.freq_base"), usual.base)
    family.require(base > 1, f"rope.freq_base is {base}")
    scaling = family.value("rope.scaling.type", str, "yarn" if usual.yarn_context else "linear")
    family.require(scaling in ("none", "linear", "yarn", "longrope"), f"its RoPE scaling is {scaling!r}")
    factor = family.positive_or("rope.scaling.factor", family.positive_or("rope.scale_linear", usual.factor))
    rope = replace(
        usual,
        dimensions=dimensions,
        base=base,
        factor=factor if scaling in ("linear", "yarn") else 1.0,
        yarn_context=0,
        divisors=family.optional("rope_freqs.weight", dimensions // 2),
        attention_factor=family.positive("rope.scaling.attn_factor", 1.0),
    )
    if scaling == "yarn":
        return _with_yarn(family, rope, usual.yarn_context or family.count("context_length"))
    if scaling == "longrope" or family.find("rope_factors_long.weight"):
        short, long = (family.tensor(f"rope_factors_{which}.weight", dimensions // 2) for which in ("short", "long"))
        original = family.count("rope.scaling.original_context_length")
        return replace(rope, divisors=short, long_divisors=long, original_context=original)
    return rope


def read_axes(family: Family, pairs: int, usual_sections: Sequence[int]) -> tuple[int, ...]:
    """M-RoPE: the pairs take the axes in turn, until an axis has had its section. The rest have the first."""
    key = family.spelling("rope.dimension_sections", "rope.mrope_section", "mrope_sections")
    sections = family.numbers(key) if family.has_key(key) else usual_sections
    family.require(len(sections) >= AXES, f"{key} has too few sections")
    return tuple(pair % AXES if pair < AXES * sections[pair % AXES] else 0 for pair in range(pairs))


def _with_yarn(family: Family, rope: Rope, usual_context: int) -> Rope:
    # llama.cpp's converter writes two settings to this key: `attention_factor`, which replaces YaRN's magnitude,
    # and `attn_factor`, which multiplies it. A value tells which it was only if it restates or cancels that.
    key, magnitude = "rope.scaling.yarn_attn_factor", yarn_magnitude(rope.factor)
    family.require_neutral({key: (1, magnitude, 1 / magnitude)})
    cancels = math.isclose(family.positive(key, 1.0) * magnitude, 1, rel_tol=1e-4)
    return replace(
        rope,
        yarn_context=family.count("rope.scaling.original_context_length", usual_context),
        attention_factor=rope.attention_factor / (magnitude if cancels else 1),
        beta_fast=family.positive("rope.scaling.yarn_beta_fast", rope.beta_fast),
        beta_slow=family.positive("rope.scaling.yarn_beta_slow", rope.beta_slow),
        rounds_ramp=family.value("rope.scaling.yarn_truncate", bool, rope.rounds_ramp),
    )
