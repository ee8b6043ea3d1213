"""The shared blocks of a pre-norm transformer: grouped-query attention and a gated FFN."""

from dataclasses import replace
from typing import NamedTuple

from ..errors import ModelError
from ..features import Features
from ..graph.ops import ALL_AHEAD, Activation, Attention, Buffer, Gating, KvCache, Matmul, Op, Projection, RopeAndCache
from ..graph.rope import Rope
from ..graph.tensors import Header
from ..kv_cache import quantization
from ..kv_cache.pages import CacheGroup
from .family import Family
from .feed_forward import Experts, inner_ffn, read_gating
from .rope_keys import read_rope
from .unsupported import FOR_ALL, FOR_CLAMPED_SILU, FOR_EXPERTS, FOR_PLAIN_GATING, FOR_YARN, Neutral

MAX_HEAD_SIZE = 576  # of the CPU's kernels
HEAD_SIZE_STEP = 16  # attention kernels walk a head in steps of this many values

_ACTIVATION_NAMES = {
    Activation.SILU: ("silu", "swish", "swiglu"),
    Activation.GELU: ("gelu_pytorch_tanh", "gelu_new", "gelu", "geglu"),
    Activation.SQUARED_RELU: ("relu2",),
    Activation.CLAMPED_SWIGLU: ("silu",),
    Activation.CLAMPED_SILU: ("silu",),
}


class AttentionShape(NamedTuple):
    heads: int
    kv_heads: int
    head_size: int


