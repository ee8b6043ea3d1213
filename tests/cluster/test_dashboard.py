"""The dashboard of real clusters, in a real browser."""

import json
import re
import socket
import sys
import urllib.error
import urllib.request
from itertools import pairwise

import grpc
import pytest
from layerline.proto import worker_pb2 as pb
from layerline.proto.worker_pb2_grpc import ControlStub

from support import faulty
from support.browser import assert_looks_right, chromium, expect, region, watched_page
from support.processes import Processes, eventually, free_address, layerline_json, pinned

HALVES = pinned(a="0-3", b="4-5")
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"

# A worker that stops half-way through reading its weights, for as long as a file exists.
SLOW_LOADER = """
import os, sys, time
from layerline.cli.main import main
from layerline.worker.weights.store import Watched
hold, read_rows = sys.argv.pop(1), Watched.read_rows
def held(self, *arguments):
    while self._done > self._total / 2 and os.path.exists(hold):
        self._progress("loading weights", self._done, self._total)
        time.sleep(0.05)
    return read_rows(self, *arguments)
Watched.read_rows = held
main()
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as started:
        yield started


@pytest.fixture
def page(browser):
    with watched_page(browser) as opened:
        yield opened


def start(processes, model, *flags, **settings):
    """Returns the address that the coordinator gives for its dashboard."""
    processes.http = getattr(processes, "http", None) or free_address()
    processes.coordinator(model, "--http", processes.http, *flags, stages=HALVES, **settings)
    return eventually(lambda: re.search(r"The dashboard is at (\S+)", processes.log("coordinator")))[1]


@pytest.fixture(scope="module")
def cluster(tiny_model, tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("dashboard")) as processes:
        processes.control, processes.fault = free_address(), processes.folder / "fault"
        flags = "--control-port", processes.control.split(":")[1], "--cache-dir", processes.folder / "cache"
        processes.url = start(processes, tiny_model, *flags, name=MARKUP)
        processes.worker("a", "--memory", "256MiB", program=faulty.program(processes.fault))
        processes.worker("b", backend="generic"), processes.worker("extra")
        processes.ready(stages=2)
        yield processes


def get(url, key=None):
    request = urllib.request.Request(url, headers={"Authorization": f"Bearer {key}"} if key else {})
    try:
        with urllib.request.urlopen(request) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as refusal:
        return refusal.status, refusal.read().decode()


def card(page, worker):
    return page.get_by_role("article", name=worker, exact=True)


def say(page, text):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def steer(page, **fields):
    """Adds to the page's chat requests, since random weights say nothing of use. Returns the list of those sent."""
    sent = []

    def extend(route):
        sent.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(sent[-1] | fields))

    page.unroute("**/chat/completions")
    page.route("**/chat/completions", extend)
    return sent


def test_the_history_adds_up_to_what_was_asked_and_answered(cluster):
    def news(cursor):
        return json.loads(get(f"{cluster.url}dashboard/state?cursor={cursor}")[1])

    def figures(name):
        return [sample["models"][MARKUP][name] for sample in news(before["cursor"])["samples"]]

    before = eventually(lambda: (state := news(""))["samples"] and state)
    assert any("Placing" in event["text"] for event in before["events"])
    cluster.client.generate(list(range(1, 201)), max_tokens=50, ignore_end=True)

    def totals():
        samples = [before["samples"][-1], *news(before["cursor"])["samples"]]
        spans = [(new["time"] - old["time"], new["models"][MARKUP]) for old, new in pairwise(samples)]
        return [sum(seconds * rates[name] for seconds, rates in spans) for name in ("prompt_per_s", "generated_per_s")]

    eventually(lambda: totals() == pytest.approx([200, 50], rel=0.1))
    assert len([*filter(None, figures("first_token_ms"))]) == 1
    assert any(figures("between_tokens_ms"))
    assert not any("Placing" in event["text"] for event in news(before["cursor"])["events"])
    assert [news(cursor)["continues"] for cursor in (before["cursor"], "other-1", before["cursor"] + "x")] == [1, 0, 0]


