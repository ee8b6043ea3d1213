"""Vision encoders in mmproj files: converting, finding and downloading them."""

import json
from pathlib import Path

import numpy as np
import pytest
from layerline.engine import LayerlineError
from layerline.engine.files.gguf.file import GgufFile
from layerline.engine.files.gguf.writing import write_gguf
from layerline.engine.files.projectors import find_projector
from layerline.engine.files.sources import (
    convert_model,
    pull_model,
    read_header,
    read_projector_header,
    resolve_model,
)
from layerline.engine.graph.formats import FORMATS
from layerline.engine.graph.tensors import Header, Tensor, read_floats
from safetensors.numpy import load_file

from support import hf_models
from support.mock_hub import MockHub
from support.processes import assert_one_line_error, layerline
from support.split_files import write_parts


@pytest.fixture
def folder(tmp_path):
    return hf_models.write_smolvlm_folder(tmp_path / "smol")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (hub := MockHub()).stand_in(monkeypatch, tmp_path)
    monkeypatch.setattr("layerline.engine.files.hub.retries.sleep", lambda seconds: None)
    yield hub
    hub.stop()


def found(model):
    return find_projector(model, GgufFile(model).header)


def test_smolvlm_converts_to_a_llama_and_an_mmproj(folder, tmp_path):
    model, projector = map(GgufFile, convert_model(str(folder), tmp_path / "a.gguf", "F32"))
    plain = hf_models.write_folder("llama-linear", tmp_path / "plain")
    expected = GgufFile(*convert_model(str(plain), tmp_path / "b.gguf", "F32"))
    assert model.header.tensors == expected.header.tensors
    for tensor in model.header.tensors.values():
        assert np.array_equal(read_floats(model, tensor), read_floats(expected, tensor))
    assert "message.content" in model.header.metadata["tokenizer.chat_template"]

    assert found(model.path) == projector.path == tmp_path / "mmproj-a.gguf"
    weights, tensors = load_file(folder / "model.safetensors"), projector.header.tensors
    origins = {
        "v.patch_embd.weight": "vision_model.embeddings.patch_embedding.weight",
        "v.blk.1.attn_q.weight": "vision_model.encoder.layers.1.self_attn.q_proj.weight",
        "v.blk.1.ln2.bias": "vision_model.encoder.layers.1.layer_norm2.bias",
        "v.blk.1.ffn_up.weight": "vision_model.encoder.layers.1.mlp.fc1.weight",
        "mm.model.fc.weight": "connector.modality_projection.proj.weight",
    }
    for name, origin in origins.items():
        values = read_floats(projector, tensors[name]).reshape(tensors[name].shape[::-1])
        assert np.array_equal(values, weights[f"model.{origin}"])
    keys = projector.header.metadata
    assert keys["clip.vision.image_mean"].tolist() == [0.25, 0.5, 0.75]
    assert (keys["clip.vision.preproc_image_size"], keys["clip.vision.projector.scale_factor"]) == (64, 2)


def test_by_name_each_quant_gets_its_encoder_as_planned(hub, folder):
    name = hub.publish("acme/smol", folder)
    planned = read_projector_header(name)
    assert hub.sent < 20_000
    models = [resolve_model(name + quant) for quant in ("", ":Q4_0", ":F32")]
    hub.stop()
    headers = [GgufFile(found(model)).header for model in models]
    assert [header.tensors["mm.model.fc.weight"].format.name for header in headers] == ["F16", "F16", "F32"]
    assert {planned.tensors[f"v.{name}_embd.weight"].format.name for name in ("patch", "position")} == {"F32"}
    assert planned.tensors == headers[0].tensors == read_projector_header(name).tensors
    assert planned.metadata.keys() == headers[0].metadata.keys()


