"""What coding agents and chat apps send, through the official clients, to a scripted model on two stages."""

import json
import urllib.error
import urllib.request

import anthropic
import ollama
import openai
import pytest
from layerline.coordinator.http.dialects.response_store import ResponseStore
from layerline.engine.errors import RequestError
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from support.processes import Processes, layerline
from support.replay import tool
from support.scripted_cluster import ScriptedCluster, xml_call
from support.vocabularies import needs_vectors

pytestmark = needs_vectors

READ = tool("read", ["path"], path={"type": "string"}, offset={"type": "integer"}, limit={"type": "integer"})
SCHEMA = READ["function"]["parameters"]
ARGUMENTS = {"limit": 5, "path": "a/" * 200, "offset": 2}
CALLS = f"Hm.\n</think>\n\nLet me look.\n\n{xml_call('read', **ARGUMENTS)}\n{xml_call('read', path='b')}"
ASKED = [{"role": "user", "content": "Hi"}]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("cluster")) as processes:
        yield ScriptedCluster(processes, "Qwen3.5-4B", 16384, aliases=["claude-*", "gpt-5"])


def post(cluster, path, body=None, **headers):
    """(the status, the reply or its events)"""
    request = urllib.request.Request(cluster.url + path, body and json.dumps({"model": "m"} | body).encode(), headers)
    try:
        with urllib.request.urlopen(request) as response:
            text = response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    events = [json.loads(line[6:]) for line in text.splitlines() if line.startswith("data: {")]
    return 200, events or json.loads(text)


def test_chat_streams_arguments_as_they_come(cluster):
    cluster.say(CALLS)
    fields = {"messages": ASKED, "tools": [READ], "stop": ["", "\n\n"], "top_k": 40.0, "logit_bias": [[3, False]]}
    whole = ChatCompletion.model_validate(post(cluster, "/v1/chat/completions", fields)[1])
    message = whole.choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm.", "Let me look.")
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == [ARGUMENTS, {"path": "b"}]
    assert whole.timings["predicted_n"] == whole.usage.completion_tokens

    def streamed(**more):
        events = post(cluster, "/v1/chat/completions", fields | {"stream": True} | more)[1]
        choices = [ChatCompletionChunk.model_validate(event).choices[0] for event in events]
        deltas = [call for choice in choices for call in choice.delta.tool_calls or ()]
        assert "".join(choice.delta.content or "" for choice in choices) == "Let me look."
        return "".join(one.function.arguments for one in deltas if one.index == 0), deltas, choices[-1].finish_reason

    arguments, deltas, reason = streamed()
    assert (json.loads(arguments), reason) == (ARGUMENTS, "tool_calls")
    assert [one.function.name for one in deltas if one.id] == ["read", "read"]
    begun, _, reason = streamed(max_tokens=200)
    assert (reason, arguments.startswith(begun), 100 < len(begun) < 200) == ("length", True, True)


