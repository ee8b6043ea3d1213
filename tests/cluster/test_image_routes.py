"""Images through every front end, with a small random model on two stages."""

import asyncio
import base64
import io
import json
from contextlib import closing
from http.client import HTTPConnection

import anthropic
import grpc
import numpy as np
import ollama
import openai
import PIL.Image
import pytest
from layerline.client import AsyncClient, RequestError, Sampling
from layerline.coordinator.config.load import load_policy
from layerline.engine import Model
from layerline.engine.loaded_model import LoadedModel
from layerline.proto import coordinator_pb2 as pb
from layerline.proto.coordinator_pb2_grpc import CoordinatorStub

from support.browser import assert_looks_right, chromium, expect, region, watched_page
from support.processes import (
    Processes,
    assert_one_line_error,
    eventually,
    layerline,
    layerline_json,
    pinned,
)

QUESTION, GREEDY, TOKENS = "What is this?", Sampling(temperature=0), 12
FLAGS = "--temperature", 0, "--max-tokens", TOKENS


def picture(seed):
    colours = np.random.default_rng(seed).integers(0, 256, (3, 4, 3), np.uint8)
    PIL.Image.fromarray(colours).resize((64, 48)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


PICTURES = picture(1), picture(2)


def letters(data):
    return base64.b64encode(data).decode()


def url_of(data):
    return f"data:image/png;base64,{letters(data)}"


def asking(*parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": QUESTION}]}]


def openai_part(url):
    return {"type": "image_url", "image_url": {"url": url}}


def anthropic_part(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": letters(data)}}


@pytest.fixture(scope="module")
def served(encoders, tmp_path_factory):
    source = encoders / "idefics3.gguf"
    stages = pinned(a="0", b=f"1-{LoadedModel(source).family.layers - 1}")
    entry = {"source": str(source), "stages": stages}
    models = [entry | {"name": "m"}, entry | {"name": "blind", "mmproj": "none"}]
    with Processes(tmp_path_factory.mktemp("images")) as processes:
        processes.serve_on_two_stages(models)
        processes.url = url = f"http://{processes.http}"
        processes.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0)
        processes.anthropic = anthropic.Anthropic(base_url=url, api_key="unused", max_retries=0)
        yield processes


@pytest.fixture(scope="module")
def expected(encoders):
    """The answer to each picture, in one process."""
    with Model(encoders / "idefics3.gguf", backend="cpu") as model:
        answers = [model.generate(QUESTION, GREEDY, images=[data], max_tokens=TOKENS) for data in PICTURES]
    assert answers[0].text != answers[1].text
    return dict(zip(PICTURES, answers, strict=True))


def post(served, path, body):
    with closing(HTTPConnection(served.http, timeout=60)) as connection:
        connection.request("POST", path, json.dumps({"model": "m"} | body))
        response = connection.getresponse()
        return response.status, response.read().decode()


def through_chat(served, messages):
    reply = served.openai.chat.completions.create(model="m", messages=messages, temperature=0, max_tokens=TOKENS)
    return reply.choices[0].message.content


def through_responses(served, items, **fields):
    return served.openai.responses.create(model="m", input=items, temperature=0, max_output_tokens=TOKENS, **fields)


def through_anthropic(served, messages):
    reply = served.anthropic.messages.create(
        model="m", messages=messages, max_tokens=TOKENS, extra_body={"temperature": 0}
    )
    return reply.content[0].text


def response_items(data):
    parts = [{"type": "input_image", "image_url": url_of(data)}, {"type": "input_text", "text": QUESTION}]
    return [{"role": "user", "content": parts}]


def in_every_dialect(served, data):
    client, options = ollama.Client(served.url), {"temperature": 0, "num_predict": TOKENS}
    turn = {"role": "user", "content": QUESTION, "images": [data]}
    return {
        through_chat(served, asking(openai_part(url_of(data)))),
        through_responses(served, response_items(data)).output_text,
        through_anthropic(served, asking(anthropic_part(data))),
        client.chat("m", [turn], options=options).message.content,
        client.generate("m", QUESTION, images=[data], options=options).response,
        served.client.generate(QUESTION, GREEDY, model="m", images=[data], max_tokens=TOKENS).text,
    }


def test_every_dialect_sees_the_same(served, expected):
    for data, answer in expected.items():
        assert in_every_dialect(served, data) == {answer.text}


def test_an_image_may_exceed_the_limit_on_text(served, expected):
    assert in_every_dialect(served, PICTURES[0] + bytes(9 << 20)) == {expected[PICTURES[0]].text}


def test_tool_results_show_their_images(served):
    def answers(data):
        call = {"id": "c", "type": "function", "function": {"name": "look", "arguments": "{}"}}
        asked, said = {"role": "user", "content": QUESTION}, {"role": "assistant", "tool_calls": [call]}
        chat = [asked, said, {"role": "tool", "tool_call_id": "c", "content": [openai_part(url_of(data))]}]
        use = {"type": "tool_use", "id": "c", "name": "look", "input": {}}
        result = {"type": "tool_result", "tool_use_id": "c", "content": [anthropic_part(data)]}
        output = [{"type": "input_image", "image_url": url_of(data)}]
        items = [
            asked,
            {"type": "function_call", "call_id": "c", **call["function"]},
            {"type": "function_call_output", "call_id": "c", "output": output},
        ]
        assert post(served, "/v1/chat/completions", {"model": "blind", "messages": chat, "max_tokens": 1})[0] == 200
        return {
            through_chat(served, chat),
            through_responses(served, items).output_text,
            through_anthropic(
                served, [asked, {"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
            ),
            served.client.generate(chat, GREEDY, model="m", max_tokens=TOKENS).text,
        }

    (first,), (second,) = map(answers, PICTURES)
    assert first != second


def test_a_stored_response_keeps_its_images(served):
    items, more = response_items(PICTURES[0]), response_items(PICTURES[1])
    previous = through_responses(served, items)
    for turn in more, [{"role": "user", "content": "And?"}]:
        items = [*items, *(one.model_dump(exclude_none=True) for one in previous.output), *turn]
        previous, whole = (
            through_responses(served, turn, previous_response_id=previous.id),
            through_responses(served, items),
        )
        assert (previous.output_text, previous.usage.input_tokens) == (whole.output_text, whole.usage.input_tokens)


def test_python_takes_bytes_paths_and_parts(served, expected, tmp_path):
    data, fields = PICTURES[0], {"model": "m", "max_tokens": TOKENS}
    (path := tmp_path / "a.png").write_bytes(data)

    async def asynchronous():
        async with AsyncClient(served.address) as client:
            return await client.generate(QUESTION, GREEDY, images=[path], **fields)

    answers = [served.client.generate(QUESTION, GREEDY, images=one, **fields) for one in (data, str(path), [path])]
    for part in {"type": "image", "data": data}, openai_part(url_of(data)):
        answers.append(served.client.generate(asking(part), GREEDY, **fields))
    assert [one.tokens for one in (*answers, asyncio.run(asynchronous()))] == [expected[data].tokens] * 6
    for options, phrase in (
        ({"images": [tmp_path]}, "cannot read"),
        ({"images": [data], "raw": True}, "no place"),
        ({"images": PIL.Image.open(io.BytesIO(data))}, "give an image file's bytes"),
        ({"images": [bytes(33 << 20)] * 2}, "larger than 64 MiB"),
    ):
        with pytest.raises(RequestError, match=phrase):
            served.client.generate(QUESTION, model="m", **options)


def test_grpc_puts_bare_images_first_and_opens_no_path(served, expected, tmp_path):
    (path := tmp_path / "a.png").write_bytes(PICTURES[0])
    with grpc.insecure_channel(served.address, [("grpc.enable_http_proxy", 0)]) as channel:

        def tokens(**turn):
            chat = {"messages": [{"role": "user", **turn}]}
            request = pb.GenerateRequest(model="m", chat=chat, sampling={"temperature": 0}, max_tokens=TOKENS)
            return [token for event in CoordinatorStub(channel).Generate(request) for token in event.tokens]

        assert tokens(content=QUESTION, images=PICTURES[:1]) == expected[PICTURES[0]].tokens
        for part in {"type": "image", "data": str(path)}, openai_part(str(path)):
            with pytest.raises(grpc.RpcError, match=r"malformed|never opened"):
                tokens(more_json=json.dumps({"content": [part]}))


def test_http_opens_no_path_or_url(served, tmp_path):
    (path := tmp_path / "a.png").write_bytes(PICTURES[0])
    for name in str(path), path.as_uri(), f"{served.url}/dashboard/icon.svg":
        for route, body in (
            ("/v1/chat/completions", {"messages": asking(openai_part(name))}),
            ("/v1/chat/completions", {"messages": asking({"type": "image", "data": name})}),
            ("/v1/responses", {"input": asking({"type": "input_image", "image_url": name})}),
            ("/v1/messages", {"messages": asking({"type": "image", "source": {"type": "url", "url": name}})}),
            ("/api/chat", {"messages": [{"role": "user", "images": [name]}]}),
            ("/api/generate", {"images": [name]}),
        ):
            status, text = post(served, route, body)
            assert (status, "send the image's bytes" in text) == (400, True), text


@pytest.mark.parametrize(
    ("body", "phrase"),
    [
        ({"messages": asking(openai_part(url_of(PICTURES[0][:200])))}, "damaged or incomplete"),
        ({"messages": asking(openai_part(url_of(b"%PDF-1.7")))}, "messages[0].content[0] is PDF"),
        ({"messages": asking(*[openai_part(url_of(PICTURES[0]))] * 513)}, "512"),
        ({"messages": asking(openai_part(url_of(PICTURES[0]))), "model": "blind"}, "text"),
        ({"messages": asking(), "images": [letters(PICTURES[0])]}, "images is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(served, body, phrase):
    status, text = post(served, "/v1/chat/completions", body)
    assert status == 400
    assert phrase in text


def test_the_command_line(served, expected, encoders, tmp_path):
    (path := tmp_path / "a.png").write_bytes(PICTURES[0])
    at, answer = ("--coordinator", served.address, "--model", "m"), expected[PICTURES[0]]
    assert layerline_json("ask", QUESTION, "--image", path, *FLAGS, *at)["tokens"] == answer.tokens
    (alone := tmp_path / "model.gguf").write_bytes((encoders / "idefics3.gguf").read_bytes())
    local = "--workers", 2, "--backend", "cpu", "--mmproj", encoders / "mmproj-idefics3.gguf"
    assert layerline_json("run", alone, QUESTION, "--image", path, *FLAGS, *local)["tokens"] == answer.tokens
    assert_one_line_error(layerline("run", alone, "Hi", "--image", path), "has no mmproj file")
    assert_one_line_error(layerline("ask", "Hi", "--image", alone, *at), "model.gguf", "convert it")

    chat = layerline("chat", "--json", "--image", path, *FLAGS, *at, input=f"{QUESTION}\nAnd?\n")
    first, second = map(json.loads, chat.stdout.splitlines())
    history = [*asking(openai_part(url_of(PICTURES[0]))), {"role": "assistant", "content": first["text"]}]
    follow_up = served.client.generate([*history, {"role": "user", "content": "And?"}], model="m", max_tokens=1)
    assert (first["tokens"], second["prompt_tokens"]) == (answer.tokens, follow_up.prompt_tokens)


def test_a_batch_takes_data_urls_and_no_paths(served, expected, tmp_path):
    def run(*lines):
        (tmp_path / "in").write_text("\n".join(map(json.dumps, lines)))
        at = "--coordinator", served.address, "--model", "m"
        return layerline("batch", tmp_path / "in", "--output", tmp_path / "out", *FLAGS, *at)

    (path := tmp_path / "a.png").write_bytes(PICTURES[0])
    assert_one_line_error(run({"prompt": QUESTION, "images": [str(path)]}), "line 1", "not a path")
    run({"prompt": QUESTION, "images": [url_of(PICTURES[0])]}, {"messages": asking(openai_part(url_of(PICTURES[1])))})
    texts = [json.loads(line)["text"] for line in (tmp_path / "out").read_bytes().splitlines()]
    assert texts == [answer.text for answer in expected.values()]


def test_the_fleet_file_names_the_encoder(tmp_path):
    entries = "{source: a, mmproj: eyes.gguf, image_tokens: 256}, {source: b, mmproj: None}, {source: c, mmproj: off}"
    (tmp_path / "fleet.yaml").write_text(f"models: [{entries}]")
    features = [model.features for model in load_policy(tmp_path / "fleet.yaml").models]
    assert [one.mmproj for one in features] == [str(tmp_path / "eyes.gguf"), "none", "none"]
    assert [one.image_tokens for one in features] == [256, 0, 0]


def test_the_dashboard_attaches_images(served, expected):
    give = """(target, [kind, name, letters]) => {
        const data = new DataTransfer();
        const bytes = Uint8Array.from(atob(letters), (one) => one.charCodeAt(0));
        data.items.add(new File([bytes], name, { type: "image/png" }));
        const options = { bubbles: true, cancelable: true, clipboardData: data, dataTransfer: data };
        target.dispatchEvent(new (kind === "paste" ? ClipboardEvent : DragEvent)(kind, options));
    }"""

    def say(text):
        with page.expect_request("**/chat/completions") as sent:
            box.fill(text)
            page.keyboard.press("Enter")
        expect(chat.locator(".prompt").last).to_have_text(text)
        expect(chat.get_by_role("button", name="Send")).to_be_visible()
        return sent.value.post_data_json["messages"]

    with chromium() as browser, watched_page(browser) as page:
        page.goto(served.url)
        chat = region(page, "Chat")
        box = chat.get_by_label("Message", exact=True)
        chat.get_by_text("Settings").click()
        chat.get_by_label("Temperature").fill("0")
        chat.get_by_label("Most tokens").fill(str(TOKENS))
        with page.expect_file_chooser() as chooser:
            chat.get_by_role("button", name="Attach images").click()
        files = {"<b>.png": ("image/png", PICTURES[0]), "a.heic": ("image/heic", b"a")}
        chooser.value.set_files(
            [{"name": name, "mimeType": kind, "buffer": data} for name, (kind, data) in files.items()]
        )
        expect(chat.get_by_role("alert")).to_contain_text("a.heic is not supported")
        for kind in "paste", "drop":
            box.evaluate(give, [kind, f"{kind}.png", letters(PICTURES[1])])
        expect(chat.get_by_role("img")).to_have_count(3)
        expect(chat.get_by_role("img", name="<b>.png")).to_have_js_property("naturalWidth", 64)
        assert_looks_right(page, "attachments")
        for kind in "paste", "drop":
            chat.get_by_role("button", name=f"Remove {kind}.png").press("Enter")
            expect(box).to_be_focused()
        asked = asking(openai_part(url_of(PICTURES[0])))
        assert say(QUESTION) == asked
        chat.get_by_role("button", name="Copy answer").click()  # what is shown has passed through Markdown
        eventually(lambda: page.evaluate("navigator.clipboard.readText()") == expected[PICTURES[0]].text)

        box.evaluate(give, ["drop", "large.png", letters(large := PICTURES[1] + bytes(2 << 20))])
        expect(chat.get_by_role("img")).to_have_count(2)
        assert say(QUESTION)[::2] == asked + asking(openai_part(url_of(large)))
        page.reload()
        expect(chat.get_by_text("large.png was too large")).to_be_visible()
        assert say("And?")[:3:2] == [*asked, {"role": "user", "content": QUESTION}]
        assert_looks_right(page, "images")

        chat.get_by_label("Model").select_option("blind")
        expect(chat.get_by_role("button", name="Attach images")).to_have_count(0)
        box.evaluate(give, ["paste", "a.png", letters(PICTURES[0])])
        expect(chat.get_by_role("alert")).to_contain_text("blind reads text only")
