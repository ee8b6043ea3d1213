"""A device, as a probe finds it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Device:
    backend: str  # the specific name: cuda13, avx2
    index: int
    name: str
    memory: int  # bytes free to use
    problem: str = ""  # why it cannot be used, with the remedy

    @property
    def usable(self) -> bool:
        return not self.problem
