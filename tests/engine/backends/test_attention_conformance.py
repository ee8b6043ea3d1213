"""Attention and the recurrent layers, on every backend, against the NumPy reference."""

from dataclasses import replace

import numpy as np
import pytest
from layerline.engine.graph import ops
from layerline.engine.graph.batch import Batch, Chunk
from layerline.engine.graph.formats import (
    F16,
    F32,
)
from layerline.engine.graph.program import Program
from layerline.engine.graph.rope import NO_ROPE, Rope
from layerline.engine.kv_cache.pages import CacheCopy, pages_for
from layerline.engine.kv_cache.quantization import CODECS

from support.conformance import (
    F16_ROUNDING,
    F32_ROUNDING,
    LIMITS,
    WINDOW,
    assert_conforms,
    interleaved_sequences,
)
from support.numbers import NATIVE_BACKENDS, RandomTensors, backend, prompt, squared_error

pytestmark = pytest.mark.parametrize("name", NATIVE_BACKENDS)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "rope", "normed"),
    [
        (9, 3, 64, Rope(64, 1e5, half_split=False), False),
        (4, 4, 16, Rope(16, 1e4, half_split=True, factor=4.0), False),
        (8, 2, 128, Rope(128, 1e6, half_split=True, factor=4.0, yarn_context=256), True),
        (20, 1, 80, Rope(32, 1e4, half_split=False), True),
        (2, 1, 256, Rope(64, 1e7, half_split=True), True),
        (8, 1, 512, Rope(512, 1e6, half_split=True), True),
        (2, 1, 32, NO_ROPE, False),
        (2, 2, 32, Rope(32, 1e4, half_split=False, temperature=0.1, original_context=50), False),
    ],
)
def test_rope_cache_and_attention(name, heads, kv_heads, size, rope, normed):
    tensors, cache = RandomTensors(), ops.KvCache(0, kv_heads, size)
    qkv, out = ops.Buffer("qkv", (heads + 2 * kv_heads) * size), ops.Buffer("out", heads * size)
    norms = (tensors.vector(size), tensors.vector(size), 1e-6) if normed else ()
    steps = ops.RopeAndCache(qkv, heads, cache, rope, *norms), ops.Attention(qkv, heads, cache, 2 * size**-0.5, out)
    batches = interleaved_sequences(tensors.random)
    assert_conforms(name, Program(steps, qkv, out), tensors, batches, F16_ROUNDING)


@pytest.mark.parametrize("window", [1, 20, 32, 300])
def test_attention_in_a_window(name, window):
    tensors, cache = RandomTensors(), ops.KvCache(0, 2, 32)
    qkv, out = ops.Buffer("qkv", 256), ops.Buffer("out", 128)
    steps = ops.RopeAndCache(qkv, 4, cache, Rope(32, 1e4, True)), ops.Attention(qkv, 4, cache, 0.3, out, window)
    assert_conforms(name, Program(steps, qkv, out), tensors, interleaved_sequences(tensors.random), F16_ROUNDING)


