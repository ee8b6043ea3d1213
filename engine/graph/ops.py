"""The ops that model families are written in. `backends/reference.py` is their specification.

Each op declares its data `flow`. Fusion, the forms that activations are kept in, and the cuts between devices all
follow from that.
"""

from dataclasses import dataclass
from enum import IntEnum

from ..kv_cache.pages import PAGE_TOKENS, CacheGroup
from ..kv_cache.quantization import Codec
from ..kv_cache.streaming import Sinks
from .rope import Rope
from .tensors import Tensor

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
    sinks: Sinks | None = None  # makes each block table a ring buffer
    group: CacheGroup = CacheGroup.FULL  # WINDOW if every op that reads it has a window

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


@dataclass(frozen=True, kw_only=True)
class Flow:
    """The buffers that an op uses. One that is updated in place is both read and written."""

    multiplies: tuple[Buffer, ...] = ()  # by weights, so a backend may keep them as F16 or in 8-bit blocks
    reads: tuple[Buffer, ...] = ()  # as F32
    writes: tuple[Buffer, ...]  # the result, then anything else

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return *self.multiplies, *self.reads


def _given(*buffers: Buffer | None) -> tuple[Buffer, ...]:
    return tuple(buffer for buffer in buffers if buffer)


@dataclass(frozen=True)
class Embed:
    table: Tensor
    out: Buffer
    scale: float = 1.0

    @property
    def flow(self) -> Flow:
        return Flow(writes=(self.out,))


@dataclass(frozen=True)
class Norm:
    """weight * x / sqrt(mean(x^2) + epsilon). It replaces `out`, or is added to it."""

    x: Buffer
    weight: Tensor
    epsilon: float
    out: Buffer
    accumulate: bool = False

    @property
    def flow(self) -> Flow:
        return Flow(reads=(self.x, self.out) if self.accumulate else (self.x,), writes=(self.out,))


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

    @property
    def flow(self) -> Flow:
        return Flow(multiplies=(self.x,), reads=(self.out,) if self.accumulate else (), writes=(self.out,))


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

    @property
    def flow(self) -> Flow:
        return Flow(multiplies=(self.x,), writes=(self.out,))


@dataclass(frozen=True)
class Gate:
    """out = activation(the first half of x) * its second half"""

    x: Buffer
    out: Buffer
    activation: Activation

    @property
    def flow(self) -> Flow:
        return Flow(reads=(self.x,), writes=(self.out,))


@dataclass(frozen=True)
class KeepOwnRanks:
    """Zeroes the columns of `out` whose owner is not the row's adapter."""

    owners: Tensor  # whole numbers from 1, one per column
    out: Buffer

    @property
    def flow(self) -> Flow:
        return Flow(reads=(self.out,), writes=(self.out,))


@dataclass(frozen=True)
class Route:
    """Chooses each row's `used` best experts, and weights them by a softmax of their scores.

    A row of `out` has an (expert, weight) pair for each, the best first. Of equal scores, the lower expert wins. The
    experts differ even if the scores are NaN. With `gates_shared`, `scores` has one more column, and the row ends with
    its sigmoid: the weight of a shared expert.
    """

    scores: Buffer
    used: int
    out: Buffer
    gates_shared: bool = False

    @property
    def count(self) -> int:
        return self.scores.width - self.gates_shared

    @property
    def flow(self) -> Flow:
        return Flow(reads=(self.scores,), writes=(self.out,))


@dataclass(frozen=True)
class ExpertFfn:
    """Adds to `out` the gated FFNs of the experts in `routes`, and `shared`, each times its weight there.

    `routes` is laid out as Route writes it. Both widths of an expert are multiples of 32.
    """

    x: Buffer
    routes: Buffer
    gate_and_up: tuple[Tensor, ...]  # two of (width, inner, experts), or one with each expert's gate rows, then its up
    down: Tensor  # (inner, width, experts)
    out: Buffer
    gated: Buffer  # scratch, used * inner wide
    results: Buffer  # scratch, used * width wide
    shared: Buffer | None = None  # a shared expert's result
    activation: Activation = Activation.SILU
    layer_experts: int = 0  # set if the tensors are an expert cache's slots. A GPU's rounding depends on this number

    @property
    def used(self) -> int:
        return self.routes.width // 2

    @property
    def count(self) -> int:
        return self.down.shape[2]

    @property
    def inner(self) -> int:
        return self.down.shape[0]

    @property
    def flow(self) -> Flow:
        return Flow(
            multiplies=(self.x,),
            reads=_given(self.routes, self.shared, self.out),
            writes=(self.out, self.gated, self.results),
        )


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

    @property
    def flow(self) -> Flow:
        return Flow(reads=(self.qkv,), writes=_given(self.qkv, self.sink_queries))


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

    @property
    def flow(self) -> Flow:
        return Flow(reads=_given(self.qkv, self.sink_queries), writes=(self.out,))


@dataclass(frozen=True)
class DropGates:
    """Copies x without its gates. A row of x starts with `heads` pairs of a query head and its gate."""

    x: Buffer
    heads: int
    head_size: int
    out: Buffer

    @property
    def flow(self) -> Flow:
        return Flow(reads=(self.x,), writes=(self.out,))


@dataclass(frozen=True)
class GateHeads:
    """Multiplies each head of `out` by the sigmoid of its gate in x, which is laid out as for DropGates."""

    x: Buffer
    head_size: int
    out: Buffer

    @property
    def flow(self) -> Flow:
        return Flow(reads=(self.x, self.out), writes=(self.out,))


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

    @property
    def flow(self) -> Flow:
        return Flow(reads=(self.x,), writes=(self.out, self.convolved))


@dataclass(frozen=True)
class SoftCap:
    """out = limit * tanh(out / limit)"""

    limit: float
    out: Buffer

    @property
    def flow(self) -> Flow:
        return Flow(reads=(self.out,), writes=(self.out,))


@dataclass(frozen=True)
class SelectOutputs:
    """Keeps only the rows that need output."""

    x: Buffer
    out: Buffer

    @property
    def flow(self) -> Flow:
        return Flow(reads=(self.x,), writes=(self.out,))


Op = (
    Embed | Norm | Matmul | GatedMatmul | Gate | Route | ExpertFfn | RopeAndCache | Attention | DropGates | GateHeads
    | DeltaNet | KeepOwnRanks | SoftCap | SelectOutputs
)  # fmt: skip


def head_size_of(op: Op) -> int:
    """Zero for an op that has no heads to keep in registers."""
    if isinstance(op, RopeAndCache | Attention):
        return op.cache.head_size
    return op.state.head_size if isinstance(op, DeltaNet) else 0
