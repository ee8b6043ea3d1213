"""The ways to name a model, and `pull`, `models` and `rm`."""

import json
import os
import shutil
from pathlib import Path

import pytest
from filelock import FileLock
from layerline.coordinator.config.load import load_policy, open_model
from layerline.engine import LayerlineError
from layerline.engine.files.hub.names import parse_repo_name
from layerline.engine.files.sources import is_repo_name, model_name, pull_model, read_header, resolve_model
from layerline.engine.files.stores import find_models
from layerline.engine.loaded_model import VISION, LoadedModel
from layerline.worker.weights.cache import TensorCache

from support import hf_models
from support.changed_files import write_changed
from support.mock_hub import MockHub
from support.processes import assert_one_line_error, layerline, layerline_json
from support.socks import SocksProxy
from support.split_files import write_parts
from support.stores import write


@pytest.fixture
def data(tiny_model):
    return tiny_model.read_bytes()


@pytest.fixture
def hub(stores, data, monkeypatch):
    (hub := MockHub()).stand_in(monkeypatch, stores.home)
    monkeypatch.setattr("layerline.engine.files.hub.retries.sleep", lambda seconds: None)
    hub.repos["acme/tiny"] = {"tiny-Q4_K_M.gguf": data, "big/tiny Q8_0.gguf": data + b"8"}
    yield hub
    hub.stop()


@pytest.fixture
def seeing(encoders):
    return (encoders / "gemma3.gguf").read_bytes(), (encoders / "mmproj-gemma3.gguf").read_bytes()


def weights_in(folder):
    return sorted(path.name for path in folder.rglob("*") if path.suffix in (".gguf", ".part"))


@pytest.mark.parametrize(
    ("source", "quant"),
    [
        ("a/b:Q8_0", "Q8_0"),
        ("hf.co/a/b", None),
        ("hf.co/a/b:latest", None),
        ("huggingface.co/a/b:q8_0", "q8_0"),
        ("https://huggingface.co/a/b/#usage", None),
        ("https://huggingface.co/a/b/tree/main", None),
        ("https://huggingface.co/a/b/tree/main/Q8_0", "Q8_0"),
        ("https://huggingface.co/a/b/blob/main/config.json", None),
        ("https://huggingface.co/a/b?show_file_info=m.gguf", "m"),
        ("https://hf.co/a/b/resolve/main/m-00002-of-00003.gguf?download=true", "m"),
    ],
)
def test_names_on_the_hub(source, quant):
    assert is_repo_name(source)
    assert parse_repo_name(source) == ("a/b", quant)
    assert model_name(source) == "b"


@pytest.mark.parametrize(
    ("source", "phrase"),
    [
        ("https://huggingface.co/a", "names no model"),
        ("hf.co/", "names no model"),
        ("https://huggingface.co/datasets/a/tree/main", "names no model"),
        ("https://huggingface.co/a/b/blob/v2/m.gguf", "revision v2"),
        ("https://huggingface.co.invalid/a/b", "only the Hugging Face Hub's"),
        ("qwen3", "did you mean qwen3:8b"),
        ("absent:1b", "layerline models"),
    ],
)
def test_a_wrong_name_is_explained_with_no_request(hub, stores, data, source, phrase):
    stores.ollama("qwen3:8b", data)
    with pytest.raises(LayerlineError, match=phrase):
        resolve_model(source)
    assert hub.requests == 0


def test_a_url_gets_the_file_that_it_names(hub, data):
    path = resolve_model("https://huggingface.co/acme/tiny/blob/main/big/tiny%20Q8_0.gguf")
    assert path.read_bytes() == data + b"8"
    assert [(model.name, model.path) for model in find_models()] == [("acme/tiny:Q8_0", path)]


