"""Records work into command buffers, and submits them."""

import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .api import check, ffi, lib, vk
from .gpu import PUSH_BYTES, Gpu, Kernel

_PATIENCE_SECONDS = 120  # for one submit, which is meant to take a fraction of a second


class Region(NamedTuple):
    """Bytes of a buffer."""

    buffer: Any
    offset: int
    size: int
    address: int

    def part(self, start: int, size: int | None = None) -> "Region":
        size = self.size - start if size is None else size
        assert 0 <= start <= start + size <= self.size
        return Region(self.buffer, self.offset + start, size, self.address + start)


# A region stands for its address, None for a null one, and a list for a structure with an address in it.
Argument = Region | None | int | float | list["Argument"]


class Dispatch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, ...]
    arguments: list[Argument]
    waits: bool = True  # False if it need not wait for the dispatch before it
    operations: float = 0  # arithmetic, where there is much; attention's is counted for each step


class Copy(NamedTuple):
    source: Region
    target: Region
    waits: bool = True


class Clear(NamedTuple):
    target: Region
    waits: bool = True


Work = Dispatch | Copy | Clear

_SHADERS = vk.VK_PIPELINE_STAGE_COMPUTE_SHADER_BIT
_SHADERS_AND_COPIES = _SHADERS | vk.VK_PIPELINE_STAGE_TRANSFER_BIT
_BETWEEN_SHADERS = vk.VkMemoryBarrier(
    srcAccessMask=vk.VK_ACCESS_SHADER_WRITE_BIT,
    dstAccessMask=vk.VK_ACCESS_SHADER_READ_BIT | vk.VK_ACCESS_SHADER_WRITE_BIT,
)
_BETWEEN_ANY = vk.VkMemoryBarrier(
    srcAccessMask=vk.VK_ACCESS_MEMORY_WRITE_BIT,
    dstAccessMask=vk.VK_ACCESS_MEMORY_READ_BIT | vk.VK_ACCESS_MEMORY_WRITE_BIT,
)


class Commands:
    """One thread's command buffers."""

    def __init__(self, gpu: Gpu) -> None:
        self.gpu = gpu
        self._pool = vk.vkCreateCommandPool(gpu.handle, vk.VkCommandPoolCreateInfo(queueFamilyIndex=gpu.family), None)
        self._fence = vk.vkCreateFence(gpu.handle, vk.VkFenceCreateInfo(), None)

    def record(self, work: Iterable[Work]) -> Any:
        """All that it writes is visible afterwards, to the host and to later command buffers."""
        settings = vk.VkCommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
        buffer, last = vk.vkAllocateCommandBuffers(self.gpu.handle, settings)[0], None
        vk.vkBeginCommandBuffer(buffer, vk.VkCommandBufferBeginInfo())
        for item in work:
            if last and item.waits:
                if isinstance(last, Dispatch) and isinstance(item, Dispatch):
                    _barrier(buffer, _SHADERS, _SHADERS, _BETWEEN_SHADERS)
                else:
                    _barrier(buffer, _SHADERS_AND_COPIES, _SHADERS_AND_COPIES, _BETWEEN_ANY)
            self._add(buffer, item)
            last = item
        _barrier(buffer, _SHADERS_AND_COPIES, _SHADERS_AND_COPIES | vk.VK_PIPELINE_STAGE_HOST_BIT, _BETWEEN_ANY)
        check(lib.vkEndCommandBuffer(buffer))
        return buffer

    def run(self, recorded: Sequence[Any], first: Sequence[Work] = ()) -> None:
        """One submit. `first` is recorded just for it."""
        once = [self.record(first)] if first else []
        self.gpu.run([*once, *recorded], self._fence, _PATIENCE_SECONDS)
        if once:
            vk.vkFreeCommandBuffers(self.gpu.handle, self._pool, 1, once)

    def do(self, *work: Work) -> None:
        self.run([], work)

    def close(self) -> None:
        vk.vkDestroyFence(self.gpu.handle, self._fence, None)
        vk.vkDestroyCommandPool(self.gpu.handle, self._pool, None)

    def _add(self, buffer: Any, item: Work) -> None:
        match item:
            case Dispatch(kernel, grid, arguments):
                lib.vkCmdBindPipeline(buffer, vk.VK_PIPELINE_BIND_POINT_COMPUTE, self.gpu.pipeline(kernel))
                pushed = _packed(arguments).ljust(PUSH_BYTES, b"\0")
                lib.vkCmdPushConstants(buffer, self.gpu.layout, vk.VK_SHADER_STAGE_COMPUTE_BIT, 0, len(pushed), pushed)
                lib.vkCmdDispatch(buffer, *(*grid, 1, 1)[:3])
            case Copy(source, target):
                span = ffi.new("VkBufferCopy*", (source.offset, target.offset, min(source.size, target.size)))
                lib.vkCmdCopyBuffer(buffer, source.buffer, target.buffer, 1, span)
            case Clear(target):
                lib.vkCmdFillBuffer(buffer, target.buffer, target.offset, target.size, 0)


def _barrier(buffer: Any, before: int, after: int, barrier: Any) -> None:
    lib.vkCmdPipelineBarrier(buffer, before, after, 0, 1, ffi.addressof(barrier), 0, ffi.NULL, 0, ffi.NULL)


def _packed(arguments: list[Argument]) -> bytes:
    """As GLSL lays out push constants: addresses, and structures that hold them, start at multiples of 8."""
    packed = b""
    for argument in arguments:
        if isinstance(argument, int | float):
            packed += struct.pack("I" if isinstance(argument, int) else "f", argument)
        else:
            wide = (
                _packed(argument)
                if isinstance(argument, list)
                else struct.pack("Q", argument.address if argument else 0)
            )
            packed += bytes(len(packed) % 8) + wide + bytes(len(wide) % 8)
    return packed
