"""Finds this machine's devices and opens the best that work."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from ..errors import BackendError
from .base import Backend
from .device import Device
from .host import available_memory, default_threads, processor_name
from .isolated import probe_isolated
from .names import DEFAULT_PREFERENCE, backend_kind, members
from .self_test import self_test


@dataclass(frozen=True, kw_only=True)
class Choice:
    """Which backends may be used."""

    pin: str | None = None  # if it cannot be met, that is an error, never a fallback
    prefer: Sequence[str] = DEFAULT_PREFERENCE
    forbid: Sequence[str] = ()
    device: int | None = None  # which GPU
    threads: int | None = None

    def candidates(self) -> list[str]:
        return members(self.pin) if self.pin else members(*self.prefer, *DEFAULT_PREFERENCE)

    def kinds(self) -> list[str]:
        return list(dict.fromkeys(map(backend_kind, self.candidates())))


def list_devices() -> list[Device]:
    """Every device, best first. Those that cannot be used say why."""
    choice = Choice(prefer=(*DEFAULT_PREFERENCE, "reference"), threads=1)
    found = [device for kind in choice.kinds() for device, _ in _try_each(choice, kind, is_listing=True)]
    return sorted(found, key=lambda device: device.is_software)


def open_backend(choice: Choice) -> tuple[Backend, list[Device]]:
    """The best backend that works, and the better devices that were passed over."""
    (backend,), passed_over = open_backends(choice, most=1)
    return backend, passed_over


def open_backends(choice: Choice, most: int = 256) -> tuple[list[Backend], list[Device]]:
    """As `open_backend`, but with every GPU that the best backend can drive."""
    opened: list[Backend] = []
    passed_over: list[Device] = []
    for name in choice.kinds():
        for device, backend in _try_each(choice, name):
            if backend is None:
                passed_over.append(device)
                continue
            opened.append(backend)
            if len(opened) == most or name == "cpu":
                break
        if opened:
            return opened, passed_over
    reason = "; ".join(dict.fromkeys(device.problem for device in passed_over))
    wanted = f"the backend {choice.pin} is pinned but cannot be used" if choice.pin else "no backend can be used"
    raise BackendError(f"{wanted} ({reason or 'it was not built here'}): see `layerline devices` and choose another")


def _try_each(choice: Choice, kind: str, is_listing: bool = False) -> Iterator[tuple[Device, Backend | None]]:
    """Lazy, so that nothing worse than the chosen backend is opened."""
    wanted = [name for name in choice.candidates() if backend_kind(name) == kind]
    names = [name for name in wanted if name not in members(*choice.forbid)]
    if not names:
        yield Device(wanted[0], 0, "", 0, "the policy forbids it"), None
        return
    found = _probe(kind, names)
    has_hardware = any(not device.is_software for device in found)
    for device in (device for name in names for device in found if device.backend == name):
        backend = None
        if device.is_software and not (choice.pin and (choice.device == device.index or not has_hardware)):
            if is_listing:
                yield device, None
            elif not has_hardware:
                yield Device(device.backend, 0, "", 0, f"{device.name} is software, which only a pin chooses"), None
            continue
        if device.usable and choice.device not in (None, device.index) and kind not in ("cpu", "reference"):
            device = replace(device, problem=f"device {choice.device} was asked for, and this is {device.index}")
        elif device.usable:
            try:
                backend = _open(device, choice.threads or default_threads())
            except BackendError as error:
                device = replace(device, problem=str(error))
        yield backend.device if backend else device, backend


def _probe(kind: str, names: Sequence[str]) -> list[Device]:
    if kind == "cuda":
        from .cuda.driver import is_installed

        if not is_installed():
            return [Device(names[0], 0, "", 0, "no NVIDIA driver found")]
        return probe_isolated(f"{__package__}.cuda.probe", names)
    if kind == "cpu":
        from .cpu.library import probe_cpu

        return probe_cpu()
    if kind == "reference":
        return [Device("reference", 0, processor_name(), available_memory())]
    from .vulkan import loader

    if kind != loader.BACKEND_NAME:
        elsewhere = "on macOS it is called metal" if loader.IS_METAL else "it is Vulkan over MoltenVK, only for macOS"
        return [Device(kind, 0, "", 0, elsewhere)]
    if not loader.is_installed():
        return [Device(kind, 0, "", 0, loader.MISSING_LOADER)]
    return probe_isolated(f"{__package__}.vulkan.probe", names)


def _open(device: Device, threads: int) -> Backend:
    kind = backend_kind(device.backend)
    if kind == "reference":
        from .reference.backend import ReferenceBackend

        return ReferenceBackend(device)
    if kind in ("vulkan", "metal"):
        from .vulkan.backend import open_vulkan

        return open_vulkan(device)
    if kind == "cuda":
        from .cuda.backend import CudaBackend

        backend = CudaBackend(device)
    else:
        from .cpu.backend import CpuBackend

        backend = CpuBackend(device, threads)
    self_test(backend)
    return backend
