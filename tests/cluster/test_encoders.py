"""Models that pool or see, on two stages: against transformers, and past the death of either worker."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from layerline.client import RequestError, Sampling
from layerline.engine import Features, Model

from support.encoder_models import REAL_RESULTS, SMOLVLM, TEXTS, drawings, pictures, png, question
from support.processes import eventually, pinned

GREEDY = Sampling(temperature=0)


def start(processes, model, cut, last, **settings):
    processes.coordinator(model, stages=pinned(a=f"0-{cut - 1}", b=f"{cut}-{last}"), **settings)
    for name in "ab":
        processes.worker(name)
    processes.ready(stages=2)


def past_a_death(processes, victim, ask):
    """The victim is stopped before the request, so that steps are in flight when it dies."""
    computed = processes.model()["computed_tokens"]
    with ThreadPoolExecutor(1) as pool:
        with processes.frozen(victim):
            asked = pool.submit(ask)
            eventually(lambda: processes.model()["computed_tokens"] > computed)
            processes.running[victim].kill()
        processes.kill(victim)
        processes.worker(victim)
        return asked.result()


def test_the_real_smolvlm_answers_as_in_transformers(processes):
    start(processes, f"{SMOLVLM}:F16", 15, 29, context=1024)
    expected = np.load(REAL_RESULTS)
    for number, (picture, words) in enumerate(drawings()):
        answer = processes.client.generate(words, GREEDY, images=[png(picture)], max_tokens=24)
        assert answer.prompt_tokens == expected[f"prompt{number}"].tolist()
        assert answer.tokens == expected[f"answer{number}"].tolist()


@pytest.mark.parametrize("name", ["qwen35", "gemma3"])
def test_answers_about_pictures_are_batched_and_outlive_either_worker(processes, encoders, name):
    path, mmproj = encoders / f"{name}.gguf", str(encoders / f"mmproj-{name}.gguf")
    chats, options = [question(), *map(question, pictures())], {"max_tokens": 40, "ignore_end": True}
    with Model(path, backend="cpu", features=Features(mmproj=mmproj)) as alone:
        expected = [alone.generate(chat, Sampling(seed=1), **options).tokens for chat in chats]
    assert len(set(map(tuple, expected))) == len(chats)
    start(processes, path, 2, 3 if name == "qwen35" else 5, mmproj=mmproj, draft="ngram", prefix_cache=False)

    def ask():
        return [one.tokens for one in processes.client.generate_many(chats, Sampling(seed=1), **options)]

    assert past_a_death(processes, "a", ask) == past_a_death(processes, "b", ask) == expected


def test_embeddings_outlive_either_worker(processes, encoders):
    texts = [TEXTS[1][at % 70 :][: 1 + at % 90] for at in range(700)]
    with Model(encoders / "bert.gguf", backend="cpu") as alone:
        expected = alone.embed(texts)
    start(processes, encoders / "bert.gguf", 1, 2)
    for victim in "ab":
        assert np.array_equal(past_a_death(processes, victim, lambda: processes.client.embed(texts)), expected)
    assert processes.model()["active_requests"] == 0


def test_an_encoder_that_is_written_over_is_opened_again(processes, encoders, tmp_path):
    mmproj = shutil.copy(encoders / "mmproj-gemma3.gguf", tmp_path / "encoder.gguf")
    start(processes, encoders / "gemma3.gguf", 2, 5, mmproj=str(mmproj))
    expected = processes.client.generate(question(), GREEDY, max_tokens=8).tokens
    mmproj.write_bytes(mmproj.read_bytes())
    eventually(lambda: "Opened gemma3" in processes.log("coordinator"))
    processes.kill("a")
    shutil.rmtree(processes.folder / "cache-a")
    processes.worker("a")
    assert processes.client.generate(question(), GREEDY, max_tokens=8).tokens == expected


def test_a_stopping_coordinator_finishes_a_request_with_more_texts_than_run_at_once(processes, encoders):
    start(processes, encoders / "bert.gguf", 1, 2)
    assert processes.model()["cache_tokens"] < 16384  # it keeps no prefixes
    with pytest.raises(RequestError, match="decode it"):
        processes.client.embed([b"a"])
    with ThreadPoolExecutor(1) as pool:
        with processes.frozen("a"):
            asked = pool.submit(processes.client.embed, ["a text"] * 700)
            eventually(lambda: processes.model()["active_requests"])
            processes.running["coordinator"].terminate()
            eventually(lambda: "Stopping after" in processes.log("coordinator"))
        assert len(asked.result()) == 700
