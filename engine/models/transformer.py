"""The shared blocks of a pre-norm transformer: grouped-query attention and a gated FFN."""

import math
from dataclasses import replace
from typing import NamedTuple

from ..errors import ModelError
from ..features import Features
from ..graph.ops import (
    Activation,
    Attention,
    Buffer,
    DropGates,
    GatedMatmul,
    GateHeads,
    KvCache,
    Matmul,
    Op,
    RopeAndCache,
)
from ..graph.rope import Rope, yarn_magnitude
from ..graph.tensors import Header
from ..kv_cache import quantization
from ..kv_cache.pages import CacheGroup
from .family import Family
from .moe import mixture_of_experts
from .unsupported import FOR_ALL, FOR_EXPERTS, FOR_YARN, Neutral

MAX_HEAD_SIZE = 512  # of the CPU's kernels
HEAD_SIZE_STEP = 16  # attention kernels walk a head in steps of this many values

_ACTIVATION_NAMES = {
    Activation.SILU: ("silu", "swish", "swiglu"),
    Activation.GELU: ("gelu_pytorch_tanh", "gelu_new", "gelu", "geglu"),
    Activation.SQUARED_RELU: ("relu2",),
}


class AttentionShape(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int


class Transformer(Family):
    half_split_rope = True
    norms_heads = False  # each query and key head is normed before it is rotated
    gates_heads = False  # each query head comes with a gate for its result
    activation = Activation.SILU
    ffn_norm = "ffn_norm"
    default_rope_base = 10000.0

    def __init__(self, header: Header, features: Features) -> None:
        super().__init__(header, features)
        self._layer_heads = self.layer_counts("attention.head_count")
        self._layer_kv_heads = self.layer_counts("attention.head_count_kv", self._layer_heads)
        self.heads, self.kv_heads = max(self._layer_heads), max(self._layer_kv_heads)
        self.head_size = self.count("attention.key_length", self.width // self.heads)
        self.require_head_size(self.head_size)
        self.require(not any(key.startswith("prism.hadamard.") for key in header.metadata), "its weights are rotated")
        self.has_experts = header.value(f"{self.architecture}.expert_count", int, 0) != 0
        if self.features.codec and self.head_size % quantization.HEAD_SIZE_STEP:
            raise ModelError(f"heads of {self.head_size} values cannot be compressed: leave kv_quant out")
        if self.features.expert_cache and not self.has_experts:
            raise ModelError("this model has no experts: leave expert_cache out")
        self.score_scale = self.head_size**-0.5
        self.rope = self.read_rope()

    def neutral_keys(self) -> Neutral:
        return {
            **FOR_ALL,
            **(FOR_EXPERTS if self.has_experts else {}),
            **(FOR_YARN if self.rope.yarn_context else {}),
            "attention.scale": (0, self.score_scale),
            "hidden_activation": _ACTIVATION_NAMES[self.activation],
            "final_logit_softcapping": (0,),
        }

    def layer(self, index: int) -> list[Op]:
        return [
            self.norm(f"blk.{index}.attn_norm", self.hidden, self.normed),
            *self.attention(index),
            self.norm(f"blk.{index}.{self.ffn_norm}", self.hidden, self.normed),
            *(mixture_of_experts(self, index) if self.has_experts else self.feed_forward(index)),
        ]

    def attention_shape(self, index: int) -> AttentionShape:
        return AttentionShape(self._layer_heads[index], self._layer_kv_heads[index], self.head_size)

    def attention(self, index: int, rope: Rope | None = None, window: int = 0) -> list[Op]:
        """Adds the attention of `self.normed` to `self.hidden`."""
        prefix, (heads, kv_heads, size) = f"blk.{index}.attn", self.attention_shape(index)
        self.require(0 < kv_heads <= heads and heads % kv_heads == 0, f"{heads} heads do not share {kv_heads} KV heads")
        rows = {"q": heads * size, "k": kv_heads * size, "v": kv_heads * size}
        qkv, attended = Buffer("qkv", sum(rows.values())), Buffer("attended", rows["q"])
        projected = qkv
        if self.gates_heads:
            projected, rows["q"] = Buffer("qkv_and_gates", qkv.width + rows["q"]), 2 * rows["q"]
        if f"{prefix}_qkv.weight" in self.header.tensors:
            rows = {"qkv": projected.width}
        projections = tuple(self.projection(f"{prefix}_{part}", self.width, count) for part, count in rows.items())
        query_norm, key_norm = (
            self.tensor(f"{prefix}_{part}_norm.weight", size) if self.norms_heads else None for part in "qk"
        )
        codec = quantization.CODECS[self.cache_types.get(index, self.features.kv_quant)]
        group = CacheGroup.WINDOW if window and not self.sinks else CacheGroup.FULL
        cache, sink_queries = KvCache(index, kv_heads, size, codec, self.sinks, group), None
        if self.sinks and not 0 < window <= self.sinks.window:  # a local layer stays local
            sink_queries, window = None if window else Buffer("sink_queries", attended.width), self.sinks.window
        ops: list[Op] = [
            RopeAndCache(qkv, heads, cache, rope or self.rope, query_norm, key_norm, self.epsilon, sink_queries),
            Attention(qkv, heads, cache, self.score_scale, attended, window, sink_queries),
        ]
        if self.gates_heads:
            ops = [DropGates(projected, heads, size, qkv), *ops, GateHeads(projected, size, attended)]
        return [Matmul(self.normed, projections, projected), *ops, *self.add_back(index, "attn_output", attended)]

    def feed_forward(self, index: int) -> list[Op]:
        """Adds the FFN of `self.normed` to `self.hidden`."""
        gated = Buffer("gated", self.count("feed_forward_length"))
        gate, up = (self.projection(f"blk.{index}.ffn_{part}", self.width, gated.width) for part in ("gate", "up"))
        return [GatedMatmul(self.normed, gate, up, gated, self.activation), *self.add_back(index, "ffn_down", gated)]

    def add_back(self, index: int, name: str, x: Buffer) -> list[Op]:
        """Ends a block: adds the named projection of x to `self.hidden`."""
        return [Matmul(x, (self.projection(f"blk.{index}.{name}", x.width, self.width),), self.hidden, accumulate=True)]

    def require_head_size(self, size: int) -> None:
        self.require(
            size % HEAD_SIZE_STEP == 0 and size <= MAX_HEAD_SIZE,
            f"its head size, {size}, is not a multiple of {HEAD_SIZE_STEP} up to {MAX_HEAD_SIZE}",
        )

    def read_rope(self) -> Rope:
        dimensions = self.count("rope.dimension_count", self.head_size)
        self.require(dimensions % 2 == 0 and dimensions <= self.head_size, f"it rotates {dimensions} values of a head")
        base = self.positive(self.spelling("rope.freq_base", "rope.global.freq_base"), self.default_rope_base)
        self.require(base > 1, f"rope.freq_base is {base}")
        scaling = self.header.value(f"{self.architecture}.rope.scaling.type", str, "linear")
        self.require(scaling in ("none", "linear", "yarn"), f"its RoPE scaling is {scaling!r}")
        # Older files name the factor rope.scale_linear, and write 0 for "none".
        keys = (f"{self.architecture}.rope.{key}" for key in ("scaling.factor", "scale_linear"))
        factor = next(filter(None, (self.header.value(key, float, 0.0) for key in keys)), 1.0)
        self.require(factor > 0, f"its RoPE scaling factor is {factor}")
        rope = Rope(
            dimensions,
            base,
            self.half_split_rope,
            factor=1.0 if scaling == "none" else factor,
            divisors=self.optional("rope_freqs.weight", dimensions // 2),
            attention_factor=self.positive("rope.scaling.attn_factor", 1.0),
        )
        return self._with_yarn(rope) if scaling == "yarn" else rope

    def _with_yarn(self, rope: Rope) -> Rope:
        # llama.cpp's converter writes two settings to this key: `attention_factor`, which replaces YaRN's magnitude,
        # and `attn_factor`, which multiplies it. A value tells which it was only if it restates or cancels that.
        key, magnitude = "rope.scaling.yarn_attn_factor", yarn_magnitude(rope.factor)
        self.require_neutral({key: (1, magnitude, 1 / magnitude)})
        cancels = math.isclose(self.positive(key, 1.0) * magnitude, 1, rel_tol=1e-4)
        return replace(
            rope,
            yarn_context=self.count("rope.scaling.original_context_length", self.count("context_length")),
            attention_factor=rope.attention_factor / (magnitude if cancels else 1),
            beta_fast=self.positive("rope.scaling.yarn_beta_fast", rope.beta_fast),
            beta_slow=self.positive("rope.scaling.yarn_beta_slow", rope.beta_slow),
        )
