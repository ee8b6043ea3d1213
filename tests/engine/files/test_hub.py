"""Models by name, against a mock of the Hub."""

import errno
import json
import os
import re
import shutil
import struct
import time
from email.utils import formatdate
from pathlib import Path

import pytest
from layerline.engine import LayerlineError
from layerline.engine.files.gguf.file import GgufFile
from layerline.engine.files.gguf.offers import choose_quant, quants_on_offer
from layerline.engine.files.gguf.parser import parse_gguf
from layerline.engine.files.hub.models import _FIRST_READ_BYTES as HEADER_READ
from layerline.engine.files.sources import convert_model, read_header, resolve_model
from layerline.engine.files.summary import summarize

from support import hf_models
from support.changed_files import write_changed
from support.mock_hub import COMMIT, MockHub
from support.processes import assert_one_line_error, free_address, layerline
from support.split_files import write_parts


@pytest.fixture
def hub(tiny_model, tmp_path, monkeypatch):
    hub, data = MockHub(), tiny_model.read_bytes()
    hub.stand_in(monkeypatch, tmp_path)
    hub.pauses = []
    monkeypatch.setattr("layerline.engine.files.hub.retries.sleep", hub.pauses.append)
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
    hub.allowance = HEADER_READ + 300_000
    refused("acme/tiny", "cannot get acme/tiny")
    hub.allowance = 1 << 60
    result = layerline("pull", "acme/tiny")
    assert re.fullmatch(r"Downloading acme/tiny .* kB\n", result.stderr)
    assert Path(result.stdout.strip()).read_bytes() == tiny_model.read_bytes()
    assert hub.sent == tiny_model.stat().st_size + 2 * HEADER_READ


def test_a_cached_model_needs_no_request(hub):
    path = resolve_model("acme/tiny")
    assert path.name == "tiny-Q4_K_M.gguf"
    hub.requests = 0
    assert resolve_model("acme/tiny") == resolve_model("acme/tiny:q4_k_m") == path
    assert read_header("acme/tiny").tensors
    assert hub.requests == 0


def test_a_split_model_is_described_from_its_headers_and_comes_whole(hub, tiny_model, monkeypatch):
    monkeypatch.setattr("layerline.engine.files.hub.models._FIRST_READ_BYTES", 1000)
    expected = summarize(GgufFile(tiny_model).header)
    assert summarize(read_header("acme/tiny:Q8_0")) == expected
    assert hub.sent < tiny_model.stat().st_size / 10
    assert summarize(GgufFile(resolve_model("acme/tiny:Q8_0")).header) == expected


@pytest.mark.parametrize("trouble", [{"per_request": 150_000}, {"honours_ranges": False}], ids=str)
def test_a_download_outlasts_a_poor_server(hub, tiny_model, trouble, monkeypatch):
    monkeypatch.setattr("layerline.engine.files.hub.repo._REQUEST_BYTES", 400_000)
    vars(hub).update(trouble)
    assert resolve_model("acme/tiny").read_bytes() == tiny_model.read_bytes()


@pytest.mark.parametrize("first", [1, 2, 4, 7], ids=["the listing", "the size", "the header", "the bytes"])
def test_a_rate_limit_is_waited_out_for_as_long_as_the_hub_says(hub, tiny_model, first, caplog):
    asked = {"Retry-After": "40"}, {"RateLimit": '"api";r=0;t=55'}, {"Retry-After": formatdate(time.time() + 500)}
    hub.refusals = {first + number: (429, headers) for number, headers in enumerate(asked)}
    assert resolve_model("acme/tiny").read_bytes() == tiny_model.read_bytes()
    assert hub.pauses == [40, 55, pytest.approx(400, abs=100)]
    assert "(HTTP 429); trying again in 40 s" in caplog.text


def test_a_download_resumes_after_minutes_of_trouble(hub, tiny_model):
    hub.per_request, hub.refusals = 300_000, dict.fromkeys(range(9, 21), (503, {}))
    assert resolve_model("acme/tiny").read_bytes() == tiny_model.read_bytes()
    assert sum(hub.pauses) > 180
    assert hub.sent == tiny_model.stat().st_size + HEADER_READ


@pytest.mark.parametrize(
    ("refusal", "phrase"), [((429, {"Retry-After": "7200"}), "in 120 minutes"), ((400, {}), "HTTP 400")]
)
def test_waiting_in_vain_is_not_begun(hub, refusal, phrase):
    hub.refusals = {1: refusal}
    refused("acme/tiny", phrase)
    assert hub.pauses == []


def test_a_draft_head_is_never_taken_for_the_model_even_from_the_cache(hub, tiny_model, tmp_path):
    data = tiny_model.read_bytes()
    hub.repos["acme/drafted"] = {"m-Q8_0.gguf": data, "mtp-m-Q8_0.gguf": data, "mtp-m-Q4_0.gguf": data}
    cached = tmp_path / "cache/hub-v1/acme--drafted"
    for name, content in {f"commits/{COMMIT}/mtp-m-Q4_0.gguf": data, "quants/Q4_0.txt": b""}.items():
        (cached / name).parent.mkdir(parents=True)
        (cached / name).write_bytes(content or f"commits/{COMMIT}/mtp-m-Q4_0.gguf".encode())
    refused("acme/drafted:Q4_0", "has no Q4_0.*one of Q8_0$")
    assert resolve_model("acme/drafted:Q8_0").name == "m-Q8_0.gguf"


