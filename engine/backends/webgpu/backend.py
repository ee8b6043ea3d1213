"""The WebGPU backend, and how a device is opened."""

from dataclasses import replace

from ...errors import BackendError
from ...graph.batch import Limits
from ...graph.ops import Op
from ...graph.program import Program
from ...graph.tensors import TensorSource
from ..device import Device
from ..gpu.fast_paths import open_tested
from .executable import WebGpuExecutable
from .gpu import MOST_BINDING_BYTES, Gpu
from .lowering import can_lower
from .tuning import FAST_PATHS, SOFTWARE, Tuning


class WebGpuBackend:
    def __init__(self, device: Device, gpu: Gpu, tuning: Tuning) -> None:
        self.device, self.gpu, self.tuning = device, gpu, tuning.within(gpu.abilities)
        # A step must end before a watchdog takes it for a hang, and its buffers must fit a binding.
        is_small = (
            device.uses_host_memory or gpu.abilities.is_browser or gpu.abilities.binding_bytes < MOST_BINDING_BYTES
        )
        self.max_rows = 32 if device.is_software and gpu.abilities.is_browser else 128 if is_small else 512
        self.nominal_speed = 0.5e9 if device.is_software else 50e9 if is_small else 300e9

    def supports(self, op: Op) -> bool:
        return can_lower(op)

    def compile(self, program: Program, source: TensorSource, limits: Limits) -> WebGpuExecutable:
        if declined := next((op for op in program.ops if not can_lower(op)), None):
            raise BackendError(
                f"{self.device.backend} cannot run this model's {type(declined).__name__} ops: use another backend"
            )
        return WebGpuExecutable(self.gpu, self.tuning, program, source, limits)


def open_webgpu(device: Device, gpu: Gpu) -> WebGpuBackend:
    tuning = (SOFTWARE if device.is_software else Tuning()).overridden().within(gpu.abilities)
    tuning = replace(tuning, **dict.fromkeys(device.left_out, False))
    offered = [name for name in FAST_PATHS if getattr(tuning, name)]
    return open_tested(lambda switches: WebGpuBackend(device, gpu, replace(tuning, **switches)), offered)
