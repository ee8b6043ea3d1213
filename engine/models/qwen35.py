"""Qwen3.5, dense or with experts: most layers have a Gated DeltaNet in place of attention."""

from ..features import Features
from ..graph.ops import CONVOLUTION_TAPS, Buffer, DeltaNet, Matmul, Op, RecurrentState
from ..graph.rope import Rope
from ..graph.tensors import Header
from .transformer import Transformer
from .unsupported import Neutral


def rope_sections(pairs: int) -> list[int]:
    """Pairs for each axis of an image. llama.cpp needs them in a file, although text has one position on all three."""
    return [*((pairs + 2 - axis) // 3 for axis in range(3)), 0]


class Qwen35(Transformer):
    norms_heads = True
    gates_heads = True
    ffn_norm = "post_attention_norm"

    def __init__(self, header: Header, features: Features) -> None:
        super().__init__(header, features)
        drafts = header.value(f"{self.architecture}.nextn_predict_layers", int, 0)  # counted among the blocks
        self.require(0 <= drafts < self.layers, f"{drafts} of its {self.layers} blocks are for drafting")
        self._draft_blocks = range(self.layers - drafts, self.layers)
        self.layers -= drafts
        self._recurrent_layers = self.layer_flags("attention.recurrent_layers")
        # The keys are named for state-space models.
        self._heads = self.count("ssm.group_count"), self.count("ssm.time_step_rank"), self.count("ssm.state_size")
        key_heads, value_heads, size = self._heads
        self.require(value_heads % key_heads == 0, f"{value_heads} value heads do not share {key_heads} key heads")
        self.require_head_size(size)

    def neutral_keys(self) -> Neutral:
        return {**super().neutral_keys(), "ssm.norm_epsilon": (self.epsilon,)}

    def attention(self, index: int, rope: Rope | None = None, window: int = 0) -> list[Op]:
        return self._delta_net(index) if self._is_recurrent(index) else super().attention(index)

    def skips(self, tensor_name: str) -> bool:
        match tensor_name.split("."):
            case ["blk", index, *_] if index.isdecimal() and len(index) < 10:
                return int(index) in self._draft_blocks
        return False

    def _is_recurrent(self, index: int) -> bool:
        if self._recurrent_layers:
            return self._recurrent_layers[index]
        return (index + 1) % self.count("full_attention_interval", 4) != 0

    def _delta_net(self, index: int) -> list[Op]:
        prefix, state = f"blk.{index}.", RecurrentState(index, *self._heads)
        heads = state.value_heads
        out = Buffer("recalled", heads * state.head_size)
        rows: dict[str, int] = {}
        for fused, parts in (
            ("attn_qkv_gate", {"attn_qkv": state.channels, "attn_gate": out.width}),
            ("ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads}),
        ):
            rows |= {fused: sum(parts.values())} if f"{prefix}{fused}.weight" in self.header.tensors else parts
        projections = tuple(self.projection(prefix + name, self.width, count) for name, count in rows.items())
        x = Buffer("qkvzba", sum(rows.values()))
        weights = (
            self.tensor(f"{prefix}ssm_conv1d.weight", CONVOLUTION_TAPS, state.channels),
            self.tensor(f"{prefix}ssm_a", heads),
            self.tensor(f"{prefix}ssm_dt.bias", heads),
            self.tensor(f"{prefix}ssm_norm.weight", state.head_size),
        )
        return [
            Matmul(self.normed, projections, x),
            DeltaNet(x, state, *weights, self.epsilon, Buffer("convolved", state.channels), out),
            *self.add_back(index, "ssm_out", out),
        ]
