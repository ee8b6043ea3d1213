"""What is particular to Vulkan. The conformance suite covers its ops, with the device's default tuning."""

import shutil
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
from layerline.engine.backends import detect
from layerline.engine.backends.trial import time_backend
from layerline.engine.backends.vulkan import spirv
from layerline.engine.backends.vulkan.tuning import FAST_PATHS, Tuning
from layerline.engine.errors import BackendError
from layerline.engine.graph import ops
from layerline.engine.graph.batch import Batch, Chunk, Limits
from layerline.engine.graph.formats import F32, Q4_K, Q8_0
from layerline.engine.graph.program import Program
from layerline.engine.graph.rope import Rope
from layerline.engine.kv_cache.pages import CacheCopy, CacheGroup
from layerline.engine.loaded_model import LoadedModel
from layerline.engine.runtime.stage import Stage

from conftest import TINY_HYBRID
from support.numbers import VULKAN_NAME, RandomTensors, backend, needs_vulkan, squared_error

LIMITS = Limits(pages=24, context=384, rows=160, sequences=160, states=2)
STEPS = [(140, 11), (1, 1), (1, 0), (3, 2)]  # each of two sequences' rows
TOKENS = np.random.default_rng(0).integers(TINY_HYBRID.vocabulary, size=200).tolist()
TOLERANCE = 2e-3  # squared error of the logits, relative to their size


@pytest.fixture(scope="module")
def model(every_layer_model):
    return LoadedModel(every_layer_model)


def tuned(base=None, **changes):
    from layerline.engine.backends.vulkan.backend import open_vulkan

    usual = backend(VULKAN_NAME)
    return open_vulkan(usual.device, replace(base or usual.gpu.tuning, validate=usual.gpu.tuning.validate, **changes))


def all_logits(model, tested, cuts=()):
    ranges = [range(*ends) for ends in pairwise([0, *cuts, model.family.layers])]
    stages = [Stage(model.family, layers, tested, model.file, LIMITS) for layers in ranges]
    logits, lengths = [], [0, 0]
    for counts in STEPS:
        chunks = [
            Chunk(index, TOKENS[length : length + count], length, range(index, 24, 2), count, index)
            for index, (length, count) in enumerate(zip(lengths, counts, strict=True))
            if count
        ]
        batch, values, lengths = Batch.of(chunks), None, np.add(lengths, counts).tolist()
        for stage in stages:
            values = stage.forward(batch, values)
        logits.append(values.copy())
    for stage in stages:
        stage.close()
    return logits


def assert_agrees(model, tested):
    for actual, expected in zip(all_logits(model, tested), all_logits(model, backend("reference")), strict=True):
        assert squared_error(actual, expected) < TOLERANCE


def one_product(tested):
    tensors, x, out = RandomTensors(), ops.Buffer("x", 256), ops.Buffer("out", 64)
    program = Program((ops.Matmul(x, (ops.Projection(tensors.matrix(256, 64, Q8_0)),), out),), x, out)
    executable = tested.compile(program, tensors, LIMITS)
    return executable, lambda: executable.run(Batch.of([Chunk(0, [0], 0, [0])]), np.ones((1, 256), np.float32))


def test_the_shipped_modules_are_those_of_the_sources(tmp_path, monkeypatch):
    assert not spirv.is_stale(), "run `make shaders`, and commit the result"
    monkeypatch.setattr(spirv, "SOURCES", shutil.copytree(spirv.SOURCES, tmp_path / "shaders"))
    with (spirv.SOURCES / "common.glsl").open("a") as source:
        source.write("const uint NEW = 1;\n")
    assert spirv.is_stale()


@pytest.mark.parametrize(
    ("text", "phrase"),
    [
        ("blok_rows=64", "use one of"),
        ("block_rows=48", "a power of two from 32"),
        ("validate", "use 0 or 1"),
        ("validate=01", "use 0 or 1"),
    ],
)
def test_a_bad_setting_is_explained(monkeypatch, text, phrase):
    monkeypatch.setenv("VULKAN_TUNING", "subgroups=0, block_rows=64")
    assert Tuning().overridden() == Tuning(subgroups=False, block_rows=64)
    monkeypatch.setenv("VULKAN_TUNING", text)
    with pytest.raises(BackendError, match=phrase):
        Tuning().overridden()


@needs_vulkan
def test_no_fast_path_failed_its_self_test():
    from layerline.engine.backends.vulkan.gpu import supported

    gpu = backend(VULKAN_NAME).gpu
    offered = supported(Tuning().overridden(), gpu.hardware)
    assert [getattr(gpu.tuning, name) for name in FAST_PATHS] == [getattr(offered, name) for name in FAST_PATHS]


@needs_vulkan
def test_the_plain_path_agrees_with_the_reference(model):
    assert_agrees(model, tuned(**dict.fromkeys(FAST_PATHS, False)))


@needs_vulkan
def test_the_tile_sizes_of_real_gpus_agree_with_the_reference(model):
    tested = tuned(Tuning(), attention_head_limit=32)
    assert tested.gpu.tuning.cooperative_matrices == backend(VULKAN_NAME).gpu.tuning.cooperative_matrices
    assert tested.gpu.tuning.integer_dot == backend(VULKAN_NAME).gpu.tuning.integer_dot
    assert_agrees(model, tested)


