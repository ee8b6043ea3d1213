import json

import numpy as np
import pytest
from layerline.engine import LayerlineError
from layerline.engine.files.gguf.file import GgufFile
from layerline.engine.files.sources import convert_model, read_header, resolve_model
from layerline.engine.graph.tensors import read_floats
from layerline.engine.text.tokenizer import Tokenizer
from safetensors.numpy import load_file, save_file
from tokenizers import normalizers

from support import hf_models, llama_cpp
from support.mock_hub import MockHub
from support.processes import layerline
from support.vocabularies import MIXED_TEXT, wordpiece_tokenizer


def write(tmp_path, pooling="mean_tokens", tokenizer=None):
    return hf_models.write_bert_folder(tmp_path / "folder", tokenizer or wordpiece_tokenizer(), pooling)


def converted(folder, quant=None):
    (out,) = convert_model(str(folder), folder.with_name("out.gguf"), quant)
    return GgufFile(out)


def change(folder, file, content):
    """Adds to the keys of a JSON file, or replaces anything else."""
    before = json.loads((folder / file).read_text()) if (folder / file).exists() else {}
    (folder / file).write_text(json.dumps(before | content if isinstance(content, dict) else content))


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (hub := MockHub()).stand_in(monkeypatch, tmp_path)
    yield hub
    hub.stop()


@pytest.mark.parametrize(("pooling", "number"), [("mean_tokens", 1), ("cls_token", 2), ("lasttoken", 3)])
def test_an_embedding_model_keeps_its_pooling_and_drops_the_pooler(pooling, number, tmp_path):
    header = converted(write(tmp_path, pooling)).header
    assert (header.metadata["bert.pooling_type"], header.metadata["bert.attention.causal"]) == (number, False)
    assert not any(name.startswith("cls") for name in header.tensors)


def test_pooling_is_read_in_its_newer_spelling_and_is_the_mean_for_a_plain_bert(tmp_path):
    folder, cache = write(tmp_path), tmp_path / "cache"

    def pooling():
        return GgufFile(resolve_model(str(folder), cache)).header.metadata["bert.pooling_type"]

    assert pooling() == 1
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode": "cls"}')
    assert pooling() == 2
    (folder / "modules.json").unlink()
    assert pooling() == 1


def test_a_cross_encoder_keeps_its_pooler_and_classifier(tmp_path):
    folder = write(tmp_path, pooling=None)
    file, weights = converted(folder, "F32"), load_file(folder / "model.safetensors")
    assert file.header.metadata["bert.pooling_type"] == 4
    origins = {
        "cls": "bert.pooler.dense",
        "cls.output": "classifier",
        "token_embd_norm": "bert.embeddings.LayerNorm",
        "blk.1.attn_k": "bert.encoder.layer.1.attention.self.key",
        "blk.1.attn_output": "bert.encoder.layer.1.attention.output.dense",
        "blk.1.attn_output_norm": "bert.encoder.layer.1.attention.output.LayerNorm",
        "blk.1.layer_output_norm": "bert.encoder.layer.1.output.LayerNorm",
    }
    for name, origin in origins.items():
        for part in ("weight", "bias"):
            values = read_floats(file, file.header.tensors[f"{name}.{part}"])
            assert np.array_equal(values.ravel(), weights[f"{origin}.{part}"].ravel())


@pytest.mark.parametrize(("quant", "matrices"), [(None, "F16"), ("Q8_0", "Q8_0")])
def test_f16_is_the_default_and_the_added_tables_stay_exact(quant, matrices, tmp_path):
    first = converted(write(tmp_path), quant)
    convert_model(str(first.path), again := tmp_path / "again.gguf", matrices)
    for tensors in (first.header.tensors, GgufFile(again).header.tensors):
        names = "token_embd", "blk.0.ffn_up", "position_embd", "token_types"
        assert [tensors[f"{name}.weight"].format.name for name in names] == [matrices, matrices, "F32", "F32"]