def test_image_settings_are_needed_and_may_lie_in_the_processors_file(folder):
    (folder / "preprocessor_config.json").unlink()
    with pytest.raises(LayerlineError, match="no preprocessor_config"):
        read_header(str(folder))
    (folder / "processor_config.json").write_text(json.dumps({"image_processor": {"do_image_splitting": False}}))
    assert read_projector_header(str(folder)).metadata["clip.vision.preproc_image_size"] == 32


@pytest.mark.parametrize("fatal", ["mmproj-a.gguf", "a.gguf"])
def test_a_conversion_that_dies_leaves_no_model_with_anothers_encoder_or_none(fatal, folder, tmp_path, monkeypatch):
    convert_model(str(folder), out := tmp_path / "a.gguf")
    replace = Path.replace

    def dying(path, target):
        if target.name == fatal:
            raise KeyboardInterrupt
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", dying)
    with pytest.raises(KeyboardInterrupt):
        convert_model(str(folder), out, "F32")
    assert [file.name for file in tmp_path.glob("*.gguf*")] == ["mmproj-a.gguf"]


def test_a_conversion_that_fails_in_the_encoder_keeps_both_old_files(folder, tmp_path):
    before = {path: path.read_bytes() for path in convert_model(str(folder), tmp_path / "a.gguf")}

    def progress(what, done, total):
        if "vision" in what:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert_model(str(folder), tmp_path / "a.gguf", "F32", progress)
    assert {path: path.read_bytes() for path in tmp_path.glob("*.gguf*")} == before


def test_the_commands_tell_the_model_from_its_encoder(folder, tmp_path):
    model, projector = tmp_path / "a.gguf", tmp_path / "mmproj-a.gguf"
    projector.write_text("precious")
    assert_one_line_error(layerline("convert", folder, model), "mmproj-a.gguf exists", "--force")
    assert f"vision encoder, {projector}" in layerline("convert", folder, model, "--force").stderr
    assert "It reads images, with an mmproj file: idefics3" in layerline("inspect", model).stdout
    printed = " ".join(layerline("inspect", projector).stdout.split())
    assert "projector_type idefics3" in printed and "v.blk.*.ffn_up.weight 32 x 64 F16" in printed
    assert_one_line_error(layerline("pull", projector), "is an mmproj file", "name the model's own")


def write_projector(path, kind="gemma3", width=64, key="clip.projector_type", has_vision=True, **general):
    """In the format that its name gives, or F16."""
    fmt = FORMATS[next((name for name in ("BF16", "F32", "Q8_0") if name in path.name.upper()), "F16")]
    keys = {"general.architecture": "clip", key: kind, "clip.vision.projection_dim": width}
    keys |= {"clip.has_vision_encoder": has_vision} | {f"general.{name}": general[name] for name in general}
    write_gguf(path, keys, [Tensor("mm.0.weight", fmt, (32, 9000))], lambda one: [np.zeros(one.nbytes, np.uint8)])
    return path


def model_header(architecture="gemma3", **general):
    keys = {"general.architecture": architecture, f"{architecture}.embedding_length": 64}
    tensors = {"output.weight": Tensor("output.weight", FORMATS["Q8_0"], (64, 1))}
    return Header(keys | {f"general.{name}": general[name] for name in general}, tensors)


