"""Muse Glimmer's text model: gated attention, with RoPE in its local layers only."""

from ..features import Features
from ..graph.ops import Buffer, Function, Matmul, NormGroups, Op, Pointwise
from ..graph.rope import NO_ROPE, Rope
from ..graph.tensors import Header
from .post_norms import PostNorms


class MuseGlimmer(PostNorms):
    usual_rope = Rope(0, 1e4, half_split=False)
    local_period = 4

    def __init__(self, header: Header, features: Features) -> None:
        super().__init__(header, features)
        self.require(not self.has_experts and self.width % 4 == 0, "it has experts, or an odd width")
        self.rope, self.post_epsilon, self.logit_scale = NO_ROPE, 1e-8, self.positive("logit_scale")

    def embed(self) -> list[Op]:
        return [*super().embed(), NormGroups(self.hidden, None, self.epsilon, self.width)]

    def attend(self, index: int, qkv: Buffer, attended: Buffer) -> list[Op]:
        gates = Buffer("attention_gates", attended.width)
        return [
            Matmul(self.normed, (self.projection(f"blk.{index}.attn_gate", self.width, gates.width),), gates),
            *super().attend(index, qkv, attended),
            Pointwise(Function.SIGMOID_GATE, gates, attended),
        ]
