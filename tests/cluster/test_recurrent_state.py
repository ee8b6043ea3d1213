"""Models with experts and recurrent state, served by real processes."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from layerline.engine import Model, Sampling
from layerline.engine.files.synthetic.model import write_synthetic
from layerline.engine.graph.formats import Q8_0

from conftest import TINY, TINY_HYBRID
from support.processes import pinned

OPTIONS = {"sampling": Sampling(temperature=1.0, seed=3), "ignore_end": True}


@pytest.fixture
def hybrid(tmp_path):
    write_synthetic(tmp_path / "hybrid.gguf", replace(TINY_HYBRID, architecture="qwen35moe", experts=(10, 3)), Q8_0)
    return tmp_path / "hybrid.gguf"


def test_recurrent_state_survives_chunking_batching_reuse_and_preemption(hybrid, processes):
    # The first stage has no attention layer at all. Six answers of 350 tokens do not fit in the cache together.
    processes.coordinator(hybrid, context=512, cache_tokens=1024, stages=pinned(a="0-1", b="2-5"))
    processes.worker("a"), processes.worker("b")
    processes.ready(stages=2)
    random = np.random.default_rng(0)
    opening = random.integers(TINY.vocabulary, size=100).tolist()
    prompts = [opening + random.integers(TINY.vocabulary, size=50).tolist() for _ in range(6)]

    with Model(hybrid, backend="cpu") as model:

        def ask(prompt, max_tokens):
            return processes.client.generate(prompt, max_tokens=max_tokens, **OPTIONS)

        def checked(prompt, answer):
            assert answer.tokens == model.generate(prompt, max_tokens=len(answer.tokens), **OPTIONS).tokens
            return answer

        first = checked(prompts[0], ask(prompts[0], 20))
        follow_up, rewritten = [*prompts[0], *first.tokens, 5, 6], [*prompts[0][:-3], 9, 9, 9, 9]
        reused = [checked(prompt, ask(prompt, 20)).cached_tokens for prompt in (follow_up, rewritten, *prompts[1:3])]
        assert reused == [169, 128, 0, 96]
        with ThreadPoolExecutor(len(prompts)) as pool:
            for prompt, answer in zip(prompts, pool.map(ask, prompts, [200] * len(prompts)), strict=True):
                assert len(checked(prompt, answer).tokens) == 200
