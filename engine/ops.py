"""The ops that model families are written in. `backends/reference.py` is their specification."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, is_dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, TypeVar

from .batch import PAGE_TOKENS
from .cache_codec import Codec
from .rope import Rope
from .sinks import Sinks
from .tensors import Tensor

T = TypeVar("T")

CONVOLUTION_TAPS = 4
MAX_USED_EXPERTS = 16
MAX_EXPERTS = 4096


@dataclass(frozen=True)
class Buffer:
    """Activations, [rows, width]. There is a row per token of the step, or per row that needs output."""

    name: str
    width: int
    per_output: bool = False


@dataclass(frozen=True)
class KvCache:
    """One layer's keys and values, in pages. Each backend chooses the order within a page, unless it is compressed."""

    layer: int
    kv_heads: int
    head_size: int
    codec: Codec | None = None  # None: F16
    sinks: Sinks | None = None  # makes each page table a ring

    @property
    def page_bytes(self) -> int:
        return self.kv_heads * (
            self.codec.head_bytes(self.head_size) if self.codec else 4 * PAGE_TOKENS * self.head_size
        )


@dataclass(frozen=True)
class RecurrentState:
    """One DeltaNet layer's memory of a sequence, in F32 slots. Each backend chooses the order within a slot.

    A slot has the convolution's last three inputs, and a head_size x head_size matrix per value head.
    """

    layer: int
    key_heads: int
    value_heads: int
    head_size: int

    @property
    def channels(self) -> int:
        """Of the convolution: all query heads, all key heads, all value heads."""
        return (2 * self.key_heads + self.value_heads) * self.head_size

    @property
    def slot_bytes(self) -> int:
        return 4 * ((CONVOLUTION_TAPS - 1) * self.channels + self.value_heads * self.head_size**2)


@dataclass(frozen=True)
class Embed:
    table: Tensor
    out: Buffer
    scale: float = 1.0


@dataclass(frozen=True)
class Norm:
    """weight * x / sqrt(mean(x^2) + epsilon). It replaces `out`, or is added to it."""

    x: Buffer
    weight: Tensor
    epsilon: float
    out: Buffer
    accumulate: bool = False


@dataclass(frozen=True)
class Projection:
    """scale * (weight @ x) + bias. A weight with one dimension is a single row."""

    weight: Tensor
    bias: Tensor | None = None
    scale: Tensor | None = None  # one value


@dataclass(frozen=True)
class Matmul:
    """The projections of x, side by side. They replace `out`, or are added to it."""

    x: Buffer
    projections: tuple[Projection, ...]
    out: Buffer
    accumulate: bool = False


class Activation(IntEnum):
    """Kernels know these by number."""

    SILU = 0
    GELU = 1  # the tanh form
    SQUARED_RELU = 2


@dataclass(frozen=True)
class GatedMatmul:
    """out = activation(gate(x)) * up(x)"""

    x: Buffer
    gate: Projection
    up: Projection
    out: Buffer
    activation: Activation = Activation.SILU


@dataclass(frozen=True)
class Gate:
    """out = activation(the first half of x) * its second half"""

    x: Buffer
    out: Buffer
    activation: Activation


@dataclass(frozen=True)
class KeepOwnRanks:
    """Zeroes the columns of `out` whose owner is not the row's adapter."""

    owners: Tensor  # whole numbers from 1, one per column
    out: Buffer


@dataclass(frozen=True)
class Experts:
    """Adds to `out` the SiLU-gated FFNs of each row's `used` best experts, weighted by a softmax of their scores.

    Of equal scores, the lower expert wins. With `shared`, a shared expert's result, `scores` has one more column, and
    sigmoid(that) * shared is added too. Both widths of an expert are multiples of 32.
    """

    x: Buffer
    scores: Buffer
    used: int
    gate_and_up: tuple[Tensor, ...]  # two of (width, inner, experts), or one with each expert's gate rows, then its up
    down: Tensor  # (inner, width, experts)
    out: Buffer
    gated: Buffer  # scratch, used * inner wide
    results: Buffer  # scratch, used * width wide
    shared: Buffer | None = None
    stands_for: int = 0  # if these are a cache's slots: how many experts the layer has. Rounding must follow that

    @property
    def count(self) -> int:
        return self.down.shape[2]

    @property
    def inner(self) -> int:
        return self.down.shape[0]


