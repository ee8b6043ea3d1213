"""The ops that model families are written in. `backends/reference/` is their specification.

Each op declares its data `flow`. Fusion, the forms that activations are kept in, and the cuts between devices all
follow from that. The ops of sparse attention and of residual streams have files of their own.
"""

from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from ..arrays import Floats
from ..kv_cache.pages import PAGE_TOKENS, CacheGroup
from ..kv_cache.quantization import Codec
from ..kv_cache.streaming import Sinks
from .buffers import Buffer, Flow, given
from .rope import Rope
from .sparse_ops import CachedRowsOp, Rotate
from .stream_ops import StreamOp
from .tensors import Tensor, TensorSource, read_floats

CONVOLUTION_TAPS = 4
MAX_USED_EXPERTS = 32
MAX_EXPERTS = 4096
MAX_EXPERT_GROUPS = 32
ALL_AHEAD = 1 << 30  # for Attention.ahead


@dataclass(frozen=True)
class KvCache:
    """One layer's keys and values, in pages. Each backend chooses the order within a page, unless it is compressed."""

    layer: int
    kv_heads: int
    head_size: int
    codec: Codec | None = None  # None: F16
    sinks: Sinks | None = None  # makes each block table a ring buffer
    group: CacheGroup = CacheGroup.FULL  # WINDOW if every op that reads it has a window
    latent: int = 0  # if set, the cache has one head of keys alone, and the first so many values of a key are its value

    @property
    def value_size(self) -> int:
        return self.latent or self.head_size

    @property
    def page_bytes(self) -> int:
        if self.codec:
            return self.kv_heads * self.codec.head_bytes(self.head_size)
        return self.kv_heads * PAGE_TOKENS * self.head_size * (2 if self.latent else 4)


@dataclass(frozen=True)
class RecurrentState:
    """One recurrent layer's memory of a sequence, in F32 slots. Each backend chooses the order within a slot.

    A slot has the convolution's last three inputs, and a key_size x value_size matrix per value head.
    """

    layer: int
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int

    @property
    def channels(self) -> int:
        """Of the convolution: the query heads, the key heads and the value heads."""
        return 2 * self.key_heads * self.key_size + self.value_heads * self.value_size

    @property
    def slot_bytes(self) -> int:
        return 4 * ((CONVOLUTION_TAPS - 1) * self.channels + self.value_heads * self.key_size * self.value_size)


class RowIndex(IntEnum):
    """What Embed looks up for a row. Kernels know these by number."""

    TOKEN = 0
    POSITION = 1
    TOKEN_TYPE = 2


@dataclass(frozen=True)
class Embed:
    table: Tensor
    out: Buffer
    scale: float = 1.0
    index: RowIndex = RowIndex.TOKEN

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
    scale: Tensor | None = None  # with `accumulate`: one value that multiplies the sum

    @property
    def flow(self) -> Flow:
        return Flow(reads=(self.x, self.out) if self.accumulate else (self.x,), writes=(self.out,))


@dataclass(frozen=True)
class NormGroups:
    """Norms `groups` runs of `size` columns in place, from column `start` on. These numbers are multiples of 4."""

    out: Buffer
    weight: Tensor | None  # for one group or for all of them
    epsilon: float
    size: int
    groups: int = 1
    start: int = 0
    bias: Tensor | None = None  # makes it a LayerNorm: the mean is taken off first, and this is added last

    @property
    def weight_step(self) -> int:
        """From one group's weights to the next one's."""
        return self.size if self.weight and self.weight.rows * self.weight.columns > self.size else 0

    @property
    def flow(self) -> Flow:
        return Flow(reads=(self.out,), writes=(self.out,))


class Function(IntEnum):
    """What Pointwise makes of `out`. Kernels know these by number."""

    COPY = 0  # x
    ADD = 1  # out + x
    SIGMOID_GATE = 2  # out * sigmoid(x)
    GELU_GATE = 3  # gelu(out) * x
    SQUARED_RELU = 4  # max(x, 0)^2
    SILU = 5  # silu(x)
    GELU = 6  # gelu(x), in the tanh form
    EXACT_GELU = 7  # x * (1 + erf(x / sqrt(2))) / 2
    CLAMP = 8  # x, held within `bounds`


