"""Every op, on every backend, against the NumPy reference."""

from dataclasses import replace

import numpy as np
import pytest
from layerline.engine.graph import ops
from layerline.engine.graph.batch import Batch, Chunk, Limits
from layerline.engine.graph.formats import (
    F16,
    F32,
    FORMATS,
    I2_S,
    ALL_FORMATS,
    Q4_0,
    Q4_K,
    Q6_K,
    Q8_0,
)
from layerline.engine.graph.program import Program
from layerline.engine.graph.rope import Rope
from layerline.engine.kv_cache.pages import CacheCopy, CacheGroup, pages_for
from layerline.engine.kv_cache.quantization import CODECS
from layerline.engine.units import round_up

from support.numbers import NATIVE_BACKENDS, VULKAN_NAME, RandomTensors, backend, prompt, squared_error

pytestmark = pytest.mark.parametrize("name", NATIVE_BACKENDS)
every_format = pytest.mark.parametrize("fmt", ALL_FORMATS, ids=lambda fmt: fmt.name)

FULL, WINDOW, STATE = CacheGroup
LIMITS = Limits(pages=96, context=1024, rows=200, sequences=40, states=6)
ROW_COUNTS = [1, 2, 7, 13, 33, 64, 65, 200, 3]

# Squared error relative to the signal.
F32_ROUNDING = 1e-11
F16_ROUNDING = 2e-6
INT8_ACTIVATIONS = 2e-4


def matmul_tolerance(name, *formats):
    if name == "cuda":
        return F16_ROUNDING
    dense = F16_ROUNDING if name == VULKAN_NAME else F32_ROUNDING
    return INT8_ACTIVATIONS if any(fmt.block_values > 1 for fmt in formats) else dense


def assert_conforms(name, program, tensors, batches, tolerance, spread=1.0, is_coarse=False):
    tested, reference = (backend(which).compile(program, tensors, LIMITS) for which in (name, "reference"))
    for step, batch in enumerate(batches):
        batch.check(LIMITS, vocabulary=1000)
        hidden = None
        if program.input:
            hidden = tensors.random.standard_normal((batch.rows, program.input.width), np.float32) * spread
        if is_coarse:  # exact in F16, and with many ties
            hidden = np.round(hidden * 16) / 16
        actual, expected = tested.run(batch, hidden), reference.run(batch, hidden)
        assert actual.shape == expected.shape
        for row in range(len(expected)):  # one wrong row must not hide among right ones
            assert squared_error(actual[row], expected[row]) < tolerance, f"step {step}, row {row} of {batch.rows}"
    tested.close()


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


def test_select_outputs(name):
    x, out = ops.Buffer("x", 50), ops.Buffer("out", 50, per_output=True)
    batches = [
        Batch.of([Chunk(index, [0] * count, 0, [index], outputs) for index, (count, outputs) in enumerate(shape)])
        for shape in ([(5, 1), (9, 0), (4, 3)], [(1, 0), (1, 1)], [(20, 0)])
    ]
    assert_conforms(name, Program((ops.SelectOutputs(x, out),), x, out), RandomTensors(), batches, F32_ROUNDING)


