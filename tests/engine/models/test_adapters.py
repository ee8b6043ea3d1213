"""LoRA adapters, against PEFT (through golden files) and llama.cpp."""

import json
from itertools import pairwise

import numpy as np
import pytest
from layerline.engine import Features, LayerlineError, Lora, Model
from layerline.engine.files.gguf.writing import write_gguf
from layerline.engine.files.lora.reading import EMBEDDING, read_adapter
from layerline.engine.graph.batch import Batch, Chunk, Limits
from layerline.engine.graph.formats import F32
from layerline.engine.graph.tensors import Tensor
from layerline.engine.loaded_model import LoadedModel
from layerline.engine.runtime.stage import Stage

from conftest import GOLDEN
from support import hf_models, llama_cpp
from support.adapters import ADAPTERS, write_adapter
from support.numbers import NATIVE_BACKENDS, backend, squared_error

TOLERANCE = 1e-4
PEFT, PLAIN = (np.load(GOLDEN / f"{kind}_models.npz") for kind in ("adapted", "small"))


def logits_in_one_batch(model, backend_name, adapters):
    """Of the golden text, once for each adapter number, on two stages."""
    limits = Limits(pages=3 * len(adapters), context=96, rows=256, sequences=256, states=len(adapters))
    chunks = [Chunk(i, hf_models.TOKENS, 0, range(3 * i, 3 * i + 3), 70, i, one) for i, one in enumerate(adapters)]
    values = None
    for ends in pairwise([0, 2, model.family.layers]):
        stage = Stage(model.family, range(*ends), backend(backend_name), model.file, limits)
        values = stage.forward(Batch.of(chunks), values).copy()
    return values.reshape(len(adapters), 70, -1)[:, hf_models.GOLDEN_ROWS]


@pytest.mark.parametrize("backend_name", ["reference", *NATIVE_BACKENDS])
@pytest.mark.parametrize("names", [("everything", "stabilised"), ("hybrid",), ("gemma",)], ids="+".join)
def test_adapters_mix_in_a_batch_and_match_peft(names, backend_name, converted, tmp_path):
    base = ADAPTERS[names[0]][0]
    features = Features(lora=tuple(Lora(write_adapter(name, tmp_path / name)) for name in names))
    plain, *adapted = logits_in_one_batch(LoadedModel(converted(base), features), backend_name, range(len(names) + 1))
    assert squared_error(plain, PLAIN[base]) < TOLERANCE
    for name, logits in zip(names, adapted, strict=True):
        assert squared_error(logits, PEFT[name]) < TOLERANCE < squared_error(PEFT[name], PLAIN[base]) / 100


def test_on_the_cpu_an_unused_adapter_changes_no_bit(converted, tmp_path):
    path, features = converted("llama-biased", "Q8_0"), Features(lora=(Lora(write_adapter("everything", tmp_path)),))
    beside, alone = (logits_in_one_batch(LoadedModel(path, one), "cpu", [0, 1])[0] for one in (features, None))
    assert np.array_equal(beside, alone)


def as_gguf(name, converted, folder, architecture="llama"):
    """With an alpha of twice the rank, and B halved to match."""
    arrays, (base, settings) = {}, ADAPTERS[name]
    for weight, (a, b) in read_adapter(write_adapter(name, folder), LoadedModel(converted(base)).family, None).items():
        arrays |= {f"{weight}.lora_a": a.T if weight == EMBEDDING else a, f"{weight}.lora_b": b / 2}
    keys = {"general.architecture": architecture, "general.type": "adapter", "adapter.type": "lora"}
    tensors = [Tensor(key, F32, values.shape[::-1]) for key, values in arrays.items()]
    write_gguf(
        folder / "it.gguf", keys | {"adapter.lora.alpha": 2.0 * settings["r"]}, tensors, lambda t: [arrays[t.name]]
    )
    return folder / "it.gguf"


def test_a_gguf_adapter_matches_peft(converted, tmp_path):
    features = Features(lora=(Lora(as_gguf("everything", converted, tmp_path)),))
    with Model(converted("llama-biased"), features=features) as model:
        assert squared_error(model.logits(hf_models.TOKENS)[hf_models.GOLDEN_ROWS], PEFT["everything"]) < TOLERANCE


@llama_cpp.needs("llama-debug")
def test_llama_cpp_agrees_on_a_scaled_gguf_adapter(converted, tmp_path):
    text, path = f"{as_gguf('everything', converted, tmp_path)}:0.5", converted("llama-biased")
    tokens, expected = llama_cpp.last_logits(path, "Some text to be scored.", "--lora-scaled", text)
    with Model(path, features=Features(lora=(Lora.parse(text),))) as model:
        assert squared_error(model.logits(tokens)[-1], expected) < TOLERANCE


@pytest.mark.parametrize(
    ("adapter", "model", "phrase"),
    [
        ("stabilised", "llama-linear", "for another model: its blk.0.attn_k.weight is 96 by 64, and .* 96 by 32"),
        ("gemma", "qwen3", "model.layers.3.* has no place in a qwen3 model of 3 layers"),
        ("stabilised", "mixtral", "another model|lacks"),
    ],
)
def test_an_adapter_for_another_model_is_refused(adapter, model, phrase, converted, tmp_path):
    with pytest.raises(LayerlineError, match=phrase):
        LoadedModel(converted(model), Features(lora=(Lora(write_adapter(adapter, tmp_path)),)))


def test_what_is_no_plain_lora_is_refused(converted, tmp_path):
    def refuses(path, phrase):
        with pytest.raises(LayerlineError, match=phrase):
            LoadedModel(converted("llama-biased"), Features(lora=(Lora(path),)))

    refuses(tmp_path, "adapter_config.json")
    refuses(tmp_path / "missing.gguf", "cannot read")
    refuses(converted("qwen3"), "not a LoRA adapter")
    refuses(as_gguf("everything", converted, tmp_path, "qwen2"), "for a qwen2 model, and this is llama")
    settings = json.loads((tmp_path / "adapter_config.json").read_text())
    for key, value in ("use_dora", True), ("init_lora_weights", "pissa"), ("alpha_pattern", {"(": 1}):
        (tmp_path / "adapter_config.json").write_text(json.dumps(settings | {key: value}))
        refuses(tmp_path, key)