@pytest.mark.parametrize(
    ("models", "projectors", "expected"),
    [
        ("a-Q4_K_M a-Q8_0 a-UD-IQ2_XXS a.i1-Q6_K", "mmproj-F16", "mmproj-F16"),
        ("a-4b-q4_0", "mmproj-model-f16-4B", "mmproj-model-f16-4B"),
        ("a-Q8_0-00002-of-00002 a-Q8_0-00001-of-00002", "MMPROJ-F16", "MMPROJ-F16"),
        ("a-Q8_0 b-Q8_0", "mmproj-F16 mmproj-model-f16 mmproj-b-f16", None),
        ("a-Q8_0 b-Q8_0", "mmproj-F16 mmproj-A-f32 mmproj-b-f16", "mmproj-A-f32"),
        ("a.Q8_0 b.Q8_0", "a.mmproj-Q8_0 b.mmproj-f16", "a.mmproj-Q8_0"),
        ("a-it-Q8_0 a-Q8_0", "mmproj-a-f16 mmproj-a-it-tuned-f16", None),
        ("model-Q8_0 b-Q8_0", "mmproj-model-f16", None),
        ("model b", "mmproj-model", "mmproj-model"),
        ("a-Q8_0", "mmproj-b-f16 mmproj-c-f16", None),
        ("a-Q8_0", "mmproj-a-Q8_0 mmproj-a-f32 mmproj-a-bf16 mmproj-a-f16", "mmproj-a-f16"),
        ("a-Q8_0", "mmproj-Q8_0 mmproj-F32 mmproj-BF16", "mmproj-BF16"),
        ("a-Q8_0", "mmproj-Q8_0 mmproj-F32", "mmproj-F32"),
        ("Q8_0/a-Q8_0 a-Q4_0", "mmproj-F16", "mmproj-F16"),
        ("other/a-Q8_0", "mmproj-F16", None),
    ],
)
def test_names_tell_whose_encoder_a_file_is(models, projectors, expected, tmp_path):
    paths = [tmp_path / f"{name}.gguf" for name in models.split()]
    for path in paths:
        path.parent.mkdir(exist_ok=True)
        path.touch()
    for name in projectors.split():
        write_projector(tmp_path / f"{name}.gguf")
    assert find_projector(paths[0], model_header()) == (expected and tmp_path / f"{expected}.gguf")


@pytest.mark.parametrize(
    ("ours", "theirs", "is_taken"),
    [
        ({"name": "Gemma 3 4b It"}, {"name": "gemma-3-4B-it"}, True),
        ({"name": "Gemma 3 4b It"}, {"name": "Gemma 3 4b Pt"}, False),
        ({"name": "Hf_Model"}, {"name": "Hf_Model"}, False),
        ({}, {"name": "A"}, True),
        ({"basename": "Qwen3.5", "size_label": "2B"}, {"basename": "Qwen3.5", "size_label": "2B"}, True),
        ({"basename": "Qwen3.5", "size_label": "2B"}, {"basename": "Qwen3.5", "size_label": "35B-A3B"}, False),
        ({"basename": "Qwen3.5"}, {"basename": "Qwen3.5"}, False),
        ({"name": 7}, {"name": [7]}, False),
    ],
)
def test_so_does_metadata_among_other_models(ours, theirs, is_taken, tmp_path):
    (tmp_path / "other.gguf").touch()
    path = write_projector(tmp_path / "mmproj-F16.gguf", **theirs)
    assert find_projector(tmp_path / "a.gguf", model_header(**ours)) == (path if is_taken else None)


@pytest.mark.parametrize(
    ("architecture", "settings", "is_taken"),
    [
        ("gemma4", {"kind": "gemma4v", "key": "clip.vision.projector_type"}, True),
        ("qwen35moe", {"kind": "qwen3vl_merger"}, True),
        ("llama", {"kind": "gemma3"}, False),
        ("llama", {"kind": "mlp"}, False),
        ("gemma3", {"width": 96}, False),
        ("gemma3", {"width": [64, 64]}, False),
        ("gemma3", {"has_vision": False}, False),
    ],
)
def test_an_encoder_must_suit_the_model(architecture, settings, is_taken, tmp_path):
    path = write_projector(tmp_path / "mmproj-a.gguf", **settings)
    assert find_projector(tmp_path / "a.gguf", model_header(architecture)) == (path if is_taken else None)


def test_broken_candidates_are_skipped(tmp_path):
    good = write_projector(tmp_path / "mmproj-a-Q8_0.gguf")
    (tmp_path / "mmproj-a-f16.gguf").write_bytes(write_projector(tmp_path / "mmproj-a-f16.gguf").read_bytes()[:-100])
    (tmp_path / "mmproj-a-bf16.gguf").symlink_to("gone")
    (tmp_path / "mmproj-a-f32.gguf").mkdir()
    assert find_projector(tmp_path / "a.gguf", model_header()) == good


