"""The memory that a backend's training ops need while they run. The planner asks here, with no device at hand."""

from collections.abc import Sequence

from ..graph import training_ops as t
from ..graph.ops import Projection
from ..graph.training_program import Sizes, TrainingProgram
from ..units import round_up
from .names import row_step

CUDA_ALIGNMENT = 256
_CUDA_EXPANDED_BYTES = 256 << 20  # of dequantized weights at a time, at most
_CUDA_SCORES = 1 << 19  # of one head, at a time
_INPUT_BLOCK_BYTES = 52  # for 32 values, at most


def cpu_workspace_bytes(program: TrainingProgram) -> int:
    """For a product's quantized input, or LoRA's ranks and their gradients, or a number for each query."""
    sizes, most = program.sizes, 0
    for op in program.ops:
        if isinstance(op, t.Linear):
            most = max(most, sizes.rows(op.x.value.rows) * op.x.width // 32 * _INPUT_BLOCK_BYTES)
        if isinstance(op, t.Linear | t.LinearBackward) and op.lora:
            most = max(most, 8 * sizes.tokens * op.lora.ranks)
        if isinstance(op, t.AttentionBackward):
            most = max(most, 4 * sizes.tokens * op.dq.groups)
    return most


def cuda_expanded_rows(projections: Sequence[Projection], item_bytes: int) -> int:
    """How many rows of these weights are dequantized at a time. They come in tiles of 16."""
    row_bytes = item_bytes * round_up(projections[0].weight.shape[0], row_step("cuda"))
    all_rows = sum(round_up(part.weight.held.rows, 16) for part in projections)
    return min(all_rows, _CUDA_EXPANDED_BYTES // row_bytes // 128 * 128)


def cuda_query_block(sizes: Sizes) -> int:
    """The queries whose scores exist at once."""
    return min(sizes.tokens, 512, max(32, _CUDA_SCORES // sizes.longest // 32 * 32))


def cuda_workspace_bytes(program: TrainingProgram) -> int:
    """For cuBLAS's operands, even on a card where those are F32."""
    sizes, most = program.sizes, 0
    for op in program.ops:
        blocks: list[tuple[int, int]] = []  # of floats
        if isinstance(op, t.Linear | t.LinearBackward):
            given = op.x if isinstance(op, t.Linear) else op.dy
            rows, columns = sizes.rows(given.value.rows), round_up(op.projections[0].weight.shape[0], row_step("cuda"))
            blocks = [(rows, given.width), (cuda_expanded_rows(op.projections, 4) + 128 + 16, columns)]
            blocks += [(rows, op.lora.inputs), (rows, op.lora.ranks), (rows, op.lora.ranks)] if op.lora else []
        elif isinstance(op, t.Attention):
            block = cuda_query_block(sizes)
            blocks = [(sizes.tokens, op.q.width)] * 6 + [(op.q.groups * block, max(block, sizes.longest))] * 4
        most = max(most, sum(4 * rows * round_up(columns, 8) + CUDA_ALIGNMENT for rows, columns in blocks))
    return most
