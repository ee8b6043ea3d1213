"""The ops of sparse attention, in which an indexer chooses the blocks of tokens that each query sees.

What is chosen lies anywhere in the text, so their caches keep each token's values together.
"""

from dataclasses import dataclass

from ..kv_cache.pages import PAGE_TOKENS, CacheGroup
from .buffers import Buffer, Flow, given
from .rope import Rope
from .tensors import Tensor

ROW_STEP = 16  # widths and head sizes are multiples of this
MAX_INDEX_HEADS, MAX_INDEX_SIZE, MAX_VALUE_SIZE = 64, 256, 512


@dataclass(frozen=True)
class RowCache:
    """A row of F16 for each finished block of tokens. It lies in the page of the block's last token."""

    layer: int
    name: str
    width: int
    block: int = 1  # a power of two
    window: int = 0  # if set, no op reads further back than so many tokens

    @property
    def group(self) -> CacheGroup:
        return CacheGroup.WINDOW if self.window else CacheGroup.FULL

    @property
    def page_rows(self) -> int:
        return max(1, PAGE_TOKENS // self.block)

    @property
    def page_bytes(self) -> int:
        return 2 * self.page_rows * self.width


@dataclass(frozen=True)
class Rotate:
    """Applies RoPE in place, to `heads` runs of the rope's dimensions. They lie `head_size` apart, from `start` on."""

    out: Buffer
    rope: Rope
    heads: int
    head_size: int
    start: int = 0
    block: int = 1  # a row turns as the first token of its block does
    is_back: bool = False

    @property
    def flow(self) -> Flow:
        return Flow(reads=(self.out,), writes=(self.out,))


@dataclass(frozen=True)
class StoreRows:
    """Stores the last columns of each row that finishes a block."""

    x: Buffer
    cache: RowCache

    @property
    def flow(self) -> Flow:
        return Flow(reads=(self.x,))


@dataclass(frozen=True)
class PoolBlock:
    """For a row that finishes a block, the mean of the block's cached rows. Other rows get zeros.

    With a bias, a cached row is [values][gates], and each column is weighted by the softmax of gate + bias over the
    tokens. If values and gates are twice as wide as `out`, blocks overlap: the softmax spans the first halves in the
    block before, and the second halves in this one.
    """

    cache: RowCache
    block: int
    bias: Tensor | None  # (the gates' width, block)
    out: Buffer

    @property
    def overlaps(self) -> bool:
        return self.cache.width == 4 * self.out.width

    @property
    def flow(self) -> Flow:
        return Flow(writes=(self.out,))


@dataclass(frozen=True)
class ConvolveRows:
    """Adds the SiLU of a causal convolution of the cached rows to `out`. Its four taps lie `dilation` tokens apart."""

    cache: RowCache
    taps: Tensor  # (4, the width); the last is for the token itself
    dilation: int
    out: Buffer

    @property
    def flow(self) -> Flow:
        return Flow(reads=(self.out,), writes=(self.out,))


@dataclass(frozen=True)
class ChooseBlocks:
    """Lists, in ascending order, the `count` finished blocks with the best sum over heads of w * max(query . key, 0).

    With fewer blocks it lists all, and then zeros. Of equals, the lower wins. The last column of `out` is NaN if a
    score that it needed is not finite, and otherwise zero.
    """

    queries: Buffer
    weights: Buffer | None  # each head's w; None stands for ones
    cache: RowCache  # of keys
    out: Buffer

    @property
    def heads(self) -> int:
        return self.queries.width // self.cache.width

    @property
    def count(self) -> int:
        return self.out.width - 1

    @property
    def flow(self) -> Flow:
        return Flow(reads=given(self.queries, self.weights), writes=(self.out,))


@dataclass(frozen=True)
class SparseAttention:
    """Attention of the heads that start each row of `queries`, over finished blocks and the latest tokens.

    A query sees the blocks in `chosen`, or else all: each as its row of `pooled`, or else as its tokens in `cache`. It
    also sees a window of tokens, or else those of its unfinished block. A row of `cache` is all key heads and then all
    value heads, or one key whose first columns are its value. NaN in the last column of `chosen` spoils the result.
    """

    queries: Buffer
    heads: int
    head_size: int
    cache: RowCache
    scale: float
    out: Buffer
    block: int = 0  # with none, it sees only its window
    chosen: Buffer | None = None
    pooled: RowCache | None = None
    window: int = 0
    sink_logits: Tensor | None = None  # as for Attention

    @property
    def kv_heads(self) -> int:
        return max(1, self.cache.width // self.head_size // 2)

    @property
    def value_start(self) -> int:
        """How far a head's value lies behind its key."""
        return 0 if self.cache.width == self.head_size else self.cache.width // 2

    @property
    def value_size(self) -> int:
        return self.out.width // self.heads

    def most_keys(self, context: int) -> int:
        blocks = self.chosen.width - 1 if self.chosen else context // self.block if self.block else 0
        return blocks * (1 if self.pooled else self.block) + (self.window or self.block - 1)

    @property
    def flow(self) -> Flow:
        return Flow(reads=given(self.queries, self.chosen), writes=(self.out,))


CachedRowsOp = StoreRows | PoolBlock | ConvolveRows | ChooseBlocks | SparseAttention
