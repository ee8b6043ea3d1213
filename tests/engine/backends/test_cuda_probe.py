"""The probe names what an NVIDIA host lacks, and needs no CuPy for that."""

import os
import subprocess
import sys

import psutil
import pytest
from layerline.engine.backends.isolated import probe_isolated

probe = pytest.importorskip("layerline.engine.backends.cuda.probe")

# The few functions of libcuda that the probe calls, for one card.
DRIVER = r"""
#include <string.h>
static int init(unsigned flags) { return STATUS; }
static int version(int *out) { *out = VERSION; return 0; }
static int count(int *out) { *out = 1; return 0; }
static int get(int *out, int index) { *out = index; return 0; }
static int name(char *out, int size, int device) { strcpy(out, "Some GPU"); return 0; }
static int memory(size_t *out, int device) { *out = 24ull << 30; return 0; }
static int uuid(char *out, int device) { memset(out, 0xab, 16); out[0] = 0; return 0; }
static int attribute(int *out, int which, int device) { *out = which == 75 ? 9 : which == 18 && INTEGRATED; return 0; }
static int describe(int status, const char **out) { *out = "no CUDA-capable device is detected"; return 0; }
#if VERSION >= 12000
int cuGetProcAddress_v2(const char *symbol, void **out, int version_, unsigned long long flags, int *status) {
    struct { const char *symbol; void *function; } known[] = {
        {"cuInit", init}, {"cuDriverGetVersion", version}, {"cuDeviceGetCount", count}, {"cuDeviceGet", get},
        {"cuDeviceGetName", name}, {"cuDeviceTotalMem", memory}, {"cuDeviceGetAttribute", attribute},
        {"cuGetErrorString", describe}, {"cuDeviceGetUuid", uuid}};
    *out = 0;
    for (int i = 0; i < 9; i++) if (!strcmp(symbol, known[i].symbol) && version_ <= VERSION) *out = known[i].function;
    return *out ? 0 : 500;
}
#endif
"""
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="builds a libcuda.so")


def probed(folder, monkeypatch, **defines):
    build = ["cc", "-shared", "-fPIC", *(f"-D{name}={value}" for name, value in defines.items())]
    subprocess.run([*build, "-xc", "-", "-o", "libcuda.so.1"], input=DRIVER, text=True, cwd=folder, check=True)
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder), prepend=os.pathsep)
    (device,) = probe_isolated(probe.__name__, ["cuda13", "cuda12"])
    return device


@pytest.mark.parametrize(
    ("driver", "capability", "installed", "version", "phrase"),
    [
        (13, (9, 0), [], 13, 'pip install "cupy-cuda13x[ctk]'),
        (12, (8, 6), [], 12, 'pip install "cupy-cuda12x[ctk]'),
        (13, (6, 1), [], 12, 'pip install "cupy-cuda12x[ctk]'),
        (12, (8, 6), [13], 12, "pip uninstall -y cupy-cuda13x"),
        (11, (8, 6), [12], 12, "update it"),
        (13, (5, 2), [12], 12, "too old"),
        (13, (9, 0), [12], 12, None),
    ],
)
def test_an_nvidia_host_is_told_what_to_install(driver, capability, installed, version, phrase):
    chosen, problem = probe.choose_version([13, 12], driver, capability, installed)
    assert chosen == version
    assert phrase in problem if phrase else not problem


@needs_linux
@pytest.mark.skipif(bool(probe._installed_cupy()), reason="CuPy is installed")
@pytest.mark.parametrize(
    ("driver", "status", "cupy", "name", "phrase"),
    [
        (13000, 0, None, "Some GPU", 'CuPy is missing: run {pip} install "cupy-cuda13x'),
        (12040, 0, None, "Some GPU", 'install "cupy-cuda12x[ctk]>=14,<15"'),
        (13000, 0, 13, "Some GPU", ""),
        (13000, 0, 12, "Some GPU", ""),
        (13000, 100, None, "", "the NVIDIA driver reports: no CUDA-capable device"),
        (11080, 0, None, "", "older than CUDA 12: update it"),
    ],
)
def test_the_driver_is_asked_without_cupy(tmp_path, monkeypatch, driver, status, cupy, name, phrase):
    if cupy:
        (tmp_path / f"cupy_cuda{cupy}x-14.0.dist-info").mkdir()
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    device = probed(tmp_path, monkeypatch, VERSION=driver, STATUS=status, INTEGRATED=0)
    assert not name or device.memory_pool == "GPU 00" + "ab" * 15  # whatever its index is here
    assert (device.name, device.memory) == (name, 24 << 30 if name else 0)
    assert phrase.format(pip=f"{sys.executable} -m pip") in device.problem if phrase else not device.problem


@needs_linux
def test_the_memory_of_an_integrated_gpu_such_as_a_dgx_sparks_is_the_hosts(tmp_path, monkeypatch):
    device = probed(tmp_path, monkeypatch, VERSION=13000, STATUS=0, INTEGRATED=1)
    assert (device.memory_pool, device.driver[:9]) == ("host", "CUDA 13.0")
    assert 0 < device.memory < psutil.virtual_memory().total and device.memory != 24 << 30
