"""A model's header as plain data: its shapes, weight types and memory needs."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..errors import ModelError
from ..graph.batch import Limits
from ..graph.footprint import DEFAULT_CONTEXT_CAP, footprint
from ..graph.tensors import Header, StringArray
from ..kv_cache.pages import PAGE_TOKENS, pages_for
from ..models import load_family
from ..models.vision import is_encoders, with_projector
from .projectors import is_projector, projector_type, refuse_projector, why_skipped
from .runnable import check_tokenizer

_SHORT_CONTEXT = 4096
_LONGEST_LIST = 16  # longer ones are shown by their length
_POOLED_PURPOSES = {  # by pooling_type
    1: "embeddings, from the mean of all tokens",
    2: "embeddings, from the first token",
    3: "embeddings, from the last token",
    4: "reranking",
}


def summarize(header: Header) -> dict[str, Any]:
    """Works on a model that cannot be run too: `problem` then says why, and `memory` may be None."""
    tensors = header.tensors.values()
    counts, sizes = Counter(tensor.format.name for tensor in tensors), Counter[str]()
    for tensor in tensors:
        sizes[tensor.format.name] += tensor.nbytes
    memory = problem = None
    try:
        refuse_projector(header)
        memory = _memory(header)
        check_tokenizer(header)
    except ModelError as error:
        problem = str(error)
    return {
        "architecture": header.value("general.architecture", str, "unknown"),
        "purpose": _purpose(header),
        "parameters": sum(math.prod(tensor.shape) for tensor in tensors),
        "bytes": sizes.total(),
        "types": {name: {"tensors": counts[name], "bytes": size} for name, size in sizes.most_common()},
        "memory": memory,
        "problem": problem,
        "metadata": {key: _plain(value) for key, value in header.metadata.items()},
        "tensors": [
            {"name": tensor.name, "type": tensor.format.name, "shape": list(tensor.shape), "bytes": tensor.nbytes}
            for tensor in tensors
        ],
    }


def summarize_projector(header: Header) -> dict[str, Any]:
    return {"type": projector_type(header), "bytes": sum(tensor.nbytes for tensor in header.tensors.values())}


def why_blind(model: Header, projector: Header | None, skipped: Sequence[str]) -> str | None:
    """Of a model that can run. None if it sees, or comes with no image encoder."""
    header = with_projector(model, projector) if projector else model
    if any(map(is_encoders, header.tensors)):
        return load_family(header).why_blind or None
    return why_skipped(skipped) if skipped else None


def _purpose(header: Header) -> str | None:
    """None for a model that generates text."""
    if is_projector(header):
        return "encoding a model's images or sound"
    pooling = header.metadata.get(f"{header.metadata.get('general.architecture')}.pooling_type")
    if type(pooling) is int and pooling in _POOLED_PURPOSES:
        return _POOLED_PURPOSES[pooling]
    return "reranking" if "cls.output.weight" in header.tensors else None


def _memory(header: Header) -> dict[str, Any]:
    """Bytes for the whole model on one worker."""
    family = load_family(header)
    needs = footprint(family.program(range(family.layers)), Limits.rows)
    contexts = sorted({min(family.trained_context, cap) for cap in (_SHORT_CONTEXT, DEFAULT_CONTEXT_CAP, 2**31)})
    return {
        "weights": needs.weights,
        "scratch": needs.scratch,
        "cache_per_token": needs.page // PAGE_TOKENS,
        **({"cache_per_window": needs.window_page * pages_for(needs.window)} if needs.window else {}),
        **({"state_per_sequence": needs.state} if needs.state else {}),
        "totals": [{"context": context, "bytes": needs.total(pages_for(context))} for context in contexts],
    }


def _plain(value: Any) -> Any:
    if isinstance(value, StringArray | np.ndarray):
        if len(value) > _LONGEST_LIST:
            return {"length": len(value)}
        return value.decode() if isinstance(value, StringArray) else [_plain(item) for item in value.tolist()]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value  # JSON has no NaN
