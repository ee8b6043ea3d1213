"""The tensors and header keys of the families with sparse attention."""

from collections.abc import Iterator
from dataclasses import dataclass

from ...graph.ops import CONVOLUTION_TAPS
from ...graph.stream_ops import STREAM_WEIGHTS, STREAMS
from .family_shapes import LatentShapes
from .shapes import Keys, Shapes, Sizes

_INDEX_SIZE, _BLOCK, _PERIOD = 128, 4, 4  # the last of so many layers has attention, in a hybrid model
_NGRAM_HEADS = 16


def _indexer_keys(heads: int, top_k: int) -> Keys:
    sizes = {"head_count": heads, "key_length": _INDEX_SIZE, "top_k": top_k}
    return {f"attention.indexer.{key}": size for key, size in sizes.items()}


def _stream_keys(shapes: Shapes) -> Keys:
    """DeepSeek V4's, with its clamps."""
    keys = {"count": STREAMS, "sinkhorn_iterations": 20, "epsilon": 1e-6}
    clamps = dict.fromkeys(("swiglu_clamp_exp", "swiglu_clamp_shexp"), [10.0] * shapes.layers)
    return {f"hyper_connection.{key}": value for key, value in keys.items()} | clamps


def _stream_weights(width: int, *prefixes: str, count: int = STREAM_WEIGHTS) -> Sizes:
    parts = {"fn": (STREAMS * width, count), "base": (count,), "scale": (3 if count == STREAM_WEIGHTS else 1,)}
    return {f"{prefix}_{part}": size for prefix in prefixes for part, size in parts.items()}


class GlmDsaShapes(LatentShapes):
    def header_keys(self) -> Keys:
        return super().header_keys() | _indexer_keys(32, 2048)

    def attention(self, index: int) -> Sizes:
        return super().attention(index) | {
            "indexer.attn_q_b.weight": (self.query_rank, 32 * _INDEX_SIZE),
            "indexer.attn_k.weight": (self.width, _INDEX_SIZE),
            "indexer.proj.weight": (self.width, 32),
            "indexer.k_norm.weight": (_INDEX_SIZE,),
            "indexer.k_norm.bias": (_INDEX_SIZE,),
        }


class Glm5NextShapes(GlmDsaShapes):
    def header_keys(self) -> Keys:
        return {
            **super().header_keys(),
            **_stream_keys(self),
            "attention.head_count_kv": [int((index + 1) % _PERIOD == 0) for index in range(self.layers)],
            "attention.indexer.kpool": _BLOCK,
            "attention.layer_norm_epsilon": 1e-6,
            "ssm.conv_kernel": CONVOLUTION_TAPS,
            "kda.head_dim": 128,
            "kda.gate_lower_bound": -5.0,
        }

    def layer(self, index: int) -> Sizes:
        return super().layer(index) | _stream_weights(self.width, "hc_attn", "hc_ffn")

    def attention(self, index: int) -> Sizes:
        if (index + 1) % _PERIOD == 0:
            pooling = {
                "indexer_compressor_gate": (self.width, _INDEX_SIZE),
                "indexer_compressor_ape": (_INDEX_SIZE, _BLOCK),
            }
            return super().attention(index) | pooling
        inner = self.heads * 128
        return {
            **{f"attn_{part}": (self.width, inner) for part in "qkv"},
            **{f"ssm_conv1d_{part}": (CONVOLUTION_TAPS, 1, inner) for part in "qkv"},
            **{f"ssm_{part}_a": (self.width, 128) for part in "fg"},
            **{f"ssm_{part}_b": (128, inner) for part in "fg"},
            "ssm_beta": (self.width, self.heads),
            "ssm_a": (self.heads,),
            "ssm_dt.bias": (inner,),
            "ssm_norm": (128,),
            "attn_output": (inner, self.width),
        }


