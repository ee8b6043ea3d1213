"""Tensor overrides: parts of a GPU's stage that stay on the CPU.

The unit is a block, the ops from one update of the hidden states to the next: an attention, an FFN, the embedding or
the output head. Only hidden states then cross between the devices.
"""

from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from itertools import groupby

from .backends.base import Backend, Executable
from .batch import Batch, Limits
from .errors import BackendError
from .ops import Buffer, Embed, Op, Program
from .tensors import Floats, Tensor, TensorSource

Overrides = tuple[tuple[str, str], ...]  # (a shell pattern for tensor names, "cpu" or "gpu"); the first match applies
Block = tuple[Op, ...]


def blocks_of(ops: Sequence[Op], hidden: Buffer) -> Iterator[Block]:
    start = 0
    for end in range(1, len(ops) + 1):
        updates = [getattr(one, "out", None) == hidden for one in ops[end - 1 : end + 1]]  # an adapter adds a second
        if updates == [True, False] or end == len(ops):
            yield tuple(ops[start:end])
            start = end


def is_offloaded(block: Block, overrides: Overrides) -> bool:
    """Whether any of the block's matrices is meant for the CPU."""
    if not overrides:
        return False
    names = (tensor.name for tensor in Program(block, None, Buffer("", 0)).tensors if len(tensor.shape) > 1)
    return any(next((to for pattern, to in overrides if fnmatchcase(name, pattern)), "") == "cpu" for name in names)


class OffloadingBackend:
    """A GPU and its host's CPU, as one backend."""

    def __init__(self, gpu: Backend, cpu: Backend, overrides: Overrides) -> None:
        self.device, self.nominal_speed = gpu.device, gpu.nominal_speed
        self.efficient_rows, self.max_rows = cpu.efficient_rows, min(gpu.max_rows, cpu.max_rows)
        self._backends, self._overrides = (gpu, cpu), overrides

    def compile(self, program: Program, source: TensorSource, limits: Limits) -> "_Relay":
        if program.parts:
            raise BackendError("expert_cache and tensor overrides cannot be combined: remove one of them")
        hidden = program.input or next(op.out for op in program.ops if isinstance(op, Embed))
        runs = groupby(blocks_of(program.ops, hidden), key=lambda block: is_offloaded(block, self._overrides))
        runs = [(side, tuple(op for block in blocks for op in block)) for side, blocks in runs]
        segments: dict[bool, list[Program]] = {}
        route = []
        for index, (side, ops) in enumerate(runs):
            ends = hidden if index else program.input, hidden if index + 1 < len(runs) else program.result
            route.append((side, len(segments.setdefault(side, []))))
            segments[side].append(Program(ops, *ends))
        compiled = {
            side: self._backends[side].compile(Program.joined(parts), source, limits)
            for side, parts in segments.items()
        }
        return _Relay([(compiled[side], segment) for side, segment in route])


class _Relay:
    def __init__(self, route: list[tuple[Executable, int]]) -> None:
        self._route = route

    def run(self, batch: Batch, hidden: Floats | None, segment: int = 0) -> Floats:
        for executable, part in self._route:
            hidden = executable.run(batch, hidden, part)
        assert hidden is not None
        return hidden

    def reload(self, tensor: Tensor) -> None:
        raise NotImplementedError("an expert cache is refused along with overrides")

    def close(self) -> None:
        for executable, part in self._route:
            if part == 0:
                executable.close()
