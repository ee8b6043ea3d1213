"""`layerline train`, with real processes."""

import json
import re
import shutil
import signal
from collections import Counter

import numpy as np
import psutil
import pytest
from layerline.client import Admin, Client
from layerline.engine import Sampling
from layerline.engine.features import Features
from layerline.engine.files.lora.reading import read_adapter
from layerline.engine.loaded_model import LoadedModel
from layerline.engine.model import Model

from conftest import SMOLLM
from support import llama_cpp, training
from support.browser import assert_looks_right, chromium, expect, region, watched_page
from support.numbers import CUDA, VULKAN, WEBGPU, squared_error
from support.processes import (
    Processes,
    assert_one_line_error,
    eventually,
    free_address,
    layerline,
    layerline_json,
    pinned,
)

FACTS = {f"Word {number}?": f"w{number * 7919 % 1000}" + "!" * number for number in range(12)}
SETTINGS = "--epochs", 16, "--batch-size", 4, "--lr", 0.01, "--threads", 1
STEPS = 48


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "facts.jsonl"
    path.write_text("".join(json.dumps({"prompt": key, "completion": text}) + "\n" for key, text in FACTS.items()))
    return path


@pytest.fixture(scope="module")
def alone(tiny_model, data):
    """(what one worker reports, its adapter)"""
    output = data.with_name("alone.gguf")
    return layerline_json("train", tiny_model, data, "-o", output, "--backend=cpu", "--eval", data, *SETTINGS), output


def answer_of(server, **options):
    return server.generate(
        [{"role": "user", "content": "Word 3?"}], Sampling(temperature=0), max_tokens=12, **options
    ).tokens


def start_local(processes, tiny_model, data, *flags):
    """Returns once some steps are done."""
    output = processes.folder / "adapter.gguf"
    job = processes.start(
        "job", "train", tiny_model, data, "-o", output, "--backend=cpu", *SETTINGS, "--save-every=8", "--json", *flags
    )
    eventually(lambda: output.with_name("adapter.gguf.checkpoint").exists() or job.poll() is not None)
    return job, output


def test_it_learns_and_reports(alone):
    report, _ = alone
    assert len(report["losses"]) == report["steps"] == STEPS
    assert [point["step"] for point in report["eval_losses"]] == list(range(0, STEPS + 1, 3))
    assert report["eval_losses"][-1]["loss"] < report["eval_losses"][0]["loss"] / 4
    assert report["tokens_per_s"] > 0 and [stage["layers"] for stage in report["stages"]] == [[0, 5]]


def test_two_workers_and_other_micro_batches_give_the_same_adapter_as_a_peft_folder(alone, tiny_model, data, tmp_path):
    flags = "--workers=2", "--backend=cpu", *SETTINGS, "--batch-size=2", "--grad-accum=2", "--threads=2"
    report = layerline_json("train", tiny_model, data, "-o", tmp_path / "peft", *flags)
    assert (len(report["stages"]), report["losses"]) == (2, alone[0]["losses"])
    model = LoadedModel(tiny_model)
    theirs, ours = (read_adapter(path, model.family, model.file) for path in (alone[1], tmp_path / "peft"))
    assert theirs.keys() == ours.keys() and all(
        np.array_equal(*pair) for name in ours for pair in zip(theirs[name], ours[name], strict=True)
    )
    assert [path.name for path in tmp_path.iterdir()] == ["peft"]


def test_three_workers_of_which_one_is_killed_give_the_same_adapter(alone, processes, tiny_model, data):
    job, output = start_local(processes, tiny_model, data, "--workers=3")
    next(one for one in psutil.Process(job.pid).children() if "--name=worker-2" in one.cmdline()).kill()
    assert job.wait(120) == 0
    report = json.loads(processes.printed("job"))
    assert "worker-3  layers" in processes.log("job") and re.search(
        "since worker worker-2 has (died|fallen silent)", processes.log("job")
    )
    assert (report["recoveries"], [stage["worker"] for stage in report["stages"]]) == (1, ["worker-1", "worker-3"])
    assert (report["losses"], output.read_bytes()) == (alone[0]["losses"], alone[1].read_bytes())


