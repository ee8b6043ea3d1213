"""A program: a layer range as a flat list of ops, which a backend compiles once and replays."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeVar

from ..kv_cache.pages import CacheGroup
from .batch import Limits
from .ngrams import NgramLookup
from .ops import Buffer, Embed, HeadMatmul, KvCache, Op, Projection, RecurrentOp, RecurrentState
from .sparse_ops import RowCache
from .tensors import Tensor

T = TypeVar("T")
PoolOwner = KvCache | RowCache | RecurrentState


class PoolSize(NamedTuple):
    """One layer's pages or slots."""

    group: CacheGroup
    item_bytes: int
    on_device: int
    on_host: int


@dataclass(frozen=True)
class Program:
    ops: tuple[Op, ...]
    input: Buffer | None  # None: the program starts from token ids
    result: Buffer  # hidden states, or logits
    parts: tuple["Program", ...] = ()
    carried: Buffer | None = None  # what passes from one layer to the next, in a model's program
    lookup: NgramLookup | None = None  # the stage does it, and gives a backend the result as its input
    has_own_batch: bool = False  # a segment that is given another batch than the segment before it

    @classmethod
    def joined(cls, parts: Sequence["Program"]) -> "Program":
        """Segments that share one compilation's buffers and threads, and are run one by one, in order."""
        return cls(tuple(op for part in parts for op in part.ops), parts[0].input, parts[-1].result, tuple(parts))

    @property
    def segments(self) -> tuple["Program", ...]:
        return self.parts or (self,)

    def takes_batch(self, segment: int) -> bool:
        return segment == 0 or self.segments[segment].has_own_batch

    @cached_property
    def _records(self) -> list[object]:
        return _records_in(self.ops)

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(_only(Tensor, [*self._records, *_records_in([self.lookup])])))

    @cached_property
    def matrices(self) -> tuple[Tensor, ...]:
        """The tensors that are multiplied or looked up, and so stay quantized."""
        matrices = {projection.weight for projection in _only(Projection, self._records)}
        matrices |= {op.table for op in self.ops if isinstance(op, Embed)}
        matrices |= {op.weight for op in self.ops if isinstance(op, HeadMatmul)}
        return tuple(tensor for tensor in self.tensors if tensor in matrices)

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(_only(Buffer, [self.input, *self._records, self.result])))

    @cached_property
    def caches(self) -> tuple[KvCache | RowCache, ...]:
        return tuple(dict.fromkeys(_only(KvCache, self._records) + _only(RowCache, self._records)))

    @cached_property
    def states(self) -> tuple[RecurrentState, ...]:
        return tuple(op.state for op in self.ops if isinstance(op, RecurrentOp))

    def pools(self, limits: Limits) -> dict[PoolOwner, PoolSize]:
        """What a backend must allocate for each layer's cache or state."""
        sizes: dict[PoolOwner, tuple[CacheGroup, int]] = {
            cache: (limits.group_for(cache.group), cache.page_bytes) for cache in self.caches
        }
        sizes |= {state: (CacheGroup.STATE, state.slot_bytes) for state in self.states}
        return {owner: PoolSize(group, size, *limits.pool_size(group)) for owner, (group, size) in sizes.items()}

    @property
    def gives_logits(self) -> bool:
        return self.result.per_output


def live_after(ops: Sequence[Op], results: Sequence[Buffer]) -> list[frozenset[Buffer]]:
    """For each op, the buffers whose contents a later op reads, or that are among the `results`."""
    live, found = frozenset(results), []
    for op in reversed(ops):
        found.append(live)
        live = live.difference(op.flow.writes).union(op.flow.inputs)
    return found[::-1]


def _only(kind: type[T], records: Iterable[object]) -> list[T]:
    return [record for record in records if isinstance(record, kind)]


def _records_in(nodes: Iterable[Any]) -> list[object]:
    """The dataclasses among the nodes, and within them, each before its own fields."""
    found = []
    for node in nodes:
        if isinstance(node, tuple):
            found += _records_in(node)
        elif (names := _field_names(type(node))) is not None:
            found.append(node)
            if names:
                found += _records_in([getattr(node, name) for name in names])
    return found


@cache
def _field_names(kind: type) -> tuple[str, ...] | None:
    """Those that are worth looking into, or None if it is not a dataclass. Planning walks thousands of ops."""
    if not is_dataclass(kind):
        return None
    return () if kind in (Tensor, Buffer) else tuple(field.name for field in fields(kind))
