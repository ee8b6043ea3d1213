"""What is the WebGPU backend's own. The conformance and family tests cover its arithmetic."""

import os
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from layerline.engine import Features
from layerline.engine.backends import detect
from layerline.engine.backends.device import Device
from layerline.engine.backends.gpu import fast_paths
from layerline.engine.backends.webgpu import probe
from layerline.engine.backends.webgpu.backend import WebGpuBackend, open_webgpu
from layerline.engine.backends.webgpu.gpu import Abilities
from layerline.engine.backends.webgpu.lowering import can_lower
from layerline.engine.backends.webgpu.tuning import FAST_PATHS, SOFTWARE, Tuning
from layerline.engine.errors import BackendError
from layerline.engine.files.synthetic.model import QUANTS, REAL_SHAPES, synthetic_header, write_synthetic
from layerline.engine.graph import ops
from layerline.engine.graph.batch import Batch, Chunk, Limits
from layerline.engine.graph.formats import ALL_FORMATS, F16, Q4_K, Q6_K, Q8_0
from layerline.engine.graph.program import Program
from layerline.engine.graph.tensors import Tensor
from layerline.engine.kv_cache.pages import CacheCopy, CacheGroup
from layerline.engine.loaded_model import LoadedModel
from layerline.engine.models import load_family
from layerline.engine.runtime.offload import OffloadingBackend
from layerline.engine.runtime.stage import Stage

from conftest import TINY, TINY_HYBRID
from support.converted_families import CONFIGS, SPARSE
from support.numbers import WEBGPU_NAME, RandomTensors, backend, needs_webgpu, prompt, squared_error
from support.webgpu_shaders import every_shader

PLAIN = dict.fromkeys(FAST_PATHS, False)


def tuned(tuning, **changes):
    opened = backend(WEBGPU_NAME)
    return WebGpuBackend(opened.device, opened.gpu, replace(tuning, **changes))


def test_the_formats_that_it_takes():
    x = ops.Buffer("x", 256)
    taken = [fmt.name for fmt in ALL_FORMATS if can_lower(ops.Embed(Tensor("table", fmt, (256, 8)), x))]
    assert " ".join(taken) == "F32 F16 BF16 Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4"


def test_it_takes_every_op_of_the_families_without_sparse_attention(families):
    """The other tests skip what it declines, so this keeps them from skipping too much."""
    models = {name: LoadedModel(families / f"{name}.gguf").family for name in CONFIGS}
    models |= {
        name: load_family(synthetic_header(REAL_SHAPES[name], QUANTS["Q4_K_M"]))
        for name in ("qwen3-8b", "qwen3-30b-a3b")
    }
    declining = {name for name, one in models.items() if not all(map(can_lower, one.program(range(one.layers)).ops))}
    assert declining == set(SPARSE)


def logits_of(path, where, features=None, pages=(70, 3, 41, 139, 0, 100)):
    """Two sequences whose pages and slots lie far apart: prompts, a fork, and decode steps."""
    model, limits = LoadedModel(path, features), Limits(pages=140, context=128, rows=64, sequences=4, states=9)
    stage, (a, b, c, d, e, f) = Stage(model.family, range(model.family.layers), where, model.file, limits), pages
    copies = [CacheCopy(CacheGroup.FULL, b, f), CacheCopy(CacheGroup.STATE, 8, 4)]
    batches = [
        Batch.of([Chunk(0, range(60), 0, [a, b], state=8), Chunk(1, [1099, 7, 8], 0, [d], state=0)]),
        Batch.of([Chunk(0, range(9), 60, [a, b, c], state=8), Chunk(2, [5], 60, [a, f], state=4)], copies),
        Batch.of([Chunk(1, range(900, 940), 3, [d, e], state=0)]),
        Batch.of([Chunk(0, [4], 69, [a, b, c], state=8)]),
    ]
    logits = np.concatenate([stage.forward(batch).copy() for batch in batches])
    stage.close()
    return logits


