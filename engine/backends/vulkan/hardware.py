"""What a physical device can do."""

from typing import Any

from ..carve_out import find_carve_out
from .api import chained, ffi, lib, version, vk
from .fragments import Fragment, usable_fragments
from .heaps import Heap, free_memory, model_heaps
from .instance import instance

LEAST_THREADS = 256  # of a workgroup
LEAST_SHARED_BYTES = 32 << 10


def find_hardware(validate: bool) -> list["Hardware"]:
    """Discrete GPUs first, software last. A GPU that has two drivers appears once."""
    handle = instance(validate)
    try:
        found = [Hardware(handle, physical) for physical in vk.vkEnumeratePhysicalDevices(handle)]
    except vk.VkErrorInitializationFailed:  # drivers are installed, and none has a device
        return []
    unique: dict[tuple[str, bytes], Hardware] = {}
    for hardware in sorted(found, key=lambda each: (each.is_software, each.is_unified, bool(each.problem))):
        unique.setdefault(("", hardware.uuid) if any(hardware.uuid) else (hardware.name, b""), hardware)
    return list(unique.values())


class Hardware:
    def __init__(self, instance_handle: Any, handle: Any) -> None:
        self.handle = handle
        self._properties = vk.VkPhysicalDeviceProperties()
        lib.vkGetPhysicalDeviceProperties(handle, ffi.addressof(self._properties))
        self.name = ffi.string(self._properties.deviceName).decode(errors="replace")
        self.limits = self._properties.limits
        self.is_nvidia = self._properties.vendorID == 0x10DE
        self.is_software = self._properties.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_CPU
        self.is_unified = self.is_software or self._properties.deviceType == vk.VK_PHYSICAL_DEVICE_TYPE_INTEGRATED_GPU
        self.extensions = {each.extensionName for each in vk.vkEnumerateDeviceExtensionProperties(handle, None)}
        self.uuid, self.driver, self.problem, self.uses_host_memory = b"", "", "", self.is_unified
        self.fragments: list[Fragment] = []  # the shaders use the first
        if self._properties.apiVersion < version(1, 2):
            self.problem = "its driver lacks Vulkan 1.2: update it"
            return
        has_1_3 = self._properties.apiVersion >= version(1, 3)
        has_matrices = has_1_3 and "VK_KHR_cooperative_matrix" in self.extensions

        basics, sizes = vk.VkPhysicalDeviceVulkan11Properties(), vk.VkPhysicalDeviceVulkan13Properties()
        driver = vk.VkPhysicalDeviceVulkan12Properties()
        properties = [vk.VkPhysicalDeviceProperties2(), basics, driver] + [sizes] * has_1_3
        lib.vkGetPhysicalDeviceProperties2(handle, ffi.addressof(chained(properties)))
        older, newer = vk.VkPhysicalDeviceVulkan12Features(), vk.VkPhysicalDeviceVulkan13Features()
        matrices = vk.VkPhysicalDeviceCooperativeMatrixFeaturesKHR()
        features = [vk.VkPhysicalDeviceFeatures2(), older] + [newer] * has_1_3 + [matrices] * has_matrices
        lib.vkGetPhysicalDeviceFeatures2(handle, ffi.addressof(chained(features)))

        self.uuid = bytes(basics.deviceUUID)
        self.driver = b" ".join(map(ffi.string, (driver.driverName, driver.driverInfo))).decode(errors="replace")
        self.driver += f" {self._properties.driverVersion:#x}"
        self.largest_allocation: int = basics.maxMemoryAllocationSize
        self.max_threads: int = min(self.limits.maxComputeWorkGroupInvocations, self.limits.maxComputeWorkGroupSize[0])
        compute = vk.VK_SHADER_STAGE_COMPUTE_BIT
        self.has_subgroups = bool(
            basics.subgroupSupportedStages & compute
            and basics.subgroupSupportedOperations & vk.VK_SUBGROUP_FEATURE_ARITHMETIC_BIT
        )
        # Emulated, it would be slower than floats. On a software device, speed is not the point.
        self.has_integer_dot = bool(
            newer.shaderIntegerDotProduct and (sizes.integerDotProduct4x8BitPackedSignedAccelerated or self.is_software)
        )
        # For cooperative matrices. Where there is a choice, 32 suits them best.
        self.can_fix_subgroup_size = bool(newer.subgroupSizeControl and sizes.requiredSubgroupSizeStages & compute)
        self.subgroup_size: int = min(max(32, sizes.minSubgroupSize), sizes.maxSubgroupSize)
        is_fixed = self.can_fix_subgroup_size or sizes.minSubgroupSize == sizes.maxSubgroupSize
        needs = matrices.cooperativeMatrix, older.shaderFloat16, older.vulkanMemoryModel, newer.computeFullSubgroups
        if is_fixed and all(needs) and older.vulkanMemoryModelDeviceScope:
            has_mixed_dot = sizes.integerDotProduct4x8BitPackedMixedSignednessAccelerated
            self.fragments = usable_fragments(self._offered_fragments(instance_handle), driver.driverID, has_mixed_dot)

        if not older.bufferDeviceAddress:
            self.problem = "its driver lacks buffer device addresses: update it"
        elif self.max_threads < LEAST_THREADS or self.limits.maxComputeSharedMemorySize < LEAST_SHARED_BYTES:
            self.problem = "its workgroups are too small for the kernels: use the CPU"

        self._memory = vk.VkPhysicalDeviceMemoryProperties()
        lib.vkGetPhysicalDeviceMemoryProperties(handle, ffi.addressof(self._memory))
        self.memory_types = list(self._memory.memoryTypes)[: self._memory.memoryTypeCount]
        self.heap_size = sum(heap.size for heap in self.heaps())
        self._ids = self._properties.vendorID, self._properties.deviceID
        self.uses_host_memory = self.is_unified and not find_carve_out(*self._ids).is_own_pool

    def heaps(self) -> list[Heap]:
        """Those that hold a model, with their budgets of this moment."""
        budgets: list[int | None] = [None] * self._memory.memoryHeapCount
        if "VK_EXT_memory_budget" in self.extensions:
            answers = [vk.VkPhysicalDeviceMemoryProperties2(), told := vk.VkPhysicalDeviceMemoryBudgetPropertiesEXT()]
            lib.vkGetPhysicalDeviceMemoryProperties2(self.handle, ffi.addressof(chained(answers)))
            budgets = [max(0, told.heapBudget[number] - told.heapUsage[number]) for number in range(len(budgets))]
        heaps = [
            Heap(number, heap.size, bool(heap.flags & vk.VK_MEMORY_HEAP_DEVICE_LOCAL_BIT), budget)
            for number, (heap, budget) in enumerate(zip(self._memory.memoryHeaps, budgets, strict=False))
        ]
        return model_heaps(heaps, self.is_unified)

    def free_memory(self) -> int:
        return free_memory(self.heaps(), find_carve_out(*self._ids) if self.is_unified else None)

    def _offered_fragments(self, instance_handle: Any) -> set[Fragment]:
        """With F16 factors and F32 sums."""
        name = "vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR"
        # The binding's own wrapper leaves sType unset.
        query = ffi.cast(f"PFN_{name}", lib.vkGetInstanceProcAddr(instance_handle, name.encode()))
        count = ffi.new("uint32_t*")
        query(self.handle, count, ffi.NULL)
        kinds = ffi.new("VkCooperativeMatrixPropertiesKHR[]", [vk.VkCooperativeMatrixPropertiesKHR()] * count[0])
        query(self.handle, count, kinds)
        half, single = vk.VK_COMPONENT_TYPE_FLOAT16_KHR, vk.VK_COMPONENT_TYPE_FLOAT32_KHR
        wanted = half, half, single, single, vk.VK_SCOPE_SUBGROUP_KHR
        return {
            Fragment(kind.MSize, kind.NSize, kind.KSize)
            for kind in kinds
            if (kind.AType, kind.BType, kind.CType, kind.ResultType, kind.scope) == wanted
        }
