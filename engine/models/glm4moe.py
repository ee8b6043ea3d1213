"""GLM-4.5, 4.6 and 4.7, and GLM-4.5-Air."""

from ..features import Features
from ..graph.ops import Gating, Score
from ..graph.tensors import Header
from .transformer import Transformer


class Glm4Moe(Transformer):
    usual_gating = Gating(Score.SIGMOID, normalizes=False)
    has_draft_block = True
    ffn_norm = "post_attention_norm"

    def __init__(self, header: Header, features: Features) -> None:
        super().__init__(header, features)
        self.norms_heads = self.find("blk.0.attn_q_norm.weight") is not None  # Air has none
