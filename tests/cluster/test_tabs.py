"""Tabs of a real browser as workers. Their GPU is Chromium's software one."""

import json
import re
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import psutil
import pytest
from layerline.coordinator.dashboard.tabs import PART_BYTES
from layerline.engine import Model, Sampling
from layerline.engine.files.synthetic.model import QUANTS, Mix, write_synthetic
from layerline.engine.graph.formats import F16, Q8_0, TQ2_0
from layerline.engine.loaded_model import LoadedModel
from layerline.engine.units import parse_size
from layerline.proto.tab_frames import framed
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from conftest import TINY, TINY_HYBRID
from support.browser import SOFTWARE_WEBGPU, assert_looks_right, chromium, expect, region
from support.processes import Processes, eventually, free_address, layerline, pinned, secrets_in
from support.webgpu_shaders import every_shader

GREEDY = Sampling(temperature=0, logprobs=5)
# Keeps the GPU's device and all that the page has shown, and lets a test stall the GPU or the storage.
INSTRUMENTS = """{
  Object.assign(window, { shown: new Set(), stepsLeft: Infinity });
  const { requestDevice } = GPUAdapter.prototype;
  GPUAdapter.prototype.requestDevice = async function (wanted) {
    return (window.device = await requestDevice.call(this, wanted));
  };
  const { mapAsync } = GPUBuffer.prototype;
  GPUBuffer.prototype.mapAsync = function (...given) {
    return --window.stepsLeft < 0 ? new Promise(() => {}) : mapAsync.apply(this, given);
  };
  const { put } = Cache.prototype;
  Cache.prototype.put = async function (...given) {
    await window.storageGate;
    return put.apply(this, given);
  };
  const note = () => shown.add(document.body?.textContent ?? "");
  new MutationObserver(note).observe(document, { subtree: true, childList: true, characterData: true });
}"""


@pytest.fixture(scope="module")
def browser():
    with chromium(SOFTWARE_WEBGPU) as started:
        yield started


@pytest.fixture
def new_device(browser):
    """Gives a browser's profile, with storage of its own."""
    contexts, faults = [], []

    def new():
        contexts.append(context := browser.new_context(ignore_https_errors=True))
        context.on("weberror", lambda error: faults.append(error.error))
        context.add_init_script(f"if (window.GPUAdapter) {INSTRUMENTS}")
        return context

    yield new
    for context in contexts:
        context.close()
    assert faults == []


def start(processes, model, *flags, **settings):
    """Returns the dashboard's address."""
    processes.coordinator(model, "--http", free_address(), *flags, context=256, cache_tokens=256, **settings)
    url = eventually(lambda: re.search(r"The dashboard is at (\S+)", processes.log("coordinator")))[1]
    if "--secure" in flags:
        processes.use_secrets()
    return url


def lend(page, link, name, mebibytes):
    page.goto(link)
    page.get_by_label("Name").fill(name)
    page.get_by_label("Memory limit").fill(str(mebibytes))
    page.get_by_role("button", name="Lend this GPU").click()
    return page


def until(page, condition):
    """Playwright must go on reading, or the browser's events would pile up."""
    return eventually(lambda: page.wait_for_timeout(50) or condition(), seconds=120)


def shown_size(page, name):
    return parse_size(page.locator(f"dt:text-is('{name}') + dd").inner_text())


def assert_has_shown(page, text):
    until(page, lambda: page.evaluate("text => [...shown].some((all) => all.includes(text))", text))


def assert_agrees(reference, answer, tolerance):
    count = len(answer.tokens)
    logits = reference.logits(answer.prompt_tokens + answer.tokens[:-1])[-count:]
    expected = logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)
    errors = [
        np.mean([(logprob - row[token]) ** 2 for token, logprob in scores.top]) / row.var()
        for scores, row in zip(answer.logprobs, expected, strict=True)
    ]
    assert np.median(errors) < tolerance
    assert max(errors) < 10 * tolerance
    assert (logits.max(axis=1) - logits[range(count), answer.tokens]).max() < 0.5  # the best token, or nearly as good
    assert len({stage.worker for stage in answer.stages}) == 2


