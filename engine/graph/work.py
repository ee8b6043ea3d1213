"""How many multiplications a prompt takes, worked out from the header alone."""

from collections.abc import Sequence

from .footprint import expert_tensors
from .ops import Attention, Buffer, Embed, ExpertFfn, Op
from .program import Program


def product_work(ops: Sequence[Op]) -> int:
    """By weights, for one row."""
    dense = tuple(op for op in ops if not isinstance(op, Embed | ExpertFfn))
    weights = (tensor.rows * tensor.columns for tensor in Program(dense, None, Buffer("", 0)).matrices)
    routed = (op for op in ops if isinstance(op, ExpertFfn))
    experts = (tensor.rows * tensor.columns * op.used // op.count for op in routed for tensor in expert_tensors(op))
    return sum(weights) + sum(experts)


def attention_work(ops: Sequence[Op], tokens: int) -> float:
    """By cached keys and values, for a whole prompt. Sparse attention is left out."""
    total = 0.0
    for op in (op for op in ops if isinstance(op, Attention)):
        seen = min(tokens, op.window or tokens)
        pairs = tokens * seen if op.ahead and not op.ahead_only_in_images else tokens * seen - seen * seen / 2
        total += pairs * op.heads * (op.cache.head_size + op.cache.value_size)
    return total
