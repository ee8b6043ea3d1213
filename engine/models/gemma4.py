"""Gemma 4's text model: dense, with experts beside each dense FFN, or with an embedding for each layer (E2B, E4B)."""

from dataclasses import replace

from ..features import Features
from ..graph.ops import Buffer, Embed, Function, Matmul, Norm, NormGroups, Op, Pointwise, Projection
from ..graph.tensors import Header
from .feed_forward import inner_ffn
from .gemma3 import Gemma
from .transformer import AttentionShape
from .unsupported import Neutral, without


class Gemma4(Gemma):
    norms_values = True
    other_names = (("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"),)

    def __init__(self, header: Header, features: Features) -> None:
        super().__init__(header, features)
        self.score_scale, self._local_head_size = 1.0, self.count("attention.key_length_swa")
        self.require_head_size(self._local_head_size)
        self.local_rope = replace(self.local_rope, dimensions=self._local_head_size)
        self.require(self.rope.divisors is not None, "it has no rope_freqs, which say how much of a head turns")
        self._first_sharing = self.layers - self.value("attention.shared_kv_layers", int, 0)
        self.require(0 < self._first_sharing <= self.layers, "its count of layers that share a cache is impossible")
        # Each layer's own embedding travels behind the hidden state, so that only the first stage holds the table.
        self._own_width = self.value("embedding_length_per_layer_input", int, 0)
        self.require(self._own_width >= 0 == self._own_width % 4 == self.width % 4, "its widths do not divide by 4")
        self.sees_whole_images = not self._own_width
        if self._own_width:
            self.carried = Buffer("hidden_and_embeddings", self.width + self.layers * self._own_width)

    def neutral_keys(self) -> Neutral:
        return without(super().neutral_keys(), "attention.shared_kv_layers")

    def skips(self, tensor_name: str) -> bool:
        match tensor_name.split("."):
            case [
                "blk",
                index,
                "attn_k" | "attn_v" | "attn_k_norm",
                _,
            ]:  # some files keep these although none reads them
                if index in map(str, range(self._first_sharing, self.layers)):
                    return True
        return tensor_name.startswith("model.vision_tower.") or super().skips(tensor_name)  # as Ollama left it

    def embed(self) -> list[Op]:
        if not self._own_width:
            return super().embed()
        looked_up, projected = (Buffer(name, self.layers * self._own_width) for name in ("looked_up", "projected"))
        projection = self.projection("per_layer_model_proj", self.width, projected.width)
        norm = self.tensor("per_layer_proj_norm.weight", self._own_width)
        table = self.tensor("per_layer_token_embd.weight", projected.width, self.vocabulary)
        return [
            Embed(table, looked_up, self._own_width**0.5),
            *super().embed(),
            Matmul(self.hidden, (replace(projection, factor=self.width**-0.5),), projected),
            NormGroups(projected, norm, self.epsilon, self._own_width, self.layers),
            Pointwise(Function.ADD, looked_up, projected),
            Pointwise(Function.COPY, projected, self.carried, self.width, is_first=True),
            Pointwise(Function.COPY, self.hidden, self.carried),
        ]

    def layer(self, index: int) -> list[Op]:
        *ops, last = [*super().layer(index), *self._own_embedding(index)]
        assert isinstance(last, Norm)
        ops.append(replace(last, scale=self.optional(f"blk.{index}.layer_output_scale.weight", 1)))
        if not self._own_width:
            return ops
        return [self._take_hidden(), *ops, Pointwise(Function.COPY, self.hidden, self.carried)]

    def head(self) -> list[Op]:
        return [self._take_hidden(), *super().head()] if self._own_width else super().head()

    def attention_shape(self, index: int) -> AttentionShape:
        shape = super().attention_shape(self.cache_owner(index))._replace(heads=self.layer_heads[index])
        return shape._replace(head_size=self._local_head_size) if self.local_layers[index] else shape

    def keys_ahead(self, index: int) -> int:
        return super().keys_ahead(index) if self.local_layers[index] else 0

    def cache_owner(self, index: int) -> int:
        if index < self._first_sharing:
            return index
        alike = [one for one in range(self._first_sharing) if self.local_layers[one] == self.local_layers[index]]
        self.require(bool(alike), f"layer {index} has no cache to share")
        return alike[-1]

    def head_projections(self, index: int, rows: int) -> tuple[Projection, ...]:
        prefix, (heads, kv_heads, size) = f"blk.{index}.attn", self.attention_shape(index)
        if self.cache_owner(index) != index:
            return (self.projection(f"{prefix}_q", self.width, rows),)
        if self.find(f"{prefix}_v.weight") or self.find(f"{prefix}_qkv.weight"):
            return super().head_projections(index, rows)
        keys = self.projection(f"{prefix}_k", self.width, kv_heads * size)  # unnormed and unturned, also the values
        return self.projection(f"{prefix}_q", self.width, heads * size), keys, keys

    def feed_forward(self, index: int) -> list[Op]:
        prefix, width, result = f"blk.{index}.", self.width, self.block_result
        if not self.has_experts:
            return super().feed_forward(index)
        inner, part = Buffer("gated", self.layer_counts("feed_forward_length")[index]), Buffer("ffn_part", width)
        router = Projection(self.tensor(prefix + "ffn_gate_inp.weight", width, self.count("expert_count")))
        routed, scores = Buffer("router_input", width), Buffer("expert_scores", router.weight.rows)
        return [
            *inner_ffn(self, prefix + "ffn_{}", inner, self.activation),
            Matmul(inner, (self.projection(prefix + "ffn_down", inner.width, width),), part),
            self.norm(prefix + "post_ffw_norm_1", part, result),
            Norm(self.hidden, self.tensor(prefix + "ffn_gate_inp.scale", width), self.epsilon, routed),
            Matmul(routed, (replace(router, factor=width**-0.5),), scores),
            self.norm(prefix + "pre_ffw_norm_2", self.hidden, self.normed),
            *self.experts.routed(index, scores, self.normed, part),
            replace(self.norm(prefix + "post_ffw_norm_2", part, result), accumulate=True),
            self.add_normed(index, "post_ffw_norm"),
        ]

    def _take_hidden(self) -> Op:
        return Pointwise(Function.COPY, self.carried, self.hidden)

    def _own_embedding(self, index: int) -> list[Op]:
        if not self._own_width:
            return []
        gated = Buffer("own_embedding", self._own_width)
        back = self.projection(f"blk.{index}.proj", gated.width, self.width)
        return [
            Matmul(self.hidden, (self.projection(f"blk.{index}.inp_gate", self.width, gated.width),), gated),
            Pointwise(Function.GELU_GATE, self.carried, gated, self.width + index * gated.width),
            Matmul(gated, (replace(back, factor=0.5**0.5),), self.block_result),  # the embedding is a sum of two
            self.add_normed(index, "post_norm"),
        ]
