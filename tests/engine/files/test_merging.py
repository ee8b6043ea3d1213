"""`convert --lora`, and an adapter's record of its model."""

import numpy as np
import pytest
from layerline.engine.errors import ModelError
from layerline.engine.features import Features, Lora
from layerline.engine.files.lora.base_model import fingerprint
from layerline.engine.files.lora.writing import TrainedAdapter
from layerline.engine.files.sources import convert_model
from layerline.engine.files.synthetic.model import write_synthetic
from layerline.engine.graph.batch import Batch, Chunk, Limits
from layerline.engine.graph.formats import F32
from layerline.engine.graph.tensors import read_floats
from layerline.engine.loaded_model import LoadedModel

from conftest import GOLDEN, TINY
from support import adapters, hf_models, training
from support.numbers import backend, squared_error


def logits_of(model, adapter=0):
    rows = len(hf_models.TOKENS)
    program, limits = model.family.program(range(model.family.layers)), Limits(3, rows, rows, rows, states=1)
    batch = Batch.of(
        [Chunk(0, [token % model.family.vocabulary for token in hf_models.TOKENS], 0, range(3), rows, 0, adapter)]
    )
    return backend("reference").compile(program, model.file, limits).run(batch, None)[hf_models.GOLDEN_ROWS]


def write_trained(model, path, gain=1.0):
    loras = training.loras_of(model.family)
    matrices = training.by_weight(loras, gain * training.seeded_parameters(loras))
    adapter = TrainedAdapter(
        model.family, matrices, training.SHAPE.alpha, "the base", fingerprint(model.family, model.file)
    )
    adapter.write_gguf(path) if path.suffix else (path.mkdir(), adapter.write_peft(path))
    return matrices


@pytest.mark.parametrize("source", ["folder", "file"])
@pytest.mark.parametrize("name", ["everything", "hybrid", "gemma"])
def test_a_merged_model_gives_the_logits_of_peft(name, source, converted, tmp_path):
    base, adapter = converted(adapters.ADAPTERS[name][0]), adapters.write_adapter(name, tmp_path / "adapter")
    convert_model(
        str(base.parent if source == "folder" else base), tmp_path / "merged.gguf", "F32", adapters=[Lora(adapter)]
    )
    merged = LoadedModel(tmp_path / "merged.gguf")
    assert merged.file.header.tensors == LoadedModel(base).file.header.tensors
    assert squared_error(logits_of(merged), np.load(GOLDEN / "adapted_models.npz")[name]) < 1e-4


@pytest.mark.parametrize("output", ["adapter.gguf", "adapter"])
def test_what_is_trained_is_served_and_merged_alike_where_one_weight_serves_twice(output, families, tmp_path):
    base, adapter = families / "gemma4.gguf", tmp_path / output
    write_trained(LoadedModel(base), adapter)
    convert_model(str(base), tmp_path / "merged.gguf", "F32", adapters=[Lora(adapter, 2)])
    served = LoadedModel(base, Features(lora=(Lora(adapter, 2),)))
    assert squared_error(logits_of(LoadedModel(tmp_path / "merged.gguf")), logits_of(served, 1)) < 1e-4
    assert squared_error(logits_of(served), logits_of(served, 1)) > 1e-2


def test_a_change_below_the_rounding_step_survives_in_q8_0_and_is_not_lost_in_silence_in_q4_0(converted, tmp_path):
    base, adapter, merged = LoadedModel(converted("qwen3", "Q8_0")), tmp_path / "adapter.gguf", tmp_path / "merged.gguf"
    matrices = write_trained(base, adapter, gain=0.15)
    convert_model(str(base.file.path), merged, adapters=[Lora(adapter)])
    after, kept, wanted = LoadedModel(merged).file, 0, 0
    for name, (a, b) in matrices.items():
        tensor, change = base.file.header.tensors[name], training.SHAPE.alpha / training.SHAPE.rank * b @ a
        before = read_floats(base.file, tensor)
        assert np.abs(change).max() < np.abs(before).max() / 254
        kept, wanted = kept + ((read_floats(after, tensor) - before) * change).sum(), wanted + (change**2).sum()
    assert 0.95 < kept / wanted < 1.05
    coarse = str(converted("qwen3", "Q4_0"))
    with pytest.raises(ModelError, match=r"rounding to Q4_0 again would erase \d+% of the adapter: use --quant Q8_0"):
        convert_model(coarse, tmp_path / "lost.gguf", "Q4_0", adapters=[Lora(adapter)])
    assert not (tmp_path / "lost.gguf").exists()
    assert convert_model(coarse, merged, adapters=[Lora(adapter)]) == [merged]
    with pytest.raises(ModelError, match="has been merged into this model already"):
        LoadedModel(merged, Features(lora=adapter))
    with pytest.raises(ModelError, match="rounding to BF16 again would erase"):
        convert_model(str(converted("qwen3", "BF16")), merged, "BF16", adapters=[Lora(adapter, 0.1)])


@pytest.mark.parametrize("output", ["adapter.gguf", "adapter"])
def test_an_adapter_takes_any_quantization_of_its_model_and_names_a_mismatch(output, tiny_model, tmp_path):
    write_trained(LoadedModel(tiny_model), adapter := tmp_path / output)
    convert_model(str(tiny_model), other := tmp_path / "other.gguf", "Q4_0")
    assert LoadedModel(other, Features(lora=adapter)).adapters == ["adapter"]
    write_synthetic(other, TINY, F32)
    norm = read_floats((model := LoadedModel(other)).file, model.file.header.tensors["blk.3.attn_norm.weight"])
    other.write_bytes(other.read_bytes().replace(norm.tobytes(), (1.01 * norm).tobytes()))
    for use in (
        lambda: LoadedModel(other, Features(lora=adapter)),
        lambda: convert_model(str(other), tmp_path / "m.gguf", adapters=[Lora(adapter)]),
    ):
        with pytest.raises(ModelError, match="was trained on the base, whose weights are not those of"):
            use()
