"""Replays dispatches in this process, with wgpu.

A WebGPU command buffer can be submitted only once. So a step is encoded through wgpu's C functions, which cost a
tenth of its Python ones, and is encoded again for the next time while the GPU is busy with it.
"""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import wgpu
from wgpu.backends.wgpu_native import _api

from ...arrays import Bytes
from ...errors import BackendError
from ..device import Device
from ..host import yield_core
from .adapters import HAS_PACKED_DOT, find_adapters
from .gpu import MOST_BINDING_BYTES, UNIFORM_BYTES, Abilities, Copy, Dispatch, Region, Shader, Write

_checked: Any = _api.libf  # the C functions, with wgpu's errors raised
_lib: Any = _api.lib  # and without
ffi: Any = _api.ffi
_Usage = wgpu.BufferUsage
_POLL_SECONDS = 0.01  # before sleeping: on a card, waking would be a good part of a decode step
_STAGED_BYTES = 64 << 20  # of weights, before the queue is emptied
# Asking for no more than WebGPU's defaults has wgpu hold every shader to them.
_LIMITS: dict[str, int | None] = {
    "max-storage-buffers-per-shader-stage": 8,
    "max-compute-workgroup-storage-size": 16384,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroups-per-dimension": 65535,
}


class _Recording(NamedTuple):
    calls: list[tuple[Any, Any, int, int, int]]  # a pipeline and a bind group, as C handles, and a grid
    kept: list[Any]  # the owners of those


