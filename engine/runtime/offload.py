"""CPU offload: the parts of a GPU's stage that overrides name, or that its backend does not support, run on the CPU.

The unit is a block, the ops between two points at which nothing but the hidden states is live: an attention, an FFN,
the embedding or the output head. Only hidden states then cross between the devices.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache
from itertools import groupby

from ..arrays import Floats
from ..backends.base import Backend, Executable
from ..backends.detect import Choice, open_backend
from ..errors import BackendError
from ..graph.batch import Batch, Limits
from ..graph.ops import Buffer, Op, Pointwise
from ..graph.program import Program, live_after
from ..graph.tensors import Tensor, TensorSource

Overrides = tuple[tuple[str, str], ...]  # (a shell pattern for tensor names, "cpu" or "gpu"); the first match applies
Block = tuple[Op, ...]


def open_with_fallback(choice: Choice) -> "OffloadingBackend":
    return OffloadingBackend(open_backend(choice)[0], cpu_opener(choice))


def cpu_opener(choice: Choice) -> Callable[[], Backend]:
    """Most models need no CPU beside their GPU, so it is opened when the first one does."""
    return cache(lambda: open_backend(Choice(pin="cpu", forbid=choice.forbid, threads=choice.threads))[0])


def blocks_of(ops: Sequence[Op], hidden: Buffer) -> Iterator[Block]:
    start = 0
    for end, live in enumerate(live_after(ops, [hidden]), 1):
        crossing = {buffer for buffer in live if not buffer.lasts}
        if (crossing == {hidden} and hidden in ops[end - 1].flow.writes) or end == len(ops):
            yield tuple(ops[start:end])
            start = end


def is_overridden(block: Block, overrides: Overrides) -> bool:
    """Whether any of the block's matrices is meant for the CPU."""
    if not overrides:
        return False
    names = (tensor.name for tensor in Program(block, None, Buffer("", 0)).tensors if len(tensor.shape) > 1)
    return any(next((to for pattern, to in overrides if fnmatchcase(name, pattern)), "") == "cpu" for name in names)


def _shared(program: Program) -> set[object]:
    return {*program.caches, *(buffer for buffer in program.buffers if buffer.lasts)}


class OffloadingBackend:
    """A device and its host's CPU, as one backend."""

    def __init__(self, main: Backend, open_cpu: Callable[[], Backend], overrides: Overrides = ()) -> None:
        self.device, self.nominal_speed = main.device, main.nominal_speed
        self.efficient_rows, self.max_rows = main.efficient_rows, main.max_rows
        self._main, self._open_cpu, self._overrides = main, open_cpu, overrides

    def supports(self, op: Op) -> bool:
        return self._main.supports(op) or self._open_cpu().supports(op)

    def describe_fallback(self, program: Program) -> str:
        """What runs on the CPU whatever the overrides say. Empty if nothing does."""
        declined = Counter(type(op).__name__ for op in program.ops if not self._main.supports(op))
        if not declined:
            return ""
        kinds = " and ".join(f"{count} {name}" for name, count in declined.items())
        return f"the blocks with {kinds} ops, which {self.device.backend} does not support in this model's shapes"

    def compile(self, program: Program, source: TensorSource, limits: Limits) -> Executable:
        if not self._overrides and all(map(self._main.supports, program.ops)):
            return self._main.compile(program, source, limits)
        if program.parts:
            raise BackendError(
                "expert_cache cannot be used while part of the stage runs on the CPU: "
                "remove it or the tensor overrides, or use --backend cpu"
            )
        hidden = program.carried
        if not hidden:  # an image encoder is one block
            return (self._open_cpu() if self._is_for_cpu(program.ops) else self._main).compile(program, source, limits)
        blocks = list(blocks_of(program.ops, hidden))

        def is_for_cpu(block: Block) -> bool:
            """Images' rows arrive where the program begins, so all that read them run there."""
            reads_images = any(isinstance(op, Pointwise) and op.only_images for op in block)
            return self._is_for_cpu(blocks[0] if reads_images else block)

        runs = groupby(blocks, key=is_for_cpu)
        runs = [(on_cpu, tuple(op for block in run for op in block)) for on_cpu, run in runs]
        segments: dict[bool, list[Program]] = {}
        order = []
        for index, (on_cpu, ops) in enumerate(runs):
            ends = hidden if index else program.input, hidden if index + 1 < len(runs) else program.result
            order.append((on_cpu, len(segments.setdefault(on_cpu, []))))
            segments[on_cpu].append(Program(ops, *ends))
        joined = {on_cpu: Program.joined(parts) for on_cpu, parts in segments.items()}
        if len(joined) == 2 and not _shared(joined[True]).isdisjoint(_shared(joined[False])):
            raise BackendError(
                "layers that share a KV cache or an indexer would be on two devices: override all of them, or none"
            )
        compiled = {
            on_cpu: (self._open_cpu() if on_cpu else self._main).compile(part, source, limits)
            for on_cpu, part in joined.items()
        }
        return SplitExecutable([(compiled[on_cpu], segment) for on_cpu, segment in order])

    def _is_for_cpu(self, block: Block) -> bool:
        return is_overridden(block, self._overrides) or not all(map(self._main.supports, block))


class SplitExecutable:
    """Runs the segments of two executables in turn."""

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
