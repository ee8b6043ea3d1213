"""Coordinators and workers that are started by hand."""

import os
import pty
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from layerline.client import RequestError, Sampling, UnavailableError
from layerline.engine import Model

from support import pinned_cores
from support.numbers import needs_cuda
from support.processes import LAYERLINE, assert_one_line_error, eventually, layerline, layerline_json, pinned

SEEDED = Sampling(temperature=1.2, seed=9)
HALVES = pinned(a="0-2", b="3-5")


@pytest.fixture(scope="module")
def local(tiny_model):
    with Model(tiny_model, backend="cpu") as model:
        yield model


def start_halves(processes, model, **settings):
    processes.coordinator(model, stages=HALVES, **settings)
    processes.worker("a")
    processes.worker("b")
    processes.ready(stages=2)


def test_any_start_order_gives_the_same_answer(processes, tiny_model, local):
    processes.worker("b")
    eventually(lambda: "Waiting for the coordinator" in processes.log("b"))
    processes.coordinator(tiny_model, stages=HALVES)
    eventually(lambda: processes.status()["workers"])
    with pytest.raises(UnavailableError, match="not ready"):
        processes.client.generate("hi")
    processes.worker("a")
    processes.ready(stages=2)

    expected = local.generate("hi", SEEDED, max_tokens=40)
    pieces = list(processes.client.stream("hi", SEEDED, max_tokens=40))
    assert "".join(piece.text for piece in pieces) == pieces[-1].completion.text == expected.text
    flags = "--coordinator", processes.address
    answer = layerline_json("ask", "hi", *flags, "--temperature", 1.2, "--seed", 9, "--max-tokens", 40)
    assert answer["tokens"] == expected.tokens
    assert [(stage["worker"], stage["layers"]) for stage in answer["stages"]] == [("a", [0, 2]), ("b", [3, 5])]
    status = layerline_json("status", *flags)
    assert [(worker["name"], worker["state"]) for worker in status["workers"]] == [("a", "serving"), ("b", "serving")]
    assert "layers 3-5" in layerline("status", *flags).stdout

    fetched = [sum(file.stat().st_size for file in processes.folder.glob(f"cache-{name}/*/*")) for name in "ab"]
    assert all(0.4 < size / tiny_model.stat().st_size < 0.55 for size in fetched)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux pins threads")
def test_preparing_between_steps_changes_no_answer(processes, tiny_hybrid):
    processes.coordinator(tiny_hybrid, stages=HALVES)
    for name in "ab":
        processes.worker(name, program=pinned_cores.PROGRAM)
    processes.ready(stages=2)
    with Model(tiny_hybrid, backend="cpu") as local:
        for prompt in "hi", "there":
            expected = local.generate(prompt, SEEDED, max_tokens=40, ignore_end=True)
            assert processes.client.generate(prompt, SEEDED, max_tokens=40, ignore_end=True).tokens == expected.tokens
    assert [set(processes.printed(name).split()) for name in "ab"] == [{"expected", "warmed"}] * 2


def test_many_requests_in_a_small_cache_each_get_their_own_answer(processes, tiny_model, local):
    start_halves(processes, tiny_model, context=512, cache_tokens=768)
    prompts = [f"{'A shared beginning. ' * (number % 7)}Question {number}" for number in range(24)]
    with ThreadPoolExecutor(24) as pool:
        answers = list(pool.map(lambda prompt: processes.client.generate(prompt, SEEDED, max_tokens=200), prompts))
    assert [answer.tokens for answer in answers] == [local.generate(p, SEEDED, max_tokens=200).tokens for p in prompts]
    assert any(answer.cached_tokens > 32 for answer in answers)
    with pytest.raises(RequestError, match="the context holds 512"):
        processes.client.generate("long " * 200)

    abandoned = processes.client.stream("hi", ignore_end=True)
    next(abandoned)
    abandoned.close()
    eventually(lambda: (model := processes.model())["pages_in_use"] == model["active_requests"] == 0)


