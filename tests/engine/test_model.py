"""`Model` and `Features`, as a Python program uses them."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from layerline.engine import Features, LayerlineError, Lora, Model, Sampling
from layerline.engine.grammar.matcher import TokenTable, constraint_of
from layerline.engine.grammar.thinking_limit import ThinkingBudget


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


@pytest.mark.parametrize("kind", ["tiny_model", "tiny_hybrid"])
def test_streams_batches_and_cached_prefixes_give_what_a_fresh_model_does(request, kind):
    path, options = request.getfixturevalue(kind), {"max_tokens": 30, "ignore_end": True, "system": "Shared. " * 20}
    prompts, sampling = [f"Question {number}" for number in range(12)], Sampling(seed=1)

    def fresh(prompt):
        with Model(path, backend="cpu") as model:
            return model.generate(prompt, sampling, **options)

    expected = list(map(fresh, prompts))
    with Model(path, backend="cpu") as model:
        stream = model.stream(prompts[0], sampling, **options)
        pieces = [next(stream)]
        assert len(pieces[0].tokens) == 1
        model.logits([1, 2, 3])  # overwrites the cache under the open stream
        assert [one.tokens for one in model.generate_many(prompts, sampling, **options)] == [
            one.tokens for one in expected
        ]
        assert "".join(piece.text for piece in [*pieces, *stream]) == expected[0].text
        next(model.stream(prompts[1], sampling, **options))  # and is abandoned
        again = model.generate(prompts[1], sampling, **options)
    assert (again.tokens, again.cached_tokens >= 160, expected[1].cached_tokens) == (expected[1].tokens, True, 0)


def test_a_thinking_budget_holds_for_a_thought_that_the_model_opens():
    table = TokenTable([bytes([byte]) for byte in range(256)] + [b""], [256])
    limit, written = constraint_of(table, "", ThinkingBudget(3, "<t>", "</t>", list(b"</t>"))), bytearray()
    for wanted in "\n<t>abé-----<t>more".encode():
        logits = np.eye(257, dtype=np.float32)[wanted]
        limit.mask(logits, 1)
        written.append(logits.argmax())
        limit.consume(written[-1])
    assert written.decode() == "\n<t>abé</t>-<t>more"  # a character is finished first