def test_the_picture_shows_stages_links_and_spares_and_names_stay_text(cluster, page):
    with grpc.insecure_channel(cluster.control) as channel:  # a real worker would refuse such a name itself
        hello = pb.WorkerEvent(hello=pb.Hello(name=MARKUP, problem=f"it says `{MARKUP}`"))
        list(ControlStub(channel).Session(iter([hello])))
    response = page.goto(cluster.url)
    assert "default-src 'none'" in response.headers["content-security-policy"]
    assert "unsafe" not in response.headers["content-security-policy"]

    model = region(page, MARKUP)
    expect(model.get_by_role("heading")).to_have_text([MARKUP, "a", "b"])
    host = cluster.worker_status("a")["host"]
    assert host == socket.gethostname()
    expect(card(page, "a")).to_contain_text(re.compile(rf"serving.*{re.escape(host)}.*0–3.*Memory.* of 256 MiB"))
    expect(card(page, "b")).to_contain_text(re.compile(r"generic.*4–5.*weights [1-9]\d* KiB"))
    expect(model.locator(".hop")).to_have_text(re.compile(r"[\d.]+ ms"))
    expect(model.locator(".way-back")).to_have_text(re.compile(r"tokens return to a: [\d.]+ ms"))
    expect(card(page, "extra")).to_contain_text(re.compile(r"spare.*the pinned stages do not name it"))
    expect(card(page, MARKUP)).to_contain_text(f"refusedit says {MARKUP}")
    expect(region(page, "Recent events")).to_contain_text(f"Worker {MARKUP} stays out")
    assert page.locator("main img:not(.tab-link img)").count() == page.get_by_text("bold", exact=True).count() == 0

    region(page, "Add a worker").get_by_role("button", name="Copy command").click()
    command = f"layerline worker --coordinator {cluster.address}"
    eventually(lambda: page.evaluate("navigator.clipboard.readText()") == command)
    assert_looks_right(page, "cluster")

    cluster.admin("drain", "extra")
    expect(card(page, "extra")).to_contain_text("layerline resume extra brings it back", use_inner_text=True)
    style = "(reason) => getComputedStyle(reason, '::first-letter').textTransform"
    assert card(page, "extra").locator(".reason").evaluate(style) == "none"


def test_indirect_links_another_version_and_a_cut_context_are_shown(cluster, page):
    def alter(route):
        state = route.fetch().json()
        for link in state["status"]["links"]:
            link["way"] = "relayed" if link["source"] == "a" else "reversed"
        state["status"]["workers"][0]["version"] = "0.0.1"
        state["status"]["models"][0]["context_note"] = "raise its `cache_tokens`"
        route.fulfill(json=state)

    page.route("**/dashboard/state*", alter, times=1)
    page.route("**/dashboard/state?cursor=*-*", lambda route: None)  # so that the altered state stays
    page.goto(cluster.url)
    expect(page.locator(".hop")).to_contain_text("relayed")
    expect(page.locator(".way-back")).to_contain_text("reversed")
    expect(card(page, "a")).to_contain_text("It has version 0.0.1")
    expect(region(page, MARKUP)).to_contain_text("Context: raise its cache_tokens")
    page.get_by_text("Links between workers").click()
    expect(page.locator(".links tbody")).to_contain_text("abrelayed")
    assert_looks_right(page, "links")


def test_the_chat_streams_text_stops_and_moves_the_plots(cluster, page):
    page.goto(cluster.url)
    chat = region(page, "Chat")
    steer(page, grammar=f"root ::= {json.dumps(MARKUP)}")
    say(page, "<i>hello</i>")
    expect(chat.locator(".summary")).to_contain_text("tokens")
    expect(chat.locator(".prompt, .answer")).to_have_text(["<i>hello</i>", MARKUP])
    assert chat.locator(".prompt *, .answer p *").count() == 0

    sent = steer(page, ignore_eos=True)
    cluster.fault.write_text("crawl")
    say(page, "go on")
    expect(chat.locator(".answer.open")).not_to_be_empty()
    assert [message["content"] for message in sent[0]["messages"]] == ["<i>hello</i>", MARKUP, "go on"]
    expect(card(page, "a").get_by_role("meter", name="Busy")).not_to_have_attribute("aria-valuenow", "0")
    for plot in ("Tokens generated", "Time between tokens", "Time to first token"):
        expect(page.get_by_role("figure", name=plot).locator("b")).to_have_text(re.compile("[1-9]"))
    page.keyboard.press("Escape")
    expect(chat.locator(".summary").last).to_have_text("stopped")
    eventually(lambda: cluster.model()["active_requests"] == 0)
    cluster.fault.unlink()
    assert 'outcome="cancelled"} 1' in get(f"{cluster.url}metrics")[1]

    chat.get_by_role("button", name="New chat").click()
    say(page, "word " * 3000)
    expect(chat.get_by_role("alert")).to_contain_text("context")
    chat.get_by_text("Settings").click()
    chat.get_by_label("Most tokens").fill("3")
    say(page, "short")
    expect(chat.locator(".summary")).to_have_text(re.compile("^3 tokens.*cut off"))
    assert sent[-1]["messages"] == [{"role": "user", "content": "short"}]