def test_a_folder_stands_for_its_only_model(tiny_model, tmp_path):
    parts = write_parts(tiny_model, folder := tmp_path / "split")
    write(folder / "mmproj-F16.gguf", b"")
    assert resolve_model(str(folder)) == resolve_model(str(tmp_path)) == parts[0]
    assert read_header(str(folder)).tensors
    shutil.copy(tiny_model, folder / "other.gguf")
    with pytest.raises(LayerlineError, match=r"holds 2 models \(other.gguf, tiny-00001"):
        resolve_model(str(folder))


def test_another_tools_download_spares_ours_unless_it_is_broken(hub, stores, data):
    theirs = stores.lm_studio("acme/tiny/tiny-Q4_K_M.gguf", data)
    url = "https://huggingface.co/acme/tiny/resolve/main/tiny-Q4_K_M.gguf"
    assert {pull_model(name) for name in ("acme/tiny", "hf.co/Acme/tiny:q4_k_m", url)} == {theirs}
    assert hub.requests == 0
    stores.hugging_face("acme/tiny", "tiny-Q8_0.gguf", data[:-100])
    assert resolve_model("acme/tiny:Q8_0").read_bytes() == data + b"8"
    assert pull_model("acme/tiny", copy=True) == resolve_model("acme/tiny") != theirs


def test_a_fleet_file_takes_found_names_with_what_their_stores_know(stores, seeing, tmp_path):
    stores.ollama("eye:latest", seeing[0], projector=seeing[1], params=b'{"temperature": 0.25}')
    stores.llama_cpp("acme/eye", "eye-F32.gguf", *seeing)
    sources = ["eye", "hf.co/acme/eye", "later:8b", "folder"]
    models = [{"source": source, "name": str(index)} for index, source in enumerate(sources)]
    entries = load_policy(write(tmp_path / "fleet.yaml", json.dumps({"models": models}).encode())).models
    assert [entry.source for entry in entries] == [*sources[:3], str(tmp_path / "folder")]
    ollamas, llamas = map(open_model, entries[:2])
    assert VISION in ollamas.capabilities and VISION in llamas.capabilities
    assert ollamas.sampling_defaults["temperature"] == 0.25


def test_users_are_told_why_an_encoder_is_not_used(seeing, encoders, tmp_path):
    model, projector = write(tmp_path / "m.gguf", seeing[0]), write(tmp_path / "mmproj-m.gguf", seeing[1][:-999])
    with pytest.raises(LayerlineError, match=r"since mmproj-m\.gguf is truncated"):
        LoadedModel(model).require(VISION)
    assert "cannot read images: an mmproj file" in layerline("inspect", model).stdout
    write_changed(encoders / "mmproj-gemma3.gguf", projector, {"clip.vision.block_count": 99})
    shown = layerline("inspect", model).stdout
    assert f"cannot read images: {LoadedModel(model).family.why_blind}" in shown and "It reads" not in shown


def test_pull_fetches_only_the_part_that_changed_and_keeps_the_old_until_then(hub, tiny_model, stores, tmp_path):
    files = {part.name.replace("tiny", "s-Q8_0"): part.read_bytes() for part in write_parts(tiny_model, tmp_path / "p")}
    hub.repos["acme/split"], last = files, max(files)
    old = pull_model("acme/split")
    hub.commit = "1" * 40  # as for an edit of the README
    assert pull_model("acme/split") == old
    hub.requests = 0
    assert pull_model("acme/split") == old
    assert hub.requests == 1

    hub.commit, files[last], hub.corrupts = "2" * 40, files[last][:-9] + b"different", True
    with pytest.raises(LayerlineError, match="damaged"):
        pull_model("acme/split")
    assert resolve_model("acme/split") == old
    hub.corrupts, inode = False, old.stat().st_ino
    new = pull_model("acme/split")
    assert new == resolve_model("acme/split") == resolve_model("acme/split:Q8_0") != old
    assert (new.stat().st_ino, new.with_name(last).read_bytes()) == (inode, files[last])
    assert weights_in(stores.home / "cache") == sorted(files)

    new.with_name(last).write_bytes(b"damaged")
    assert pull_model("acme/split").with_name(last).read_bytes() == files[last]
    del hub.repos["acme/split"]
    result = layerline("pull", "acme/split")
    assert (result.stdout.strip(), "may be out of date" in result.stderr) == (str(new), True)


