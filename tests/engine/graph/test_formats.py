"""Weight formats against what we did not write: their published layouts, the gguf package and llama.cpp."""

import shutil
import struct
import subprocess
from dataclasses import replace

import gguf
import numpy as np
import pytest
from layerline.engine import Model, Sampling
from layerline.engine.files.gguf.file import GgufFile
from layerline.engine.files.synthetic.model import QUANTS, Shapes, write_synthetic
from layerline.engine.graph import ops
from layerline.engine.graph.batch import Batch, Chunk, Limits
from layerline.engine.graph.footprint import footprint
from layerline.engine.graph.formats import FORMATS, I2_S, MXFP4, NVFP4, Q1_0, Q4_K, Q6_K
from layerline.engine.graph.program import Program
from layerline.engine.graph.tensors import read_floats
from layerline.engine.loaded_model import LoadedModel

from support.numbers import NATIVE_BACKENDS, RandomTensors, backend, squared_error
from support.processes import pinned

WIDE = Shapes("llama", 2, width=256, heads=4, kv_heads=2, head_size=64, ffn_width=512, vocabulary=320, context=512)
TOKENS = list(range(5, 290, 7))
LOGITS_TOLERANCE = 2e-3  # squared error, relative to their size
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-quantize"), reason="llama.cpp's tools are not on PATH")


def synthetic(folder, quant, shapes=WIDE):
    write_synthetic(folder / f"{quant}.gguf", shapes, QUANTS[quant])
    return folder / f"{quant}.gguf"


def logits(path, name):
    with Model(path, backend=name) as model:
        return model.logits(TOKENS)


def decoded_by(name, tensors, table):
    """The matrix as a backend's kernels see it."""
    out, rows = ops.Buffer("out", table.shape[0]), table.shape[1]
    program, limits = Program((ops.Embed(table, out),), None, out), Limits(1, 32, rows, 1)
    return backend(name).compile(program, tensors, limits).run(Batch.of([Chunk(0, range(rows), 0, [0])]), None)


def test_every_type_that_the_gguf_package_decodes_has_a_record():
    decodable = set()
    for kind, (values, size) in gguf.GGML_QUANT_SIZES.items():
        try:
            gguf.dequantize(np.zeros((1, size), np.uint8), kind)
        except NotImplementedError:
            continue
        decodable.add((kind.name, int(kind), values, size))
    ours = {(fmt.name, fmt.type_id, fmt.block_values, fmt.block_bytes) for fmt in FORMATS.values()}
    assert ours == decodable | {("Q1_0", 41, 128, 18)}


@pytest.mark.parametrize("name", ["reference", *NATIVE_BACKENDS])
def test_q1_0_blocks_built_from_the_layout(name):
    tensors, stored = RandomTensors(), bytearray()
    blocks = tensors.random.choice([-1, 1], (15, 128)) * np.arange(1, 16)[:, None] / 64
    for block in blocks:
        signs = [sum(int(block[8 * byte + bit] > 0) << bit for bit in range(8)) for byte in range(16)]
        stored += struct.pack("<e16B", abs(block[0]), *signs)
    table = tensors.add_stored(np.frombuffer(stored, np.uint8), Q1_0, (384, 5))
    assert np.array_equal(decoded_by(name, tensors, table), blocks.reshape(5, 384))