def test_claude_code(cluster):
    cluster.say(CALLS, [("image left out", "Seen.</think>Done.")])
    messages = anthropic.Anthropic(base_url=cluster.url, api_key="unused", max_retries=0).messages
    tools = [{"name": "read", "input_schema": SCHEMA}, {"type": "web_search_20250305", "name": "web_search"}]

    def fields(nonce, turns):
        blocks = f"x-anthropic-billing-header: cc_version=2; cch={nonce};", "You are an agent. " * 200
        system = [{"type": "text", "text": text} for text in blocks]
        return {"model": "claude-haiku-9", "system": system, "messages": turns, "tools": tools, "max_tokens": 900}

    with messages.stream(**fields("1a2b3", ASKED)) as stream:
        first = stream.get_final_message()
    whole = anthropic.types.Message.model_validate(post(cluster, "/v1/messages", fields("77777", ASKED))[1])
    for thought, text, *calls in first.content, whole.content:
        assert (thought.thinking, text.text, [one.input for one in calls]) == (
            "Hm.",
            "Let me look.",
            [ARGUMENTS, {"path": "b"}],
        )
    parts = {"type": "image", "source": {}}, {"type": "tool_reference", "tool_name": "read"}
    results = [
        {"type": "tool_result", "tool_use_id": one.id, "content": [part]}
        for one, part in zip(first.content[2:], parts, strict=True)
    ]
    turns = [*ASKED, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    second = messages.create(**fields("9f9f9", turns))
    assert second.content[1].text == "Done."
    assert second.usage.cache_read_input_tokens > 10 * second.usage.input_tokens

    cluster.say(" green.")
    begun = [*ASKED, {"role": "assistant", "content": "Red,"}]
    assert [block.text for block in messages.create(model="m", messages=begun, max_tokens=50).content] == [" green."]
    assert post(cluster, "/v1/messages", {"model": "other", "messages": ASKED})[0] == 404


def test_codex_and_the_ai_sdk(cluster):
    patch = "*** Begin Patch\n+é\n*** End Patch"
    calls = xml_call("apply_patch", input=patch), xml_call("mcp__files__read", path="a")
    cluster.say("Hm.\n</think>\n\n" + "\n".join(calls), [("RESULT", "So.</think>Done.")])
    tools = [
        {
            "type": "custom",
            "name": "apply_patch",
            "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
        },
        {
            "type": "namespace",
            "name": "mcp__files__",
            "description": "",
            "tools": [{"type": "function", "name": "read", "parameters": SCHEMA}],
        },
        {"type": "web_search"},
    ]
    fields = {"model": "gpt-5", "input": "Hi", "tools": tools}
    events = list(
        map(
            TypeAdapter(ResponseStreamEvent).validate_python,
            post(cluster, "/v1/responses", fields | {"stream": True})[1],
        )
    )
    for first in Response.model_validate(post(cluster, "/v1/responses", fields)[1]), events[-1].response:
        _, custom, named = first.output
        assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "apply_patch", patch)
        assert (named.namespace, named.name, json.loads(named.arguments)) == ("mcp__files__", "read", {"path": "a"})
        assert first.usage.output_tokens_details.reasoning_tokens > 0

    responses = openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="unused", max_retries=0).responses
    results = [{"type": f"{one.type}_output", "call_id": one.call_id, "output": "RESULT"} for one in (custom, named)]
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    seconds = [
        responses.create(**fields | {"input": [*ASKED, *first.output, *results]}),
        responses.create(**fields | {"input": [*ASKED, *references, *results]}),
        responses.create(**fields | {"input": results}, previous_response_id=first.id, store=False),
    ]
    assert {(one.output_text, one.usage.input_tokens) for one in seconds} == {("Done.", seconds[0].usage.input_tokens)}
    assert seconds[0].usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - 32
    with pytest.raises(openai.BadRequestError, match="is not stored"):
        responses.create(**fields, previous_response_id=seconds[2].id)


def test_stored_responses_are_bounded_and_kept_from_other_keys():
    store = ResponseStore(max_bytes=10_000)
    store.put("quiet", "item_q", "x")
    for number in range(100):
        store.put("busy", f"item_{number}", "x" * 1000)
    assert store.get("quiet", "item_q", "item_").source == '"x"'
    assert store.get("busy", "item_99", "item_")
    for tenant, identifier in ("busy", "item_90"), ("busy", "item_q"), ("", "item_99"):
        with pytest.raises(RequestError, match="is not stored"):
            store.get(tenant, identifier, "item_")


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/chat/completions", {"messages": ASKED, "thinking_token_budget": 10}),
        ("/v1/chat/completions", {"messages": ASKED, "reasoning": {"max_tokens": 10}, "tools": [READ]}),
        ("/v1/responses", {"input": "Hi", "thinking_budget": 10}),
        ("/v1/messages", {"messages": ASKED, "thinking": {"type": "enabled", "budget_tokens": 10}}),
        ("/api/chat", {"messages": ASKED, "thinking_budget": 10, "stream": False}),
    ],
)
def test_a_thinking_budget_ends_the_thought(cluster, path, fields):
    cluster.say("0123456789" + "x" * len("</think>") + "Answer.")
    reply = json.dumps(post(cluster, path, fields)[1])
    assert '"0123456789"' in reply and '"Answer."' in reply


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        ("/v1/chat/completions", {"messages": ASKED, "reasoning_effort": "none"}),
        ("/v1/responses", {"input": "Hi", "reasoning": {"effort": "none"}}),
        ("/v1/messages", {"messages": ASKED, "thinking": {"type": "disabled"}}),
        ("/v1/messages", {"messages": ASKED, "reasoning_effort": "none"}),
        ("/v1/chat/completions", {"messages": ASKED, "thinking": {"type": "disabled"}}),
        ("/api/generate", {"prompt": "Hi", "think": False, "stream": False}),
    ],
)
def test_thinking_is_switched_off_on_every_route(cluster, path, fields):
    cluster.say("On.", [("</think>", "Off.")])
    assert '"Off."' in json.dumps(post(cluster, path, fields)[1])


