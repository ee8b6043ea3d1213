"""Compressed caches, sinks, pages in host memory and adapters' ops, on every backend, against the NumPy reference."""

import numpy as np
import pytest
from layerline.engine.graph import ops
from layerline.engine.graph.batch import Batch, Chunk, Limits
from layerline.engine.graph.formats import F32
from layerline.engine.graph.program import Program
from layerline.engine.graph.rope import Rope
from layerline.engine.kv_cache.pages import CacheCopy, CacheGroup, pages_for
from layerline.engine.kv_cache.quantization import CODECS, rotation
from layerline.engine.kv_cache.streaming import ENDLESS, Sinks

from support.numbers import CPU_BACKENDS, CUDA, NATIVE_BACKENDS, RandomTensors, backend, squared_error

every_backend = pytest.mark.parametrize("name", NATIVE_BACKENDS)
F16_ROUNDING = 4e-6
HEADS = 3


def attention_program(size, codec=None, sinks=None, kv_heads=1):
    cache, out = ops.KvCache(0, kv_heads, size, CODECS[codec or "f16"], sinks), ops.Buffer("out", HEADS * size)
    qkv, sink_queries = ops.Buffer("qkv", (HEADS + 2 * kv_heads) * size), sinks and ops.Buffer("sinks", out.width)
    steps = (
        ops.RopeAndCache(qkv, HEADS, cache, Rope(size, 1e4, True), sink_queries=sink_queries),
        ops.Attention(qkv, HEADS, cache, size**-0.5, out, sinks.window if sinks else 0, sink_queries),
    )
    return Program(steps, qkv, out)


def results(name, program, counts, threads=2, seed=0):
    """Of one sequence, on pages in reverse order."""
    sinks, length = program.caches[0].sinks, sum(counts)
    context = sinks.cache_tokens if sinks else length
    limits, pages = Limits(pages_for(context), context, max(counts)), range(pages_for(context))[::-1]
    hidden = np.random.default_rng(seed).standard_normal((length, program.input.width), np.float32)
    executable, rows, position = backend(name, threads).compile(program, RandomTensors(), limits), [], 0
    for count in counts:
        batch = Batch.of([Chunk(0, [0] * count, position, pages[: pages_for(position + count)])])
        batch.check(limits, 1, ring_reach=ENDLESS if sinks else 0)
        rows.append(executable.run(batch, hidden[position : position + count]).copy())
        position += count
    executable.close()
    return np.concatenate(rows)


def row_errors(name, program, counts):
    pairs = zip(results(name, program, counts), results("reference", program, counts), strict=True)
    return np.array([squared_error(*pair) for pair in pairs])


@every_backend
@pytest.mark.parametrize(
    ("codec", "size"), [*((codec, 64) for codec in list(CODECS)[1:]), ("turbo:3", 96), ("q4_0", 128), ("turbo:4", 256)]
)
def test_compressed_caches(name, codec, size):
    # Rounding may tip a rare vector to other codes, which every later row then feels a little.
    errors = row_errors(name, attention_program(size, codec, kv_heads=3 if size == 96 else 1), [1, 40, 1, 230, 1, 3])
    assert np.median(errors) < 1e-4
    assert errors.max() < 1e-2


@pytest.mark.parametrize("name", [*CPU_BACKENDS, CUDA])  # Vulkan leaves these to the CPU
@pytest.mark.parametrize(("codec", "sinks"), [("q8_0", None), ("turbo:4+qjl", None), (None, Sinks(4, 28))])
def test_the_widest_heads_may_be_compressed_or_have_sinks(name, codec, sinks):
    errors = row_errors(name, attention_program(512, codec, sinks), [1, 40, 1, 70, 1, 3])
    assert np.median(errors) < 1e-4
    assert errors.max() < 1e-2


@pytest.mark.parametrize(
    ("codec", "bits", "bound"),
    [
        ("q8_0", 8.5, 4e-5),
        ("q4_0", 4.5, 0.008),
        ("turbo:4", 4.125, 0.0095),
        ("turbo:3", 3.125, 0.036),
        ("turbo:2", 2.125, 0.135),
    ],
)
def test_a_codec_is_as_small_and_as_close_as_theory_says(codec, bits, bound):
    """Even with outliers, which the rotation spreads."""
    vectors = np.random.default_rng(0).standard_normal((500, 128), np.float32)
    vectors[:, 5] *= 10
    assert CODECS[codec].head_bytes(128) * 8 == bits * 2 * 32 * 128
    assert bound / 3 < squared_error(CODECS[codec].rounded(vectors, vectors)[0], vectors) < bound


