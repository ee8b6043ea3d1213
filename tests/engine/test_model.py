"""`Model` and `Features`, as a Python program uses them."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from layerline.engine import Features, LayerlineError, Lora, Model, Sampling


def test_threads_that_share_a_model_get_what_each_would_alone(tiny_model):
    def work(number):
        prompt = f"Prompt number {number}. " * (number + 1)
        answer = model.generate(prompt, Sampling(seed=number), max_tokens=40, ignore_end=True)
        return answer.tokens, model.logits(answer.tokens)

    with Model(tiny_model, backend="cpu", threads=1) as model, ThreadPoolExecutor(4) as threads:
        alone = list(map(work, range(8)))
        for (tokens, logits), expected in zip(threads.map(work, range(8)), alone, strict=True):
            assert tokens == expected[0]
            assert np.array_equal(logits, expected[1])


def test_a_closed_model_says_so(tiny_model):
    with Model(tiny_model, backend="cpu") as model:
        model.close()
    with pytest.raises(LayerlineError, match="closed"):
        model.generate("hi")


@pytest.mark.parametrize("lora", [(Lora("a.gguf"),), Lora("a.gguf"), "a.gguf", [Path("a.gguf")]], ids=repr)
def test_an_adapter_may_be_named_in_any_usual_way(lora):
    assert Features(lora=lora).lora == (Lora(Path("a.gguf")),)


def test_sizes_and_folders_may_be_text(tmp_path):
    assert Features(expert_cache="2GiB").expert_cache == 2 << 30
    with pytest.raises(LayerlineError, match=r"no config\.json"):
        Model(tmp_path, cache_dir=str(tmp_path / "cache"))


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({"context": -1}, "context is -1"),
        ({"threads": 0}, "threads is 0"),
        ({"features": Features(lora=(Lora(Path("a.gguf")), Lora(Path("b.gguf"))))}, "one adapter"),
    ],
)
def test_what_cannot_be_obeyed_is_refused(tiny_model, options, phrase):
    with pytest.raises(LayerlineError, match=phrase):
        Model(tiny_model, **options)
