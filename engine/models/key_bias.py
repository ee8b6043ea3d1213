"""Keeps the KV cache of a layer with large key biases in more bits than were asked for.

Quantization error grows with a key's whole length, but only the part that varies between tokens tells them apart. In
some layers of Qwen2 and Qwen2.5, the bias is a hundred times as long as that part.
"""

import logging
from collections.abc import Sequence

import numpy as np

from ..graph.ops import Matmul, Norm, Op, RopeAndCache
from ..graph.tensors import TensorSource, read_floats
from ..kv_cache.quantization import CODECS

log = logging.getLogger(__name__)

# By how much a bias may multiply the error. Eight bits have a sixteenth of the error of four.
_MOST_GROWTH_IN_FEW_BITS, _MOST_GROWTH_IN_EIGHT_BITS = 1.25, 8.0


def safe_cache_types(layers: Sequence[Sequence[Op]], asked: str, weights: TensorSource | None) -> dict[int, str]:
    """The layers that need another cache type than `asked`, with that type.

    With no `weights`, as when only a header has been read, every layer with a key bias is taken to need eight bits.
    """
    if not CODECS[asked]:
        return {}
    types = {}
    for index, ops in enumerate(layers):
        growth = _error_growth(ops, weights)
        if growth > _MOST_GROWTH_IN_EIGHT_BITS:
            types[index] = "f16"
        elif growth > _MOST_GROWTH_IN_FEW_BITS and asked != "q8_0":
            types[index] = "q8_0"
    if types and weights:
        log.info("%d of %d layers have large key biases, so their KV cache has more bits", len(types), len(layers))
    return types


def _error_growth(ops: Sequence[Op], weights: TensorSource | None) -> float:
    """The length of a key over the length of its varying part, in the layer's worst head."""
    store = next((op for op in ops if isinstance(op, RopeAndCache) and not op.key_norm), None)
    product = next((op for op in ops if store and isinstance(op, Matmul) and op.out == store.qkv), None)
    if store is None or product is None:
        return 1.0
    is_fused, cache = len(product.projections) == 1, store.cache
    projection = product.projections[0 if is_fused else 1]
    if projection.bias is None:
        return 1.0
    if weights is None:
        return _MOST_GROWTH_IN_EIGHT_BITS
    first = store.heads * cache.head_size if is_fused else 0
    rows = slice(first, first + cache.kv_heads * cache.head_size)
    norm = next(op.weight for op in ops if isinstance(op, Norm) and op.out == product.x)
    matrix = read_floats(weights, projection.weight)[rows] * read_floats(weights, norm)
    if projection.scale:
        matrix *= read_floats(weights, projection.scale)
    # Normed inputs have a mean square of one, so a row's sum of squares is the variance of its result.
    varying = np.square(matrix).reshape(cache.kv_heads, -1).sum(axis=1)
    constant = np.square(read_floats(weights, projection.bias)[0, rows]).reshape(cache.kv_heads, -1).sum(axis=1)
    return float(np.sqrt(1 + (constant / np.maximum(varying, 1e-12)).max()))
