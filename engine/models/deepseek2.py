"""DeepSeek V2, V3 and R1, Kimi K2 and GLM-4.7-Flash: multi-head latent attention, with only the latent cached.

The matrices that would expand the latent into each head's key and value are applied to its query and result instead.
"""

from dataclasses import replace

from ..errors import ModelError
from ..features import Features
from ..graph.ops import Attention, Buffer, Gating, HeadMatmul, KvCache, Matmul, Op, RopeAndCacheLatent, Score
from ..graph.rope import Rope, yarn_magnitude
from ..graph.tensors import Header
from .family import Family
from .feed_forward import WIDTH_STEP
from .transformer import Transformer
from .unsupported import Neutral, without

_GLM_VOCABULARY = 154880
_YARN_SLOPE = "rope.scaling.yarn_log_multiplier"


class DeepSeek2(Transformer):
    usual_rope = Rope(0, 1e4, half_split=False)
    usual_gating = Gating(normalizes=False)
    has_draft_block = True

    def __init__(self, header: Header, features: Features) -> None:
        super().__init__(header, features)
        self.require(self.has_key("attention.key_length_mla"), "it was converted before llama.cpp had a latent cache")
        if features.codec or features.sinks:
            raise ModelError("this model has a latent cache, which takes no kv_quant and no sinks: leave them out")
        if self.vocabulary == _GLM_VOCABULARY and not self.value("expert_gating_func", int, 0):  # its files omit it
            self.experts = replace(self.experts, gating=replace(self.experts.gating, score=Score.SIGMOID))
        self.query_size, self.value_size = (self.count(f"attention.{side}_length_mla") for side in ("key", "value"))
        self.latent, self.plain_size = self.count("attention.kv_lora_rank"), self.query_size - self.rope.dimensions
        sizes = self.plain_size, self.rope.dimensions or WIDTH_STEP, self.value_size, self.latent
        self.require(all(size > 0 == size % WIDTH_STEP for size in sizes), f"the parts of its heads are {sizes} wide")
        self.require(self.head_size == self.latent + self.rope.dimensions, "its key_length is not its cache's")
        self.score_scale = self.query_size**-0.5
        if self.rope.yarn_context and (slope := self.positive_or(_YARN_SLOPE, 0.0)):  # the whole score grows instead
            self.score_scale *= yarn_magnitude(self.rope.factor, slope) ** 2
            self.rope = replace(
                self.rope, attention_factor=self.rope.attention_factor / yarn_magnitude(self.rope.factor)
            )

    def neutral_keys(self) -> Neutral:
        return without(super().neutral_keys(), _YARN_SLOPE)

    def attention(self, index: int) -> list[Op]:
        prefix, heads, latent = f"blk.{index}.attn_", self.layer_heads[index], self.latent
        self.require(heads > 0, f"layer {index} has no heads")
        queries, attended = Buffer("queries", heads * self.query_size), Buffer("latent_attended", heads * latent)
        compressed, values = Buffer("compressed", self.head_size), Buffer("attended", heads * self.value_size)
        return [
            Matmul(self.normed, (self.projection(prefix + "kv_a_mqa", self.width, compressed.width),), compressed),
            *project_queries(self, index, queries),
            *self.attend_latent(index, queries, compressed, attended),
            HeadMatmul(attended, self.tensor(prefix + "v_b.weight", latent, self.value_size, heads), values),
            *self.add_back(index, "attn_output", values),
        ]

    def attend_latent(self, index: int, queries: Buffer, compressed: Buffer, attended: Buffer) -> list[Op]:
        heads, cache = self.layer_heads[index], KvCache(index, 1, self.head_size, latent=self.latent)
        norm, absorb = self.tensor(f"blk.{index}.attn_kv_a_norm.weight", self.latent), self.absorb(index)
        return [
            RopeAndCacheLatent(queries, compressed, heads, cache, self.rope, norm, self.epsilon, absorb.x, absorb.out),
            absorb,
            Attention(absorb.out, heads, cache, self.score_scale, attended),
        ]

    def absorb(self, index: int) -> HeadMatmul:
        """Takes the part of each query that does not turn into the latent's space."""
        heads = self.layer_heads[index]
        weight = self.tensor(f"blk.{index}.attn_k_b.weight", self.plain_size, self.latent, heads)
        return HeadMatmul(
            Buffer("plain_queries", heads * self.plain_size), weight, Buffer("latent_queries", heads * self.head_size)
        )


def query_rank(family: Family) -> Buffer:
    """The normed low-rank form of the queries, which an indexer reads too."""
    return Buffer("query_rank_normed", family.count("attention.q_lora_rank"))


def project_queries(family: Family, index: int, out: Buffer) -> list[Op]:
    prefix = f"blk.{index}.attn_"
    if not family.value("attention.q_lora_rank", int, 0):
        return [Matmul(family.normed, (family.projection(prefix + "q", family.width, out.width),), out)]
    normed = query_rank(family)
    low = Buffer("query_rank", normed.width)
    return [
        Matmul(family.normed, (family.projection(prefix + "q_a", family.width, low.width),), low),
        family.norm(prefix + "q_a_norm", low, normed),
        Matmul(normed, (family.projection(prefix + "q_b", low.width, out.width),), out),
    ]
