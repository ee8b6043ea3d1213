"""Qwen3-Next, and Qwen3.5, dense or with experts: most layers have a Gated DeltaNet in place of attention."""

from dataclasses import replace

from ..features import Features
from ..graph.ops import CONVOLUTION_TAPS, Buffer, DeltaNet, DropGates, GateHeads, Matmul, Op, RecurrentState
from ..graph.tensors import Header
from .rope_keys import read_axes
from .transformer import Transformer
from .unsupported import Neutral


def rope_sections(pairs: int) -> list[int]:
    """Pairs for each axis of an image. llama.cpp needs them in a file, although text has one position on all three."""
    return [*((pairs + 2 - axis) // 3 for axis in range(3)), 0]


class Qwen35(Transformer):
    norms_heads = has_draft_block = True
    ffn_norm = "post_attention_norm"
    other_names = (("ssm_dt.bias", "ssm_dt"),)
    is_grouped = gates_by_sigmoid = False  # see DeltaNet

    def __init__(self, header: Header, features: Features) -> None:
        super().__init__(header, features)
        self._recurrent_layers = self.layer_flags("attention.recurrent_layers")
        # The keys are named for state-space models.
        self._heads = self.count("ssm.group_count"), self.count("ssm.time_step_rank"), self.count("ssm.state_size")
        key_heads, value_heads, size = self._heads
        self.require(value_heads % key_heads == 0, f"{value_heads} value heads do not share {key_heads} key heads")
        self.require_head_size(size)
        if self.projector:
            pairs = self.rope.dimensions // 2
            self.rope = replace(self.rope, axes=read_axes(self, pairs, rope_sections(pairs)))

    def neutral_keys(self) -> Neutral:
        implied = {"ssm.norm_epsilon": (self.epsilon,), "ssm.v_head_reordered": (not self.is_grouped,)}
        return {**super().neutral_keys(), **implied}

    def attention(self, index: int) -> list[Op]:
        return self._delta_net(index) if self._is_recurrent(index) else super().attention(index)

    def project_heads(self, index: int, qkv: Buffer) -> list[Op]:
        projected, (heads, _, size) = self.with_gates(index, qkv), self.attention_shape(index)
        return [*super().project_heads(index, projected), DropGates(projected, heads, size, qkv)]

    def attend(self, index: int, qkv: Buffer, attended: Buffer) -> list[Op]:
        return [
            *super().attend(index, qkv, attended),
            GateHeads(self.with_gates(index, qkv), self.head_size, attended),
        ]

    def with_gates(self, index: int, qkv: Buffer) -> Buffer:
        """Each query head comes with a gate for its result."""
        return Buffer("qkv_and_gates", qkv.width + self.layer_heads[index] * self.head_size)

    def _is_recurrent(self, index: int) -> bool:
        if self.is_draft_block(index):
            return False
        if self._recurrent_layers:
            return self._recurrent_layers[index]
        return not self.layer_kv_heads[index] or (index + 1) % self.count("full_attention_interval", 4) != 0

    def _delta_net(self, index: int) -> list[Op]:
        prefix, state = f"blk.{index}.", RecurrentState(index, *self._heads, self._heads[-1])
        heads = state.value_heads
        out = Buffer("recalled", heads * state.value_size)
        rows: dict[str, int] = {}
        for fused, parts in (
            ("attn_qkv_gate", {"attn_qkv": state.channels, "attn_gate": out.width}),
            ("ssm_ba" if self.is_grouped else "ssm_beta_alpha", {"ssm_beta": heads, "ssm_alpha": heads}),
        ):
            rows |= {fused: sum(parts.values())} if f"{prefix}{fused}.weight" in self.header.tensors else parts
        projections = tuple(self.projection(prefix + name, self.width, count) for name, count in rows.items())
        x = Buffer("qkvzba", sum(rows.values()))
        weights = (
            self.tensor(f"{prefix}ssm_conv1d.weight", CONVOLUTION_TAPS, state.channels),
            self.tensor(f"{prefix}ssm_a", heads),
            self.tensor(f"{prefix}ssm_dt.bias", heads),
            self.tensor(f"{prefix}ssm_norm.weight", state.value_size),
        )
        return [
            Matmul(self.normed, projections, x),
            DeltaNet(
                x,
                state,
                *weights,
                self.epsilon,
                Buffer("convolved", state.channels),
                out,
                self.is_grouped,
                self.gates_by_sigmoid,
            ),
            *self.add_back(index, "ssm_out", out),
        ]


class Qwen3Next(Qwen35):
    is_grouped = True

    def __init__(self, header: Header, features: Features) -> None:
        super().__init__(header, features)
        self.require(not self.find("blk.0.ssm_in.weight"), "it has an early converter's layout, with ssm_in")
        self.require(not self.find("blk.0.ssm_beta.weight"), "it has Qwen3.5's layout, with ssm_beta")
