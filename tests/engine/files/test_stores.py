"""Finding the models that are on this machine already."""

import json
import os

import numpy as np
import pytest
from gguf import GGUFWriter
from layerline.engine.files.stores import find_models, find_named

from support.split_files import write_parts
from support.stores import write


@pytest.fixture
def data(tiny_model):
    return tiny_model.read_bytes()


def listed():
    return {model.name: model.path for model in find_models()}


def test_each_store_is_searched(stores, data, monkeypatch):
    expected = {
        "qwen3:8b": stores.ollama("qwen3:8b", data),
        "ada/tuned:latest": stores.ollama("tuned:latest", data + b"1", "manifests/registry.ollama.ai/ada"),
        "hf.co/acme/a:Q8_0": stores.ollama("a:Q8_0", data + b"2", "manifests/hf.co/acme"),
        "acme/b:Q4_K_M": stores.lm_studio("acme/b/b-Q4_K_M.gguf", data),
        "acme/c:Q6_K": stores.hugging_face("acme/c", "Q6_K/c-Q6_K.gguf", data),
        "acme/d_e:F16": stores.llama_cpp("acme/d_e", "d-f16.gguf", data),
        "loose": write(stores.llama_root / "loose.gguf", data),
        "acme/f:Q8_0": write(stores.home / "cache/converted-v2/acme--f/Q8_0.gguf", data),
    }
    write(stores.home / "cache/synthetic/qwen3-8b-Q8_0.gguf", data)
    assert listed() == expected
    assert {model.store for model in find_models()} == {"ollama", "lm-studio", "llama.cpp", "huggingface", "layerline"}
    assert [model.name for model in find_models() if model.is_ours] == ["acme/f:Q8_0"]
    assert find_named("Ada/Tuned").path == expected["ada/tuned:latest"]
    monkeypatch.setenv("LAYERLINE_STORES", "lm-studio")
    assert list(listed()) == ["acme/b:Q4_K_M", "acme/f:Q8_0"]


def test_ollamas_newer_tree_and_its_lists_of_manifests_come_first(stores, data):
    stores.ollama("m:1b", data)
    children = {"mlx": stores.manifest(tensor=b"x"), "llamacpp": stores.manifest(model=data + b"new")}
    index = {"manifests": [{"runner": name, "digest": stores.blob(one)["digest"]} for name, one in children.items()]}
    write(stores.ollama_root / "manifests-v2/ollama.com/library/m/1b", json.dumps(index).encode())
    assert [(model.name, model.size) for model in find_models()] == [("m:1b", len(data) + 3)]


@pytest.mark.parametrize("spelling", [str, json.dumps])
def test_lm_studios_home_and_its_folder_of_models_may_have_moved(stores, data, spelling):
    moved, disk = stores.home / "moved", stores.home / "disk"
    write(stores.home / ".lmstudio-home-pointer", spelling(str(moved)).encode())
    write(moved / "settings.json", json.dumps({"downloadsFolder": str(disk)}).encode())
    paths = write(moved / "models/acme/a/a-Q8_0.gguf", data), write(disk / "acme/b/b-Q8_0.gguf", data)
    assert tuple(listed().values()) == paths


def test_a_file_is_listed_once_and_a_name_means_one_file(stores, data):
    blob = stores.ollama("qwen3:latest", data)
    stores.ollama("qwen3:8b", data)
    stores.hugging_face("acme/a", "a-Q8_0.gguf", data + b"old", commit="f" * 40)
    newest, other = stores.hugging_face("acme/a", "a-Q8_0.gguf", data), stores.lm_studio("acme/a/a-Q8_0.gguf", data)
    other.with_name("linked-Q2_K.gguf").symlink_to(blob)
    assert listed() == {"acme/a:Q8_0": newest, "acme/a:Q8_0@lm-studio": other, "qwen3:8b": blob}
    assert find_models()[-1].aliases == ("qwen3:latest", "acme/a:Q2_K")
    assert find_named("qwen3").path == blob


def test_a_split_model_counts_once_all_its_parts_are_there(stores, tiny_model):
    (owner := stores.home / ".lmstudio/models/acme").mkdir(parents=True)
    parts = write_parts(tiny_model, owner / "split")
    assert [(model.path, model.size) for model in find_models()] == [(parts[0], sum(p.stat().st_size for p in parts))]
    parts[-1].unlink()
    assert find_models() == []


def test_what_is_no_whole_model_is_passed_over(stores, data):
    good = stores.lm_studio("acme/a/a-Q8_0.gguf", data)
    for name, content in {"mmproj-a.gguf": data, "b.gguf.part": data, "c.gguf": b"", "d.gguf": b"<html>"}.items():
        write(good.with_name(name), content)
    adapter = GGUFWriter(good.with_name("tuned-F16.gguf"), "llama")
    adapter.add_type("adapter")
    adapter.add_tensor("a", np.zeros(4, np.float32))
    adapter.write_header_to_file(), adapter.write_kv_data_to_file(), adapter.write_tensors_to_file(), adapter.close()
    os.mkfifo(good.with_name("pipe.gguf"))
    good.with_name("dangling.gguf").symlink_to("nowhere")
    good.with_name("self.gguf").symlink_to("self.gguf")
    stores.lm_studio("acme/\x1b[2J/a.gguf", data)
    stores.lm_studio(os.fsdecode(b"acme/\xff/a.gguf"), data)
    write(stores.home / ".lmstudio/settings.json", b'{"downloadsFolder": "/\\u0000"}')

    stores.ollama("cut:1", data + b"1").write_bytes(data[:5000])
    stores.ollama("gone:1", data + b"2").unlink()
    stores.ollama("adapted:1", data, adapter=b"GGUF")
    outside = {"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": str(good)}]}
    odd = [b"", b"\xff", b"[" * 100_000, b"[]", b'{"layers": 1}', b'{"layers": [1, {}]}', json.dumps(outside).encode()]
    for index, manifest in enumerate(odd):
        write(stores.ollama_root / f"manifests/registry.ollama.ai/library/odd/{index}", manifest)
        write(stores.llama_root / f"manifest=a=b={index}.json", manifest)
        write(stores.home / f"cache/hub-v1/a--b/quants/Q{index}.txt", manifest)
    os.mkfifo(stores.ollama_root / "manifests/registry.ollama.ai/library/odd/pipe")
    (stores.ollama_root / "manifests/loop").symlink_to(".")
    write(stores.hub_root / "models--a--b", b"a file")
    assert listed() == {"acme/a:Q8_0": good}


def test_only_sound_parameters_are_taken_from_ollama(stores, data):
    params = {"temperature": 0.6, "top_k": 2.5, "top_p": 7, "min_p": "0", "num_ctx": 8, "stop": ["x"]}
    stores.ollama("m:1", data, params=json.dumps(params).encode(), system=b"Be brief.", template=b"{{ .Prompt }}")
    assert find_named("m:1").defaults == {"temperature": 0.6, "system": "Be brief."}
