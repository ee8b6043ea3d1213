"""Llama 2 and 3, TinyLlama, Mistral, Mixtral, SmolLM."""

from ..graph.rope import Rope
from .transformer import Transformer


class Llama(Transformer):
    usual_rope = Rope(0, 1e4, half_split=False)  # conversion reorders each head's Q and K rows into adjacent pairs
