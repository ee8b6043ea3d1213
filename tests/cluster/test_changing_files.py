"""Models' files, adapters and rules that change under a coordinator."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from layerline.client import Sampling, UnavailableError
from layerline.engine import Features, Lora, Model
from layerline.engine.files.synthetic.model import write_synthetic
from layerline.engine.graph.formats import Q4_0, Q8_0

from conftest import TINY
from support.adapters import write_adapter
from support.processes import eventually, pinned

SEEDED, OPTIONS = Sampling(temperature=1.2, seed=9), {"max_tokens": 20, "ignore_end": True}
HALVES = pinned(a="0-2", b="3-5")


def expected(path, **features):
    with Model(path, backend="cpu", features=Features(**features)) as model:
        return model.generate([1, 2, 3], SEEDED, **OPTIONS).tokens


def answer(processes, model=""):
    completion = processes.client.generate([1, 2, 3], SEEDED, model=model, **OPTIONS)
    assert len(completion.stages) == 2
    return completion.tokens


def test_a_missing_model_stops_no_other_and_is_taken_up_when_it_appears(processes, tiny_model, tmp_path):
    models = [{"source": str(path), "stages": HALVES} for path in (tiny_model, tmp_path / "late.gguf")]
    processes.coordinator(tiny_model, fleet={"models": models})
    processes.worker("a"), processes.worker("b")
    processes.ready(stages=2)
    assert answer(processes, "tiny") == expected(tiny_model)
    with pytest.raises(UnavailableError, match=r"late is not ready.*late\.gguf"):
        answer(processes, "late")
    late = processes.status()["models"][1]
    assert (late["name"], late["state"]) == ("late", "failed")
    assert "late.gguf" in late["detail"]

    write_synthetic(tmp_path / "late.gguf", TINY, Q4_0)
    eventually(lambda: [model["ready"] for model in processes.status()["models"]] == [True, True])
    assert answer(processes, "late") == expected(tmp_path / "late.gguf") != expected(tiny_model)


def test_a_touched_file_is_served_on_and_one_that_is_written_over_is_opened_again(processes, tiny_model, tmp_path):
    served, copy = (shutil.copy(tiny_model, tmp_path / name) for name in ("served.gguf", "copy.gguf"))
    processes.coordinator(served, stages=HALVES)
    processes.worker("a", "--local-copy", copy), processes.worker("b")
    processes.ready(stages=2)
    served.touch(), copy.touch()
    processes.kill("b")
    processes.worker("b")
    assert answer(processes) == expected(tiny_model)
    assert processes.log("a").count("Holding") == 1

    with served.open("r+b") as file:  # the same header and size, and other weights in the last layer
        file.seek(-30_000, 2)
        file.write(bytes(30_000))
    eventually(lambda: "Opened served" in processes.log("coordinator"))
    assert answer(processes) == expected(served) != expected(tiny_model)
    assert "Fetched" not in processes.log("a")  # its own layers are still those of its copy
    folder = processes.folder / "cache-b" / "tensors-v1"
    assert {path.stat().st_mode & 0o077 for path in (folder, *folder.glob("?" * 32))} == {0}


def test_workers_drop_an_adapter_that_has_changed(processes, converted, tmp_path):
    path, adapter = converted("llama-biased", "Q8_0"), write_adapter("everything", tmp_path / "lora")
    processes.worker("a"), processes.worker("b")
    answers = []
    for scale in 1, 0:
        processes.coordinator(path, stages=pinned(a="0-1", b="2"), lora=[{"path": "lora", "scale": scale}])
        processes.ready(stages=2)
        answers.append(answer(processes, "lora"))
        processes.kill("coordinator")
    assert answers == [expected(path, lora=(Lora(adapter),)), expected(path)]
    assert answers[0] != answers[1]


def test_a_rule_that_would_stop_the_model_is_refused_or_taken_back(processes, tiny_model):
    model = {"source": str(tiny_model), "stages": HALVES}
    processes.coordinator(tiny_model, stages=HALVES)
    processes.worker("a"), processes.worker("b")
    processes.ready(stages=2)

    processes.write_policy({"models": [model], "workers": [{"match": {"name": "b"}, "memory": "100KiB"}]})
    eventually(lambda: "would stop tiny" in processes.status()["policy_problem"])
    assert answer(processes) == expected(tiny_model)
    assert processes.log("b").count("Holding") == 1

    processes.write_policy({"models": [model], "workers": [{"match": {"name": "b"}, "memory": "99KiB", "threads": 1}]})
    eventually(lambda: "Applied" in processes.log("coordinator"))
    assert answer(processes) == expected(tiny_model)
    assert "the edit stopped tiny" in processes.status()["policy_problem"]


def test_requests_that_bias_the_whole_vocabulary_break_no_session(processes, tmp_path):
    write_synthetic(path := tmp_path / "wide.gguf", replace(TINY, layers=2, vocabulary=151_936), Q8_0)
    processes.coordinator(path, "--silence", 60, stages=pinned(a="0", b="1"))
    processes.worker("a"), processes.worker("b")
    processes.ready(stages=2)
    sampling = Sampling(logit_bias=dict.fromkeys(range(151_936), -50.0) | {77: 50.0})

    def ask(_):
        return [token for piece in processes.client.stream([1], sampling, n=16, max_tokens=2) for token in piece.tokens]

    with ThreadPoolExecutor(4) as pool, processes.frozen("a"):  # so that the requests meet in one step
        answers = pool.map(ask, range(4))
        eventually(lambda: processes.model()["active_requests"] == 64)
        processes.running["a"].send_signal(signal.SIGCONT)
        assert list(answers) == [[77] * 32] * 4
    assert processes.log("coordinator").count("Placing") == 1
