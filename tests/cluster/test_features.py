"""Compressed caches, sinks, offloading, expert caches, adapters and speculation, through real processes."""

import asyncio
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from layerline.client import AsyncClient
from layerline.engine import Features, Lora, Model, Sampling
from layerline.engine.files.synthetic.model import write_synthetic
from layerline.engine.graph.formats import Q8_0

from conftest import TINY, TINY_EXPERTS, TINY_HYBRID, TINY_WINDOWS
from support.adapters import write_adapter
from support.predictable import write_predictable
from support.processes import assert_one_line_error, eventually, layerline, layerline_json, pinned

GREEDY, WARM = Sampling(temperature=0), Sampling(temperature=1.0, seed=3)
PASSAGE = "The keeper of the old lighthouse climbed the stairs each night, trimmed the wick and wrote in his log. "


def random_prompts(count, length, vocabulary=TINY.vocabulary):
    return np.random.default_rng(0).integers(vocabulary, size=(count, length)).tolist()


def serve(processes, model, stages=("0-2", "3-5"), **settings):
    processes.coordinator(model, stages=pinned(a=stages[0], b=stages[1]), **settings)
    processes.worker("a"), processes.worker("b")
    return processes.ready(stages=2)


def expected_tokens(path, prompts, sampling, length, **features):
    with Model(path, backend="cpu", features=Features(**features)) as model:
        return [model.generate(prompt, sampling, max_tokens=length, ignore_end=True).tokens for prompt in prompts]


def answers(processes, prompts, sampling, length, names=None):
    def ask(prompt, name):
        return processes.client.generate(prompt, sampling, model=name, max_tokens=length, ignore_end=True)

    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(ask, prompts, names or [""] * len(prompts)))


def test_sinks_with_a_compressed_cache_go_past_the_trained_length(tiny_model, processes):
    features = {"kv_quant": "turbo:4", "attention": "sinks:4,100"}
    serve(processes, tiny_model, cache_tokens=1500, **features)
    prompts = random_prompts(3, TINY.context + 100)
    replies = answers(processes, prompts, WARM, 80)
    assert [reply.tokens for reply in replies] == expected_tokens(tiny_model, prompts, WARM, 80, **features)
    (first,) = answers(processes, prompts[:1], WARM, 5)
    (second,) = answers(processes, [follow_up := [*prompts[0], *first.tokens, 9]], WARM, 5)
    assert second.cached_tokens == len(follow_up) - 2
    assert [second.tokens] == expected_tokens(tiny_model, [follow_up], WARM, 5, **features)


@pytest.mark.parametrize("limit", [3, 100])
def test_max_running_sets_how_many_answers_are_written_at_once(limit, tiny_model, processes):
    assert serve(processes, tiny_model, max_running=limit, cache_tokens=20_000, draft="none")["max_running"] == limit
    prompts, length = random_prompts(min(4 * limit, 100), 4), 60

    async def follow_all():
        async def follow(prompt):
            tokens, times = [], []
            async for piece in client.stream(prompt, WARM, max_tokens=length, ignore_end=True):
                tokens += piece.tokens
                times.append(time.monotonic())
            return tokens, times[0], times[-1]

        async with AsyncClient(processes.address) as client:
            processes.running["a"].send_signal(signal.SIGSTOP)  # until all have arrived
            following = asyncio.gather(*map(follow, prompts))
            while (await client.status())["models"][0]["active_requests"] < len(prompts):
                await asyncio.sleep(0.01)
            processes.running["a"].send_signal(signal.SIGCONT)
            return await following

    texts, starts, ends = zip(*asyncio.run(follow_all()), strict=True)
    assert list(texts[::9]) == expected_tokens(tiny_model, prompts[::9], WARM, length)
    assert {len(text) for text in texts} == {length}
    began_before_any_ended = sum(start < min(ends) for start in starts)
    assert began_before_any_ended > 64 if limit == 100 else began_before_any_ended < len(prompts)


def test_two_conversations_larger_than_the_cache_compute_no_token_twice(tmp_path, processes):
    write_synthetic(
        path := tmp_path / "model.gguf", replace(TINY_HYBRID, architecture="qwen35moe", experts=(9, 2)), Q8_0
    )
    serve(processes, path, ("0-3", "4-5"), context=512, cache_tokens=512, kv_offload="1MiB", expert_cache="700KiB")
    texts, before = random_prompts(2, 400), processes.model()["computed_tokens"]
    for _ in range(3):
        for text in texts:
            (reply,) = answers(processes, [text], WARM, 10)
            assert [reply.tokens] == expected_tokens(path, [text], WARM, 10)
            text += [*reply.tokens, 1, 2]
    assert processes.model()["computed_tokens"] - before == sum(len(text) - 3 for text in texts)


