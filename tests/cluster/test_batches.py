"""Scoring prompts, lists of prompts, `layerline batch`, and the Python clients' patience, on two stages."""

import asyncio
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from layerline.client import AsyncClient, Client, OverloadedError, RequestError, Sampling, UnavailableError
from layerline.engine import Model
from layerline.engine.sampling.sampler import log_softmax

from support.processes import Processes, assert_one_line_error, eventually, free_address, layerline, pinned

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the openai package says so of completions

GREEDY = Sampling(temperature=0)
PROMPTS = [f"Prompt {number}" for number in range(256)]


def start(processes, model):
    address = free_address()
    processes.coordinator(
        model, "--http", address, name="m", max_running=64, max_queue=0, stages=pinned(a="0-3", b="4-5")
    )
    for name in "ab":
        processes.worker(name)
    processes.ready(stages=2)
    eventually(lambda: "Serving OpenAI" in processes.log("coordinator"))
    processes.completions = openai.OpenAI(base_url=f"http://{address}/v1", api_key="unused", max_retries=0).completions
    return processes


@pytest.fixture(scope="module")
def cluster(tiny_model, tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("cluster")) as processes:
        yield start(processes, tiny_model)


@pytest.fixture(scope="module")
def alone(tiny_model):
    with Model(tiny_model, backend="cpu") as model:
        yield model


def assert_scores(choice, tokens, model):
    rows = [log_softmax(row, row.max()) for row in model.logits(tokens)[:-1]]
    table = choice.logprobs
    assert (table.token_logprobs[0], table.top_logprobs[0]) == (None, None)
    np.testing.assert_allclose(
        table.token_logprobs[1 : len(tokens)],
        [row[token] for row, token in zip(rows, tokens[1:], strict=True)],
        atol=1e-5,
    )
    np.testing.assert_allclose(
        [max(top.values()) for top in table.top_logprobs[1 : len(tokens)]], [row.max() for row in rows], atol=1e-5
    )


def test_echo_scores_every_prompt_token_even_if_it_is_cached(cluster, alone):
    prompts = [np.random.default_rng(length).integers(1000, size=length).tolist() for length in (1, 2, 65, 300)]
    for limit in 0, 3:
        reply = cluster.completions.create(
            model="m", prompt=prompts, echo=True, logprobs=2, max_tokens=limit, extra_body={"ignore_eos": True}
        )
        assert reply.usage.completion_tokens == limit * len(prompts)
        for choice, tokens in zip(reply.choices, prompts, strict=True):
            assert len(choice.logprobs.tokens) == len(tokens) + limit
            assert_scores(choice, tokens, alone)
    chunks = list(cluster.completions.create(model="m", prompt="Echo me", echo=True, max_tokens=0, stream=True))
    assert [(chunk.choices[0].text, chunk.choices[0].finish_reason) for chunk in chunks] == [("Echo me", "length")]


def test_scoring_survives_a_dead_worker(processes, tiny_hybrid):
    start(processes, tiny_hybrid)
    tokens = np.random.default_rng(0).integers(1000, size=1500).tolist()
    with ThreadPoolExecutor() as threads, Model(tiny_hybrid, backend="cpu") as model:
        processes.running["b"].send_signal(signal.SIGSTOP)  # so that the prompt is on its way when it dies
        reply = threads.submit(
            processes.completions.create, model="m", prompt=tokens, echo=True, logprobs=1, max_tokens=0
        )
        eventually(lambda: processes.model()["active_requests"])
        processes.kill("b")
        processes.worker("b")
        assert_scores(reply.result().choices[0], tokens, model)