def test_ctrl_c_saves_a_checkpoint_from_which_only_the_same_job_goes_on(alone, processes, tiny_model, data):
    job, output = start_local(processes, tiny_model, data, "--workers=2")
    job.send_signal(signal.SIGINT)
    assert job.wait(60) == 130 and not output.exists()
    assert 0 < int(re.search(r"Stopped after step (\d+): add --resume", processes.log("job"))[1]) < STEPS
    command = "train", tiny_model, data, "-o", output, "--backend=cpu", *SETTINGS
    assert_one_line_error(layerline(*command), "checkpoint exists: add --resume")
    assert_one_line_error(layerline(*command, "--resume", "--lr=0.02"), "was made with --lr 0.01")
    assert layerline_json(*command, "--resume")["losses"] == alone[0]["losses"]
    assert output.read_bytes() == alone[1].read_bytes() and not list(processes.folder.glob("*.checkpoint"))


@llama_cpp.needs("llama-debug")
def test_llama_cpp_applies_the_adapter_as_we_do(alone, tiny_model):
    tokens, theirs = llama_cpp.last_logits(tiny_model, "Word 3?", "--lora", alone[1])
    with Model(tiny_model, features=Features(lora=alone[1]), backend="cpu") as model:
        assert squared_error(model.logits(tokens)[-1], theirs) < 5e-3
    assert squared_error(llama_cpp.last_logits(tiny_model, "Word 3?")[1], theirs) > 0.2


def test_the_losses_of_a_real_model_follow_peft(tmp_path):
    (data := tmp_path / "chats.json").write_text(json.dumps([{"messages": chat} for chat in training.REAL_CHATS]))
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in training.REAL_SETTINGS.items()]
    report = layerline_json(
        "train", f"{SMOLLM}:F32", data, "-o", tmp_path / "a.gguf", "--workers=2", "--backend=cpu", *flags
    )
    theirs = np.load(training.GOLDEN)["smollm losses"]
    print("largest difference:", np.abs(report["losses"] / theirs - 1).max())
    assert (len(report["stages"]), len(theirs)) == (2, 30)
    assert np.allclose(report["losses"], theirs, rtol=0.01, atol=0)


@pytest.mark.parametrize("gpu", [CUDA, VULKAN, WEBGPU])
def test_a_gpu_trains_beside_a_cpu_or_leaves_it_to_its_own(gpu, alone, tiny_model, data, tmp_path):
    report = layerline_json(
        "train", tiny_model, data, "-o", tmp_path / "a.gguf", f"--backend={gpu},cpu,reference", *SETTINGS
    )
    first, *others = report["stages"]
    assert len(others) == 2 and np.allclose(report["losses"][:6], alone[0]["losses"][:6], rtol=0.03)
    if gpu == "cuda":
        assert first["backend"].startswith("cuda") and not first["note"]
    else:
        assert first["backend"] == others[0]["backend"] and f"the {gpu} backend has no backward ops" in first["note"]


def test_bad_input_is_refused_before_anything_starts(alone, tiny_model, families, data, tmp_path):
    (bad := tmp_path / "bad.jsonl").write_text(data.read_text() + '{"prompt": "only"}')
    fresh, before = ("-o", tmp_path / "new.gguf"), alone[1].read_bytes()
    cases = {
        "bad.jsonl, line 13: this record has 'prompt'": (tiny_model, data, "--eval", bad, *fresh),
        "exists: choose another --output, or add --force": (tiny_model, data, "-o", alone[1]),
        "exists, and is not an adapter": (tiny_model, data, "-o", tiny_model, "--force"),
        "cannot write": (tiny_model, data, "-o", data / "under-a-file.gguf"),
        "--lr is nan: use a value": (tiny_model, data, "--lr=nan", *fresh),
        "gpt-oss models cannot be trained": (families / "gpt-oss.gguf", data, *fresh),
        "there is no": (tiny_model, data, "--resume", *fresh),
    }
    for said, arguments in cases.items():
        assert_one_line_error(layerline("train", *arguments), said)
    result = layerline("train", tiny_model, data, *fresh, "--backend=cpu", "--memory=1MiB")
    assert result.returncode and "error: the job does not fit" in result.stderr and "Traceback" not in result.stderr
    assert alone[1].read_bytes() == before and [path.name for path in tmp_path.iterdir()] == ["bad.jsonl"]


