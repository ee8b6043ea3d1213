"""Backends, random tensors and error measures for the numeric tests."""

import os
import sys
from functools import cache

import numpy as np
import pytest
from layerline.engine import list_devices
from layerline.engine.backends.detect import Choice, open_backend
from layerline.engine.backends.names import backend_kind
from layerline.engine.files.synthetic.random_blocks import random_blocks, trailer
from layerline.engine.graph.batch import Batch, Chunk
from layerline.engine.graph.formats import F32
from layerline.engine.graph.tensors import Tensor
from layerline.engine.kv_cache.pages import pages_for

from .emulated_cpus import EmulatedBackend, emulator

USABLE = list(dict.fromkeys(device.backend for device in list_devices() if device.usable))
CPU_BACKENDS = [name for name in USABLE if backend_kind(name) == "cpu"]
if os.environ.get("EMULATE_CPUS"):
    CPU_BACKENDS += ["emulated avx", "emulated neon", "emulated neondot"]
needs_cuda = pytest.mark.skipif("cuda" not in map(backend_kind, USABLE), reason="no CUDA device")
CUDA = pytest.param("cuda", marks=needs_cuda)
VULKAN_NAME, WEBGPU_NAME = "vulkan", "metal" if sys.platform == "darwin" else "webgpu"
# Whoever sets the backend's knobs means to test it: then a missing device is a failure.
needs_vulkan = pytest.mark.skipif(
    VULKAN_NAME not in USABLE and "VULKAN_TUNING" not in os.environ, reason="no Vulkan device"
)
VULKAN = pytest.param(VULKAN_NAME, marks=needs_vulkan)
needs_webgpu = pytest.mark.skipif(
    WEBGPU_NAME not in USABLE and "WEBGPU_TUNING" not in os.environ, reason="no WebGPU device"
)
WEBGPU = pytest.param(WEBGPU_NAME, marks=needs_webgpu)
NATIVE_BACKENDS = [*CPU_BACKENDS, CUDA, VULKAN, WEBGPU]


@cache
def backend(name, threads=2):
    if name.startswith("emulated "):
        return EmulatedBackend(emulator(name.split()[1]), name.split()[1], threads)
    opened = open_backend(Choice(pin=name, threads=threads))[0]
    return _SkippingDeclined(opened) if name == WEBGPU_NAME else opened


class _SkippingDeclined:
    """Of a backend that leaves many ops to the CPU. `test_webgpu.py` says which those may be."""

    def __init__(self, tested):
        self._tested = tested

    def __getattr__(self, name):
        return getattr(self._tested, name)

    def compile(self, program, source, limits):
        if not all(map(self.supports, program.ops)):
            pytest.skip(f"{WEBGPU_NAME} leaves this to the CPU")
        return self._tested.compile(program, source, limits)


def ints(*values):
    return np.array(values, np.int32).tobytes()


def prompt(rows):
    return Batch.of([Chunk(0, [0] * rows, 0, range(pages_for(rows)))])


def squared_error(actual, expected):
    """Relative to the expected values' own size. NaN never passes a `<` test."""
    assert actual.shape == expected.shape
    expected = expected.astype(np.float64)
    return float(((actual - expected) ** 2).sum() / (expected**2).sum())


class RandomTensors:
    """A TensorSource that makes its tensors up, and hands them over in awkward pieces."""

    def __init__(self, seed=0):
        self.random = np.random.default_rng(seed)
        self._stored = {}

    def add_stored(self, stored, fmt, shape):
        tensor = Tensor(f"tensor{len(self._stored)}", fmt, shape)
        self._stored[tensor] = stored.view(np.uint8).reshape(tensor.rows, tensor.row_bytes)
        return tensor

    def matrix(self, columns, rows, fmt, gain=1.0):
        count, deviation = -(-columns * rows // max(32, fmt.block_values)), gain / columns**0.5
        blocks = random_blocks(fmt, count, deviation, self.random).reshape(-1)
        stored = np.append(blocks, trailer(fmt, deviation))[: Tensor("", fmt, (columns, rows)).nbytes]
        return self.add_stored(stored, fmt, (columns, rows))

    def experts(self, columns, rows, count, fmt):
        return self.add_stored(self._stored[self.matrix(columns, rows * count, fmt)], fmt, (columns, rows, count))

    def floats(self, low, high, *shape):
        return self.add_stored(self.random.uniform(low, high, shape[::-1]).astype(np.float32), F32, shape)

    def vector(self, size):
        return self.floats(0.5, 1.5, size)

    def read_rows(self, tensor):
        for first in range(0, tensor.rows, 37):
            yield first, self._stored[tensor][first : first + 37]
