"""Products and the ops on single rows, on every backend, against the NumPy reference."""

import numpy as np
import pytest
from layerline.engine.graph import ops
from layerline.engine.graph.batch import Batch, Chunk
from layerline.engine.graph.formats import (
    ALL_FORMATS,
    F16,
    F32,
    FORMATS,
    I2_S,
    Q4_0,
    Q4_K,
    Q6_K,
    Q8_0,
)
from layerline.engine.graph.program import Program
from layerline.engine.units import round_up

from support.conformance import (
    F16_ROUNDING,
    F32_ROUNDING,
    LIMITS,
    ROW_COUNTS,
    assert_conforms,
    matmul_tolerance,
)
from support.numbers import NATIVE_BACKENDS, RandomTensors, backend, prompt, squared_error

pytestmark = pytest.mark.parametrize("name", NATIVE_BACKENDS)
every_format = pytest.mark.parametrize("fmt", ALL_FORMATS, ids=lambda fmt: fmt.name)


def assert_decodes(name, fmt, tolerance, gain=1.0):
    width = round_up(352, fmt.block_values)
    tensors, out = RandomTensors(), ops.Buffer("out", width)
    program = Program((ops.Embed(tensors.matrix(width, 101, fmt, gain), out),), None, out)
    batches = [Batch.of([Chunk(0, tokens, 0, range(4))]) for tokens in ([100], range(101), [0, 17, 17])]
    assert_conforms(name, program, tensors, batches, tolerance)


@every_format
def test_embed(name, fmt):
    assert_decodes(name, fmt, F16_ROUNDING if name == "cuda" else F32_ROUNDING)


@every_format
@pytest.mark.parametrize("gain", [0.01, 2e4], ids=["subnormal scales", "weights in the thousands"])
def test_embed_near_the_ends_of_the_f16_range(name, fmt, gain):
    assert_decodes(name, fmt, F16_ROUNDING if name == "cuda" else F32_ROUNDING, gain)


@pytest.mark.parametrize("width", [7, 576, 9000])
def test_norm(name, width):
    tensors, x, out = RandomTensors(), ops.Buffer("x", width), ops.Buffer("out", width)
    program = Program((ops.Norm(x, tensors.vector(width), 0.01, out),), x, out)
    assert_conforms(name, program, tensors, map(prompt, [1, 9, 70]), F32_ROUNDING, spread=0.2)


@every_format
@pytest.mark.parametrize(("columns", "rows"), [(32, 45), (2400, 130), (4640, 40)])
def test_matmul(name, fmt, columns, rows):
    columns = round_up(columns, fmt.block_values)
    tensors, x, out = RandomTensors(), ops.Buffer("x", columns), ops.Buffer("out", rows)
    program = Program((ops.Matmul(x, (ops.Projection(tensors.matrix(columns, rows, fmt)),), out),), x, out)
    assert_conforms(name, program, tensors, map(prompt, ROW_COUNTS), matmul_tolerance(name, fmt))


@pytest.mark.parametrize(
    "fmt", [fmt for fmt in ALL_FORMATS if fmt.has_grid or any(f.bits for f in fmt.fields)], ids=lambda f: f.name
)
def test_the_largest_codes_overflow_no_sum(name, fmt):
    """Each row has one byte in all its codes. The inputs are all alike, so they quantize to the largest code too."""
    tensors, x, out = RandomTensors(), ops.Buffer("x", 256), ops.Buffer("out", 256)
    weight = tensors.matrix(256, 256, fmt)
    has_codes = [field.size >= 32 if fmt.has_grid else bool(field.bits) for field in fmt.fields]
    is_code = np.repeat(has_codes, [field.size for field in fmt.fields])
    stored = np.concatenate([piece for _, piece in tensors.read_rows(weight)])
    blocks = stored.reshape(-1)[: stored.size - fmt.trailer_bytes].reshape(256, -1, fmt.block_bytes)
    blocks[..., is_code] = np.arange(256)[:, None, None]
    program = Program((ops.Matmul(x, (ops.Projection(tensors.add_stored(stored, fmt, (256, 256))),), out),), x, out)
    tested, reference = (backend(which).compile(program, tensors, LIMITS) for which in (name, "reference"))
    hidden = np.outer(np.resize([1, -1], 7), np.ones(256)).astype(np.float32)
    assert squared_error(tested.run(prompt(7), hidden), reference.run(prompt(7), hidden)) < matmul_tolerance(name, fmt)
    tested.close()


