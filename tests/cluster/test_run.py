"""`layerline run`, as a user runs it."""

import json
import signal
import socket
import struct
import subprocess
from functools import partial

import psutil
import pytest
from layerline.cli.flags.policy import policy_for
from layerline.cli.local_cluster import local_cluster
from layerline.coordinator.config.load import load_policy
from layerline.coordinator.fleet.member import Member
from layerline.engine import LayerlineError, Model, Sampling
from layerline.engine.loaded_model import LoadedModel

from conftest import SMOLLM
from support.processes import LAYERLINE, assert_one_line_error, eventually, free_address, layerline, layerline_json


def test_a_local_cluster_measures_no_speed_while_it_serves(tiny_model, monkeypatch):
    orders, send = [], Member.send
    monkeypatch.setattr(Member, "send", lambda member, order: orders.append(order) or send(member, order))
    policy = policy_for(None, str(tiny_model), None, alone=True)
    with local_cluster(policy, LoadedModel(tiny_model), {"a": "cpu", "b": "cpu"}, {"threads": 1}) as client:
        assert len(client.status()["models"][0]["stages"]) == 2
    assert orders
    assert not any(order.HasField("survey") for order in orders)


def test_the_main_job(smollm):
    result = layerline("run", SMOLLM, "What is the capital of France?", "--workers", 2, "--temperature", 0)
    assert result.returncode == 0, result.stderr
    assert "Paris" in result.stdout
    for phrase in ("worker-1  layers 0-", "worker-2  layers ", "tokens/s"):
        assert phrase in result.stderr


@pytest.mark.parametrize("workers", [1, 2, 3])
def test_any_number_of_workers_gives_the_in_process_answer(tiny_model, workers):
    prompt = "A prompt that is long enough to be cut into several chunks. " * 8
    with Model(tiny_model, backend="cpu") as model:
        sampling = Sampling(temperature=1.5, top_k=50, top_p=0.9, min_p=0.01, repeat_penalty=1.2, seed=4)
        expected = model.generate(f"{prompt.rstrip()}\n\nSum up", sampling, system="Be brief.", max_tokens=150)
    flags = "--temperature 1.5 --top-k 50 --top-p 0.9 --min-p 0.01 --repeat-penalty 1.2 --seed 4 --max-tokens 150"
    cluster = "--workers", workers, "--backend", "cpu", "--threads", workers
    answer = layerline_json(
        "run", tiny_model, "Sum up", *cluster, "--system", "Be brief.", *flags.split(), input=prompt
    )
    assert len({stage["worker"] for stage in answer["stages"]}) == workers
    assert len(answer["tokens"]) > 70
    for key in ("text", "tokens", "prompt_tokens", "finish_reason"):
        assert answer[key] == getattr(expected, key)


def test_a_backend_per_worker_raw_prompts_and_stop_strings(smollm):
    flags = "--raw", "--temperature", 0, "--backend", "generic,reference", "--stop", " 6", "--stop", "never"
    answer = layerline_json("run", smollm, "1, 2, 3,", *flags)
    assert [stage["backend"] for stage in answer["stages"]] == ["generic", "reference"]
    assert (answer["text"], answer["finish_reason"]) == (" 4, 5,", "stop")


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_is_left_behind(smollm, how):
    command = [*LAYERLINE, "run", str(smollm), "1, 2, 3,", "--raw", "--workers=2", "--temperature=0"]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    hear = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs ignore Ctrl-C
    with subprocess.Popen(command, **pipes, preexec_fn=hear) as process:
        assert process.stdout.read(1)
        children = psutil.Process(process.pid).children(recursive=True)
        assert len(children) == 2
        process.send_signal(how)
        assert b"Traceback" not in process.communicate(timeout=30)[1]

    def is_gone(child):
        try:
            return child.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    eventually(lambda: all(map(is_gone, children)), seconds=10)


def with_weight_type(data, type_id):
    type_at = data.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 16
    return data[:type_at] + struct.pack("<I", type_id) + data[type_at + 4 :]


