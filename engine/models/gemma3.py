"""Gemma 3's text model, and EmbeddingGemma."""

from dataclasses import replace

from ..features import Features
from ..graph.ops import Activation
from ..graph.rope import Rope
from ..graph.tensors import Header
from .post_norms import PostNorms
from .unsupported import Neutral
from .vision import is_encoders

_STRETCHED_CONTEXT, _STRETCH = 131072, 8.0  # of every size but the two smallest


def score_divisor(layers: int, width: int, heads: int, head_size: int) -> float:
    """Scores are divided by its root. No key holds it, and only its depth tells the 27B model from the rest."""
    return width / heads if layers == 62 else head_size


class Gemma(PostNorms):
    """What Gemma 3 and 4 share."""

    activation = Activation.GELU
    usual_rope = Rope(0, 1e6, half_split=True)
    default_epsilon = 1e-6
    sees_whole_images = True

    def __init__(self, header: Header, features: Features) -> None:
        super().__init__(header, features)
        self.embedding_scale = self.width**0.5
        base = self.positive(self.spelling("rope.freq_base_swa", "rope.local.freq_base"), 1e4)
        factor = self.positive("rope.scaling.attn_factor", 1.0)
        self.local_rope = Rope(self.rope.dimensions, base, half_split=True, attention_factor=factor)

    def neutral_keys(self) -> Neutral:
        implied = {"embedding_scale": (0, self.width**0.5), "rope.dimension_count_swa": (self.local_rope.dimensions,)}
        return {**super().neutral_keys(), **implied}


class Gemma3(Gemma):
    def __init__(self, header: Header, features: Features) -> None:
        super().__init__(header, features)
        self.require(not self.has_experts, "it has experts")
        self.score_scale = score_divisor(self.layers, self.width, max(self.layer_heads), self.head_size) ** -0.5
        says_scaling = self.has_key("rope.scaling.type") or self.has_key("rope.scaling.factor")
        if self._is_from_ollama() and self.trained_context >= _STRETCHED_CONTEXT and not says_scaling:
            self.rope = replace(self.rope, factor=_STRETCH)

    def _is_from_ollama(self) -> bool:
        """Its converter leaves the stretch of the global layers unsaid."""
        return (
            ("clip.vision.block_count" not in self.header.metadata and any(map(is_encoders, self.header.tensors)))
            or any(map(self.has_key, ("rope.global.freq_base", "rope.local.freq_base", "mm.tokens_per_image")))
            or not self.has_key("attention.layer_norm_rms_epsilon")
        )


class GemmaEmbedding(Gemma3):
    is_causal = False
    other_names = (("dense_2", "dense.0"), ("dense_3", "dense.1"), ("output_norm", "norm"))

    def __init__(self, header: Header, features: Features) -> None:
        super().__init__(header, features)
        self.window = self.window and self.window // 2 + 1  # the file's reaches half as far to either side

    def keys_ahead(self, index: int) -> int:
        return self.window - 1 if self.local_layers[index] else super().keys_ahead(index)