def test_the_hugging_face_caches_links_are_followed_both_ways(tmp_path):
    blobs, snapshot = tmp_path / "repo/blobs", tmp_path / "repo/snapshots/1"
    write_projector(blobs / "bb"), (blobs / "aa").touch(), snapshot.mkdir(parents=True)
    (snapshot / "a.gguf").symlink_to("../../blobs/aa")
    (snapshot / "mmproj-F16.gguf").symlink_to("../../blobs/bb")
    (tmp_path / "mine.gguf").symlink_to(snapshot / "a.gguf")
    for model in (snapshot / "a.gguf", tmp_path / "mine.gguf", blobs / "aa"):
        assert find_projector(model, model_header()).samefile(blobs / "bb")


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = hf_models.write_folder("llama-linear", tmp_path_factory.mktemp("llama"))
    return convert_model(str(folder), folder / "tiny.gguf")[0]


@pytest.fixture
def seeing(hub, llama, tmp_path):
    """A GGUF repository whose F16 encoder is the one to take."""
    folder, width = tmp_path / "repo", GgufFile(llama).header.metadata["llama.embedding_length"]
    for name in ("mmproj-F32", "vision/mmproj-F16"):
        write_projector(folder / f"{name}.gguf", "idefics3", width)
    (folder / "mmproj-BF16.gguf").write_text("broken")
    (folder / "tiny-Q4_K_M.gguf").write_bytes(llama.read_bytes())
    write_parts(llama, folder / "Q8_0")
    return hub.publish("acme/seeing", folder)


@pytest.mark.parametrize("quant", ["", ":Q8_0"])
def test_a_repositorys_preferred_encoder_comes_with_the_model(quant, hub, seeing, tmp_path):
    planned = read_projector_header(seeing + quant)
    assert not (tmp_path / "cache").exists()
    model = resolve_model(seeing + quant)
    assert [*(tmp_path / "cache").rglob("mmproj*")] == [found(model)] == [model.with_name("mmproj-F16.gguf")]
    hub.requests = 0
    assert pull_model(seeing + quant) == model
    assert read_projector_header(seeing + quant).tensors == planned.tensors
    assert hub.requests == 1  # for the newest revision


def test_only_pull_fetches_the_encoder_of_a_cached_model_and_it_works_offline(hub, seeing):
    model = resolve_model(seeing, with_projector=False)
    hub.requests, hub.refusals = 0, {1: (503, {})}
    assert (resolve_model(seeing), read_projector_header(seeing), hub.requests) == (model, None, 0)
    assert (pull_model(seeing), found(model), hub.requests) == (model, None, 1)
    assert found(pull_model(seeing)).name == "mmproj-F16.gguf"


@pytest.mark.parametrize("extra", [300_000, 1_000_000], ids=["in its header", "in its weights"])
def test_a_download_that_breaks_at_the_encoder_is_taken_up_again(extra, hub, seeing, llama):
    hub.allowance = llama.stat().st_size + extra
    with pytest.raises(LayerlineError, match="cannot get"):
        resolve_model(seeing)
    hub.allowance = 1 << 60
    assert found(resolve_model(seeing)).name == "mmproj-F16.gguf"


def test_an_encoder_that_cannot_run_is_not_downloaded(hub, llama, tmp_path):
    other = write_projector(tmp_path / "other.gguf", "mlp").read_bytes()
    hub.repos["acme/llava"] = {"tiny-Q8_0.gguf": llama.read_bytes(), "mmproj-tiny-F16.gguf": other}
    assert read_projector_header("acme/llava") is None
    assert not list(resolve_model("acme/llava").parent.glob("mmproj*"))
