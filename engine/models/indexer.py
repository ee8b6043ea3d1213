"""What the families with sparse attention share: an indexer's sizes, and the pooling of blocks of tokens."""

from ..errors import ModelError
from ..graph.ops import Buffer, Matmul, Op
from ..graph.sparse_ops import (
    MAX_INDEX_HEADS,
    MAX_INDEX_SIZE,
    ROW_STEP,
    ChooseBlocks,
    PoolBlock,
    Rotate,
    RowCache,
    StoreRows,
)
from ..graph.tensors import Tensor
from .deepseek2 import query_rank
from .transformer import Transformer

_MAX_BLOCK = 256
_MAX_CHOSEN = 2**16


class Indexer:
    def __init__(self, family: Transformer) -> None:
        if family.features.codec or family.sinks:
            raise ModelError("this model has sparse attention, which takes no kv_quant and no sinks: leave them out")
        self._family = family
        self.heads, self.size, self.top_k = (
            family.count(f"attention.indexer.{key}") for key in ("head_count", "key_length", "top_k")
        )
        fits = self.heads <= MAX_INDEX_HEADS and family.rope.dimensions <= self.size <= MAX_INDEX_SIZE
        fits = fits and self.size % ROW_STEP == 0 and self.top_k <= _MAX_CHOSEN
        family.require(fits, f"its indexer has {self.heads} heads of {self.size}, and chooses {self.top_k}")
        self.queries, self.key = Buffer("index_queries", self.heads * self.size), Buffer("index_key", self.size)

    def require_block(self, block: int) -> int:
        self._family.require(block.bit_count() == 1 and block <= _MAX_BLOCK, f"it pools blocks of {block} tokens")
        return block

    def blocks_in_top_k(self, block: int) -> int:
        """Where `top_k` counts tokens."""
        self._family.require(
            self.top_k % self.require_block(block) == 0, f"{self.top_k} tokens are no blocks of {block}"
        )
        return self.top_k // block

    def choose(self, index: int, block: int, weights: Buffer | None, chosen: Buffer) -> list[Op]:
        """From `self.key`, which it stores, and `self.queries`."""
        cache = RowCache(index, "index_keys", self.size, block)
        return [StoreRows(self.key, cache), ChooseBlocks(self.queries, weights, cache, chosen)]

    def choose_by_weighted_heads(self, index: int, block: int, turn: Rotate | None, chosen: Buffer) -> list[Op]:
        """As DeepSeek does. `turn` is for the queries."""
        family, prefix, weights = self._family, f"blk.{index}.indexer.", Buffer("index_weights", self.heads)
        rank = query_rank(family)
        return [
            Matmul(rank, (family.projection(prefix + "attn_q_b", rank.width, self.queries.width),), self.queries),
            *([turn] if turn else []),
            Matmul(family.normed, (family.projection(prefix + "proj", family.width, self.heads),), weights),
            *self.choose(index, block, weights, chosen),
        ]


def pool(index: int, x: Buffer, block: int, bias: Tensor | None, out: Buffer) -> list[Op]:
    """The rows of x wait in a cache until their block, and any that overlaps it, is finished."""
    cache = RowCache(index, x.name, x.width, window=2 * block if x.width == 4 * out.width else block)
    return [StoreRows(x, cache), PoolBlock(cache, block, bias, out)]
