"""Nemotron-H and Nemotron 3, dense or with experts. A layer is one block: Mamba-2, attention or an FFN."""

from ..features import Features
from ..graph.ops import (
    CONVOLUTION_TAPS,
    Activation,
    Buffer,
    Gating,
    Mamba2,
    Matmul,
    NormGroups,
    Op,
    RecurrentState,
    Score,
)
from ..graph.rope import NO_ROPE
from ..graph.tensors import Header
from .transformer import Transformer


class NemotronH(Transformer):
    usual_gating = Gating(Score.SIGMOID, normalizes=False)
    usual_rope = NO_ROPE
    activation = Activation.SQUARED_RELU
    has_gate = False
    other_names = (("latent_down", "latent_in"), ("latent_up", "latent_out"))

    def __init__(self, header: Header, features: Features) -> None:
        super().__init__(header, features)
        self._ffn_widths = self.layer_counts("feed_forward_length")
        groups, heads, width = (self.count(f"ssm.{key}") for key in ("group_count", "time_step_rank", "inner_size"))
        self.require(heads % groups == 0 == width % heads, f"{heads} heads in {groups} groups are {width} wide")
        self._heads = groups, heads, self.count("ssm.state_size"), width // heads
        for size in self._heads[2:]:
            self.require_head_size(size)

    def layer(self, index: int) -> list[Op]:
        mixer = self.attention if self.layer_kv_heads[index] else self._mamba
        block = self.feed_forward if self._ffn_widths[index] else mixer
        return [self.norm(f"blk.{index}.attn_norm", self.hidden, self.normed), *block(index)]

    def _mamba(self, index: int) -> list[Op]:
        prefix, state = f"blk.{index}.ssm_", RecurrentState(index, *self._heads)
        groups, heads = state.key_heads, state.value_heads
        out = Buffer("scanned", heads * state.value_size)
        x, group_size = Buffer("mamba_input", out.width + state.channels + heads), out.width // groups
        weights = (
            self.tensor(prefix + "conv1d.weight", CONVOLUTION_TAPS, state.channels),
            self.optional(prefix + "conv1d.bias", state.channels),
            self.tensor(prefix + "a", 1, heads),
            self.tensor(prefix + "dt.bias", heads),
            self.tensor(prefix + "d", 1, heads),
        )
        return [
            Matmul(self.normed, (self.projection(prefix + "in", self.width, x.width),), x),
            Mamba2(x, state, *weights, Buffer("convolved", state.channels), out),
            NormGroups(out, self.tensor(prefix + "norm.weight", group_size, groups), self.epsilon, group_size, groups),
            *self.add_back(index, "ssm_out", out),
        ]