def test_a_real_model_runs_over_a_worker_and_a_tab_outlives_the_tab_and_is_not_fetched_again(
    processes, smollm, new_device
):
    url = start(processes, smollm, "--secure", "--https", "--silence", 60, draft="none")
    link = f"{url}join#token={processes.token}"
    processes.worker("desk", "--memory", "152MiB")
    eventually(lambda: "does not fit" in processes.model()["detail"])  # and a tab is smaller than the model's file
    devices = {name: new_device() for name in ("phone", "tablet")}
    pages = {"phone": lend(devices["phone"].new_page(), link, "phone", 90)}
    until(pages["phone"], lambda: processes.model()["ready"])
    assert sorted(processes.holders()) == ["desk", "phone"]
    assert smollm.stat().st_size > 90 << 20
    assert "token" not in pages["phone"].url

    (stage,) = (stage for stage in processes.model()["stages"] if stage["worker"] == "phone")
    first, last = stage["layers"]
    own = sum(tensor.nbytes for tensor in LoadedModel(smollm).family.stage_tensors(range(first, last + 1)))
    expect(region(pages["phone"], "Lending")).to_contain_text(re.compile(f"serving.*Layers {first}–{last} of"))
    assert abs(shown_size(pages["phone"], "Fetched") - own) < 1 << 20
    assert own < shown_size(pages["phone"], "Memory in use") <= 90 << 20

    pages["tablet"] = lend(devices["tablet"].new_page(), link, "tablet", 90)
    until(pages["tablet"], lambda: processes.states() == ["serving", "serving", "spare"] and processes.model()["ready"])
    (holder,), tokens = set(processes.holders()) - {"desk"}, []
    (spare,) = set(pages) - {holder}
    pages[holder].evaluate("stepsLeft = 4")
    for piece in processes.client.stream("The capital of France is", GREEDY, raw=True, max_tokens=9, ignore_end=True):
        tokens += piece.tokens
        if tokens and not pages[holder].is_closed():
            until(pages[holder], lambda: pages[holder].evaluate("stepsLeft < 0"))
            assert_has_shown(pages[holder], "tokens a second")
            pages[holder].close()
    answer = piece.completion
    assert {stage.worker for stage in answer.stages} == {"desk", spare}  # so the tab was closed before the end
    assert (len(tokens), tokens) == (9, answer.tokens)

    received = []
    (reopened := devices[holder].new_page()).on(
        "websocket", lambda socket: socket.on("framereceived", lambda frame: received.append(len(frame)))
    )
    reopened.goto(link)
    reopened.get_by_role("button", name="Lend this GPU").click()  # it remembers its name and its limit
    until(reopened, lambda: processes.worker_status(holder)["state"] in ("spare", "serving"))
    pages[spare].get_by_role("button", name="Stop").click()
    expect(pages[spare].get_by_role("button", name="Lend this GPU")).to_be_visible()
    until(reopened, lambda: processes.model()["ready"] and holder in processes.holders())
    assert f"Worker {spare} left" in processes.log("coordinator")
    expect(region(reopened, "Lending")).to_contain_text("serving")
    assert shown_size(reopened, "Fetched") == 0
    assert 0 < sum(received) < own / 10  # shaders, dispatches and the steps that it was measured with
    again = processes.client.generate("Once upon a time", GREEDY, raw=True, max_tokens=3)
    assert_looks_right(reopened, "lending")

    with Model(smollm, backend="reference", context=256) as reference:
        assert_agrees(reference, answer, 5e-3)
        assert_agrees(reference, again, 5e-3)
    assert processes.token not in processes.log("coordinator")