def test_local_layers_keep_only_their_window_through_reuse_preemption_and_recovery(tmp_path, processes):
    write_synthetic(path := tmp_path / "model.gguf", TINY_WINDOWS, Q8_0)
    stages = serve(processes, path, context=4096, cache_tokens=4096, draft="ngram")["stages"]
    assert stages[0]["cache_bytes"] == 3 * (4 * 3 + 32) * 32 * 256  # three local layers' windows, not 4,096 tokens

    def uncut(prompts, length):
        """With every layer's whole text in one cache group."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("layerline.engine.runtime.single_stage.window_pool_pages", lambda window: 0)
            return expected_tokens(path, prompts, WARM, length)

    (long,) = random_prompts(1, 3000)
    (first,) = answers(processes, [long], WARM, 70)
    (second,) = answers(processes, [follow_up := [*long, *first.tokens, 9]], WARM, 5)
    assert second.cached_tokens == len(follow_up) - 2
    assert [first.tokens, second.tokens[:5]] == [uncut([long], 70)[0], uncut([follow_up], 5)[0]]
    assert first.tokens == expected_tokens(path, [long], WARM, 70)[0]

    prompts, before = random_prompts(4, 700), processes.model()["computed_tokens"]
    expected = uncut(prompts, 600)  # together they outgrow the cache
    with ThreadPoolExecutor(1) as pool:
        replies = pool.submit(answers, processes, prompts, WARM, 600)
        eventually(lambda: processes.model()["computed_tokens"] > before + 2500)
        processes.kill("b")
        processes.worker("b")
        assert [reply.tokens for reply in replies.result()] == expected
    assert processes.model()["recoveries"] == 1


def test_experts_that_are_pruned_from_a_workers_cache_are_fetched_again(tmp_path, processes):
    write_synthetic(path := tmp_path / "model.gguf", replace(TINY_EXPERTS, experts=(9, 2)), Q8_0)
    serve(processes, path, expert_cache="250KiB")
    assert layerline_json("cache", "--cache-dir", processes.folder / "cache-a", "--prune", "0")["models"] == []
    prompts = random_prompts(1, 20)
    assert [answers(processes, prompts, WARM, 20)[0].tokens] == expected_tokens(path, prompts, WARM, 20)
    assert "removed from the cache" in processes.log("a")


def test_adapters_are_chosen_by_name_and_keep_apart_in_the_prefix_cache(converted, tmp_path, processes):
    path, names = converted("llama-biased", "Q8_0"), ["model", "everything", "half"]
    lora = (
        Lora(write_adapter("everything", tmp_path / "everything")),
        Lora(write_adapter("stabilised", tmp_path / "s"), 0.5),
    )
    served = serve(processes, path, ("0-1", "2"), lora=["everything", {"path": "s", "scale": 0.5, "name": "half"}])
    assert served["adapters"] == names[1:]
    (prompt,) = random_prompts(1, 100, 250)
    expected = [expected_tokens(path, [prompt], GREEDY, 20, lora=one)[0] for one in ((), lora[:1], lora[1:])]
    assert len(set(map(tuple, expected))) == 3
    for cached in 0, 99:
        replies = answers(processes, [prompt] * 3, GREEDY, 20, names)
        assert [(reply.tokens, reply.cached_tokens) for reply in replies] == [(tokens, cached) for tokens in expected]
    for worker, count in ("a", 3 * (1 + 2 * 4)), ("b", 3 * (4 + 1)):  # three tensors for each op of its own layers
        assert "".join(f.read_text() for f in (tmp_path / f"cache-{worker}").rglob("*.json")).count(".lora_") == count


def test_ngram_drafts_leave_greedy_sampled_and_constrained_answers_as_they_are(smollm, processes):
    serve(processes, smollm, ("0-14", "15-29"), draft="ngram", context=512)
    schema = {"type": "array", "items": {"const": "one two three"}, "minItems": 5, "maxItems": 5}
    requests = [
        (PASSAGE * 3, GREEDY, {"raw": True}),
        (PASSAGE * 3, Sampling(seed=2), {"raw": True}),
        (PASSAGE * 3, GREEDY, {"raw": True, "stop": [" and wrote"]}),
        ("List things.", WARM, {"json_schema": schema}),
    ]
    with Model(smollm, backend="cpu") as model:
        for prompt, sampling, options in requests:
            actual, expected = (
                one.generate(prompt, sampling, max_tokens=60, **options) for one in (processes.client, model)
            )
            assert (actual.tokens, actual.text) == (expected.tokens, expected.text)
    assert len(json.loads(actual.text)) == 5
    assert processes.model()["accepted_guesses"] > 0


def test_a_draft_model_leaves_a_recurrent_models_answers_as_they_are(tiny_model, tmp_path, processes):
    """The draft is a stranger, so its tokens have to be taken back."""
    write_synthetic(path := tmp_path / "model.gguf", replace(TINY_HYBRID, layers=48), Q8_0)
    serve(processes, path, ("0-23", "24-47"), draft=str(tiny_model), draft_backend="generic")
    for prompt in random_prompts(2, 40):
        assert [answers(processes, [prompt], WARM, 150)[0].tokens] == expected_tokens(path, [prompt], WARM, 150)
    assert processes.model()["guessed_tokens"] > 0


@pytest.mark.parametrize("is_beside", [False, True], ids=["in the file", "beside it"])
def test_by_default_a_draft_head_is_used_and_leaves_answers_as_they_are(is_beside, tmp_path, processes):
    """With little cache, so that answers are preempted; then with prefixes to reuse, and after a worker's death."""
    path = write_predictable(tmp_path, is_beside)
    serve(processes, path, ("0-9", "10-15"), context=256, cache_tokens=384)
    prompts = random_prompts(3, 70)
    expected = expected_tokens(path, prompts, WARM, 120)
    assert answers(processes, prompts[:1], WARM, 120)[0].tokens == expected[0]
    assert processes.model()["accepted_guesses"] > 0  # after the first tries, their number depends on the times
    assert "Holding its draft head" in processes.log("b")
    assert [reply.tokens for reply in answers(processes, prompts, WARM, 120)] == expected
    if is_beside:
        pieces = processes.client.stream(prompts[0], WARM, max_tokens=120, ignore_end=True)
        tokens = next(pieces).tokens
        processes.kill("b"), processes.worker("b")
        assert tokens + [token for piece in pieces for token in piece.tokens] == expected[0]


