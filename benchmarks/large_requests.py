"""What the largest requests cost a coordinator, and how long they keep another client's health check waiting."""

import argparse
import http.client
import json
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

import grpc
import psutil
from layerline.engine.files.sources import resolve_model
from layerline.engine.files.synthetic.model import Shapes, write_synthetic
from layerline.engine.graph.formats import Q8_0
from layerline.proto import coordinator_pb2 as pb

from harness import cluster, free_address

SIZE = (8 << 20) - 1000
PROSE = "The quick brown fox, 12 times over. "
TINY = Shapes(
    "qwen3", layers=2, width=96, heads=4, kv_heads=2, head_size=32, ffn_width=160, vocabulary=1100, context=2048
)

Case = tuple[str, str, bytes]  # (label, route, body)


def repeated(frame: str, item: str, count: int = 0, separator: str = ",") -> bytes:
    """`frame` with items in place of its @: `count` of them, or as many as fit."""
    return frame.replace("@", separator.join([item] * (count or SIZE // len((item + separator).encode())))).encode()


def text(frame: str, item: str, count: int = 0) -> bytes:
    return repeated(frame, item, count, separator="")


def packed(**fields: Any) -> bytes:
    return pb.GenerateRequest(max_tokens=1, **fields).SerializeToString()


def large_bodies() -> Iterator[Case]:
    plain, chat = "/v1/completions", "/v1/chat/completions"
    prompt, messages = '{"max_tokens":1,"prompt":[@]}', '{"max_tokens":1,"messages":[@]}'
    said = messages.replace("@", '{"role":"user","content":"@"}')
    yield "400,000 floats", plain, repeated(prompt, "1.5", 400_000)
    yield "1,000,000 floats", plain, repeated(prompt, "1.5", 1_000_000)
    yield "1,000,000 ids", plain, repeated(prompt, "1234", 1_000_000)
    yield "1,000,000 nulls", plain, repeated(prompt, "null", 1_000_000)
    for item in "1.5", "{}", "[]", '"a"':
        yield f"8 MiB of {item}", plain, repeated(prompt, item)
    yield "8 MiB of prose", plain, text('{"prompt":"@"}', PROSE)
    yield "600,000 digits", plain, text('{"prompt":"@"}', "1", 600_000)
    for count, bias in (99_000, None), (299_000, 1), (49_152, -1.5):
        body = {"prompt": "a", "max_tokens": 1, "n": 16, "logit_bias": dict.fromkeys(range(count), bias)}
        yield f"logit_bias of {count:,} times {bias}", plain, json.dumps(body).encode()
    yield "a schema of 99,000 floats", plain, repeated('{"prompt":"a","json_schema":{"enum":[@]}}', "0.1234567", 99_000)
    yield "a grammar of 8 MiB", plain, text('{"prompt":"a","grammar":"root ::= @"}', "[a] ")
    yield "a grammar of 200 KB", plain, text('{"prompt":"a","max_tokens":1,"grammar":"root ::= @"}', "[a] ", 50_000)
    yield "8 MiB of prose", chat, text(said, PROSE)
    yield "8 MiB of control tokens", chat, text(said, "<|im_end|>")
    yield "33,000 tool results", chat, repeated(messages, f'{{"role":"tool","content":"{PROSE * 6}"}}', 33_000)
    call = {"function": {"name": "a", "arguments": json.dumps({"a": [{}] * 90_000})}}
    yield "8 MiB of arguments", chat, repeated(messages, json.dumps({"role": "assistant", "tool_calls": [call]}))
    for route, field in ("/v1/messages", "messages"), ("/v1/responses", "input"), ("/api/chat", "messages"):
        yield "99,000 wrong items", route, repeated(f'{{"{field}":[@]}}', "1", 99_000)
    yield "8 MiB of prose", "/v1/messages/count_tokens", text(said, PROSE)
    yield "8 MiB of prose", "/tokenize", text('{"content":"@"}', PROSE)
    yield "the same, with pieces", "/tokenize", text('{"with_pieces":true,"content":"@"}', PROSE)
    yield "8 MiB of one word", "/tokenize", text('{"content":"@"}', "a")
    yield "1,000,000 ids", "/detokenize", repeated('{"tokens":[@]}', "1234", 1_000_000)
    yield "8 MiB of ids", "gRPC", packed(tokens=pb.Tokens(ids=[1] * SIZE))
    yield "8 MiB of prose", "gRPC", packed(text=PROSE * (SIZE // len(PROSE)))
    yield "8 MiB of empty messages", "gRPC", packed(chat=pb.Chat(messages=[pb.ChatMessage()])) * (SIZE // 6)
    yield "logit_bias of 290,000", "gRPC", packed(text="a", sampling={"logit_bias": dict.fromkeys(range(290_000), 1)})
    yield "60 MiB", "gRPC", packed(text="a" * (60 << 20))


def long_answers() -> Iterator[Case]:
    label, fields = "n=16, 20 logprobs, 2,000 tokens", {"n": 16, "max_tokens": 2000, "ignore_eos": True}
    chat = {"messages": [{"role": "user", "content": "a"}], "logprobs": True, "top_logprobs": 20}
    yield label, "/v1/chat/completions", json.dumps(fields | chat).encode()
    yield label, "/v1/completions", json.dumps(fields | {"prompt": "a", "logprobs": 20}).encode()


def over_http(address: str, route: str, body: bytes) -> str:
    with closing(http.client.HTTPConnection(address, timeout=600)) as connection:
        connection.request("POST", route, body)
        response = connection.getresponse()
        while response.read(1 << 20):
            pass
        return str(response.status)


def over_grpc(address: str, body: bytes) -> str:
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        call: Any = channel.unary_stream("/layerline.v1.Coordinator/Generate")(body)
        return call.code().name if call.exception() else "OK"


def measure(send: Callable[[], str], coordinator: psutil.Process, address: str) -> str:
    outcome: list[str] = []
    sender = threading.Thread(target=lambda: outcome.append(send()))
    before = peak = coordinator.memory_info().rss
    cpu, started, longest = sum(coordinator.cpu_times()[:2]), time.perf_counter(), 0.0
    sender.start()
    with closing(http.client.HTTPConnection(address, timeout=600)) as probe:
        while sender.is_alive():
            asked = time.perf_counter()
            probe.request("GET", "/health")
            probe.getresponse().read()
            longest, peak = max(longest, time.perf_counter() - asked), max(peak, coordinator.memory_info().rss)
            sender.join(0.01)
    seconds, cpu = time.perf_counter() - started, sum(coordinator.cpu_times()[:2]) - cpu
    return f"{outcome[0]:16} {seconds:6.2f} {cpu:6.2f} {(peak - before) / 1e6:5.0f} {longest * 1e3:7.0f}"


def run(model: Path, cases: Iterator[Case], **keys: Any) -> None:
    address = free_address()
    with cluster(model, 1, "cpu", 1, flags=["--http", address], **keys) as running:
        over_http(address, "/tokenize", b'{"content": "warm"}')
        for label, route, body in cases:
            send = partial(over_grpc, running.address) if route == "gRPC" else partial(over_http, address, route)
            print(f"{route:26} {label:34}", measure(partial(send, body), running.coordinator, address), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    model = resolve_model(parser.parse_args().model)
    print(f"{'route':26} {'request':34} {'outcome':16} {'s':>6} {'CPU s':>6} {'+MB':>5} {'wait ms':>7}")
    run(model, large_bodies(), context=8192, cache_tokens=8192)
    with tempfile.TemporaryDirectory() as folder:
        write_synthetic(tiny := Path(folder, "tiny.gguf"), TINY, Q8_0)
        run(tiny, long_answers(), cache_tokens=16 * 2048)


if __name__ == "__main__":
    main()
