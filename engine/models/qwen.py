"""Qwen2, Qwen2.5 and Qwen3, dense or with experts."""

from .transformer import Transformer


class Qwen2(Transformer):
    """Its Q, K and V biases are found like any projection's."""


class Qwen3(Transformer):
    norms_heads = True
