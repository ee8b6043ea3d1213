"""The tensors and header keys that follow from a model's shapes. `family_shapes.py` has other families' differences."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...graph.formats import WeightFormat
from ...graph.ops import CONVOLUTION_TAPS
from ...models.qwen35 import rope_sections

Sizes = dict[str, tuple[int, ...]]  # by a tensor's name without its layer and ".weight", in GGUF order
Keys = dict[str, Any]  # without the architecture

_ATTENTION_PERIOD = 4  # of a hybrid model


@dataclass(frozen=True)
class Shapes:
    """Of Llama, Qwen and Gemma 3."""

    architecture: str
    layers: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    ffn_width: int
    vocabulary: int
    context: int = 32768
    rope_base: float = 1e6
    experts: tuple[int, int] | None = None  # how many there are, and are used; each is ffn_width wide
    delta_net: tuple[int, int, int] | None = None  # key heads, value heads, head size
    window: int = 0  # of the local layers
    expert_format: WeightFormat | None = None  # whatever the quant
    draft_blocks: int = 0  # of Qwen3.5, after its layers

    def tensor_sizes(self) -> Iterator[tuple[str, tuple[int, ...]]]:
        yield "token_embd.weight", (self.width, self.vocabulary)
        for index in range(self.layers + self.draft_blocks):
            for name, size in self.layer(index).items():
                yield f"blk.{index}.{name}" + ("" if "." in name or name in ("ssm_a", "ssm_d") else ".weight"), size
        yield "output_norm.weight", (self.width,)
        yield "output.weight", (self.width, self.vocabulary)

    def layer(self, index: int) -> Sizes:
        is_recurrent = (index + 1) % _ATTENTION_PERIOD != 0 and index < self.layers
        mixer = self._delta_net(*self.delta_net) if self.delta_net and is_recurrent else self.attention(index)
        ffn_norm = (
            "post_attention_norm" if self.delta_net or self.architecture in ("gpt-oss", "glm4moe") else "ffn_norm"
        )
        sizes = self.norms("attn_norm") | mixer | self.norms(ffn_norm) | self.feed_forward(index)
        if index >= self.layers:
            sizes |= {f"nextn.{name}.weight": (self.width,) for name in ("enorm", "hnorm", "shared_head_norm")}
            sizes |= {"nextn.eh_proj.weight": (2 * self.width, self.width)}
        has_post_norms = self.architecture in ("gemma3", "gemma4", "muse-glimmer")
        return sizes | self.norms("post_attention_norm", "post_ffw_norm") if has_post_norms else sizes

    def header_keys(self) -> Keys:
        keys: Keys = {
            "block_count": self.layers + self.draft_blocks,
            "context_length": self.context,
            "embedding_length": self.width,
            "feed_forward_length": self.ffn_width,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": 1e-6,
            "rope.freq_base": self.rope_base,
            "rope.dimension_count": self.head_size,
        }
        if self.draft_blocks:
            keys["nextn_predict_layers"] = self.draft_blocks
        if self.window:
            keys["attention.sliding_window"] = self.window
        if self.experts:
            keys["expert_count"], keys["expert_used_count"] = self.experts
            keys["expert_feed_forward_length"] = keys["expert_shared_feed_forward_length"] = self.ffn_width
        if self.delta_net:
            keys["ssm.group_count"], keys["ssm.time_step_rank"], keys["ssm.state_size"] = _, heads, size = (
                self.delta_net
            )
            keys["ssm.inner_size"], keys["ssm.conv_kernel"] = heads * size, CONVOLUTION_TAPS
            keys["rope.dimension_count"] = self.head_size // 4
            keys["rope.dimension_sections"] = rope_sections(self.head_size // 8)
        return keys

    def attention(self, index: int) -> Sizes:
        width, queries, keys = self.width, self.heads * self.head_size, self.kv_heads * self.head_size
        sizes: Sizes = {
            "attn_q": (width, 2 * queries if self.delta_net else queries),
            "attn_k": (width, keys),
            "attn_v": (width, keys),
            "attn_output": (queries, width),
        }
        if self.architecture.startswith(("qwen3", "gemma", "muse")):
            sizes |= {"attn_q_norm": (self.head_size,), "attn_k_norm": (self.head_size,)}
        return sizes

    def feed_forward(self, index: int) -> Sizes:
        if not self.experts:
            return self.dense(self.ffn_width)
        shared = {"ffn_gate_inp_shexp": (self.width,), **self.dense(self.ffn_width, "_shexp")}
        return self.routed() | (shared if self.delta_net else {})

    def dense(self, inner: int, suffix: str = "") -> Sizes:
        sizes = {"gate": (self.width, inner), "up": (self.width, inner), "down": (inner, self.width)}
        return {f"ffn_{name}{suffix}": size for name, size in sizes.items()}

    def routed(self) -> Sizes:
        each = self.dense(self.ffn_width, "_exps")
        return {"ffn_gate_inp": (self.width, self.expert_count)} | {
            name: (*size, self.expert_count) for name, size in each.items()
        }

    @property
    def expert_count(self) -> int:
        return self.experts[0] if self.experts else 0

    def norms(self, *names: str) -> Sizes:
        return dict.fromkeys(names, (self.width,))

    def _delta_net(self, key_heads: int, value_heads: int, size: int) -> Sizes:
        width, channels = self.width, (2 * key_heads + value_heads) * size
        apart: Sizes = {"ssm_beta": (width, value_heads), "ssm_alpha": (width, value_heads)}
        return {
            "attn_qkv": (width, channels),
            "attn_gate": (width, value_heads * size),
            **({"ssm_ba": (width, 2 * value_heads)} if self.architecture == "qwen3next" else apart),
            "ssm_conv1d": (CONVOLUTION_TAPS, channels),
            "ssm_a": (value_heads,),
            "ssm_dt.bias": (value_heads,),
            "ssm_norm": (size,),
            "ssm_out": (value_heads * size, width),
        }