def test_a_tab_with_the_last_layers_comes_back_from_a_freeze_and_a_lost_gpu_and_is_drained_and_revoked(
    processes, tmp_path, new_device
):
    shapes = replace(TINY_HYBRID, architecture="qwen35moe", layers=8, ffn_width=64, experts=(3, 3))
    write_synthetic(path := tmp_path / "model.gguf", shapes, F16)
    url = start(processes, path, "--secure", stages=pinned(desk="0-3", phone="4-7"))
    processes.worker("desk")
    page = new_device().new_page()
    page.goto(url)
    page.get_by_label("API key").fill(secrets_in(processes.state)["admin_key"])
    page.keyboard.press("Enter")
    region(page, "Add a worker").get_by_role("button", name="Show token").click()
    link = region(page, "Add a worker").get_by_role("link").get_attribute("href")
    assert link == f"{url}join#token={processes.token}"
    assert page.get_by_alt_text("QR code").evaluate("image => image.decode().then(() => image.naturalWidth)") > 0
    assert_looks_right(page, "link")

    lend(page, link, "phone", 64)
    until(page, lambda: processes.model()["ready"])
    assert processes.worker_status("phone")["labels"] == ["kind=tab"]

    debugger = page.context.new_cdp_session(page)
    debugger.send("Debugger.enable")
    debugger.send("Debugger.pause")  # its scripts stand still, while the browser keeps the connection up
    eventually(lambda: not processes.worker_status("phone")["state"])
    assert "A tab has fallen silent" in processes.log("coordinator")
    debugger.send("Debugger.disable")
    until(page, lambda: processes.worker_status("phone")["state"])

    page.evaluate("device.destroy()")
    assert_has_shown(page, "the browser has lost the GPU")
    until(page, lambda: processes.log("coordinator").count("Worker phone joined") >= 3)
    until(page, lambda: processes.model()["ready"])
    with Model(path, backend="reference", context=256) as reference:
        assert_agrees(
            reference, processes.client.generate(list(range(40)), GREEDY, max_tokens=4, ignore_end=True), 1e-6
        )

    assert processes.admin("drain", "phone", "--force").returncode == 0
    expect(region(page, "Lending")).to_contain_text("drained")
    assert processes.admin("revoke", "phone").returncode == 0
    expect(page.get_by_role("alert")).to_contain_text("revoked")
    page.get_by_role("button", name="Lend this GPU").click()
    expect(page.get_by_role("alert")).to_contain_text("the token is wrong or has been replaced")
    assert_looks_right(page, "refused")


def test_a_model_serves_on_while_a_tab_fetches_the_layers_that_it_takes_over(processes, tmp_path, new_device):
    write_synthetic(path := tmp_path / "model.gguf", replace(TINY, width=256, ffn_width=2048, layers=4), Q8_0)
    url, sizes = start(processes, path, draft="none"), []
    for name in "ab":
        processes.worker(name, "--memory", "9MiB")
    processes.ready(2)
    page = new_device().new_page()
    page.on("websocket", lambda socket: socket.on("framereceived", lambda frame: sizes.append(len(frame))))
    lend(page, url + "join", "phone", 10)
    until(page, lambda: len(processes.status()["links"]) == 6 and processes.worker_status("phone")["state"] == "spare")
    assert processes.worker_status("phone")["host"] == "browser"

    page.evaluate("() => { window.storageGate = new Promise((open) => (window.openGate = open)); }")
    processes.start("drain", "drain", "b", "--coordinator", processes.address, "--state-dir", processes.state)
    expect(region(page, "Lending")).to_contain_text("Fetching the layers")
    answer = processes.client.generate([1, 2], GREEDY, max_tokens=2)
    assert {stage.worker for stage in answer.stages} == {"a", "b"}
    page.evaluate("openGate()")
    until(page, lambda: processes.model()["ready"] and "phone" in processes.holders())
    expect(region(page, "Lending")).to_contain_text("serving")
    assert shown_size(page, "From storage") > 0.8 * shown_size(page, "Fetched") > 1 << 20
    assert max(sizes) == PART_BYTES  # so that even a slow link carries signs of life

    with processes.frozen("coordinator"):  # nothing closes the connection
        assert_has_shown(page, "the connection to the coordinator is lost")