class NativeGpu:
    def __init__(self, device: Device) -> None:
        adapters = find_adapters()
        if device.index >= len(adapters):
            raise BackendError(f"the GPU {device.name} has gone: check its driver")
        adapter, self._name = adapters[device.index], device.name
        features = adapter.features & {"shader-f16", "subgroup", "subgroups"}
        binding = min(
            MOST_BINDING_BYTES, *map(adapter.limits.__getitem__, ("max-storage-buffer-binding-size", "max-buffer-size"))
        )
        self.abilities = Abilities(
            binding_bytes=binding,
            subgroups=bool(features - {"shader-f16"}),
            f16="shader-f16" in features,
            packed_dot=HAS_PACKED_DOT,
        )
        self._lock, self._numbers = threading.RLock(), count(1)
        with self._using():
            self._device: Any = adapter.request_device_sync(required_features=list(features), required_limits=_LIMITS)
        self.poll_seconds = 0 if device.uses_host_memory else _POLL_SECONDS
        self._queue = self._device.queue
        self._buffers: dict[int, Any] = {}
        self._recordings: dict[int, _Recording] = {}
        self._pipelines: dict[str, tuple[Any, Any]] = {}  # by source, with their bind group layouts
        self._encoded: dict[int, tuple[Region, Any]] = {}  # by recording: for which result, and a command buffer
        self._readback: Any = None
        self._staged, self._map_status = 0, None
        self._on_mapped = ffi.callback("void(WGPUMapAsyncStatus, WGPUStringView, void *, void *)", self._note_mapped)
        self._mapping = ffi.new("WGPUBufferMapCallbackInfo *")
        self._mapping.mode, self._mapping.callback = _lib.WGPUCallbackMode_AllowProcessEvents, self._on_mapped

    def allocate(self, size: int) -> int:
        with self._using():
            buffer = self._device.create_buffer(size=size, usage=_Usage.STORAGE | _Usage.COPY_SRC | _Usage.COPY_DST)
            self._buffers[number := next(self._numbers)] = buffer
            return number

    def load(self, target: Region, weights: Bytes) -> None:
        with self._using():
            self._write(target, weights)
            self._staged += target.size
            if self._staged > _STAGED_BYTES:
                self._staged = 0
                self.run([], [], None, target.part(0, 0))

    def record(self, dispatches: Sequence[Dispatch]) -> int:
        with self._using():
            sizes = b"".join(one.uniform.ljust(UNIFORM_BYTES, b"\0") for one in dispatches) or bytes(UNIFORM_BYTES)
            uniform = self._device.create_buffer(size=len(sizes), usage=_Usage.UNIFORM | _Usage.COPY_DST)
            self._queue.write_buffer(uniform, 0, sizes)
            recording = _Recording([], [uniform])
            for index, dispatch in enumerate(dispatches):
                pipeline, layout = self._pipeline(dispatch.shader)
                resources = [{"buffer": uniform, "offset": index * UNIFORM_BYTES, "size": UNIFORM_BYTES}]
                resources += ({"buffer": self._buffers[number]} for number in dispatch.buffers)
                entries = [{"binding": binding, "resource": resource} for binding, resource in enumerate(resources)]
                recording.kept.append(group := self._device.create_bind_group(layout=layout, entries=entries))
                recording.calls.append((pipeline._internal, group._internal, *dispatch.grid))
            self._recordings[number := next(self._numbers)] = recording
            return number

    def run(self, writes: Sequence[Write], copies: Sequence[Copy], recording: int | None, result: Region) -> Bytes:
        with self._using():
            if self._readback is None or self._readback.size < result.size:
                self._forget(list(self._encoded))
                size = max(1 << 20, 2 * result.size)
                self._readback = self._device.create_buffer(size=size, usage=_Usage.MAP_READ | _Usage.COPY_DST)
            for write in writes:
                self._write(*write)
            if recording in self._encoded and not copies and self._encoded[recording][0] == result:
                commands = self._encoded.pop(recording)[1]
            else:
                self._forget([recording] if recording else [])
                commands = self._encode(copies, recording, result)
            _checked.wgpuQueueSubmit(self._queue._internal, 1, [commands])
            _lib.wgpuCommandBufferRelease(commands)
            self._map_status, readback = None, self._readback._internal
            _checked.wgpuBufferMapAsync(readback, _lib.WGPUMapMode_Read, 0, max(4, result.size), self._mapping[0])
            if recording:
                self._encoded[recording] = result, self._encode([], recording, result)
            polls_until = time.perf_counter() + self.poll_seconds
            while self._map_status is None:
                _checked.wgpuDevicePoll(self._device._internal, time.perf_counter() > polls_until, ffi.NULL)
                yield_core()
            if self._map_status != _lib.WGPUMapAsyncStatus_Success:
                raise BackendError(f"the GPU {self._name} was lost: check its driver")
            mapped = _lib.wgpuBufferGetConstMappedRange(readback, 0, max(4, result.size))
            data = np.frombuffer(ffi.buffer(mapped, result.size), np.uint8).copy()
            _lib.wgpuBufferUnmap(readback)
            return data

    def free(self, things: Sequence[int]) -> None:
        with self._using():
            self._forget(things)
            for number in things:
                self._recordings.pop(number, None)
                self._buffers.pop(number, None)  # wgpu frees it once nothing that was submitted uses it
            _checked.wgpuQueueSubmit(self._queue._internal, 0, ffi.NULL)
            _checked.wgpuDevicePoll(self._device._internal, True, ffi.NULL)

    @contextmanager
    def _using(self) -> Iterator[None]:
        try:
            with self._lock:
                yield
        except (wgpu.GPUError, RuntimeError) as error:
            if isinstance(error, wgpu.GPUOutOfMemoryError) or "not enough memory" in str(error).lower():
                raise BackendError(f"the GPU {self._name} is out of memory: lower --memory") from None
            raise BackendError(f"the GPU {self._name} failed: {' '.join(str(error).split())[:600]}") from None

    def _note_mapped(self, status: int, *_: object) -> None:
        self._map_status = status

    def _write(self, target: Region, data: Bytes) -> None:
        buffer = self._buffers[target.buffer]._internal
        _checked.wgpuQueueWriteBuffer(self._queue._internal, buffer, target.offset, ffi.from_buffer(data), data.size)

    def _pipeline(self, shader: Shader) -> tuple[Any, Any]:
        if shader.source not in self._pipelines:
            entries = [
                {"binding": binding, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": {"type": kind}}
                for binding, kind in enumerate(shader.bindings.values())
            ]
            layout = self._device.create_bind_group_layout(entries=entries)
            pipeline = self._device.create_compute_pipeline(
                layout=self._device.create_pipeline_layout(bind_group_layouts=[layout]),
                compute={"module": self._device.create_shader_module(label=shader.name, code=shader.source)},
            )
            self._pipelines[shader.source] = pipeline, layout
        return self._pipelines[shader.source]

    def _encode(self, copies: Sequence[Copy], recording: int | None, result: Region) -> Any:
        encoder, buffers = _lib.wgpuDeviceCreateCommandEncoder(self._device._internal, ffi.NULL), self._buffers
        for source, target in copies:
            ends = buffers[source.buffer]._internal, source.offset, buffers[target.buffer]._internal, target.offset
            _lib.wgpuCommandEncoderCopyBufferToBuffer(encoder, *ends, source.size)
        if recording:
            compute = _lib.wgpuCommandEncoderBeginComputePass(encoder, ffi.NULL)
            for pipeline, group, across, down, deep in self._recordings[recording].calls:
                _lib.wgpuComputePassEncoderSetPipeline(compute, pipeline)
                _lib.wgpuComputePassEncoderSetBindGroup(compute, 0, group, 0, ffi.NULL)
                _lib.wgpuComputePassEncoderDispatchWorkgroups(compute, across, down, deep)
            _checked.wgpuComputePassEncoderEnd(compute)
            _lib.wgpuComputePassEncoderRelease(compute)
        # Mapping waits only for the submits that use the buffer, so an empty result is not left empty.
        ends = buffers[result.buffer]._internal, result.offset, self._readback._internal, 0
        _lib.wgpuCommandEncoderCopyBufferToBuffer(encoder, *ends, max(4, result.size))
        try:
            return _checked.wgpuCommandEncoderFinish(encoder, ffi.NULL)
        finally:
            _lib.wgpuCommandEncoderRelease(encoder)

    def _forget(self, recordings: Sequence[int]) -> None:
        """What has been encoded ahead for them."""
        for number in filter(self._encoded.__contains__, recordings):
            _lib.wgpuCommandBufferRelease(self._encoded.pop(number)[1])
