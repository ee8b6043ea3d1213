"""DeepSeek V2, V3 and R1, Kimi K2 and GLM-4.7-Flash: multi-head latent attention, with only the latent cached.

The matrices that would expand the latent into each head's key and value are applied to its query and result instead.
"""

from dataclasses import replace

from ..errors import ModelError
from ..features import Features
from ..graph.ops import Attention, Buffer, Gating, HeadMatmul, KvCache, Matmul, Op, RopeAndCacheLatent
from ..graph.rope import Rope, yarn_magnitude
from ..graph.tensors import Header
from .feed_forward import WIDTH_STEP
from .transformer import Transformer
from .unsupported import Neutral, without

_GLM_VOCABULARY = 154880
_YARN_SLOPE = "rope.scaling.yarn_log_multiplier"


class DeepSeek2(Transformer):
    usual_rope = Rope(0, 1e4, half_split=False)
    usual_gating = Gating(normalizes=False)

    def __init__(self, header: Header, features: Features) -> None:
        super().__init__(header, features)
        self.require(self.has_key("attention.key_length_mla"), "it was converted before llama.cpp had a latent cache")
        if features.codec or features.sinks:
            raise ModelError("this model has a latent cache, which takes no kv_quant and no sinks: leave them out")
        if self.vocabulary == _GLM_VOCABULARY and not self.value("expert_gating_func", int, 0):  # its files omit it
            self.experts = replace(self.experts, gating=replace(self.experts.gating, is_sigmoid=True))
        self._query_size, self._value_size = (self.count(f"attention.{side}_length_mla") for side in ("key", "value"))
        self._latent, self._plain_size = self.count("attention.kv_lora_rank"), self._query_size - self.rope.dimensions
        sizes = self._plain_size, self.rope.dimensions, self._value_size, self._latent
        self.require(all(size > 0 == size % WIDTH_STEP for size in sizes), f"the parts of its heads are {sizes} wide")
        self.require(self.head_size == self._latent + self.rope.dimensions, "its key_length is not its cache's")
        self.score_scale = self._query_size**-0.5
        if self.rope.yarn_context and (slope := self.positive_or(_YARN_SLOPE, 0.0)):  # the whole score grows instead
            self.score_scale *= yarn_magnitude(self.rope.factor, slope) ** 2
            self.rope = replace(
                self.rope, attention_factor=self.rope.attention_factor / yarn_magnitude(self.rope.factor)
            )

    def neutral_keys(self) -> Neutral:
        return without(super().neutral_keys(), _YARN_SLOPE)

    def attention(self, index: int) -> list[Op]:
        prefix, heads, latent = f"blk.{index}.attn_", self.layer_heads[index], self._latent
        self.require(heads > 0, f"layer {index} has no heads")
        queries, plain, absorbed, attended, values = (
            Buffer(name, heads * size)
            for name, size in (
                ("queries", self._query_size),
                ("plain_queries", self._plain_size),
                ("latent_queries", self.head_size),
                ("latent_attended", latent),
                ("attended", self._value_size),
            )
        )
        compressed, cache = Buffer("compressed", self.head_size), KvCache(index, 1, self.head_size, latent=latent)
        norm = self.tensor(prefix + "kv_a_norm.weight", latent)
        return [
            Matmul(self.normed, (self.projection(prefix + "kv_a_mqa", self.width, compressed.width),), compressed),
            *self._queries(prefix, queries),
            RopeAndCacheLatent(queries, compressed, heads, cache, self.rope, norm, self.epsilon, plain, absorbed),
            HeadMatmul(plain, self.tensor(prefix + "k_b.weight", self._plain_size, latent, heads), absorbed),
            Attention(absorbed, heads, cache, self.score_scale, attended),
            HeadMatmul(attended, self.tensor(prefix + "v_b.weight", latent, self._value_size, heads), values),
            *self.add_back(index, "attn_output", values),
        ]

    def _queries(self, prefix: str, out: Buffer) -> list[Op]:
        if not self.value("attention.q_lora_rank", int, 0):
            return [Matmul(self.normed, (self.projection(prefix + "q", self.width, out.width),), out)]
        low, normed = (
            Buffer(name, self.count("attention.q_lora_rank")) for name in ("query_rank", "query_rank_normed")
        )
        return [
            Matmul(self.normed, (self.projection(prefix + "q_a", self.width, low.width),), low),
            self.norm(prefix + "q_a_norm", low, normed),
            Matmul(normed, (self.projection(prefix + "q_b", low.width, out.width),), out),
        ]