def test_tabs_of_one_name_are_revoked_apart_and_one_that_a_new_rule_forbids_is_told(processes, tiny_model, new_device):
    link = start(processes, tiny_model, "--secure", "--silence", 60) + f"join#token={processes.token}"
    pages = {}
    for name in "phone", "phone-2":
        pages[name] = page = lend(new_device().new_page(), link, "phone", 64)
        until(page, lambda name=name: processes.worker_status(name)["state"])
    assert processes.admin("revoke", "phone-2").returncode == 0
    expect(pages["phone-2"].get_by_role("alert")).to_contain_text("revoked")
    until(pages["phone"], lambda: processes.model()["ready"] and processes.holders() == ["phone"])

    rules = [{"match": {"labels": {"kind": "tab"}}, "forbid": ["webgpu"]}]
    processes.write_policy({"models": [{"source": str(tiny_model)}], "workers": rules})
    expect(pages["phone"].get_by_role("alert")).to_contain_text("the fleet's rules forbid webgpu")
    eventually(lambda: not psutil.Process(processes.running["coordinator"].pid).children())


def test_status_and_plan_say_why_a_tab_cannot_run_a_model(processes, tiny_model, new_device):
    url = start(processes, tiny_model, kv_quant="q8_0")
    page = lend(new_device().new_page(), url + "join", "phone", 64)
    until(page, lambda: "worker phone cannot run it: a tab holds only layers" in processes.model()["detail"])
    planned = layerline("plan", "--config", processes.folder / "fleet.yaml", "--coordinator", processes.address)
    assert "the tab phone cannot run 6 of its layers" in " ".join((planned.stdout + planned.stderr).split())


@pytest.fixture(scope="module")
def lone(tmp_path_factory):
    """A coordinator on loopback, whose model has a format in layer 2 that WebGPU lacks."""
    with Processes(folder := tmp_path_factory.mktemp("tabs")) as processes:
        write_mixed(folder / "model.gguf")
        rules = [{"match": {"name": "guest-*", "labels": {"kind": "tab"}}, "forbid": ["webgpu"]}]
        processes.url = start(processes, folder / "model.gguf", fleet={"workers": rules})
        yield processes


def write_mixed(path):
    class Mixed(Mix):
        def format_of(self, name, layers):
            return TQ2_0 if name == "blk.2.ffn_up.weight" else Q8_0

    write_synthetic(path, replace(TINY, width=256, layers=4), Mixed(**vars(QUANTS["Q4_K_M"])))


def test_a_tab_holds_only_layers_that_it_can_run_whole_and_rules_can_forbid_it(lone, new_device):
    page = lend(new_device().new_page(), lone.url + "join", "guest-1", 64)
    expect(page.get_by_role("alert")).to_contain_text("the fleet's rules forbid webgpu for this tab")
    assert "forbid webgpu" in lone.worker_status("guest-1")["detail"]

    lend(page, lone.url + "join", "phone", 64)
    until(page, lambda: "the tab phone cannot run 1 of its layers" in lone.model()["detail"])
    lone.worker("desk", "--memory", "3.1MiB")
    stages = until(page, lambda: lone.model()["ready"] and lone.model()["stages"])
    holders = {
        layer: stage["worker"] for stage in stages for layer in range(stage["layers"][0], stage["layers"][1] + 1)
    }
    assert (holders[2], set(holders.values())) == ("desk", {"desk", "phone"})


def test_a_browser_that_cannot_lend_is_told_so(lone, new_device):
    page = new_device().new_page()
    page.add_init_script("delete Navigator.prototype.gpu")
    page.goto(lone.url + "join")
    expect(page.get_by_role("alert")).to_contain_text("this browser has no WebGPU")
    assert page.get_by_role("button", name="Lend").count() == 0


