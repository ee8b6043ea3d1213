"""The seam between programs and devices."""

from typing import Protocol

from ..arrays import Floats
from ..graph.batch import Batch, Limits
from ..graph.ops import Op
from ..graph.program import Program
from ..graph.tensors import Tensor, TensorSource
from .device import Device


class Executable(Protocol):
    """A compiled program with its weights and caches."""

    def run(self, batch: Batch, hidden: Floats | None, segment: int = 0) -> Floats:
        """Runs a segment of the step; the first applies the copies of pages and states.

        The caller has checked `batch`, and `hidden` is [rows, width] if the program has an input. An input of images'
        rows is left out of a step that has none. The result is valid until the next call.
        """
        ...

    def reload(self, tensor: Tensor) -> None:
        """Overwrites whichever rows of an ExpertFfn's tensor the source now yields. It may yield none at first."""
        ...

    def close(self) -> None: ...


class Backend(Protocol):
    device: Device
    max_rows: int  # a prompt chunk of more gains nothing, and one of less than a quarter wastes the device
    nominal_speed: float  # bytes of weights a second, typical of the kind of device

    def supports(self, op: Op) -> bool:
        """Whether `compile` takes the op. The CPU takes every one, and runs what another backend declines."""
        ...

    def compile(self, program: Program, source: TensorSource, limits: Limits) -> Executable: ...