def interleaved_sequences(random):
    """Three sequences on shuffled pages and slots: ragged prefill and decode. Then a fork, and a slot used again."""
    free = random.permutation(LIMITS.pages).tolist()
    tables = [[free.pop() for _ in range(24)] for _ in range(3)]
    lengths = [0, 0, 0]
    for counts in ([1, 0, 0], [150, 33, 5], [190, 1, 1], [1, 1, 1], [200, 0, 0], [1, 0, 0], [2, 30, 17], [1, 1, 0]):
        yield Batch.of([Chunk(i, [0] * n, lengths[i], tables[i], state=5 - 2 * i) for i, n in enumerate(counts) if n])
        lengths = [length + count for length, count in zip(lengths, counts, strict=True)]
    fork = [tables[0][0], free.pop()]
    yield Batch.of(
        [Chunk(3, [0, 0], 45, fork, state=0)],
        [CacheCopy(FULL, tables[0][1], fork[1]), CacheCopy(STATE, 3, 2), CacheCopy(STATE, 2, 0)],
    )
    yield Batch.of([Chunk(4, [0, 0], 0, tables[2], state=5)])


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "rope", "normed"),
    [
        (9, 3, 64, Rope(64, 1e5, half_split=False), False),
        (4, 4, 16, Rope(16, 1e4, half_split=True, factor=4.0), False),
        (8, 2, 128, Rope(128, 1e6, half_split=True, factor=4.0, yarn_context=256), True),
        (20, 1, 80, Rope(32, 1e4, half_split=False), True),
        (2, 1, 256, Rope(64, 1e7, half_split=True), True),
    ],
)
def test_rope_cache_and_attention(name, heads, kv_heads, size, rope, normed):
    tensors, cache = RandomTensors(), ops.KvCache(0, kv_heads, size)
    qkv, out = ops.Buffer("qkv", (heads + 2 * kv_heads) * size), ops.Buffer("out", heads * size)
    norms = (tensors.vector(size), tensors.vector(size), 1e-6) if normed else ()
    steps = ops.RopeAndCache(qkv, heads, cache, rope, *norms), ops.Attention(qkv, heads, cache, 2 * size**-0.5, out)
    batches = interleaved_sequences(tensors.random)
    assert_conforms(name, Program(steps, qkv, out), tensors, batches, F16_ROUNDING)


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
        ops.Projection(tensors.matrix(64, 30, Q8_0), scale=tensors.floats(0.3, 0.5, 1)),
        ops.Projection(tensors.floats(-0.2, 0.2, 64)),
    )
    program = Program((ops.Matmul(x, projections, out),), x, out)
    assert_conforms(name, program, tensors, map(prompt, ROW_COUNTS), matmul_tolerance(name, Q8_0))


@pytest.mark.parametrize("activation", ops.Activation, ids=lambda activation: activation.name)
def test_gated_matmul_activations(name, activation):
    tensors, x, out = RandomTensors(), ops.Buffer("x", 64), ops.Buffer("out", 301)
    gate, up = (ops.Projection(tensors.matrix(64, 301, F16), scale=tensors.floats(1.5, 3, 1)) for _ in range(2))
    program = Program((ops.GatedMatmul(x, gate, up, out, activation),), x, out)
    assert_conforms(name, program, tensors, map(prompt, [1, 13, 70]), matmul_tolerance(name, F16))


