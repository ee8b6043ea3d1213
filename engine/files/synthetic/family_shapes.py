"""How each family's tensors and header keys differ from those in `shapes.py`."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from ...graph.ops import CONVOLUTION_TAPS
from .shapes import Keys, Shapes, Sizes

_SIGMOID_ROUTING = {"expert_gating_func": 2, "expert_weights_norm": True}
_GEMMA_PERIOD = 6


def _biases(sizes: Sizes) -> Sizes:
    return {f"{name}.bias": size[1:] for name, size in sizes.items()}


class GptOssShapes(Shapes):
    def header_keys(self) -> Keys:
        scaling = {"type": "yarn", "factor": 32.0, "original_context_length": 4096}
        return super().header_keys() | {f"rope.scaling.{key}": value for key, value in scaling.items()}

    def attention(self, index: int) -> Sizes:
        return (sizes := super().attention(index)) | _biases(sizes) | {"attn_sinks": (self.heads,)}

    def feed_forward(self, index: int) -> Sizes:
        return self.routed() | _biases(self.routed())


@dataclass(frozen=True, kw_only=True)
class Gemma4Shapes(Shapes):
    """With experts. `kv_heads` and `head_size` are the local layers'."""

    dense_width: int
    global_kv_heads: int

    def tensor_sizes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        yield "rope_freqs.weight", (self.head_size,)
        yield from super().tensor_sizes()

    def header_keys(self) -> Keys:
        is_local = [(index + 1) % _GEMMA_PERIOD != 0 for index in range(self.layers)]
        sizes = "attention.key_length", "attention.value_length", "rope.dimension_count"
        return {
            **super().header_keys(),
            **dict.fromkeys(sizes, 2 * self.head_size),
            **{f"{key}_swa": self.head_size for key in sizes},
            "feed_forward_length": self.dense_width,
            "attention.head_count_kv": [self.kv_heads if local else self.global_kv_heads for local in is_local],
            "attention.sliding_window_pattern": is_local,
            "attention.shared_kv_layers": 0,
            "embedding_length_per_layer_input": 0,
            "rope.freq_base_swa": 1e4,
            "final_logit_softcapping": 30.0,
        }

    def attention(self, index: int) -> Sizes:
        if (index + 1) % _GEMMA_PERIOD:
            return super().attention(index)
        sizes = Shapes.attention(replace(self, kv_heads=self.global_kv_heads, head_size=2 * self.head_size), index)
        return {name: size for name, size in sizes.items() if name != "attn_v"}

    def feed_forward(self, index: int) -> Sizes:
        return {
            **self.dense(self.dense_width),
            **self.norms("post_ffw_norm_1", "pre_ffw_norm_2", "post_ffw_norm_2", "ffn_gate_inp.scale"),
            "ffn_gate_inp": (self.width, self.expert_count),
            "ffn_gate_up_exps": (self.width, 2 * self.ffn_width, self.expert_count),
            "ffn_down_exps": (self.ffn_width, self.width, self.expert_count),
            "ffn_down_exps.scale": (self.expert_count,),
            "layer_output_scale": (1,),
        }