@needs_webgpu
def test_webgpu_cuts_weights_experts_pages_and_states_to_fit_a_binding(tmp_path):
    shapes = replace(TINY_HYBRID, architecture="qwen35moe", layers=4, ffn_width=64, experts=(24, 2))
    write_synthetic(path := tmp_path / "model.gguf", shapes, F16)
    small, sizes = tuned(backend(WEBGPU_NAME).tuning, binding_kib=128), []
    gpu, small.gpu = small.gpu, SimpleNamespace(allocate=lambda size: sizes.append(size) or gpu.allocate(size))
    vars(small.gpu).update({name: getattr(gpu, name) for name in ("abilities", "load", "record", "run", "free")})
    family = LoadedModel(path).family
    program = family.program(range(4))
    assert (
        min(family.embedding.nbytes, 140 * program.caches[0].page_bytes, 9 * program.states[0].slot_bytes) > 128 << 10
    )
    assert min(op.down.weight.nbytes for op in program.ops if isinstance(op, ops.ExpertFfn)) > 128 << 10
    assert squared_error(logits_of(path, small), logits_of(path, backend("reference"))) < 1e-5
    assert max(sizes) <= 128 << 10
    with pytest.raises(BackendError, match="the GPU binds at most 16 KiB"):
        logits_of(path, tuned(SOFTWARE, binding_kib=16))


@needs_webgpu
@pytest.mark.parametrize(("changes", "tolerance"), [({}, 1e-3), (PLAIN, 1e-5)], ids=["fast", "plain"])
def test_webgpu_with_a_real_gpus_tile_sizes(tmp_path, changes, tolerance):
    """A software device has smaller ones. The plain paths are Metal's products, and all of Direct3D."""
    write_synthetic(path := tmp_path / "model.gguf", replace(TINY, layers=1, width=256, heads=8, ffn_width=256), Q4_K)
    assert squared_error(logits_of(path, tuned(Tuning(), **changes)), logits_of(path, backend("reference"))) < tolerance


@needs_webgpu
@pytest.mark.parametrize("fmt", [F16, Q8_0, Q6_K], ids=lambda fmt: fmt.name)
def test_webgpu_multiplies_exactly_without_packed_dot_products(fmt):
    tensors, x, out = RandomTensors(), ops.Buffer("x", 512), ops.Buffer("out", 45)
    program = Program((ops.Matmul(x, (ops.Projection(tensors.matrix(512, 45, fmt)),), out),), x, out)
    tested, reference = (
        one.compile(program, tensors, Limits(2, 64)) for one in (tuned(SOFTWARE, **PLAIN), backend("reference"))
    )
    for rows in 1, 40:
        hidden = tensors.random.standard_normal((rows, 512), np.float32)
        assert squared_error(tested.run(prompt(rows), hidden), reference.run(prompt(rows), hidden)) < 1e-11


@needs_webgpu
def test_what_webgpu_declines_runs_on_the_cpu(tiny_model):
    both, features = (
        OffloadingBackend(tuned(backend(WEBGPU_NAME).tuning), lambda: backend("cpu")),
        Features(kv_quant="q8_0"),
    )
    program = LoadedModel(tiny_model, features).family.program(range(6))
    assert "6 RopeAndCache and 6 Attention ops" in both.describe_fallback(program)
    assert squared_error(*(logits_of(tiny_model, one, features) for one in (both, backend("reference")))) < 3e-3


@needs_webgpu
def test_a_webgpu_step_is_one_submit(tiny_model, monkeypatch):
    from layerline.engine.backends.webgpu import native

    model, submits, submit = LoadedModel(tiny_model), [], native._checked.wgpuQueueSubmit
    stage = Stage(model.family, range(6), backend(WEBGPU_NAME), model.file, Limits(4, 64))
    monkeypatch.setattr(native._checked, "wgpuQueueSubmit", lambda *given: submits.append(submit(*given)))
    stage.forward(Batch.of([Chunk(0, [1] * 40, 0, [0, 1])], [CacheCopy(CacheGroup.FULL, 2, 3)]))
    assert len(submits) == 1
    stage.close()


@needs_webgpu
def test_webgpu_lists_of_tokens_are_checked(tiny_model, monkeypatch):
    model, where = LoadedModel(tiny_model), backend(WEBGPU_NAME)
    stage = Stage(model.family, range(6), where, model.file, Limits(4, 64))
    monkeypatch.setattr(where.gpu, "run", lambda *given: np.array([1, 1100] + [0] * 254, np.int32).view(np.uint8))
    with pytest.raises(BackendError, match="outside the vocabulary"):
        stage.logits(prompt(1))


