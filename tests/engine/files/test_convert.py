import json
import subprocess
import sys

import gguf
import numpy as np
import pytest
from layerline.engine import LayerlineError, Model
from layerline.engine.files.convert.quants import writable_quants
from layerline.engine.files.gguf.file import GgufFile
from layerline.engine.files.gguf.writing import write_gguf
from layerline.engine.files.sources import convert_model, read_header, resolve_model
from layerline.engine.files.synthetic.model import Shapes, write_synthetic
from layerline.engine.graph.formats import F16, F32, I2_S, Q4_K, WeightFormat
from layerline.engine.graph.tensors import Tensor, read_floats
from layerline.engine.text.splits import OVERRIDE_VARIABLE
from layerline.engine.text.tokenizer import Tokenizer
from layerline.engine.text.vocabulary import SPACE_MARK
from safetensors.numpy import load_file, save_file

from support import hf_models, llama_cpp
from support.processes import assert_one_line_error, layerline, layerline_json
from support.vocabularies import MIXED_TEXT, sentencepiece_model, sentencepiece_tokenizer

WIDE = Shapes("llama", 1, 256, 4, 2, 64, 512, 300, 256)


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    """F16, with rows that divide into the blocks of every type."""
    path = tmp_path_factory.mktemp("wide") / "wide.gguf"
    write_synthetic(path, WIDE, F16)
    return path


@pytest.fixture
def folder(tmp_path):
    return hf_models.write_folder("llama-3", tmp_path / "folder")


def converted(source, quant=None):
    convert_model(str(source), out := source.with_name("out.gguf"), quant)
    return out


@pytest.mark.parametrize("quant", [name for name, one in writable_quants().items() if isinstance(one, WeightFormat)])
def test_a_gguf_file_converts_to_each_plain_type(quant, wide_model, monkeypatch):
    monkeypatch.setattr("layerline.engine.files.convert.encoding.SLICE_VALUES", 7000)
    out = converted(wide_model, quant)
    for before, after in zip(gguf.GGUFReader(wide_model).tensors, gguf.GGUFReader(out).tensors, strict=True):
        if before.name.startswith("blk."):
            assert after.tensor_type.name == ("F32" if "norm" in before.name else quant)
        assert after.data.tobytes() == gguf.quantize(before.data.astype(np.float32), after.tensor_type).tobytes()
    with Model(out, backend="cpu") as model:
        assert np.isfinite(model.logits([1, 2, 3])).all()
    if llama_cpp.has("llama-completion"):
        llama_cpp.run("llama-completion", "-m", out, "-p", "hi", "-n", 1, "-t", 1, "-no-cnv")


@pytest.mark.parametrize("fmt", [Q4_K, I2_S], ids=["Q4_K", "I2_S"])
def test_a_type_that_only_loads_converts_too(fmt, tmp_path):
    write_synthetic(tmp_path / "in.gguf", WIDE, fmt)
    before, after = GgufFile(tmp_path / "in.gguf"), GgufFile(converted(tmp_path / "in.gguf", "F32"))
    for name, tensor in before.header.tensors.items():
        assert np.array_equal(read_floats(before, tensor), read_floats(after, after.header.tensors[name]))


def test_a_type_that_cannot_be_written_is_refused_with_those_that_can(wide_model):
    with pytest.raises(LayerlineError, match=r"one of .*Q8_0.*Q4_K_M"):
        converted(wide_model, "IQ4_XS")


