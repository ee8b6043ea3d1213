"""Checks of this machine: its software, drivers, backends and folders."""

import os
import platform
import re
import shutil
import subprocess
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path

import psutil

from ....engine.backends.cuda import driver as nvidia
from ....engine.backends.detect import list_devices
from ....engine.backends.host import available_memory, default_threads, processor_name
from ....engine.backends.names import backend_kind
from ....engine.backends.vulkan import loader as vulkan
from ....engine.units import format_size
from ....proto import PROTOCOL
from .report import Check

_LIBRARIES = ("grpcio", "protobuf", "numpy", "gguf", "tokenizers", "llguidance", "huggingface-hub", "vulkan", "wgpu")
_EXTRAS = ("cupy-cuda12x", "cupy-cuda13x", "zeroconf", "ray")
_SHOWN_VARIABLES = (
    *("CUDA_VISIBLE_DEVICES", "VK_DRIVER_FILES", "VK_ICD_FILENAMES", "VULKAN_TUNING", "WEBGPU_TUNING"),
    *("LAYERLINE_BACKEND", "LAYERLINE_DEVICE", "LAYERLINE_MEMORY", "LAYERLINE_THREADS"),
)
_TOOL_SECONDS = 15
_LITTLE_DISK = 2 << 30


def check_system() -> Iterator[Check]:
    yield Check("info", "Layerline", f"{metadata.version('layerline')}, protocol {PROTOCOL}")
    yield Check("info", "Python", f"{platform.python_version()} on {platform.platform()}")
    yield Check("info", "Processor", f"{processor_name()}, {default_threads()} usable cores")
    memory = (
        f"{format_size(psutil.virtual_memory().total)}, of which a worker may take {format_size(available_memory())}"
    )
    yield Check("info", "Memory", memory)
    found = (f"{name} {package.version}" for name in _LIBRARIES + _EXTRAS for package in _installed(name))
    yield Check("info", "Libraries", ", ".join(found))
    settings = [
        f"{name}={value}" if name in _SHOWN_VARIABLES else f"{name} is set"
        for name, value in sorted(os.environ.items())
        if name in _SHOWN_VARIABLES or name.startswith(("LAYERLINE_", "HF_"))
    ]
    yield Check("info", "Environment", ", ".join(settings) or "no settings")


def check_drivers() -> Iterator[Check]:
    if not nvidia.is_installed():
        yield Check("info", "NVIDIA", "no driver")
    else:
        yield _ask_tool("NVIDIA", r".+", "nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader")
    if not vulkan.is_installed():
        yield Check("info", "Vulkan", vulkan.MISSING_LOADER)
    else:
        yield _ask_tool("Vulkan", r"(?:deviceName|driverInfo)\s*= (.+)", "vulkaninfo", "--summary")


def check_backends() -> Iterator[Check]:
    """Listing a device runs its numeric self-test."""
    devices = list_devices(is_timed=True)
    chosen = next((d for d in devices if d.usable and not d.is_software and d.backend != "reference"), None)
    for device in (device for device in devices if device.backend != "reference"):
        name = f"{device.backend} ({device.name})" if device.name else device.backend
        if device.problem:
            is_expected = not device.name or (backend_kind(device.backend) == "cpu" and "lacks" in device.problem)
            yield Check("info" if is_expected else "warning", name, device.problem)
        elif device.is_software:
            yield Check("info", name, "it is software, which only a pin chooses")
        else:
            role = ", and is the one that a worker takes by default" * (device is chosen)
            yield Check("ok", name, f"{format_size(device.memory)}; it passes its self-test{role}")
    if chosen is None:
        yield Check("failed", "Backends", "none works: mend one of the above")


def check_folder(name: str, folder: Path, flag: str, wants_room: bool) -> Check:
    existing = next(path for path in (folder.absolute(), *folder.absolute().parents) if os.path.exists(path))
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        return Check("failed", name, f"{folder} cannot be written to: set {flag}")
    free = shutil.disk_usage(existing).free
    if wants_room and free < _LITTLE_DISK:
        return Check("warning", name, f"{folder} has only {format_size(free)} free: make room, or set {flag}")
    return Check("ok", name, f"{folder}, with {format_size(free)} free")


def _installed(name: str) -> list[metadata.Distribution]:
    return list(metadata.distributions(name=name))[:1]


def _ask_tool(driver: str, pattern: str, *command: str) -> Check:
    if not shutil.which(command[0]):
        return Check("info", driver, f"installed; {command[0]} would tell its version, but is missing")
    try:
        result = subprocess.run(command, capture_output=True, errors="replace", timeout=_TOOL_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return Check("warning", driver, f"{command[0]} gave no answer: install the driver again, or reboot")
    if result.returncode:
        return Check("warning", driver, f"{command[0]} failed: {(result.stdout + result.stderr)[-300:]}")
    return Check("ok", driver, "; ".join(re.findall(pattern, result.stdout)))
