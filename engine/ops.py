"""The ops that model families are written in. `backends/reference.py` is their specification."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from typing import Any, TypeVar

from .batch import PAGE_TOKENS
from .rope import Rope
from .tensors import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Buffer:
    """Activations, [rows, width]. There is a row per token of the step, or per row that needs output."""

    name: str
    width: int
    per_output: bool = False


@dataclass(frozen=True)
class KvCache:
    """One layer's keys and values, in F16 pages. Each backend chooses the order within a page."""

    layer: int
    kv_heads: int
    head_size: int

    @property
    def page_bytes(self) -> int:
        return 2 * PAGE_TOKENS * self.kv_heads * self.head_size * 2


@dataclass(frozen=True)
class Embed:
    table: Tensor
    out: Buffer


@dataclass(frozen=True)
class Norm:
    """out = weight * x / sqrt(mean(x^2) + epsilon)"""

    x: Buffer
    weight: Tensor
    epsilon: float
    out: Buffer


@dataclass(frozen=True)
class Projection:
    weight: Tensor
    bias: Tensor | None = None


@dataclass(frozen=True)
class Matmul:
    """The projections of x, side by side. They replace `out`, or are added to it."""

    x: Buffer
    projections: tuple[Projection, ...]
    out: Buffer
    accumulate: bool = False


@dataclass(frozen=True)
class GatedMatmul:
    """out = silu(gate(x)) * up(x)"""

    x: Buffer
    gate: Projection
    up: Projection
    out: Buffer


@dataclass(frozen=True)
class RopeAndCache:
    """Norms (if there are weights) and rotates each query and key head; stores keys and values in the cache.

    A row of `qkv` is all query heads, all key heads, all value heads. Queries are updated in place.
    """

    qkv: Buffer
    heads: int
    cache: KvCache
    rope: Rope
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None
    epsilon: float = 0.0


@dataclass(frozen=True)
class Attention:
    """Causal attention of the queries in `qkv` over each sequence's pages."""

    qkv: Buffer
    heads: int
    cache: KvCache
    scale: float
    out: Buffer


@dataclass(frozen=True)
class SelectOutputs:
    """Keeps only the rows that need output."""

    x: Buffer
    out: Buffer


Op = Embed | Norm | Matmul | GatedMatmul | RopeAndCache | Attention | SelectOutputs


@dataclass(frozen=True)
class Program:
    """A layer range as a flat list of ops."""

    ops: tuple[Op, ...]
    input: Buffer | None  # None: the program starts from token ids
    result: Buffer  # hidden states, or logits
    parts: tuple["Program", ...] = ()

    @classmethod
    def joined(cls, parts: Sequence["Program"]) -> "Program":
        """Segments that share one compilation's buffers and threads, and are run one by one, in order."""
        return cls(tuple(op for part in parts for op in part.ops), parts[0].input, parts[-1].result, tuple(parts))

    @property
    def segments(self) -> tuple["Program", ...]:
        return self.parts or (self,)

    @cached_property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(dict.fromkeys(_find(self.ops, Tensor)))

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(_find((self.input, self.ops, self.result), Buffer)))

    @cached_property
    def caches(self) -> tuple[KvCache, ...]:
        return tuple(dict.fromkeys(_find(self.ops, KvCache)))

    @property
    def gives_logits(self) -> bool:
        return self.result.per_output


def _find(node: Any, kind: type[T]) -> Iterator[T]:
    if isinstance(node, kind):
        yield node
    elif isinstance(node, tuple):
        for item in node:
            yield from _find(item, kind)
    elif is_dataclass(node) and not isinstance(node, Tensor):
        for field in fields(node):
            yield from _find(getattr(node, field.name), kind)
