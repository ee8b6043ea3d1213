"""The Responses, Anthropic and Ollama APIs through their own clients, on two stages."""

import json

import anthropic
import ollama
import openai
import pytest
from layerline.engine import Model, Sampling

from support.processes import Processes, eventually, free_address, pinned

KEY = "a-key-for-the-dialects"
QUESTION, SYSTEM = "What is the capital of France?", "Be brief."
ASKED = [{"role": "user", "content": QUESTION}]
CITY = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris"]}},
    "required": ["city"],
    "additionalProperties": False,
}


@pytest.fixture(scope="module")
def url(smollm, tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("cluster")) as processes:
        address = free_address()
        processes.coordinator(smollm, "--http", address, "--api-key", KEY, name="m", stages=pinned(a="0-14", b="15-29"))
        processes.client = type(processes.client)(processes.address, api_key=KEY)
        for name in "ab":
            processes.worker(name, "--local-copy", smollm)
        processes.ready(stages=2)
        eventually(lambda: "Serving OpenAI" in processes.log("coordinator"))
        yield f"http://{address}"


@pytest.fixture(scope="module")
def expected(smollm):
    with Model(smollm, backend="cpu") as model:
        answer = model.generate(QUESTION, Sampling(temperature=0), system=SYSTEM, max_tokens=30)
    assert "Paris" in answer.text and answer.finish_reason == "stop"
    return answer


def test_responses(url, expected):
    responses = openai.OpenAI(base_url=f"{url}/v1", api_key=KEY, max_retries=0).responses
    fields = {"model": "m", "input": QUESTION, "instructions": SYSTEM, "temperature": 0}
    whole = responses.create(**fields)
    assert (whole.output_text, whole.status) == (expected.text, "completed")
    assert (whole.usage.input_tokens, whole.usage.output_tokens) == (len(expected.prompt_tokens), len(expected.tokens))
    with responses.stream(**fields) as stream:
        assert "".join(event.delta for event in stream if event.type == "response.output_text.delta") == expected.text
        assert stream.get_final_response().output_text == expected.text
    assert responses.create(**fields, max_output_tokens=2).incomplete_details.reason == "max_output_tokens"
    shaped = responses.create(**fields, text={"format": {"type": "json_schema", "name": "c", "schema": CITY}})
    assert json.loads(shaped.output_text) == {"city": "Paris"}

    tools = {"tools": [{"type": "function", "name": "weather", "parameters": CITY}], "parallel_tool_calls": False}
    with responses.stream(**fields, **tools, tool_choice={"type": "function", "name": "weather"}) as stream:
        (call,) = stream.get_final_response().output
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Paris"})
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
    assert responses.create(model="m", input=[*ASKED, call, result], max_output_tokens=2, **tools).usage.output_tokens
    deep = {"type": "function_call", "name": "f", "arguments": '{"a":' * 600 + "1" + "}" * 600}
    with pytest.raises(openai.BadRequestError, match="tool_calls is malformed"):
        responses.create(model="m", input=[*ASKED, deep, result])


def test_anthropic(url, expected):
    messages = anthropic.Anthropic(base_url=url, api_key=KEY, max_retries=0).messages
    prompt = {"model": "m", "messages": ASKED, "system": SYSTEM}
    fields = {**prompt, "max_tokens": 60, "extra_body": {"temperature": 0}}
    whole = messages.create(**fields)
    assert (whole.content[0].text, whole.stop_reason) == (expected.text, "end_turn")
    asked = whole.usage.input_tokens + whole.usage.cache_read_input_tokens
    assert asked == messages.count_tokens(**prompt).input_tokens == len(expected.prompt_tokens)
    with messages.stream(**fields, stop_sequences=["never", "Paris"]) as stream:
        assert "".join(stream.text_stream) == expected.text.partition("Paris")[0]
        final = stream.get_final_message()
    assert (final.stop_reason, final.stop_sequence) == ("stop_sequence", "Paris")

    tools = [{"name": "weather", "input_schema": CITY}]
    with messages.stream(
        **fields, tools=tools, tool_choice={"type": "any", "disable_parallel_tool_use": True}
    ) as stream:
        final = stream.get_final_message()
    assert (final.stop_reason, final.content[0].name, final.content[0].input) == (
        "tool_use",
        "weather",
        {"city": "Paris"},
    )
    result = {"type": "tool_result", "tool_use_id": final.content[0].id, "content": "Sunny"}
    turns = [*ASKED, {"role": "assistant", "content": final.content}, {"role": "user", "content": [result]}]
    assert messages.create(model="m", messages=turns, tools=tools, max_tokens=2).usage.output_tokens

    document = [{"role": "user", "content": [{"type": "document", "source": {}}]}]
    with pytest.raises(anthropic.BadRequestError, match="'document' is not supported"):
        messages.create(model="m", messages=document, max_tokens=2)
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        anthropic.Anthropic(base_url=url, api_key="wrong").messages.create(**fields)


def test_ollama(url, expected):
    client, options = ollama.Client(url, headers={"Authorization": f"Bearer {KEY}"}), {"temperature": 0}
    assert [entry.model for entry in client.list().models] == ["m"]
    turns = [{"role": "system", "content": SYSTEM}, *ASKED]
    whole = client.chat("m:latest", turns, options=options)
    assert (whole.message.content, whole.done_reason, whole.eval_count) == (expected.text, "stop", len(expected.tokens))
    lines = list(client.generate("m", QUESTION, system=SYSTEM, options=options, stream=True))
    assert "".join(line.response for line in lines) == expected.text
    assert [line.done for line in lines] == [False] * (len(lines) - 1) + [True]
    assert client.generate("m", "1, 2, 3,", raw=True, options=options | {"stop": [" 6"]}).response == " 4, 5,"
    assert json.loads(client.chat("m", turns, format=CITY, options=options).message.content) == {"city": "Paris"}
    assert client.generate("m").done_reason == "load"
    assert client.generate("m", "Hi", options={"num_predict": 1, "stop": None, "top_k": -1}).eval_count == 1
    called = {"role": "assistant", "tool_calls": [{"function": {"name": "weather", "arguments": {"city": "Paris"}}}]}
    tools = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]
    turns += [called, {"role": "tool", "tool_name": "weather", "content": "Sunny"}]
    assert client.chat("m", turns, tools=tools, options={"num_predict": 2}).eval_count
    with pytest.raises(ollama.ResponseError, match="there is no model 'other'"):
        client.chat("other", turns)
