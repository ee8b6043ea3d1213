"""The HTTP API through the real `openai` package, and the same abilities over gRPC, on two stages."""

import asyncio
import http.client
import json
import re

import numpy as np
import openai
import pytest
from layerline.client import AsyncClient, RequestError, Sampling
from layerline.engine import Model

from support.processes import Processes, eventually, free_address, layerline, pinned

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the openai package says so of completions

QUESTION = [{"role": "user", "content": "What is the capital of France?"}]
PICK = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {"type": "object", "properties": {"city": {"enum": ["Paris", "Rome"]}}, "required": ["city"]},
    },
}


class Api:
    def __init__(self, processes, model, stages, **settings):
        self.processes, self.address = processes, free_address()
        processes.coordinator(model, "--http", self.address, name="m", stages=stages, **settings)
        self.openai = openai.OpenAI(base_url=f"http://{self.address}/v1", api_key="unused", max_retries=0)
        self._model = model

    def start_workers(self):
        for name in "ab":
            self.processes.worker(name, "--local-copy", self._model)
        self.processes.ready(stages=2)
        eventually(lambda: "Serving OpenAI" in self.processes.log("coordinator"))
        return self

    def chat(self, messages=QUESTION, **fields):
        return self.openai.chat.completions.create(model="m", messages=messages, **{"temperature": 0, **fields})

    def send(self, path, body=None):
        connection = http.client.HTTPConnection(self.address, timeout=60)
        connection.request(
            "GET" if body is None else "POST", path, body if isinstance(body, bytes | None) else json.dumps(body)
        )
        return connection

    def call(self, path, body=None):
        connection = self.send(path, body)
        response = connection.getresponse()
        result = response.status, json.load(response), response.headers
        connection.close()
        return result

    def is_idle(self):
        model = self.processes.model()
        return model["ready"] and model["pages_in_use"] == model["active_requests"] == 0


@pytest.fixture(scope="module")
def api(smollm, tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("api")) as processes:
        yield Api(processes, smollm, pinned(a="0-16", b="17-29"), context=4096).start_workers()
        assert "Traceback" not in processes.log("coordinator")


def test_a_chat_streamed_and_not(api):
    whole = api.chat(max_tokens=30)
    assert "Paris" in whole.choices[0].message.content
    assert (whole.choices[0].finish_reason, whole.object, whole.model) == ("stop", "chat.completion", "m")
    parts = [{"role": "user", "content": [{"type": "text", "text": QUESTION[0]["content"]}]}]
    *chunks, last = api.chat(parts, max_tokens=30, stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]
    assert last.usage.total_tokens == whole.usage.prompt_tokens + whole.usage.completion_tokens
    assert last.usage.prompt_tokens_details.cached_tokens == whole.usage.prompt_tokens - 1


def test_a_follow_up_turn_computes_only_its_new_tokens(api):
    first = api.chat()
    second = api.chat([*QUESTION, first.choices[0].message, {"role": "user", "content": "And Italy's?"}], max_tokens=2)
    assert second.usage.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1


def test_n_choices_differ_and_a_seed_repeats_them(api):
    def texts(**fields):
        reply = api.chat(
            [{"role": "user", "content": "A poem?"}], n=3, seed=5, temperature=1.3, max_tokens=12, **fields
        )
        if not fields:
            return [choice.message.content for choice in reply.choices]
        deltas = [chunk.choices[0] for chunk in reply]
        return ["".join(delta.delta.content or "" for delta in deltas if delta.index == index) for index in range(3)]

    assert len(set(texts())) == 3
    assert texts(stream=True) == texts()


def test_completions_with_stops_batches_bias_and_penalties(api):
    def complete(prompt, **fields):
        return api.openai.completions.create(model="m", prompt=prompt, temperature=0, max_tokens=12, **fields)

    reply = complete(["1, 2, 3,", "a, b, c,"], stop=[" 6", " f"])
    assert [(choice.text, choice.finish_reason) for choice in reply.choices] == [(" 4, 5,", "stop"), (" d, e,", "stop")]
    assert "".join(chunk.choices[0].text for chunk in complete("1, 2, 3,", stop=" 6", stream=True)) == " 4, 5,"
    (seven,) = api.call("/tokenize", {"content": "7"})[1]["tokens"]
    assert complete("1, 2,", logit_bias={seven: 100}).choices[0].text == "7" * 12
    penalized = complete("1, 2, 3,", frequency_penalty=2, presence_penalty=2).choices[0].text
    assert penalized.count(",") < complete("1, 2, 3,").choices[0].text.count(",")