def make_read_only(monkeypatch, folder):
    """As a mount would. Permissions do not hold root back."""
    open_file = os.open

    def guarded(path, flags, *rest, **options):
        if flags & (os.O_WRONLY | os.O_RDWR) and Path(path).is_relative_to(folder):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return open_file(path, flags, *rest, **options)

    monkeypatch.setattr(os, "open", guarded)
    monkeypatch.setattr(Path, "write_text", lambda path, *_: guarded(path, os.O_WRONLY))


def test_a_complete_read_only_cache_serves_under_any_name_of_the_quant(hub, tmp_path, monkeypatch):
    path = resolve_model("acme/tiny:Q4_K_M")
    make_read_only(monkeypatch, tmp_path / "cache")
    assert resolve_model("acme/tiny") == path


@pytest.fixture
def small(hub, tmp_path):
    folder = hf_models.write_folder("llama-3", tmp_path / "folder")
    hub.repos["acme/small"] = {file.name: file.read_bytes() for file in folder.iterdir()}
    return "acme/small"


def test_fetched_and_converted_weights_are_for_their_owner_alone(hub, small, tmp_path):
    usual = os.umask(0o022)
    try:
        hub.allowance = HEADER_READ + 1000
        refused("acme/tiny", "cannot get")
        (partial,) = tmp_path.rglob("*.part")
        assert partial.stat().st_mode & 0o777 == 0o600
        hub.allowance = 1 << 60
        files = resolve_model("acme/tiny"), resolve_model(small), *(tmp_path / "hub").rglob("*.safetensors")
    finally:
        os.umask(usual)
    assert [file.stat().st_mode & 0o777 for file in files] == [0o600] * 3


@pytest.mark.parametrize("obstacle", [None, "no weights", "read-only"])
def test_an_older_conversion_is_redone_if_it_can_be_and_never_lost(hub, small, obstacle, tmp_path, monkeypatch):
    new = resolve_model(small)
    (tmp_path / "cache/converted-v2").rename(tmp_path / "cache/converted-v1")
    (old,) = (tmp_path / "cache").rglob("*.gguf")
    if obstacle == "no weights":
        shutil.rmtree(tmp_path / "hub")
    elif obstacle:
        make_read_only(monkeypatch, tmp_path / "cache")
    hub.requests = 0
    assert read_header(small).tensors
    assert resolve_model(small) == (old if obstacle else new)
    assert old.is_file() and hub.requests == 0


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


@pytest.mark.parametrize("quant", ["Q4_0", "q4_k_m"])
def test_safetensors_are_described_then_converted_and_then_need_no_network(hub, small, quant):
    planned = read_header(f"acme/small:{quant}")
    assert hub.sent < 10_000
    assert planned.tensors == GgufFile(resolve_model(f"acme/small:{quant}")).header.tensors
    hub.stop()
    assert resolve_model("acme/small:F16").name == "F16.gguf"


def test_weights_that_cannot_be_converted_are_not_downloaded(hub):
    hub.repos["acme/odd"] = {"config.json": b'{"model_type": "odd"}', "model.safetensors": bytes(100_000)}
    refused("acme/odd", "'odd' cannot be converted")
    assert hub.sent < 100


FLAWS = {  # what the error says -> the metadata that causes it
    "architecture 'odd'": {"general.architecture": "odd"},
    "tokenizer 'rwkv'": {"tokenizer.ggml.model": "rwkv"},
    "split pattern 'novel'": {"tokenizer.ggml.pre": "novel"},
    "no tokenizer.ggml.model": {"tokenizer.ggml.model": None},
    "no list tokenizer.ggml.merges": {"tokenizer.ggml.merges": None},
    "weight type": {},
}


def publish_flawed(hub, model, flaw, tmp_path):
    """Gives where its weights start."""
    data = write_changed(model, tmp_path / "flawed.gguf", FLAWS[flaw]).read_bytes()
    header_size = parse_gguf(data, "").data_start
    if flaw == "weight type":
        kind = data.index(b"token_embd.weight") + len("token_embd.weight") + struct.calcsize("<IQQ")
        data = data[:kind] + struct.pack("<I", 999) + data[kind + 4 :]
    hub.repos["acme/flawed"] = {"m-Q8_0.gguf": data}
    return header_size


