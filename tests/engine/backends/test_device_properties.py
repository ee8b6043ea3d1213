"""What is made of the properties that drivers report."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from layerline.engine.backends import carve_out
from layerline.engine.backends.vulkan.fragments import Fragment, usable_fragments
from layerline.engine.backends.vulkan.heaps import Heap, free_memory, model_heaps

from support.numbers import backend, needs_cuda

GIB, MIB = 1 << 30, 1 << 20
AMD, INTEL, STRIX_HALO = 0x1002, 0x8086, 0x1586

# From users' `vulkaninfo`: a Vega 8 with a GTT of 82,000 MiB under RADV, and an RX 580.
VEGA_8 = [Heap(0, 29376905216, False, 29367087104), Heap(1, 58753810432, True, 58734174208)]
RX_580 = [
    Heap(0, 8321499136, True, 8310034432),
    Heap(1, 4133625856, False, 4124254208),
    Heap(2, 256 * MIB, True, 256970752),
]


def as_radv_divides(reserved, shared):
    """Two thirds of the sum are called the device's, whatever is reserved."""
    third = int((reserved + shared) * GIB / 3)
    return [Heap(0, third, False, third), Heap(1, 2 * third, True, 2 * third)]


@pytest.fixture
def offered(tmp_path, monkeypatch):
    """(GiB, whether they are a pool apart from the host's), of an integrated GPU. The host has 90% of its RAM free."""

    def offer(heaps, host, reserved, vendor=AMD, is_windows=False):
        memory = SimpleNamespace(total=int(host * GIB), available=int(0.9 * host * GIB))
        monkeypatch.setattr("psutil.virtual_memory", lambda: memory)
        monkeypatch.setattr("layerline.engine.backends.cgroups.memory_left", lambda: memory.total)
        monkeypatch.setattr(carve_out, "_installed_memory", lambda: int((host + reserved) * GIB) * is_windows)
        monkeypatch.setattr(carve_out, "_CARDS", tmp_path)
        cards = [(0x744C, 24 * GIB), (STRIX_HALO, int(reserved * GIB))]  # the first is a discrete card
        for number, (device, size) in enumerate([] if is_windows else cards):
            (card := tmp_path / f"card{number}" / "device").mkdir(parents=True)
            files = {"vendor": hex(vendor), "device": hex(device), "mem_info_vram_total": size}
            for name, text in {**files, "mem_info_vram_used": min(size, GIB)}.items():
                (card / name).write_text(f"{text}\n")
        found = carve_out.find_carve_out(vendor, STRIX_HALO)
        return round(free_memory(model_heaps(heaps, is_unified=True), found) / GIB), found.is_own_pool

    return offer


@pytest.mark.parametrize(
    ("heaps", "host", "reserved", "expected"),
    [
        (as_radv_divides(96, 15.5), 31, 96, (95, True)),
        (as_radv_divides(96, 105), 31, 96, (95, True)),
        (as_radv_divides(64, 31), 62, 64, (63, True)),
        (as_radv_divides(32, 47), 94, 32, (79, False)),
        (as_radv_divides(16, 105), 110, 16, (99, False)),
        (as_radv_divides(0.5, 105), 125, 0.5, (96, False)),
        (VEGA_8, 92, 2, (71, False)),
        (VEGA_8, 125, 2, (82, False)),
    ],
    ids=[
        "96 GB",
        "more GTT than RAM",
        "half",
        "a quarter",
        "and free RAM",
        "next to none",
        "Vega 8",
        "both heaps whole",
    ],
)
def test_an_integrated_gpu_offers_what_is_reserved_for_it_in_all_its_heaps(offered, heaps, host, reserved, expected):
    assert offered(heaps, host, reserved) == expected


def test_on_windows_the_reserved_memory_is_what_the_system_does_not_see(offered):
    heaps = [Heap(0, 32 * GIB, True, 32641751040), Heap(1, 64 * GIB, True, 65283502080)]
    assert offered(heaps, 32, 96, is_windows=True) == (86, True)


def test_with_nothing_reserved_a_gpu_offers_no_more_than_the_host_has_free(offered):
    assert offered([Heap(0, 30 * GIB, True, 27 * GIB)], 31, 0, vendor=INTEL) == (24, False)


def test_the_devices_own_heaps_are_filled_first_and_a_card_uses_only_its_largest():
    assert [heap.number for heap in model_heaps(VEGA_8, is_unified=True)] == [1, 0]
    assert free_memory(model_heaps(RX_580, is_unified=False), None) == 8310034432


def test_a_budget_that_is_missing_or_exceeds_its_heap_is_not_trusted():
    assert [Heap(0, 1000, True, budget).free for budget in (None, 5000, 600)] == [800, 1000, 600]


@needs_cuda
def test_cuda_on_a_dgx_spark_offers_what_the_host_has_available(monkeypatch):
    usual = backend("cuda")
    monkeypatch.setattr("layerline.engine.backends.cuda.backend.available_memory", lambda: 1000 * GIB)
    assert 999 * GIB < type(usual)(replace(usual.device, uses_host_memory=True)).device.memory < 1000 * GIB


AMD_WINDOWS, AMDVLK, RADV, NVIDIA, ANV = 1, 2, 3, 4, 6


@pytest.mark.parametrize(
    ("shapes", "driver", "has_mixed_dot", "chosen"),
    [
        ([(16, 8, 8), (16, 16, 16), (16, 8, 16)], NVIDIA, True, [(16, 16, 16)]),
        ([(16, 16, 16)], AMD_WINDOWS, False, []),
        ([(16, 16, 16)], AMDVLK, False, []),
        ([(16, 16, 16)], AMD_WINDOWS, True, [(16, 16, 16)]),
        ([(16, 16, 16)], RADV, False, [(16, 16, 16)]),
        ([(8, 8, 16)], ANV, True, [(8, 8, 16)]),
        ([(8, 16, 16)], ANV, True, [(8, 16, 16)]),
        ([(64, 64, 16), (4, 8, 8)], 0, True, []),
    ],
    ids=["RTX", "RDNA 2 on Windows", "and with AMDVLK", "RDNA 3", "RADV", "Arc A", "Arc B", "shapes that do not fit"],
)
def test_cooperative_matrices_are_used_where_they_are_real(shapes, driver, has_mixed_dot, chosen):
    assert usable_fragments([Fragment(*shape) for shape in shapes], driver, has_mixed_dot)[:1] == chosen