@dataclass(frozen=True)
class RopeAndCache:
    """Norms (if there are weights) and rotates each query and key head; stores keys and values in the cache.

    A row of `qkv` is all query heads, all key heads, all value heads. Queries are updated in place, for
    Attention alone to read.
    """

    qkv: Buffer
    heads: int
    cache: KvCache
    rope: Rope
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None
    epsilon: float = 0.0
    sink_queries: Buffer | None = None  # gets the queries as turned for no later a position than the cache's last place


@dataclass(frozen=True)
class Attention:
    """Causal attention of the queries in `qkv` over each sequence's pages."""

    qkv: Buffer
    heads: int
    cache: KvCache
    scale: float
    out: Buffer
    window: int = 0  # if set, a query sees only this many keys, its own included
    sink_queries: Buffer | None = None  # if set, it sees the cache's sinks besides, and scores them with these

    @property
    def sink_tokens(self) -> int:
        """How many tokens at the start of a sequence a query sees besides its window."""
        return self.cache.sinks.tokens if self.sink_queries and self.cache.sinks else 0


@dataclass(frozen=True)
class DropGates:
    """Copies x without its gates. A row of x starts with `heads` pairs of a query head and its gate."""

    x: Buffer
    heads: int
    head_size: int
    out: Buffer


@dataclass(frozen=True)
class GateHeads:
    """Multiplies each head of `out` by the sigmoid of its gate in x, which is laid out as for DropGates."""

    x: Buffer
    head_size: int
    out: Buffer


@dataclass(frozen=True)
class DeltaNet:
    """The gated delta rule, token by token, from each sequence's state. A row of x is [q k v][z][b][a].

    q, k and v pass through a causal convolution and SiLU, and each q and k head is scaled to length 1. Value head j
    uses key head j % key_heads. With its matrix M (key x value):
        M *= exp(decay * softplus(a + bias));  M += outer(k, sigmoid(b) * (v - k @ M))
        out = norm(q @ M / sqrt(head_size)) * silu(z)
    """

    x: Buffer
    state: RecurrentState
    taps: Tensor  # (CONVOLUTION_TAPS, channels); the last is for the token itself
    decay: Tensor  # (value_heads,), negative
    bias: Tensor  # (value_heads,)
    norm: Tensor  # (head_size,)
    epsilon: float
    convolved: Buffer  # scratch, `channels` wide
    out: Buffer


@dataclass(frozen=True)
class SoftCap:
    """out = limit * tanh(out / limit)"""

    limit: float
    out: Buffer


@dataclass(frozen=True)
class SelectOutputs:
    """Keeps only the rows that need output."""

    x: Buffer
    out: Buffer


Op = (
    Embed | Norm | Matmul | GatedMatmul | Experts | RopeAndCache | Attention | DropGates | GateHeads | DeltaNet
    | Gate | KeepOwnRanks | SoftCap | SelectOutputs
)  # fmt: skip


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
    def matrices(self) -> tuple[Tensor, ...]:
        """The tensors that are multiplied or looked up, and so stay quantized."""
        projected = {projection.weight for projection in _find(self.ops, Projection)}
        taps = {op.taps for op in self.ops if isinstance(op, DeltaNet)}
        return tuple(t for t in self.tensors if t in projected or (len(t.shape) > 1 and t not in taps))

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        return tuple(dict.fromkeys(_find((self.input, self.ops, self.result), Buffer)))

    @cached_property
    def caches(self) -> tuple[KvCache, ...]:
        return tuple(dict.fromkeys(_find(self.ops, KvCache)))

    @cached_property
    def states(self) -> tuple[RecurrentState, ...]:
        return tuple(op.state for op in self.ops if isinstance(op, DeltaNet))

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