@pytest.mark.parametrize("flaw", FLAWS)
def test_a_model_that_cannot_run_is_refused_by_its_header(hub, tiny_model, flaw, tmp_path, monkeypatch):
    hub.allowance = size = publish_flawed(hub, tiny_model, flaw, tmp_path)
    monkeypatch.setattr("layerline.engine.files.hub.models._FIRST_READ_BYTES", size)
    refused("acme/flawed", flaw)
    assert hub.sent == size
    assert not (tmp_path / "cache").exists()
    if flaw != "weight type":
        hub.sent = 0
        assert flaw in summarize(read_header("acme/flawed"))["problem"]


@pytest.mark.parametrize("command", ["inspect", "plan", "pull", "run", "coordinator", "tokenize"])
def test_each_command_says_so_before_any_weights_come(hub, tiny_model, command, tmp_path):
    publish_flawed(hub, tiny_model, flaw := "split pattern 'novel'", tmp_path)
    arguments = {
        "plan": ["--model", "acme/flawed", "--coordinator", free_address()],
        "run": ["acme/flawed", "Hello"],
        "coordinator": ["--model", "acme/flawed", "--listen", free_address()],
    }
    result = layerline(command, *arguments.get(command, ["acme/flawed"]))
    if command == "inspect":
        assert f"It cannot be run: the tokenizer's {flaw}" in result.stdout
    else:
        assert_one_line_error(result, flaw, "LAYERLINE_TOKENIZER_SPLIT")
    assert hub.sent == HEADER_READ < tiny_model.stat().st_size
    assert not (tmp_path / "cache").exists()


def test_a_split_that_the_user_names_lets_the_download_begin(hub, tiny_model, tmp_path, monkeypatch):
    publish_flawed(hub, tiny_model, "split pattern 'novel'", tmp_path)
    monkeypatch.setenv("LAYERLINE_TOKENIZER_SPLIT", "qwen2")
    assert resolve_model("acme/flawed").is_file()


def test_any_architecture_still_converts_and_tokenizes(hub, tiny_model, tmp_path):
    publish_flawed(hub, tiny_model, "architecture 'odd'", tmp_path)
    convert_model("acme/flawed", tmp_path / "out.gguf", "F16")
    assert GgufFile(tmp_path / "out.gguf").header.tensors.keys() == GgufFile(tiny_model).header.tensors.keys()
    shutil.rmtree(tmp_path / "cache")
    assert layerline("tokenize", "acme/flawed").stdout == "[]\n"


def test_safetensors_whose_tokenizer_cannot_be_converted_are_not_downloaded(hub, small):
    tokenizer = json.loads(hub.repos[small]["tokenizer.json"])
    tokenizer["pre_tokenizer"]["use_regex"] = False
    hub.repos[small]["tokenizer.json"] = json.dumps(tokenizer).encode()
    for fetch in (read_header, resolve_model):
        hub.sent = 0
        with pytest.raises(LayerlineError, match=r"split pattern in acme/small/tokenizer\.json is not known"):
            fetch(small)
        assert hub.sent < 10_000


@pytest.mark.parametrize(
    ("files", "wanted", "chosen"),
    [
        ("Qwen3-8B-Q8_0 Qwen3-8B-Q4_K_M Qwen3-8B-Q4_K_S", None, "Qwen3-8B-Q4_K_M"),
        ("m.Q4_K_M m.Q4_K_S", "Q4_K", None),
        ("m-Q4_0_4_4 m-Q4_0", "q4_0", "m-Q4_0"),
        ("m-BF16 m-f16 mmproj-F16", "F16", "m-f16"),
        ("m-UD-Q4_K_XL m-Q8_0", "Q4_K_XL", "m-UD-Q4_K_XL"),
        ("m.i1-IQ4_XS m.imatrix", None, "m.i1-IQ4_XS"),
        ("m-Q8_0 m-UD-Q4_K_M m-UD-Q2_K_XL", None, "m-UD-Q4_K_M"),
        ("m-Q4_0 mtp-m-Q4_0 dflash-m-Q4_0 eagle3-m-Q4_0 dspark-m-Q4_0 m-mtp-Q4_0 MTP/m-Q4_0", "Q4_0", "m-Q4_0"),
        ("m-Q8_0 imatrix_unsloth m-imatrix-Q4_0 m-BF16-imatrix", None, "m-Q8_0"),
        ("m-imatrix-Q4_0 m-imatrix-Q8_0 imatrix-Q4_0", "Q4_0", "m-imatrix-Q4_0"),
        ("m-MTP-Q4_0 m-MTP-Q8_0", "Q4_0", "m-MTP-Q4_0"),
        ("ggml-model-i2_s", None, "ggml-model-i2_s"),
        ("m-q4_0-00001-of-00002 m-q4_0-00002-of-00002 m-q4_0", None, "m-q4_0"),
        ("small-Q4_0 large-Q4_0", "Q4_0", None),
        ("small-Q4_0 large-Q4_0", "large-Q4_0", "large-Q4_0"),
    ],
)
def test_quants_are_told_by_file_names(files, wanted, chosen):
    offers = quants_on_offer(["README.md", *(f"{name}.gguf" for name in files.split())])
    assert offers.get(choose_quant(offers, wanted)) == (chosen and [f"{chosen}.gguf"])
