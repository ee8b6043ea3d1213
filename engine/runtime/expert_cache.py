"""Experts beyond memory: a stage holds some experts in slots, and reads the others from the file when they are chosen.

The program is cut after each Route, and each ExpertFfn is given a pool of slots in place of its layer's experts.
Between segments, the host fetches what is missing, through a GPU's pinned staging memory, and replaces each expert in
the routes with its slot.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import replace
from itertools import chain, pairwise

import numpy as np

from ..arrays import Bytes, Floats, Ints
from ..backends.base import Backend, Executable
from ..backends.pinned_staging import HasPinnedStaging
from ..errors import ModelError
from ..graph.batch import Batch, Limits
from ..graph.footprint import expert_bytes, expert_tensors
from ..graph.formats import I2_S
from ..graph.ops import Buffer, ExpertFfn, Op
from ..graph.program import Program
from ..graph.tensors import Tensor, TensorSource
from ..units import ceil_div

_MOST_SLOTS = 1024  # in a pool: grouping the jobs looks at every one
_READERS, _GPU_READERS = 8, 4  # beside a GPU's uploads, more would only queue for the GIL
_BYTES_AHEAD = 32 << 20

Pieces = list[tuple[int, Bytes]]


def _stored_bytes(op: ExpertFfn) -> int:
    return sum(tensor.nbytes for tensor in expert_tensors(op)) // op.count


def pool_sizes(ops: Sequence[Op], size: int) -> list[tuple[list[ExpertFfn], int]]:
    """(the layers that share a pool, its slots). A pool has at least one layer's experts, which a step may all need."""
    kinds: dict[object, list[ExpertFfn]] = defaultdict(list)
    for op in (op for op in ops if isinstance(op, ExpertFfn)):
        if any(tensor.format == I2_S for tensor in expert_tensors(op)):
            raise ModelError("I2_S experts share one scale, and cannot be read singly: leave expert_cache out")
        kinds[tuple((tensor.format, tensor.shape) for tensor in expert_tensors(op))].append(op)
    layer_bytes = [(len(layers), layers[0].count * expert_bytes(layers[0])) for layers in kinds.values()]
    least, whole = sum(one for _, one in layer_bytes), sum(count * one for count, one in layer_bytes)
    if size < least:
        raise ModelError(f"expert_cache must hold the experts of a layer: raise it to {ceil_div(least, 2**20)} MiB")
    share, pools = min(1, (size - least) / max(1, whole - least)), []
    for layers in kinds.values():
        count = layers[0].count
        slots = int(count * (1 + share * (len(layers) - 1)))
        parts = min(slots // count, ceil_div(slots, _MOST_SLOTS))
        groups = (layers[first::parts] for first in range(parts))
        pools += [(group, min(slots // parts, count * len(group))) for group in groups]
    return pools


class _Pool:
    def __init__(self, number: int, like: ExpertFfn, slots: int) -> None:
        self.tensors = [
            Tensor(f"pool.{number}.{part}", tensor.format, (*tensor.shape[:2], slots))
            for part, tensor in enumerate(expert_tensors(like))
        ]
        self.routes = Buffer(f"pool.{number}.routes", like.routes.width)
        # (layer's tensor, expert) -> slot, the least recently used first. An empty slot's key is ("", slot)
        self.held: OrderedDict[tuple[str, int], int] = OrderedDict((("", slot), slot) for slot in range(slots))

    def free_slot(self) -> int:
        """Empties the least recently used slot, and makes it the latest."""
        slot = self.held.popitem(last=False)[1]
        self.held["", slot] = slot
        return slot

    def stand_in(self, op: ExpertFfn) -> ExpertFfn:
        parts = zip((*op.gate_and_up, op.down), self.tensors, strict=True)
        *gate_and_up, down = (replace(part, weight=slots) for part, slots in parts)
        in_slots = replace(op, routes=self.routes, gate_and_up=tuple(gate_and_up), down=down)
        return replace(in_slots, layer_experts=op.count, layer_routes=op.routes)


class ExpertSlots:
    """Knows which expert each slot holds. It is the `TensorSource` of the executable that has the slots."""

    def __init__(self, ops: Sequence[Op], source: TensorSource, size: int) -> None:
        self.hits = self.misses = 0
        self._source = source
        self._pooled: set[Tensor] = set()
        self._arrivals: dict[Tensor, list[Future[Pieces]]] = {}  # by a pool's tensor
        self._pools: dict[ExpertFfn, _Pool] = {}
        for number, (layers, slots) in enumerate(pool_sizes(ops, size)):
            self._pools |= dict.fromkeys(layers, pool := _Pool(number, layers[0], slots))
            self._pooled.update(pool.tensors)
        self._round_bytes = max(_BYTES_AHEAD, *map(_stored_bytes, self._pools))

    def stand_in(self, op: ExpertFfn) -> ExpertFfn:
        return self._pools[op].stand_in(op)

    def attach(self, executable: Executable) -> None:
        """Which has been compiled from the stand-ins."""
        self._executable = executable
        has_pinned = isinstance(executable, HasPinnedStaging)
        self._pinned = executable.open_pinned_staging(self._round_bytes) if has_pinned else None
        self._readers = ThreadPoolExecutor(_GPU_READERS if has_pinned else _READERS, "experts")

    def read_rows(self, tensor: Tensor, rows: range | None = None) -> Iterator[tuple[int, Bytes]]:
        """Of a pool, only the experts that have just arrived."""
        if tensor not in self._pooled:
            yield from self._source.read_rows(tensor)
            return
        for read in self._arrivals.get(tensor, ()):
            yield from read.result()

    def routes_to_slots(self, op: ExpertFfn, routes: Floats) -> Floats:
        chosen = routes[:, : 2 * op.used : 2].astype(np.intp)
        slots, experts = np.zeros(op.count, np.intp), np.unique(chosen).tolist()
        slots[experts] = self.slots_of(op, experts)
        to_slots = routes.copy()
        to_slots[:, : 2 * op.used : 2] = slots[chosen]
        return to_slots

    def slots_of(self, op: ExpertFfn, experts: Sequence[int], is_passing: bool = False) -> Ints:
        """Reads those that are missing. If they are only passing, their slots are the next to be reused.

        Whole layers in turn would otherwise push out each expert just before it is needed again.
        """
        pool, keys = self._pools[op], [(op.down.weight.name, expert) for expert in experts]
        missing = [key for key in keys if key not in pool.held]
        for key in filter(pool.held.__contains__, keys):
            pool.held.move_to_end(key)
        if missing:
            freed = sorted(pool.free_slot() for _ in missing)
            self._fetch(op, pool, [(expert, slot) for (_, expert), slot in zip(missing, freed, strict=True)])
            is_full = next(iter(pool.held))[0] != ""
            for key, slot in zip(missing, freed, strict=True):  # only now, since a read may fail
                pool.held[key] = pool.held.pop(("", slot))
                pool.held.move_to_end(key, last=not (is_passing and is_full))
        self.hits, self.misses = self.hits + len(keys) - len(missing), self.misses + len(missing)
        return np.array([pool.held[key] for key in keys], np.int32)

    def close(self) -> None:
        self._readers.shutdown(cancel_futures=True)

    def _fetch(self, op: ExpertFfn, pool: _Pool, moves: list[tuple[int, int]]) -> None:
        """`moves` has (expert, slot). Other threads read ahead, which keeps a disk busy while the backend repacks."""
        at_once = self._round_bytes // _stored_bytes(op)
        for first in range(0, len(moves), at_once):
            start, arrivals = 0, {}
            for origin, tensor in zip(expert_tensors(op), pool.tensors, strict=True):
                for move in moves[first : first + at_once]:
                    arrivals.setdefault(tensor, []).append(self._readers.submit(self._read, origin, *move, start))
                    start += origin.nbytes // op.count
            self._arrivals = arrivals
            try:
                for tensor in pool.tensors:
                    self._executable.reload(tensor)
            finally:  # after a failure, no read may go on writing to the pinned memory
                self._arrivals = {}
                wait(chain.from_iterable(arrivals.values()))

    def _read(self, origin: Tensor, expert: int, slot: int, pinned_offset: int) -> Pieces:
        height = origin.shape[1]
        pieces = self._source.read_rows(origin, range(expert * height, (expert + 1) * height))
        if self._pinned is None:
            return [(first + (slot - expert) * height, piece) for first, piece in pieces]
        rows = self._pinned[pinned_offset : pinned_offset + height * origin.row_bytes].reshape(height, -1)
        for first, piece in pieces:
            rows[first - expert * height :][: len(piece)] = piece
        return [(slot * height, rows)]


class CachedExperts:
    """An `Executable` whose own device has the slots."""

    def __init__(self, backend: Backend, program: Program, source: TensorSource, limits: Limits, size: int) -> None:
        self.slots = ExpertSlots(program.ops, source, size)
        routed = [(at, op) for at, op in enumerate(program.ops) if isinstance(op, ExpertFfn)]
        self._layers = [op for _, op in routed]
        ops = tuple(self.slots.stand_in(op) if isinstance(op, ExpertFfn) else op for op in program.ops)
        spans = pairwise([0, *(at for at, _ in routed), len(ops)])
        inputs = program.input, *(self.slots.stand_in(op).routes for op in self._layers)
        results = *(op.routes for op in self._layers), program.result
        parts = [Program(ops[slice(*span)], x, out) for span, x, out in zip(spans, inputs, results, strict=True)]
        self._executable = backend.compile(Program.joined(parts), self.slots, limits)
        self.slots.attach(self._executable)

    def run(self, batch: Batch, hidden: Floats | None, segment: int = 0) -> Floats:
        values = self._executable.run(batch, hidden)
        for index, op in enumerate(self._layers, 1):
            values = self._executable.run(batch, self.slots.routes_to_slots(op, values), index)
        return values

    def reload(self, tensor: Tensor) -> None:
        self._executable.reload(tensor)

    def close(self) -> None:
        self.slots.close()
        self._executable.close()
