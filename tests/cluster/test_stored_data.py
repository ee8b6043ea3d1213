"""What each release stored opens whole. golden/store.py made the archives, with the release itself."""

import json
import tarfile
from pathlib import Path

import pytest
from layerline.client import Client, Sampling
from layerline.coordinator.config.load import load_policy
from layerline.coordinator.dashboard.benchmarks import saved_results

from conftest import GOLDEN
from support.processes import layerline


@pytest.fixture(params=["0.1.0"])
def facts(request, tmp_path):
    """Unpacks the archive where `processes` keeps its folders, and gives what the release printed and answered."""
    with tarfile.open(GOLDEN / f"stored-by-{request.param}.tar.xz") as archive:
        archive.extractall(tmp_path, filter="tar")
    return json.loads((tmp_path / "facts.json").read_text())


def test_a_stored_cluster_serves_again_with_its_secrets_and_fetches_nothing(facts, processes, tmp_path):
    flags = "--config", tmp_path / "fleet.yaml", "--listen", processes.address, "--state-dir", processes.state
    processes.start("coordinator", "coordinator", *flags, "--secure")
    processes.use_secrets()
    assert processes.token == facts["token"].split()[-1] != facts["first_token"]

    processes.joining[-1] = facts["first_token"]  # which was rotated, so only their stored keys let workers in
    processes.worker("a"), processes.worker("b", "--label=site=lab")
    assert processes.worker("revoked").wait(60) == 1
    assert "revoked" in processes.log("revoked").splitlines()[-1]
    assert [stage["backend"] for stage in processes.ready(stages=2)["stages"]] == ["generic"] * 2
    assert all("Fetched 0 bytes" in processes.log(name) for name in "ab")

    with Client(processes.address, api_key=facts["key"]) as client:
        assert client.generate([1, 2, 3], Sampling(seed=1), model="stored", max_tokens=16).tokens == facts["tokens"]
    assert processes.admin("keys", "--admin").stdout.strip() == facts["admin_key"]
    assert processes.admin("keys").stdout == "default\nlaptop\n"
    assert facts["key"] not in (processes.state / "coordinator-v1" / "secrets.json").read_text()


def test_a_stored_fleet_file_keeps_its_settings(facts, tmp_path):
    policy = load_policy(tmp_path / "fleet.yaml")
    (model,) = policy.models
    assert (model.context, model.cache_tokens, model.recovery_wait, model.max_queue) == (128, 256, 30, 7)
    assert (model.kv_quant, model.kv_offload, model.draft, model.goal) == ("q8_0", 1 << 20, "ngram", "throughput")
    assert (policy.backends.forbid, policy.workers[0].memory) == (("cuda",), 64 << 20)


def test_a_stored_download_and_benchmark_open(facts, tmp_path, monkeypatch):
    monkeypatch.setenv("LAYERLINE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    pulled = layerline("pull", "acme/tiny")
    assert Path(pulled.stdout.strip()).read_bytes() == (tmp_path / "tiny.gguf").read_bytes()

    saved = saved_results(tmp_path / "cache" / "benchmarks")
    assert ([row["decode_tokens_per_s"] for row in saved["rows"]], saved["skipped"]) == ([facts["decode"]], [])