@needs_vulkan
def test_split_equals_unsplit_for_identical_batches(model):
    split, whole = (np.vstack(all_logits(model, backend(VULKAN_NAME), cuts)) for cuts in ([1, 3], []))
    assert split.tobytes() == whole.tobytes()


@needs_vulkan
def test_small_allocations_and_short_submits_change_nothing(model, monkeypatch):
    from layerline.engine.backends.vulkan import executable

    tested, submits = tuned(allocation_kib=64), []
    run = tested.gpu.run
    monkeypatch.setattr(tested.gpu, "run", lambda *arguments: submits.append(1) or run(*arguments))
    stage = Stage(model.family, range(model.family.layers), tested, model.file, LIMITS)

    def submits_of_a_step():
        submits.clear()
        stage.forward(
            Batch.of([Chunk(0, TOKENS[:100], 0, range(4), state=0)], copies=[CacheCopy(CacheGroup.FULL, 5, 6)])
        )
        return len(submits)

    assert submits_of_a_step() == 1
    monkeypatch.setattr(executable.VulkanExecutable, "_least_speed", lambda _: 1e6)
    assert submits_of_a_step() > 4
    stage.close()
    actual = np.vstack(all_logits(model, tested))
    monkeypatch.undo()
    assert actual.tobytes() == np.vstack(all_logits(model, backend(VULKAN_NAME))).tobytes()