def test_saved_benchmarks_are_compared(cluster, page, tiny_model, tiny_hybrid):
    page.goto(f"{cluster.url}#benchmarks")
    expect(region(page, "No saved benchmarks")).to_contain_text("layerline bench")
    expect(region(page, "No saved benchmarks")).not_to_contain_text("cuda")
    flags = [
        "--threads=1",
        "--depth=8",
        "--tokens=100",
        "--rounds=1",
        "--save",
        "--cache-dir",
        cluster.folder / "cache",
    ]
    plain = layerline_json("bench", tiny_model, "--backend=generic,reference", *flags)
    compressed = layerline_json("bench", tiny_model, "--backend=generic", "--kv-quant=q8_0", *flags)
    layerline_json("bench", tiny_hybrid, "--backend=generic", *flags)
    assert [report["settings"]["kv_quant"] for report in (plain, compressed)] == ["f16", "q8_0"]
    (cluster.folder / "cache" / "benchmarks" / "broken.json").write_text("{")
    page.get_by_role("button", name="Reload").click()
    expect(page.get_by_text("Skipped broken.json")).to_be_visible()

    def largest_group(compared):
        page.get_by_label("Compare", exact=True).select_option(label=compared)
        return page.locator(".groups figure").first

    expect(page.locator(".groups li")).to_have_count(4)
    for compared, names in {
        "Model": ["tiny (Q8_0", "hybrid (Q8_0"],
        "Backend": ["generic", "reference"],
        "Cache": ["f16 cache", "q8_0 cache"],
    }.items():
        group = largest_group(compared)
        for name in names:
            expect(group.locator("li", has_text=name)).to_have_count(1)
        expect(group.locator("li")).to_have_count(2)
    shown = [float(text.replace(",", "")) for text in group.locator("li b").all_inner_texts()]
    rates = sorted((report["results"][0]["decode_tokens_per_s"] for report in (plain, compressed)), reverse=True)
    assert shown == pytest.approx(rates, rel=0.01)
    assert_looks_right(page, "benchmarks")

    table = region(page, "Every run")
    table.get_by_role("button", name="Backend").press("Enter")
    expect(table.locator("tbody td:nth-child(2)")).to_have_text(["generic"] * 3 + ["reference"])
    page.get_by_label("Backend", exact=True).select_option("reference")
    expect(table.locator("tbody tr")).to_have_count(1)
    page.get_by_label("Cache", exact=True).select_option("q8_0")
    page.get_by_role("button", name="Clear filters").click()
    expect(table.locator("tbody tr")).to_have_count(4)

    shorter = compressed | {"settings": compressed["settings"] | {"tokens": 8}}
    (cluster.folder / "cache" / "benchmarks" / "shorter.json").write_text(json.dumps(shorter))
    page.get_by_role("button", name="Reload").click()
    expect(page.locator(".groups li")).to_have_count(5)
    expect(largest_group("Cache").locator("li")).to_have_count(2)
    expect(largest_group("Tokens").locator("li")).to_have_count(2)