def test_matmul_of_dense_rows_that_fill_no_block(name):
    tensors, x, out = RandomTensors(), ops.Buffer("x", 75), ops.Buffer("out", 50)
    program = Program((ops.Matmul(x, (ops.Projection(tensors.matrix(75, 50, F16)),), out),), x, out)
    assert_conforms(name, program, tensors, map(prompt, ROW_COUNTS), matmul_tolerance(name, F16))


def format_names(formats):
    return "+".join(fmt.name for fmt in formats)


@pytest.mark.parametrize(
    "formats",
    [(Q8_0, Q8_0, Q8_0), (Q4_0, F16, Q8_0), (Q4_K, Q4_K, Q6_K), (I2_S, I2_S, I2_S), (Q8_0, FORMATS["IQ3_S"], Q4_K)],
    ids=format_names,
)
def test_matmul_joins_projections_adds_biases_and_accumulates(name, formats):
    width = round_up(160, max(fmt.block_values for fmt in formats))
    tensors, x, normed = RandomTensors(), ops.Buffer("x", width), ops.Buffer("normed", width)
    projections = tuple(
        ops.Projection(tensors.matrix(width, rows, fmt), tensors.vector(rows) if rows != 44 else None)
        for rows, fmt in zip((width - 69, 44, 25), formats, strict=True)
    )
    steps = ops.Norm(x, tensors.vector(width), 1e-5, normed), ops.Matmul(normed, projections, x, accumulate=True)
    assert_conforms(name, Program(steps, x, x), tensors, map(prompt, ROW_COUNTS), matmul_tolerance(name, *formats))


@pytest.mark.parametrize(
    "formats",
    [(Q8_0, Q8_0), (F16, F16), (Q4_0, Q8_0), (Q4_K, Q4_K), (I2_S, I2_S), (FORMATS["IQ2_S"], FORMATS["IQ3_S"])],
    ids=format_names,
)
def test_gated_matmul(name, formats):
    width = round_up(288, formats[0].block_values)
    tensors, x, out = RandomTensors(), ops.Buffer("x", width), ops.Buffer("out", 1101)
    gate, up = (ops.Projection(tensors.matrix(width, 1101, fmt), tensors.vector(1101)) for fmt in formats)
    program = Program((ops.GatedMatmul(x, gate, up, out),), x, out)
    assert_conforms(name, program, tensors, map(prompt, ROW_COUNTS), matmul_tolerance(name, *formats), spread=3)


@pytest.mark.parametrize("spread", [1e-6, 1, 1e6])
@pytest.mark.parametrize("width", [96, 4640])
def test_products_of_a_norm_take_inputs_of_any_size(name, width, spread):
    tensors, x, normed, out = (
        RandomTensors(),
        ops.Buffer("x", width),
        ops.Buffer("normed", width),
        ops.Buffer("out", 45),
    )
    gate, up, plain = (ops.Projection(tensors.matrix(width, 45, Q8_0), tensors.vector(45)) for _ in range(3))
    products = ops.GatedMatmul(normed, gate, up, out), ops.Matmul(normed, (plain,), out, accumulate=True)
    program = Program((ops.Norm(x, tensors.vector(width), 1e-12, normed), *products), x, out)
    assert_conforms(name, program, tensors, map(prompt, [1, 2, 1]), matmul_tolerance(name, Q8_0), spread)


@pytest.mark.parametrize("pooling", ops.Pooling, ids=lambda pooling: pooling.name)
def test_select_outputs(name, pooling):
    x, out = ops.Buffer("x", 50), ops.Buffer("out", 50, per_output=True)
    batches = [
        Batch.of([Chunk(index, [0] * count, 0, [index], outputs) for index, (count, outputs) in enumerate(shape)])
        for shape in ([(5, 1), (9, 0), (4, 3)], [(1, 0), (1, 1)], [(20, 0)])
    ]
    assert_conforms(
        name, Program((ops.SelectOutputs(x, out, pooling),), x, out), RandomTensors(), batches, F32_ROUNDING
    )


