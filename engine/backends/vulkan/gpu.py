"""An opened device: its queue and its pipelines, which all the stages on it share."""

import struct
import threading
import time
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ...errors import BackendError
from ..host import yield_core
from .api import DEVICE_LOST, chained, check, ffi, lib, vk
from .hardware import Hardware
from .instance import raise_findings
from .spirv import module_name, read_module
from .tuning import Tuning

PUSH_BYTES = 128  # what every device has
_POLL_SECONDS = 0.02
_COOPERATIVE_IDS = 40, 41, 42, 43  # cooperative.glsl's constants
HOST_MEMORY_EXTENSION = "VK_EXT_external_memory_host"
# The last must be enabled if it is offered.
_OPTIONAL_EXTENSIONS = ("VK_EXT_memory_budget", HOST_MEMORY_EXTENSION, "VK_KHR_portability_subset")


class Kernel(NamedTuple):
    shader: str
    threads: int
    constants: tuple[tuple[int, int], ...] = ()  # (constant_id, value)
    integer_dot: bool = False


def supported(tuning: Tuning, hardware: Hardware) -> Tuning:
    """Without what the device lacks."""
    return replace(
        tuning,
        subgroups=tuning.subgroups and hardware.has_subgroups,
        integer_dot=tuning.integer_dot and hardware.has_integer_dot,
        cooperative_matrices=tuning.cooperative_matrices and bool(hardware.fragments),
        vector_threads=min(tuning.vector_threads, power_of_two_within(hardware.max_threads)),
        block_threads=min(tuning.block_threads, power_of_two_within(hardware.max_threads)),
        allocation_kib=min(tuning.allocation_kib, hardware.largest_allocation >> 10),
    )


def power_of_two_within(limit: int) -> int:
    return 1 << limit.bit_length() - 1


def power_of_two_from(least: int) -> int:
    return 1 << (least - 1).bit_length()