@dataclass(frozen=True, kw_only=True)
class DeepSeek4Shapes(Shapes):
    rank: int  # of the queries, and of each group's output
    groups: int = 8
    hash_layers: int = 3

    def tensor_sizes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        yield from super().tensor_sizes()
        for name, size in _stream_weights(self.width, "output_hc", count=STREAMS).items():
            yield f"{name}.weight", size

    def header_keys(self) -> Keys:
        return {
            **super().header_keys(),
            **_stream_keys(self),
            **_indexer_keys(64, 512),
            "rope.dimension_count": 64,
            "attention.q_lora_rank": self.rank,
            "attention.output_lora_rank": self.rank,
            "attention.output_group_count": self.groups,
            "attention.compress_ratios": [*map(self._block, range(self.layers))],
            "attention.compress_rope_freq_base": 1.6e5,
            "expert_gating_func": 4,
            "expert_shared_count": 1,
            "expert_weights_norm": True,
            "expert_weights_scale": 1.5,
            "hash_layer_count": self.hash_layers,
        }

    def layer(self, index: int) -> Sizes:
        return super().layer(index) | _stream_weights(self.width, "hc_attn", "hc_ffn")

    def attention(self, index: int) -> Sizes:
        queries, block = self.heads * self.head_size, self._block(index)
        sizes: Sizes = {
            "attn_q_a": (self.width, self.rank),
            "attn_q_a_norm": (self.rank,),
            "attn_q_b": (self.rank, queries),
            "attn_kv": (self.width, self.head_size),
            "attn_kv_a_norm": (self.head_size,),
            "attn_sinks": (self.heads,),
            "attn_output_a": (queries // self.groups, self.groups * self.rank),
            "attn_output_b": (self.groups * self.rank, self.width),
        }
        if block:
            sizes |= self._compressor("attn", self.head_size, block)
        if block == _BLOCK:
            sizes |= self._compressor("indexer", _INDEX_SIZE, block)
            sizes |= {"indexer.attn_q_b.weight": (self.rank, 64 * _INDEX_SIZE), "indexer.proj.weight": (self.width, 64)}
        return sizes

    def feed_forward(self, index: int) -> Sizes:
        assert self.experts
        table = {"ffn_gate_tid2eid": (self.experts[1], self.vocabulary)}
        choice = table if index < self.hash_layers else {"exp_probs_b.bias": (self.expert_count,)}
        return self.routed() | self.dense(self.ffn_width, "_shexp") | choice

    def _block(self, index: int) -> int:
        return 0 if index < 2 else 128 if index % 2 else _BLOCK

    def _compressor(self, owner: str, size: int, block: int) -> Sizes:
        width = size * (2 if block == _BLOCK else 1)
        parts = {"kv": (self.width, width), "gate": (self.width, width), "ape": (width, block), "norm": (size,)}
        return {f"{owner}_compressor_{part}": shape for part, shape in parts.items()}


@dataclass(frozen=True, kw_only=True)
class Qwen4ExpShapes(Shapes):
    rank: int  # of the streams' gates
    ngram_rows: int  # for each head

    def tensor_sizes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        yield from ((name, size) for name, size in super().tensor_sizes() if name != "output_norm.weight")
        yield from ((f"{name}.weight", size) for name, size in self._gates("output_hc").items())
        yield "per_layer_token_embd.weight", (self.width // _NGRAM_HEADS, _NGRAM_HEADS * self.ngram_rows)

    def header_keys(self) -> Keys:
        return {
            **super().header_keys(),
            **_indexer_keys(4, 2048),
            "attention.compress_ratios": [_BLOCK * ((index + 1) % _PERIOD == 0) for index in range(self.layers)],
            "hyper_connection.count": STREAMS,
            "hyper_connection.low_rank": self.rank,
            "embedding_length_per_layer_input": self.width // _NGRAM_HEADS,
            "ple.layers": [1],
            "ple.ngram_size": 3,
            "ple.heads_per_ngram": _NGRAM_HEADS // 2,
            "ple.conv_kernel": CONVOLUTION_TAPS,
            "ple.eos_token_id": self.vocabulary - 1,
            "ple.layer_multipliers": [1_000_003, 998_244_353, 1_000_000_007],
            "ple.head_offsets": [head * self.ngram_rows for head in range(_NGRAM_HEADS)],
            "ple.head_vocab_sizes": [self.ngram_rows - head for head in range(_NGRAM_HEADS)],
        }

    def layer(self, index: int) -> Sizes:
        streams = STREAMS * self.width
        sizes = {
            name: size
            for name, size in super().layer(index).items()
            if name not in ("attn_norm", "post_attention_norm")
        }
        for prefix in ("hc_attn", "hc_ffn"):
            sizes |= self._gates(prefix) | {f"{prefix}_inject": (streams, STREAMS)}
        if index == 1:
            sizes |= {f"ple_norm_{part}": (streams,) for part in ("key", "query", "conv")}
            sizes |= {"ple_key": (self.width, streams), "ple_value": (self.width, self.width)}
            sizes["ple_conv1d"] = CONVOLUTION_TAPS, streams
        return sizes

    def attention(self, index: int) -> Sizes:
        return super().attention(index) | {
            "attn_q_norm": (self.head_size,),
            "attn_k_norm": (self.head_size,),
            "indexer.q_proj.weight": (self.width, 4 * _INDEX_SIZE),
            "indexer.k_proj.weight": (self.width, _INDEX_SIZE),
            "indexer.q_norm.weight": (_INDEX_SIZE,),
            "indexer.k_norm.weight": (_INDEX_SIZE,),
        }

    def _gates(self, prefix: str) -> Sizes:
        streams = STREAMS * self.width
        return {
            f"{prefix}_norm": (streams,),
            f"{prefix}_down": (streams, self.rank),
            f"{prefix}_up": (self.rank, streams),
        }
