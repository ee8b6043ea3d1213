import math
import os
import subprocess
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
from layerline.engine.backends import cgroups, detect, host
from layerline.engine.backends.cpu.backend import CpuExecutable
from layerline.engine.backends.device import Device
from layerline.engine.backends.isolated import probe_isolated
from layerline.engine.backends.names import members
from layerline.engine.errors import BackendError

from support.numbers import CPU_BACKENDS


def test_a_forbidden_backend_is_never_probed(monkeypatch):
    monkeypatch.setattr("layerline.engine.backends.cuda.driver.is_installed", lambda: pytest.fail("probed"))
    opened, passed_over = detect.open_backend(
        detect.Choice(forbid=["cuda", "vulkan", "metal", "webgpu", *members("cpu")[:-1]])
    )
    assert opened.device.backend == "generic"
    assert (passed_over[0].backend, passed_over[0].problem) == ("cuda13", "the policy forbids it")
    with pytest.raises(BackendError, match="forbids"):
        detect.open_backend(detect.Choice(pin="cuda", forbid=["cuda"]))


def test_a_driver_that_crashes_is_passed_over(tmp_path, monkeypatch):
    (tmp_path / "bad_driver.py").write_text("import os, signal\ndef probe(names): os.kill(os.getpid(), signal.SIGKILL)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    (device,) = probe_isolated("bad_driver", ["cuda13"])
    assert "its driver crashed" in device.problem


@pytest.mark.skipif(len(CPU_BACKENDS) < 2, reason="needs a second instruction set to fall back on")
def test_a_backend_that_computes_wrongly_is_named_and_left_out(monkeypatch):
    run, errors = CpuExecutable.run, iter([1.1])  # only the first backend's first step is off
    monkeypatch.setattr(CpuExecutable, "run", lambda *arguments: run(*arguments) * next(errors, 1))
    opened, passed_over = detect.open_backend(detect.Choice(pin="cpu"))
    assert opened.device.backend == CPU_BACKENDS[1]
    assert f"{CPU_BACKENDS[0]} failed its numeric self-test" in passed_over[-1].problem


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/a/b",
            {
                "a/memory.max": "1000",
                "a/memory.stat": "anon 200\nfile 700",
                "a/b/memory.max": "max",
                "a/b/cpu.max": "150000 100000",
            },
        ),
        (
            "4:memory:/elsewhere\n2:cpu,cpuacct:/",
            {
                "memory/memory.limit_in_bytes": "1000",
                "memory/memory.stat": "total_rss 200",
                "cpu,cpuacct/cpu.cfs_quota_us": "150000",
                "cpu,cpuacct/cpu.cfs_period_us": "100000",
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_cgroup_limits_bound_memory_and_threads(tmp_path, monkeypatch, membership, files):
    monkeypatch.setattr(cgroups, "_PROC", tmp_path / "membership")
    monkeypatch.setattr(cgroups, "_ROOT", tmp_path)
    assert cgroups.memory_left() == cgroups.cpu_quota() == math.inf
    for name, text in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (host.available_memory(), host.default_threads()) == (680, 1)


def test_every_gpu_that_works_is_opened_unless_one_is_asked_for(monkeypatch):
    gpus = [Device("cuda13", index, f"GPU {index}", 1 << 30, "broken" * (index == 1)) for index in range(3)]
    monkeypatch.setattr(detect, "_probe", lambda family, names: gpus * (family == "cuda"))
    monkeypatch.setattr(detect, "_open", lambda device, threads: SimpleNamespace(device=device))
    opened, passed_over = detect.open_backends(detect.Choice())
    assert ([backend.device.index for backend in opened], passed_over) == ([0, 2], [gpus[1]])
    assert [backend.device.index for backend in detect.open_backends(detect.Choice(device=2))[0]] == [2]


SOFTWARE = Device("vulkan", 1, "llvmpipe", 1 << 30, is_software=True)
RADEON = Device("vulkan", 0, "Radeon", 1 << 30)


@pytest.fixture
def vulkan_devices(monkeypatch):
    """The list that the probe finds, on a host with no other GPU."""
    by_family = {"vulkan": [], "cpu": detect._probe("cpu", [])}
    monkeypatch.setattr(detect, "_probe", lambda family, names: by_family.get(family, []))
    monkeypatch.setattr(detect.Choice, "timer", lambda choice: lambda device: None)
    monkeypatch.setattr(detect, "_open", lambda device, threads: SimpleNamespace(device=device))
    return by_family["vulkan"]


def chosen(**settings):
    return [backend.device.name for backend in detect.open_backends(detect.Choice(**settings))[0]]


def test_only_a_pin_chooses_a_software_device(vulkan_devices):
    vulkan_devices.append(SOFTWARE)
    assert chosen() == chosen(prefer=["vulkan"]) == chosen(device=1) == [host.processor_name()]
    assert chosen(pin="vulkan") == ["llvmpipe"]
    assert "llvmpipe is software" in detect.open_backend(detect.Choice())[1][0].problem
    assert detect.list_devices()[-1] == SOFTWARE


def test_a_software_device_never_stands_in_for_a_gpu(vulkan_devices):
    vulkan_devices += [RADEON, SOFTWARE]
    assert chosen() == chosen(pin="vulkan") == ["Radeon"]
    assert chosen(pin="vulkan", device=1) == ["llvmpipe"]
    vulkan_devices[0] = replace(RADEON, problem="its driver lacks Vulkan 1.2")
    with pytest.raises(BackendError, match="its driver lacks"):
        chosen(pin="vulkan")


def test_metal_is_webgpu_on_macos_and_nowhere_else():
    script = """if True:
        import sys
        from layerline.engine.backends import detect
        sys.platform = sys.argv[1]
        detect.probe_isolated = lambda module, names: [detect.Device(names[0], 0, "", 0, module)]
        print(*(detect._probe(name, [name])[0].problem for name in sys.argv[2:]), sep="\\n")"""

    def problems(*arguments):
        return subprocess.check_output([sys.executable, "-P", "-c", script, *arguments], text=True).splitlines()

    assert "only for macOS" in problems("linux", "metal")[0]
    if sys.platform != "darwin":
        vulkan, metal, webgpu = problems("darwin", "vulkan", "metal", "webgpu")
        assert "brew install molten-vk" in vulkan
        assert metal.endswith(".webgpu.probe")
        assert "called metal" in webgpu
