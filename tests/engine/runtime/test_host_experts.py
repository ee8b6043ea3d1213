"""Experts in host memory: computed by the CPU for a few rows, and streamed to the GPU for many."""

import gc
from contextlib import closing
from dataclasses import replace
from importlib import import_module
from itertools import pairwise

import numpy as np
import pytest
from layerline.engine.backends.cpu.backend import CpuExecutable
from layerline.engine.errors import BackendError
from layerline.engine.features import Features
from layerline.engine.files.synthetic.model import QUANTS, write_synthetic
from layerline.engine.graph import ops
from layerline.engine.graph.batch import Chunk, Limits
from layerline.engine.graph.footprint import expert_tensors, footprint
from layerline.engine.graph.formats import ALL_FORMATS, I2_S, Q4_K, Q6_K, Q8_0
from layerline.engine.graph.program import Program
from layerline.engine.loaded_model import LoadedModel
from layerline.engine.runtime import host_experts
from layerline.engine.runtime.host_experts import CpuExperts
from layerline.engine.runtime.offload import OffloadingBackend, expert_overrides

from conftest import TINY_EXPERTS, TINY_HYBRID
from support.conformance import INT8_ACTIVATIONS
from support.family_checks import through_stages
from support.numbers import CPU_BACKENDS, CUDA, VULKAN, RandomTensors, backend, prompt, squared_error

pytestmark = pytest.mark.parametrize("name", [CUDA, VULKAN])
LIMITS = Limits(pages=8, context=256, rows=128)
TOKENS = np.random.default_rng(0).integers(1000, size=120).tolist()


def layer(tensors, formats, width, inner, kind="apart"):
    count, used, scores, x = 3, 2, ops.Buffer("scores", 3), ops.Buffer("x", width)
    heights = {"apart": (inner, inner), "fused": (2 * inner,), "no gate": (inner,)}[kind]
    first = (tensors.experts(width, rows, count, fmt) for rows, fmt in zip(heights, formats, strict=False))
    routes, out = ops.Buffer("routes", 2 * used), ops.Buffer("out", width)
    down = ops.Projection(tensors.experts(inner, width, count, formats[-1]), tensors.floats(-1, 1, width, count))
    scratch = ops.Buffer("gated", used * inner), ops.Buffer("results", used * width)
    ffn = ops.ExpertFfn(x, routes, tuple(map(ops.Projection, first)), down, out, *scratch, accumulate=False)
    router = ops.Matmul(x, (ops.Projection(tensors.matrix(width, count, Q8_0)),), scores)
    return Program((router, ops.Route(scores, used, routes), ffn), x, out)


def both_ways(name, program, tensors, cpu="cpu"):
    host = CpuExperts(backend(cpu), program.ops[-1:], tensors, LIMITS, streams=True, cache_size=0)
    return backend(name).compile_beside(host, program, tensors, LIMITS), backend(name).compile(program, tensors, LIMITS)


def assert_like_resident(name, program, tensors, cpu="cpu"):
    offloaded, resident = both_ways(name, program, tensors, cpu)
    for rows in 70, 1, 5:
        x = tensors.random.standard_normal((rows, program.input.width), np.float32)
        error = squared_error(offloaded.run(prompt(rows), x), resident.run(prompt(rows), x))
        assert error == 0 if rows > 64 else error < 3 * INT8_ACTIVATIONS
    offloaded.close()
    resident.close()


@pytest.mark.parametrize("fmt", [fmt for fmt in ALL_FORMATS if fmt != I2_S], ids=lambda fmt: fmt.name)
def test_streamed_experts_give_the_very_bits_of_resident_ones(name, fmt):
    tensors, sizes = RandomTensors(), (288, 32) if fmt.block_values <= 32 else (256, 256)
    assert_like_resident(name, layer(tensors, [fmt] * 3, *sizes), tensors)


@pytest.mark.parametrize("cpu", CPU_BACKENDS)
@pytest.mark.parametrize(
    ("kind", "formats"), [("fused", [Q4_K, Q8_0]), ("no gate", [Q6_K, Q8_0]), ("apart", [Q4_K, Q6_K, Q8_0])]
)
def test_every_arrangement_is_streamed_from_every_cpus_panels(name, cpu, kind, formats):
    tensors = RandomTensors()
    assert_like_resident(name, layer(tensors, formats, 512, 64, kind), tensors, cpu)


def test_rows_beyond_f16_reach_the_cpu_whole(name):
    tensors = RandomTensors()
    program = layer(tensors, [Q8_0] * 3, 64, 32)
    x = tensors.random.standard_normal((2, 64), np.float32) * np.float32([[1], [2e5]])
    offloaded, resident = (one.run(prompt(2), x) for one in both_ways(name, program, tensors))
    assert max(map(squared_error, offloaded, resident)) < 3 * INT8_ACTIVATIONS


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """With a shared expert. Every expert is used, so that no near-tie changes the result."""
    path = tmp_path_factory.mktemp("experts") / "model.gguf"
    shapes = replace(TINY_HYBRID, architecture="qwen35moe", layers=4, ffn_width=64, experts=(3, 3))
    write_synthetic(path, shapes, QUANTS["Q8_0"])
    return path


