"""Fleets that are measured, planned and re-planned while they run."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from layerline.client import RequestError, Sampling
from layerline.engine import Model
from layerline.proto.coordinator_pb2 import EnrolRequest
from layerline.proto.coordinator_pb2_grpc import CoordinatorStub

from support.numbers import CUDA
from support.processes import assert_one_line_error, eventually, free_address, layerline, layerline_json, pinned

SEEDED = Sampling(temperature=1.2, seed=9)


@pytest.fixture(scope="module")
def expected(tiny_model):
    with Model(tiny_model, backend="cpu") as model:
        return model.generate("hi", SEEDED, max_tokens=900, ignore_end=True).tokens


def answer(processes, count=30, **options):
    return processes.client.generate("hi", SEEDED, max_tokens=count, ignore_end=True, **options)


def test_twenty_workers_that_join_at_once_settle_on_one_plan(processes, tiny_model, expected):
    for number in range(20):
        processes.worker(f"w{number}", "--memory", "2.8MiB", "--wait", 120)
    eventually(lambda: all("Waiting" in processes.log(f"w{number}") for number in range(20)), seconds=120)
    processes.coordinator(tiny_model, context=1024)
    eventually(lambda: processes.model()["ready"], seconds=120)
    assert len(processes.model()["stages"]) >= 2
    assert answer(processes).tokens == expected[:30]
    status = processes.status()
    assert (len(status["workers"]), len(status["links"])) == (20, 20 * 19)
    assert all(worker["state"] == "serving" or "planned" not in worker["detail"] for worker in status["workers"])
    assert processes.log("coordinator").count("Placing") == 1


def test_a_worker_that_cannot_be_dialled_is_a_stage_all_the_same(processes, tiny_model, expected):
    processes.coordinator(tiny_model, context=1024)
    processes.worker("a", "--memory", "2.8MiB")
    processes.worker("walled", "--memory", "2.8MiB", "--advertise", dead_end := free_address())
    assert {stage["worker"] for stage in processes.ready(stages=2)["stages"]} == {"a", "walled"}
    assert answer(processes).tokens == expected[:30]
    assert {link["target"]: link["way"] for link in processes.status()["links"]} == {
        "walled": "reversed",
        "a": "direct",
    }
    assert f"a cannot dial walled at {dead_end}" in processes.log("coordinator")


def test_replicas_share_the_load_and_cover_for_each_other(processes, tiny_model, expected):
    processes.coordinator(tiny_model, goal="throughput")
    for name in "ab":
        processes.worker(name)
    eventually(lambda: processes.states() == ["serving"] * 2 and processes.log("coordinator").count("is ready") >= 2)
    assert [(stage["replica"], stage["layers"]) for stage in processes.model()["stages"]] == [(0, [0, 5]), (1, [0, 5])]
    with ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(lambda _: answer(processes, 300), range(12)))
    assert {result.stages[0].worker for result in answers} == {"a", "b"}
    assert all(result.tokens == expected[:300] for result in answers)
    processes.running["a"].kill()
    assert answer(processes).tokens == expected[:30]


def test_the_policy_reloads_without_dropping_a_request(processes, tiny_model, expected):
    def write(*models, **more):
        processes.write_policy({"models": list(models), **more})

    first = {"source": str(tiny_model), "name": "first", "stages": pinned(a="0-2", b="3-5")}
    processes.coordinator(tiny_model, name="first", stages=first["stages"])
    for name in "ab":
        processes.worker(name)
    processes.ready(stages=2)
    write(first | {"contxt": 5})
    eventually(lambda: "did you mean context?" in processes.status()["policy_problem"])
    assert answer(processes).tokens == expected[:30]

    # A new split, a new rule for a worker and a second model, with a request held up in the middle of it all.
    first["stages"] = pinned(a="0-3", b="4-5")
    pieces = processes.client.stream("hi", SEEDED, max_tokens=900, ignore_end=True)
    next(pieces)
    with processes.frozen("b"):
        write(
            first, {"source": str(tiny_model), "name": "second"}, workers=[{"match": {"name": "a"}, "memory": "1GiB"}]
        )
        eventually(lambda: "Applied" in processes.log("coordinator"))
        assert processes.model()["active_requests"] == 1
    assert list(pieces)[-1].completion.tokens == expected
    eventually(lambda: [model["ready"] for model in processes.status()["models"]] == [True, True])
    status = processes.status()
    assert (status["policy_problem"], status["workers"][0]["memory"]) == ("", 1 << 30)
    assert [stage["layers"] for stage in status["models"][0]["stages"]] == [[0, 3], [4, 5]]
    assert answer(processes, model="second").tokens == answer(processes, model="first").tokens == expected[:30]

    write(first)
    eventually(lambda: len(processes.status()["models"]) == 1)
    with pytest.raises(RequestError, match="there is no model 'second'"):
        answer(processes, model="second")


def test_an_edit_made_while_the_model_is_being_opened_counts(processes, tiny_model, tmp_path):
    os.mkfifo(slow := tmp_path / "template")
    processes.coordinator(tiny_model, chat_template=str(slow))
    with slow.open("w") as template:  # returns once the coordinator is reading it
        processes.write_policy({"models": [{"source": str(tiny_model), "name": "edited"}]})
        template.write("{{ messages[0].content }}")
    eventually(lambda: processes.model().get("name") == "edited")


@pytest.mark.parametrize("flags", [[], ["--no-mmap"]], ids=str)
def test_a_copy_that_is_written_over_is_passed_over(processes, tiny_model, tmp_path, expected, flags):
    copy = shutil.copy(tiny_model, tmp_path / "copy.gguf")
    processes.coordinator(tiny_model, stages=pinned(a="0-2", b="3-5"))
    processes.worker("a", "--local-copy", copy, *flags)
    eventually(lambda: processes.worker_status("a")["state"])
    copy.write_bytes(b"")
    processes.worker("b")
    processes.ready(stages=2)
    assert answer(processes).tokens == expected[:30]


def test_a_restart_fetches_nothing_and_a_matching_copy_is_used(processes, tiny_model, tmp_path, expected):
    copy, other = (shutil.copy(tiny_model, tmp_path / name) for name in ("copy.gguf", "other.gguf"))
    other.write_bytes(other.read_bytes()[:-40] + b"\1" * 40)  # the same header, and other weights
    processes.coordinator(tiny_model, stages=pinned(a="0-2", b="3-5"))
    processes.worker("a", "--local-copy", copy, "--no-mmap")
    processes.worker("b", "--local-copy", other)
    processes.ready(stages=2)
    assert "Fetched" not in processes.log("a")
    assert "Fetched 0 bytes" not in processes.log("b")
    processes.running["b"].kill()
    processes.worker("b")
    eventually(lambda: "Fetched 0 bytes" in processes.log("b"))
    assert answer(processes).tokens == expected[:30]

    folder = "--cache-dir", processes.folder / "cache-b"
    assert [(entry["model"], entry["tensors"]) for entry in layerline_json("cache", *folder)["models"]] == [
        ("tiny", 35)
    ]
    assert layerline_json("cache", *folder, "--prune", "0")["models"] == []


@pytest.mark.parametrize("accelerator", ["reference", CUDA])
@pytest.mark.parametrize("rule", [{"gpu_layers": 2}, {"overrides": {"blk.0.*": "gpu", "*.ffn_*": "cpu"}}], ids=str)
def test_one_worker_divides_its_layers_between_two_devices(processes, tiny_model, accelerator, rule):
    processes.coordinator(
        tiny_model, stages=pinned(a="0-3", b="4-5"), fleet={"workers": [{"match": {"name": "a"}, **rule}]}
    )
    processes.worker("a", backend=accelerator)
    processes.worker("b")
    stages = processes.ready(stages=3 if "gpu_layers" in rule else 2)["stages"]
    assert (stages[0]["backend"].startswith(accelerator), stages[0]["layers"][1]) == (
        True,
        rule.get("gpu_layers", 4) - 1,
    )
    result = processes.client.generate("A long prompt. " * 20, Sampling(temperature=0), max_tokens=60, ignore_end=True)
    with Model(tiny_model, backend="reference") as reference:
        logits = reference.logits(result.prompt_tokens + result.tokens[:-1])[-60:]
    assert (logits.max(axis=1) - logits[range(60), result.tokens]).max() < 0.1


def test_plan_for_a_described_fleet_and_for_the_live_one(processes, tiny_model):
    fleet = [
        {"name": name, "memory": "2.8MiB", "speed": speed}
        for name, speed in zip("abc", ["9GB/s", "8GB/s", "1MB/s"], strict=True)
    ]
    model = {"source": str(tiny_model), "context": 1024}
    (planned,) = layerline_json("plan", "--config", processes.write_policy({"models": [model], "fleet": fleet}))[
        "models"
    ]
    assert {stage["worker"] for stage in planned["stages"]} == {"a", "b"}
    assert "slow the model down" in planned["spares"]["c"]
    assert "c is a spare" in layerline("plan", "--config", processes.folder / "fleet.yaml").stdout
    too_small = layerline("plan", "--config", processes.write_policy({"models": [model], "fleet": fleet[:1]}))
    assert_one_line_error(too_small, "does not fit", "too little")

    processes.coordinator(tiny_model, context=1024)
    for name in "ab":
        processes.worker(name, "--memory", "2.8MiB")
    running = processes.ready(stages=2)
    (live,) = layerline_json("plan", "--config", processes.folder / "fleet.yaml", "--coordinator", processes.address)[
        "models"
    ]
    assert [(s["worker"], s["layers"]) for s in live["stages"]] == [
        (s["worker"], s["layers"]) for s in running["stages"]
    ]
    assert live["predicted_tokens_per_s"] == pytest.approx(running["predicted_tokens_per_s"])


def test_a_worker_of_another_protocol_is_refused_with_both_versions_and_the_remedy(processes, tiny_model):
    processes.coordinator(tiny_model)
    eventually(lambda: processes.model()["state"])
    with grpc.insecure_channel(processes.address) as channel:
        enrol = CoordinatorStub(channel).Enrol
        for protocol, older in (1, "this worker"), (7, "the coordinator"):
            refusal = f"speaks protocol {protocol}, and the coordinator protocol 2: upgrade Layerline on {older}"
            with pytest.raises(grpc.RpcError, match=refusal):
                enrol(EnrolRequest(name="other", oldest_protocol=1, newest_protocol=protocol))
    assert processes.states() == ["refused"]


def test_a_worker_that_cannot_load_stays_out_unless_there_is_no_other(processes, tiny_model, expected):
    processes.coordinator(tiny_model)
    processes.worker("full", "--cache-size", "1KiB")
    eventually(lambda: processes.model()["state"] == "failed" and "raise --cache-size" in processes.model()["detail"])
    processes.worker("slow", backend="generic")
    assert processes.ready(stages=1)["stages"][0]["worker"] == "slow"
    assert "raise --cache-size" in processes.status()["workers"][0]["detail"]


def test_a_context_that_shrank_with_the_fleet_grows_back_and_a_long_request_waits_for_that(processes, tiny_model):
    processes.coordinator(tiny_model)
    for name in "ab":
        processes.worker(name, "--memory", "3.3MiB")
    context = processes.ready(stages=2)["context"]
    with ThreadPoolExecutor(1) as pool:
        with processes.frozen("b"):
            long = pool.submit(processes.client.generate, [5] * (context - 10), max_tokens=3, ignore_end=True)
            eventually(lambda: processes.model()["active_requests"])
            processes.running["b"].kill()
        assert processes.ready(stages=1)["context"] < context - 10
        processes.worker("b", "--memory", "3.3MiB")
        assert len(long.result().tokens) == 3
    assert processes.model()["context"] == context


def test_a_request_too_long_for_the_next_plan_finishes_before_a_drain_does(processes, tiny_model):
    processes.coordinator(tiny_model, "--silence", 60, recovery_wait=1)
    for name in "ab":
        processes.worker(name, "--memory", "3.3MiB")
    context = processes.ready(stages=2)["context"]
    with ThreadPoolExecutor(1) as pool:
        with processes.frozen("a"):
            long = pool.submit(processes.client.generate, [5] * (context - 10), max_tokens=3, ignore_end=True)
            eventually(lambda: processes.model()["active_requests"])
            processes.running["b"].terminate()
            eventually(lambda: processes.worker_status("b")["state"] == "draining")
        assert len(long.result().stages) == 2
    assert processes.ready(stages=1)["context"] < context - 10


def test_a_model_file_that_is_written_over_is_never_served(processes, tiny_model, tmp_path):
    served = shutil.copy(tiny_model, tmp_path / "served.gguf")
    processes.coordinator(served)
    eventually(lambda: processes.model()["state"])
    served.write_bytes(b"")
    processes.worker("a")
    eventually(lambda: "file has changed" in processes.model()["detail"])