@pytest.mark.parametrize(
    ("damage", "phrase"),
    [
        (lambda data: None, "does not exist"),
        (lambda data: b"", "is empty"),
        (lambda data: b"<html>Not found</html>", "is not a GGUF file"),
        (lambda data: data[:2000], "is truncated"),
        (lambda data: data[:-100], "is truncated"),
        (lambda data: data.replace(b"qwen3", b"mamba"), "architecture 'mamba' is not supported"),
        (lambda data: with_weight_type(data, 200), "weight type number 200"),
    ],
    ids=["missing", "empty", "html", "cut in the header", "cut in the weights", "architecture", "weight type"],
)
def test_a_bad_file_gives_one_line(tiny_model, tmp_path, damage, phrase):
    if (data := damage(tiny_model.read_bytes())) is not None:
        (tmp_path / "bad.gguf").write_bytes(data)
    assert_one_line_error(layerline("run", tmp_path / "bad.gguf", "hi"), phrase)


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        (["--backend", "metal", "--workers", "2"], "metal is pinned but cannot be used"),
        (["--backend", "gpu"], "there is no backend 'gpu'"),
        (["--backend", "cpu,cpu", "--workers", "3"], "2 backends for 3 workers"),
        (["--workers", "7"], "only 6 layers"),
        (["--context", "5000"], "trained length"),
        (["--context", "16"], "the context holds 16"),
        (["--top-p", "7"], "top_p is 7"),
        (["--config", "absent.yaml"], "cannot read absent.yaml"),
    ],
)
def test_bad_flags_give_one_line(tiny_model, flags, phrase):
    assert_one_line_error(layerline("run", tiny_model, "hi", *flags), phrase)


@pytest.mark.parametrize(
    ("models", "context", "phrase"),
    [
        ("[{source: m.gguf, attention: 'sinks:4,64'}]", 100, "leave the context out"),
        ("[{source: m.gguf}]", 2**31, "--context: .*less than"),
        ("[{source: other.gguf, lora: adapters/m.gguf}]", None, "two models are called m"),
    ],
)
def test_flags_are_checked_as_the_fleet_file_is(models, context, phrase, tmp_path):
    (tmp_path / "fleet.yaml").write_text(f"models: {models}")
    with pytest.raises(LayerlineError, match=phrase):
        policy_for(tmp_path / "fleet.yaml", "m.gguf", context)


def test_a_port_in_use_gives_one_line(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        assert_one_line_error(layerline("coordinator", "--model", tiny_model, "--listen", address), address, "in use")
        worker = layerline("worker", "--coordinator", free_address(), "--listen", address)
        assert_one_line_error(worker, address, "in use")


@pytest.mark.parametrize("command", [["ask", "hi"], ["status"], ["worker", "--wait", "0"]])
def test_an_unreachable_coordinator_gives_one_line(command):
    address = free_address()
    assert_one_line_error(layerline(*command, "--coordinator", address), f"no coordinator answers at {address}")


def test_devices_marks_one_choice():
    devices = layerline_json("devices")["devices"]
    assert [device["usable"] for device in devices if device["chosen"]] == [True]
    assert {"generic", "reference"} <= {device["backend"] for device in devices if device["usable"]}


def test_convert_writes_a_file_that_runs(smollm, tmp_path):
    assert layerline("convert", SMOLLM, tmp_path / "small.gguf", "--quant", "q4_0").returncode == 0
    assert (tmp_path / "small.gguf").stat().st_size < 0.6 * smollm.stat().st_size
    with Model(tmp_path / "small.gguf") as model:
        assert "Paris" in model.generate("What is the capital of France?", Sampling(temperature=0), max_tokens=16).text


def test_a_flag_leaves_the_other_settings_of_the_fleet_file_as_they_are(tmp_path):
    model = {
        "source": "m.gguf",
        "kv_offload": "2GiB",
        "expert_cache": "700KiB",
        "kv_quant": "turbo:4",
        "draft": "ngram",
    }
    model |= {"lora": ["a.gguf:0.5"], "stages": [{"worker": "a", "layers": "0-3"}], "prefix_cache": True}
    (tmp_path / "fleet.yaml").write_text(json.dumps({"models": [model], "workers": [{"memory": "8GiB"}]}))
    written, overridden = load_policy(tmp_path / "fleet.yaml"), policy_for(tmp_path / "fleet.yaml", None, 512)
    assert overridden.models == (written.models[0].model_copy(update={"context": 512}),)
    assert overridden.workers == written.workers