def test_a_model_too_large_for_one_worker_is_split(processes, tiny_model, local):
    processes.coordinator(tiny_model, context=1024)
    processes.worker("a", "--memory", "2.8MiB")
    eventually(lambda: "does not fit" in processes.model()["detail"])
    processes.worker("b", "--memory", "2.8MiB")
    processes.ready(stages=2)
    assert processes.client.generate("hi", SEEDED, max_tokens=9).text == local.generate("hi", SEEDED, max_tokens=9).text


def test_a_request_fails_with_the_reason_when_no_plan_is_left_and_service_returns(processes, tiny_model):
    start_halves(processes, tiny_model, recovery_wait=0.5)
    pieces = processes.client.stream("hi", ignore_end=True)
    next(pieces)
    processes.running["b"].kill()
    with pytest.raises(UnavailableError, match="b has not joined"):
        list(pieces)
    processes.worker("b")
    processes.ready(stages=2)
    processes.running["coordinator"].kill()
    processes.running["coordinator"].wait()
    processes.coordinator(tiny_model, stages=HALVES)
    processes.ready(stages=2)
    assert len(processes.client.generate("hi", max_tokens=3, ignore_end=True).tokens) == 3


def test_a_pin_in_the_policy_outranks_the_workers_choice_or_keeps_it_out(processes, tiny_model):
    rules = [
        {"match": {"name": "mac"}, "backend": "metal"},
        {"match": {"labels": {"old": "yes"}}, "backend": "generic"},
    ]
    processes.coordinator(tiny_model, fleet={"workers": rules})
    processes.worker("a", "--label", "old=yes", backend="reference")
    assert processes.ready(stages=1)["stages"][0]["backend"] == "generic"
    assert_one_line_error(layerline("worker", "--coordinator", processes.address, "--name", "mac"), "metal is pinned")
    refused = processes.status()["workers"][-1]
    assert (refused["name"], refused["state"]) == ("mac", "refused")
    assert "metal is pinned" in refused["detail"]


def test_unnamed_workers_on_one_host_both_join(processes, tiny_model):
    processes.coordinator(tiny_model)
    for name in "ab":
        processes.start(name, "worker", "--coordinator", processes.address, "--backend", "cpu")
    eventually(lambda: len({worker["name"] for worker in processes.status()["workers"]}) == 2)


def test_a_chat_on_a_terminal_remembers_earlier_turns(processes, smollm):
    processes.coordinator(smollm, stages=pinned(a="0-14", b="15-29"), context=512)
    for name in "ab":
        processes.worker(name, "--local-copy", smollm)
    processes.ready(stages=2)
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"My name is Ada.\nWhat is my name?\n/exit\n")
    command = [*LAYERLINE, "ask", "--coordinator", processes.address, "--temperature=0", "--max-tokens=24"]
    result = subprocess.run(command, stdin=terminal, capture_output=True, text=True, timeout=60)
    assert result.returncode == 0
    assert "Ada" in result.stdout.split("> ")[2]
    assert "cached" in result.stderr.splitlines()[-1]
    assert not list(processes.folder.glob("cache-*/*/*"))  # the local copy served

    for name in "ab":  # each holds at most the whole file's bytes, and 512 tokens of cache
        resident = psutil.Process(processes.running[name].pid).memory_info().rss
        assert resident < 1.15 * 0.6 * smollm.stat().st_size + 150e6


@needs_cuda
def test_a_cuda_worker_and_a_cpu_worker_share_a_pipeline(processes, tiny_model):
    processes.coordinator(tiny_model, stages=pinned(a="0-1", b="2-3", c="4-5"))
    for name, backend in zip("abc", ("cuda", "cpu", "cuda"), strict=True):
        processes.worker(name, backend=backend)
    assert [stage["backend"][:4] == "cuda" for stage in processes.ready(3)["stages"]] == [True, False, True]
    answer = processes.client.generate("A long prompt. " * 20, Sampling(temperature=0), max_tokens=200, ignore_end=True)
    with Model(tiny_model, backend="reference") as reference:
        logits = reference.logits(answer.prompt_tokens + answer.tokens[:-1])[-200:]
    shortfalls = logits.max(axis=1) - logits[range(200), answer.tokens]
    assert shortfalls.max() < 0.1  # every token is the reference's best, or within this of it
    assert (shortfalls == 0).mean() > 0.9
