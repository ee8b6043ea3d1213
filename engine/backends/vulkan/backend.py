"""The Vulkan backend, and how a device is opened."""

from dataclasses import replace

from ...errors import BackendError
from ...graph.batch import Limits
from ...graph.ops import CacheOp, Op
from ...graph.program import Program
from ...graph.tensors import TensorSource
from ..device import Device
from ..gpu.fast_paths import open_tested
from ..gpu.host_experts import HostExperts
from .api import explained
from .executable import VulkanExecutable
from .gpu import Gpu, supported
from .hardware import find_hardware
from .instance import ValidationError
from .tuning import FAST_PATHS, SOFTWARE, Tuning

_RESERVED_BYTES = 512 << 20  # for scratch that programs do not name, staging and the driver
_MAX_CODED_HEAD_SIZE = 256  # with sinks or a compressed cache, a head needs a thread for each value


class VulkanBackend:
    def __init__(self, device: Device, gpu: Gpu) -> None:
        hardware = gpu.hardware
        free = hardware.free_memory()
        self.device, self.gpu = replace(device, memory=free - min(_RESERVED_BYTES, free // 4)), gpu
        self.max_rows = 512 if hardware.is_unified else 2048
        self.nominal_speed = 0.5e9 if hardware.is_software else 50e9 if hardware.is_unified else 300e9

    def supports(self, op: Op) -> bool:
        if isinstance(op, CacheOp) and (op.cache.codec or op.cache.sinks):
            return op.cache.head_size <= _MAX_CODED_HEAD_SIZE
        return True

    def compile(self, program: Program, source: TensorSource, limits: Limits) -> VulkanExecutable:
        return self.compile_beside(None, program, source, limits)

    def compile_beside(
        self, host: HostExperts | None, program: Program, source: TensorSource, limits: Limits
    ) -> VulkanExecutable:
        with explained():
            return VulkanExecutable(self.gpu, program, source, limits, host)


def open_vulkan(device: Device, tuning: Tuning | None = None) -> VulkanBackend:
    with explained():
        found = find_hardware((tuning or Tuning().overridden()).validate)
    if device.index >= len(found):
        raise BackendError(f"the Vulkan device {device.name} has gone: check its driver")
    hardware = found[device.index]
    tuning = supported(tuning or (SOFTWARE if hardware.is_software else Tuning()).overridden(), hardware)
    tuning = replace(tuning, **dict.fromkeys(device.left_out, False))

    def open_with(switches: dict[str, bool]) -> VulkanBackend:
        with explained():
            return VulkanBackend(device, Gpu(hardware, replace(tuning, **switches)))

    return open_tested(open_with, [name for name in FAST_PATHS if getattr(tuning, name)], fatal=(ValidationError,))