def experts_program(
    tensors, formats, count, used, width=256, inner=256, has_shared=False, gains=(2, 3), activation=ops.Activation.SILU
):
    """Scores are the first columns of x, exactly, so that no rounding changes the routing."""
    x, scores = ops.Buffer("x", width), ops.Buffer("scores", count + has_shared)
    picker = tensors.add_stored(np.eye(scores.width, width, dtype=np.float32), F32, (width, scores.width))
    *gate_formats, down_format = formats
    gate_and_up = tuple(tensors.experts(width, 2 * inner // len(gate_formats), count, fmt) for fmt in gate_formats)
    normed, shared = ops.Buffer("normed", width), ops.Buffer("shared", width) if has_shared else None
    scratch = ops.Buffer("gated", used * inner), ops.Buffer("results", used * width)
    steps = [ops.Matmul(x, (ops.Projection(picker),), scores), ops.Norm(x, tensors.floats(*gains, width), 0.0, normed)]
    if shared:
        steps.append(ops.Matmul(normed, (ops.Projection(tensors.matrix(width, width, F16)),), shared))
    down = tensors.experts(inner, width, count, down_format)
    routes = ops.Buffer("routes", 2 * used + has_shared)
    steps.append(ops.Route(scores, used, routes, has_shared))
    steps.append(ops.ExpertFfn(normed, routes, gate_and_up, down, x, *scratch, shared, activation))
    return Program(tuple(steps), x, x)


@pytest.mark.parametrize(
    ("formats", "count", "used", "shape"),
    [
        ((F16, F16, F16), 8, 2, {"width": 96, "inner": 32}),
        ((F16, F16), 130, 8, {"width": 160, "inner": 64, "has_shared": True}),
        ((Q4_K, Q4_K, Q6_K), 5, 3, {"width": 512}),
        ((Q8_0, F16, Q4_0), 3, 3, {"width": 288, "inner": 96, "activation": ops.Activation.SQUARED_RELU}),
        ((Q8_0, Q8_0), 2, 1, {"inner": 1056, "activation": ops.Activation.GELU}),
        ((I2_S, FORMATS["IQ3_S"], I2_S), 4, 2, {}),
    ],
    ids=["dense", "fused and shared", "K-quants", "mixed", "few experts", "converted"],
)
def test_experts(name, formats, count, used, shape):
    tensors = RandomTensors()
    program = experts_program(tensors, formats, count, used, **shape)
    tolerance = 3 * matmul_tolerance(name, *formats)
    assert_conforms(name, program, tensors, map(prompt, [1, 2, 13, 200, 3]), tolerance, is_coarse=True)


@pytest.mark.parametrize(("count", "used", "gates_shared"), [(4, 4, False), (130, 8, True), (300, 16, True)])
def test_route(name, count, used, gates_shared):
    scores, routes = ops.Buffer("scores", count + gates_shared), ops.Buffer("routes", 2 * used + gates_shared)
    program = Program((ops.Route(scores, used, routes, gates_shared),), scores, routes)
    tested, reference = (backend(which).compile(program, RandomTensors(), LIMITS) for which in (name, "reference"))
    for rows in 1, 70:
        hidden = np.random.default_rng(rows).integers(-40, 40, (rows, scores.width)).astype(np.float32) / 8  # ties
        assert np.allclose(tested.run(prompt(rows), hidden), reference.run(prompt(rows), hidden), 0, 1e-5)
    tested.close()


def test_experts_let_nan_through_in_its_own_row(name):
    tensors, hidden = RandomTensors(), np.ones((2, 256), np.float32)
    hidden[1, 3] = np.nan
    result = backend(name).compile(experts_program(tensors, (Q8_0, Q8_0), 8, 2), tensors, LIMITS).run(prompt(2), hidden)
    assert np.isfinite(result[0]).all()
    assert np.isnan(result[1]).all()


@pytest.mark.parametrize("window", [1, 20, 32, 300])
def test_attention_in_a_window(name, window):
    tensors, cache = RandomTensors(), ops.KvCache(0, 2, 32)
    qkv, out = ops.Buffer("qkv", 256), ops.Buffer("out", 128)
    steps = ops.RopeAndCache(qkv, 4, cache, Rope(32, 1e4, True)), ops.Attention(qkv, 4, cache, 0.3, out, window)
    assert_conforms(name, Program(steps, qkv, out), tensors, interleaved_sequences(tensors.random), F16_ROUNDING)


@pytest.mark.parametrize("codec", ["f16", "q8_0"])
def test_layers_differ_in_their_heads_and_cache_groups_and_may_share_a_cache(name, codec):
    limits, tensors, x = replace(LIMITS, window_pages=7, host_window_pages=1), RandomTensors(), ops.Buffer("x", 128)
    local, full, unread = (
        ops.KvCache(0, 1, 32, CODECS[codec], group=WINDOW),
        ops.KvCache(1, 2, 64),
        ops.KvCache(2, 2, 64),
    )
    steps = []
    for heads, written, read, window in (4, local, local, 40), (2, full, full, 0), (6, unread, full, 0):
        qkv, out = (
            ops.Buffer("qkv", (heads + 2 * read.kv_heads) * read.head_size),
            ops.Buffer("out", heads * read.head_size),
        )
        steps += [
            ops.Matmul(x, (ops.Projection(tensors.matrix(128, qkv.width, F32)),), qkv),
            ops.RopeAndCache(qkv, heads, written, Rope(32, 1e4, True)),
            ops.Attention(qkv, heads, read, 0.2, out, window),
            ops.Matmul(out, (ops.Projection(tensors.matrix(out.width, 128, F32)),), x, accumulate=True),
        ]
    tested, reference = (
        backend(which).compile(Program(tuple(steps), x, x), tensors, limits) for which in (name, "reference")
    )
    position, ring = 0, [5, 1, 6, 0, 3]  # the window's pages are used again and again; a second text has pages 2 and 4
    for step, rows in enumerate([70, 1, 50, 33, 1, 80, 2]):
        pages = pages_for(position + rows)
        own = Chunk(0, [0] * rows, position, range(20, 20 + pages), window_pages=(ring * 2)[:pages])
        other = Chunk(1, [0] * 9, 9 * step, [7, 3], window_pages=[4 if step < 2 else 2, 4])
        batch = Batch.of([own, other], [CacheCopy(WINDOW, 4, 7), CacheCopy(WINDOW, 7, 2)] * (step == 2))
        batch.check(limits, 1)
        hidden, position = tensors.random.standard_normal((batch.rows, 128), np.float32), position + rows
        errors = map(squared_error, tested.run(batch, hidden), reference.run(batch, hidden))
        assert max(errors) < (1e-4 if CODECS[codec] else 5 * F16_ROUNDING)
    tested.close()


def test_gated_attention(name):
    tensors, cache = RandomTensors(), ops.KvCache(0, 1, 48)
    x, qkv, out = ops.Buffer("x", 8 * 48), ops.Buffer("qkv", 5 * 48), ops.Buffer("out", 3 * 48)
    steps = (
        ops.DropGates(x, 3, 48, qkv),
        ops.RopeAndCache(qkv, 3, cache, Rope(16, 1e4, True)),
        ops.Attention(qkv, 3, cache, 0.2, out),
        ops.GateHeads(x, 48, out),
    )
    assert_conforms(name, Program(steps, x, out), tensors, map(prompt, [1, 9, 70]), F16_ROUNDING)


@pytest.mark.parametrize(("key_heads", "value_heads", "size"), [(2, 6, 16), (1, 1, 80), (2, 4, 128)])
def test_delta_net(name, key_heads, value_heads, size):
    tensors, state = RandomTensors(), ops.RecurrentState(0, key_heads, value_heads, size)
    out, convolved = ops.Buffer("out", value_heads * size), ops.Buffer("convolved", state.channels)
    x = ops.Buffer("x", state.channels + out.width + 2 * value_heads)
    taps = tensors.floats(-1, 1, ops.CONVOLUTION_TAPS, state.channels)
    gates = tensors.floats(-0.3, -0.01, value_heads), tensors.floats(-1, 1, value_heads)
    program = Program((ops.DeltaNet(x, state, taps, *gates, tensors.vector(size), 1e-6, convolved, out),), x, out)
    assert_conforms(name, program, tensors, interleaved_sequences(tensors.random), 100 * F32_ROUNDING)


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


@pytest.mark.parametrize("gains", [(500, 900), (1e5, 2e5)], ids=["large inside", "large inputs"])
def test_experts_of_values_beyond_f16(name, gains):
    tensors = RandomTensors()
    program = experts_program(tensors, (Q8_0, Q8_0), 6, 2, width=96, inner=64, gains=gains)
    tolerance = 4 * matmul_tolerance(name, Q8_0)
    assert_conforms(name, program, tensors, map(prompt, [1, 13, 200, 64]), tolerance, is_coarse=True)


@pytest.mark.parametrize("codec", ["f16", "q8_0", "turbo:4"])
@pytest.mark.parametrize("head", [1, 2], ids=["key", "value"])
@pytest.mark.parametrize("rows", [1, 40])
def test_a_head_too_large_for_the_cache_is_reported_and_spoils_no_later_text(name, codec, head, rows):
    tensors, cache = RandomTensors(), ops.KvCache(0, 1, 32, CODECS[codec])
    qkv, out = ops.Buffer("qkv", 96), ops.Buffer("out", 32)
    steps = ops.RopeAndCache(qkv, 1, cache, Rope(32, 1e4, True)), ops.Attention(qkv, 1, cache, 1e-9, out)
    tested = backend(name).compile(Program(steps, qkv, out), tensors, LIMITS)
    hidden = tensors.random.standard_normal((rows, 3, 32), np.float32)
    hidden[-1, head] *= 1e9
    assert not np.isfinite(tested.run(prompt(rows), hidden.reshape(rows, -1))[-1]).all()
    assert np.isfinite(tested.run(prompt(33), tensors.random.standard_normal((33, 96), np.float32))).all()
    tested.close()
