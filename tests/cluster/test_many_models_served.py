"""Models on demand, `layerline serve`, and adding models, with real processes."""

import json
import signal
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
from layerline.cli.commands import plan
from layerline.cli.main import app
from layerline.client import Sampling
from layerline.engine import Model
from layerline.engine.errors import UnknownModelError
from layerline.engine.files.synthetic.model import write_synthetic
from layerline.engine.graph.formats import Q8_0
from typer.testing import CliRunner

from conftest import TINY
from support.mock_hub import MockHub
from support.network import Hosts, can_make_namespaces
from support.processes import assert_one_line_error, eventually, free_address, layerline, secrets_in

GREEDY, OPTIONS = Sampling(temperature=0), {"max_tokens": 24, "ignore_end": True}
PROMPT = "Tell a story."


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    """Each model's file and answer, by name."""
    folder, models = tmp_path_factory.mktemp("three"), {}
    for name, width in zip("xyz", (160, 128, 192), strict=True):
        write_synthetic(path := folder / f"{name}.gguf", replace(TINY, ffn_width=width), Q8_0)
        with Model(path, backend="cpu", context=1024) as local:
            models[name] = path, local.generate(PROMPT, GREEDY, **OPTIONS).tokens
    assert len({tuple(tokens) for _, tokens in models.values()}) == 3
    return models


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (hub := MockHub()).stand_in(monkeypatch, tmp_path)
    yield hub
    hub.stop()


def states(cluster):
    return {model.get("name"): model["state"] for model in cluster.status()["models"]}


def web(address, path, body=None, key=None):
    headers = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {key}"} if key else {})
    request = urllib.request.Request(f"http://{address}{path}", body and json.dumps(body).encode(), headers)
    try:
        with urllib.request.urlopen(request, timeout=60) as response:
            return response.status, [json.loads(line) for line in response.read().splitlines()][-1]
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


@pytest.mark.skipif(not can_make_namespaces(), reason="needs root, iproute2 and network namespaces")
def test_three_models_on_hosts_that_hold_one_answer_in_turn_and_at_once_also_after_a_restart(three, tmp_path):
    def ask(name):
        completion = hosts.client.generate(PROMPT, GREEDY, model=name, **OPTIONS)
        assert completion.tokens == three[name][1]
        assert {stage.worker for stage in completion.stages} == {"a", "b"}

    def ask_all():
        for name in "yzx":
            ask(name)
            assert [other for other, state in states(hosts).items() if state == "ready"] == [name]
        with ThreadPoolExecutor(9) as pool:
            list(pool.map(ask, "xyz" * 3))

    def stored():
        return {path: path.stat().st_ino for path in tmp_path.glob("cache-*/**/*") if path.stat().st_size > 4096}

    with Hosts(tmp_path) as hosts:
        fleet = {"models": [{"source": str(path), "context": 1024, "cache_tokens": 1024} for path, _ in three.values()]}
        hosts.coordinator(None, fleet=fleet)
        for name in "ab":
            hosts.worker(name, "--memory", "2900KiB")
        hosts.ready(2)
        ask_all()
        fetched = stored()
        ask_all()
        assert fetched and stored() == fetched
        hosts.restart_coordinator()
        eventually(lambda: "ready" in states(hosts).values())
        ask_all()
        assert stored() == fetched


def test_load_unload_defaults_and_health(three, processes):
    http, (path, expected) = free_address(), three["x"]
    defaults = {"temperature": 0, "presence_penalty": 2, "max_tokens": 5, "system": "Be brief."}
    models = [{"source": str(path), "defaults": defaults}, {"source": str(three["y"][0]), "preload": False}]
    processes.coordinator(None, "--http", http, fleet={"models": models})
    processes.worker("a", "--label", "Site=Home")
    processes.ready(1)
    with Model(path, backend="cpu") as local:
        alike = local.generate(PROMPT, Sampling(temperature=0, presence_penalty=2), system="Be brief.", max_tokens=5)
        plain = local.generate(PROMPT, GREEDY, system="", **OPTIONS)
    given = processes.client.generate(PROMPT, model="x")
    assert (given.prompt_tokens, given.tokens) == (alike.prompt_tokens, alike.tokens)
    own = processes.client.generate(
        PROMPT, Sampling(temperature=0, presence_penalty=0), model="x", system="", **OPTIONS
    )
    assert own.tokens == plain.tokens and len(expected) == len(own.tokens)
    chat = web(http, "/v1/chat/completions", {"model": "x", "messages": [{"role": "user", "content": PROMPT}]})[1]
    assert chat["choices"][0]["message"]["content"] == alike.text

    assert processes.admin("unload", "x").returncode == 0
    assert states(processes) == {"x": "unloaded", "y": "unloaded"} and web(http, "/health")[0] == 200
    eventually(lambda: "Freed layers" in processes.log("a"))
    assert processes.admin("load", "y").returncode == 0
    assert states(processes) == {"x": "unloaded", "y": "ready"}
    assert_one_line_error(processes.admin("load", "w"), "there is no model 'w'")
    shown = layerline("status", "--coordinator", processes.address).stdout
    assert "Site=Home" in shown and "x: unloaded" in shown and processes.status()["version"] in shown

    assert web(http, "/api/generate", {"model": "x", "keep_alive": "1h"})[1]["done_reason"] == "load"
    assert 3500 < processes.model()["expires_in_seconds"] <= 3600
    assert web(http, "/api/generate", {"model": "y", "keep_alive": 0})[1]["done_reason"] == "unload"
    assert [model["name"] for model in web(http, "/api/ps")[1]["models"]] == ["x"]
    assert web(http, "/api/generate", {"model": "x", "keep_alive": "soon"})[0] == 400


