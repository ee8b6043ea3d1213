"""Gemma 3's text model."""

from ..features import Features
from ..graph.ops import Activation, Buffer, Embed, Matmul, Norm, Op, SoftCap
from ..graph.rope import Rope
from ..graph.tensors import Header
from .transformer import Transformer
from .unsupported import Neutral

_POST_NORMS = {"attn_output": "post_attention_norm", "ffn_down": "post_ffw_norm"}


def score_divisor(layers: int, width: int, heads: int, head_size: int) -> float:
    """Scores are divided by its root. No key holds it, and only its depth tells the 27B model from the rest."""
    return width / heads if layers == 62 else head_size


class Gemma3(Transformer):
    norms_heads = True
    activation = Activation.GELU
    has_sliding_window = True
    default_rope_base = 1e6

    def __init__(self, header: Header, features: Features) -> None:
        super().__init__(header, features)
        self.require(not self.has_experts, "it has experts")
        self.score_scale = score_divisor(self.layers, self.width, self.heads, self.head_size) ** -0.5
        has_window = header.value("gemma3.attention.sliding_window", int, 0) != 0
        self._window = self.count("attention.sliding_window") if has_window else 0
        self._local_layers = self.layer_flags("attention.sliding_window_pattern")
        local_base = self.positive(self.spelling("rope.freq_base_swa", "rope.local.freq_base"), 10000.0)
        factor = self.positive("rope.scaling.attn_factor", 1.0)
        self._local_rope = Rope(self.rope.dimensions, local_base, self.half_split_rope, attention_factor=factor)

    def neutral_keys(self) -> Neutral:
        keys = {key: values for key, values in super().neutral_keys().items() if key != "final_logit_softcapping"}
        return keys | {"embedding_scale": (0, self.width**0.5), "rope.dimension_count_swa": (self.rope.dimensions,)}

    def embed(self) -> list[Op]:
        return [Embed(self.embedding, self.hidden, scale=self.width**0.5)]

    def attention(self, index: int, rope: Rope | None = None, window: int = 0) -> list[Op]:
        if self._window and self._is_local(index):
            return super().attention(index, self._local_rope, self._window)
        return super().attention(index)

    def add_back(self, index: int, name: str, x: Buffer) -> list[Op]:
        result = Buffer("block_result", self.width)
        weight = self.tensor(f"blk.{index}.{_POST_NORMS[name]}.weight", self.width)
        return [
            Matmul(x, (self.projection(f"blk.{index}.{name}", x.width, self.width),), result),
            Norm(result, weight, self.epsilon, self.hidden, accumulate=True),
        ]

    def head(self) -> list[Op]:
        if not self.header.value("gemma3.final_logit_softcapping", float, 0.0):
            return super().head()
        return [*super().head(), SoftCap(self.positive("final_logit_softcapping"), self.logits)]

    def _is_local(self, index: int) -> bool:
        if self._local_layers:
            return self._local_layers[index]
        return (index + 1) % self.count("attention.sliding_window_pattern", 6) != 0
