"""Turns a program into the table of phases that the thread pool walks."""

import ctypes
from typing import Any, assert_never

import numpy as np

from ... import ops
from ...batch import Limits
from ...rope import Rope
from ...tensors import Floats, Tensor, TensorSource, read_floats
from ...units import round_up
from ..conversion import held_rows
from . import abi
from .library import symbol_address
from .memory import Arena, allocate


class PhaseTable:
    """Owns all the memory that its phases point at."""

    def __init__(self, library: ctypes.CDLL, program: ops.Program, source: TensorSource, limits: Limits) -> None:
        self._library, self._source, self._limits = library, source, limits
        self._panel_rows = ctypes.c_int32.in_dll(library, "panel_rows").value
        self._arena = Arena(sum(self._packed_bytes(t) + Arena.ALIGNMENT for t in program.tensors if len(t.shape) > 1))
        self._kept: list[Any] = []
        self._panels: dict[Tensor, int] = {}
        self._angles: dict[Rope, int] = {}
        self._quantized: dict[ops.Buffer, int] = {}
        self._steps: list[tuple[str, ctypes.Structure]] = []
        self.buffers = {buffer: self._floats(self._rows(buffer), buffer.width) for buffer in program.buffers}
        self.caches = {
            cache: allocate(limits.pages * cache.page_bytes).reshape(limits.pages, -1) for cache in program.caches
        }
        self.segment_starts = [0]  # in phases; the last is the end
        for segment in program.segments:
            for op in segment.ops:
                self._lower(op)
            self.segment_starts.append(len(self._steps))
        self.phases = (abi.Phase * len(self._steps))(
            *((symbol_address(library, f"kernel_{name}"), ctypes.addressof(op)) for name, op in self._steps)
        )

    def _lower(self, op: ops.Op) -> None:
        at = self._address
        match op:
            case ops.Embed():
                self._add("embed", abi.EmbedOp(self._matrix(ops.Projection(op.table)), at(op.out)))
            case ops.Norm():
                weight = self._vector(op.weight)
                self._add(
                    "norm", abi.NormOp(at(op.x), weight, at(op.out), None, op.x.width, op.x.per_output, op.epsilon)
                )
            case ops.Matmul():
                self._matmul(op.x, op.projections, op.out, accumulate=op.accumulate, gated=False)
            case ops.GatedMatmul():
                self._matmul(op.x, (op.gate, op.up), op.out, accumulate=False, gated=True)
            case ops.RopeAndCache():
                tables = self._cos_sin(op.rope), self._vector(op.query_norm), self._vector(op.key_norm)
                pairs = op.rope.dimensions // 2
                self._add("rope", abi.RopeOp(self._heads(op), *tables, pairs, op.rope.half_split, op.epsilon))
            case ops.Attention():
                self._add("attention", abi.AttentionOp(self._heads(op), at(op.out), op.scale))
            case ops.SelectOutputs():
                self._add("select", abi.SelectOp(at(op.x), at(op.out), op.x.width))
            case _:
                assert_never(op)

    def _matmul(
        self, x: ops.Buffer, projections: tuple[ops.Projection, ...], out: ops.Buffer, accumulate: bool, gated: bool
    ) -> None:
        is_quantized = any(projection.weight.format.block_values > 1 for projection in projections)
        inputs = self._address(x), self._quantize(x) if is_quantized else None
        matrices = tuple(self._matrix(projection) for projection in projections)
        shape = out.width, out.per_output, accumulate, gated, len(matrices)
        self._add("matmul", abi.MatmulOp(*inputs, self._address(out), *shape, matrices))

    def _quantize(self, x: ops.Buffer) -> int:
        """Has `x` quantized for an integer kernel: by the norm that has just written it, if there is one."""
        if x not in self._quantized:
            blocks = self._rows(x) * x.width // abi.BLOCK_VALUES
            self._quantized[x] = self._keep(allocate(blocks * abi.INPUT_BLOCK_BYTES))
        previous = self._steps[-1][1] if self._steps else None
        if isinstance(previous, abi.NormOp) and previous.out == self._address(x):
            previous.quantized = self._quantized[x]
        else:
            self._add("norm", abi.NormOp(self._address(x), None, None, self._quantized[x], x.width, x.per_output))
        return self._quantized[x]

    def _cos_sin(self, rope: Rope) -> int:
        """Angles are worked out once a step, for all the layers that share them."""
        if rope not in self._angles:
            self._angles[rope] = table = self._keep(self._floats(self._limits.rows, rope.dimensions))
            frequencies = self._keep(rope.frequencies(self._source))
            self._add("angles", abi.AnglesOp(frequencies, table, rope.dimensions // 2, rope.magnitude))
        return self._angles[rope]

    def _matrix(self, projection: ops.Projection) -> abi.Matrix:
        weight, held = projection.weight, projection.weight.held
        if weight not in self._panels:  # a tied embedding serves twice
            self._panels[weight] = self._repack(weight)
        fmt = symbol_address(self._library, f"format_{held.format.name}")
        return abi.Matrix(fmt, self._panels[weight], self._vector(projection.bias), held.rows, held.columns)

    def _repack(self, weight: Tensor) -> int:
        panels, held = self._arena.take(self._packed_bytes(weight)).ctypes.data, weight.held
        fields = np.array([(field.size, field.unit) for field in held.format.fields], np.int32)
        blocks = held.columns // held.format.block_values
        for first, rows in held_rows(self._source, weight):
            self._library.repack(panels, rows.ctypes.data, first, len(rows), blocks, fields.ctypes.data, len(fields))
        return panels

    def _packed_bytes(self, weight: Tensor) -> int:
        return round_up(weight.held.rows, self._panel_rows) * weight.held.row_bytes

    def _heads(self, op: ops.RopeAndCache | ops.Attention) -> abi.Heads:
        pages = self.caches[op.cache].ctypes.data
        return abi.Heads(pages, self._address(op.qkv), op.heads, op.cache.kv_heads, op.cache.head_size)

    def _vector(self, tensor: Tensor | None) -> int | None:
        return None if tensor is None else self._keep(read_floats(self._source, tensor))

    def _rows(self, buffer: ops.Buffer) -> int:
        return self._limits.sequences if buffer.per_output else self._limits.rows

    def _floats(self, rows: int, width: int) -> Floats:
        return allocate(rows * width * 4).view(np.float32).reshape(rows, width)

    def _address(self, buffer: ops.Buffer) -> int:
        return self.buffers[buffer].ctypes.data

    def _keep(self, array: np.ndarray) -> int:
        self._kept.append(array)
        return array.ctypes.data

    def _add(self, kernel: str, op: ctypes.Structure) -> None:
        self._steps.append((kernel, op))
