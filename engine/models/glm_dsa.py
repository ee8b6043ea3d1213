"""GLM-5: DeepSeek's latent attention, over only the tokens that an indexer chooses. Layers may share one's choice."""

from ..features import Features
from ..graph.ops import Buffer, Function, Gating, Matmul, NormGroups, Op, Pointwise, Score
from ..graph.sparse_ops import MAX_VALUE_SIZE, Rotate, RowCache, SparseAttention, StoreRows
from ..graph.tensors import Header
from .deepseek2 import DeepSeek2
from .indexer import Indexer

_KEY_EPSILON = 1e-6
_SHARING_CONTEXT = 2**20  # GLM-5.2's. Its first files do not say which layers have an indexer


class GlmDsa(DeepSeek2):
    usual_gating = Gating(Score.SIGMOID, normalizes=False)
    drafts_densely = True  # its draft block sees every token, as in llama.cpp

    def __init__(self, header: Header, features: Features) -> None:
        super().__init__(header, features)
        self.require(self.latent <= MAX_VALUE_SIZE, f"its latent is {self.latent} wide")
        self.indexer, self.block = Indexer(self), self.count("attention.indexer.kpool", 1)
        self.chosen = Buffer("chosen", self.indexer.blocks_in_top_k(self.block) + 1, lasts=True)
        shares = self.architecture == "glm-dsa" and self.trained_context >= _SHARING_CONTEXT
        usual = [not shares or index < 2 or index % 4 == 2 for index in range(self.layers)]
        self._has_indexer = self.layer_flags("attention.indexer.types") or usual
        first = next(index for index in range(self.layers) if self.layer_kv_heads[index])
        self.require(self._has_indexer[first], f"layer {first} has no indexer, and none to share")

    def skips(self, tensor_name: str) -> bool:
        match tensor_name.split("."):
            case ["blk", index, part, *_] if part.startswith("indexer") and index in map(str, range(self.layers)):
                return not self._has_indexer[int(index)]
        return super().skips(tensor_name)

    def attend_latent(self, index: int, queries: Buffer, compressed: Buffer, attended: Buffer) -> list[Op]:
        if self.drafts_densely and self.is_draft_block(index):
            return super().attend_latent(index, queries, compressed, attended)
        heads, absorb, cache = self.layer_heads[index], self.absorb(index), RowCache(index, "latent", self.head_size)
        norm = self.tensor(f"blk.{index}.attn_kv_a_norm.weight", self.latent)
        ops: list[Op] = [
            NormGroups(compressed, norm, self.epsilon, self.latent),
            Pointwise(Function.COPY, queries, absorb.x, heads=heads),
        ]
        if size := self.rope.dimensions:
            turned = Buffer("turned_queries", heads * size)
            ops += [
                Rotate(compressed, self.rope, 1, size, self.latent),
                Pointwise(Function.COPY, queries, turned, self.plain_size, heads=heads),
                Rotate(turned, self.rope, heads, size),
                Pointwise(Function.COPY, turned, absorb.out, self.latent, is_first=True, heads=heads),
            ]
        return [
            *ops,
            absorb,
            StoreRows(compressed, cache),
            *(self._choose(index) if self._has_indexer[index] else ()),
            SparseAttention(
                absorb.out, heads, self.head_size, cache, self.score_scale, attended, self.block, self.chosen
            ),
        ]

    def index_key(self, index: int) -> list[Op]:
        """Writes the indexer's key."""
        key = self.indexer.key
        product = Matmul(self.normed, (self.projection(f"blk.{index}.indexer.attn_k", self.width, key.width),), key)
        return [product, self.norm_index_key(index, key), Rotate(key, self.rope, 1, key.width)]

    def norm_index_key(self, index: int, x: Buffer) -> Op:
        size = self.indexer.size
        weight, bias = (self.tensor(f"blk.{index}.indexer.k_norm.{part}", size) for part in ("weight", "bias"))
        return NormGroups(x, weight, _KEY_EPSILON, size, bias=bias)

    def _choose(self, index: int) -> list[Op]:
        indexer = self.indexer
        turn = Rotate(indexer.queries, self.rope, indexer.heads, indexer.size) if self.rope.dimensions else None
        return [*self.index_key(index), *indexer.choose_by_weighted_heads(index, self.block, turn, self.chosen)]
