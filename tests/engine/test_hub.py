"""Models by name, against a mock of the Hub."""

from pathlib import Path

import pytest
from layerline.engine.files.quants import choose_quant, quants_on_offer

from support import hf_models
from support.mock_hub import MockHub
from support.processes import assert_one_line_error, layerline, layerline_json
from support.split_files import write_parts


@pytest.fixture
def hub(tiny_model, tmp_path):
    hub, data = MockHub(tmp_path), tiny_model.read_bytes()
    hub.repos["acme/tiny"] = {
        "tiny-Q4_K_M.gguf": data,
        "mmproj-tiny-F16.gguf": b"not a model",
        "../escape-Q2_K.gguf": data,
        **{f"Q8_0/{part.name}": part.read_bytes() for part in write_parts(tiny_model, tmp_path / "parts")},
    }
    yield hub
    hub.stop()


def pull(hub, source, **environment):
    return layerline("pull", source, env=hub.environment | environment)


def pulled(hub, source, **environment):
    result = pull(hub, source, **environment)
    assert result.returncode == 0, result.stderr
    assert all(line.startswith(("Downloading", "Converting")) for line in result.stderr.splitlines()), result.stderr
    return Path(result.stdout.strip())


def test_a_cached_model_needs_no_request(hub, tiny_model):
    path = pulled(hub, "acme/tiny")
    assert (path.name, path.read_bytes()) == ("tiny-Q4_K_M.gguf", tiny_model.read_bytes())
    hub.requests = 0
    assert pulled(hub, "acme/tiny") == pulled(hub, "acme/tiny:q4_k_m") == path
    assert hub.requests == 0


def test_a_split_model_is_described_from_its_headers_and_comes_whole(hub, tiny_model):
    hub.repos["acme/tiny"]["Q8_0/tiny-00004-of-00004.gguf"] += bytes(8 << 20)
    remote = layerline_json("inspect", "acme/tiny:Q8_0", env=hub.environment)
    assert hub.sent < 1 << 20
    assert remote == layerline_json("inspect", tiny_model) == layerline_json("inspect", pulled(hub, "acme/tiny:Q8_0"))


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_a_download_resumes_in_a_new_process(hub, tiny_model, honours_ranges):
    hub.allowance = 300_000
    failed = pull(hub, "acme/tiny")
    assert failed.returncode == 1
    assert failed.stderr.splitlines()[-1].startswith("error: cannot get acme/tiny")
    hub.allowance, hub.honours_ranges = 1 << 60, honours_ranges
    assert pulled(hub, "acme/tiny").read_bytes() == tiny_model.read_bytes()
    assert hub.sent == tiny_model.stat().st_size + (0 if honours_ranges else 300_000)


def test_a_download_outlasts_broken_connections(hub, tiny_model):
    hub.per_request = 150_000
    assert pulled(hub, "acme/tiny").read_bytes() == tiny_model.read_bytes()


def test_a_damaged_download_is_not_kept(hub, tiny_model):
    hub.corrupts = True
    assert "arrived damaged" in pull(hub, "acme/tiny").stderr
    hub.corrupts = False
    assert pulled(hub, "acme/tiny").read_bytes() == tiny_model.read_bytes()


def test_a_gated_repo_takes_hf_token(hub):
    hub.token = "hf_example"
    assert_one_line_error(pull(hub, "acme/tiny"), "gated", "HF_TOKEN")
    assert pulled(hub, "acme/tiny", HF_TOKEN=hub.token).is_file()


def test_what_cannot_be_had_is_explained(hub):
    assert_one_line_error(pull(hub, "acme/tiny:F16"), "has no F16", "one of Q8_0, Q4_K_M\n")
    assert_one_line_error(pull(hub, "acme/other"), "check the name")
    assert_one_line_error(pull(hub, "acme/tiny", HF_HUB_OFFLINE="1"), "HF_HUB_OFFLINE")
    hub.stop()
    assert_one_line_error(pull(hub, "acme/tiny"), "network")


def test_safetensors_are_described_then_converted_and_then_need_no_network(hub, tmp_path):
    folder = hf_models.write_folder("llama-3", tmp_path / "folder")
    hub.repos["acme/small"] = {file.name: file.read_bytes() for file in folder.iterdir()}
    planned = layerline_json("inspect", "acme/small:Q4_0", env=hub.environment)
    assert hub.sent < 10_000
    written = layerline_json("inspect", pulled(hub, "acme/small:Q4_0"))
    assert (planned["tensors"], planned["memory"]) == (written["tensors"], written["memory"])
    hub.stop()
    assert pulled(hub, "acme/small:F16").name == "F16.gguf"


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
