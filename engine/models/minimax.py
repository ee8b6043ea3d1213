"""MiniMax M2, whose query and key norms each span all the heads."""

from ..graph.ops import Buffer, Gating, NormGroups, Op, Score
from .transformer import Transformer


class MiniMaxM2(Transformer):
    usual_gating = Gating(Score.SIGMOID)

    def project_heads(self, index: int, qkv: Buffer) -> list[Op]:
        heads, kv_heads, size = self.attention_shape(index)
        norms = (
            NormGroups(qkv, self.tensor(f"blk.{index}.attn_{part}_norm.weight", width), self.epsilon, width, 1, start)
            for part, start, width in (("q", 0, heads * size), ("k", heads * size, kv_heads * size))
        )
        return [*super().project_heads(index, qkv), *norms]
