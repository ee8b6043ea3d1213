"""CPU offload: the parts of a GPU's stage that overrides name, or that its backend does not support, run on the CPU.

The unit is a block, the ops between two points at which nothing but the hidden states is live: an attention, an FFN,
the embedding or the output head. Only hidden states then cross between the devices. The exception is a block of which
only the experts are named: it stays with the GPU, and those are kept in host memory (see `host_experts.py`).
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cache
from itertools import groupby

from ..arrays import Floats
from ..backends.base import Backend, Executable
from ..backends.cpu.backend import CpuBackend
from ..backends.detect import Choice, open_backend
from ..backends.gpu.host_experts import TakesHostExperts
from ..errors import BackendError
from ..graph.batch import Batch, Limits
from ..graph.ops import Buffer, ExpertFfn, Op, Pointwise
from ..graph.program import Program, live_after
from ..graph.tensors import Tensor, TensorSource
from .host_experts import CpuExperts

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
    """Whether any of the block's matrices, apart from its experts', is meant for the CPU."""
    return _names_any(overrides, [op for op in block if not isinstance(op, ExpertFfn)])


def experts_in_ram(block: Block, overrides: Overrides) -> list[ExpertFfn]:
    """Of a block that is not overridden as a whole."""
    named = [op for op in block if isinstance(op, ExpertFfn) and _names_any(overrides, [op])]
    return [] if named and is_overridden(block, overrides) else named


def expert_overrides(layers: Iterable[int]) -> Overrides:
    return tuple((f"blk.{layer}.ffn_*_exps.weight", "cpu") for layer in layers)


def _names_any(overrides: Overrides, ops: Sequence[Op]) -> bool:
    if not overrides:
        return False
    names = (tensor.name for tensor in Program(tuple(ops), None, Buffer("", 0)).tensors if len(tensor.shape) > 1)
    return any(next((to for pattern, to in overrides if fnmatchcase(name, pattern)), "") == "cpu" for name in names)


def _shared(program: Program) -> set[object]:
    return {*program.caches, *(buffer for buffer in program.buffers if buffer.lasts)}


class OffloadingBackend:
    """A device and its host's CPU, as one backend."""

    def __init__(
        self, main: Backend, open_cpu: Callable[[], Backend], overrides: Overrides = (), streams: bool = True
    ) -> None:
        """Without `streams`, the CPU computes the experts in host memory for steps of any size."""
        self.device, self.nominal_speed, self.max_rows = main.device, main.nominal_speed, main.max_rows
        self._main, self._open_cpu, self._overrides, self._streams = main, open_cpu, overrides, streams

    def with_overrides(self, overrides: Overrides) -> "OffloadingBackend":
        return OffloadingBackend(self._main, self._open_cpu, overrides)

    def supports(self, op: Op) -> bool:
        return self._main.supports(op) or self._open_cpu().supports(op)

    def describe_fallback(self, program: Program) -> str:
        """What runs on the CPU whatever the overrides say. Empty if nothing does."""
        declined = Counter(type(op).__name__ for op in program.ops if not self._main.supports(op))
        if not declined:
            return ""
        kinds = " and ".join(f"{count} {name}" for name, count in declined.items())
        return f"the blocks with {kinds} ops, which {self.device.backend} does not support in this model's shapes"

    def host_layers(self, program: Program) -> list[ExpertFfn]:
        """Those whose experts are in host memory, although their blocks run on the GPU."""
        if not (self._overrides and program.carried and isinstance(self._main, TakesHostExperts)):
            return []
        blocks = (block for block in blocks_of(program.ops, program.carried) if all(map(self._main.supports, block)))
        return [op for block in blocks for op in experts_in_ram(block, self._overrides)]

    def compile(self, program: Program, source: TensorSource, limits: Limits, expert_cache: int = 0) -> Executable:
        """`expert_cache` limits the bytes of the experts in host memory."""
        if not self._overrides and all(map(self._main.supports, program.ops)):
            return self._main.compile(program, source, limits)
        if program.parts:
            if any(map(self._is_for_cpu, (part.ops for part in program.parts))):
                raise BackendError(
                    "expert_cache cannot be used while whole blocks of the stage run on the CPU: "
                    "remove it, override only the experts (*_exps*), or use --backend cpu"
                )
            return self._main.compile(program, source, limits)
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
        host_layers = [op for op in self.host_layers(program) if False in joined and op in joined[False].ops]
        compiled: dict[bool, Executable] = {}
        if True in joined:
            compiled[True] = self._open_cpu().compile(joined[True], source, limits)
        if host_layers:
            compiled[False] = self._compile_beside(host_layers, joined[False], source, limits, expert_cache)
        elif False in joined:
            compiled[False] = self._main.compile(joined[False], source, limits)
        if len(order) == 1:
            return compiled[order[0][0]]
        return SplitExecutable([(compiled[on_cpu], segment) for on_cpu, segment in order])

    def _compile_beside(
        self, layers: list[ExpertFfn], program: Program, source: TensorSource, limits: Limits, expert_cache: int
    ) -> Executable:
        cpu = self._open_cpu()
        assert isinstance(cpu, CpuBackend) and isinstance(self._main, TakesHostExperts)
        host = CpuExperts(cpu, layers, source, limits, self._streams, expert_cache)
        try:
            return self._main.compile_beside(host, program, source, limits)
        except BaseException:
            host.close()
            raise

    def _is_for_cpu(self, block: Block) -> bool:
        if not isinstance(self._main, TakesHostExperts) and experts_in_ram(block, self._overrides):
            return True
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
        raise NotImplementedError("an expert cache's slots are on one device")

    def close(self) -> None:
        for executable, part in self._route:
            if part == 0:
                executable.close()
