"""A token's logits do not depend on how the work was cut up."""

import fnmatch
import gc
from dataclasses import replace
from importlib import import_module
from itertools import pairwise

import numpy as np
import pytest
from layerline.engine.files.synthetic.model import write_synthetic
from layerline.engine.graph import ops
from layerline.engine.graph.batch import Batch, Chunk, Limits
from layerline.engine.graph.formats import ALL_FORMATS, FORMATS
from layerline.engine.graph.program import Program
from layerline.engine.loaded_model import LoadedModel
from layerline.engine.runtime.offload import OffloadingBackend
from layerline.engine.runtime.stage import Stage

from conftest import TINY, TINY_EXPERTS, TINY_HYBRID
from support.numbers import CPU_BACKENDS, CUDA, NATIVE_BACKENDS, RandomTensors, backend, needs_cuda, squared_error

LIMITS = Limits(pages=48, context=512, rows=192, sequences=192, states=3)
PROMPTS = [np.random.default_rng(length).integers(TINY.vocabulary, size=length).tolist() for length in (300, 41, 77)]
WHOLE_MODEL_TOLERANCE = 2e-3  # squared error of the logits, relative to their size
MODELS = {
    **{name: (TINY, FORMATS[name]) for name in ("Q8_0", "Q4_0", "F16")},
    "hybrid": (TINY_HYBRID, FORMATS["F16"]),
    "experts": (TINY_EXPERTS, FORMATS["F16"]),  # quantized activations would tip near-ties between experts
}


