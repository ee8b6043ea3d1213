"""Sampling from a row's best logits alone gives the tokens that the whole row does."""

import numpy as np
import pytest
from layerline.engine import Sampling
from layerline.engine.graph import ops
from layerline.engine.graph.batch import Batch, Chunk, Limits
from layerline.engine.graph.program import Program
from layerline.engine.loaded_model import LoadedModel
from layerline.engine.runtime.single_stage import SingleStage
from layerline.engine.sampling.sampler import Sampler
from layerline.engine.sampling.top_k import TOP_K_LEAST, TOP_K_MOST, HasTopK, TopK
from layerline.engine.sampling.verify import sample_batch

from support.numbers import CUDA, VULKAN, WEBGPU, RandomTensors, backend


@pytest.mark.parametrize(
    ("settings", "least_served"),
    [
        ({"temperature": 0}, 200),
        ({}, 200),
        ({"temperature": 2, "top_p": 0.6, "min_p": 0, "top_k": 80}, 200),
        ({"repeat_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.2}, 20),
        ({"temperature": 0, "repeat_penalty": 3.0, "repeat_window": 1000}, 20),
        ({"repeat_penalty": 0.5}, 0),
        ({"top_k": 0}, 0),
        ({"logit_bias": {3: 50}}, 0),
    ],
    ids=str,
)
def test_a_shortlist_gives_the_same_tokens_or_declines(settings, least_served):
    random, served = np.random.default_rng(0), 0
    whole, short = (Sampler(Sampling(seed=1, **settings), [1]) for _ in range(2))
    favour = 3 * random.standard_normal(3000, np.float32)  # the same tokens stay likely, so penalties reach many
    for _ in range(200):
        logits = favour + random.standard_normal(3000, np.float32) / 4
        best = np.argsort(-logits)[:TOP_K_LEAST]
        token = short.sample_ranked(best, logits[best])
        served += token is not None
        assert (short.sample(logits.copy()) if token is None else token) == whole.sample(logits)
    assert served >= least_served


@pytest.mark.parametrize("name", [CUDA, VULKAN, WEBGPU])
@pytest.mark.parametrize("width", [5000, 151936])
def test_a_gpu_lists_exactly_the_best(name, width):
    x, out = ops.Buffer("x", width), ops.Buffer("out", width, per_output=True)
    executable = backend(name).compile(Program((ops.SelectOutputs(x, out),), x, out), RandomTensors(), Limits(1, 32, 8))
    assert isinstance(executable, HasTopK)
    logits = np.random.default_rng(0).standard_normal((5, width), np.float32)
    logits[1, [7, 4000, 90]] = 9  # ties
    logits[2], logits[3, 77], logits[4, 78] = 0, np.nan, np.inf
    lists = executable.run_top_k(Batch.of([Chunk(0, [0] * 5, 0, [0], 5)]), logits)
    for row in range(2):
        tokens, values = lists.ranked(row)
        assert len(tokens) >= TOP_K_LEAST
        assert tokens.tolist() == np.argsort(-logits[row], kind="stable")[: len(tokens)].tolist()
        assert values.tolist() == logits[row, tokens].tolist()
    for row in range(2, 5):
        assert len(lists.ranked(row)[0]) == 0
        assert np.array_equal(lists.whole_row(row), logits[row], equal_nan=True)


@pytest.mark.parametrize("is_faulty", [False, True])
def test_a_stage_stops_using_lists_that_are_wrong(is_faulty, tiny_model):
    class Listing(type(backend("reference"))):
        def compile(self, *arguments):
            executable = super().compile(*arguments)

            def run_top_k(batch, hidden):
                logits, table = executable.run(batch, hidden), np.zeros((1, 2 * (1 + TOP_K_MOST)), np.int32)
                best = np.argsort(-logits[0])[is_faulty:][:50]
                table[0, :51], table[0, 2 + TOP_K_MOST :][:50] = [50, *best], logits[0, best].view(np.int32)
                return TopK(table, logits.__getitem__)

            executable.run_top_k = run_top_k
            return executable

    stage = SingleStage(LoadedModel(tiny_model), Listing(backend("reference").device), 32)
    batch = Batch.of([Chunk(0, [1, 2, 3], 0, [0])])
    for _ in range(2):
        samplers, scored = {0: Sampler(Sampling(temperature=0), [1])}, stage.logits(batch)
        assert isinstance(scored, TopK) != is_faulty
        assert sample_batch(samplers, batch, scored).tokens == [stage.forward(batch).argmax()]