@pytest.fixture(scope="module")
def fleet(tiny_model, tmp_path_factory):
    """The model may not use the third worker. Beside the served model, the job needs both the others."""
    with Processes(tmp_path_factory.mktemp("fleet")) as processes:
        processes.http = free_address()
        flags = "--secure", "--no-https", "--http", processes.http
        stages = pinned(a="0-2", b="3-5")
        processes.coordinator(
            tiny_model, *flags, context=64, cache_tokens=64, workers=["a", "b"], aliases=["gpt-4o"], stages=stages
        )
        processes.use_secrets()
        for name in "a", "b", "barred":
            processes.worker(name, "--memory", "64MiB" if name == "barred" else "4600KiB")
        processes.ready(stages=2)
        yield processes


@pytest.fixture(scope="module")
def trained_on_fleet(fleet, data):
    """(the job's report, its command)"""
    output, where = fleet.folder / "words.gguf", ("--coordinator", fleet.address)
    command = "train", "tiny", data, "-o", output, *where, *SETTINGS[:-2]
    assert_one_line_error(layerline(*command, "--admin-key", fleet.key), "admin key")
    return layerline_json(*command, "--state-dir", fleet.state, "--eval", data), command


def test_a_fleet_serves_beside_a_job_which_keeps_to_its_workers_and_ends_with_its_client(fleet, tiny_model, data):
    before, output = answer_of(fleet.client), fleet.folder / "endless.gguf"
    command = "train", tiny_model, data, "--coordinator", fleet.address, "--state-dir", fleet.state, "--epochs=9999"
    assert_one_line_error(layerline(*command, "-o", fleet.folder / "gpt-4o.gguf"), "cannot be served as 'gpt-4o'")
    job = fleet.start("job", *command, "-o", output)
    eventually(lambda: (status := fleet.status()["training"]) and status["state"] == "training" and status["step"])
    assert answer_of(fleet.client) == before
    status = fleet.status()["training"]
    assert (status["state"], sorted(stage["worker"] for stage in status["stages"])) == ("training", ["a", "b"])
    assert "An adapter for tiny: training, step" in layerline("status", *command[3:5], "--api-key", fleet.key).stdout
    limited = fleet.admin("keys", "--add", "limited", "--model", "tiny").stdout.strip()
    with Client(fleet.address, api_key=limited) as client:
        assert client.status()["training"] is None
    held = fleet.worker_status("a")["memory"]
    job.kill()
    eventually(lambda: fleet.status()["training"]["state"] == "stopped")
    assert held < fleet.worker_status("a")["memory"] == 4600 << 10


def test_a_fleet_serves_what_it_has_trained(fleet, trained_on_fleet, alone, tiny_model):
    (report, command), output = trained_on_fleet, fleet.folder / "words.gguf"
    assert Counter(stage["worker"] for stage in report["stages"]) == {"a": 1, "b": 1}
    assert output.read_bytes() == alone[1].read_bytes()
    assert "Unloading" not in fleet.log("coordinator")
    with Model(tiny_model, features=Features(lora=output), backend="cpu") as model:
        assert answer_of(fleet.client, model="words") == answer_of(model) != answer_of(fleet.client)
    assert "barred" not in {stage["worker"] for model in fleet.status()["models"] for stage in model["stages"]}
    output.unlink()
    assert_one_line_error(layerline(*command, "--state-dir", fleet.state), "words is served already")


