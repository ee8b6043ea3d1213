"""Llama 2 and 3, TinyLlama, Mistral, Mixtral, SmolLM."""

from .transformer import Transformer


class Llama(Transformer):
    half_split_rope = False  # conversion reorders each head's Q and K rows into adjacent pairs