def test_run_takes_the_features_as_flags(converted, tmp_path):
    path, adapter = converted("llama-biased", "Q8_0"), write_adapter("everything", tmp_path)
    flags = "--lora", f"{adapter}:0.5", "--kv-quant", "Q8_0", "--attention", "sinks:4,20", "--draft", "ngram"
    answer = layerline_json(
        "run", path, "Some words", "--raw", "--workers=2", "--backend=cpu", "--seed=3", "--max-tokens=40", *flags
    )
    features = Features(lora=(Lora(adapter, 0.5),), kv_quant="q8_0", attention="sinks:4,20")
    with Model(path, backend="cpu", features=features) as model:
        assert answer["tokens"] == model.generate("Some words", Sampling(seed=3), raw=True, max_tokens=40).tokens
    assert len(answer["stages"]) == 2


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("--kv-quant turbo:5", "--kv-quant: there is no cache type"),
        ("--attention sinks:4", "sinks:FIRST,LATEST"),
        ("--attention sinks:4,4000", "exceed the trained length"),
        ("--attention sinks:4,40 --kv-offload 1G", "none can be offloaded"),
        ("--attention sinks:4,40 --context 100", "leave the context out"),
        ("--expert-cache 1G", "has no experts"),
        ("--kv-offload much", "--kv-offload"),
        ("--draft ngram --draft-backend cpu", "is for a draft model"),
        ("--draft HuggingFaceTB/SmolLM2-135M-Instruct", "another vocabulary"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(flags, phrase, tiny_model, smollm):
    assert_one_line_error(layerline("run", tiny_model, "Hi", *flags.split()), phrase)


def test_a_plan_counts_the_features_memory(tmp_path):
    def memory(backend, **settings):
        model = {"source": "synthetic:qwen3-30b-a3b:Q4_K_M", "context": 4096, "cache_tokens": 4096, **settings}
        policy = {"models": [model], "fleet": [{"name": "pc", "backend": backend, "memory": "40GiB"}]}
        (tmp_path / "fleet.yaml").write_text(json.dumps(policy))
        return layerline_json("plan", "--config", tmp_path / "fleet.yaml")["models"][0]["stages"][0]["memory"]

    plain, small = memory("cuda"), memory("cuda", kv_quant="q8_0", expert_cache="4GiB", kv_offload="2GiB")
    assert (small["cache"], small["budget"]) == (plain["cache"] * 34 / 64, plain["budget"])
    assert 4 << 30 < small["weights"] < 6 << 30 < 16 << 30 < plain["weights"]
    assert memory("cpu", kv_offload="2GiB")["budget"] == 38 << 30


def test_a_request_of_32768_tokens_on_gemma_3_27b_needs_under_a_third_of_a_full_cache(tmp_path):
    policy = {"models": [{"source": "synthetic:gemma3-27b:Q4_K_M", "context": 32768}]}
    policy["fleet"] = [{"name": "pc", "backend": "cuda", "memory": "24GiB"}]
    (tmp_path / "fleet.yaml").write_text(json.dumps(policy))
    (stage,) = layerline_json("plan", "--config", tmp_path / "fleet.yaml")["models"][0]["stages"]
    full = 62 * 32768 * 2 * 16 * 128 * 2  # layers, tokens, keys and values, heads, head size, bytes
    assert 10 / 62 * full < stage["memory"]["cache"] < full / 3