@pytest.fixture(scope="module", params=MODELS)
def model(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "model.gguf"
    write_synthetic(path, *MODELS[request.param])
    return LoadedModel(path)


def all_logits(model, backends, cuts=(), next_counts=None):
    """Feeds every prompt through the stages. `next_counts` gives each prompt's share of the next step."""
    ranges = [range(*ends) for ends in pairwise([0, *cuts, TINY.layers])]
    stages = [Stage(model.family, *where, model.file, LIMITS) for where in zip(ranges, backends, strict=True)]
    logits = [[] for _ in PROMPTS]
    while any(len(rows) < len(prompt) for rows, prompt in zip(logits, PROMPTS, strict=True)):
        chunks = []
        for index, count in enumerate(next_counts() if next_counts else (100, 41, 50)):
            start = len(logits[index])
            if tokens := PROMPTS[index][start : start + count]:
                chunks.append(Chunk(index, tokens, start, range(16 * index, 16 * index + 16), len(tokens), index))
        if chunks:
            batch, values = Batch.of(chunks), None
            for stage in stages:
                values = stage.forward(batch, values)
            for index, row in zip(batch.sequences.repeat(batch.outputs), values.copy(), strict=True):
                logits[index].append(row)
    return np.concatenate(logits)


@pytest.mark.parametrize("name", CPU_BACKENDS)
def test_cpu_logits_are_bit_identical_for_any_split_batch_and_threads(model, name):
    assert_bit_identical(model, name)


@pytest.mark.parametrize("name", CPU_BACKENDS)
def test_so_are_those_of_quantized_experts_and_of_a_sliding_window(name, tmp_path):
    write_synthetic(tmp_path / "model.gguf", replace(TINY_HYBRID, experts=(10, 3)), FORMATS["Q8_0"])
    model = LoadedModel(tmp_path / "model.gguf")
    model.family.window, model.family.local_layers = 30, [True] * TINY.layers
    assert_bit_identical(model, name)


def assert_bit_identical(model, name):
    expected = all_logits(model, [backend(name, 1)]).tobytes()
    random = np.random.default_rng(7)
    for threads, cuts, next_counts in [
        ([2], [], lambda: (1, 1, 1)),
        ([3, 1], [2], lambda: random.integers(0, 9, 3)),
        ([5, 2, 1], [1, 5], lambda: random.integers(0, 64, 3)),
    ]:
        assert all_logits(model, [backend(name, count) for count in threads], cuts, next_counts).tobytes() == expected


@pytest.mark.parametrize("name", CPU_BACKENDS)
@pytest.mark.parametrize("fmt", ALL_FORMATS, ids=lambda fmt: fmt.name)
def test_cpu_products_are_bit_identical_for_any_batch_and_threads(name, fmt):
    tensors, x, out = RandomTensors(), ops.Buffer("x", 768), ops.Buffer("out", 150)
    program = Program((ops.Matmul(x, (ops.Projection(tensors.matrix(768, 150, fmt)),), out),), x, out)
    hidden = tensors.random.standard_normal((130, 768), np.float32)

    def products(threads, ends):
        executable = backend(name, threads).compile(program, tensors, LIMITS)
        return b"".join(
            executable.run(Batch.of([Chunk(0, [0] * len(part), 0, range(5))]), part).tobytes()
            for part in np.split(hidden, ends)
        )

    assert products(3, np.cumsum(range(1, 8))) == products(1, range(1, len(hidden)))


@pytest.mark.parametrize("name", NATIVE_BACKENDS)
@pytest.mark.parametrize("counts", [(100, 41, 50), (1, 1, 1), (20, 9, 3)])
def test_whole_model_agrees_with_the_reference(model, name, counts):
    actual = all_logits(model, [backend(name)], next_counts=lambda: counts)
    assert squared_error(actual, all_logits(model, [backend("reference")])) < WHOLE_MODEL_TOLERANCE


@needs_cuda
@pytest.mark.parametrize("counts", [(100, 41, 50), (1, 1, 1)])
def test_cuda_split_equals_unsplit_for_identical_batches(model, counts):
    split = all_logits(model, [backend("cuda")] * 3, [2, 3], lambda: counts)
    assert split.tobytes() == all_logits(model, [backend("cuda")], [], lambda: counts).tobytes()


@needs_cuda
def test_a_cuda_stage_and_a_cpu_stage_agree_with_the_reference(model):
    mixed = all_logits(model, [backend("cuda"), backend("cpu")], [3])
    assert squared_error(mixed, all_logits(model, [backend("reference")])) < WHOLE_MODEL_TOLERANCE


@pytest.mark.parametrize("pattern", ["*.ffn_up.*", "*attn*", "token_embd*", "output*", "*"])
@pytest.mark.parametrize("name", ["cpu", CUDA])
def test_overrides_change_where_blocks_run_and_not_what_they_give(tiny_model, name, pattern):
    model, offloaded = LoadedModel(tiny_model), set()

    class Watched(type(backend("cpu"))):
        def compile(self, program, *arguments):
            offloaded.update(tensor.name for tensor in program.tensors)
            return super().compile(program, *arguments)

    mixed = OffloadingBackend(backend(name), lambda: Watched(backend("cpu").device, 2), ((pattern, "cpu"),))
    actual, expected = all_logits(model, [mixed] * 2, [4]), all_logits(model, [backend("cpu")])
    assert squared_error(actual, expected) <= (0 if name == "cpu" else WHOLE_MODEL_TOLERANCE)
    assert offloaded >= set(fnmatch.filter(model.file.header.tensors, pattern))
    assert (len(offloaded) == len(model.file.header.tensors)) == (pattern == "*")


@pytest.mark.parametrize("declined", [ops.GatedMatmul, ops.Attention, ops.Embed])
def test_an_op_that_a_backend_declines_runs_on_the_cpu(tiny_model, declined):
    class Picky(type(backend("cpu"))):
        def supports(self, op):
            return not isinstance(op, declined)

        def compile(self, program, *arguments):
            assert all(map(self.supports, program.ops))
            return super().compile(program, *arguments)

    model, mixed = LoadedModel(tiny_model), OffloadingBackend(Picky(backend("cpu").device, 1), lambda: backend("cpu"))
    assert all_logits(model, [mixed] * 2, [4]).tobytes() == all_logits(model, [backend("cpu")]).tobytes()
    assert declined.__name__ in mixed.describe_fallback(model.family.program(range(4)))


@needs_cuda
def test_a_closed_cuda_stage_gives_its_memory_back_at_once(model):
    pool = import_module("cupy").get_default_memory_pool()
    gc.collect()
    gc.disable()
    try:
        before = pool.used_bytes()
        stage = Stage(model.family, range(TINY.layers), backend("cuda"), model.file, LIMITS)
        stage.forward(Batch.of([Chunk(0, PROMPTS[0][:100], 0, range(4), 1, 0)]))
        assert pool.used_bytes() > before
        stage.close()
        assert pool.used_bytes() == before
    finally:
        gc.enable()