@pytest.mark.parametrize("broken", [{"subgroups"}, {"f16", "packed_dot"}, set(FAST_PATHS)])
def test_fast_paths_that_fail_the_self_test_are_done_without(monkeypatch, caplog, broken):
    def self_test(tested):
        if any(getattr(tested.tuning, name) for name in broken):
            raise BackendError("wrong")

    monkeypatch.setattr(fast_paths, "self_test", self_test)
    monkeypatch.delenv("WEBGPU_TUNING", raising=False)
    gpu = SimpleNamespace(abilities=Abilities(**dict.fromkeys(FAST_PATHS, True)))
    tuning = open_webgpu(Device("webgpu", 0, "Radeon", 0), gpu).tuning
    assert {name for name in FAST_PATHS if not getattr(tuning, name)} == broken
    assert "Radeon runs without" in caplog.text


@pytest.mark.parametrize(
    ("setting", "problem"),
    [("speed=1", "no setting 'speed'"), ("f16=yes", "use 0 or 1"), ("block_rows=48", "a power of two")],
)
def test_a_wrong_setting_is_named(monkeypatch, setting, problem):
    monkeypatch.setenv("WEBGPU_TUNING", setting)
    assert problem in probe.probe(["webgpu"])[0].problem


def test_a_discrete_gpus_memory_is_its_vulkan_drivers_or_else_a_low_guess(monkeypatch):
    kinds = {"Radeon": "DiscreteGPU", "Arc": "DiscreteGPU", "Apple M3": "IntegratedGPU", "WARP": "CPU"}
    adapters = [SimpleNamespace(info={"device": name, "adapter_type": kind}) for name, kind in kinds.items()]
    monkeypatch.delenv("WEBGPU_TUNING", raising=False)
    monkeypatch.setattr(probe, "find_adapters", lambda: adapters)
    monkeypatch.setattr(probe, "available_memory", lambda: 16 << 30)
    monkeypatch.setattr(probe.loader, "is_installed", lambda: True)
    monkeypatch.setattr(probe, "probe_vulkan", lambda names: [Device("vulkan", 3, "Radeon", 8 << 30, uuid="ab")])
    found = [(one.memory / 2**30, one.memory_pool, one.is_software) for one in probe.probe(["webgpu"])]
    assert found == [(7.5, "GPU ab", False), (1.5, "GPU 1", False), (11.5, "host", False), (11.5, "host", True)]


def test_detection_tries_it_after_vulkan_and_never_prefers_a_software_device(monkeypatch):
    found = {"cpu": detect._probe("cpu", []), "webgpu": [Device("webgpu", 0, "WARP", 1 << 30, is_software=True)]}
    monkeypatch.setattr(detect, "_probe", lambda kind, names: found.get(kind, []))
    monkeypatch.setattr(detect, "_open", lambda device, *_: SimpleNamespace(device=device))
    monkeypatch.setattr(detect.Choice, "timer", lambda choice: lambda device: None)  # nothing can be timed

    def chosen(**settings):
        return detect.open_backend(detect.Choice(**settings))[0].device.name

    assert chosen() == chosen(prefer=["webgpu"]) == found["cpu"][0].name
    assert chosen(pin="webgpu") == "WARP"
    found["webgpu"] = [Device("webgpu", 0, "Adreno", 1 << 30)]
    assert chosen() == "Adreno"
    kinds = detect.Choice().kinds()
    assert kinds.index("vulkan") < kinds.index("webgpu") < kinds.index("cpu")


@pytest.mark.skipif("TRANSLATE_WGSL" not in os.environ, reason="needs naga: run .ci/check-shaders")
def test_every_shader_translates_to_metals_and_direct3ds_languages(tmp_path):
    paths = [tmp_path / f"{shader.name}-{number}.wgsl" for number, shader in enumerate(every_shader())]
    for path, shader in zip(paths, every_shader(), strict=True):
        path.write_text(shader.source)
    subprocess.run([os.environ["TRANSLATE_WGSL"], *paths], check=True)
    for path in paths:
        assert "kernel void" in path.with_suffix(".metal").read_text()
        assert "[numthreads(" in path.with_suffix(".hlsl").read_text()
    (bad := tmp_path / "bad.wgsl").write_text("fn f(x: f64) -> f64 { return x; }")  # Metal has no such type
    assert subprocess.run([os.environ["TRANSLATE_WGSL"], bad], capture_output=True).returncode == 1