def test_pull_converts_again_only_if_the_source_changed(hub, tmp_path):
    name = hub.publish("acme/weights", hf_models.write_folder("llama-linear", tmp_path / "hf"))
    inode = (path := pull_model(name)).stat().st_ino
    hub.commit = "1" * 40
    assert pull_model(name).stat().st_ino == inode
    config = json.loads(hub.repos[name]["config.json"]) | {"rms_norm_eps": 0.125}
    hub.commit, hub.repos[name]["config.json"], hub.sent = "2" * 40, json.dumps(config).encode(), 0
    assert pull_model(name) == path
    assert read_header(name).metadata["llama.attention.layer_norm_rms_epsilon"] == 0.125
    assert hub.sent < len(hub.repos[name]["model.safetensors"])


@pytest.mark.parametrize("scheme", ["socks5h", "socks", "socks4"])
def test_pull_goes_through_a_socks_proxy(hub, data, monkeypatch, scheme):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with SocksProxy(hub.server_address) as proxy:
        monkeypatch.setenv("ALL_PROXY", f"{scheme}://127.0.0.1:{proxy.server_address[1]}")
        result = layerline("pull", "acme/tiny")
    if scheme == "socks4":
        assert_one_line_error(result, "ALL_PROXY", "socks5://")
    else:
        assert Path(result.stdout.strip()).read_bytes() == data, result.stderr
        assert proxy.connections >= hub.requests > 0


def test_models_lists_everything_and_rm_removes_only_ours(hub, stores, data, seeing):
    cache, blob = stores.home / "cache", stores.ollama("qwen3:8b", data)
    hub.repos["acme/eye"] = {"eye-F32.gguf": seeing[0], "eye-F16.gguf": seeing[0], "mmproj-eye-F32.gguf": seeing[1]}
    path, _ = resolve_model("acme/eye:F32"), resolve_model("acme/eye:F16")
    write(cache / "synthetic/qwen3-8b-Q8_0.gguf", data)
    partial = write(cache / "hub-v1/acme--cut/commits/1/.cut.gguf.part", b"123")
    write(TensorCache(cache).folder / ("0" * 32), b"12345")
    assert [(one["name"], one["store"], one["size"]) for one in layerline_json("models")["models"]] == [
        ("acme/eye:F16", "layerline", len(seeing[0])),
        ("acme/eye:F32", "layerline", len(seeing[0])),
        ("qwen3:8b", "ollama", len(data)),
        ("synthetic:qwen3-8b:Q8_0", "layerline", len(data)),
        ("acme/cut:leftovers", "layerline", 3),
        ("(unnamed)", "layerline", 5),
    ]
    mine = write(stores.home / "mine.gguf", data)
    refusals = {"qwen3:8b": "ollama rm qwen3:8b", blob: "Ollama's", mine: "yourself", "acme/eye": "F16, acme/eye:F32"}
    for name, phrase in (refusals | {"acme/absent": "not stored"}).items():
        assert_one_line_error(layerline("rm", name), phrase)
    with FileLock(partial.with_name(".download.lock")):
        assert_one_line_error(layerline("rm", "acme/cut"), "being downloaded")

    assert layerline("rm", "acme/eye:f16").returncode == 0
    assert weights_in(path.parent) == ["eye-F32.gguf", "mmproj-eye-F32.gguf"]
    for name in ("acme/eye", "acme/cut", "synthetic:qwen3-8b", "(unnamed)"):
        assert layerline("rm", name).returncode == 0
    assert [file for file in cache.rglob("*") if file.is_file()] == []
    assert layerline("models").stdout.split()[3::3] == ["qwen3:8b", "ollama"]
    assert blob.read_bytes() == mine.read_bytes() == data
