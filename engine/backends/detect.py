"""Finds this machine's devices and opens the best that work."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..errors import BackendError
from ..files.hub.cache import default_cache_dir
from .base import Backend
from .device import Device
from .fastest import Timer, backend_cost, fastest_first, with_fastest_paths
from .host import available_memory, default_threads, processor_name
from .isolated import probe_isolated
from .names import DEFAULT_PREFERENCE, backend_kind, members
from .self_test import self_test
from .timings import Outcome, Timings
from .trial import NEEDED_BYTES, time_backend

_HOST_KINDS = ("cpu", "reference")


@dataclass(frozen=True, kw_only=True)
class Choice:
    """Which backends may be used."""

    pin: str | None = None  # if it cannot be met, that is an error, never a fallback
    prefer: Sequence[str] = ()  # the rest follow by their speed
    forbid: Sequence[str] = ()
    device: int | None = None  # which GPU
    threads: int | None = None
    cache_dir: Path | None = None  # for the timings

    def candidates(self) -> list[str]:
        return members(self.pin) if self.pin else members(*self.prefer, *DEFAULT_PREFERENCE)

    def kinds(self) -> list[str]:
        return list(dict.fromkeys(map(backend_kind, self.candidates())))

    def decides(self, kind: str) -> bool:
        """Whether the kind has its place whatever its speed. Backends number their GPUs differently."""
        names_gpu = self.device is not None or (kind == "cuda" and "CUDA_VISIBLE_DEVICES" in os.environ)
        return bool(self.pin) or names_gpu or kind in map(backend_kind, members(*self.prefer))

    def timer(self) -> Timer:
        return Timings(self.cache_dir or default_cache_dir(), self.threads or default_threads()).of


def list_devices(is_timed: bool = False) -> list[Device]:
    """Every device, best first, as a worker would find if `is_timed`. Those that cannot be used say why."""
    choice = Choice()
    usual = ((kind, _allowed(choice, kind, is_listing=True)) for kind in choice.kinds())
    kinds = _by_speed(dict(usual), choice, choice.timer(), []) if is_timed else dict(usual)
    found = [device for devices in (*kinds.values(), _probe("reference", ())) for device in devices]
    hardware = [device for device, _ in _try_each([one for one in found if not one.is_software], threads=1)]
    return hardware + [device for device in found if device.is_software]


def open_backend(choice: Choice) -> tuple[Backend, list[Device]]:
    """The best backend that works, and the better devices that were passed over."""
    (backend,), passed_over = open_backends(choice, most=1)
    return backend, passed_over


def open_backends(choice: Choice, most: int = 256) -> tuple[list[Backend], list[Device]]:
    """As `open_backend`, but with every GPU that the best backend can drive."""
    opened: list[Backend] = []
    passed_over: list[Device] = []
    slower: list[Device] = []
    for name, devices in _ranked(choice, slower):
        for device, backend in _try_each(devices, choice.threads):
            if backend is None:
                passed_over.append(device)
                continue
            opened.append(backend)
            if len(opened) == most or name == "cpu":
                break
        if opened:
            return opened, passed_over + [one for one in slower if backend_kind(one.backend) != name]
    reason = "; ".join(dict.fromkeys(device.problem for device in passed_over))
    wanted = f"the backend {choice.pin} is pinned but cannot be used" if choice.pin else "no backend can be used"
    raise BackendError(f"{wanted} ({reason or 'it was not built here'}): see `layerline devices` and choose another")


def _ranked(choice: Choice, slower: list[Device]) -> Iterator[tuple[str, list[Device]]]:
    """Each kind with its devices, best first. Lazy, so that nothing is probed or timed once the choice is certain."""
    kinds, timed = choice.kinds(), choice.timer()
    while kinds and choice.decides(kinds[0]):
        kind = kinds.pop(0)
        yield kind, [_tuned(device, timed) for device in _allowed(choice, kind)]
    yield from _by_speed({kind: _allowed(choice, kind) for kind in kinds}, choice, timed, slower).items()


def _by_speed(
    kinds: Mapping[str, list[Device]], choice: Choice, timed: Timer, slower: list[Device]
) -> dict[str, list[Device]]:
    """Devices that lose their place join `slower`."""
    kinds = {kind: [_tuned(device, timed) for device in devices] for kind, devices in kinds.items()}
    rivals = {kind: usable for kind, devices in kinds.items() if (usable := _contenders(devices))}
    if len(rivals) < 2 or choice.decides(next(iter(rivals))):
        return kinds
    costs: dict[str, float | None] = {}
    for kind in rivals:
        if kind not in _HOST_KINDS:
            kinds[kind] = [_ruled_out(device, timed) for device in kinds[kind]]
        if usable := _contenders(kinds[kind]):
            costs[kind] = backend_cost(usable, timed)
    ranked = fastest_first(costs)
    for kind in list(costs)[: list(costs).index(ranked[0])] if ranked else ():
        problem = f"{ranked[0]} is faster here than {kind}: to use {kind} all the same, pin or prefer it"
        slower += (replace(device, problem=problem) for device in _contenders(kinds[kind]))
    usual, order = list(kinds), []
    for kind in ranked:  # an unusable kind stays ahead of the worse ones, so that its reason is told
        order += (*(earlier for earlier in usual[: usual.index(kind)] if earlier not in costs), kind)
    return {kind: kinds[kind] for kind in order + usual}


def _contenders(devices: Sequence[Device]) -> list[Device]:
    """Of a processor's instruction sets, only the best."""
    usable = [device for device in devices if device.usable and not device.is_software]
    return [device for device in usable if device.backend == usable[0].backend]


