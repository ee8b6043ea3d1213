"""Runs the CUDA backend with no GPU (`pytest --emulate-cuda`): stands in for CuPy, the driver and cuBLAS.

The kernels are compiled as host C++ (see device.h), on x86-64 Linux. It is slow, and no substitute for a real card.
"""

import ctypes
import hashlib
import mmap
import re
import subprocess
import sys
import tempfile
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from types import MappingProxyType, SimpleNamespace

import numpy as np
from ml_dtypes import bfloat16

_BUILT = Path(__file__).parents[3] / "build" / "cuda-emulator"
_ASM = re.compile(r'asm(?: volatile)?\(\s*"([\w.:]+)[^"]*"(.*?)\);', re.DOTALL)
_DYNAMIC = re.compile(r"extern __shared__ __align__\(\d+\) u8 (\w+)\[\];")
_FLAGS = (
    "-O2 -march=native -w -fPIC -shared -fno-strict-aliasing -fsanitize=alignment -fsanitize-undefined-trap-on-error"
)
_recording = None
_arrays = weakref.WeakSet()
_graphs, _running = ThreadPoolExecutor(1), []  # a graph runs beside its caller, who may have rows to compute for it


def _catch_up():
    while _running:
        _running.pop().result()


def _launch_graph(recorded):
    _catch_up()
    _running.append(_graphs.submit(lambda: [work() for work in recorded]))


class Pointer:
    def __init__(self, ptr):
        self.ptr = ptr

    def __add__(self, offset):
        return Pointer(self.ptr + offset)

    def copy_from_host_async(self, host, count, stream=None):
        _catch_up()
        ctypes.memmove(self.ptr, host, count)

    def copy_to_host_async(self, host, count, stream):
        _catch_up()
        ctypes.memmove(host, self.ptr, count)

    def memset_async(self, value, count, stream):
        _catch_up()
        ctypes.memset(self.ptr, value, count)


