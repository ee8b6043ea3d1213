"""A program: a layer range as a flat list of ops, which a backend compiles once and replays."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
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
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(_find((self.ops, self.lookup), Tensor)))

    @cached_property
    def matrices(self) -> tuple[Tensor, ...]:
        """The tensors that are multiplied or looked up, and so stay quantized."""
        matrices = {projection.weight for projection in _find(self.ops, Projection)}
        matrices |= {op.table for op in self.ops if isinstance(op, Embed)}
        matrices |= {op.weight for op in self.ops if isinstance(op, HeadMatmul)}
        return tuple(tensor for tensor in self.tensors if tensor in matrices)

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(_find((self.input, self.ops, self.result), Buffer)))

    @cached_property
    def caches(self) -> tuple[KvCache | RowCache, ...]:
        return tuple(dict.fromkeys((*_find(self.ops, KvCache), *_find(self.ops, RowCache))))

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


def _find(node: Any, kind: type[T]) -> Iterator[T]:
    if isinstance(node, kind):
        yield node
    elif isinstance(node, tuple):
        for item in node:
            yield from _find(item, kind)
    elif is_dataclass(node) and not isinstance(node, Tensor):
        for field in fields(node):
            yield from _find(getattr(node, field.name), kind)
