"""Experts in host memory: the launches that hand a few rows to the CPU, and the copies that stream them for many."""

import logging
import weakref
from contextlib import suppress
from itertools import accumulate, zip_longest
from typing import Any, NamedTuple

import cupy  # pyright: ignore[reportMissingImports]
import numpy as np

from ...arrays import Bytes
from ...errors import BackendError
from ...graph import ops
from ...graph.footprint import expert_tensors
from ...graph.formats import WeightFormat
from ...graph.tensors import Tensor
from ...units import ceil_div, round_up
from ..gpu.host_experts import HostExperts
from . import driver
from .compiler import compile_together, kernel
from .experts import has_one_format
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
        # Memory that was freed while pinned would spoil whatever is mapped there next.
        self._unpin = weakref.finalize(self, _unpin, cupy.cuda.Device().id, self._pinned)
        self._unpin.atexit = False
        self._copies: Any = None
        if rows <= host.cpu_rows:
            return
        # Each of a layer's tensors has its own place, so that the next layer's may come once it has been retiled.
        sizes = zip_longest(*([tensor.held.nbytes for tensor in expert_tensors(op)] for op in host.layers), fillvalue=0)
        self._panels = [cupy.empty(max(own), np.uint8) for own in sizes]
        self._tiles = cupy.empty(max(_tile_starts(op)[-1] for op in host.layers), np.uint8)
        self._copies, self._places = cupy.cuda.Stream(non_blocking=True), dict[WeightFormat, Any]()
        self._arrivals, self._retilings = [], [stream.record() for _ in self._panels]  # events, by tensor
        self._layouts = {op: self._lay_out(op) for op in host.layers}
        compile_together(launch.kernel for _, launches in self._layouts.values() for launch in launches)
        try:
            driver.pin(host.weights)
            self._pinned.append(host.weights)
        except BackendError as error:  # Windows pins at most half of its memory
            log.warning("The experts in RAM cannot be pinned, so prompts will be several times slower: %s", error)

    def matrices(self, op: ops.ExpertFfn) -> list[Matrix]:
        """As `expert_matrices` gives them."""
        return self._layouts[op][0]

    def fetch(self, op: ops.ExpertFfn) -> None:
        if self.host.reuses_panels:
            self._copies.synchronize()
        self._arrivals = []
        for pieces, panels, retiling in zip(self.host.panels(op), self._panels, self._retilings, strict=False):
            self._copies.wait_event(retiling)
            for piece, at in zip(pieces, accumulate((piece.nbytes for piece in pieces), initial=0), strict=False):
                (panels.data + at).copy_from_host_async(piece.ctypes.data, piece.nbytes, self._copies)
            self._arrivals.append(self._copies.record())

    def retile(self, op: ops.ExpertFfn) -> None:
        """After `fetch`."""
        for index, (launch, arrival) in enumerate(zip(self._layouts[op][1], self._arrivals, strict=True)):
            self._stream.wait_event(arrival)
            launch(self._stream.ptr)
            self._retilings[index] = self._stream.record()

    def close(self) -> None:
        if self._copies:
            with suppress(RuntimeError):  # a copy may be under way, after a failure
                self._copies.synchronize()
        self._unpin()
        self.host.close()

    def _lay_out(self, op: ops.ExpertFfn) -> tuple[list[Matrix], list[Launch]]:
        tensors, matrices, launches = [tensor.held for tensor in expert_tensors(op)], [], []
        is_interleaved = op.has_gate and has_one_format(op)
        targets = _tile_starts(op)
        for index, tensor in enumerate(tensors):
            is_shared = is_interleaved and index < len(tensors) - 1
            if not (is_shared and index):
                rows = 2 * op.inner * op.count if is_shared else tensor.rows
                tiles = _View(self._tiles.data + targets[index])
                matrices.append(Matrix(tensor.format, tiles, None, rows, tensor.columns))
            inner = op.inner if is_shared and len(tensors) == 2 else 0
            placing = inner, is_shared * index * RUN_ROWS, (1 + is_shared) * RUN_ROWS
            launches.append(self._retiling(tensor, self._panels[index], placing, matrices[-1]))
        return matrices, launches

    def _retiling(self, tensor: Tensor, panels: Any, placing: tuple[int, int, int], matrix: Matrix) -> Launch:
        fmt, lanes = tensor.format, self.host.lanes
        piece_bits, places = retile_places(fmt, lanes)
        if fmt not in self._places:
            self._places[fmt] = cupy.asarray(places)
        sizes = {"SPAN_BYTES": len(places), "BLOCK_BYTES": fmt.block_bytes, "PIECE_BITS": piece_bits, "LANES": lanes}
        arguments = panels, tensor.row_bytes, matrix.spans, self._places[fmt]
        grid, threads = (matrix.spans * tensor.rows // _RETILED_ROWS,), min(256, round_up(len(places), 32))
        return Launch(kernel("retile.cu", "retile", **sizes), grid, threads, (*arguments, *placing, matrix.tiles))


def _unpin(device: int, pinned: list[Bytes]) -> None:
    with suppress(RuntimeError), cupy.cuda.Device(device) as gpu:  # which may have been lost
        gpu.use()  # on any thread
        for memory in pinned:
            driver.unpin(memory)


def _tile_starts(op: ops.ExpertFfn) -> list[int]:
    """Of each tensor, and then the end."""
    held = (tensor.held for tensor in expert_tensors(op))
    sizes = (one.rows * ceil_div(one.columns, SPAN) * one.format.row_bytes(SPAN) for one in held)
    return [0, *accumulate(round_up(size, _ALIGNMENT) for size in sizes)]
