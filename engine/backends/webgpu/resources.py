"""Where everything of a program lies on the device, and how a dispatch names it."""

import struct
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from ...graph.batch import Limits
from ...graph.buffers import Buffer
from ...graph.ops import ExpertFfn, GatedMatmul, HeadMatmul, Matmul
from ...graph.program import Program
from ...graph.tensors import TensorSource
from ..gpu.recording import Bucket
from ..gpu.step_buffer import StepBuffer, Tiling
from .gpu import Dispatch, Gpu, Region
from .memory import Memory, stride_of
from .sources import shader
from .tuning import Tuning
from .weights import Weights

Argument = Region | float | None  # a buffer, a field of the uniform, or a buffer that will not be read


def power_of_two_from(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _multiplied_by_codes(program: Program) -> Iterable[Buffer]:
    found: list[Buffer] = []
    for op in program.ops:
        if isinstance(op, Matmul | GatedMatmul | HeadMatmul | ExpertFfn):
            has_codes = any(one.format.block_values > 1 for one in Program((op,), None, op.x).matrices)
            found += ((op.x, op.gated) if isinstance(op, ExpertFfn) else (op.x,)) * has_codes
    return dict.fromkeys(found)


class Resources:
    def __init__(
        self,
        memory: Memory,
        tuning: Tuning,
        program: Program,
        source: TensorSource,
        limits: Limits,
        tilings: set[Tiling],
    ) -> None:
        self.memory, self.tuning, self.limits, self.largest = memory, tuning, limits, Bucket.largest(limits)
        self.weights = Weights(source, memory)
        self.step_buffer = StepBuffer(limits, lambda size: np.zeros(size // 4, np.int32), tilings)
        self.batch = memory.take(self.step_buffer.words.nbytes)
        self.pool_sizes = program.pools(limits)
        self.pools = {owner: memory.pool(size.on_device, size.item_bytes) for owner, size in self.pool_sizes.items()}
        self.operands = {  # see packing.wgsl
            buffer: memory.take(self.floats(buffer).size * 3 // 8)
            for buffer in (_multiplied_by_codes(program) if tuning.packed_dot else ())
        }
        self._nothing = memory.take(16)

    @property
    def gpu(self) -> Gpu:
        return self.memory.gpu

    def floats(self, buffer: Buffer) -> Region:
        return self.memory.scratch(buffer, self.largest.rows_of(buffer) * stride_of(buffer) * 4)

    def section(self, name: str | Tiling) -> int:
        """Where it starts in the step buffer, in words."""
        return self.step_buffer.offsets[name] // 4

    def dispatch(
        self, name: str, threads: int, grid: Sequence[int], constants: Mapping[str, object], **arguments: Argument
    ) -> Dispatch:
        """The arguments are named as in the shader."""
        paths = {
            "f16": self.tuning.f16,
            "subgroups": self.tuning.subgroups,
            "is_browser": self.gpu.abilities.is_browser,
        }
        code = shader(name, threads=threads, **paths, **constants)
        uniform = struct.pack("<" + "".join(code.fields.values()), *map(arguments.pop, code.fields))
        regions = [
            self.batch if one == "batch" else arguments.pop(one) or self._nothing
            for one in code.bindings
            if one != "sizes"
        ]
        buffers = tuple(region.buffer for region in regions if isinstance(region, Region))
        assert len(buffers) == len(regions) and not arguments
        across, down, deep = (*grid, 1, 1)[:3]
        return Dispatch(code, (across, down, deep), uniform, buffers)
