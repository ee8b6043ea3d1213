"""DeepSeek V4: residual streams, and attention over a short window and over compressed blocks of all the rest."""

from dataclasses import replace

from ..features import Features
from ..graph.ops import Activation, Buffer, Gating, HeadMatmul, Matmul, NormGroups, Op, Score
from ..graph.rope import Rope
from ..graph.sparse_ops import MAX_VALUE_SIZE, Rotate, RowCache, SparseAttention, StoreRows
from ..graph.stream_ops import STREAMS
from ..graph.tensors import Header
from .deepseek2 import project_queries
from .feed_forward import WIDTH_STEP
from .indexer import Indexer, pool
from .streams import Streams

_INDEXED_BLOCK = 4  # such blocks overlap, and an indexer chooses among them


class DeepSeek4(Streams):
    usual_rope = Rope(0, 1e4, half_split=False)
    usual_gating = Gating(Score.ROOT_OF_SOFTPLUS)
    activation = Activation.CLAMPED_SILU
    has_sliding_window = has_draft_block = True

    def __init__(self, header: Header, features: Features) -> None:
        super().__init__(header, features)
        self.require(
            self.window > 0 and self.head_size <= MAX_VALUE_SIZE, "it has no window, or its heads are too wide"
        )
        self._indexer, self._blocks_of = Indexer(self), self.layer_counts("attention.compress_ratios")
        self._plain_rope = Rope(self.rope.dimensions, self.rope.base, half_split=False)
        base = self.positive("attention.compress_rope_freq_base")
        self.rope = replace(self.rope, base=base, attention_factor=self.rope.attention_factor / self.rope.magnitude)

    def skips(self, tensor_name: str) -> bool:
        return tensor_name.endswith("exp_probs_b_vl.bias") or super().skips(tensor_name)  # for the rows of images

    def head(self) -> list[Op]:
        return [*self._output_mixer(), *super().head()]

    def draft_mixer(self, prefix: str) -> list[Op]:
        return self._output_mixer()  # a head's file has its own, under the same names

    def attention(self, index: int) -> list[Op]:
        prefix, heads, size, block = (
            f"blk.{index}.attn_",
            self.layer_heads[index],
            self.head_size,
            self._blocks_of[index],
        )
        queries, attended, key = Buffer("queries", heads * size), Buffer("attended", heads * size), Buffer("key", size)
        rope, cache = self.rope if block else self._plain_rope, RowCache(index, "keys", size, window=self.window)
        ops: list[Op] = [
            *project_queries(self, index, queries),
            NormGroups(queries, None, self.epsilon, size, heads),
            _turn(queries, rope, size),
            Matmul(self.normed, (self.projection(prefix + "kv", self.width, size),), key),
            NormGroups(key, self.tensor(prefix + "kv_a_norm.weight", size), self.epsilon, size),
            _turn(key, rope, size),
            StoreRows(key, cache),
        ]
        pooled = chosen = None
        if block:
            pooled = RowCache(index, "compressed", size, self._indexer.require_block(block))
            ops += [*self._compress(index, prefix + "compressor", key), StoreRows(key, pooled)]
        if block == _INDEXED_BLOCK:
            indexer, chosen = self._indexer, Buffer("chosen", self._indexer.top_k + 1)
            ops += self._compress(index, f"blk.{index}.indexer_compressor", indexer.key)
            ops += indexer.choose_by_weighted_heads(index, block, _turn(indexer.queries, rope, indexer.size), chosen)
        seen = block, chosen, pooled, self.window, self.tensor(prefix + "sinks.weight", heads)
        return [
            *ops,
            SparseAttention(queries, heads, size, cache, self.score_scale, attended, *seen),
            replace(_turn(attended, rope, size), is_back=True),  # since each key is a value too
            *self._output(index, attended),
        ]

    def _output_mixer(self) -> list[Op]:
        return self.weighted_sum("output_hc", Buffer("head_weights", STREAMS))

    def _compress(self, index: int, prefix: str, out: Buffer) -> list[Op]:
        block = self._blocks_of[index]
        width = out.width * (2 if block == _INDEXED_BLOCK else 1)
        x = Buffer(f"{out.name}_and_gates", 2 * width)
        return [
            Matmul(
                self.normed, tuple(self.projection(f"{prefix}_{part}", self.width, width) for part in ("kv", "gate")), x
            ),
            *pool(index, x, block, self.tensor(f"{prefix}_ape.weight", width, block), out),
            NormGroups(out, self.tensor(f"{prefix}_norm.weight", out.width), self.epsilon, out.width),
            replace(_turn(out, self.rope, out.width), block=block),
        ]

    def _output(self, index: int, attended: Buffer) -> list[Op]:
        """Each group of heads passes through a low rank of its own."""
        groups, rank = self.count("attention.output_group_count"), self.count("attention.output_lora_rank")
        self.require(
            attended.width % (groups * WIDTH_STEP) == 0 == rank % WIDTH_STEP, f"it has {groups} groups of rank {rank}"
        )
        name, low = f"blk.{index}.attn_output_a.weight", Buffer("output_rank", groups * rank)
        found = self.find(name)
        rows = (rank, groups) if found and len(found.shape) == 3 else (low.width,)
        weight = self.tensor(name, attended.width // groups, *rows)
        return [HeadMatmul(attended, weight, low), *self.add_back(index, "attn_output_b", low)]


def _turn(x: Buffer, rope: Rope, head_size: int) -> Rotate:
    """The last values of each head turn."""
    return Rotate(x, rope, x.width // head_size, head_size, head_size - rope.dimensions)