@pytest.mark.parametrize("fmt", [Q4_0, Q4_K, Q6_K], ids=lambda fmt: fmt.name)
def test_matmul_of_activations_with_the_largest_sums(name, fmt):
    tensors, x, out = RandomTensors(), ops.Buffer("x", 256), ops.Buffer("out", 64)
    program = Program((ops.Matmul(x, (ops.Projection(tensors.matrix(256, 64, fmt)),), out),), x, out)
    hidden = np.tile(np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]], np.float32).repeat(16, axis=1), 8)
    actual, expected = (
        backend(which).compile(program, tensors, LIMITS).run(prompt(4), hidden) for which in (name, "reference")
    )
    assert squared_error(actual, expected) < (F16_ROUNDING if name == "cuda" else F32_ROUNDING)


@every_format
def test_nan_reaches_the_result(name, fmt):
    tensors, x, out = RandomTensors(), ops.Buffer("x", 256), ops.Buffer("out", 8)
    program = Program((ops.Matmul(x, (ops.Projection(tensors.matrix(256, 8, fmt)),), out),), x, out)
    hidden = np.ones((2, 256), np.float32)
    hidden[1, 40] = np.nan
    result = backend(name).compile(program, tensors, LIMITS).run(prompt(2), hidden)
    assert np.isfinite(result[0]).all()
    assert np.isnan(result[1]).all()


def test_embed_scales(name):
    tensors, out = RandomTensors(), ops.Buffer("out", 96)
    program = Program((ops.Embed(tensors.matrix(96, 9, F16), out, scale=96**0.5),), None, out)
    assert_conforms(name, program, tensors, [Batch.of([Chunk(0, [8, 0, 3], 0, [0])])], F32_ROUNDING)


@pytest.mark.parametrize("width", [7, 9000])
def test_norm_accumulates(name, width):
    tensors, x = RandomTensors(), ops.Buffer("x", width)
    normed = ops.Buffer("normed", width)
    steps = ops.Norm(x, tensors.vector(width), 0.1, normed), ops.Norm(normed, tensors.vector(width), 0.1, x, True)
    assert_conforms(name, Program(steps, x, x), tensors, map(prompt, [1, 9, 70]), F32_ROUNDING)


def test_matmul_scales_before_the_bias_and_takes_a_vector_as_a_row(name):
    tensors, x, out = RandomTensors(), ops.Buffer("x", 64), ops.Buffer("out", 51)
    projections = (
        ops.Projection(tensors.matrix(64, 20, Q8_0), tensors.vector(20), tensors.floats(2, 3, 1)),
        ops.Projection(tensors.matrix(64, 30, Q8_0), scale=tensors.floats(0.3, 0.5, 1), factor=1.7),
        ops.Projection(tensors.floats(-0.2, 0.2, 64), factor=0.6),
    )
    program = Program((ops.Matmul(x, projections, out),), x, out)
    assert_conforms(name, program, tensors, map(prompt, ROW_COUNTS), matmul_tolerance(name, Q8_0))


@pytest.mark.parametrize("activation", ops.Activation, ids=lambda activation: activation.name)
def test_gated_matmul_activations(name, activation):
    tensors, x, out = RandomTensors(), ops.Buffer("x", 64), ops.Buffer("out", 301)
    gate, up = (ops.Projection(tensors.matrix(64, 301, F16), scale=tensors.floats(3, 5, 1)) for _ in range(2))
    program = Program((ops.GatedMatmul(x, gate, up, out, activation),), x, out)
    assert_conforms(name, program, tensors, map(prompt, [1, 13, 70]), matmul_tolerance(name, F16))


def test_soft_cap(name):
    x, out = ops.Buffer("x", 1001), ops.Buffer("out", 1001, per_output=True)
    program = Program((ops.SelectOutputs(x, out), ops.SoftCap(30.0, out)), x, out)
    batch = Batch.of([Chunk(0, [0] * 9, 0, [0], outputs=3)])
    assert_conforms(name, program, RandomTensors(), [batch], F32_ROUNDING, spread=40)


