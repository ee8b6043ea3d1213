"""The dashboard of a secured `layerline serve` with many models: Markdown, the Models and Usage pages, and a phone."""

import json
import re
import threading
from contextlib import contextmanager
from dataclasses import replace

import psutil
import pytest
from layerline.engine.files.synthetic.model import write_synthetic
from layerline.engine.graph.formats import Q8_0

from conftest import TINY
from support.browser import assert_looks_right, chromium, expect, region, watched_page
from support.mock_hub import MockHub
from support.processes import Processes, eventually, free_address, secrets_in
from support.stores import Stores

WORKER = "workstation_in_the_attic"
CODE = 'print("<b>&amp;</b>")\n\tindented ' + "and long " * 30
ANSWER = f"""# Title
Some **bold**, `a < b` &amp; [a link](https://example.invalid/page).
<script>alert(1)</script><img src=x onerror=alert(1)>
[script](javascript:alert(1)) [near](/dashboard/state) ![secret](https://example.invalid/leak.png)

3. three
   - nested

| Name | Count |
|---|--:|
| a | 1 |

```python
{CODE}
```
"""


@pytest.fixture(scope="module")
def served(tiny_model, tmp_path_factory):
    folder, hub = tmp_path_factory.mktemp("pages"), MockHub()
    with pytest.MonkeyPatch.context() as patch, Processes(folder) as processes:
        stores = Stores(folder / "home", patch)
        hub.stand_in(patch, folder)
        for number in range(10):
            write_synthetic(
                path := folder / f"{number}.gguf", replace(TINY, layers=1, ffn_width=32 + 32 * number), Q8_0
            )
            stores.ollama(f"found:{number}b", path.read_bytes())
        hub.repos["some/Pulled-GGUF"] = {"pulled-Q8_0.gguf": tiny_model.read_bytes()}
        config = processes.write_policy(
            {"models": [{"source": str(tiny_model)}], "workers": [{"match": {"name": "absent"}, "threads": 1}]}
        )
        flags = "--listen", processes.address, "--http", (http := free_address()), "--state-dir", processes.state
        flags += "--config", config, "--secure", "--no-https", "--threads", 1, "--backend", "cpu", "--name", WORKER
        processes.start("coordinator", "serve", *flags, "--label", "site=home")
        processes.use_secrets()
        processes.ready(stages=1)
        processes.url, processes.hub = f"http://{http}/", hub
        yield processes
    hub.stop()


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def page(browser, served):
    with watched_page(browser) as opened:
        opened.goto(served.url)
        enter(opened, "API key", served.key)
        yield opened


def enter(page, label, text):
    page.get_by_label(label, exact=True).fill(text)
    page.keyboard.press("Enter")


def unlock(page, served):
    page.get_by_role("button", name="Unlock").click()
    enter(page, "Admin key", served.key)
    expect(page.get_by_role("alert")).to_contain_text("needs the admin key")
    enter(page, "Admin key", secrets_in(served.state)["admin_key"])


@contextmanager
def own_worker_frozen(served):
    (worker,) = (
        one for one in psutil.Process(served.running["coordinator"].pid).children() if "worker" in one.cmdline()
    )
    worker.suspend()
    try:
        yield
    finally:
        worker.resume()


def answer_with(page, text, ending="data: [DONE]\n\n"):
    chunk = {"choices": [{"delta": {"content": text}, "finish_reason": None}]}
    page.unroute("**/chat/completions")
    page.route("**/chat/completions", lambda route: route.fulfill(body=f"data: {json.dumps(chunk)}\n\n{ending}"))


def test_markdown_is_rendered_and_never_becomes_markup_or_a_fetch(page):
    answer_with(page, ANSWER)
    enter(page, "Message", "show me")
    answer = page.locator(".answer")
    expect(answer.locator("h3, strong, ol[start='3'] ul li, td.right")).to_have_text(["Title", "bold", "nested", "1"])
    expect(answer).to_contain_text("a < b & a link.<script>alert(1)</script><img src=x onerror=alert(1)>")
    assert answer.locator("img, script").count() == 0
    links = answer.locator("a").evaluate_all("all => all.map((one) => [one.textContent, one.href, one.rel])")
    assert links == [
        ["a link", "https://example.invalid/page", "noopener noreferrer"],
        ["[image: secret]", "https://example.invalid/leak.png", "noopener noreferrer"],
    ]
    assert_looks_right(page, "markdown")

    page.evaluate("() => { window.readClipboard = navigator.clipboard.readText.bind(navigator.clipboard) }")
    answer.locator(".scrolls").focus()
    for tabs, key, subject, text in (1, "Enter", "code", CODE), (2, "Space", "answer", ANSWER):
        for _ in range(tabs):
            page.keyboard.press("Tab")
        page.keyboard.press(key)
        eventually(lambda text=text: page.evaluate("readClipboard()") == text)
        expect(page.get_by_role("button", name=re.compile(f"^Cop.* {subject}"))).to_be_focused()
        page.evaluate(
            "Object.defineProperty(navigator, 'clipboard', {value: undefined, configurable: true}), 0"
        )  # as on plain HTTP

    answer_with(page, "*" * 6000 + "deep" + "*" * 6000)
    enter(page, "Message", "again")
    expect(answer.last).to_have_text("deep")