def test_the_page_follows_a_cluster_from_nothing_through_loading_and_a_restart(processes, tiny_model, page):
    page.goto(start(processes, tiny_model, name="tiny"))
    model, connection = region(page, "tiny"), page.get_by_role("status", name="Connection")
    expect(model).to_contain_text(re.compile("waiting.*no worker has joined.*6 layers, not placed"))
    assert_looks_right(page, "empty")

    (hold := processes.folder / "hold").touch()
    processes.worker("a"), processes.worker("b", program=[sys.executable, "-P", "-c", SLOW_LOADER, hold])
    progress = card(page, "b").get_by_role("progressbar", name="loading weights")
    expect(progress).to_have_attribute("aria-valuenow", re.compile(r"^[5-9]\d$"))
    assert_looks_right(page, "loading")
    hold.unlink()
    processes.ready(stages=2)
    expect(card(page, "b")).to_contain_text("serving")

    with processes.frozen("b"):  # so that an answer is open when the coordinator dies
        say(page, "hello")
        eventually(lambda: processes.model()["active_requests"])
        expect(page.get_by_role("status", name="Progress")).to_contain_text(re.compile("Reading|silent"))
        processes.running["coordinator"].terminate()
        expect(connection).to_have_text("stopping")
        expect(model.locator(".model-name .pill")).not_to_have_text("ready")
        expect(page.get_by_text("The coordinator is stopping.")).to_be_visible()
        processes.kill("coordinator")
    expect(connection).to_have_text("offline")
    expect(region(page, "Chat").get_by_role("alert")).to_contain_text("coordinator")
    expect(page.get_by_role("button", name="Send")).to_be_disabled()
    expect(page.get_by_role("button", name="Try again")).to_be_disabled()
    expect(model.locator(".pill")).to_have_text(["unknown"] * 3)
    assert_looks_right(page, "offline")

    start(processes, tiny_model, name="tiny")
    processes.ready(stages=2)
    expect(connection).to_have_text("live")
    expect(page.get_by_text("The coordinator restarted at")).to_be_visible()
    expect(card(page, "b")).to_contain_text("serving")
    expect(region(page, "Recent events").get_by_text("Worker a joined")).to_have_count(1)
    steer(page, max_tokens=5, ignore_eos=True)
    page.get_by_role("button", name="Try again").click()
    expect(region(page, "Chat").locator(".summary")).to_contain_text("5 tokens")

    processes.kill("b")
    expect(region(page, "Recent events")).to_contain_text("Worker b is lost: it was killed")
    expect(model.locator(".model-name .pill")).to_have_text("waiting")
    say(page, "still there?")
    expect(page.get_by_role("status", name="Progress")).to_contain_text(re.compile(r"Waiting for tiny: .*\bb\b"))
    expect(page.locator(".cluster")).not_to_contain_text(re.compile(r"b left|\bport\b"))
    assert_looks_right(page, "lost")


def test_a_key_opens_the_page_and_only_the_admins_shows_the_token(processes, tiny_model, page):
    url = start(processes, tiny_model, "--secure")
    processes.use_secrets()
    processes.worker("a"), processes.worker("b")
    admin_key = processes.admin("keys", "--admin").stdout.strip()
    key = processes.admin("keys", "--add", "private-name").stdout.strip()
    processes.ready(stages=2)
    for route, statuses in {
        "state": [401, 401, 200],
        "benchmarks": [401, 401, 200],
        "worker-command": [401, 401, 403],
        "../state": [401, 401, 404],
    }.items():
        answers = [get(f"{url}dashboard/{route}", secret) for secret in (None, processes.token, key)]
        assert [status for status, _ in answers] == statuses
        assert not any(secret in text for _, text in answers for secret in (processes.token, key, admin_key))

    def enter(label, secret):
        page.get_by_label(label).fill(secret)
        page.keyboard.press("Enter")

    page.goto(url)
    for wrong, problem in {"wrong": "the API key is wrong", "ключ": "only ASCII"}.items():
        enter("API key", wrong)
        expect(page.get_by_role("alert")).to_contain_text(problem)
    assert_looks_right(page, "locked")
    enter("API key", key)
    expect(card(page, "b")).to_be_visible()
    page.reload()
    steer(page, max_tokens=5, ignore_eos=True)
    say(page, "hello")
    expect(region(page, "Chat").locator(".summary")).to_contain_text("5 tokens")

    joining = region(page, "Add a worker")
    expect(joining).to_contain_text("LAYERLINE_TOKEN=TOKEN layerline worker")
    joining.get_by_role("button", name="Show token").click()
    enter("Admin key", key)
    expect(joining.get_by_role("alert")).to_contain_text("needs the admin key")
    enter("Admin key", admin_key)
    expect(joining).to_contain_text(processes.admin("token").stdout.strip())
    assert_looks_right(page, "token")
    in_this_tab = page.evaluate("Object.values(sessionStorage)")
    assert [value for value in in_this_tab if "ll1-" in value] == [key]
    assert page.evaluate("[...Object.values(localStorage), document.cookie]") == [""]
    joining.get_by_role("button", name="Hide token").click()
    expect(joining).not_to_contain_text(processes.token)

    processes.admin("keys", "--remove", "private-name")
    expect(page.get_by_text("no longer works")).to_be_visible()
    assert page.get_by_role("article").count() == 0
    assert "private-name" not in get(f"{url}dashboard/state", processes.key)[1]
    enter("API key", processes.key)
    page.get_by_role("button", name="Forget key").click()
    expect(page.get_by_label("API key")).to_be_focused()
    assert page.evaluate("sessionStorage.length") == 0
