"""The devices that a worker offers: every GPU of its best backend, and behind them its CPU."""

import logging
import socket
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Protocol

from ..engine.backends.base import Backend, TrainingBackend
from ..engine.backends.detect import open_backends
from ..engine.backends.device import Device
from ..engine.backends.host import available_memory
from ..engine.backends.names import backend_kind
from ..engine.backends.self_test import self_test
from ..engine.errors import BackendError, ModelError
from ..engine.graph.tensors import TensorSource
from ..engine.models import Family
from ..engine.runtime.offload import OffloadingBackend, Overrides, cpu_opener, expert_overrides
from ..engine.runtime.speed import Speed
from ..proto import own_version
from ..proto import worker_pb2 as pb
from ..proto.coordinator_pb2 import Enrolment, Override
from .settings import WorkerSettings

log = logging.getLogger(__name__)


class Tab(Protocol):
    def declined(self, family: Family) -> list[int]:
        """The layers that it cannot hold. It raises BackendError if that is all of them."""
        ...

    def store(self, family: Family, layers: Sequence[int], source: TensorSource) -> None:
        """In the browser's storage, which is its disk."""
        ...


@dataclass(frozen=True)
class Devices:
    backends: list[Backend]  # by device
    passed_over: list[Device]
    memory_limit: int | None  # for each
    gpu_layers: int | None
    overrides: Overrides
    open_cpu: Callable[[], Backend]  # for what a GPU's stage leaves to the CPU
    host_memory: int = field(default_factory=available_memory)
    speeds: dict[str, list[Speed]] = field(default_factory=dict)  # by a model's file, then by device
    tab: Tab | None = None  # if the GPU is a browser's, which has no CPU behind it

    @classmethod
    def open(cls, settings: WorkerSettings, policy: Enrolment) -> "Devices":
        choice, (gpu_layers, overrides) = settings.choice(policy), settings.hybrid(policy)
        backends, passed_over = open_backends(choice)
        for device in passed_over:
            if device.name and backend_kind(device.backend) != "cpu":  # a GPU that is there, and stays unused
                log.warning("Not using %s: %s", device.name, device.problem)
        if backend_kind(backends[0].device.backend) == "cpu":
            return cls(backends, passed_over, settings.memory_limit(policy), None, (), cpu_opener(choice))
        host = replace(choice, pin="cpu")
        if gpu_layers is not None or overrides:
            backends += open_backends(host)[0]
        elif not choice.pin and not settings.memory_limit(policy):  # those two say exactly what to use
            with suppress(BackendError):
                backends += open_backends(host)[0]
        return cls(backends, passed_over, settings.memory_limit(policy), gpu_layers, overrides, cpu_opener(choice))

    @property
    def has_host(self) -> bool:
        """Whether it offers a CPU behind its GPUs."""
        return len(self.backends) > 1 and backend_kind(self.backends[-1].device.backend) == "cpu"

    def for_stage(self, device_index: int, ram_layers: Iterable[int] = (), streams: bool = False) -> OffloadingBackend:
        if not 0 <= device_index < len(self.backends):
            raise ModelError("a stage names a device that this worker does not have")
        overrides = *expert_overrides(ram_layers), *self.overrides
        return OffloadingBackend(self.backends[device_index], self.open_cpu, overrides, streams)

    def for_training(self, device_index: int) -> TrainingBackend:
        """-1 is the CPU of a worker whose own devices have no backward ops."""
        backend = self.backends[device_index] if 0 <= device_index < len(self.backends) else self.open_cpu()
        if not isinstance(backend, TrainingBackend):
            raise ModelError("a stage names a device that cannot train")
        return backend

    def problem(self, device_index: int) -> str:
        """Why a device no longer works, if it does not."""
        try:
            self_test(self.backends[device_index])
        except Exception as error:  # a driver that has lost its device can fail in any way
            return str(error) or repr(error)
        return ""

    def memory(self, device_index: int) -> int:
        return min(self.backends[device_index].device.memory, self.memory_limit or 2**63)

    def describe(self, hello: pb.Hello, host: str) -> None:
        hello.machine = f"browser {hello.peer_id}" if self.tab else f"{socket.gethostname()} {host}"
        hello.host_memory, hello.version = self.host_memory, own_version()
        foreign = "webgpu" if sys.platform == "darwin" else "metal"  # the same backend under its other name
        hello.passed_over.extend(f"{one.backend}: {one.problem}" for one in self.passed_over if one.backend != foreign)
        hello.overrides.extend(Override(pattern=pattern, device=device) for pattern, device in self.overrides)
        if self.gpu_layers is not None:
            hello.gpu_layers = self.gpu_layers
        for backend in self.backends:
            device = backend.device
            hello.devices.add(
                backend=device.backend,
                name=device.name,
                memory_pool=device.memory_pool,
                free_memory=device.memory,
                memory_limit=self.memory_limit,
                nominal_speed=backend.nominal_speed,
                max_rows=backend.max_rows,
                trains=isinstance(backend, TrainingBackend),
            )
        hello.has_cpu_for_training = not (self.tab or any(device.trains for device in hello.devices))
