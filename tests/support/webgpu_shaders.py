"""The WebGPU backend's shaders, as a real GPU would get them."""

from dataclasses import replace
from itertools import count

from layerline.engine.backends.gpu.recording import Bucket, Task
from layerline.engine.backends.webgpu import sources
from layerline.engine.backends.webgpu.executable import WebGpuExecutable
from layerline.engine.backends.webgpu.gpu import Abilities
from layerline.engine.backends.webgpu.tiling import SUPPORTED_FORMATS
from layerline.engine.backends.webgpu.tuning import FAST_PATHS, Tuning
from layerline.engine.graph import ops
from layerline.engine.graph.batch import Limits
from layerline.engine.graph.formats import Q4_K
from layerline.engine.graph.program import Program
from layerline.engine.graph.rope import Rope
from layerline.engine.sampling.top_k import TOP_K

from .numbers import RandomTensors


class _Listener:
    """A `Gpu` that only notes shaders."""

    def __init__(self, abilities):
        self.abilities, self.shaders, self._numbers = abilities, {}, count(1)

    def allocate(self, size):
        return next(self._numbers)

    def load(self, target, weights):
        pass

    def record(self, dispatches):
        self.shaders |= {one.shader.source: one.shader for one in dispatches}
        return next(self._numbers)

    def free(self, things):
        pass


def _program(tensors):
    """It has every kind of dispatch, and is never run."""
    x, y, wide, routes = (ops.Buffer(*one) for one in (("x", 256), ("y", 256), ("wide", 1024), ("routes", 4)))
    qkv, selected = ops.Buffer("qkv", 512), ops.Buffer("selected", 256, per_output=True)
    cache, latent, rope = ops.KvCache(0, 1, 128), ops.KvCache(1, 1, 128, latent=96), Rope(32, 1e4, False)
    state, vector = ops.RecurrentState(0, 1, 2, 128, 128), tensors.vector(256)
    experts = ops.Projection(tensors.experts(256, 256, 2, Q4_K))
    steps = [ops.Embed(tensors.matrix(256, 8, fmt), x) for fmt in SUPPORTED_FORMATS]
    steps += [ops.Matmul(x, (ops.Projection(embed.table),), y) for embed in steps]
    steps += [
        *(ops.Norm(x, vector, 0.1, out) for out in (x, y)),
        *(ops.Pointwise(ops.Function.ADD, x, out) for out in (x, y)),
        ops.NormGroups(x, None, 0.1, 128),
        ops.RopeAndCache(qkv, 2, cache, rope),
        ops.RopeAndCacheLatent(x, y, 2, latent, rope, vector, 0.1, wide, qkv),
        *(ops.Attention(qkv, 2, one, 0.1, y) for one in (cache, latent)),
        ops.DeltaNet(wide, state, vector, vector, vector, vector, 0.1, qkv, y),
        ops.Mamba2(wide, replace(state, layer=1), vector, None, vector, vector, vector, qkv, y),
        ops.Route(x, 2, routes),
        ops.ExpertFfn(x, routes, (experts, experts), experts, y, qkv, wide),
        ops.SelectOutputs(x, selected),
    ]
    return Program(tuple(steps), None, selected)


def every_shader(is_browser=False, f16=True):
    """For one row, a few and many; with and without the fast paths; and with a cache in two buffers."""
    tensors, found = RandomTensors(), {}
    program, limits = _program(tensors), Limits(pages=100, context=256, rows=128, states=1)
    for paths in dict.fromkeys(FAST_PATHS, True) | {"f16": f16}, {}:
        gpu = _Listener(Abilities(binding_bytes=1 << 20, is_browser=is_browser, **paths))
        executable = WebGpuExecutable(gpu, Tuning().within(gpu.abilities), program, tensors, limits)
        for rows in (2, 128) if paths else (128,):
            executable.record(Task(Bucket(rows, 1), 0, TOP_K, False))
        found |= gpu.shaders
    with_main = {path.stem for path in sources.FOLDER.iterdir() if "fn main" in path.read_text()}
    assert {shader.name for shader in found.values()} == with_main
    return list(found.values())