def serve(processes, *arguments):
    http = free_address()
    flags = "--listen", processes.address, "--http", http, "--state-dir", processes.state, "--threads", 1
    starts = processes.log("coordinator").count("The dashboard") if processes.running else 0
    processes.start("coordinator", "serve", *arguments, *flags, "--backend", "cpu", "--name", "here")
    eventually(lambda: processes.log("coordinator").count("The dashboard") > starts)
    return http


def own_worker(processes):
    children = psutil.Process(processes.running["coordinator"].pid).children()
    (worker,) = (child for child in children if "worker" in child.cmdline())
    return worker


def test_serve_offers_what_is_on_the_machine_and_copies_nothing(three, stores, processes):
    stores.ollama("ex:latest", three["x"][0].read_bytes())
    stores.lm_studio("some/one/broken.gguf", three["z"][0].read_bytes()[:5000])
    http = serve(processes)
    assert processes.client.generate(PROMPT, GREEDY, model="ex", **OPTIONS).tokens == three["x"][1]
    assert [model["id"] for model in web(http, "/v1/models")[1]["data"]] == ["ex:latest"]
    assert not [path for path in (stores.home / "cache").rglob("*") if path.stat().st_size > 4096]

    worker = own_worker(processes)
    worker.kill()
    stores.ollama("why:8b", three["y"][0].read_bytes())
    eventually(lambda: "why:8b" in states(processes))
    eventually(lambda: processes.states() in (["spare"], ["serving"]))
    assert processes.client.generate(PROMPT, GREEDY, model="why:8b", **OPTIONS).tokens == three["y"][1]
    stores.ollama("pirate:latest", three["y"][0].read_bytes(), system=b"Arr.")
    eventually(lambda: "pirate:latest" in states(processes))
    asked = [("pirate", None), ("why:8b", "Arr."), ("why:8b", None)]
    own, given, plain = (
        processes.client.generate(PROMPT, model=m, system=s, max_tokens=1).prompt_tokens for m, s in asked
    )
    assert own == given != plain
    processes.worker("other")
    eventually(lambda: len(processes.states()) == 2)

    worker = own_worker(processes)
    processes.running["coordinator"].send_signal(signal.SIGTERM)
    assert processes.running["coordinator"].wait(30) == 0
    assert not worker.is_running() and "Traceback" not in processes.log("coordinator")


def test_serve_refuses_a_device_that_is_not_there(processes):
    flags = "--listen", processes.address, "--http", free_address()
    assert_one_line_error(layerline("serve", *flags, "--memory", "lots"), "--memory")
    result = layerline("serve", *flags, "--backend", "metal")
    assert result.returncode == 1 and result.stderr.splitlines()[-1].startswith("error: ") and "metal" in result.stderr


def test_an_admin_adds_a_model_while_serving_and_it_outlasts_a_restart(three, processes, hub):
    hub.repos["some/Why-GGUF"] = {"why-Q8_0.gguf": three["y"][0].read_bytes()}
    http = serve(processes, three["x"][0], "--secure", "--no-https")
    processes.use_secrets()
    source, admin_key = "hf.co/some/Why-GGUF:Q8_0", secrets_in(processes.state)["admin_key"]
    assert web(http, "/api/pull", {"model": source}, processes.key)[0] == 403
    assert web(http, "/api/pull", {"model": str(three["z"][0])}, admin_key)[0] == 400
    assert "error" in web(http, "/api/pull", {"model": "hf.co/some/other"}, admin_key)[1]
    assert web(http, "/api/pull", {"model": source}, admin_key) == (200, {"status": "success", "model": "Why-GGUF"})
    assert processes.admin("add", three["z"][0], "--name", "zed").stdout == "zed\n"
    assert_one_line_error(processes.admin("add", three["y"][0], "--name", "x"), "another model is called x")
    assert_one_line_error(processes.admin("unload", "x", "--remove"), "was not added")

    processes.kill("coordinator")
    (processes.folder / "coordinator.out").unlink()
    serve(processes, three["x"][0], "--secure", "--no-https")
    processes.use_secrets()
    for asked, name in ("", "x"), (source, "y"), ("zed", "z"):
        assert processes.client.generate(PROMPT, GREEDY, model=asked, **OPTIONS).tokens == three[name][1]
    assert processes.admin("unload", "zed", "--remove").returncode == 0
    with pytest.raises(UnknownModelError):
        processes.client.generate(PROMPT, model="zed")


def test_plan_with_only_a_model_plans_for_this_machine(three, monkeypatch):
    monkeypatch.setattr(plan, "DEFAULT_COORDINATOR", free_address())
    result = CliRunner().invoke(app, ["plan", "--model", str(three["x"][0]), "--json"])
    (model,) = json.loads(result.stdout)["models"]
    assert model["fits"] and model["context"] == 2048 and model["stages"][0]["layers"] == [0, 5]