def test_the_oldest_layout_converts_to_the_same_file(tmp_path):
    folder, ids = write(tmp_path), wordpiece_tokenizer().get_vocab()
    expected = converted(folder).path.read_bytes()
    weights = load_file(folder / "model.safetensors") | {"cls.predictions.bias": np.ones(3, np.float32)}
    old = {name: name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta") for name in weights}
    save_file({old[name]: weights[name] for name in weights}, folder / "model.safetensors")
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.txt").write_text("\n".join(sorted(ids, key=ids.get)) + "\n", "utf-8")
    assert converted(folder).path.read_bytes() == expected


@pytest.mark.parametrize("settings", [{}, {"lowercase": False}, {"strip_accents": False}], ids=str)
def test_the_tokenizer_converts_with_its_normalizer_and_added_words(settings, tmp_path):
    original = wordpiece_tokenizer(**settings)
    original.add_tokens(["テキ"])
    ours = Tokenizer(converted(write(tmp_path, tokenizer=original)).header)
    assert ours.encode(MIXED_TEXT) == original.encode(MIXED_TEXT).ids
    assert (ours.text_start, ours.text_end) == ([2], [3])


@pytest.mark.parametrize(("file", "strips"), [("tokenizer_config.json", True), ("sentence_bert_config.json", False)])
def test_other_files_can_ask_for_lowercase(file, strips, tmp_path):
    change(folder := write(tmp_path, tokenizer=wordpiece_tokenizer(lowercase=False)), file, {"do_lower_case": True})
    capital, small, accented = Tokenizer(converted(folder).header).encode_many(["I", "i", "ï"])
    assert (capital == small, accented == small) == (True, strips)


@llama_cpp.needs("llama-tokenize")
def test_llama_cpp_reads_the_tokenizer_alike(tmp_path):
    file, text = converted(write(tmp_path)), "Naïve café, they'LL return 1234567 中文"
    assert llama_cpp.tokenize(file.path, text) == Tokenizer(file.header).encode(text)


@pytest.mark.parametrize(
    ("file", "content", "phrase"),
    [
        ("config.json", {"hidden_act": "relu"}, "activation 'relu'"),
        ("config.json", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("config.json", {"is_decoder": True}, "is_decoder"),
        ("config.json", {"num_hidden_layers": 1}, "'encoder.layer.1.* has no place"),
        ("config.json", {"num_hidden_layers": 3}, "no tensor 'encoder.layer.2"),
        ("config.json", {"num_hidden_layers": 2**30}, "layers, but there are"),
        ("config.json", {"intermediate_size": 32}, r"has the shape \[96, 64\]"),
        ("1_Pooling/config.json", {"pooling_mode_mean_tokens": False, "pooling_mode_max_tokens": True}, "'max_tokens'"),
        ("1_Pooling/config.json", {"pooling_mode_cls_token": True}, "mean_tokens and cls_token"),
        ("1_Pooling/config.json", [], "malformed"),
        ("modules.json", [{"type": "sentence_transformers.models.Dense", "path": "2_Dense"}], "the Dense module"),
        ("modules.json", [{"type": "Pooling", "path": "gone"}], "lacks gone/config.json"),
        ("modules.json", [{"type": "Pooling", "path": ".."}], "outside the model"),
        ("modules.json", [{"type": "Pooling", "path": "a\0"}], "modules.json"),
        ("tokenizer.json", {"normalizer": json.loads(normalizers.NFKC().__getstate__())}, "not BERT's usual"),
        ("tokenizer_config.json", {"cls_token": "<s>"}, "no token '<s>'"),
    ],
)
def test_what_cannot_be_converted_is_refused_before_its_weights_come(file, content, phrase, hub, tmp_path):
    change(folder := write(tmp_path), file, content)
    for source in (str(folder), hub.publish("acme/bert", folder)):
        with pytest.raises(LayerlineError, match=phrase):
            resolve_model(source)
    assert hub.sent < 20_000
    assert not list(tmp_path.rglob("*.gguf"))


def test_a_classifier_with_several_labels_is_refused(tmp_path):
    folder = write(tmp_path, pooling=None)
    weights = load_file(folder / "model.safetensors") | {"classifier.weight": np.ones((3, 64), np.float32)}
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(LayerlineError, match="several labels"):
        converted(folder)


def test_by_name_it_comes_with_its_pooling_and_then_needs_no_network(hub, tmp_path):
    name = hub.publish("acme/bert", write(tmp_path, "cls_token"))
    planned = read_header(name)
    assert resolve_model(f"{name}:Q8_0").name == "Q8_0.gguf"
    hub.stop()
    header = GgufFile(path := resolve_model(name)).header
    assert (path.name, header.metadata["bert.pooling_type"]) == ("F16.gguf", 2)
    assert header.tensors == planned.tensors == read_header(name).tensors
    modified = path.stat().st_mtime_ns
    assert resolve_model(name).stat().st_mtime_ns == modified


@pytest.mark.parametrize(("pooling", "phrase"), [("cls_token", "embeddings, from the first"), (None, "for reranking")])
def test_inspect_says_what_it_is_for(pooling, phrase, tmp_path):
    printed = layerline("inspect", write(tmp_path, pooling)).stdout
    assert phrase in printed
    assert "cannot be run" not in printed