@dataclass(frozen=True)
class Pointwise:
    """Works on as many columns as the narrower buffer has. In the wider, they begin at `start`, a multiple of 4.

    With `heads`, it does so in each of that many equal parts of a row. Their sizes are multiples of 4.
    """

    function: Function
    x: Buffer
    out: Buffer
    start: int = 0
    is_first: bool = False  # a COPY into a part of `out`, whose other parts are written later
    heads: int = 1
    bounds: tuple[Tensor, Tensor] | None = None  # of one value each
    only_images: bool = False  # rows whose token type is 0 stay as they are, and need nothing in x

    @property
    def width(self) -> int:
        """Of a head."""
        return min(self.x.width, self.out.width) // self.heads

    @property
    def starts(self) -> tuple[int, int]:
        """(in x, in out)"""
        return (self.start, 0) if self.x.width > self.out.width else (0, self.start)

    @property
    def flow(self) -> Flow:
        combines = self.function in (Function.ADD, Function.SIGMOID_GATE, Function.GELU_GATE)
        ignores_out = not (combines or self.only_images)
        replaces = self.is_first or (ignores_out and self.x.width >= self.out.width)
        return Flow(reads=(self.x,) if replaces else (self.x, self.out), writes=(self.out,))


@dataclass(frozen=True)
class Projection:
    """factor * scale * (weight @ x) + bias. A weight with one dimension is a single row.

    A weight with three has a matrix for each expert or head, and then each has its own bias row and scale.
    """

    weight: Tensor
    bias: Tensor | None = None
    scale: Tensor | None = None
    factor: float = 1.0

    @property
    def is_scaled(self) -> bool:
        return self.scale is not None or self.factor != 1

    def read_scales(self, source: TensorSource) -> Floats:
        return self.factor * (read_floats(source, self.scale)[0] if self.scale else np.ones(1, np.float32))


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


@dataclass(frozen=True)
class HeadMatmul:
    """Multiplies each head of x by a matrix of its own. The result replaces the start of that head in `out`."""

    x: Buffer
    weight: Tensor  # one head's rows after another's. Its sizes, and that of a head of `out`, are multiples of 32
    out: Buffer

    @property
    def heads(self) -> int:
        return self.x.width // self.weight.shape[0]

    @property
    def rows(self) -> int:
        """Of a head's matrix."""
        return self.weight.held.rows // self.heads

    @property
    def flow(self) -> Flow:
        keeps_some = self.weight.rows < self.out.width
        return Flow(reads=(self.x, self.out) if keeps_some else (self.x,), writes=(self.out,))


class Activation(IntEnum):
    """Kernels know these by number."""

    SILU = 0
    GELU = 1  # the tanh form
    SQUARED_RELU = 2
    CLAMPED_SWIGLU = 3  # gpt-oss's: g * sigmoid(1.702 g) * (clamp(up, -7, 7) + 1), with g = min(gate, 7)
    CLAMPED_SILU = 4  # DeepSeek V4's: silu(min(gate, 10)) * clamp(up, -10, 10)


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


class Score(IntEnum):
    """What makes an expert's p of the router's scores. Kernels know these by number."""

    SOFTMAX = 0  # over all the experts
    SIGMOID = 1
    ROOT_OF_SOFTPLUS = 2


@dataclass(frozen=True)
class Gating:
    """How a router's scores become shares."""

    score: Score = Score.SOFTMAX
    normalizes: bool = True  # the chosen experts' p are divided by their sum
    scale: float = 1.0  # and then multiplied by this
    groups: int = 1  # equal runs of experts, of which only the best `used_groups` compete
    used_groups: int = 1


