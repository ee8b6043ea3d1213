"""The layers of Gemma 4's draft head. They have only queries, and read the model's last local or global cache."""

from dataclasses import replace

from ..features import Features
from ..graph.ops import Attention, Buffer, Matmul, Op, RopeAndCache
from ..graph.tensors import Header
from .family import Family
from .gemma4 import Gemma4

ASSISTANT = "gemma4-assistant"


class Gemma4Assistant(Gemma4):
    def __init__(self, header: Header, model: Family) -> None:
        super().__init__(header, Features())
        self.require(isinstance(model, Gemma4) and self.vocabulary == model.vocabulary, "it is for another model")
        self.require(model.width % 4 == 0, "the model's width does not divide by 4")
        self.require(not (self.has_experts or self._own_width), "it has experts, or embeddings for each layer")
        attentions = (op for index in range(model.layers) for op in model.layer(index) if isinstance(op, Attention))
        self._latest = {bool(op.window): op for op in attentions}  # by whether it is local

    def attention(self, index: int) -> list[Op]:
        """A row has the position of the model's latest, and so sees its keys. It turns by its place, one further."""
        prefix, (heads, _, size), is_local = f"blk.{index}.attn_", self.attention_shape(index), self.local_layers[index]
        self.require(is_local in self._latest, f"layer {index} has no cache to share")
        cache, window = self._latest[is_local].cache, min(self.window, self._latest[is_local].window)
        self.require(cache.head_size == size and heads % cache.kv_heads == 0 < heads, "its heads are not the model's")
        queries, attended = Buffer("draft_queries", heads * size), Buffer("draft_attended", heads * size)
        rope = self.local_rope if is_local else self.rope
        rope, norm = replace(rope, axes=(0,) * (rope.dimensions // 2)), self.tensor(prefix + "q_norm.weight", size)
        return [
            Matmul(self.normed, (self.projection(prefix + "q", self.width, queries.width),), queries),
            RopeAndCache(queries, heads, cache, rope, norm, epsilon=self.epsilon),
            Attention(queries, heads, cache, self.score_scale, attended, window and max(1, window - 1)),
            *self.add_back(index, "attn_output", attended),
        ]