def test_the_browser_takes_every_shader(lone, new_device):
    """Its compiler is stricter than wgpu's about barriers. Its software GPU has no F16."""
    (page := new_device().new_page()).goto(lone.url + "join")
    check = """async (sources) => {
      const device = await (await navigator.gpu.requestAdapter()).requestDevice({ requiredFeatures: ["subgroups"] });
      const infos = await Promise.all(sources.map((code) => device.createShaderModule({ code }).getCompilationInfo()));
      return infos.map((info) => info.messages.map((message) => `${message.lineNum}: ${message.message}`));
    }"""
    shaders = every_shader(is_browser=True, f16=False)
    *messages, of_a_bad_one = page.evaluate(check, [*(shader.source for shader in shaders), "fn f() { g(); }"])
    assert [(shader.name, said) for shader, said in zip(shaders, messages, strict=True) if said] == []
    assert of_a_bad_one


OFFER = {"version": 1, "name": "forged", "gpu": "a\x1b[2Jb", "memory": 64 << 20, "binding_bytes": 128 << 20}
OFFER |= dict.fromkeys(("subgroups", "f16", "packed_dot", "is_software"), False)


@contextmanager
def scripted_tab(url, **options):
    with connect(url.replace("http", "ws") + "join/socket", max_size=None, proxy=None, **options) as socket:
        socket.send("")
        yield socket


def last_words(socket, answer=None):
    """`answer` gives the bytes for a request."""
    parts = []
    while True:
        if isinstance(part := socket.recv(60), str):
            if refusal := json.loads(part).get("refusal"):
                return refusal
            socket.send("")
            continue
        parts.append(part)
        if len(part) == PART_BYTES:
            continue
        message, parts = b"".join(parts), []
        header = json.loads(message[4 : 4 + int.from_bytes(message[:4], "little")])
        if header["kind"] == "end":
            return header["problem"]
        if header["kind"] not in ("status", "free"):
            socket.send(framed(b'{"kind": "answer"}') + answer(header))


@pytest.mark.parametrize(
    ("changes", "missing_bytes", "problem"),
    [
        ({}, 0, "webgpu failed its numeric self-test"),
        ({}, 4, "result does not match the step"),
        ({}, -4, "sent what it was not asked for"),
        ({"version": 2}, 0, "version is not understood: reload the page"),
    ],
    ids=["zeros", "too little", "too much", "another version"],
)
def test_what_a_tab_sends_is_checked(lone, changes, missing_bytes, problem):
    with scripted_tab(lone.url) as socket:
        socket.send(framed(json.dumps(OFFER | changes).encode()))
        said = last_words(socket, lambda asked: bytes(asked["result"][1] - missing_bytes) if "result" in asked else b"")
        assert problem in said
        with pytest.raises(ConnectionClosed):
            last_words(socket)
    assert "forged" not in lone.holders()
    assert "Traceback" not in lone.log("coordinator")
    eventually(lambda: not psutil.Process(lone.running["coordinator"].pid).children())


def test_without_a_token_only_this_machines_own_page_may_join(lone):
    with pytest.raises(InvalidStatus, match="403"), scripted_tab(lone.url, origin="https://elsewhere.example"):
        pass
    proxied = {"X-Forwarded-For": "192.0.2.1", "X-Forwarded-Proto": "https"}
    with scripted_tab(lone.url, additional_headers=proxied) as socket:
        assert "start it with `--secure`" in last_words(socket)


def test_a_token_is_needed_and_is_not_taken_over_plain_http_from_elsewhere(processes, tiny_model):
    url = start(processes, tiny_model, "--secure")
    with scripted_tab(url) as socket:
        assert "the token is wrong" in last_words(socket)
    with scripted_tab(url, additional_headers={"X-Forwarded-Proto": "http"}) as socket:
        assert "only over HTTPS" in last_words(socket)
