"""A device, as a probe finds it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from .names import backend_kind

HOST_POOL = "host"


@dataclass(frozen=True)
class Device:
    backend: str  # the specific name: cuda13, avx2
    index: int
    name: str
    memory: int  # bytes free to use
    problem: str = ""  # why it cannot be used, with the remedy
    is_software: bool = False  # a GPU driver that computes on the CPU, slower than the CPU backend
    uses_host_memory: bool = False  # a GPU with little or no memory of its own
    uuid: str = ""  # of a GPU. Its index depends on the backend, and on CUDA_VISIBLE_DEVICES
    driver: str = ""  # it changes with the driver's version
    fast_paths: tuple[str, ...] = ()  # those that the driver offers, and that no setting decides
    left_out: tuple[str, ...] = ()  # of those, the ones that proved slower, or crashed

    @classmethod
    def of(cls, fields: Mapping[str, Any]) -> "Device":
        """From JSON, which has no tuples."""
        given: dict[str, Any] = {name: tuple(one) if isinstance(one, list) else one for name, one in fields.items()}
        return cls(**given)

    @property
    def usable(self) -> bool:
        return not self.problem

    @property
    def memory_pool(self) -> str:
        """Equal for those devices of a machine that draw on the same memory."""
        is_host = backend_kind(self.backend) in ("cpu", "reference") or self.uses_host_memory
        return HOST_POOL if is_host else f"GPU {self.uuid or self.index}"
