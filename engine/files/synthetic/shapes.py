"""The shapes of real models, and the tensors and header keys that follow from a model's shapes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ...graph.ops import CONVOLUTION_TAPS
from ...models.qwen35 import rope_sections

Sizes = dict[str, tuple[int, ...]]  # by tensor name, in GGUF order

_ATTENTION_PERIOD = 4  # of a hybrid model


@dataclass(frozen=True)
class Shapes:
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
    window: int = 0  # of Gemma 3's local layers


REAL_SHAPES = {
    "smollm2-360m": Shapes("llama", 32, 960, 15, 5, 64, 2560, 49152, 8192, 1e5),
    "tinyllama": Shapes("llama", 22, 2048, 32, 4, 64, 5632, 32000, 2048, 1e4),
    "llama-8b": Shapes("llama", 32, 4096, 32, 8, 128, 14336, 128256, 131072, 5e5),
    "llama-70b": Shapes("llama", 80, 8192, 64, 8, 128, 28672, 128256, 131072, 5e5),
    "gemma3-27b": Shapes("gemma3", 62, 5376, 32, 16, 128, 21504, 262144, 131072, window=1024),
    "qwen3-0.6b": Shapes("qwen3", 28, 1024, 16, 8, 128, 3072, 151936),
    "qwen3-8b": Shapes("qwen3", 36, 4096, 32, 8, 128, 12288, 151936),
    "qwen3-30b-a3b": Shapes("qwen3moe", 48, 2048, 32, 4, 128, 768, 151936, experts=(128, 8)),
    "qwen3.5-0.8b": Shapes("qwen35", 24, 1024, 8, 2, 256, 3584, 248320, 262144, 1e7, delta_net=(16, 16, 128)),
    "qwen3.5-9b": Shapes("qwen35", 32, 4096, 16, 4, 256, 12288, 248320, 262144, 1e7, delta_net=(16, 32, 128)),
    "qwen3.5-35b-a3b": Shapes("qwen35moe", 40, 2048, 16, 2, 256, 512, 248320, 262144, 1e7, (256, 8), (16, 32, 128)),
}


def tensor_sizes(shapes: Shapes) -> Iterator[tuple[str, tuple[int, ...]]]:
    width = shapes.width
    yield "token_embd.weight", (width, shapes.vocabulary)
    for index in range(shapes.layers):
        is_recurrent = (index + 1) % _ATTENTION_PERIOD != 0
        mixer = _delta_net(width, *shapes.delta_net) if shapes.delta_net and is_recurrent else _attention(shapes)
        ffn_norm = "post_attention_norm" if shapes.delta_net else "ffn_norm"
        sizes = {"attn_norm": (width,), **mixer, ffn_norm: (width,), **_feed_forward(shapes)}
        if shapes.architecture == "gemma3":
            sizes |= {"post_attention_norm": (width,), "post_ffw_norm": (width,)}
        for name, size in sizes.items():
            yield f"blk.{index}.{name}" + ("" if name in ("ssm_a", "ssm_dt.bias") else ".weight"), size
    yield "output_norm.weight", (width,)
    yield "output.weight", (width, shapes.vocabulary)


def model_keys(shapes: Shapes) -> dict[str, Any]:
    keys: dict[str, Any] = {
        "block_count": shapes.layers,
        "context_length": shapes.context,
        "embedding_length": shapes.width,
        "feed_forward_length": shapes.ffn_width,
        "attention.head_count": shapes.heads,
        "attention.head_count_kv": shapes.kv_heads,
        "attention.key_length": shapes.head_size,
        "attention.value_length": shapes.head_size,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.freq_base": shapes.rope_base,
        "rope.dimension_count": shapes.head_size,
    }
    if shapes.window:
        keys["attention.sliding_window"] = shapes.window
    if shapes.experts:
        keys["expert_count"], keys["expert_used_count"] = shapes.experts
        keys["expert_feed_forward_length"] = keys["expert_shared_feed_forward_length"] = shapes.ffn_width
    if shapes.delta_net:
        keys["ssm.group_count"], keys["ssm.time_step_rank"], keys["ssm.state_size"] = _, heads, size = shapes.delta_net
        keys["ssm.inner_size"], keys["ssm.conv_kernel"] = heads * size, CONVOLUTION_TAPS
        keys["rope.dimension_count"] = shapes.head_size // 4
        keys["rope.dimension_sections"] = rope_sections(shapes.head_size // 8)
    return {f"{shapes.architecture}.{key}": value for key, value in keys.items()}


def _attention(shapes: Shapes) -> Sizes:
    width, queries, keys = shapes.width, shapes.heads * shapes.head_size, shapes.kv_heads * shapes.head_size
    sizes: Sizes = {
        "attn_q": (width, 2 * queries if shapes.delta_net else queries),
        "attn_k": (width, keys),
        "attn_v": (width, keys),
        "attn_output": (queries, width),
    }
    if shapes.architecture.startswith(("qwen3", "gemma3")):
        sizes |= {"attn_q_norm": (shapes.head_size,), "attn_k_norm": (shapes.head_size,)}
    return sizes


def _delta_net(width: int, key_heads: int, value_heads: int, size: int) -> Sizes:
    channels = (2 * key_heads + value_heads) * size
    return {
        "attn_qkv": (width, channels),
        "attn_gate": (width, value_heads * size),
        "ssm_beta": (width, value_heads),
        "ssm_alpha": (width, value_heads),
        "ssm_conv1d": (CONVOLUTION_TAPS, channels),
        "ssm_a": (value_heads,),
        "ssm_dt.bias": (value_heads,),
        "ssm_norm": (size,),
        "ssm_out": (value_heads * size, width),
    }


def _feed_forward(shapes: Shapes) -> Sizes:
    width, inner = shapes.width, shapes.ffn_width
    dense: Sizes = {"ffn_gate": (width, inner), "ffn_up": (width, inner), "ffn_down": (inner, width)}
    if not shapes.experts:
        return dense
    count = shapes.experts[0]
    sizes: Sizes = {"ffn_gate_inp": (width, count), **{f"{name}_exps": (*size, count) for name, size in dense.items()}}
    if shapes.delta_net:
        sizes |= {"ffn_gate_inp_shexp": (width,), **{f"{name}_shexp": size for name, size in dense.items()}}
    return sizes
