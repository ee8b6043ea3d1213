"""Device memory. Shaders reach it by address, so maxStorageBufferRange limits nothing; one allocation's size does."""

import mmap
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ...arrays import Bytes
from ...errors import BackendError
from ...units import format_size, round_up
from .api import OUT_OF_MEMORY, check, ffi, lib, vk
from .commands import Clear, Commands, Copy, Region
from .gpu import HOST_MEMORY_EXTENSION

_ALIGNMENT = 256
_LEAST_SLAB = 256 << 10
_MOST_ALLOCATIONS = 2048  # half of what every driver allows
_STAGING_BYTES = 32 << 20
_USAGE = (
    vk.VK_BUFFER_USAGE_STORAGE_BUFFER_BIT
    | lib.VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
    | vk.VK_BUFFER_USAGE_TRANSFER_DST_BIT
)
_ON_DEVICE, _CACHED = vk.VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT, vk.VK_MEMORY_PROPERTY_HOST_CACHED_BIT
_MAPPABLE = vk.VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | vk.VK_MEMORY_PROPERTY_HOST_COHERENT_BIT


class Mapped(NamedTuple):
    """Memory that the host reads and writes, and that the device copies from and to."""

    region: Region
    bytes: Bytes


class Pool(NamedTuple):
    """Items of one size, over as many allocations as they need."""

    slabs: list[Region]
    item_bytes: int
    addresses: Region  # of each item
    host_slabs: list[Region]  # with the items that follow, which only copies reach

    def item(self, index: int) -> Region:
        count = self.addresses.size // 8
        slabs, index = (self.slabs, index) if index < count else (self.host_slabs, index - count)
        slab, place = divmod(index, slabs[0].size // self.item_bytes)
        return slabs[slab].part(place * self.item_bytes, self.item_bytes)


class Memory:
    """All that one executable allocates. Device memory starts as zeros."""

    def __init__(self, commands: Commands) -> None:
        self._commands, self._gpu = commands, commands.gpu
        self._largest = self._gpu.tuning.allocation_kib << 10
        # Smaller things share slabs, since allocations are counted. Larger ones would leave too much of a slab empty.
        self._own_from = min(max(1 << 20, self._gpu.hardware.heap_size // _MOST_ALLOCATIONS), self._largest // 8)
        self._allocations: dict[Any, Any] = {}  # by buffer
        self._gaps: list[Region] = []
        self._staging: Mapped | None = None

    def take(self, size: int) -> Region:
        padded = round_up(size, _ALIGNMENT)
        if padded >= self._own_from:
            return self._cleared(padded).part(0, size)
        index = next((index for index, gap in enumerate(self._gaps) if gap.size >= padded), -1)
        if index < 0:
            growing = max(_LEAST_SLAB << len(self._gaps), padded)
            self._gaps.append(self._cleared(min(growing, round_up(8 * self._own_from, _ALIGNMENT))))
        gap = self._gaps[index]
        self._gaps[index] = gap.part(padded)
        return gap.part(0, size)

    def take_items(self, count: int, item_bytes: int) -> list[Region]:
        return list(map(self.take, self._slab_sizes(count, item_bytes)))

    def pool(self, count: int, item_bytes: int, on_host: int = 0) -> Pool:
        slabs = self.take_items(count, item_bytes)
        addresses = [np.uint64(slab.address) + np.arange(0, slab.size, item_bytes, dtype=np.uint64) for slab in slabs]
        host_slabs = [self._allocate(size, on_host=True) for size in self._slab_sizes(on_host, item_bytes)]
        return Pool(slabs, item_bytes, self.upload(np.concatenate(addresses)), host_slabs)

    def upload(self, array: np.ndarray) -> Region:
        contents = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        target, staging = self.take(len(contents)), self.staging(len(contents))
        staging.bytes[: len(contents)] = contents
        self._commands.do(Copy(staging.region, target))
        return target

    def mapped(self, size: int) -> Mapped:
        region = self._allocate(size, on_host=True)
        contents = np.frombuffer(
            vk.vkMapMemory(self._gpu.handle, self._allocations[region.buffer], 0, size, 0), np.uint8
        )
        contents[:] = 0
        return Mapped(region, contents)

    def imported(self, memory: Bytes) -> list[Region]:
        """Slabs of equal size, but for the last, that the device can copy from. None if the driver cannot do that.

        The memory starts on a page, and has its last page to itself.
        """
        step, slabs = round_up(self._largest, mmap.PAGESIZE), []
        if HOST_MEMORY_EXTENSION not in self._gpu.hardware.extensions:
            return []
        try:
            for start in range(0, memory.size, step):
                size = round_up(min(step, memory.size - start), mmap.PAGESIZE)
                slabs.append(self._import(ffi.cast("void*", memory.ctypes.data + start), size))
        except vk.VkError:
            for slab in slabs:
                self.free(slab)
            return []
        return slabs

    def staging(self, least: int) -> Mapped:
        """For uploads, until the next call."""
        if self._staging is None or self._staging.region.size < least:
            self.drop_staging()
            self._staging = self.mapped(round_up(max(least, min(4 * least, _STAGING_BYTES)), _LEAST_SLAB))
        return self._staging

    def drop_staging(self) -> None:
        if self._staging:
            self.free(self._staging.region)
        self._staging = None

    def temporary(self, size: int) -> Region:
        """For the caller to free."""
        return self._allocate(round_up(size, _ALIGNMENT), on_host=False)

    def free(self, region: Region) -> None:
        self._free(region.buffer)

    def close(self) -> None:
        for buffer in list(self._allocations):
            self._free(buffer)

    def _slab_sizes(self, count: int, item_bytes: int) -> list[int]:
        """As few as hold the items. All but the last are equal."""
        most = max(1, self._largest // item_bytes)
        return [min(most, count - first) * item_bytes for first in range(0, count, most)]

    def _free(self, buffer: Any) -> None:
        vk.vkDestroyBuffer(self._gpu.handle, buffer, None)
        vk.vkFreeMemory(self._gpu.handle, self._allocations.pop(buffer), None)

    def _cleared(self, size: int) -> Region:
        region = self._allocate(size, on_host=False)
        self._commands.do(Clear(region))
        return region

    def _allocate(self, size: int, on_host: bool) -> Region:
        device, hardware = self._gpu.handle, self._gpu.hardware
        if size > hardware.largest_allocation:
            raise BackendError(
                f"a buffer of {format_size(size)} is more than this GPU allocates at once: use --backend cpu"
            )
        buffer = vk.vkCreateBuffer(device, vk.VkBufferCreateInfo(size=size, usage=_USAGE), None)
        self._allocations[buffer] = ffi.NULL
        needs = vk.vkGetBufferMemoryRequirements(device, buffer)
        self._allocations[buffer] = self._first_to_fit(needs, on_host)
        vk.vkBindBufferMemory(device, buffer, self._allocations[buffer], 0)
        request = vk.VkBufferDeviceAddressInfo(buffer=buffer)
        return Region(buffer, 0, size, lib.vkGetBufferDeviceAddress(device, ffi.addressof(request)))

    def _first_to_fit(self, needs: Any, on_host: bool) -> Any:
        """Memory of the first heap that has room."""
        hardware, allowed = self._gpu.hardware, needs.memoryTypeBits
        if on_host:
            kinds = [self._host_type(allowed)]
        else:  # drivers list the plainest of a heap's types first
            of_heaps = (self._types(allowed, heap.number) for heap in hardware.heaps() if heap.has_room(needs.size))
            kinds = [max(of_heap, key=lambda kind: of_heap[kind] & _ON_DEVICE) for of_heap in of_heaps if of_heap]
        addressed = vk.VkMemoryAllocateFlagsInfo(flags=lib.VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT)
        for kind in kinds:
            settings = vk.VkMemoryAllocateInfo(pNext=addressed, allocationSize=needs.size, memoryTypeIndex=kind)
            with suppress(vk.VkErrorOutOfDeviceMemory):
                return vk.vkAllocateMemory(self._gpu.handle, settings, None)
        raise BackendError(OUT_OF_MEMORY)

    def _import(self, pointer: Any, size: int) -> Region:
        device, kind = self._gpu.handle, vk.VK_EXTERNAL_MEMORY_HANDLE_TYPE_HOST_ALLOCATION_BIT_EXT
        offered = vk.VkMemoryHostPointerPropertiesEXT()
        function = lib.vkGetDeviceProcAddr(device, b"vkGetMemoryHostPointerPropertiesEXT")
        check(
            ffi.cast("PFN_vkGetMemoryHostPointerPropertiesEXT", function)(device, kind, pointer, ffi.addressof(offered))
        )
        external, usage = vk.VkExternalMemoryBufferCreateInfo(handleTypes=kind), vk.VK_BUFFER_USAGE_TRANSFER_SRC_BIT
        buffer = vk.vkCreateBuffer(device, vk.VkBufferCreateInfo(pNext=external, size=size, usage=usage), None)
        self._allocations[buffer] = ffi.NULL
        if not (allowed := offered.memoryTypeBits & vk.vkGetBufferMemoryRequirements(device, buffer).memoryTypeBits):
            raise vk.VkError
        importing = vk.VkImportMemoryHostPointerInfoEXT(handleType=kind)
        importing.pHostPointer = pointer
        kind = self._host_type(allowed)
        settings = vk.VkMemoryAllocateInfo(pNext=importing, allocationSize=size, memoryTypeIndex=kind)
        self._allocations[buffer] = vk.vkAllocateMemory(device, settings, None)
        vk.vkBindBufferMemory(device, buffer, self._allocations[buffer], 0)
        return Region(buffer, 0, size, 0)

    def _types(self, allowed: int, heap: int | None = None) -> dict[int, int]:
        """The flags of each memory type that is allowed, and lies in the heap if one is given."""
        return {
            index: kind.propertyFlags
            for index, kind in enumerate(self._gpu.hardware.memory_types)
            if allowed >> index & 1 and heap in (None, kind.heapIndex)
        }

    def _host_type(self, allowed: int) -> int:
        kinds = self._types(allowed)

        def fitness(index: int) -> tuple[bool, ...]:
            flags = kinds[index]
            return flags & _MAPPABLE == _MAPPABLE, bool(flags & _CACHED), not flags & _ON_DEVICE

        return max(kinds, key=fitness)