def rows_of_many_sizes(tensors, rows, width, sizes):
    return tensors.random.standard_normal((rows, width), np.float32) * np.resize(np.float32(sizes), (rows, 1))


def assert_conforms_beyond_f16(name, program, tensors, tolerance, sizes, row_counts=(1, 7, 33, 200, 2, 70, 1)):
    """Each step mixes ordinary rows with large ones, and in other places than the step before."""
    tested, reference = (backend(which).compile(program, tensors, LIMITS) for which in (name, "reference"))
    for step, rows in enumerate(row_counts):
        hidden = rows_of_many_sizes(tensors, rows, program.input.width, np.roll(sizes, step))
        errors = list(map(squared_error, tested.run(prompt(rows), hidden), reference.run(prompt(rows), hidden)))
        assert np.max(errors) < tolerance, f"{rows} rows"
    tested.close()


@pytest.mark.parametrize("fmt", [Q8_0, Q4_K, F16], ids=lambda fmt: fmt.name)
def test_matmul_of_values_beyond_f16(name, fmt):
    tensors, x, out = RandomTensors(), ops.Buffer("x", 512), ops.Buffer("out", 77)
    parts = tuple(ops.Projection(tensors.matrix(512, rows, fmt), tensors.vector(rows)) for rows in (45, 32))
    program = Program((ops.Matmul(x, parts, out), ops.Matmul(x, parts, out, accumulate=True)), x, out)
    assert_conforms_beyond_f16(name, program, tensors, matmul_tolerance(name, fmt), [1e5, 1, 3e4, 1e17, 1])


@pytest.mark.parametrize("fmt", [Q8_0, F16], ids=lambda fmt: fmt.name)
@pytest.mark.parametrize("writer", ["gated product", "gate", "norm"])
def test_results_beyond_f16_reach_the_next_products_whole(name, fmt, writer):
    tensors, x, out = RandomTensors(), ops.Buffer("x", 288), ops.Buffer("out", 64)
    normed, inner = ops.Buffer("normed", 288), ops.Buffer("inner", 288)

    def matrix(rows, gain=1.0):
        return ops.Projection(tensors.matrix(288, rows, fmt, gain), tensors.vector(rows))

    norm = ops.Norm(x, tensors.vector(288), 1.0, normed)  # leaves small rows small
    both = ops.Buffer("both", 2 * 288)
    writers = {
        "gated product": (norm, ops.GatedMatmul(normed, matrix(288, 300), matrix(288, 2e4), inner)),
        "gate": (ops.Matmul(x, (matrix(288), matrix(288)), both), ops.Gate(both, inner, ops.Activation.SILU)),
        "norm": (ops.Norm(x, tensors.floats(1e5, 1e6, 288), 1.0, inner),),
    }
    readers = ops.Matmul(inner, (matrix(64),), out), ops.Matmul(inner, (matrix(64),), out, accumulate=True)
    program = Program((*writers[writer], *readers), x, out)
    assert_conforms_beyond_f16(name, program, tensors, 4 * matmul_tolerance(name, fmt), [1e6, 1e-3, 1, 1e-3, 1e3])


def test_norm_scales_its_sum(name):
    tensors, x, normed = RandomTensors(), ops.Buffer("x", 300), ops.Buffer("normed", 300)
    added = ops.Norm(normed, tensors.vector(300), 0.1, x, True, tensors.floats(2, 3, 1))
    program = Program((ops.Norm(x, tensors.vector(300), 0.1, normed), added), x, x)
    assert_conforms(name, program, tensors, map(prompt, [1, 9, 70]), F32_ROUNDING)


def then_multiplied(tensors, steps, x, written):
    """A product reads the result too, since a backend may keep a second form of it for products."""
    out = ops.Buffer("product", written.width)
    matrix = ops.Projection(tensors.matrix(written.width, out.width, F16))
    before, after = ops.Matmul(x, (ops.Projection(tensors.matrix(x.width, out.width, F16)),), out), (matrix,)
    return Program((before, *steps, ops.Matmul(written, after, out, accumulate=True)), x, out)


