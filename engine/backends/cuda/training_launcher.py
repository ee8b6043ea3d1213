"""What the ops of training on CUDA share: a stream, a workspace, the row kernels and cuBLAS."""

from ctypes import c_void_p
from functools import cache, partial
from typing import Any

import cupy  # pyright: ignore[reportMissingImports]

from ...units import ceil_div, round_up
from ..training_workspace import CUDA_ALIGNMENT
from . import cublas
from .card import current_card
from .compiler import kernel
from .cublas import Block
from .launch import Launch
from .training_abi import RowOp, View

_BY_WARP = "group_norm", "norm_backward", "row_dots"


class Launcher:
    def __init__(self, stream: int, workspace_bytes: int) -> None:
        # BF16 has the range that gradients need. Cards before Ampere have no such products.
        self.operand_bytes = 2 if current_card().capability >= 80 else 4
        self.cublas, self._stream = cublas.Cublas(stream), stream
        self._kernel = cache(partial(kernel, OPERAND_BYTES=self.operand_bytes))
        self._workspace, self._used = cupy.empty(workspace_bytes, "uint8"), 0

    def start_op(self) -> None:
        """The last op's part of the workspace is free again."""
        self._used = 0

    def take(self, rows: int, columns: int, item_bytes: int = 0) -> Block:
        """From the workspace. Rows are padded, since cuBLAS's fast kernels need them aligned."""
        block = Block(
            self._workspace.data.ptr + self._used, item_bytes or self.operand_bytes, rows, columns, round_up(columns, 8)
        )
        self._used += round_up(block.item_bytes * rows * block.stride, CUDA_ALIGNMENT)
        if self._used > self._workspace.size:
            raise AssertionError("the workspace was sized too small")
        return block

    def launch(
        self, file: str, name: str, grid: tuple[int, ...], threads: int, *arguments: Any, **defines: Any
    ) -> None:
        Launch(self._kernel(file, name, **{"VECTOR": 4, **defines}), grid, threads, arguments)(self._stream)

    def rows(self, name: str, op: RowOp, *arguments: Any) -> None:
        """Runs a kernel of train_rows.cu on `op.rows` rows."""
        views = [view for view in (op.x, op.y, op.dy, op.out, op.d_other) if view.data]
        wide = views[:1] if name == "cross_entropy" else views
        vector = 1 if any((view.data // 4 | view.stride | view.size | view.step) % 4 for view in wide) else 4
        across = op.out if name in ("sum", "sum_groups") else op.x
        grid = op.rows, 1 if name == "cross_entropy" else ceil_div(across.groups * across.size, 256 * vector)
        grid = (ceil_div(op.rows * op.x.groups, 8),) if name in _BY_WARP else grid
        self.launch("train_rows.cu", name, grid, 256, op, *arguments, VECTOR=vector)

    def operands(self, x: View, rows: int, copies: int = 1, out: Block | None = None) -> Block:
        """x as cuBLAS reads it, with each group so many times."""
        out = out or self.take(rows, copies * x.groups * x.size)
        self.rows("to_operands", RowOp(x=x, count=copies, rows=rows), c_void_p(out.address), out.stride)
        return out


def block_of(view: View, rows: int) -> Block:
    """Its groups are the batch."""
    return Block(view.data, 4, rows, view.size, view.stride, view.step)
