"""Experts in host memory: the launches that hand a few rows to the CPU, and the copies that stream them for many."""

import logging
from ctypes import c_void_p
from typing import Any, NamedTuple

import cupy  # pyright: ignore[reportMissingImports]
import numpy as np

from ...errors import BackendError
from ...graph import ops
from ...graph.footprint import expert_tensors
from ...graph.formats import WeightFormat
from ...graph.tensors import Tensor
from ...units import ceil_div, round_up
from ..gpu.host_experts import HostExperts
from . import driver
from .compiler import kernel
from .launch import Launch
from .tiling import SPAN, retile_places
from .weights import RUN_ROWS, Matrix

log = logging.getLogger(__name__)

_RETILED_ROWS = 32  # by a block
_ALIGNMENT = 256


class _View(NamedTuple):
    """A part of an array, which passes for one."""

    data: Any


class ExpertStream:
    """One layer's panels arrive, on a stream of their own, while the tiles of the layer before are multiplied."""

    def __init__(self, host: HostExperts, stream: Any, rows: int) -> None:
        self.host, self._stream, self._pinned = host, stream, [host.exchange.memory]
        self.exchange = host.exchange.seen_from(driver.pin(host.exchange.memory))
        if rows <= host.cpu_rows:
            return
        self._panels, self._tiles = (
            cupy.empty(max(_starts(op, is_tiled)[-1] for op in host.layers), np.uint8) for is_tiled in (False, True)
        )
        self._copies, self._places = cupy.cuda.Stream(non_blocking=True), dict[WeightFormat, Any]()
        self._were_retiled = stream.record()
        self._layouts = {op: self._lay_out(op) for op in host.layers}
        try:
            driver.pin(host.weights)
            self._pinned.append(host.weights)
        except BackendError as error:  # Windows pins at most half of its memory
            log.warning("The experts in RAM cannot be pinned, so prompts will be several times slower: %s", error)

    def matrices(self, op: ops.ExpertFfn) -> list[Matrix]:
        """As `expert_matrices` gives them."""
        return self._layouts[op][0]

    def fetch(self, op: ops.ExpertFfn) -> None:
        self._copies.synchronize()  # the host may reuse the memory of the last ones
        tensors = self.host.panels(op)
        self._copies.wait_event(self._were_retiled)
        for pieces, at in zip(tensors, _starts(op, is_tiled=False), strict=False):
            for piece in pieces:
                (self._panels.data + at).copy_from_host_async(piece.ctypes.data, piece.nbytes, self._copies)
                at += piece.nbytes

    def retile(self, op: ops.ExpertFfn) -> None:
        """After `fetch`."""
        self._stream.wait_event(self._copies.record())
        for launch in self._layouts[op][1]:
            launch(self._stream.ptr)
        self._were_retiled = self._stream.record()

    def close(self) -> None:
        for memory in self._pinned:
            driver.unpin(memory)
        self.host.close()

    def _lay_out(self, op: ops.ExpertFfn) -> tuple[list[Matrix], list[Launch]]:
        tensors, matrices, launches = [tensor.held for tensor in expert_tensors(op)], [], []
        is_interleaved = op.has_gate and len({tensor.format for tensor in tensors[:-1]}) == 1
        sources, targets = (_starts(op, is_tiled) for is_tiled in (False, True))
        for index, tensor in enumerate(tensors):
            is_shared = is_interleaved and index < len(tensors) - 1
            if not (is_shared and index):
                rows = 2 * op.inner * op.count if is_shared else tensor.rows
                tiles = _View(self._tiles.data + targets[index])
                matrices.append(Matrix(tensor.format, tiles, None, rows, tensor.columns))
            inner = op.inner if is_shared and len(tensors) == 2 else 0
            placing = inner, is_shared * index * RUN_ROWS, (1 + is_shared) * RUN_ROWS
            launches.append(self._retiling(tensor, sources[index], placing, matrices[-1]))
        return matrices, launches

    def _retiling(self, tensor: Tensor, start: int, placing: tuple[int, int, int], matrix: Matrix) -> Launch:
        fmt, lanes = tensor.format, self.host.lanes
        piece_bits, places = retile_places(fmt, lanes)
        if fmt not in self._places:
            self._places[fmt] = cupy.asarray(places)
        sizes = {"SPAN_BYTES": len(places), "BLOCK_BYTES": fmt.block_bytes, "PIECE_BITS": piece_bits, "LANES": lanes}
        arguments = c_void_p(self._panels.data.ptr + start), tensor.row_bytes, matrix.spans, self._places[fmt]
        grid, threads = (matrix.spans * tensor.rows // _RETILED_ROWS,), min(256, round_up(len(places), 32))
        return Launch(kernel("retile.cu", "retile", **sizes), grid, threads, (*arguments, *placing, matrix.tiles))


def _starts(op: ops.ExpertFfn, is_tiled: bool) -> list[int]:
    """Of each tensor, and then the end."""
    held = (tensor.held for tensor in expert_tensors(op))
    sizes = (
        one.rows * ceil_div(one.columns, SPAN) * one.format.row_bytes(SPAN) if is_tiled else one.nbytes for one in held
    )
    return np.cumsum([0, *(round_up(size, _ALIGNMENT) for size in sizes)]).tolist()