@pytest.mark.parametrize(("size", "groups", "start", "weights"), [(36, 3, 8, 36), (32, 4, 0, 128), (1100, 1, 4, 0)])
@pytest.mark.parametrize("has_bias", [False, True])
def test_norm_groups(name, size, groups, start, weights, has_bias):
    tensors, x = RandomTensors(), ops.Buffer("x", size * groups + 2 * start)
    op = ops.NormGroups(
        x,
        tensors.vector(weights) if weights else None,
        0.01,
        size,
        groups,
        start,
        tensors.vector(size) if has_bias else None,
    )
    assert_conforms(name, Program((op,), x, x), tensors, map(prompt, [1, 9, 70]), F32_ROUNDING, spread=3)
    program = then_multiplied(tensors, [op], x, x)
    assert_conforms(name, program, tensors, map(prompt, [1, 70]), matmul_tolerance(name, F16), spread=3)


@pytest.mark.parametrize("function", ops.Function, ids=lambda function: function.name)
@pytest.mark.parametrize(
    ("width", "other", "start", "heads"), [(96, 96, 0, 1), (300, 40, 132, 1), (36, 300, 32, 3), (300, 36, 32, 3)]
)
def test_pointwise(name, function, width, other, start, heads):
    tensors, x, out = RandomTensors(), ops.Buffer("x", width), ops.Buffer("out", other)
    first = ops.Matmul(x, (ops.Projection(tensors.matrix(width, other, F32)),), out)
    bounds = (tensors.floats(-2, -1, 1), tensors.floats(0.5, 1, 1)) if function == ops.Function.CLAMP else None
    program = then_multiplied(tensors, [first, ops.Pointwise(function, x, out, start, False, heads, bounds)], x, out)
    assert_conforms(name, program, tensors, map(prompt, [1, 9, 70]), matmul_tolerance(name, F16), spread=2)


def test_exact_gelu_is_not_the_tanh_form(name):
    x = ops.Buffer("x", 512)
    program = Program((ops.Pointwise(ops.Function.EXACT_GELU, x, x),), x, x)
    assert_conforms(name, program, RandomTensors(), [prompt(3)], F32_ROUNDING, spread=3)


def test_rows_are_embedded_by_position_and_type_and_only_images_are_replaced(name):
    tensors, out, added = RandomTensors(), ops.Buffer("out", 96), ops.Buffer("added", 96)
    steps, images = [ops.Embed(tensors.matrix(96, 9, F16), out)], ops.Buffer("images", 192, lasts=True)
    steps.append(ops.Pointwise(ops.Function.COPY, images, out, only_images=True))
    for index, rows in (ops.RowIndex.POSITION, 64), (ops.RowIndex.TOKEN_TYPE, 2):
        steps += (
            ops.Embed(tensors.matrix(96, rows, F16), added, index=index),
            ops.Pointwise(ops.Function.ADD, added, out),
        )
    steps.append(ops.Pointwise(ops.Function.ADD, images, out, 96, only_images=True))
    text, image = Chunk(0, [8, 0, 3], 61, [0, 1]), Chunk(1, [0] * 4, 5, [2], token_types=[0, 1, 1, 1])
    batches = [Batch.of(chunks) for chunks in ([text, image], [text], [image, text])]
    assert_conforms(name, Program(tuple(steps), images, out), tensors, batches, F32_ROUNDING)


@pytest.mark.parametrize(
    ("fmt", "columns", "rows", "out_size"), [(F16, 64, 96, 128), (Q8_0, 192, 32, 32), (Q4_K, 512, 64, 64)]
)
def test_head_matmul(name, fmt, columns, rows, out_size):
    tensors, x, out = RandomTensors(), ops.Buffer("x", 3 * columns), ops.Buffer("out", 3 * out_size)
    steps = [ops.HeadMatmul(x, tensors.experts(columns, rows, 3, fmt), out)]
    if out_size > rows:
        steps.insert(0, ops.Matmul(x, (ops.Projection(tensors.matrix(x.width, out.width, F32)),), out))
    program, tolerance = Program(tuple(steps), x, out), matmul_tolerance(name, fmt)
    assert_conforms_beyond_f16(name, program, tensors, tolerance, [1, 1e6, 1e-3])
