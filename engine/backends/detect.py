"""Finds this machine's devices and opens the best one that works."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..errors import BackendError
from .base import Backend, Device
from .host import available_memory, default_threads, processor_name
from .names import DEFAULT_PREFERENCE, family_of, members


@dataclass(frozen=True, kw_only=True)
class Choice:
    """Which backends may be used."""

    pin: str | None = None  # if it cannot be met, that is an error, never a fallback
    prefer: Sequence[str] = DEFAULT_PREFERENCE
    forbid: Sequence[str] = ()
    device: int | None = None  # which GPU
    threads: int | None = None

    def candidates(self) -> list[str]:
        wanted = members(self.pin) if self.pin else members(*self.prefer, *DEFAULT_PREFERENCE)
        return [name for name in wanted if name not in members(*self.forbid)]


def list_devices() -> list[Device]:
    """Every device, best first. Those that cannot be used say why."""
    return list(_probe(members(*DEFAULT_PREFERENCE, "reference")))


def open_backend(choice: Choice) -> tuple[Backend, list[Device]]:
    """The best backend that works, and the better devices that were passed over."""
    passed_over: list[Device] = []
    for device in _probe(choice.candidates()):
        if device.usable and choice.device not in (None, device.index) and family_of(device.backend) != "cpu":
            device = replace(device, problem=f"device {choice.device} was asked for, and this is device {device.index}")
        if device.usable:
            try:
                return _open(device, choice.threads or default_threads()), passed_over
            except BackendError as error:
                device = replace(device, problem=str(error))
        passed_over.append(device)
    if choice.candidates():
        reason = "; ".join(dict.fromkeys(device.problem for device in passed_over))
        reason = reason or "this installation of Layerline has no such backend"
    else:
        reason = "the policy forbids it"
    wanted = f"the backend {choice.pin} is pinned but cannot be used" if choice.pin else "no backend can be used"
    raise BackendError(f"{wanted} ({reason}): see `layerline devices` and choose another")


def _probe(names: Sequence[str]) -> Iterator[Device]:
    """Lazy, so that nothing worse than the chosen backend is probed."""
    probed: dict[str, list[Device]] = {}
    for name in names:
        family = family_of(name)
        if family not in probed:
            probed[family] = _probe_family(family, names)
        yield from (device for device in probed[family] if device.backend == name)


def _probe_family(family: str, names: Sequence[str]) -> list[Device]:
    if family == "cuda":
        from .cuda.probe import probe_cuda

        return probe_cuda([name for name in names if family_of(name) == "cuda"])
    if family == "cpu":
        from .cpu.library import probe_cpu

        return probe_cpu()
    if family == "reference":
        return [Device("reference", 0, processor_name(), available_memory())]
    return []


def _open(device: Device, threads: int) -> Backend:
    family = family_of(device.backend)
    if family == "cuda":
        from .cuda.backend import CudaBackend

        return CudaBackend(device)
    if family == "cpu":
        from .cpu.backend import CpuBackend

        return CpuBackend(device, threads)
    from .reference import ReferenceBackend

    return ReferenceBackend(device)
