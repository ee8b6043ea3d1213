"""Activations, and how an op uses them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Buffer:
    """Activations, [rows, width]. There is a row per token of the step, or per row that needs output."""

    name: str
    width: int
    per_output: bool = False
    lasts: bool = False  # later layers read it, so it stays on its device while another runs the blocks between


@dataclass(frozen=True, kw_only=True)
class Flow:
    """The buffers that an op uses. One that is updated in place is both read and written."""

    multiplies: tuple[Buffer, ...] = ()  # by weights, so a backend may keep them as F16 or in 8-bit blocks
    reads: tuple[Buffer, ...] = ()  # as F32
    writes: tuple[Buffer, ...] = ()  # the result, then anything else

    @property
    def inputs(self) -> tuple[Buffer, ...]:
        return *self.multiplies, *self.reads

    @property
    def main(self) -> Buffer:
        """The op works on each of its rows."""
        return (self.writes or self.reads)[0]


def given(*buffers: Buffer | None) -> tuple[Buffer, ...]:
    return tuple(buffer for buffer in buffers if buffer)
