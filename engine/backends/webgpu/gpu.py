"""What the backend asks of a WebGPU device. Everything that crosses this seam is plain data."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from ...arrays import Bytes

# WebGPU's default limits, which every device has.
LEAST_BINDING_BYTES = 128 << 20
WORKGROUP_BYTES = 16 << 10
MOST_THREADS = 256
MOST_WORKGROUPS = 65535  # in each dimension
UNIFORM_BYTES = 256  # the alignment of a binding, and so the room for a dispatch's sizes

MOST_BINDING_BYTES = 1 << 30  # where a device offers more than the least


@dataclass(frozen=True, kw_only=True)
class Abilities:
    binding_bytes: int = LEAST_BINDING_BYTES
    subgroups: bool = False
    f16: bool = False
    packed_dot: bool = False  # in hardware: where it is emulated, F32 is faster
    is_browser: bool = False  # whose WGSL must enable subgroups, while wgpu's must not


class Region(NamedTuple):
    buffer: int
    size: int
    offset: int = 0

    def part(self, offset: int, size: int) -> "Region":
        return Region(self.buffer, size, self.offset + offset)


class Shader(NamedTuple):
    """WGSL with the entry point `main`."""

    name: str
    source: str
    bindings: Mapping[str, str]  # in order, with WebGPU's name for the type of each. The first is the uniform
    fields: Mapping[str, str]  # of the uniform, with `struct`'s letter for each


class Dispatch(NamedTuple):
    shader: Shader
    grid: tuple[int, int, int]
    uniform: bytes
    buffers: tuple[int, ...]  # each is bound whole


class Copy(NamedTuple):
    """Between two buffers."""

    source: Region
    target: Region


class Write(NamedTuple):
    target: Region
    data: Bytes


class Gpu(Protocol):
    """Any thread may call it. It raises BackendError."""

    abilities: Abilities

    def allocate(self, size: int) -> int:
        """A buffer of zeros."""
        ...

    def load(self, target: Region, weights: Bytes) -> None:
        """They are [items, bytes], and a tab may have them already."""
        ...

    def record(self, dispatches: Sequence[Dispatch]) -> int: ...

    def run(self, writes: Sequence[Write], copies: Sequence[Copy], recording: int | None, result: Region) -> Bytes:
        """In this order and in one submit. It waits for the result, even for an empty one."""
        ...

    def free(self, things: Sequence[int]) -> None:
        """Buffers and recordings."""
        ...
