"""Experts in host memory, as a GPU backend sees them. `runtime/host_experts.py` keeps them.

For few rows, the CPU computes such a layer's experts. For many, they are streamed to the GPU, whose kernels first turn
the CPU's panels into their own tiles. So host memory holds them once.
"""

from collections.abc import Collection, Sequence
from functools import cache
from typing import Protocol, runtime_checkable

import numpy as np

from ...arrays import Bytes, Floats, Ints
from ...graph.batch import Batch, Limits
from ...graph.formats import WeightFormat
from ...graph.ops import ExpertFfn
from ...graph.program import Program
from ...graph.tensors import TensorSource
from ..base import Executable
from ..cpu.handoff import Exchange


class HostExperts(Protocol):
    cpu_rows: int  # the CPU computes steps of up to so many rows
    lanes: int  # a panel has twice as many rows
    weights: Bytes  # all panels lie in it
    reuses_panels: bool  # then those that `panels` gives are valid only until it is called again
    exchange: Exchange

    @property
    def layers(self) -> Collection[ExpertFfn]: ...

    def run(self, op: ExpertFfn, batch: Batch, x: Floats, routes: Floats) -> Floats:
        """The weighted sum of each row's experts. `routes` has no shared expert's weight."""
        ...

    def serve(self, ops: tuple[ExpertFfn, ...], batch: Batch) -> None:
        """Takes a turn at the exchange for each op, beside a GPU that is running the step."""
        ...

    def panels(self, op: ExpertFfn) -> Sequence[Sequence[Bytes]]:
        """For each of its tensors, pieces that add up to all experts in order."""
        ...

    def close(self) -> None: ...


@runtime_checkable
class TakesHostExperts(Protocol):
    def compile_beside(self, host: HostExperts, program: Program, source: TensorSource, limits: Limits) -> Executable:
        """As `compile`, but leaves the weights of the host's layers where they are. The result closes `host`."""
        ...


@cache
def panel_places(fmt: WeightFormat, lanes: int) -> Ints:
    """For each byte of a block: where a half panel has it for its first row, and how much further for each next row."""
    places, start = [], 0
    for field in fmt.fields:
        offsets = np.arange(field.size)
        within = offsets % field.unit
        places.append(np.column_stack([(start + offsets - within) * lanes + within, np.full(field.size, field.unit)]))
        start += field.size
    return np.concatenate(places).astype(np.int32)
