"""A transformer that also norms each block's result before it is added, as Gemma does."""

from ..features import Features
from ..graph.ops import Buffer, Matmul, Norm, Op
from ..graph.tensors import Header
from .transformer import Transformer

_NORMS = {"attn_output": "post_attention_norm", "ffn_down": "post_ffw_norm"}


class PostNorms(Transformer):
    norms_heads = True
    has_sliding_window = True

    def __init__(self, header: Header, features: Features) -> None:
        super().__init__(header, features)
        self.logit_cap = self.positive_or("final_logit_softcapping", 0.0)
        self.post_epsilon, self.block_result = self.epsilon, Buffer("block_result", self.width)

    def add_back(self, index: int, name: str, x: Buffer) -> list[Op]:
        projection = self.projection(f"blk.{index}.{name}", x.width, self.width)
        return [Matmul(x, (projection,), self.block_result), self.add_normed(index, _NORMS[name])]

    def add_normed(self, index: int, name: str) -> Norm:
        """Adds `self.block_result` to `self.hidden`, through the named norm."""
        weight = self.tensor(f"blk.{index}.{name}.weight", self.width)
        return Norm(self.block_result, weight, self.post_epsilon, self.hidden, accumulate=True)
