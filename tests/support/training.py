"""Small training jobs in one process, and the seeded adapters whose gradients golden/generate_training.py takes."""

import json
from itertools import pairwise
from pathlib import Path

import numpy as np
from layerline.engine.graph.training_program import Sizes
from layerline.engine.training.forward import LoraShape
from layerline.engine.training.program import StageOps
from layerline.engine.training.stage import NO_TARGET, MicroBatch, TrainingStage

from .numbers import CPU_BACKENDS

TRAINING_CPUS = [name for name in CPU_BACKENDS if not name.startswith("emulated")]
GOLDEN = Path(__file__).parents[1] / "golden" / "training.npz"
# These are in hf_models, and the rest in converted_families.
CONVERTED = "llama-biased", "llama-3", "qwen2", "qwen3", "mixtral", "qwen3moe", "gemma3", "qwen35", "qwen35moe"
MODELS = *CONVERTED, "gemma4", "gemma4-experts", "gemma4-small"
SHAPE = LoraShape(rank=2, alpha=3, targets="all")
SIZES = Sizes(tokens=130, longest=70)


# Thirty steps on SmolLM2-135M. A short system message stands in for its long one.
REAL_SETTINGS = {"lr": 5e-4, "epochs": 3, "batch_size": 1, "warmup": 3, "weight_decay": 0.1, "seed": 7}
_FACTS = map(json.loads, (Path(__file__).parents[2] / "docs" / "facts.jsonl").read_text().splitlines()[22:32])
REAL_CHATS = [
    [
        {"role": role, "content": text}
        for role, text in zip(("system", "user", "assistant"), ("Hi", *fact.values()), strict=True)
    ]
    for fact in _FACTS
]


def sequence(length, seed):
    tokens = np.random.default_rng(seed).integers(1, 280, length + 1, np.int32)
    targets = np.where(np.arange(length) % 7 == 3, NO_TARGET, tokens[1:]).astype(np.int32)
    return MicroBatch(tokens[:-1], targets, np.array([length], np.int32))


SEQUENCES = [sequence(length, seed) for seed, length in enumerate([70, 1, 54])]  # two pieces of the loss
BATCH = MicroBatch.joined(SEQUENCES)


def loras_of(family, shape=SHAPE):
    return StageOps(family, range(family.layers), shape).loras


def seeded_parameters(loras):
    """B is not zero, or A would have no gradient."""
    return np.random.default_rng(0).uniform(-0.1, 0.1, loras[-1].end).astype(np.float32)


def by_weight(loras, vector):
    return {name: pair for lora in loras for name, pair in zip(lora.names, lora.matrices(vector), strict=True)}


def losses_and_gradients(model, backends, cuts=(), batches=(BATCH,), shape=SHAPE):
    """All the forward passes come first, so that every micro-batch is in flight at once."""
    family, stages, start, losses = model.family, [], 0, []
    parameters = seeded_parameters(loras_of(family, shape))
    for index, ends in enumerate(pairwise([0, *cuts, family.layers])):
        sizes = SIZES._replace(slots=len(batches) if ends[1] < family.layers else 1)
        stages.append(TrainingStage(family, range(*ends), backends[index % len(backends)], model.file, shape, sizes))
        stages[-1].set_parameters(parameters[start : (start := start + stages[-1].program.parameters)])
    passing = [None] * len(batches)
    for stage in stages[:-1]:
        passing = [stage.forward(batch, hidden) for batch, hidden in zip(batches, passing, strict=True)]
    for batch, hidden in zip(batches, passing, strict=True):
        losses.append(stages[-1].forward(batch, hidden))
        gradient = None
        for stage in reversed(stages):
            gradient = stage.backward(gradient)
    gradients = np.concatenate([stage.take_gradients() for stage in stages])
    for stage in stages:
        stage.close()
    return np.concatenate(losses), gradients


def pretend_capability(monkeypatch, capability):
    from layerline.engine.backends.cuda import training_launcher

    card = training_launcher.current_card()._replace(capability=capability)
    monkeypatch.setattr(training_launcher, "current_card", lambda: card)
