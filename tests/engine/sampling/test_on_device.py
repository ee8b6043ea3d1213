"""A GPU draws the very tokens that the host would, and can go on from them by itself."""

from contextlib import closing

import numpy as np
import pytest
from layerline.engine.errors import RequestError
from layerline.engine.graph import ops
from layerline.engine.graph.batch import NO_TOKEN, Batch, Chunk, Limits
from layerline.engine.graph.program import Program
from layerline.engine.loaded_model import LoadedModel
from layerline.engine.runtime.stage import Stage
from layerline.engine.sampling.on_device import draws_of
from layerline.engine.sampling.params import Sampling
from layerline.engine.sampling.sampler import Sampler
from layerline.engine.sampling.verify import sample_batch

from support.numbers import RandomTensors, backend, needs_cuda

SETTINGS = [
    Sampling(temperature=0),
    Sampling(seed=1),
    Sampling(seed=-5, temperature=2.5, top_k=80, top_p=1, min_p=0),
    Sampling(seed=2**62, temperature=1, top_k=50, top_p=0.6, min_p=0),
    Sampling(seed=3, temperature=4, top_k=70, top_p=1, min_p=0.4),
    Sampling(seed=4, temperature=0.01, top_k=2, top_p=0.001),
]


@needs_cuda
@pytest.mark.parametrize("width", [200, 40_000])
def test_cuda_draws_what_the_host_draws(width):
    x, out, rows = ops.Buffer("x", width), ops.Buffer("out", width, per_output=True), len(SETTINGS)
    executable = backend("cuda").compile(
        Program((ops.SelectOutputs(x, out),), x, out), RandomTensors(), Limits(1, 32, 8)
    )
    random, drawn = np.random.default_rng(0), set()
    for position in range(8):
        logits = random.standard_normal((rows, width), np.float32)
        if position == 7:  # too many ties for a list
            logits[:2] = np.minimum(logits[:2], -1)
        samplers = [Sampler(sampling, [0] * (position + 1)) for sampling in SETTINGS]
        batch = Batch.of([Chunk(row, [0], position, [0]) for row in range(rows)])
        executable.start_drawing(batch, logits, draws_of(samplers))
        tokens = executable.drawn().tolist()
        assert tokens == [sampler.sample(row.copy()) for sampler, row in zip(samplers, logits, strict=True)]
        drawn |= {int((row > row[token]).sum()) for row, token in zip(logits, tokens, strict=True)}
    assert len(drawn) > 12  # ranks

    logits[1, 5], logits[2, 9], logits[3] = np.nan, np.inf, -np.inf
    executable.start_drawing(batch, logits, draws_of(samplers))
    assert [token == NO_TOKEN for token in executable.drawn()] == [False, True, True, True, False, False]


@pytest.mark.parametrize(
    "settings",
    [
        {"repeat_penalty": 1.1},
        {"presence_penalty": 1},
        {"logit_bias": {1: 1}},
        {"logprobs": 0},
        {"top_k": 0},
        {"top_k": 81},
    ],
    ids=str,
)
def test_what_needs_more_than_the_best_logits_stays_on_the_host(settings):
    plain = Sampler(Sampling(), [0])
    assert draws_of([plain]) is not None
    assert draws_of([plain, Sampler(Sampling(**settings), [0])]) is None


@needs_cuda
@pytest.mark.parametrize("fixture", ["tiny_model", "tiny_hybrid"])
def test_cuda_runs_ahead_to_the_same_text(fixture, request):
    model, limits = LoadedModel(request.getfixturevalue(fixture)), Limits(6, 64, 64, states=3)

    def text(runs_ahead):
        with closing(Stage(model.family, range(6), backend("cuda"), model.file, limits)) as stage:
            samplers = {at: Sampler(SETTINGS[at], [7] * (27 - 9 * at)) for at in range(3)}
            batch = Batch.of([Chunk(at, [7] * (27 - 9 * at), 0, [2 * at, 2 * at + 1], 1, at) for at in samplers])
            steps = []
            while not (runs_ahead and stage.can_draw(batch)) and len(steps) < 9:
                steps.append(sample_batch(samplers, batch, stage.logits(batch)).tokens)
                batch = batch.followed_by(steps[-1])
            if runs_ahead:
                assert stage.can_run_ahead and len(steps) == 3
                draws = draws_of([*samplers.values()])
                with pytest.raises(RequestError, match="outside its pages"):
                    stage.start_drawing(batch, None, draws, steps=40)
                device = stage.start_drawing(batch, None, draws, steps=6)
                for left in reversed(range(6)):  # the first sequence passes into its second page
                    if left:
                        device.draw_again()
                    steps.append(device.drawn().tolist())
            return steps

    assert text(runs_ahead=True) == text(runs_ahead=False)