@pytest.mark.parametrize(
    ("heads", "size", "codec", "window", "ahead", "only_in_images"),
    [
        (2, 80, "f16", 0, ops.ALL_AHEAD, False),
        (6, 32, "f16", 41, 40, False),
        (4, 512, "f16", 20, ops.ALL_AHEAD, True),
        (4, 32, "turbo:4+qjl", 20, ops.ALL_AHEAD, True),
    ],
)
def test_attention_sees_ahead_and_turns_by_places(name, heads, size, codec, window, ahead, only_in_images):
    tensors, cache = RandomTensors(), ops.KvCache(0, 2, size, CODECS[codec])
    qkv, out = ops.Buffer("qkv", (heads + 4) * size), ops.Buffer("out", heads * size)
    rope = Rope(size - 8, 100.0, True, axes=tuple(pair % 3 for pair in range(size // 2 - 4)), repeats=2)
    attention = ops.Attention(
        qkv, heads, cache, size**-0.5, out, window, ahead=ahead, ahead_only_in_images=only_in_images
    )

    def marked(batch):
        places = tensors.random.integers(300, size=(batch.rows, 3), dtype=np.int32)
        return batch if batch.rows == 1 else replace(batch, token_types=1 - batch.row_sequences % 2, places=places)

    program, batches = (
        Program((ops.RopeAndCache(qkv, heads, cache, rope), attention), qkv, out),
        interleaved_sequences(tensors.random),
    )
    assert_conforms(name, program, tensors, map(marked, batches), 2e-2 if cache.codec else F16_ROUNDING)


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


@pytest.mark.parametrize("window", [0, 40])
def test_attention_with_sink_logits_and_normed_values(name, window):
    tensors, cache = RandomTensors(), ops.KvCache(0, 2, 64)
    qkv, out = ops.Buffer("qkv", 10 * 64), ops.Buffer("out", 6 * 64)
    steps = (
        ops.RopeAndCache(qkv, 6, cache, Rope(64, 1e4, True), epsilon=1e-6, norms_values=True),
        ops.Attention(qkv, 6, cache, 0.05, out, window, sink_logits=tensors.floats(-2, 6, 6)),
    )
    assert_conforms(
        name, Program(steps, qkv, out), tensors, interleaved_sequences(tensors.random), F16_ROUNDING, spread=2
    )


@pytest.mark.parametrize("codec", ["f16", "q8_0"])
def test_a_layer_with_queries_alone_reads_another_layers_cache(name, codec):
    tensors, cache, rope = RandomTensors(), ops.KvCache(0, 1, 32, CODECS[codec]), Rope(32, 1e4, True)
    qkv, queries, out = ops.Buffer("qkv", 5 * 32), ops.Buffer("queries", 3 * 32), ops.Buffer("out", 3 * 32)
    steps = (
        ops.Pointwise(ops.Function.COPY, qkv, queries, 32),
        ops.RopeAndCache(qkv, 3, cache, rope),
        ops.RopeAndCache(queries, 3, cache, rope),
        ops.Attention(queries, 3, cache, 0.1, out),
    )
    tolerance = 1e-4 if CODECS[codec] else F16_ROUNDING
    assert_conforms(name, Program(steps, qkv, out), tensors, interleaved_sequences(tensors.random), tolerance)


def latent_program(tensors, heads, latent, turned, norm_gain=1):
    cache, plain_size = ops.KvCache(0, 1, latent + turned, latent=latent), 32
    queries, compressed = (
        ops.Buffer("queries", heads * (plain_size + turned)),
        ops.Buffer("compressed", cache.head_size),
    )
    x, plain = ops.Buffer("x", queries.width + compressed.width), ops.Buffer("plain", heads * plain_size)
    absorbed, out = ops.Buffer("absorbed", heads * cache.head_size), ops.Buffer("out", heads * latent)
    rope, norm = Rope(turned, 1e4, False, 4.0, 64), tensors.floats(0.5 * norm_gain, 1.5 * norm_gain, latent)
    steps = (
        ops.Pointwise(ops.Function.COPY, x, queries),
        ops.Pointwise(ops.Function.COPY, x, compressed, queries.width),
        ops.RopeAndCacheLatent(queries, compressed, heads, cache, rope, norm, 1e-6, plain, absorbed),
        ops.HeadMatmul(plain, tensors.experts(plain_size, latent, heads, F16), absorbed),
        ops.Attention(absorbed, heads, cache, cache.head_size**-0.5, out),
    )
    return Program(steps, x, out)


@pytest.mark.parametrize(("heads", "latent", "turned"), [(3, 96, 32), (20, 512, 64)])
def test_latent_attention(name, heads, latent, turned):
    tensors = RandomTensors()
    program = latent_program(tensors, heads, latent, turned)
    assert_conforms(name, program, tensors, interleaved_sequences(tensors.random), F16_ROUNDING)


def test_a_latent_too_large_for_the_cache_is_reported_and_spoils_no_later_text(name):
    tensors = RandomTensors()
    program = latent_program(
        tensors, 1, 96, 32, norm_gain=14000
    )  # one value alone is then beyond F16, and even ones not
    tested, hidden = backend(name).compile(program, tensors, LIMITS), np.ones((40, program.input.width), np.float32)
    hidden[:, :64] = 0
    assert np.isfinite(tested.run(prompt(40), hidden)).all()
    hidden[-1, 70] = 1e4
    assert not np.isfinite(tested.run(prompt(40), hidden)[-1]).all()
    assert np.isfinite(tested.run(prompt(33), hidden[:33])).all()
    tested.close()


@pytest.mark.parametrize(("key_heads", "value_heads", "key_size", "value_size"), [(2, 6, 32, 16), (1, 3, 128, 80)])
def test_mamba(name, key_heads, value_heads, key_size, value_size):
    tensors, state = RandomTensors(), ops.RecurrentState(0, key_heads, value_heads, key_size, value_size)
    out, convolved = ops.Buffer("out", value_heads * value_size), ops.Buffer("convolved", state.channels)
    x = ops.Buffer("x", out.width + state.channels + value_heads)
    taps = tensors.floats(-1, 1, ops.CONVOLUTION_TAPS, state.channels), tensors.floats(-1, 1, state.channels)
    by_head = tensors.floats(-0.3, -0.01, value_heads), tensors.floats(-1, 1, value_heads), tensors.vector(value_heads)
    program = Program((ops.Mamba2(x, state, *taps, *by_head, convolved, out),), x, out)
    assert_conforms(name, program, tensors, interleaved_sequences(tensors.random), 100 * F32_ROUNDING)


@pytest.mark.parametrize(
    ("key_heads", "value_heads", "size", "is_grouped"),
    [(2, 6, 16, False), (1, 1, 80, False), (2, 4, 128, False), (2, 6, 16, True)],
)
def test_delta_net(name, key_heads, value_heads, size, is_grouped):
    tensors, state = RandomTensors(), ops.RecurrentState(0, key_heads, value_heads, size, size)
    out, convolved = ops.Buffer("out", value_heads * size), ops.Buffer("convolved", state.channels)
    x = ops.Buffer("x", state.channels + out.width + 2 * value_heads)
    taps = tensors.floats(-1, 1, ops.CONVOLUTION_TAPS, state.channels)
    gates = tensors.floats(-0.3, -0.01, value_heads), tensors.floats(-1, 1, value_heads)
    program = Program(
        (ops.DeltaNet(x, state, taps, *gates, tensors.vector(size), 1e-6, convolved, out, is_grouped),), x, out
    )
    assert_conforms(name, program, tensors, interleaved_sequences(tensors.random), 100 * F32_ROUNDING)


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


def test_delta_net_with_a_decay_for_each_key(name):
    tensors, state = RandomTensors(), ops.RecurrentState(0, 3, 3, 48, 48)
    out, kept, convolved = (ops.Buffer(*named) for named in (("out", 144), ("kept", 144), ("convolved", 3 * 144)))
    x, taps = ops.Buffer("x", 4 * 144 + 3), tuple(tensors.floats(-1, 1, ops.CONVOLUTION_TAPS, 144) for _ in range(3))
    steps = (
        ops.Pointwise(ops.Function.COPY, x, kept, 100),
        ops.KeyDecay(kept, tensors.floats(-2, -0.5, 3), tensors.floats(-4, 0, 144), -5.0),
        ops.DeltaNet(x, state, taps, None, None, tensors.vector(48), 1e-6, convolved, out, False, True, kept),
    )
    assert_conforms(name, Program(steps, x, out), tensors, interleaved_sequences(tensors.random), 100 * F32_ROUNDING)
