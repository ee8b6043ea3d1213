"""Each kind of layer, served by real processes, gives one process's tokens whatever happens on the way."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from layerline.engine import Model, Sampling

from support.processes import eventually, pinned

OPTIONS = {"sampling": Sampling(temperature=1.0, seed=3), "ignore_end": True}


LAST_LAYERS = {
    "gemma4-small": 5,
    "gpt-oss": 2,
    "nemotron_h_moe": 3,
    "deepseek-v3": 2,
    "deepseek4": 3,
    "glm5-next": 4,
    "qwen4exp": 3,
}


@pytest.mark.parametrize("name", LAST_LAYERS)
def test_batching_reuse_preemption_and_recovery_change_no_token(families, processes, name):
    path, random = families / f"{name}.gguf", np.random.default_rng(0)
    processes.coordinator(path, context=256, cache_tokens=512, stages=pinned(a="0-1", b=f"2-{LAST_LAYERS[name]}"))
    processes.worker("a"), processes.worker("b")
    prompts = [[*range(70), *random.integers(256, size=20).tolist()] for _ in range(5)]  # three fill the cache
    with Model(path, backend="cpu") as model:
        expected = [model.generate(prompt, max_tokens=150, **OPTIONS).tokens for prompt in prompts]
    processes.ready(stages=2)

    def ask(prompt, max_tokens=150):
        return processes.client.generate(prompt, max_tokens=max_tokens, **OPTIONS)

    assert ask(prompts[0], 20).tokens == expected[0][:20]
    assert ask([*prompts[0], *expected[0][:20], 5], 1).cached_tokens >= 96
    with ThreadPoolExecutor(len(prompts)) as pool:
        assert [answer.tokens for answer in pool.map(ask, prompts)] == expected
        with processes.frozen("b"):  # so that it dies with steps under way
            answers = pool.map(ask, prompts)
            eventually(lambda: processes.model()["active_requests"] > 0)
            processes.running["b"].kill()
        processes.worker("b")
        assert [answer.tokens for answer in answers] == expected
