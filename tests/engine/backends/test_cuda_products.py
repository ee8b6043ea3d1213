"""Each of the ways in which CUDA multiplies many rows. Left to itself, one card would take only some of them."""

from importlib import import_module

import numpy as np
import pytest
from layerline.engine.graph import ops
from layerline.engine.graph.batch import Limits
from layerline.engine.graph.formats import ALL_FORMATS, F16, Q4_K, Q6_K, Q8_0
from layerline.engine.graph.program import Program
from layerline.engine.graph.rope import Rope
from layerline.engine.kv_cache.quantization import CODECS

from support.conformance import assert_conforms, interleaved_sequences
from support.numbers import RandomTensors, backend, needs_cuda, prompt, squared_error

pytestmark = needs_cuda
LIMITS = Limits(pages=20, context=640, rows=640)


def assert_a_gated_block_conforms(formats, width, inner, row_counts=(640, 65, 300, 448)):
    tensors, x = RandomTensors(), ops.Buffer("x", width)
    normed, gated = ops.Buffer("normed", width), ops.Buffer("gated", inner)
    gate, up = (ops.Projection(tensors.matrix(width, inner, formats[0]), tensors.vector(inner)) for _ in range(2))
    down = tuple(
        ops.Projection(tensors.matrix(inner, rows, fmt)) for rows, fmt in zip((width - 37, 37), formats, strict=True)
    )
    norm = ops.Norm(x, tensors.floats(300, 600, width), 1.0, normed)  # so that all but the small rows overflow F16
    program = Program((norm, ops.GatedMatmul(normed, gate, up, gated), ops.Matmul(gated, down, x, True)), x, x)
    tested, reference = (backend(which).compile(program, tensors, LIMITS) for which in ("cuda", "reference"))
    for rows in row_counts:
        batch = prompt(rows)
        hidden = tensors.random.standard_normal((rows, width), np.float32)
        hidden[::3] /= 400
        assert max(map(squared_error, tested.run(batch, hidden), reference.run(batch, hidden))) < 4e-6
    tested.close()


@pytest.fixture
def hopper():
    return import_module("layerline.engine.backends.cuda.hopper")


@pytest.mark.parametrize("shape", range(4))
@pytest.mark.parametrize(("formats", "width", "inner"), [((Q8_0, Q8_0), 288, 2080), ((Q4_K, Q6_K), 2304, 512)])
def test_each_shape_of_block_on_hopper(hopper, shape, formats, width, inner, monkeypatch):
    if not hopper.current_card().has_warpgroups:
        pytest.skip("no H100 or H200")
    assert len(hopper._SHAPES) == 4
    monkeypatch.setattr(hopper, "_SHAPES", [hopper._SHAPES[shape]])
    assert_a_gated_block_conforms(formats, width, inner)


@pytest.mark.parametrize("fmt", ALL_FORMATS, ids=lambda fmt: fmt.name)
def test_weights_expanded_for_cublas(hopper, fmt, monkeypatch):
    monkeypatch.setattr(hopper.HopperMatmuls, "takes", lambda self, matrix: False)
    assert_a_gated_block_conforms((fmt, fmt), 256, 512)


def test_weights_expanded_in_many_pieces(hopper, monkeypatch):
    monkeypatch.setattr(hopper.HopperMatmuls, "takes", lambda self, matrix: False)
    monkeypatch.setattr("layerline.engine.backends.cuda.matmuls._EXPANDED_ROW_BYTES", 256)
    assert_a_gated_block_conforms((Q4_K, Q8_0), 256, 512)


@pytest.mark.parametrize("is_staged", [True, False])
@pytest.mark.parametrize(
    "formats", [(Q8_0, Q8_0), (Q8_0, F16), (F16, Q8_0)], ids=lambda pair: pair[0].name + pair[1].name
)
def test_a_short_prompt_in_slices_of_rows(hopper, formats, is_staged, monkeypatch):
    monkeypatch.setattr(hopper.HopperMatmuls, "takes", lambda self, matrix: False)
    if not is_staged:  # as on a card with little shared memory
        monkeypatch.setattr("layerline.engine.backends.cuda.matmuls._STAGED_ROWS", 1000)
    assert_a_gated_block_conforms(formats, 96, 288, row_counts=(128, 70, 101))


def test_a_few_rows_whose_spans_are_split_over_blocks(hopper):
    assert_a_gated_block_conforms((Q8_0, Q8_0), 96, 1312, row_counts=(64, 9, 30, 64, 1))


def test_one_row_too_long_for_shared_memory(hopper):
    assert_a_gated_block_conforms((Q8_0, Q8_0), 64, 61 * 256, row_counts=(1,))


@pytest.mark.parametrize(("size", "codec"), [(64, "f16"), (128, "f16"), (128, "q8_0")])
def test_a_prompts_attention_without_hoppers_instructions(hopper, size, codec, monkeypatch):
    monkeypatch.setattr(type(hopper.current_card()), "has_warpgroups", False)
    tensors, cache = RandomTensors(), ops.KvCache(0, 2, size, CODECS[codec])
    qkv, out = ops.Buffer("qkv", 10 * size), ops.Buffer("out", 6 * size)
    steps = ops.RopeAndCache(qkv, 6, cache, Rope(size, 1e4, True)), ops.Attention(qkv, 6, cache, 6 * size**-0.5, out)
    batches, tolerance = interleaved_sequences(tensors.random), 1e-5 if codec == "f16" else 2e-3
    assert_conforms("cuda", Program(steps, qkv, out), tensors, batches, tolerance)