@dataclass(frozen=True)
class Route:
    """Chooses each row's `used` best experts, and weights them as `gating` says.

    With a bias, the best have the highest p + bias, and a group counts for the sum of its two best. Otherwise they have
    the highest scores, and a group counts for its best. Of equals, the lower wins. The experts differ even for NaN.
    A row of `out` has an (expert, weight) pair for each, the best first. With `gates_shared`, `scores` has one
    more column, and the row ends with its sigmoid: the weight of a shared expert.

    With a table, the best are those that it names most often for the row's token, and p counts that many times.
    """

    scores: Buffer
    used: int
    out: Buffer
    gates_shared: bool = False
    gating: Gating = field(default_factory=Gating)
    bias: Tensor | None = None
    table: Tensor | None = None  # (used, vocabulary)

    @property
    def count(self) -> int:
        return self.scores.width - self.gates_shared

    @property
    def flow(self) -> Flow:
        return Flow(reads=(self.scores,), writes=(self.out,))


@dataclass(frozen=True)
class ExpertFfn:
    """Sums the FFNs of the experts in `routes`, and `shared`, each times its weight there.

    `routes` is laid out as Route writes it. Both widths of an expert are multiples of 32. `gate_and_up` has two weights
    of (width, inner, experts), or one with each expert's gate rows and then its up rows. An FFN with no gate has the up
    rows alone, and activates those.
    """

    x: Buffer
    routes: Buffer
    gate_and_up: tuple[Projection, ...]
    down: Projection  # (inner, width, experts)
    out: Buffer
    gated: Buffer  # scratch, used * inner wide
    results: Buffer  # scratch, used * width wide
    shared: Buffer | None = None  # a shared expert's result
    activation: Activation = Activation.SILU
    accumulate: bool = True
    # These two are set if the weights are an expert cache's slots, which `routes` then names.
    layer_experts: int = 0  # a GPU's rounding depends on this number
    layer_routes: Buffer | None = None  # name the experts themselves, whose biases and scales are not in slots

    @property
    def used(self) -> int:
        return self.routes.width // 2

    @property
    def count(self) -> int:
        return self.down.weight.shape[2]

    @property
    def inner(self) -> int:
        return self.down.weight.shape[0]

    @property
    def has_gate(self) -> bool:
        return sum(part.weight.shape[1] for part in self.gate_and_up) > self.inner

    @property
    def flow(self) -> Flow:
        return Flow(
            multiplies=(self.x,),
            reads=given(self.routes, self.layer_routes, self.shared, self.out if self.accumulate else None),
            writes=(self.out, self.gated, self.results),
        )


@dataclass(frozen=True)
class RopeAndCache:
    """Norms (if there are weights) and rotates each query and key head; stores keys and values in the cache.

    A row of `qkv` is all query heads, all key heads, all value heads. A layer that reads another's cache has only the
    first. Queries are updated in place, for Attention alone to read.
    """

    qkv: Buffer
    heads: int
    cache: KvCache
    rope: Rope
    query_norm: Tensor | None = None
    key_norm: Tensor | None = None
    epsilon: float = 0.0
    sink_queries: Buffer | None = None  # gets the queries as turned for no later a position than the cache's last place
    norms_values: bool = False  # each head, with no weight

    @property
    def stores(self) -> bool:
        return self.qkv.width > self.heads * self.cache.head_size

    @property
    def flow(self) -> Flow:
        return Flow(reads=(self.qkv,), writes=given(self.qkv, self.sink_queries))


@dataclass(frozen=True)
class RopeAndCacheLatent:
    """For multi-head latent attention, in which only the last values of a head turn, in adjacent pairs.

    A row of `compressed` is the latent vector, which is normed, and the part that turns. Together they are the key.
    The turned part of each head of `queries` goes to the end of its head in `out`, and the rest to `plain`.
    """

    queries: Buffer
    compressed: Buffer
    heads: int
    cache: KvCache
    rope: Rope
    norm: Tensor
    epsilon: float
    plain: Buffer
    out: Buffer  # heads of the cache's size, whose starts are left for a HeadMatmul

    @property
    def flow(self) -> Flow:
        return Flow(reads=(self.queries, self.compressed), writes=(self.out, self.plain))


