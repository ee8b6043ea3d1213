"""Runs a small model as the golden logits were made, and checks it against llama.cpp."""

from itertools import pairwise

import numpy as np
from layerline.engine import Model
from layerline.engine.graph.batch import Batch, Chunk, Limits
from layerline.engine.kv_cache.pages import pages_for
from layerline.engine.loaded_model import LoadedModel
from layerline.engine.runtime.stage import Stage

from . import llama_cpp
from .numbers import CPU_BACKENDS, backend, squared_error

TOLERANCE = 1e-5  # squared error relative to the logits; the F16 cache accounts for it
GPU_TOLERANCE = 1e-4  # there, weights and activations are rounded to F16 too
TEXT = "The quick brown fox jumps over the lazy dog, twice or more."


def tolerance_of(backend_name):
    return TOLERANCE if backend_name in ("reference", *CPU_BACKENDS) else GPU_TOLERANCE


def stepped_logits(path, tokens, backend_name="cpu", cuts=()):
    """Chunks of prefill, then four steps of decode."""
    model, limits = LoadedModel(path), Limits(pages=10, context=96 if len(tokens) <= 96 else 320, rows=64, states=1)
    spans = pairwise([*range(0, len(tokens) - 4, 33), *range(len(tokens) - 4, len(tokens) + 1)])
    chunks = [Chunk(0, tokens[start:stop], start, range(pages_for(stop)), stop - start, 0) for start, stop in spans]
    return through_stages(model, backend(backend_name, 1), limits, cuts, chunks)


def through_stages(model, where, limits, cuts, chunks):
    """The logits of each chunk's outputs, with a step for each chunk."""
    ranges = [range(*ends) for ends in pairwise([0, *cuts, model.family.layers])]
    stages, logits = [Stage(model.family, layers, where, model.file, limits) for layers in ranges], []
    for chunk in chunks:
        batch, values = Batch.of([chunk]), None
        for stage in stages:
            values = stage.forward(batch, values)
        logits.append(values.copy())
    for stage in stages:
        stage.close()
    return np.concatenate(logits)


def assert_llama_cpp_agrees(path, *flags):
    tokens, expected = llama_cpp.last_logits(path, TEXT, *flags)
    with Model(path, backend="cpu") as model:
        assert len(tokens) > 50
        assert squared_error(model.logits(tokens)[-1], expected) < TOLERANCE
