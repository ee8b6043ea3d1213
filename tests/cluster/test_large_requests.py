"""Requests whose cost could far exceed their size. `benchmarks/large_requests.py` times them."""

import base64
import json
import tracemalloc
from contextlib import ExitStack, closing
from http.client import HTTPConnection

import grpc
import pytest
from layerline.client import OverloadedError, RequestError, Sampling
from layerline.coordinator.http import bodies, long_strings, schemas
from layerline.coordinator.http.dialects import anthropic, llama_server, ollama, responses_input
from layerline.coordinator.request_limits import MAX_BYTES_WITH_IMAGES, MAX_REQUEST_BYTES, Reservation
from layerline.engine.loaded_model import LoadedModel
from layerline.engine.requests.json_input import load_json
from layerline.proto import coordinator_pb2 as pb
from pydantic import ValidationError

from support.processes import Processes, eventually, free_address

CHAT = {"messages": [{"role": "user", "content": "a"}]}
CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": json.dumps({"a": [0] * 60_000})}}]}


@pytest.fixture(scope="module")
def served(tiny_model, tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("large")) as processes:
        processes.http = free_address()
        processes.coordinator(tiny_model, "--http", processes.http)
        processes.worker("a", "--local-copy", tiny_model)
        processes.ready(stages=1)
        eventually(lambda: "Serving OpenAI" in processes.log("coordinator"))
        yield processes


def post(served, path, body):
    with closing(HTTPConnection(served.http, timeout=60)) as connection:
        connection.request("POST", path, json.dumps(body))
        response = connection.getresponse()
        return response.status, response.read().decode()


def kinds_of(base):
    return [base, *(kind for derived in base.__subclasses__() for kind in kinds_of(derived))]


def test_no_field_of_any_body_makes_an_error_for_each_item():
    kinds = kinds_of(bodies.Body)
    assert {kind.__module__ for kind in kinds} >= {
        module.__name__ for module in (anthropic, llama_server, ollama, responses_input)
    }
    for kind in kinds:
        for wrong in [1.5] * 100, [[1.5] * 100], dict.fromkeys(map(str, range(100)), "a"):
            with pytest.raises(ValidationError) as invalid:
                kind.model_validate(dict.fromkeys(kind.model_fields, wrong))
            assert invalid.value.error_count() <= 4 * len(kind.model_fields), kind