@dataclass(frozen=True)
class Attention:
    """Attention of the queries that start each row of `qkv`, over each sequence's pages. Causal, but for `ahead`."""

    qkv: Buffer
    heads: int
    cache: KvCache
    scale: float
    out: Buffer
    window: int = 0  # if set, a query sees only this many keys, its own included
    sink_queries: Buffer | None = None  # if set, it sees the cache's sinks besides, and scores them with these
    sink_logits: Tensor | None = None  # each head's learned score, which joins the softmax and has no value
    ahead: int = 0  # a query also sees up to so many later keys of its own chunk. Not with sinks
    ahead_only_in_images: bool = False  # in chunks whose token type is 1

    @property
    def sink_tokens(self) -> int:
        """How many tokens at the start of a sequence a query sees besides its window."""
        return self.cache.sinks.tokens if self.sink_queries and self.cache.sinks else 0

    @property
    def flow(self) -> Flow:
        return Flow(reads=given(self.qkv, self.sink_queries), writes=(self.out,))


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
        out = norm(q @ M / sqrt(key_size)) * silu(z)
    Keys and values have one size. With `kept`, that multiplies each row of M instead, and x has no [a].
    """

    x: Buffer
    state: RecurrentState
    taps: Tensor | tuple[Tensor, ...]  # (CONVOLUTION_TAPS, channels) in all; the last is for the token itself
    decay: Tensor | None  # (value_heads,), negative
    bias: Tensor | None  # (value_heads,)
    norm: Tensor  # (value_size,)
    epsilon: float
    convolved: Buffer  # scratch, `channels` wide
    out: Buffer
    is_grouped: bool = False  # consecutive value heads share a key head instead, and each such run has its [b][a]
    gates_by_sigmoid: bool = False  # in place of silu(z)
    kept: Buffer | None = None  # [value head][key]

    @property
    def flow(self) -> Flow:
        return Flow(reads=given(self.x, self.kept), writes=(self.out, self.convolved))


@dataclass(frozen=True)
class KeyDecay:
    """out = exp(least * sigmoid(-decay * (out + bias))): what a DeltaNet keeps of each key's row."""

    out: Buffer
    decay: Tensor  # a negative value for each head
    bias: Tensor  # a value for each column
    least: float

    @property
    def head_size(self) -> int:
        return self.out.width // self.decay.columns

    @property
    def flow(self) -> Flow:
        return Flow(reads=(self.out,), writes=(self.out,))


@dataclass(frozen=True)
class Mamba2:
    """The selective state-space scan, token by token, from each sequence's state. A row of x is [z][v][k][q][dt].

    v, k and q (Mamba's x, B and C) pass through a causal convolution and SiLU. Consecutive value heads share a key
    head. With a head's matrix M (key x value), and step = softplus(dt + bias):
        M = exp(decay * step) * M + outer(k, step * v);  out = (q @ M + skip * v) * silu(z)
    """

    x: Buffer
    state: RecurrentState
    taps: Tensor  # (CONVOLUTION_TAPS, channels)
    taps_bias: Tensor | None
    decay: Tensor  # this and the next two have a value for each value head
    bias: Tensor
    skip: Tensor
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


class Pooling(IntEnum):
    """What an output row is made of. Kernels know these by number."""

    OWN = 0
    FIRST = 1  # the first row of its chunk
    MEAN = 2  # of its chunk's rows, up to itself


@dataclass(frozen=True)
class SelectOutputs:
    """Keeps only the rows that need output."""

    x: Buffer
    out: Buffer
    pooling: Pooling = Pooling.OWN

    @property
    def flow(self) -> Flow:
        return Flow(reads=(self.x,), writes=(self.out,))


Op = (
    Embed | Norm | NormGroups | Pointwise | Matmul | HeadMatmul | GatedMatmul | Gate | Route | ExpertFfn | RopeAndCache
    | RopeAndCacheLatent | Attention | DropGates | GateHeads | DeltaNet | Mamba2 | KeepOwnRanks | SoftCap
    | SelectOutputs | KeyDecay | Rotate | CachedRowsOp | StreamOp
)  # fmt: skip
CacheOp = RopeAndCache | RopeAndCacheLatent | Attention
RecurrentOp = DeltaNet | Mamba2