class Transformer(Family):
    usual_rope = Rope(0, 1e4, half_split=True)  # the file gives its dimensions
    usual_gating: Gating | None = None  # if set, the file's keys may change it. If not, it is Mixtral's
    norms_heads = False  # each query and key head is normed before it is rotated
    norms_values = False
    local_period = 6  # with a sliding window, the last of every so many layers is global, unless the file says more
    activation = Activation.SILU
    has_gate = True  # in its FFNs
    ffn_norm = "ffn_norm"

    def __init__(self, header: Header, features: Features) -> None:
        super().__init__(header, features)
        self.layer_heads = self.layer_counts("attention.head_count")
        self.layer_kv_heads = self.layer_counts("attention.head_count_kv", self.layer_heads)
        self.head_size = self.count("attention.key_length", self.width // max(self.layer_heads))
        self.require_head_size(self.head_size)
        self.require(not any(key.startswith("prism.hadamard.") for key in header.metadata), "its weights are rotated")
        if self.activation == Activation.CLAMPED_SILU:
            self.require(self.has_key("swiglu_clamp_exp"), "it has no swiglu_clamp_exp")
        self.has_experts = self.value("expert_count", int, 0) != 0
        if self.features.expert_cache and not self.has_experts:
            raise ModelError("this model has no experts: leave expert_cache out")
        gating = read_gating(self, self.usual_gating) if self.has_experts and self.usual_gating else Gating()
        self.experts = Experts(self, gating, self.activation, self.has_gate)
        has_window = self.has_sliding_window and self.value("attention.sliding_window", int, 0)
        self.window = self.count("attention.sliding_window") if has_window else 0
        self.local_layers = self.read_local_layers() if has_window else [False] * self.layers
        self.score_scale = self.head_size**-0.5
        self.rope = read_rope(self, self.head_size, self.usual_rope)
        self.local_rope = replace(self.rope, base=self.positive("rope.freq_base_swa", self.rope.base))

    def neutral_keys(self) -> Neutral:
        return {
            **FOR_ALL,
            **(FOR_EXPERTS if self.has_experts else {}),
            **(FOR_PLAIN_GATING if self.has_experts and not self.usual_gating else {}),
            **(FOR_YARN if self.rope.yarn_context else {}),
            **(FOR_CLAMPED_SILU if self.activation == Activation.CLAMPED_SILU else {}),
            "attention.causal": (self.is_causal,),
            "attention.scale": (0, self.score_scale),
            "hidden_activation": _ACTIVATION_NAMES[self.activation],
            "final_logit_softcapping": (self.logit_cap,),
            "logit_scale": (0, self.logit_scale),
        }

    def read_local_layers(self) -> list[bool]:
        if flags := self.layer_flags("attention.sliding_window_pattern"):
            return flags
        period = self.count("attention.sliding_window_pattern", self.local_period)
        return [(index + 1) % period != 0 for index in range(self.layers)]

    def layer(self, index: int) -> list[Op]:
        return [
            self.norm(f"blk.{index}.attn_norm", self.hidden, self.normed),
            *self.attention(index),
            self.norm(f"blk.{index}.{self.ffn_norm}", self.hidden, self.normed),
            *self.feed_forward(index),
        ]

    def attention_shape(self, index: int) -> AttentionShape:
        return AttentionShape(self.layer_heads[index], self.layer_kv_heads[index], self.head_size)

    def cache_owner(self, index: int) -> int:
        """The layer that stores the keys and values which this one reads."""
        return index

    def attention(self, index: int) -> list[Op]:
        """Adds the attention of `self.normed` to `self.hidden`."""
        heads, kv_heads, size = self.attention_shape(index)
        self.require(0 < kv_heads <= heads and heads % kv_heads == 0, f"{heads} heads do not share {kv_heads} KV heads")
        qkv = Buffer("qkv", (heads + 2 * kv_heads * (self.cache_owner(index) == index)) * size)
        attended = Buffer("attended", heads * size)
        return [
            *self.project_heads(index, qkv),
            *self.attend(index, qkv, attended),
            *self.add_back(index, "attn_output", attended),
        ]

    def project_heads(self, index: int, qkv: Buffer) -> list[Op]:
        return [Matmul(self.normed, self.head_projections(index, qkv.width), qkv)]

    def head_projections(self, index: int, rows: int) -> tuple[Projection, ...]:
        """Of so many rows in all."""
        _, kv_heads, size = self.attention_shape(index)
        parts = {"q": rows - 2 * kv_heads * size, "k": kv_heads * size, "v": kv_heads * size}
        parts = {"qkv": rows} if self.find(f"blk.{index}.attn_qkv.weight") else parts
        return tuple(self.projection(f"blk.{index}.attn_{part}", self.width, count) for part, count in parts.items())

    def attend(self, index: int, qkv: Buffer, attended: Buffer) -> list[Op]:
        prefix, (heads, _, size), cache = f"blk.{index}.attn", self.attention_shape(index), self._cache(index)
        rope, window = (self.local_rope, self.window) if self.local_layers[index] else (self.rope, 0)
        query_norm, key_norm = (
            self.tensor(f"{prefix}_{part}_norm.weight", size) if self.norms_heads and is_there else None
            for part, is_there in (("q", True), ("k", cache.layer == index))
        )
        sink_queries, sink_logits = None, self.optional(f"{prefix}_sinks.weight", heads)
        if self.sinks and not 0 < window <= self.sinks.window:  # a local layer stays local
            sink_queries, window = None if window else Buffer("sink_queries", attended.width), self.sinks.window
        ahead = self.keys_ahead(index), self.is_causal and self.keys_ahead(index) > 0
        return [
            RopeAndCache(qkv, heads, cache, rope, query_norm, key_norm, self.epsilon, sink_queries, self.norms_values),
            Attention(qkv, heads, cache, self.score_scale, attended, window, sink_queries, sink_logits, *ahead),
        ]

    def keys_ahead(self, index: int) -> int:
        """How many later keys a query sees. In a causal model, that is within an image."""
        return ALL_AHEAD if not self.is_causal or self.whole_tile_rows else 0

    def feed_forward(self, index: int) -> list[Op]:
        """Adds the FFN of `self.normed` to `self.hidden`."""
        if self.has_experts and index >= self.value("leading_dense_block_count", int, 0):
            return self.experts.block(index)
        inner = Buffer("gated", self.layer_counts("feed_forward_length")[index])
        ops = inner_ffn(self, f"blk.{index}.ffn_{{}}", inner, self.activation, self.has_gate)
        return [*ops, *self.add_back(index, "ffn_down", inner)]

    def add_back(self, index: int, name: str, x: Buffer) -> list[Op]:
        """Ends a block: adds the named projection of x to `self.hidden`."""
        return [Matmul(x, (self.projection(f"blk.{index}.{name}", x.width, self.width),), self.hidden, accumulate=True)]

    def require_head_size(self, size: int) -> None:
        self.require(
            size % HEAD_SIZE_STEP == 0 and size <= MAX_HEAD_SIZE,
            f"its head size, {size}, is not a multiple of {HEAD_SIZE_STEP} up to {MAX_HEAD_SIZE}",
        )

    def _cache(self, index: int) -> KvCache:
        owner, (_, kv_heads, size) = self.cache_owner(index), self.attention_shape(index)
        if self.features.codec and size % quantization.HEAD_SIZE_STEP:
            raise ModelError(f"heads of {size} values cannot be compressed: leave kv_quant out")
        codec = quantization.CODECS[self.cache_types.get(owner, self.features.kv_quant)]
        # The full group's block table is the one that the scheduler counts a sequence by, so it is never left empty.
        keeps_window = self.local_layers[owner] and self.is_causal and not self.sinks and not all(self.local_layers)
        group = CacheGroup.WINDOW if keeps_window else CacheGroup.FULL
        return KvCache(owner, kv_heads, size, codec, self.sinks, group)