def test_the_dashboard_shows_the_loss_curve(fleet, trained_on_fleet):
    report, _ = trained_on_fleet
    with chromium() as browser, watched_page(browser) as page:
        page.goto(f"http://{fleet.http}/")
        page.get_by_label("API key", exact=True).fill(fleet.key)
        page.keyboard.press("Enter")
        panel = region(page, "An adapter for tiny")
        expect(panel).to_contain_text(f"step {STEPS} of {STEPS}")
        expect(panel).to_contain_text(f"Training loss {report['losses'][-1]:.3f}")
        expect(panel.locator("canvas")).to_be_visible()
        assert_looks_right(page, "training")


def test_idle_models_make_room_a_lost_worker_is_waited_for_and_the_result_outlasts_a_restart(
    alone, processes, tiny_model, data
):
    settings = {"context": 256, "cache_tokens": 256, "stages": pinned(a="0-2", b="3-5")}
    processes.coordinator(tiny_model, **settings)
    for name in "ab":
        processes.worker(name, "--memory", "3MiB")
    processes.ready(stages=2)
    output = processes.folder / "words.gguf"
    command = "train", tiny_model, data, "-o", output, "--coordinator", processes.address, *SETTINGS[:-2]
    job = processes.start("job", *command, "--json")
    eventually(lambda: (status := processes.status()["training"]) and status["step"])
    processes.kill("b")
    eventually(lambda: "does not fit" in processes.status()["training"]["detail"] or job.poll() is not None)
    assert "tiny is unloaded to make room" in processes.log("job")
    assert_one_line_error(
        layerline(*command[:4], processes.folder / "other.gguf", *command[5:]), "another training job"
    )
    assert output.with_name("words.gguf.checkpoint").exists()
    processes.worker("b", "--memory", "3MiB")
    assert job.wait(120) == 0
    assert len(json.loads(processes.printed("job"))["stages"]) == 2 and output.read_bytes() == alone[1].read_bytes()

    adapted = answer_of(processes.client, model="words")
    output.unlink()
    processes.kill("coordinator")
    processes.coordinator(tiny_model, **settings)
    eventually(lambda: len(processes.status()["workers"]) == 2)
    assert answer_of(processes.client, model="words") == adapted != answer_of(processes.client)
    Admin(processes.address).remove_model("words")
    assert not list(processes.state.rglob("*.gguf"))


def test_a_private_model_stays_private_by_any_name_and_in_its_adapter_and_a_drain_spares_its_job(
    processes, tiny_model, data
):
    private, public = (processes.folder / name / "model.gguf" for name in ("private", "public"))
    for path in private, public:
        path.parent.mkdir()
        shutil.copy(tiny_model, path)
    models = [
        {"source": str(public), "preload": False},
        {"source": str(private), "name": "secret", "workers": "[ab]", "preload": False},
    ]
    processes.coordinator("", fleet={"models": models})
    for name, memory in ("a", "3MiB"), ("b", "3MiB"), ("barred", "64MiB"):
        processes.worker(name, "--memory", memory)
    eventually(lambda: len(processes.states()) == 3)
    command = "train", private, data, "--coordinator", processes.address, "-o", processes.folder / "words.gguf"
    job = processes.start("job", *command, "--epochs=9999")
    eventually(lambda: (status := processes.status()["training"]) and status["step"])
    assert sorted(stage["worker"] for stage in processes.status()["training"]["stages"]) == ["a", "b"]
    assert_one_line_error(layerline("drain", "b", "--coordinator", processes.address), "cannot be spared")
    processes.running["coordinator"].send_signal(signal.SIGTERM)
    assert job.wait(60) == 1 and re.search("error: the coordinator is stopping.* add --resume", processes.log("job"))
    processes.running["coordinator"].wait(60)
    processes.coordinator("", fleet={"models": models})
    eventually(lambda: len(processes.states()) == 3)
    assert len(layerline_json(*command, "--epochs=1", "--force")["stages"]) == 2
    processes.write_policy({"models": models[:1]})
    eventually(lambda: "secret" not in {model["name"] for model in processes.status()["models"]})
    assert answer_of(processes.client, model="words")
    assert "Holding" not in processes.log("barred") and "Training" not in processes.log("barred")
