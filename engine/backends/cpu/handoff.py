"""The memory through which a GPU hands rows to the CPU in the middle of a step, and takes the results back.

The host clears the flags before a step. In the n-th turn, the GPU writes each row's input and routes, and then n into
that row's `arrived`. The CPU writes the rows' sums, and then n into `done`.
"""

from ctypes import Structure, c_int32, c_void_p

import numpy as np

from ...units import round_up
from .memory import allocate

_PART_ALIGNMENT = 128  # no cache line is written from both sides


class ExchangeData(Structure):
    _fields_ = tuple((name, c_void_p) for name in ("done", "arrived", "x", "routes", "sums"))


class Turn(Structure):
    _fields_ = (
        *((name, c_void_p) for name in ("x", "routes", "sums")),
        *((name, c_int32) for name in ("width", "routes_width", "first_phase", "end_phase")),
    )


class Exchange:
    """Rows lie one after another, each as wide as its layer has it."""

    def __init__(self, rows: int, width: int, routes_width: int) -> None:
        words = 1, rows, rows * width, rows * routes_width, rows * width
        *self._starts, end = np.cumsum([0, *(round_up(4 * count, _PART_ALIGNMENT) for count in words)]).tolist()
        self.memory = allocate(end)
        self.flags = self.memory[: self._starts[2]]
        self.x, self.routes, self.sums = (self.memory[start:].view(np.float32) for start in self._starts[2:])
        self.data = self.seen_from(self.memory.ctypes.data)

    def release(self) -> None:
        """Lets the GPU run through all its turns, with whatever sums it finds."""
        self.flags.view(np.int32)[0] = np.iinfo(np.int32).max

    def seen_from(self, address: int) -> ExchangeData:
        """For a device that has the memory at `address`."""
        return ExchangeData(*(address + start for start in self._starts))