@pytest.mark.parametrize("size", [32, 96, 256])
def test_the_rotations_are_orthogonal_and_differ(size):
    assert np.allclose(rotation(size, 0) @ rotation(size, 0).T, np.eye(size), atol=1e-6)
    assert np.abs(rotation(size, 0).T @ rotation(size, 1)).max() < 0.7


@every_backend
@pytest.mark.parametrize(
    ("sinks", "codec"), [(Sinks(4, 28), None), (Sinks(70, 300), None), (Sinks(32, 50), "turbo:4+qjl")]
)
def test_sinks_go_round_their_ring(name, sinks, codec):
    errors = row_errors(name, attention_program(32, codec, sinks), [2, 1, 90, 512, 1, 33, 400, 1, 1])
    assert (np.percentile(errors, 80) if codec else errors.max()) < F16_ROUNDING


def test_sinks_equal_full_attention_over_what_the_cache_holds():
    """The definition: keys are turned by their places in the cache, not in the text."""
    sinks, length = Sinks(4, 28), 700
    streamed = results("reference", attention_program(32, sinks=sinks), [350, 350])[-1]
    program = attention_program(32)
    kept = np.random.default_rng(0).standard_normal((length, program.input.width), np.float32)[np.r_[:4, -28:0]]
    executable = backend("reference").compile(program, RandomTensors(), Limits(1, 32))
    assert squared_error(streamed, executable.run(Batch.of([Chunk(0, [0] * 32, 0, [0])]), kept)[-1]) < F16_ROUNDING


@pytest.mark.parametrize("name", CPU_BACKENDS)
@pytest.mark.parametrize(("codec", "sinks"), [("q4_0", None), ("turbo:3+qjl", Sinks(40, 100)), (None, Sinks(4, 300))])
def test_the_cpu_stays_bit_identical_for_any_chunking(name, codec, sinks):
    program = attention_program(64, codec, sinks)
    assert results(name, program, [500, 500], 1).tobytes() == results(name, program, [1, 2, 37] * 25, 3).tobytes()


@pytest.mark.parametrize("name", ["reference", *NATIVE_BACKENDS])
@pytest.mark.parametrize("codec", [None, "turbo:3"])
def test_pages_come_back_from_host_memory(name, codec):
    program, limits = attention_program(32, codec), Limits(pages=2, context=64, host_pages=3)
    hidden = np.random.default_rng(0).standard_normal((81, program.input.width), np.float32)
    executable = backend(name).compile(program, RandomTensors(), limits)

    def run(rows, position, pages, copies=()):
        batch = Batch.of(
            [Chunk(0, [0] * len(rows), position, pages)], [CacheCopy(CacheGroup.FULL, *ends) for ends in copies]
        )
        batch.check(limits, 1)
        return executable.run(batch, rows).copy()

    run(hidden[:40], 0, [0, 1])
    expected = run(hidden[40:41], 40, [0, 1])
    run(hidden[41:], 0, [0, 1], [(0, 4), (1, 2)])
    assert not np.array_equal(run(hidden[40:41], 40, [0, 1]), expected)
    assert np.array_equal(run(hidden[40:41], 40, [1, 0], [(4, 1), (2, 0)]), expected)


@every_backend
@pytest.mark.parametrize("per_output", [False, True])
def test_rows_keep_their_own_ranks_and_are_gated(name, per_output):
    tensors, x, both = RandomTensors(), ops.Buffer("x", 300), ops.Buffer("both", 300, per_output)
    owners = tensors.add_stored(tensors.random.integers(1, 3, 300).astype(np.float32), F32, (300,))
    out = ops.Buffer("out", 150, per_output)
    first = ops.SelectOutputs(x, both) if per_output else ops.Norm(x, tensors.vector(300), 0.0, both)
    program = Program((first, ops.KeepOwnRanks(owners, both), ops.Gate(both, out, ops.Activation.GELU)), x, out)
    tested, reference = (backend(which).compile(program, tensors, Limits(4, 32)) for which in (name, "reference"))
    for adapters in [2, 0, 1], [0, 0, 0]:
        batch = Batch.of([Chunk(i, [0] * 5, 0, [i], 2, adapter=adapter) for i, adapter in enumerate(adapters)])
        hidden = tensors.random.standard_normal((batch.rows, 300), np.float32)
        expected = reference.run(batch, hidden)
        assert expected.any() == any(adapters)
        assert np.allclose(tested.run(batch, hidden), expected, atol=1e-5)
