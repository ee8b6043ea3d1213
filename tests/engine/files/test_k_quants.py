import re
import tracemalloc
from dataclasses import replace

import gguf
import numpy as np
import pytest
from layerline.engine import LayerlineError, Model
from layerline.engine.files.convert.encoding import SLICE_VALUES, Encoder
from layerline.engine.files.convert.k_quants import quantize_k
from layerline.engine.files.convert.quants import converted_tensors, writable_quant
from layerline.engine.files.gguf.file import GgufFile
from layerline.engine.files.gguf.mixes import MIXES
from layerline.engine.files.gguf.writing import write_gguf
from layerline.engine.files.sources import convert_model, read_header
from layerline.engine.files.synthetic.model import REAL_SHAPES, Shapes, synthetic_header, write_synthetic
from layerline.engine.graph.formats import F16, F32, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K
from layerline.engine.graph.tensors import Tensor
from safetensors.numpy import load_file, save_file

from support import hf_models, llama_cpp
from support.numbers import squared_error
from support.processes import layerline

# Squared error relative to the signal, for normally distributed weights.
BOUNDS = {Q2_K: 0.085, Q3_K: 0.024, Q4_K: 0.0053, Q5_K: 0.0013, Q6_K: 0.00032}
WIDE = Shapes("llama", 2, 256, 4, 2, 64, 256, 300, 256)
MODELS = {
    "deep": replace(WIDE, layers=17),
    "four heads to a value head": replace(WIDE, kv_heads=1),
    "narrow": replace(WIDE, width=96, ffn_width=80, layers=5),
    "70B": replace(WIDE, layers=80, heads=2, kv_heads=1, head_size=16, ffn_width=32),
    "eight experts": replace(WIDE, experts=(8, 2)),
    "hybrid": replace(WIDE, architecture="qwen35moe", layers=8, experts=(3, 2), delta_net=(2, 4, 64)),
}
each_format = pytest.mark.parametrize("fmt", BOUNDS, ids=lambda fmt: fmt.name)


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def round_trip(values, fmt):
    return gguf.dequantize(quantize_k(values, fmt), gguf.GGMLQuantizationType(fmt.type_id))


def converted(source, quant, **options):
    convert_model(str(source), out := source.with_name("out.gguf"), quant, **options)
    return out


def weights(path):
    return {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in gguf.GGUFReader(path).tensors}


@pytest.fixture(scope="module")
def wide_model(tmp_path_factory):
    write_synthetic(path := tmp_path_factory.mktemp("wide") / "wide.gguf", WIDE, F16)
    return path


@pytest.fixture
def wide_folder(tmp_path, monkeypatch):
    """With tied embeddings, and one matrix a layer whose rows do not divide by 256."""
    config = hf_models.CONFIGS["llama-3"] | {"hidden_size": 256, "num_attention_heads": 4}
    monkeypatch.setitem(hf_models.CONFIGS, "wide", config)
    return hf_models.write_folder("wide", tmp_path / "folder")


@each_format
@pytest.mark.parametrize("size", [1e-3, 0.02, 1e4])
def test_the_gguf_package_decodes_blocks_to_nearly_their_weights(fmt, size):
    values = normal(64, 512) * np.float32(size)
    assert squared_error(round_trip(values, fmt), values) < BOUNDS[fmt] * (1.1 if size < 0.01 else 1)


@each_format
def test_odd_blocks_keep_their_weights(fmt):
    spike, ramp = np.eye(1, 256, 77)[0], np.arange(256) / 256
    uneven = (normal(64, 16, 16) * np.geomspace(1e-30, 1, 16)[:, None]).ravel()
    odd = [np.ones(256), -np.ones(256), spike, -spike, ramp, -ramp, np.sign(normal(256)) * 65504, uneven]
    for values in map(np.float32, odd):
        assert squared_error(round_trip(values, fmt), values) < 2 * BOUNDS[fmt]
    for size in 0, 1e-42, 1e-20, 1e-10:
        assert np.abs(round_trip(normal(4, 256) * np.float32(size), fmt)).max() <= 10 * size


@pytest.mark.parametrize("quant", MIXES)
def test_a_mix_runs_and_says_what_it_is(quant, wide_model):
    out = converted(wide_model, quant)
    assert gguf.LlamaFileType(GgufFile(out).header.metadata["general.file_type"]).name == f"MOSTLY_{quant}"
    with Model(out, backend="cpu") as ours, Model(wide_model, backend="cpu") as exact:
        assert squared_error(ours.logits([1, 2, 3]), exact.logits([1, 2, 3])) < 20 * BOUNDS[MIXES[quant].base]


@llama_cpp.needs("llama-quantize")
@pytest.mark.parametrize("quant", ["Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"])
def test_llama_cpp_reads_our_weights_which_are_as_close_as_its_own(quant, wide_model, tmp_path):
    out = converted(wide_model, quant)
    llama_cpp.run("llama-quantize", wide_model, tmp_path / "theirs.gguf", quant, 1)
    llama_cpp.run("llama-quantize", "--allow-requantize", out, tmp_path / "decoded.gguf", "F32", 1)
    ours, theirs = GgufFile(out).header, GgufFile(tmp_path / "theirs.gguf").header
    assert ours.tensors == theirs.tensors
    assert ours.metadata["general.file_type"] == theirs.metadata["general.file_type"]
    exact, decoded, peer = map(weights, (wide_model, tmp_path / "decoded.gguf", tmp_path / "theirs.gguf"))
    for name, values in exact.items():
        assert squared_error(decoded[name], values) <= 1.02 * squared_error(peer[name], values), name