@pytest.mark.parametrize("name", ["reference", *NATIVE_BACKENDS])
def test_i2_s_blocks_built_from_the_layout(name):
    tensors, scale = RandomTensors(), 1.375
    weights, stored = tensors.random.integers(-1, 2, 5 * 384), bytearray(5 * 384 // 4)
    for index, weight in enumerate(weights.tolist()):
        block, value = divmod(index, 128)
        stored[32 * block + value % 32] |= weight + 1 << 6 - 2 * (value // 32)
    table = tensors.add_stored(np.frombuffer(stored + struct.pack("<f28x", scale), np.uint8), I2_S, (384, 5))
    assert np.array_equal(decoded_by(name, tensors, table), weights.reshape(5, 384) * scale)


@pytest.mark.parametrize("name", NATIVE_BACKENDS)
def test_mxfp4_zeros_stay_zero_under_any_exponent(name):
    tensors, stored = RandomTensors(), np.zeros((255, MXFP4.block_bytes), np.uint8)
    stored[:, 0] = range(255)
    assert not decoded_by(name, tensors, tensors.add_stored(stored, MXFP4, (32 * 51, 5))).any()


@pytest.mark.parametrize("name", NATIVE_BACKENDS)
def test_every_scale_of_nvfp4_is_exact(name):
    tensors = RandomTensors()
    stored = tensors.random.integers(256, size=(64, NVFP4.block_bytes), dtype=np.uint8)
    stored[:, :4] = np.arange(256).reshape(64, 4)
    expected = gguf.dequantize(stored.reshape(4, -1), gguf.GGMLQuantizationType.NVFP4)
    assert np.array_equal(decoded_by(name, tensors, tensors.add_stored(stored, NVFP4, (1024, 4))), expected)


@pytest.mark.parametrize("quant", QUANTS)
def test_synthetic_files_hold_their_format_and_run(quant, tmp_path):
    path = synthetic(tmp_path, quant)
    file = GgufFile(path)
    up = file.header.tensors["blk.0.ffn_up.weight"]
    assert up.format.name == quant.removesuffix("_M" if "_K" in quant else "")
    assert 0.3 < read_floats(file, up).std() * WIDE.width**0.5 < 1.5
    assert squared_error(logits(path, "cpu"), logits(path, "reference")) < LOGITS_TOLERANCE


@pytest.mark.parametrize("quant", ["IQ2_XS", "NVFP4"])
def test_weights_are_held_at_the_size_of_the_file(quant, tmp_path):
    path = synthetic(tmp_path, quant)
    held = footprint(LoadedModel(path).family.program(range(WIDE.layers)), 1).weights
    assert held == pytest.approx(sum(tensor.nbytes for tensor in GgufFile(path).header.tensors.values()), rel=0.02)


@pytest.mark.parametrize("quant", ["I2_S", "IQ3_S"])
def test_workers_that_fetch_their_tensors_give_the_same_answer(quant, processes, tmp_path):
    path, sampling = synthetic(tmp_path, quant), Sampling(temperature=1.0, seed=3)
    processes.coordinator(path, stages=pinned(a="0-0", b="1-1"))
    processes.worker("a")
    processes.worker("b")
    processes.ready(stages=2)
    with Model(path, backend="cpu") as model:
        expected = model.generate("hi", sampling, max_tokens=24)
    assert processes.client.generate("hi", sampling, max_tokens=24).tokens == expected.tokens
    fetched = sum(file.stat().st_size for file in tmp_path.glob("cache-*/tensors-*/*") if not file.suffix)
    assert fetched == sum(tensor.nbytes for tensor in GgufFile(path).header.tensors.values())


def llama_quantize(source, out, quant, *options):
    subprocess.run(["llama-quantize", *options, source, out, quant, "2"], capture_output=True, check=True)
    return out


@needs_llama_cpp
@pytest.mark.parametrize(
    "quant",
    [
        *("Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K"),
        *("IQ4_NL", "IQ4_XS", "MXFP4", "TQ1_0", "TQ2_0", "Q1_0", "IQ3_S"),
    ],
)
def test_a_file_from_llama_quantize_runs_as_llama_cpp_decodes_it(quant, tmp_path):
    # MXFP4 has no file type of its own, outside mixtures of experts.
    options = ("Q8_0", "--tensor-type", "ffn=mxfp4") if quant == "MXFP4" else (quant, "--pure")
    quantized = llama_quantize(synthetic(tmp_path, "F16"), tmp_path / "quantized.gguf", *options)
    decoded = llama_quantize(quantized, tmp_path / "decoded.gguf", "F32", "--allow-requantize")
    assert GgufFile(quantized).header.tensors["blk.0.ffn_up.weight"].format.name == quant
    assert {tensor.format.name for tensor in GgufFile(decoded).header.tensors.values()} == {"F32"}
    expected = logits(decoded, "reference")
    assert squared_error(logits(quantized, "reference"), expected) < 1e-7
    assert squared_error(logits(quantized, "cpu"), expected) < LOGITS_TOLERANCE


@needs_llama_cpp
def test_the_synthetic_q4_k_m_mix_is_that_of_llama_quantize(tmp_path):
    shapes = replace(WIDE, layers=17)
    theirs = llama_quantize(synthetic(tmp_path, "F16", shapes), tmp_path / "theirs.gguf", "Q4_K_M")
    tensors = GgufFile(synthetic(tmp_path, "Q4_K_M", shapes)).header.tensors
    assert tensors == GgufFile(theirs).header.tensors
    assert {Q4_K, Q6_K} < {tensor.format for tensor in tensors.values()}