@dataclass(frozen=True, kw_only=True)
class GlmShapes(Shapes):
    """Experts that are chosen with a bias, and a shared one. The first layers are dense."""

    dense_width: int
    dense_layers: int = 1

    def header_keys(self) -> Keys:
        dense = {
            "feed_forward_length": self.dense_width,
            "leading_dense_block_count": self.dense_layers,
            "expert_shared_count": 1,
        }
        return super().header_keys() | dense | _SIGMOID_ROUTING | {"rope.dimension_count": self.head_size // 2}

    def attention(self, index: int) -> Sizes:
        sizes = super().attention(index)
        return sizes | {f"attn_{part}.bias": sizes[f"attn_{part}"][1:] for part in "qkv"}

    def feed_forward(self, index: int) -> Sizes:
        if index < self.dense_layers:
            return self.dense(self.dense_width)
        return self.routed() | {"exp_probs_b.bias": (self.expert_count,)} | self.dense(self.ffn_width, "_shexp")


@dataclass(frozen=True, kw_only=True)
class LatentShapes(GlmShapes):
    """`head_size` is a query's and a value's."""

    query_rank: int
    latent: int = 512
    turned: int = 64

    def header_keys(self) -> Keys:
        return super().header_keys() | {
            "attention.q_lora_rank": self.query_rank,
            "attention.kv_lora_rank": self.latent,
            "attention.key_length": self.latent + self.turned,
            "attention.value_length": self.latent,
            "attention.key_length_mla": self.head_size,
            "attention.value_length_mla": self.head_size,
            "rope.dimension_count": self.turned,
        }

    def attention(self, index: int) -> Sizes:
        return {
            "attn_q_a": (self.width, self.query_rank),
            "attn_q_a_norm": (self.query_rank,),
            "attn_q_b": (self.query_rank, self.heads * self.head_size),
            "attn_kv_a_mqa": (self.width, self.latent + self.turned),
            "attn_kv_a_norm": (self.latent,),
            "attn_k_b": (self.head_size - self.turned, self.latent, self.heads),
            "attn_v_b": (self.latent, self.head_size, self.heads),
            "attn_output": (self.heads * self.head_size, self.width),
        }


class MiniMaxShapes(Shapes):
    def header_keys(self) -> Keys:
        return super().header_keys() | _SIGMOID_ROUTING | {"rope.dimension_count": self.head_size // 2}

    def attention(self, index: int) -> Sizes:
        sizes = super().attention(index)
        return sizes | {f"attn_{part}_norm": sizes[f"attn_{part}"][1:] for part in "qk"}

    def feed_forward(self, index: int) -> Sizes:
        return self.routed() | {"exp_probs_b.bias": (self.expert_count,)}


class PhiShapes(Shapes):
    def attention(self, index: int) -> Sizes:
        rows = (self.heads + 2 * self.kv_heads) * self.head_size
        return {"attn_qkv": (self.width, rows), "attn_output": (self.heads * self.head_size, self.width)}

    def feed_forward(self, index: int) -> Sizes:
        return {"ffn_up": (self.width, 2 * self.ffn_width), "ffn_down": (self.ffn_width, self.width)}


class MuseShapes(Shapes):
    def header_keys(self) -> Keys:
        return super().header_keys() | {"final_logit_softcapping": 20.0, "logit_scale": 1.0}

    def attention(self, index: int) -> Sizes:
        return super().attention(index) | {"attn_gate": (self.width, self.heads * self.head_size)}


@dataclass(frozen=True, kw_only=True)
class NemotronShapes(Shapes):
    blocks: str  # M for Mamba-2, * for attention and E for experts
    mamba: tuple[int, int, int, int]  # groups, heads, key size, value size

    def header_keys(self) -> Keys:
        groups, heads, key_size, value_size = self.mamba
        return {
            **super().header_keys(),
            **_SIGMOID_ROUTING,
            "feed_forward_length": [self.ffn_width * (block == "E") for block in self.blocks],
            "attention.head_count_kv": [self.kv_heads * (block == "*") for block in self.blocks],
            "expert_shared_feed_forward_length": 2 * self.ffn_width,
            "ssm.conv_kernel": CONVOLUTION_TAPS,
            "ssm.group_count": groups,
            "ssm.time_step_rank": heads,
            "ssm.state_size": key_size,
            "ssm.inner_size": heads * value_size,
        }

    def layer(self, index: int) -> Sizes:
        block = {"M": self._mamba, "*": self.attention, "E": self.feed_forward}[self.blocks[index]]
        return self.norms("attn_norm") | block(index)

    def feed_forward(self, index: int) -> Sizes:
        sizes = self.routed() | {"exp_probs_b.bias": (self.expert_count,)} | self.dense(2 * self.ffn_width, "_shexp")
        return {name: size for name, size in sizes.items() if name not in ("ffn_gate_exps", "ffn_gate_shexp")}

    def _mamba(self, index: int) -> Sizes:
        groups, heads, key_size, value_size = self.mamba
        inner = heads * value_size
        channels = inner + 2 * groups * key_size
        return {
            "ssm_in": (self.width, inner + channels + heads),
            "ssm_conv1d": (CONVOLUTION_TAPS, channels),
            "ssm_conv1d.bias": (channels,),
            "ssm_dt.bias": (heads,),
            "ssm_a": (1, heads),
            "ssm_d": (1, heads),
            "ssm_norm": (inner // groups, groups),
            "ssm_out": (inner, self.width),
        }
