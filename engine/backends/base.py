"""The seam between programs and devices."""

from typing import Protocol, runtime_checkable

from ..arrays import Floats
from ..graph.batch import Batch, Limits
from ..graph.ops import Op
from ..graph.program import Program
from ..graph.tensors import Tensor, TensorSource
from ..graph.training_ops import View
from ..graph.training_program import RowTables, TrainingProgram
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


class TrainingExecutable(Protocol):
    """A compiled training program, with its weights, its memory, and the gradients of its parameters."""

    def run(self, ops: range, slot: int, tables: RowTables) -> None:
        """None of these ops is the host's, and the caller has checked the tables."""
        ...

    def read(self, view: View, slot: int, rows: int) -> Floats:
        """A copy, as [rows, width]. Here and in `write`, the view has one group."""
        ...

    def write(self, view: View, slot: int, values: Floats) -> None: ...

    def set_parameters(self, parameters: Floats) -> None: ...

    def take_gradients(self) -> Floats:
        """A copy. They start again from zero."""
        ...

    def close(self) -> None: ...


@runtime_checkable
class TrainingBackend(Protocol):
    """A backend that has the backward ops too."""

    device: Device

    def compile_training(self, program: TrainingProgram, source: TensorSource) -> TrainingExecutable: ...