def test_a_double_click_sends_once_and_a_failed_retry_keeps_the_partial_answer(page):
    held, chat = [], region(page, "Chat")
    page.route("**/chat/completions", lambda route: held.append(route))
    page.get_by_label("Message", exact=True).fill("hello")
    with page.expect_request("**/chat/completions"):
        page.get_by_role("button", name="Send").dblclick(delay=50)
    expect(chat.get_by_role("status", name="Progress")).to_contain_text("Reading the prompt")
    page.get_by_label("Message", exact=True).fill("a draft")
    page.get_by_role("button", name="Stop").dblclick(delay=50)
    expect(chat.locator(".summary")).to_have_text("stopped")
    expect(chat.locator(".prompt")).to_have_text(["hello"])

    answer_with(page, "Half an", ending="")
    enter(page, "Message", "go on")
    expect(chat.get_by_role("alert")).to_contain_text("broke before")
    page.route("**/chat/completions", lambda route: route.abort())
    page.get_by_role("button", name="Try again").click()
    expect(chat.get_by_role("alert")).to_contain_text("Interrupted: the coordinator does not answer")
    expect(chat.locator(".answer")).to_have_text("Half an")
    answer_with(page, "A whole answer")
    page.get_by_role("button", name="Try again").click()
    expect(chat.locator(".answer")).to_have_text("A whole answer")


def test_the_cluster_page_stays_short_and_a_phone_starts_with_the_chat(page, served):
    expect(page.locator(".model h2")).to_have_text(["tiny"])
    expect(page.locator(".other-models")).to_contain_text("10 more models")
    expect(page.get_by_text("it matches no worker")).to_be_visible()
    card = page.get_by_role("article", name=WORKER)
    expect(card.get_by_role("list", name="Labels")).to_have_text("site=home")
    expect(card).to_contain_text(f"Version{served.status()['version']}")
    state = page.request.get(f"{served.url}dashboard/state", headers={"X-Api-Key": served.key}).json()
    assert {name for sample in state["samples"] for name in sample["models"]} <= {"tiny"}

    page.set_viewport_size({"width": 360, "height": 740})
    box = page.get_by_label("Message", exact=True).bounding_box()
    assert box["y"] + box["height"] < 740
    assert card.get_by_role("heading").bounding_box()["height"] < 30  # one line


def test_a_request_for_an_unloaded_model_says_so_and_an_admin_sees_and_cancels_it(page, served):
    chat, tabs = region(page, "Chat"), page.get_by_role("navigation")
    chat.get_by_label("Model", exact=True).select_option(label="found:3b (not loaded)")
    with own_worker_frozen(served):
        enter(page, "Message", "hello")
        expect(chat.get_by_role("status", name="Progress")).to_contain_text(re.compile(r"Loading found:3b: \w"))
        tabs.get_by_text("Usage").click()
        expect(region(page, "Running requests").locator("tbody tr")).to_contain_text("defaultfound:3bqueued")
        expect(region(page, "Keys").locator("tbody td:first-child")).to_have_text(["default"])
        unlock(page, served)
        expect(region(page, "Keys").locator("tbody td:first-child")).to_have_text(["default", "(admin)"])
        assert_looks_right(page, "usage")
        page.get_by_role("button", name="Cancel").click()
        expect(page.get_by_text("None is running")).to_be_visible()
    tabs.get_by_text("Cluster").click()
    expect(chat.get_by_role("alert")).to_contain_text("an admin has cancelled")
    page.route("**/chat/completions", lambda route: route.continue_(post_data=shortened(route.request)))
    page.get_by_role("button", name="Try again").click()
    expect(chat.locator(".summary")).to_contain_text("3 tokens")


def shortened(request):
    return json.dumps(request.post_data_json | {"max_tokens": 3, "ignore_eos": True})


def test_an_admin_loads_unloads_pulls_and_removes_models(page, served):
    def row(name):
        return region(page, "Models").get_by_role("listitem", name=name, exact=True)

    for action in "load", "unload", "remove":
        asked = {"headers": {"X-Api-Key": served.key}, "data": {"model": "tiny"}}
        assert page.request.post(f"{served.url}dashboard/models/{action}", **asked).status == 403
    page.get_by_role("navigation").get_by_text("Models").click()
    expect(row("found:5b")).to_contain_text(re.compile(r"\d KiB · found on diskunloaded"))
    expect(row("found:5b").get_by_role("button")).to_be_disabled()
    unlock(page, served)
    for button, state in ("Load", "ready"), ("Unload", "unloaded"):
        page.get_by_role("button", name=f"{button} found:5b", exact=True).click()
        expect(row("found:5b").locator(".pill")).to_have_text(state)

    for source, problem in {"/a/path.gguf": "not on the Hugging Face Hub", "some/absent": "some/absent"}.items():
        enter(page, "Model on Hugging Face", source)
        expect(page.get_by_role("alert")).to_contain_text(re.compile(f"Could not add {source}: .*{problem}"))
    may_send = threading.Event()

    class Held(served.hub.RequestHandlerClass):
        def _send_file(self, data, headers):
            if self.server.sent >= self.server.per_request:
                may_send.wait(60)
            super()._send_file(data, headers)

    served.hub.RequestHandlerClass, served.hub.per_request = Held, 600 << 10  # so it waits part of the way
    enter(page, "Model on Hugging Face", "some/Pulled-GGUF:Q8_0")
    expect(page.get_by_role("progressbar", name="Download")).to_have_attribute(
        "aria-valuenow", re.compile(r"^[1-9]\d$")
    )
    assert_looks_right(page, "models")
    may_send.set()
    expect(row("Pulled-GGUF")).to_contain_text("added by an admin")
    expect(page.get_by_text("Pulled-GGUF is on offer")).to_be_visible()
    assert "ll1-admin" not in page.evaluate("JSON.stringify([sessionStorage, localStorage])")
    page.get_by_label("Filter").fill("pulled")
    expect(region(page, "Models").get_by_role("listitem")).to_have_count(1)
    page.get_by_role("button", name="Remove Pulled-GGUF").click()
    expect(page.get_by_text("Pulled-GGUF is removed. Its file stays")).to_be_visible()
    expect(row("Pulled-GGUF")).to_have_count(0)
