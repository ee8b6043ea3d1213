"""Models by name, against a mock of the Hub."""

import re
from pathlib import Path

import pytest
from layerline.engine import LayerlineError
from layerline.engine.files.gguf_file import GgufFile
from layerline.engine.files.quants import choose_quant, quants_on_offer
from layerline.engine.files.sources import read_header, resolve_model
from layerline.engine.files.summary import summarize

from support import hf_models
from support.mock_hub import MockHub
from support.processes import assert_one_line_error, layerline
from support.split_files import write_parts


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    hub, data = MockHub(), tiny_model.read_bytes()
    hub.stand_in(monkeypatch, tmp_path)
    monkeypatch.setattr("layerline.engine.files.hub._RETRY_PAUSES", (0, 0))
    hub.repos["acme/tiny"] = {
        "tiny-Q4_K_M.gguf": data,
        "mmproj-tiny-F16.gguf": b"not a model",
        "../escape-Q2_K.gguf": data,
        **{f"Q8_0/{part.name}": part.read_bytes() for part in write_parts(tiny_model, tmp_path / "parts")},
    }
    yield hub
    hub.stop()


def refused(source, phrase):
    with pytest.raises(LayerlineError, match=phrase):
        resolve_model(source)


def test_pull_resumes_another_processs_download_and_shows_only_progress(hub, tiny_model):
    hub.allowance = 300_000
    refused("acme/tiny", "cannot get acme/tiny")
    hub.allowance = 1 << 60
    result = layerline("pull", "acme/tiny")
    assert re.fullmatch(r"Downloading acme/tiny .* kB\n", result.stderr)
    assert Path(result.stdout.strip()).read_bytes() == tiny_model.read_bytes()
    assert hub.sent == tiny_model.stat().st_size


def test_a_cached_model_needs_no_request(hub):
    path = resolve_model("acme/tiny")
    assert path.name == "tiny-Q4_K_M.gguf"
    hub.requests = 0
    assert resolve_model("acme/tiny") == resolve_model("acme/tiny:q4_k_m") == path
    assert read_header("acme/tiny").tensors
    assert hub.requests == 0


def test_a_split_model_is_described_from_its_headers_and_comes_whole(hub, tiny_model, monkeypatch):
    monkeypatch.setattr("layerline.engine.files.hub_models._FIRST_READ_BYTES", 1000)
    expected = summarize(GgufFile(tiny_model).header)
    assert summarize(read_header("acme/tiny:Q8_0")) == expected
    assert hub.sent < tiny_model.stat().st_size / 10
    assert summarize(GgufFile(resolve_model("acme/tiny:Q8_0")).header) == expected


@pytest.mark.parametrize("trouble", [{"per_request": 150_000}, {"honours_ranges": False}], ids=str)
def test_a_download_outlasts_a_poor_server(hub, tiny_model, trouble, monkeypatch):
    monkeypatch.setattr("layerline.engine.files.hub._REQUEST_BYTES", 400_000)
    vars(hub).update(trouble)
    assert resolve_model("acme/tiny").read_bytes() == tiny_model.read_bytes()


def test_a_damaged_download_is_not_kept(hub, tiny_model):
    hub.corrupts = True
    refused("acme/tiny", "arrived damaged")
    hub.corrupts = False
    assert resolve_model("acme/tiny").read_bytes() == tiny_model.read_bytes()


def test_a_gated_repo_takes_hf_token(hub, monkeypatch):
    hub.token = "hf_example"
    refused("acme/tiny", "gated.*HF_TOKEN")
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert resolve_model("acme/tiny").is_file()


def test_what_cannot_be_had_is_explained(hub):
    refused("acme/tiny:F16", "has no F16.*one of Q8_0, Q4_K_M$")
    refused("acme/other", "neither a file here nor a model")
    del hub.repos["acme/tiny"]["Q8_0/tiny-00002-of-00004.gguf"]
    with pytest.raises(LayerlineError, match="lacks Q8_0/tiny-00002"):
        read_header("acme/tiny:Q8_0")
    hub.stop()
    assert_one_line_error(layerline("pull", "acme/tiny"), "network")


def test_safetensors_are_described_then_converted_and_then_need_no_network(hub, tmp_path):
    folder = hf_models.write_folder("llama-3", tmp_path / "folder")
    hub.repos["acme/small"] = {file.name: file.read_bytes() for file in folder.iterdir()}
    planned = read_header("acme/small:Q4_0")
    assert hub.sent < 10_000
    assert planned.tensors == GgufFile(resolve_model("acme/small:Q4_0")).header.tensors
    hub.stop()
    assert resolve_model("acme/small:F16").name == "F16.gguf"


def test_weights_that_cannot_be_converted_are_not_downloaded(hub):
    hub.repos["acme/odd"] = {"config.json": b'{"model_type": "odd"}', "model.safetensors": bytes(100_000)}
    refused("acme/odd", "'odd' cannot be converted")
    assert hub.sent < 100


@pytest.mark.parametrize(
    ("files", "wanted", "chosen"),
    [
        ("Qwen3-8B-Q8_0 Qwen3-8B-Q4_K_M Qwen3-8B-Q4_K_S", None, "Qwen3-8B-Q4_K_M"),
        ("m.Q4_K_M m.Q4_K_S", "Q4_K", None),
        ("m-Q4_0_4_4 m-Q4_0", "q4_0", "m-Q4_0"),
        ("m-BF16 m-f16 mmproj-F16", "F16", "m-f16"),
        ("m-UD-Q4_K_XL m-Q8_0", "Q4_K_XL", "m-UD-Q4_K_XL"),
        ("m.i1-IQ4_XS m.imatrix", None, "m.i1-IQ4_XS"),
        ("ggml-model-i2_s", None, "ggml-model-i2_s"),
        ("m-q4_0-00001-of-00002 m-q4_0-00002-of-00002 m-q4_0", None, "m-q4_0"),
        ("small-Q4_0 large-Q4_0", "Q4_0", None),
        ("small-Q4_0 large-Q4_0", "large-Q4_0", "large-Q4_0"),
    ],
)
def test_quants_are_told_by_file_names(files, wanted, chosen):
    offers = quants_on_offer(["README.md", *(f"{name}.gguf" for name in files.split())])
    assert offers.get(choose_quant(offers, wanted)) == (chosen and [f"{chosen}.gguf"])
