"""A worker on the WebGPU backend, beside one on the CPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from layerline.engine import Features, Model, Sampling

from conftest import TINY
from support.numbers import WEBGPU_NAME, needs_webgpu
from support.processes import layerline, pinned

pytestmark = needs_webgpu

PROMPT = np.random.default_rng(1).integers(TINY.vocabulary, size=90).tolist()


@pytest.mark.parametrize(
    ("features", "on_cpu"),
    [({}, ""), ({"kv_quant": "q8_0"}, "3 RopeAndCache and 3 Attention ops")],
    ids=["whole", "declined"],
)
def test_a_batch_agrees_with_the_reference_and_status_shows_what_is_on_the_cpu(processes, tiny_model, features, on_cpu):
    processes.coordinator(tiny_model, stages=pinned(host="0-2", gpu="3-5"), context=256, draft="ngram", **features)
    processes.worker("host")
    processes.worker("gpu", backend=WEBGPU_NAME)
    _, stage = processes.ready(2)["stages"]
    assert (stage["backend"], bool(stage["on_cpu"])) == (WEBGPU_NAME, bool(on_cpu)) and on_cpu in stage["on_cpu"]
    assert ("gpu runs on its CPU" in layerline("status", "--coordinator", processes.address).stdout) == bool(on_cpu)

    def answer(prompt):
        return processes.client.generate(prompt, Sampling(temperature=0), max_tokens=12, ignore_end=True)

    prompts = [PROMPT[:20] * 3, PROMPT[20:80], PROMPT[::-1]]
    with ThreadPoolExecutor(3) as pool, Model(tiny_model, backend="reference", features=Features(**features)) as judge:
        answers = [*pool.map(answer, prompts), answer(prompts[1][:50] + PROMPT[:9])]
        for one in answers:
            logits = judge.logits(one.prompt_tokens + one.tokens[:-1])[-12:]
            assert (logits.max(axis=1) - logits[range(12), one.tokens]).max() < 0.1  # the best token, or as good
    assert answers[-1].cached_tokens >= 32