class Gpu:
    def __init__(self, hardware: Hardware, tuning: Tuning) -> None:
        self.hardware, self.tuning = hardware, supported(tuning, hardware)
        families = vk.vkGetPhysicalDeviceQueueFamilyProperties(hardware.handle)
        # A queue without graphics does not hold up the desktop.
        self.family = min(
            (index for index, family in enumerate(families) if family.queueFlags & vk.VK_QUEUE_COMPUTE_BIT),
            key=lambda index: families[index].queueFlags & vk.VK_QUEUE_GRAPHICS_BIT,
        )
        self.handle = self._create_device()
        self._queue = vk.vkGetDeviceQueue(self.handle, self.family, 0)
        arguments = vk.VkPushConstantRange(vk.VK_SHADER_STAGE_COMPUTE_BIT, 0, PUSH_BYTES)
        layout = vk.VkPipelineLayoutCreateInfo(pPushConstantRanges=[arguments])
        self.layout = vk.vkCreatePipelineLayout(self.handle, layout, None)
        self._pipelines: dict[Kernel, Any] = {}
        self._submitting, self._compiling = threading.Lock(), threading.Lock()
        self._failure = ""
        self._destroy = weakref.finalize(self, _destroy, self.handle, self.layout, self._pipelines)
        self._destroy.atexit = False

    def pipeline(self, kernel: Kernel) -> Any:
        if kernel not in self._pipelines:
            with self._compiling:
                self._pipelines[kernel] = self._pipelines.get(kernel) or self._compile(kernel)
        return self._pipelines[kernel]

    @property
    def has_failed(self) -> bool:
        return bool(self._failure)

    def run(self, command_buffers: Sequence[Any], fence: Any, patience: float) -> None:
        """One submit, which is waited for. After a loss or a hang, every later one fails too."""
        raise_findings()
        if self._failure:
            raise BackendError(self._failure)
        buffers, fences = ffi.new("VkCommandBuffer[]", command_buffers), ffi.new("VkFence[]", [fence])
        submit = ffi.new("VkSubmitInfo*")
        submit.sType = vk.VK_STRUCTURE_TYPE_SUBMIT_INFO
        submit.commandBufferCount, submit.pCommandBuffers = len(buffers), buffers
        with self._submitting:
            result = lib.vkQueueSubmit(self._queue, 1, submit, fence)
        result = result or self._wait(fences, patience)
        if result == vk.VK_TIMEOUT:
            self._failure = f"the GPU did not answer for {patience:.0f} s: check its driver, or use --backend cpu"
        elif result == vk.VK_ERROR_DEVICE_LOST:
            self._failure = DEVICE_LOST
        if self._failure:
            self._destroy.detach()
            raise BackendError(self._failure)
        check(result or lib.vkResetFences(self.handle, 1, fences))
        raise_findings()

    def _wait(self, fences: Any, seconds: float) -> int:
        """Polls for as long as a decode step takes: a thread that has slept wakes late, and with cold caches."""
        deadline = time.monotonic() + (0 if self.hardware.is_unified else _POLL_SECONDS)  # there it costs the GPU power
        while time.monotonic() < deadline:
            if (status := lib.vkGetFenceStatus(self.handle, fences[0])) != vk.VK_NOT_READY:
                return status
            yield_core()
        return lib.vkWaitForFences(self.handle, 1, fences, True, int(seconds * 1e9))

    def _create_device(self) -> Any:
        dot, matrices = self.tuning.integer_dot, self.tuning.cooperative_matrices
        extensions = [name for name in _OPTIONAL_EXTENSIONS if name in self.hardware.extensions]
        features = [
            vk.VkPhysicalDeviceVulkan12Features(
                bufferDeviceAddress=True,
                shaderFloat16=matrices,
                vulkanMemoryModel=matrices,
                vulkanMemoryModelDeviceScope=matrices,
            )
        ]
        if dot or matrices:
            features.append(
                vk.VkPhysicalDeviceVulkan13Features(
                    shaderIntegerDotProduct=dot,
                    subgroupSizeControl=matrices and self.hardware.can_fix_subgroup_size,
                    computeFullSubgroups=matrices,
                    maintenance4=True,  # SPIR-V 1.6 gives the workgroup size by id
                )
            )
        if matrices:
            extensions.append("VK_KHR_cooperative_matrix")
            features.append(vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR(cooperativeMatrix=True))
        queue = vk.VkDeviceQueueCreateInfo(queueFamilyIndex=self.family, pQueuePriorities=[0.5])
        settings = vk.VkDeviceCreateInfo(
            pNext=chained(features), pQueueCreateInfos=[queue], ppEnabledExtensionNames=extensions
        )
        return vk.vkCreateDevice(self.hardware.handle, settings, None)

    def _compile(self, kernel: Kernel) -> Any:
        hardware, is_cooperative = self.hardware, kernel.shader.endswith("_cooperative")
        constants = {0: kernel.threads, **dict(kernel.constants)}
        if is_cooperative:
            constants.update(zip(_COOPERATIVE_IDS, (*hardware.fragments[0], hardware.subgroup_size), strict=True))
        values = struct.pack(f"{len(constants)}I", *constants.values())
        entries = [vk.VkSpecializationMapEntry(key, 4 * index, 4) for index, key in enumerate(constants)]
        specialization = vk.VkSpecializationInfo(len(entries), entries, len(values), ffi.from_buffer(values))
        size = vk.VkPipelineShaderStageRequiredSubgroupSizeCreateInfo(requiredSubgroupSize=hardware.subgroup_size)
        code = read_module(module_name(kernel.shader, subgroups=self.tuning.subgroups, integer_dot=kernel.integer_dot))
        module = vk.vkCreateShaderModule(self.handle, vk.VkShaderModuleCreateInfo(codeSize=len(code), pCode=code), None)
        try:
            stage = vk.VkPipelineShaderStageCreateInfo(
                pNext=size if is_cooperative and hardware.can_fix_subgroup_size else None,
                flags=lib.VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT * is_cooperative,
                stage=vk.VK_SHADER_STAGE_COMPUTE_BIT,
                module=module,
                pName="main",
                pSpecializationInfo=specialization,
            )
            settings = vk.VkComputePipelineCreateInfo(stage=stage, layout=self.layout)
            return vk.vkCreateComputePipelines(self.handle, None, 1, [settings], None)[0]
        finally:
            vk.vkDestroyShaderModule(self.handle, module, None)


def _destroy(device: Any, layout: Any, pipelines: dict[Kernel, Any]) -> None:
    """Every executable holds its Gpu, so by now nothing else of the device is left."""
    for pipeline in pipelines.values():
        vk.vkDestroyPipeline(device, pipeline, None)
    vk.vkDestroyPipelineLayout(device, layout, None)
    vk.vkDestroyDevice(device, None)