@needs_vulkan
def test_a_matrix_over_several_uploads_and_a_cache_beyond_the_least_buffer_range(monkeypatch):
    monkeypatch.setattr("layerline.engine.backends.vulkan.weights._UPLOAD_BYTES", 5000)
    tensors, cache = RandomTensors(), ops.KvCache(0, 1, 32)
    x, qkv, out = ops.Buffer("x", 256), ops.Buffer("qkv", 96), ops.Buffer("out", 32)
    steps = (
        ops.Matmul(x, (ops.Projection(tensors.matrix(256, 96, Q4_K)),), qkv),
        ops.RopeAndCache(qkv, 1, cache, Rope(32, 1e4, True)),
        ops.Attention(qkv, 1, cache, 0.2, out),
    )
    limits = Limits(pages=(130 << 20) // cache.page_bytes, context=64)
    batch = Batch.of([Chunk(0, [0] * 40, 0, [limits.pages - 1, 0])])
    hidden = tensors.random.standard_normal((40, 256), np.float32)
    expected = backend("reference").compile(Program(steps, x, out), tensors, limits).run(batch, hidden)
    with closing(backend(VULKAN_NAME).compile(Program(steps, x, out), tensors, limits)) as tested:
        assert squared_error(tested.run(batch, hidden), expected) < 1e-4


@needs_vulkan
@pytest.mark.parametrize("per_output", [False, True])
def test_rows_keep_their_own_adapters_ranks_and_are_gated(per_output):
    tensors, x, both = RandomTensors(), ops.Buffer("x", 62), ops.Buffer("both", 62, per_output)
    owners = tensors.add_stored(tensors.random.integers(1, 3, 62).astype(np.float32), F32, (62,))
    first = ops.SelectOutputs(x, both) if per_output else ops.Norm(x, tensors.vector(62), 0.0, both)
    gate = ops.Gate(both, ops.Buffer("out", 31, per_output), ops.Activation.SILU)
    program = Program((first, ops.KeepOwnRanks(owners, both), gate), x, gate.out)
    batch = Batch.of([Chunk(index, [0] * 4, 0, [index], 2, adapter=one) for index, one in enumerate([2, 0, 1])])
    hidden = tensors.random.standard_normal((batch.rows, 62), np.float32)
    actual, expected = (
        backend(name).compile(program, tensors, LIMITS).run(batch, hidden) for name in (VULKAN_NAME, "reference")
    )
    assert squared_error(actual, expected) < 1e-11


@needs_vulkan
def test_a_fast_path_that_computes_wrongly_is_done_without(monkeypatch, caplog):
    from layerline.engine.backends.vulkan import gpu

    usual = backend(VULKAN_NAME).gpu.tuning
    if not usual.integer_dot:
        pytest.skip("the device has no integer dot product")
    monkeypatch.setattr(gpu, "read_module", lambda name: spirv.read_module(name.removesuffix(".integer_dot")))
    assert tuned().gpu.tuning == replace(usual, integer_dot=False)
    assert "runs without integer_dot" in caplog.text


@needs_vulkan
def test_the_memory_budget_is_kept(monkeypatch):
    tested = backend(VULKAN_NAME)
    full = [heap._replace(budget=1000) for heap in tested.gpu.hardware.heaps()]
    monkeypatch.setattr(tested.gpu.hardware, "heaps", lambda: full)
    with pytest.raises(BackendError, match="out of memory"):
        one_product(tested)


@needs_vulkan
@pytest.mark.parametrize("budget", [1000, None], ids=["by its budget", "by the driver's error"])
def test_when_a_heap_is_full_the_next_is_taken(monkeypatch, budget):
    from layerline.engine.backends.vulkan.api import vk

    hardware, allocate, refused = backend(VULKAN_NAME).gpu.hardware, vk.vkAllocateMemory, []
    real, kinds = hardware.heaps()[0], hardware.memory_types
    # The first heap is made up. Its memory types come after the real ones.
    added = [SimpleNamespace(propertyFlags=vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, heapIndex=99)]
    monkeypatch.setattr(hardware, "memory_types", kinds + added)
    monkeypatch.setattr(hardware, "heaps", lambda: [real._replace(number=99, budget=budget), real])

    def requirements(*arguments, ask=vk.vkGetBufferMemoryRequirements):
        needs = ask(*arguments)
        return SimpleNamespace(size=needs.size, memoryTypeBits=needs.memoryTypeBits | 1 << len(kinds))

    def refusing(device, settings, allocator):
        if settings.memoryTypeIndex == len(kinds):
            refused.append(settings.allocationSize)
            raise vk.VkErrorOutOfDeviceMemory
        return allocate(device, settings, allocator)

    monkeypatch.setattr(vk, "vkGetBufferMemoryRequirements", requirements)
    monkeypatch.setattr(vk, "vkAllocateMemory", refusing)
    (executable, step), (_, expected) = one_product(backend(VULKAN_NAME)), one_product(backend("reference"))
    with closing(executable):
        assert squared_error(step(), expected()) < 1e-3
    assert bool(refused) == (budget is None)


@needs_vulkan
@pytest.mark.parametrize("shape", [(16, 8, 16), (16, 8, 8), (8, 16, 16), (8, 8, 16)], ids=str)
def test_cooperative_matrices_need_not_be_square(model, shape):
    """NVIDIA's cards have the first two shapes, and Intel's the others."""
    from layerline.engine.backends.vulkan.backend import VulkanBackend
    from layerline.engine.backends.vulkan.fragments import Fragment
    from layerline.engine.backends.vulkan.gpu import Gpu
    from layerline.engine.backends.vulkan.hardware import find_hardware

    usual = backend(VULKAN_NAME)
    # lavapipe lists only 8x8x8, but makes up any multiple of it, which the validation layer would refuse.
    hardware = find_hardware(usual.gpu.tuning.validate and not usual.device.is_software)[usual.device.index]
    if not (shape in hardware.fragments or (hardware.fragments and hardware.is_software)):
        pytest.skip("the device lacks that shape")
    hardware.fragments = [Fragment(*shape)]
    gpu = Gpu(hardware, replace(usual.gpu.tuning, attention_head_limit=32))
    assert_agrees(model, VulkanBackend(usual.device, gpu))
    used = {kernel.shader for kernel in gpu._pipelines}
    assert "matmul_cooperative" in used
    assert ("attend_cooperative" in used) == (hardware.subgroup_size >= shape[0])  # a query needs a thread


@needs_vulkan
def test_a_fast_path_is_timed_unless_a_setting_decides_and_can_be_left_out(monkeypatch):
    usual = backend(VULKAN_NAME)
    monkeypatch.setenv("VULKAN_TUNING", "subgroups=1")
    device = detect._probe(VULKAN_NAME, [VULKAN_NAME])[usual.device.index]
    assert device.fast_paths == tuple(path for path in FAST_PATHS[1:] if getattr(usual.gpu.tuning, path))
    assert device.driver
    plain = detect._open(replace(device, left_out=device.fast_paths), 1)
    assert not any(getattr(plain.gpu.tuning, path) for path in device.fast_paths)
    assert min(time_backend(plain, width=256)) > 0


@needs_vulkan
@pytest.mark.parametrize(("result", "phrase"), [("VK_ERROR_DEVICE_LOST", "was lost"), ("VK_TIMEOUT", "did not answer")])
def test_a_lost_or_hung_device_fails_every_later_call(monkeypatch, result, phrase):
    from layerline.engine.backends.vulkan.api import vk

    tested = tuned()
    executable, step = one_product(tested)
    wait = tested.gpu._wait
    with monkeypatch.context() as patch:
        patch.setattr(tested.gpu, "_wait", lambda *arguments: wait(*arguments) or getattr(vk, result))
        with pytest.raises(BackendError, match=phrase):
            step()
    for call in (step, lambda: one_product(tested)):
        with pytest.raises(BackendError, match=phrase):
            call()
    executable.close()


@needs_vulkan
def test_what_the_validation_layer_reports_is_an_error():
    from layerline.engine.backends.vulkan.api import vk

    tested = backend(VULKAN_NAME)
    if not tested.gpu.tuning.validate:
        pytest.skip("set VULKAN_TUNING=validate=1")
    executable, step = one_product(tested)
    fence = vk.vkCreateFence(tested.gpu.handle, vk.VkFenceCreateInfo(flags=2), None)  # there is no such flag
    vk.vkDestroyFence(tested.gpu.handle, fence, None)
    with pytest.raises(BackendError, match="VkFenceCreateInfo"):
        step()
    executable.close()