def test_lists_of_prompts_are_answered_in_order_though_the_queue_is_short(cluster, alone):
    options = {"raw": True, "max_tokens": 3}
    expected = [one.text for one in alone.generate_many(PROMPTS, GREEDY, **options)]
    assert len(set(expected)) > 5

    async def asynchronously():
        async with AsyncClient(cluster.address) as client:
            return await client.generate_many(PROMPTS, GREEDY, **options)

    reply = cluster.completions.create(model="m", prompt=PROMPTS, temperature=0, max_tokens=3)
    for answers in (
        reply.choices,
        cluster.client.generate_many(PROMPTS, GREEDY, **options),
        asyncio.run(asynchronously()),
    ):
        assert [one.text for one in answers] == expected
    with pytest.raises(openai.BadRequestError, match="from 1 to 256"):
        cluster.completions.create(model="m", prompt=[*PROMPTS, "x"])
    with pytest.raises(RequestError, match="this is one prompt"):
        cluster.client.generate_many("Hello")
    with pytest.raises(RequestError, match="the context holds"):
        cluster.client.generate_many(["a", "b" * 5000], max_tokens=1)


def test_clients_wait_for_a_place_and_keep_to_their_timeout(cluster):
    eventually(lambda: cluster.model()["active_requests"] == 0)
    with ThreadPoolExecutor() as threads, Client(cluster.address, timeout=0.3) as hasty:
        with cluster.frozen("b"):
            with pytest.raises(UnavailableError, match="within the timeout"):
                hasty.generate("a", max_tokens=1)
            eventually(lambda: cluster.model()["active_requests"] == 0)
            full = threads.submit(cluster.client.generate_many, PROMPTS[:64], max_tokens=1)
            eventually(lambda: cluster.model()["active_requests"] == 64)
            patient = threads.submit(cluster.client.generate, "a", max_tokens=1)
            with pytest.raises(OverloadedError):
                hasty.generate("a", max_tokens=1, timeout=1)
        assert (len(full.result()), len(patient.result().tokens)) == (64, 1)


def test_batch_keeps_order_and_resumes_after_a_kill(cluster, alone, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    lines = [json.dumps({"id": at, "prompt": prompt, "max_tokens": 1 + at % 7}) for at, prompt in enumerate(PROMPTS)]
    source.write_text("\r\n".join([*lines, "", json.dumps({"prompt": "x" * 5000})]), encoding="utf-8-sig")
    command = "batch", source, "--output", output, "--coordinator", cluster.address, "--temperature", 0
    cluster.start("batch", *command)
    eventually(lambda: output.exists() and output.read_text().count("\n") > 5)
    cluster.kill("batch")
    kept = "".join(output.read_text().splitlines(keepends=True)[:5])
    output.write_text(kept + '{"version": 1, "li')
    result = layerline(*command)
    assert result.returncode == 1 and "5 of them from before" in result.stderr and "1 of 257 lines" in result.stderr
    *records, refused = map(json.loads, output.read_text().split("\n")[:-1])
    expected = [alone.generate(prompt, GREEDY, max_tokens=1 + at % 7).text for at, prompt in enumerate(PROMPTS)]
    assert [(one["id"], one["text"]) for one in records] == list(enumerate(expected))
    assert (refused["line"], "the context holds" in refused["error"]) == (258, True)

    before = output.read_bytes()
    assert_one_line_error(layerline(*command, "--top-k", 3), "line 1", "answers other input")
    assert_one_line_error(layerline("batch", source, "--output", source, *command[4:]), "answers other input")
    for wrong in '{"prompt": "a"', '{"promt": "a"}', '{"prompt": "a", "top_k": "x"}', '{"prompt": 5}', "[]":
        source.write_text(f'"fine"\n{wrong}\n')
        assert_one_line_error(layerline(*command), "line 2")
    assert output.read_bytes() == before

    body = {"messages": [{"role": "user", "content": "a\ud83d"}], "max_tokens": 9.0, "stream": False, "logprobs": True}
    body |= {
        "logit_bias": [[5, -1]],
        "response_format": {"type": "json_schema", "json_schema": {"schema": {"const": 7}}},
    }
    source.write_text(json.dumps({"custom_id": "x", "body": body}))
    output.unlink()
    assert layerline(*command).returncode == 0
    record = json.loads(output.read_text())
    assert (record["id"], record["text"], len(record["logprobs"])) == ("x", "7", 2)