def _tuned(device: Device, timed: Timer) -> Device:
    has_choice = device.usable and device.fast_paths and not device.is_software
    return with_fastest_paths(device, timed) if has_choice else device


def _ruled_out(device: Device, timed: Timer) -> Device:
    outcome = timed(device) if _contenders([device]) else None
    return replace(device, problem=outcome) if isinstance(outcome, str) else device


def _allowed(choice: Choice, kind: str, is_listing: bool = False) -> list[Device]:
    """The kind's devices. Those that the choice excludes have that as their problem."""
    wanted = [name for name in choice.candidates() if backend_kind(name) == kind]
    names = [name for name in wanted if name not in members(*choice.forbid)]
    if not names:
        return [Device(wanted[0], 0, "", 0, "the policy forbids it")]
    found, allowed = _probe(kind, names), []
    has_hardware = any(not device.is_software for device in found)
    for device in (device for name in names for device in found if device.backend == name):
        is_pinned = choice.pin and (choice.device == device.index or not has_hardware)
        if device.is_software and not (is_pinned or is_listing):
            if not has_hardware:
                allowed.append(Device(device.backend, 0, "", 0, f"{device.name} is software, which only a pin chooses"))
        elif device.usable and choice.device not in (None, device.index) and kind not in _HOST_KINDS:
            allowed.append(replace(device, problem=f"device {choice.device} was asked for, and this is {device.index}"))
        else:
            allowed.append(device)
    return allowed


def _try_each(devices: Sequence[Device], threads: int | None) -> Iterator[tuple[Device, Backend | None]]:
    """Lazy, so that nothing worse than the chosen backend is opened."""
    for device in devices:
        backend = None
        if device.usable:
            try:
                backend = _open(device, threads or default_threads())
            except BackendError as error:
                device = replace(device, problem=str(error))
        yield backend.device if backend else device, backend


def run_trial(fields: Mapping[str, Any], threads: int) -> Outcome:
    """What `timings.py` calls in a child process."""
    try:
        backend = _open(Device.of(fields), threads)
    except BackendError:
        return None
    try:
        return time_backend(backend) if backend.device.memory >= NEEDED_BYTES else None
    except BackendError as error:
        return f"failed ({error})"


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
    from .webgpu import adapters

    if kind not in ("vulkan", adapters.BACKEND_NAME):
        return [Device(kind, 0, "", 0, "it is only for macOS" if kind == "metal" else "on macOS it is called metal")]
    if (kind == "vulkan" or adapters.NATIVE_API == "Vulkan") and not loader.is_installed():
        return [Device(kind, 0, "", 0, loader.MISSING_LOADER)]
    return probe_isolated(f"{__package__}.{'vulkan' if kind == 'vulkan' else 'webgpu'}.probe", names)


def _open(device: Device, threads: int) -> Backend:
    kind = backend_kind(device.backend)
    if kind == "reference":
        from .reference.backend import ReferenceBackend

        return ReferenceBackend(device)
    if kind in ("webgpu", "metal"):
        from .webgpu.backend import open_webgpu
        from .webgpu.native import NativeGpu

        return open_webgpu(device, NativeGpu(device))
    if kind == "vulkan":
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
