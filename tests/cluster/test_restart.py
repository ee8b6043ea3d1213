"""Answers that outlive their coordinator."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from layerline.client import AsyncClient, Client, LayerlineError, Piece, Sampling, UnavailableError
from layerline.engine import Model

from support import faulty
from support.processes import eventually, pinned
from support.streams import SEEDED, Job

HALVES = pinned(a="0-2", b="3-5")
TOKENS = 400
PENALIZED = Sampling(temperature=1, seed=5, frequency_penalty=0.5, presence_penalty=0.5, logprobs=1)
LONG_TEXT = 'root ::= ([a-m]{3} [0-9] " "){60}'


def start(processes, model):
    """The workers crawl, so that no answer ends before `hurry`."""
    processes.coordinator(model, "--drain-timeout", 0, stages=HALVES)
    processes.worker("a", program=faulty.program(processes.folder / "fault"))
    processes.worker("b")
    processes.ready(stages=2)
    (processes.folder / "fault").write_text("crawl")


def hurry(processes):
    (processes.folder / "fault").write_text("")


def test_both_clients_ask_and_batch_go_on_after_a_kill_and_after_a_stop(processes, tiny_model):
    job, folder = Job(tiny_model, TOKENS), processes.folder
    with Model(tiny_model, backend="cpu") as model:
        long = {"max_tokens": TOKENS, "ignore_end": True}
        choices = [model.generate("hi", PENALIZED.seeded(index), **long) for index in range(2)]
        spelt = model.generate("hi", Sampling(seed=1), grammar=LONG_TEXT)
    (folder / "grammar").write_text(LONG_TEXT)
    (folder / "in.jsonl").write_text(json.dumps({"prompt": "hi", "grammar": LONG_TEXT, "seed": 1}))
    start(processes, tiny_model)
    read = [Piece() for _ in range(5)]

    def stream(whole, options):
        for piece in processes.client.stream("hi", SEEDED, **options):
            whole.extend(piece)
        return [piece.completion]

    async def stream_two():
        async with AsyncClient(processes.address) as client:
            completions = {}
            async for piece in client.stream("hi", PENALIZED, n=2, **long):
                read[3 + piece.index].extend(piece)
                completions[piece.index] = piece.completion
            return [completions[0], completions[1]]

    def lengths():
        return [len(processes.printed("ask")), *(len(whole.tokens) for whole in read)]

    def wait_for_tokens():
        eventually(lambda: processes.model().get("active_requests") == 7)
        before = lengths()
        eventually(lambda: all(length > earlier + 3 for length, earlier in zip(lengths(), before, strict=True)))

    ask = processes.start("ask", "ask", "hi", "--seed=1", "--grammar", folder / "grammar", *processes.joining)
    batch = processes.start("batch", "batch", folder / "in.jsonl", "--output", folder / "out.jsonl", *processes.joining)
    with ThreadPoolExecutor(4) as pool:
        answers = [pool.submit(stream, *pair) for pair in zip(read, job.options, strict=False)]
        answers.append(pool.submit(asyncio.run, stream_two()))
        wait_for_tokens()
        processes.kill("coordinator")
        processes.coordinator(tiny_model, "--drain-timeout", 0, stages=HALVES)
        wait_for_tokens()
        processes.running["coordinator"].terminate()
        assert processes.running["coordinator"].wait(60) == 0
        hurry(processes)
        processes.coordinator(tiny_model, stages=HALVES)
        completions = [completion for answer in answers for completion in answer.result(120)]

    for whole, completion, expected in zip(read, completions, [*job.expected, *choices], strict=True):
        assert (whole.text, whole.tokens) == (expected.text, expected.tokens)
        for name in "text", "tokens", "prompt_tokens", "finish_reason", "stop_string":
            assert getattr(completion, name) == getattr(expected, name)
        assert len(completion.logprobs) == len(expected.logprobs)
    assert (ask.wait(60), batch.wait(60)) == (0, 0)
    assert processes.printed("ask") == spelt.text + "\n"
    assert processes.log("ask").count("Lost the coordinator; waiting") == 2
    record = json.loads((folder / "out.jsonl").read_text())
    assert (record["text"], record["usage"]["completion_tokens"]) == (spelt.text, len(spelt.tokens))


def test_an_answer_fails_clearly_if_nothing_or_another_model_comes_back(processes, tiny_model, tiny_hybrid):
    start(processes, tiny_model)
    with Client(processes.address, reconnect=0.3) as hasty, ThreadPoolExecutor(1) as pool:
        closed = Client(processes.address)
        streams = [one.stream("hi", max_tokens=2000, ignore_end=True) for one in (processes.client, hasty, closed)]
        for pieces in streams:
            next(pieces)
        processes.kill("coordinator")
        waiting = pool.submit(list, streams[2])
        with pytest.raises(UnavailableError, match=r"gave up 0\.3 s after losing the coordinator: no coordinator"):
            list(streams[1])
        with pytest.raises(UnavailableError, match=r"^no coordinator answers"):
            hasty.generate("hi")
        closed.close()
        assert waiting.exception(60)  # long before its two minutes are up
    processes.coordinator(tiny_hybrid, name="tiny", stages=HALVES)
    with pytest.raises(LayerlineError, match=r"cannot go on, since the model's file.*ask again"):
        list(streams[0])
