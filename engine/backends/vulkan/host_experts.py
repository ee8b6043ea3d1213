"""Experts in host memory: a step stops at each such layer, for the CPU to compute it, or for its experts to arrive."""

import logging
from collections.abc import Iterator
from itertools import zip_longest

import numpy as np

from ...arrays import Bytes, Floats
from ...graph.batch import Batch
from ...graph.footprint import expert_tensors
from ...graph.ops import ExpertFfn
from ...graph.tensors import Tensor
from ...units import ceil_div, round_up
from ..gpu.host_experts import HostExperts, panel_places
from .commands import Commands, Copy, Work
from .memory import Mapped, Memory
from .tiling import TILE_ROWS, stride_of, tiling_of
from .weights import Weights, repack

log = logging.getLogger(__name__)

_ARRIVING_BYTES = 128 << 20  # at a time, unless one expert has more
MIXING_WORDS = 3  # of routes that name the CPU's sum as a row's one expert, with the shared expert's weight


class ExpertStream:
    def __init__(self, host: HostExperts, weights: Weights, memory: Memory, commands: Commands, rows: int) -> None:
        self.host, self._memory, self._commands = host, memory, commands
        width, routes = (max(stride_of(getattr(op, name)) for op in host.layers) for name in ("x", "routes"))
        self.x, self.routes, self.sums, self.mixing = (
            memory.mapped(4 * host.cpu_rows * words) for words in (width, routes, width, MIXING_WORDS)
        )
        if rows <= host.cpu_rows:
            return
        # All layers share a pool for each of their tensors.
        count, kinds = max(op.count for op in host.layers), list(zip_longest(*map(expert_tensors, host.layers)))
        self._pools = [memory.pool(count, max(map(_tiled_bytes, filter(None, kind)))) for kind in kinds]
        tensors = [(tensor, pool) for kind, pool in zip(kinds, self._pools, strict=True) for tensor in kind if tensor]
        for tensor, pool in tensors:
            weights.stream_into(tensor, pool)
        formats, largest = {one.held.format for one, _ in tensors}, max(one.held.nbytes for one, _ in tensors)
        self._places = {fmt: memory.upload(panel_places(fmt, host.lanes)) for fmt in formats}
        self._arriving = memory.take(min(largest, max(_ARRIVING_BYTES, largest // min(op.count for op in host.layers))))
        self._imported = memory.imported(host.weights)
        if not self._imported:
            log.warning("This driver cannot read the experts in RAM by itself, so prompts will be several times slower")

    def compute(self, op: ExpertFfn, batch: Batch) -> None:
        """From `x` and `routes` into `sums` and `mixing`."""
        rows, used = batch.rows, 2 * op.used
        x, routes = _rows(self.x, rows, op.x.width), _rows(self.routes, rows, stride_of(op.routes))
        _rows(self.sums, rows, op.x.width)[:] = self.host.run(op, batch, x, routes[:, :used])
        mixing = _rows(self.mixing, rows, MIXING_WORDS)
        mixing[:, 1], mixing[:, 2] = 1, routes[:, used] if op.shared else 0

    def fetch(self, op: ExpertFfn) -> None:
        work: list[Work] = []
        for tensor, pieces, pool in zip(expert_tensors(op), self.host.panels(op), self._pools, strict=False):
            held, rest = tensor.held, list(pieces)
            size = held.nbytes // op.count
            for first in range(0, op.count, most := self._arriving.size // size):
                count = min(most, op.count - first)
                work += self._copies(_taken(rest, count * size))
                panels, tiles = (self.host.lanes, self._places[held.format], count), tensor.shape[1] // TILE_ROWS
                work.append(repack(held, self._arriving, pool.addresses.part(8 * first), tiles, panels))
                if not self._imported:  # the staging buffer is needed again
                    self._commands.do(*work)
                    work.clear()
        if work:
            self._commands.do(*work)

    def _copies(self, pieces: list[Bytes]) -> Iterator[Copy]:
        if not self._imported:
            staging = self._memory.staging(size := sum(piece.size for piece in pieces))
            np.concatenate(pieces, out=staging.bytes[:size])
            yield Copy(staging.region.part(0, size), self._arriving)
            return
        done, slab_bytes = 0, self._imported[0].size
        for piece in pieces:
            start = piece.ctypes.data - self.host.weights.ctypes.data
            for index in range(start // slab_bytes, ceil_div(start + piece.size, slab_bytes)):
                first, end = (
                    max(0, start - index * slab_bytes),
                    min(slab_bytes, start + piece.size - index * slab_bytes),
                )
                yield Copy(self._imported[index].part(first, end - first), self._arriving.part(done), waits=not done)
                done += end - first


def _taken(pieces: list[Bytes], size: int) -> list[Bytes]:
    """Removes the first `size` bytes."""
    taken = []
    while size:
        taken.append(pieces[0][:size])
        pieces[:1] = [pieces[0][size:]] if size < pieces[0].size else []
        size -= taken[-1].size
    return taken


def _rows(memory: Mapped, rows: int, stride: int) -> Floats:
    return memory.bytes.view(np.float32)[: rows * stride].reshape(rows, stride)


def _tiled_bytes(experts: Tensor) -> int:
    """Of one of them."""
    return round_up(experts.shape[1] // TILE_ROWS * tiling_of(experts.held.format).tile_bytes(experts.shape[0]), 256)