def test_logprobs_are_the_models_own(api, smollm):
    reply = api.openai.completions.create(model="m", prompt="The sky is", max_tokens=1, temperature=0, logprobs=3)
    with Model(smollm, backend="cpu") as model:
        logits = model.logits(model.tokenize("The sky is"))[-1].astype(np.float64)
    expected = np.sort(logits - np.log(np.exp(logits).sum()))[:-4:-1]
    table = reply.choices[0].logprobs
    assert list(table.top_logprobs[0].values()) == pytest.approx(expected, abs=1e-4)
    assert table.tokens == [reply.choices[0].text]
    choice = api.chat(logprobs=True, top_logprobs=2).choices[0]
    assert bytes(byte for entry in choice.logprobs.content for byte in entry.bytes).decode() == choice.message.content
    assert all(entry.logprob == entry.top_logprobs[0].logprob for entry in choice.logprobs.content)


def test_structured_output(api):
    schema = {"name": "city", "schema": {**PICK["function"]["parameters"], "additionalProperties": False}}
    reply = api.chat(response_format={"type": "json_schema", "json_schema": schema})
    assert json.loads(reply.choices[0].message.content) == {"city": "Paris"}
    echo = [{"role": "user", "content": 'Repeat this: {"a": 1}'}]
    reply = api.chat(echo, response_format={"type": "json_object"}, max_tokens=200)
    assert isinstance(json.loads(reply.choices[0].message.content), dict)
    reply = api.chat(extra_body={"grammar": 'root ::= "It is " [A-Z] [a-z]{1,2} "is"'})
    assert reply.choices[0].message.content == "It is Paris"
    asked = "ask", QUESTION[0]["content"], "--coordinator", api.processes.address
    assert layerline(*asked, "--grammar", 'root ::= "yes" | "no"').stdout in ("yes\n", "no\n")
    assert re.fullmatch(r"\s*[3-5]\s*", layerline(*asked, "--json-schema", '{"enum": [3, 4, 5]}').stdout)


def test_a_tool_call_and_its_result(api):
    fields = {"tools": [PICK], "tool_choice": "required", "parallel_tool_calls": False}
    choice = api.chat(**fields).choices[0]
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "weather")
    assert json.loads(call.function.arguments)["city"] in ("Paris", "Rome")
    with api.openai.chat.completions.stream(model="m", messages=QUESTION, temperature=0, **fields) as stream:
        (streamed,) = stream.get_final_completion().choices[0].message.tool_calls
    assert streamed.function.arguments == call.function.arguments
    assert api.chat(**fields, max_tokens=9).choices[0].finish_reason == "length"
    history = [*QUESTION, choice.message, {"role": "tool", "tool_call_id": call.id, "content": "Sunny"}]
    assert api.chat(history, tools=[PICK], tool_choice="none", max_tokens=5).choices[0].message.content


def test_grpc_and_the_async_client_offer_the_same(api):
    expected = api.chat(tools=[PICK], tool_choice="required", parallel_tool_calls=False, logprobs=True).choices[0]

    async def ask():
        async with AsyncClient(api.processes.address) as client:
            options = {"tools": [PICK], "tool_choice": "required", "parallel_tool_calls": False}
            result = await client.generate(QUESTION, Sampling(temperature=0, logprobs=0), **options)
            pieces = [piece async for piece in client.stream("A poem?", n=2, max_tokens=3)]
            with pytest.raises(RequestError, match="does not define"):
                await client.generate("hi", grammar="root ::= other")
            return result, pieces, await client.status()

    result, pieces, status = asyncio.run(ask())
    assert result.tool_calls[0].arguments == expected.message.tool_calls[0].function.arguments
    assert [scores.logprob for scores in result.logprobs] == [entry.logprob for entry in expected.logprobs.content]
    assert sorted(piece.index for piece in pieces if piece.completion) == [0, 1]
    assert status["models"][0]["ready"]


def test_models_health_and_tokens(api):
    assert [model.id for model in api.openai.models.list()] == [api.openai.models.retrieve("m").id] == ["m"]
    assert api.call("/health")[:2] == (200, {"status": "ok"})
    text = "<|im_start|>Naïve 😀"
    tokens = api.call("/tokenize", {"content": text})[1]["tokens"]
    assert tokens[0] == 1
    assert api.call("/detokenize", {"tokens": tokens})[1] == {"content": text}
    with pytest.raises(openai.BadRequestError, match="it can write text"):
        api.openai.embeddings.create(model="m", input="hi")


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