def test_fields_that_change_the_answer_are_obeyed_or_refused(cluster):
    cluster.say("abc")
    assert (
        post(cluster, "/v1/completions", {"prompt": "x", "stop_token_ids": [ord("c")]})[1]["choices"][0]["text"] == "ab"
    )
    assert post(cluster, "/v1/completions", {"prompt": "x", "mirostat": 0, "typical_p": 1.0})[0] == 200
    for path, fields in (
        ("/v1/completions", {"min_tokens": 3}),
        ("/api/generate", {"options": {"mirostat": 2}}),
        ("/v1/responses", {"stop_token_ids": [5]}),
    ):
        status, text = post(cluster, path, {"prompt": "x"} | fields)
        assert (status, "is not supported: use" in text) == (400, True)
    scored = ollama.Client(cluster.url).generate("m", "x", raw=True, logprobs=True, top_logprobs=2).logprobs
    assert [(one.token, len(one.top_logprobs)) for one in scored[:3]] == [("a", 2), ("b", 2), ("c", 2)]


def test_a_full_context_drops_the_oldest_turns(cluster):
    cluster.say("</think>Wrong.", [("OLDEST", "</think>Kept."), ("SYSTEM", "</think>Dropped.")])
    turns = [{"role": "system", "content": "SYSTEM"}, {"role": "user", "content": "OLDEST"}]
    turns += [{"role": role, "content": "x" * 2000} for _ in range(5) for role in ("assistant", "user")]
    reply = post(cluster, "/api/chat", {"messages": turns, "stream": False})[1]
    assert (reply["message"]["content"], reply["dropped_messages"]) == ("Dropped.", 6)
    assert post(cluster, "/api/chat", {"messages": turns, "truncate": False})[0] == 400
    assert post(cluster, "/v1/chat/completions", {"messages": turns})[0] == 400
    lines = "\n".join(["OLDEST" + "x" * 9000, "y" * 9000, "z"])
    chat = layerline("chat", "--coordinator", cluster.processes.address, "--system", "SYSTEM", input=lines)
    assert chat.stdout.split() == ["Kept.", "Dropped.", "Dropped."]
    assert chat.stderr.count("the oldest 2 messages were dropped") == 1


def test_apps_learn_of_the_model(cluster):
    client = ollama.Client(cluster.url)
    (listed,), (loaded,), shown = client.list().models, client.ps().models, client.show("m:latest")
    assert (listed.details.quantization_level, loaded.context_length, listed.size > 0) == ("Q8_0", 16384, True)
    assert (shown.modelinfo["qwen3.context_length"], shown.capabilities) == (16384, ["completion", "tools", "thinking"])
    (entry,) = post(cluster, "/v1/models")[1]["data"]
    assert (entry["context_length"], entry["meta"]["size"], entry["quantization"]) == (16384, listed.size, "Q8_0")
    assert post(cluster, "/props")[1]["default_generation_settings"]["n_ctx"] == 16384
    for origin in "app://obsidian.md", "vscode-webview://0abc", "tauri://localhost":
        assert post(cluster, "/api/version", Origin=origin)[1]["version"]
    for origin in "https://app.example", "null", "https://evil.example/app://x":
        assert post(cluster, "/api/version", Origin=origin)[0] == 403


def test_llama_servers_completion(cluster):
    cluster.say("abc;def")
    whole = post(cluster, "/completion", {"prompt": "x", "stop": [";"], "n_probs": 2})[1]
    assert (whole["content"], whole["stop_type"], whole["stopping_word"]) == ("abc", "word", ";")
    assert len(whole["completion_probabilities"]) == whole["timings"]["predicted_n"] == 4
    events = post(cluster, "/completion", {"prompt": "x", "n_predict": 2, "stream": True})[1]
    assert ("".join(event["content"] for event in events), events[-1]["stop_type"]) == ("ab", "limit")
    for path, fields in (
        ("/infill", {"input_suffix": "b"}),
        ("/v1/completions", {"suffix": "b"}),
        ("/api/generate", {"suffix": "b"}),
    ):
        status, text = post(cluster, path, {"prompt": "a"} | fields)
        assert (status, "no fill-in-the-middle tokens" in text) == (400, True)