def logits_of(path, where, cuts=(), **features):
    """After a prompt that is streamed, a chunk that is not, and two decode steps."""
    chunks = [Chunk(0, TOKENS[start:stop], start, range(4), 1, 0) for start, stop in pairwise([0, 100, 118, 119, 120])]
    return through_stages(LoadedModel(path, Features(**features)), where, replace(LIMITS, states=1), cuts, chunks)


def offloading(name, overrides, streams=True):
    return OffloadingBackend(backend(name), lambda: backend("cpu"), overrides, streams)


def test_some_layers_experts_may_be_in_ram_split_or_not(name, model, monkeypatch):
    held, compile_layers = set(), CpuExperts.__init__

    def watched(self, cpu, layers, *rest):
        held.update(tensor.name.split(".")[1] for op in layers for tensor in expert_tensors(op))
        compile_layers(self, cpu, layers, *rest)

    monkeypatch.setattr(CpuExperts, "__init__", watched)
    where, expected = offloading(name, expert_overrides([0, 2, 3])), logits_of(model, backend("reference"))
    whole = logits_of(model, where)
    assert held == {"0", "2", "3"}
    assert squared_error(whole, expected) < 2e-3
    assert np.array_equal(whole[0], logits_of(model, backend(name))[0])
    assert np.array_equal(logits_of(model, where, cuts=[1, 3]), whole)
    assert squared_error(logits_of(model, offloading(name, expert_overrides([1]), streams=False)), expected) < 2e-3
    assert (
        squared_error(logits_of(model, offloading(name, (("*_exps*", "cpu"), ("blk.3.attn*", "cpu")))), expected) < 2e-3
    )


def test_the_disk_is_a_third_tier_that_changes_no_bit(name, tmp_path):
    write_synthetic(path := tmp_path / "model.gguf", replace(TINY_EXPERTS, experts=(8, 2)), QUANTS["Q8_0"])
    model, where = LoadedModel(path), offloading(name, expert_overrides(range(1, 6)))
    size = footprint(model.family.program(range(6)), 0).experts * 2 // 5
    assert np.array_equal(logits_of(path, where, expert_cache=size), logits_of(path, where))

    family = LoadedModel(path, Features(expert_cache=size)).family
    layers = [op for op in family.program(range(6)).ops if isinstance(op, ops.ExpertFfn)]
    with closing(CpuExperts(backend("cpu"), layers, model.file, LIMITS, True, size)) as host:
        assert host.weights.nbytes < 1.05 * size
        for op in layers * 3:
            host.panels(op)
        assert host.slots.hits >= 2 * 8  # whole layers in turn do not push each other out


def test_a_failure_on_the_cpu_leaves_the_gpu_able_to_go_on(name, monkeypatch):
    tensors = RandomTensors()
    offloaded, resident = both_ways(name, layer(tensors, [Q8_0] * 3, 64, 32), tensors)
    x = tensors.random.standard_normal((1, 64), np.float32)

    with monkeypatch.context() as patch:
        patch.setattr(CpuExecutable, "serve", fail)
        patch.setattr(host_experts.CpuExperts, "run", fail)
        with pytest.raises(BackendError, match="no memory"):
            offloaded.run(prompt(1), x)
    assert squared_error(offloaded.run(prompt(1), -x), resident.run(prompt(1), -x)) < 3 * INT8_ACTIVATIONS


def test_memory_is_unpinned_although_nobody_closes_its_stage(name, monkeypatch):
    if name != "cuda":
        pytest.skip("Vulkan's imported memory goes with its device")
    driver, unpinned, tensors = import_module("layerline.engine.backends.cuda.driver"), [], RandomTensors()
    gc.collect()
    monkeypatch.setattr(driver, "unpin", lambda memory, unpin=driver.unpin: unpinned.append(unpin(memory)))
    both_ways(name, layer(tensors, [Q8_0] * 3, 64, 32), tensors)
    gc.collect()
    assert len(unpinned) == 2  # the exchange and the weights


def test_a_driver_that_cannot_pin_them_still_streams_experts(name, monkeypatch, caplog):
    if name == "cuda":
        driver = import_module("layerline.engine.backends.cuda.driver")
        outcomes = iter([driver.pin, fail])  # the exchange comes first
        monkeypatch.setattr(driver, "pin", lambda memory: next(outcomes)(memory))
    else:
        monkeypatch.setattr(import_module("layerline.engine.backends.vulkan.memory").Memory, "_import", fail_in_vulkan)
    tensors = RandomTensors()
    assert_like_resident(name, layer(tensors, [Q8_0] * 3, 64, 32), tensors)
    assert "several times slower" in caplog.text


def fail(*_):
    raise BackendError("no memory")


def fail_in_vulkan(*_):
    raise import_module("vulkan").VkErrorOutOfHostMemory