BAD_CHATS = [
    ({"guided_choice": ["yes", "no"]}, 400, "guided_choice is not supported: use grammar"),
    ({"functions": [{"name": "f"}]}, 400, "use tools"),
    (b"{not json", 400, "not valid JSON"),
    (b"\xff\xfe\x00", 400, "not valid JSON"),
    (b"[]", 400, "not a JSON object"),
    (b"[" * 100_000, 400, "nests more than 64"),
    (b" " * (9 << 20), 413, "8 MiB"),
    ({"messages": None}, 400, "messages"),
    ({"messages": []}, 400, "messages is empty"),
    ({"messages": [{"role": "wizard", "content": "hi"}]}, 400, "role"),
    ({"messages": [{"role": "user", "content": 5}]}, 400, "content"),
    ({"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}, 400, "input_audio"),
    ({"messages": [{"role": "user", "content": "word " * 5000}]}, 400, "context holds 4096"),
    ({"messages": [{"role": "user", "content": "x" * 4_000_000}]}, 400, "context holds 4096"),
    ({"messages": [{"role": "assistant", "tool_calls": [{"function": 5}]}]}, 400, "tool_calls"),
    ({"model": "gpt-4"}, 404, "there is no model 'gpt-4'"),
    ({"temperature": "hot"}, 400, "temperature"),
    ({"temperature": float("nan")}, 400, "temperature"),
    ({"top_p": 1.5}, 400, "top_p"),
    ({"max_tokens": -2}, 400, "max_tokens"),
    ({"n": 1000}, 400, "n is 1000"),
    ({"seed": 10**30}, 400, "seed"),
    ({"stop": ["x" * 300]}, 400, "stop"),
    ({"logit_bias": {"999999": 1}}, 400, "logit_bias"),
    ({"logprobs": True, "top_logprobs": 99}, 400, "logprobs"),
    ({"grammar": "root ::= ("}, 400, "grammar is broken"),
    ({"grammar": 'root ::= "\ud800"'}, 400, "grammar"),
    ({"grammar": "#" * 300_000}, 400, "256 KiB"),
    ({"json_schema": nested(40)}, 400, "nests more than 32"),
    ({"json_schema": {"type": "array", "uniqueItems": True}}, 400, "uniqueItems"),
    ({"json_schema": {"$ref": "#/nowhere"}}, 400, "cannot be enforced"),
    ({"response_format": {"type": "xml"}}, 400, "response_format"),
    ({"tools": [{"type": "function"}]}, 400, "tool is malformed"),
    ({"tools": [PICK], "tool_choice": {"function": {"name": "other"}}}, 400, "tool_choice"),
    ({"tool_choice": "required"}, 400, "no tools"),
]


def test_bad_requests_get_a_4xx_that_names_the_cause_and_disturb_nobody(api):
    long_answer = {"messages": [{"role": "user", "content": "A story?"}], "max_tokens": 100}
    expected = api.chat(**long_answer).choices[0].message.content
    stream = api.chat(**long_answer, stream=True)
    for body, status, phrase in BAD_CHATS:
        result = api.call("/v1/chat/completions", body if isinstance(body, bytes) else {"messages": QUESTION, **body})
        assert (result[0], phrase in result[1]["error"]["message"]) == (status, True), (phrase, result[1])
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == expected
    assert api.call("/v2/nothing")[0] == 404


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_during_prefill_frees_its_work_and_keeps_its_cache(api, stream):
    body = {"prompt": [100 + stream] * 4000, "stream": stream, "max_tokens": 1}
    busy = api.processes.model()["stages"][0]["busy_seconds"]
    connection = api.send("/v1/completions", body)
    eventually(lambda: api.processes.model()["stages"][0]["busy_seconds"] > busy)
    connection.close()
    eventually(api.is_idle)
    retry = api.call("/v1/completions", {"prompt": body["prompt"][:1500], "max_tokens": 1})[1]
    assert 48 <= retry["usage"]["prompt_tokens_details"]["cached_tokens"] < 1499


def test_before_workers_join_and_beyond_the_queue(processes, tiny_model):
    api = Api(processes, tiny_model, pinned(a="0-2", b="3-5"), max_running=64, max_queue=4)
    eventually(lambda: "Serving OpenAI" in processes.log("coordinator"))
    for status, content, _ in (api.call("/health"), api.call("/v1/completions", {"prompt": "hi"})):
        assert (status, "no worker has joined" in content["error"]["message"]) == (503, True)
    api.start_workers()

    # A stopped worker keeps every request waiting, for as long as it takes to look.
    body = {"prompt": "hi", "max_tokens": 20, "temperature": 0}
    expected = api.call("/v1/completions", body)[1]["choices"][0]["text"]
    with processes.frozen("b"):
        waiting = [api.send("/v1/completions", body) for _ in range(66)]
        leaver, stream = api.send("/v1/completions", body), api.send("/v1/completions", body | {"stream": True})
        eventually(lambda: processes.model()["active_requests"] == 68)
        status, content, headers = api.call("/v1/completions", body)
        assert (status, headers["Retry-After"], content["error"]["type"]) == (429, "1", "rate_limit_error")
        leaver.close()
        eventually(lambda: processes.model()["active_requests"] == 67)
        events = stream.getresponse()
        assert events.readline() == b": keep-alive\n"
    assert {json.load(connection.getresponse())["choices"][0]["text"] for connection in waiting} == {expected}
    assert events.read().endswith(b"data: [DONE]\n\n")
    eventually(api.is_idle)