def test_converting_keeps_metadata_with_its_types(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "in.gguf", "any")
    for kind in set(gguf.GGUFValueType) - {gguf.GGUFValueType.ARRAY}:
        value = b"not \xff UTF-8" if kind == gguf.GGUFValueType.STRING else 1
        writer.add_key_value(f"one.{kind.name}", value, kind)
        writer.add_key_value(f"many.{kind.name}", [value] * 2, gguf.GGUFValueType.ARRAY, kind)
    writer.add_custom_alignment(256)
    writer.add_tensor("blk.0.ffn_gate_inp.weight", router := np.arange(96, dtype=np.float32).reshape(3, 32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    def stored(reader):
        fields = [field for key, field in reader.fields.items() if key.startswith(("one.", "many."))]
        return [(field.types, b"".join(map(bytes, field.parts))) for field in fields]

    after = gguf.GGUFReader(converted(tmp_path / "in.gguf"))
    assert stored(after) == stored(gguf.GGUFReader(tmp_path / "in.gguf"))
    assert len(stored(after)) == 24
    assert np.array_equal(after.tensors[0].data, router)


def test_a_folders_header_is_that_of_its_conversion(folder):
    planned, written = read_header(str(folder)), GgufFile(converted(folder)).header
    assert planned.tensors == written.tensors
    assert planned.metadata == pytest.approx({key: written.metadata[key] for key in planned.metadata})


@pytest.mark.parametrize("file", ["tokenizer.json", "tokenizer.model"])
def test_sentencepiece_tokenizers_convert(file, folder):
    original, weights = sentencepiece_tokenizer(360), load_file(folder / "model.safetensors")
    save_file(weights | {"model.embed_tokens.weight": np.ones((384, 96), np.float32)}, folder / "model.safetensors")
    (folder / "tokenizer.json").unlink()
    (folder / file).write_bytes(original.to_str().encode() if file.endswith("json") else sentencepiece_model(original))
    ours = Tokenizer(GgufFile(out := converted(folder)).header)
    expected = original.encode(MIXED_TEXT).ids
    assert ours.encode(MIXED_TEXT) == expected
    assert ours.encode_prompt("</s>") == [1, 2]
    assert b"".join(map(ours.vocabulary.bytes_of, expected)).decode() == " " + MIXED_TEXT
    if llama_cpp.has("llama-tokenize"):
        assert llama_cpp.tokenize(out, MIXED_TEXT) == expected


def test_added_runs_of_spaces_convert_to_spaces(folder):
    original, weights = sentencepiece_tokenizer(360), load_file(folder / "model.safetensors")
    save_file(weights | {"model.embed_tokens.weight": np.ones((384, 96), np.float32)}, folder / "model.safetensors")
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(sentencepiece_model(original))
    added = {"added_tokens_decoder": {370: {"content": SPACE_MARK * 13}}}  # as in Gemma 3
    (folder / "tokenizer_config.json").write_text(json.dumps(added))
    header = GgufFile(out := converted(folder)).header
    assert header.metadata["tokenizer.ggml.tokens"].decode()[370] == " " * 13
    tokens = Tokenizer(header).encode(text := f"if x:\n{' ' * 13}return")
    assert 370 in tokens
    if llama_cpp.has("llama-tokenize"):
        assert llama_cpp.tokenize(out, text) == tokens


def test_generation_settings_are_carried_over(folder):
    added = {"added_tokens_decoder": {token: {"content": f"<{token}>", "special": True} for token in (280, 281, 282)}}
    (folder / "tokenizer_config.json").write_text(json.dumps(added | {"eos_token": "<280>"}))
    settings = {"eos_token_id": [280, 282], "temperature": 0.5, "top_k": 20}
    (folder / "generation_config.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    header = GgufFile(converted(folder)).header
    assert Tokenizer(header).vocabulary.end_tokens == {280, 282}
    sampling = {key: value for key, value in header.metadata.items() if key.startswith("general.sampling.")}
    assert sampling == {"general.sampling.temp": 0.5, "general.sampling.top_k": 20}


def test_yarns_attn_factor_is_carried_over(folder):
    config = hf_models.CONFIGS["llama-yarn"] | {"tie_word_embeddings": True}
    scaling = config["rope_scaling"] | {"attn_factor": 0.875}
    (folder / "config.json").write_text(json.dumps(config | {"rope_scaling": scaling}))
    assert read_header(str(folder)).metadata["llama.rope.scaling.attn_factor"] == 0.875


STALLED_WRITER = """
import sys
from pathlib import Path
from layerline.engine.files.atomic import replacing
with replacing(Path(sys.argv[1])) as scratch:
    scratch.write_text("half")
    print(flush=True)
    input()
"""


@pytest.mark.parametrize("place", ["other.gguf", "cache/converted-v1/other/Q8_0.gguf"])
def test_a_conversion_removes_what_a_killed_one_left_but_not_a_living_ones(place, folder, tmp_path):
    (unrelated := tmp_path / ".film.mp4.1.part").touch()

    def left_after_converting(quant):
        converted(folder, quant), resolve_model(str(folder), tmp_path / "cache")
        (folder / quant).touch()  # so that the cache converts it again
        return [file.read_text() for file in tmp_path.rglob(".*.gguf.*")]

    command = [sys.executable, "-P", "-c", STALLED_WRITER, tmp_path / place]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        assert writer.stdout.readline()
        assert "half" in left_after_converting("F16")
        writer.kill()
    assert left_after_converting("F32") == []
    assert unrelated.exists()


def test_convert_replaces_a_file_only_when_told_to(wide_model, tmp_path):
    (out := tmp_path / "mine.gguf").write_text("precious")
    assert_one_line_error(layerline("convert", wide_model, out), "exists", "--force")
    assert out.read_text() == "precious"
    assert layerline("convert", wide_model, out, "--force").returncode == 0
    assert GgufFile(out).header.tensors


def test_a_unigram_sentencepiece_model_is_refused(folder):
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(sentencepiece_model(sentencepiece_tokenizer(360), algorithm=1))
    with pytest.raises(LayerlineError, match="not BPE"):
        converted(folder)


def test_an_unknown_split_converts_only_once_it_is_named(folder, monkeypatch):
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["pre_tokenizer"]["use_regex"] = False
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(LayerlineError, match=OVERRIDE_VARIABLE):
        converted(folder)
    monkeypatch.setenv(OVERRIDE_VARIABLE, "qwen2")
    assert GgufFile(converted(folder)).header.metadata["tokenizer.ggml.pre"] == "qwen2"


def test_a_rope_variant_that_conversion_would_lose_is_refused(folder):
    config = hf_models.CONFIGS["llama-yarn"]
    (folder / "config.json").write_text(
        json.dumps(config | {"rope_scaling": config["rope_scaling"] | {"beta_fast": 8}})
    )
    with pytest.raises(LayerlineError, match="beta_fast = 8"):
        converted(folder)


def test_a_missing_shard_is_noticed(folder):
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"lm_head.weight": "model-2.safetensors"}}')
    with pytest.raises(LayerlineError, match="lacks model-2"):
        converted(folder)


def spoilt_copies(value):
    """`value` with each of its parts in turn replaced by nonsense, or left out."""
    yield from (None, "x", -1, 2**40, 1e300, [], {})
    if isinstance(value, dict):
        for key in list(value)[:20]:
            yield {other: value[other] for other in value if other != key}
            if key != "vocab":
                yield from (value | {key: spoilt} for spoilt in spoilt_copies(value[key]))


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "tokenizer_config.json"])
def test_malformed_json_converts_or_gives_our_own_error(file, folder, monkeypatch, capfd):
    monkeypatch.setattr(
        "layerline.engine.files.convert.hf_folder.HfFolder.rows", lambda *_: np.ones((32, 96), np.float32)
    )  # for speed
    settings = {"add_bos_token": True, "bos_token": {"content": "a"}, "eos_token": "b", "chat_template": "hi"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    refused = 0
    for text in ["", "{", *map(json.dumps, spoilt_copies(json.loads((folder / file).read_text())))]:
        (folder / file).write_text(text)
        try:
            converted(folder)
        except LayerlineError as error:
            refused += 1
            assert "\n" not in str(error)
    assert refused > 25
    assert capfd.readouterr().err == ""


def test_inspect_shows_shapes_types_and_memory(tiny_model):
    summary = layerline_json("inspect", tiny_model)
    expected = gguf.GGUFReader(tiny_model).tensors
    assert summary["parameters"] == sum(tensor.n_elements for tensor in expected)
    assert summary["bytes"] == summary["memory"]["weights"] == sum(tensor.n_bytes for tensor in expected)
    assert summary["memory"]["cache_per_token"] == 6 * 2 * 2 * 32 * 2  # layers, K and V, heads, head size, F16
    assert "blk.*.attn_q.weight 96 x 128 Q8_0" in " ".join(layerline("inspect", tiny_model).stdout.split())


def test_inspect_explains_a_model_that_cannot_run(tmp_path):
    tensors = [Tensor("t", F32, (4,))]
    write_gguf(tmp_path / "odd.gguf", {"general.architecture": "odd"}, tensors, lambda _: [np.ones(4, np.float32)])
    assert "cannot be run: the architecture 'odd'" in layerline("inspect", tmp_path / "odd.gguf").stdout