@llama_cpp.needs("llama-quantize")
@pytest.mark.parametrize("model", [*MODELS, "tied"])
def test_each_tensor_gets_the_type_that_llama_quantize_gives_it(model, wide_folder, tmp_path):
    if model == "tied":
        convert_model(str(wide_folder), tmp_path / "in.gguf", "F16")
    else:
        write_synthetic(tmp_path / "in.gguf", MODELS[model], F16)
    header = GgufFile(tmp_path / "in.gguf").header
    sizes = {name: tensor.shape for name, tensor in header.tensors.items()}
    for quant, mix in MIXES.items():
        log = llama_cpp.run("llama-quantize", "--dry-run", tmp_path / "in.gguf", quant).stderr
        lines = re.findall(r"\] (\S+) +- \[.*type = +(\w+), size = .*?(?:\((\w+)\))?$", log, re.MULTILINE)
        ours = converted_tensors(header.metadata, sizes, mix)
        assert {name: ours[name].format.name for name in ours} == {
            name: (new or old).upper() for name, old, new in lines
        }, quant


@pytest.mark.parametrize(
    ("shapes", "expected"),
    [
        ("llama-8b", {"token_embd": "Q4_K", "output": "Q6_K", "blk.3.attn_v": "Q6_K", "blk.4.attn_v": "Q4_K"}),
        ("llama-70b", {"blk.9.attn_v": "Q6_K", "blk.10.attn_v": "Q5_K", "blk.10.ffn_down": "Q4_K"}),
        ("smollm2-360m", {"output": "Q8_0", "blk.0.attn_q": "Q5_0", "blk.0.attn_v": "Q8_0", "blk.0.ffn_down": "Q6_K"}),
        ("qwen3.5-35b-a3b", {"blk.0.ffn_down_exps": "Q6_K", "blk.0.ffn_gate_inp": "F32", "blk.0.ssm_conv1d": "F32"}),
    ],
)
def test_q4_k_m_in_real_shapes(shapes, expected):
    header = synthetic_header(REAL_SHAPES[shapes], F16)
    sizes = {name: tensor.shape for name, tensor in header.tensors.items()}
    tensors = converted_tensors(header.metadata, sizes, writable_quant("q4_k_m"))
    assert {name: tensors[f"{name}.weight"].format.name for name in expected} == expected


def test_safetensors_and_their_gguf_file_give_the_same_weights(wide_folder, tmp_path):
    convert_model(str(wide_folder), exact := tmp_path / "exact.gguf", "F32")
    direct = weights(converted(wide_folder, "Q4_K_M"))
    assert {"Q4_K", "Q5_0", "Q6_K"} < {
        one.format.name for one in read_header(str(tmp_path / "out.gguf")).tensors.values()
    }
    for name, values in weights(converted(exact, "Q4_K_M")).items():
        assert np.array_equal(values, direct[name])


def test_threads_and_slices_do_not_change_the_file(wide_model, monkeypatch):
    alone = converted(wide_model, "Q3_K_M", threads=1).read_bytes()
    monkeypatch.setattr("layerline.engine.files.convert.encoding.SLICE_VALUES", 3000)
    assert converted(wide_model, "Q3_K_M", threads=5).read_bytes() == alone


def test_memory_does_not_grow_with_the_tensor():
    piece, tensor = normal(SLICE_VALUES // 256, 256), Tensor("big.weight", Q4_K, (256, 24 * SLICE_VALUES // 256))
    tracemalloc.start()
    try:
        with Encoder(2) as encoder:
            assert sum(part.nbytes for part in encoder.encode(tensor, [piece] * 24)) == tensor.nbytes
        assert tracemalloc.get_traced_memory()[1] < 10 * piece.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "value", "quant", "phrase"),
    [
        ("blk.0.ffn_up.weight", np.nan, "Q4_K_M", "NaN or infinite"),
        ("blk.0.ffn_up.weight", -np.inf, "Q8_0", "NaN or infinite"),
        ("blk.0.ffn_norm.weight", np.inf, "Q6_K", "NaN or infinite"),
        ("blk.0.ffn_up.weight", -1e9, "Q2_K", "too large for Q2_K"),
        ("blk.0.ffn_up.weight", 7e4, "F16", "too large for F16"),
    ],
)
def test_weights_that_cannot_be_stored_are_refused_by_name(name, value, quant, phrase, tmp_path):
    values = normal(4, 256)
    values[3, 200] = value
    write_gguf(tmp_path / "in.gguf", {"general.architecture": "any"}, [Tensor(name, F32, (256, 4))], lambda _: [values])
    with pytest.raises(LayerlineError, match=f"{name}.*{phrase}"):
        converted(tmp_path / "in.gguf", quant)
    assert [file.name for file in tmp_path.iterdir()] == ["in.gguf"]


def test_the_command_explains_nan_in_safetensors(wide_folder, tmp_path):
    tensors = load_file(wide_folder / "model.safetensors")
    tensors["model.layers.1.mlp.up_proj.weight"][5, 5] = np.nan
    save_file(tensors, wide_folder / "model.safetensors")
    result = layerline("convert", wide_folder, tmp_path / "out.gguf", "--quant", "Q4_K_M", "--threads", 2)
    assert result.returncode == 1
    assert result.stderr.splitlines()[-1].startswith("error: the tensor 'blk.1.ffn_up.weight' has NaN")