class Array:
    """Ends just before a page that cannot be touched, so that an overrun crashes."""

    def __init__(self, size, dtype=np.uint8):
        nbytes = -(-size * np.dtype(dtype).itemsize // 16) * 16
        end = -(-nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        self._bytes = np.frombuffer(mmap.mmap(-1, end + mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(self._bytes.ctypes.data + end), mmap.PAGESIZE, 0) == 0
        self.size, at = size, self._bytes.ctypes.data + end - nbytes
        self.ptr = at  # as pinned memory has it
        self.data = Pointer(at)
        _arrays.add(self)

    @classmethod
    def of(cls, values, blocking=True):
        values = np.ascontiguousarray(values)
        array = cls(values.size, values.dtype)
        array.data.copy_from_host_async(values.ctypes.data, values.nbytes)
        return array


class Device(nullcontext):
    id, compute_capability, mem_info = 0, "80", (8 << 30, 8 << 30)
    attributes = MappingProxyType({"MultiProcessorCount": 3, "MaxSharedMemoryPerBlockOptin": 99 << 10})

    def __init__(self, index=0):
        super().__init__(self)

    def use(self):
        pass


class Stream(nullcontext):
    ptr, done = 0, False

    def __init__(self, non_blocking):
        super().__init__(self)

    def begin_capture(self, mode):
        global _recording
        _recording = []

    def end_capture(self):
        global _recording
        recorded, _recording = _recording, None
        return SimpleNamespace(launch=lambda stream: _launch_graph(recorded))

    def synchronize(self):
        _catch_up()

    def record(self):
        return self

    def wait_event(self, event):
        _catch_up()


def _enqueue(work):
    _catch_up()
    work() if _recording is None else _recording.append(work)


def _preprocessed(code, options):
    return subprocess.check_output(["g++", "-E", *options, "-x", "c++", "-"], input=code, text=True)


class RawModule:
    def __init__(self, code, options):
        def as_call(statement):
            operands = re.findall(r'"[=+]?\w"\(([^()]*)\)', statement[2])
            return f"emulator::{re.sub('[.:]', '_', statement[1])}({', '.join(operands)});"

        source = (Path(__file__).parent / "device.h").read_text() + _ASM.sub(
            as_call, _DYNAMIC.sub(r"u8 *\1 = emulator::dynamic;", code)
        )
        for name in re.findall(r"__global__ void __launch_bounds__\(.*?\) (\w+)\(", _preprocessed(code, options)):
            source += f'\nextern "C" auto launch_{name}(unsigned *a, void **b, int *c)'
            source += f" {{ return emulator::launch<{name}>(a, b, c); }}"
        built = _BUILT / f"{hashlib.sha256(repr((source, options, _FLAGS)).encode()).hexdigest()[:24]}.so"
        if not built.exists():
            _BUILT.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=_BUILT) as folder:
                command = ["g++", *_FLAGS.split(), *options, "-x", "c++", "-", "-o", f"{folder}/new.so"]
                subprocess.run(command, input=source, text=True, check=True)
                Path(folder, "new.so").replace(built)
        self._library = ctypes.CDLL(str(built))

    def get_function(self, name):
        function = self._library[f"launch_{name}"]
        function.restype = ctypes.c_char_p
        return SimpleNamespace(kernel=SimpleNamespace(ptr=function))


def _launch(launch, stream, overlap=False):
    from layerline.engine.backends.cuda.launch import _as_ctype

    function, values = launch.kernel.function, [_as_ctype(argument) for argument in launch.arguments]
    shape = (ctypes.c_uint * 5)(*(*launch.grid, 1, 1)[:3], launch.threads, launch.shared_bytes)
    sizes = (ctypes.c_int * (len(values) + 1))(*map(ctypes.sizeof, values))

    def run():
        problem = function(shape, (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values)), sizes)
        assert not problem, f"{launch.kernel.name}: {problem.decode()}"

    _enqueue(run)


def _gemm(gemm, stream, overlap=False):
    def matrix(address, rows, columns, stride, dtype):
        size = np.dtype(dtype).itemsize
        memory = (ctypes.c_char * (((rows - 1) * stride + columns) * size)).from_address(address)
        return np.ndarray((rows, columns), dtype, memory, strides=(stride * size, size))

    def run():
        weights = matrix(gemm.weights, gemm.rows, gemm.columns, gemm.weight_stride, np.float16).astype(np.float32)
        x = matrix(gemm.x, gemm.tokens, gemm.columns, gemm.columns, np.float16).astype(np.float32)
        out = matrix(gemm.out, gemm.tokens, gemm.rows, gemm.out_stride, np.float32)
        out[:] = gemm.scale * (x @ weights.T) + (out if gemm.accumulate else 0)

    _enqueue(run)


def _multiply(a, b, out, scale=1.0, adds=False, batch=1):
    def matrices(block):
        size, strides = block.item_bytes, (block.step, block.stride, 1)
        count = (batch - 1) * block.step + (block.rows - 1) * block.stride + block.columns
        memory = (ctypes.c_char * (count * size)).from_address(block.address)
        shape, dtype = (batch, block.rows, block.columns), bfloat16 if size == 2 else np.float32
        values = np.ndarray(shape, dtype, memory, strides=[size * stride for stride in strides])
        assert block.stride >= block.columns
        return values.swapaxes(1, 2) if block.is_transposed else values

    _catch_up()
    product = np.float32(scale) * (matrices(a).astype(np.float32) @ matrices(b).astype(np.float32))
    assert product.shape == matrices(out).shape
    matrices(out)[:] = product + (matrices(out) if adds else 0)


def install():
    """For this process only: workers that a test starts see no GPU."""
    errors = SimpleNamespace(CompileException=subprocess.CalledProcessError)
    cuda = SimpleNamespace(
        Device=Device,
        Stream=Stream,
        PinnedMemory=Array,
        compiler=errors,
        runtime=SimpleNamespace(streamCaptureModeRelaxed=None, setDevice=lambda index: None),
    )
    pool = SimpleNamespace(free_all_blocks=lambda: None, used_bytes=lambda: sum(array.size for array in _arrays))
    sys.modules["cupy"] = SimpleNamespace(
        cuda=cuda, zeros=Array, empty=Array, asarray=Array.of, RawModule=RawModule, get_default_memory_pool=lambda: pool
    )
    sys.modules["cupyx"] = SimpleNamespace(empty_pinned=np.empty, zeros_pinned=np.zeros)

    from layerline.engine.backends import detect, device
    from layerline.engine.backends.cuda import cublas, driver, launch, matmuls

    launch.Launch.__call__, cublas.Gemm.__call__ = _launch, _gemm
    driver.yield_while_waiting = driver.unpin = lambda _: None
    driver.pin = lambda memory: memory.ctypes.data
    cublas.Cublas = matmuls.Cublas = lambda stream: SimpleNamespace(close=lambda: None, multiply=_multiply)
    probe, emulated = detect._probe, [device.Device("cuda13", 0, "emulated", Device.mem_info[0])]
    detect._probe = lambda family, names: emulated if family == "cuda" else probe(family, names)
