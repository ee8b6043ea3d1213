"""Qwen2's key biases, put into a model whose real weights are at hand."""

from functools import cache
from pathlib import Path

import numpy as np
import pytest
from layerline.engine import Features, Model
from layerline.engine.files.gguf.file import GgufFile
from layerline.engine.files.gguf.writing import write_gguf
from layerline.engine.loaded_model import LoadedModel, family_of_header

BIAS_LENGTHS = {0: 900, 1: 900, 3: 50, 7: 1}  # by layer


@pytest.fixture(scope="module")
def biased(smollm, tmp_path_factory):
    """The bias lies in the pair that RoPE turns most slowly, so the model still writes English."""
    file, path = GgufFile(smollm), tmp_path_factory.mktemp("biased") / "biased.gguf"
    slowest = np.tile(np.eye(64, dtype=np.float32)[-1], 3)
    file.add_tensors({f"blk.{layer}.attn_k.bias": length * slowest for layer, length in BIAS_LENGTHS.items()})
    metadata = {key: file.encoded_value(key) for key in file.header.metadata} | {"general.architecture": "llama"}
    write_gguf(path, metadata, list(file.header.tensors.values()), lambda t: (rows for _, rows in file.read_rows(t)))
    return path


@cache
def log_probabilities(path, kv_quant):
    with Model(path, backend="cpu", context=256, features=Features(kv_quant=kv_quant)) as model:
        logits = model.logits(model.tokenize((Path(__file__).parents[3] / "LICENSE").read_text())[:128])
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def divergence(path, kv_quant):
    exact = log_probabilities(path, "f16")
    return float((np.exp(exact) * (exact - log_probabilities(path, kv_quant))).sum(axis=1).mean())


@pytest.mark.parametrize("kv_quant", ["q4_0", "turbo:4"])
def test_large_key_biases_do_not_make_a_small_cache_worse(biased, smollm, kv_quant):
    assert divergence(biased, kv_quant) < 1.5 * divergence(smollm, kv_quant)


def test_only_the_layers_that_need_it_get_more_bits(biased, smollm):
    assert LoadedModel(biased, Features(kv_quant="q4_0")).family.cache_types == {0: "f16", 1: "f16", 3: "q8_0"}
    assert LoadedModel(biased, Features(kv_quant="q8_0")).family.cache_types == {0: "f16", 1: "f16"}
    assert (
        LoadedModel(biased).family.cache_types
        == LoadedModel(smollm, Features(kv_quant="q4_0")).family.cache_types
        == {}
    )
    planned = family_of_header(GgufFile(biased).header, Features(kv_quant="q4_0"))
    assert planned.cache_types == dict.fromkeys(BIAS_LENGTHS, "q8_0")