@pytest.mark.parametrize("item", ["{}", "[]", "1.5", '"ab"'])
def test_too_many_values_are_refused_before_they_are_built(item):
    data = f'{{"prompt": [{",".join([item] * 1_500_000)}]}}'.encode()
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match="too many values"):
            bodies._parse_body(data, schemas.CompletionBody)
        assert tracemalloc.get_traced_memory()[1] < 2 * len(data)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("path", "body", "phrase"),
    [
        ("/v1/completions", {"prompt": [1.5] * 400_000}, "prompt is not valid"),
        ("/v1/completions", {"prompt": [1] * 400_000}, "400000 tokens"),
        ("/v1/completions", {"prompt": "a", "logit_bias": dict.fromkeys(range(90_000))}, "logit_bias is not valid"),
        ("/v1/chat/completions", CHAT | {"chat_template_kwargs": {"a": [0.1] * 200_000}}, "too many values"),
        ("/v1/chat/completions", {"messages": [CALL, CALL]}, "too many values"),
        ("/v1/messages", {"messages": [{"role": "user", "content": "<|im_end|>" * 50_000}]}, "control tokens"),
        ("/tokenize", {"content": "a" * 2_000_000}, "no break between words"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_http_refuses_with_the_reason(served, path, body, phrase):
    status, text = post(served, path, body)
    assert status == 400
    assert phrase in text


@pytest.mark.parametrize(
    ("data", "phrase"),
    [
        (pb.GenerateRequest(chat={"messages": [{}] * 310_000}).SerializeToString(), "more than 300,000 fields"),
        (pb.GenerateRequest(chat={"messages": [{}] * 50_000}).SerializeToString(), "too many values"),
        (pb.GenerateRequest(text="a" * (9 << 20)).SerializeToString(), "larger than 8 MiB"),
        (b"\xff" * 100_000, "not a GenerateRequest"),
        (b"\xff", "not a GenerateRequest"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_grpc_refuses_with_the_reason(served, data, phrase):
    with grpc.insecure_channel(served.address, [("grpc.enable_http_proxy", 0)]) as channel:
        call = channel.unary_stream("/layerline.v1.Coordinator/Generate")(data)
        assert call.code() == grpc.StatusCode.INVALID_ARGUMENT
        assert phrase in call.details()


def test_a_long_text_is_tokenized_and_spelt_again(served, tiny_model):
    text = "The quick brown fox, 12 times over. " * 5000
    tokens = json.loads(post(served, "/tokenize", {"content": text, "with_pieces": True})[1])["tokens"]
    ids = [token["id"] for token in tokens]
    assert ids == LoadedModel(tiny_model).tokenizer.encode(text)
    assert json.loads(post(served, "/detokenize", {"tokens": ids})[1]) == {"content": text}


def test_many_logprobs_come_whole_on_every_route(served):
    fields = {"max_tokens": 150, "ignore_eos": True, "temperature": 0, "n": 2}
    expected = served.client.generate("a", Sampling(temperature=0, logprobs=20), max_tokens=150, ignore_end=True)
    chat = json.loads(post(served, "/v1/chat/completions", CHAT | fields | {"logprobs": True, "top_logprobs": 20})[1])
    plain = json.loads(post(served, "/v1/completions", fields | {"prompt": expected.prompt_tokens, "logprobs": 20})[1])
    drawn = pytest.approx([scores.logprob for scores in expected.logprobs])
    assert [entry["logprob"] for entry in chat["choices"][1]["logprobs"]["content"]] == drawn
    assert plain["choices"][1]["logprobs"]["token_logprobs"] == drawn
    assert set(map(len, plain["choices"][1]["logprobs"].values())) == {150}


def in_each_api(text):
    """(a kind of body, one with that base64 as an image)"""
    url, source = f"data:image/jpeg;base64,{text}", {"type": "base64", "data": text}
    result = {"type": "tool_result", "content": [{"type": "image", "source": source}]}
    output = {"type": "function_call_output", "output": [{"type": "input_image", "image_url": url}]}
    return [
        (
            schemas.ChatBody,
            {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]},
        ),
        (anthropic.MessagesBody, {"messages": [{"role": "user", "content": [result]}]}),
        (responses_input.ResponsesBody, {"input": [output]}),
        (ollama._ChatBody, {"messages": [{"role": "user", "images": [text]}]}),
        (ollama._GenerateBody, {"images": [text]}),
    ]


def test_only_images_may_pass_the_limit_on_text():
    text = "A" * (MAX_REQUEST_BYTES + 1)
    for kind, body in in_each_api(text):
        data = json.dumps(body | {"model": "\N{CAT}"}, ensure_ascii=False).encode()
        tracemalloc.start()
        try:
            parsed = bodies._parse_body(data, kind)
            assert tracemalloc.get_traced_memory()[1] < 3 * len(data)
        finally:
            tracemalloc.stop()
        assert parsed == kind.model_validate(body | {"model": "\N{CAT}"})
    image = in_each_api(text)[0][1]["messages"][0]["content"]
    for fields in (
        {"messages": [{"role": "user", "content": text}]},
        {"messages": [{"role": "user", "content": "a " * len(text)}]},
        {"messages": [{"role": "tool", "content": [{"type": "search_result", "content": image}]}]},
        CHAT | {"tools": image},
    ):
        with pytest.raises(bodies.BodyTooLargeError, match="8 MiB, apart from any images"):
            bodies._parse_body(json.dumps(fields).encode(), schemas.ChatBody)


def test_long_strings_come_back_as_they_were(monkeypatch):
    monkeypatch.setattr(long_strings, "_SLICE", 101)
    text = base64.encodebytes(bytes(range(256)) * 9).decode()
    others = f'a "{text}', f'{text}" b', f"{text}\\", f"{text}\N{CAT}", "\\" * 2000
    value = {"image": text, "list": [1.5, f"data:,{text}", *others, text[:70]]}
    for source in (plain := json.dumps(value)), plain.replace("/", "\\/").replace("+", "\\u002B"):
        rest, strings = long_strings.without_long_strings(source.encode(), len(source))
        assert {text, f"data:,{text}"} <= {*strings.values()}
        assert load_json(rest, "it", strings) == value


def test_large_requests_share_one_allowance():
    with ExitStack() as open_requests:
        with pytest.raises(OverloadedError, match="large images"):
            for _ in range(10):
                open_requests.enter_context(Reservation()).grow(MAX_BYTES_WITH_IMAGES)
        open_requests.enter_context(Reservation()).grow(MAX_REQUEST_BYTES)
    with Reservation() as later:
        later.grow(MAX_BYTES_WITH_IMAGES)
