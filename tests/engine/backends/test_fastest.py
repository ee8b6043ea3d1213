"""Backends and fast paths are chosen by their timings, which are taken once, in a child process."""

import json
import os
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest
from layerline.engine.backends import detect, timings
from layerline.engine.backends.device import Device
from layerline.engine.backends.isolated import ChildError
from layerline.engine.backends.trial import Timing, time_backend
from layerline.engine.errors import BackendError

from support.numbers import CPU_BACKENDS, backend, needs_cuda

GIB = 1 << 30
PATHS = "subgroups", "integer_dot", "cooperative_matrices"
CPU = Device("avx2", 0, "Core i5", 16 * GIB)
CRASH = ChildError("crashed (exit code -11)")


def gpu(backend, name, index=0, **fields):
    return Device(backend, index, name, 24 * GIB, driver="1.0", **fields)


class Machine:
    """`costs` has the seconds of each (backend, device's name), or a function of the paths that are used."""

    def __init__(self, folder):
        self.folder, self.devices, self.costs, self.trials = folder, [], {}, []
        self.add(CPU, 100)

    def add(self, device, cost):
        self.devices.append(device)
        self.costs[device.backend, device.name] = cost

    def probe(self, kind, names):
        return [device for device in self.devices if device.backend in names]

    def trial(self, function, arguments, patience):
        self.trials.append(device := Device.of(arguments[0]))
        cost = self.costs[device.backend, device.name]
        cost = cost(set(device.fast_paths) - set(device.left_out)) if callable(cost) else cost
        if isinstance(cost, ChildError):
            raise cost
        return cost and [cost / 100, cost / 1000]

    def choose(self, **settings):
        opened, self.passed_over = detect.open_backends(detect.Choice(cache_dir=self.folder, **settings))
        return opened[0].device


@pytest.fixture
def machine(tmp_path, monkeypatch):
    made = Machine(tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("LAYERLINE_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(detect, "_probe", made.probe)
    monkeypatch.setattr(detect, "_open", lambda device, threads: SimpleNamespace(device=device))
    monkeypatch.setattr(timings, "call_isolated", made.trial)
    return made


@pytest.fixture
def p40(machine):
    machine.add(gpu("cuda12", "Tesla P40"), 40), machine.add(gpu("vulkan", "Tesla P40"), 4)
    return machine


@pytest.mark.parametrize(
    ("cuda", "vulkan", "chosen"),
    [
        (1, 2, "cuda13"),
        (1.1, 1, "cuda13"),
        (40, 4, "vulkan"),
        (500, 300, "avx2"),
        (CRASH, 4, "vulkan"),
        (40, CRASH, "cuda13"),
        (CRASH, CRASH, "avx2"),
        (None, 4, "cuda13"),
        (40, None, "cuda13"),
    ],
    ids=str,
)
def test_the_fastest_backend_that_survives_is_taken(machine, cuda, vulkan, chosen):
    machine.add(gpu("cuda13", "GeForce"), cuda), machine.add(gpu("vulkan", "GeForce"), vulkan)
    assert machine.choose().backend == chosen
    assert next(device for device in detect.list_devices(is_timed=True) if device.usable).backend == chosen


def test_a_slower_backend_says_so_and_is_still_there_if_the_faster_does_not_open(p40, monkeypatch):
    assert p40.choose().backend == "vulkan"
    assert [device.problem for device in p40.passed_over] == [
        "vulkan is faster here than cuda: to use cuda all the same, pin or prefer it"
    ]

    def open_unless_vulkan(device, threads):
        if device.backend == "vulkan":
            raise BackendError("it is full")
        return SimpleNamespace(device=device)

    monkeypatch.setattr(detect, "_open", open_unless_vulkan)
    assert p40.choose().backend == "cuda12"
    assert [device.problem for device in p40.passed_over] == ["it is full"]


@pytest.mark.parametrize("settings", [{"pin": "cuda"}, {"prefer": ["metal", "cuda"]}, {"device": 0}, {}], ids=str)
def test_nothing_is_timed_where_the_user_has_decided(p40, monkeypatch, settings):
    if not settings:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")  # Vulkan would also take the GPUs that this hides
    assert (p40.choose(**settings).backend, p40.trials) == ("cuda12", [])


def test_what_is_not_preferred_is_timed_and_what_is_forbidden_is_not(p40):
    assert p40.choose(forbid=["vulkan"]).backend == "cuda12"
    assert {device.backend for device in p40.trials} == {"cuda12", "avx2"}
    assert p40.choose(prefer=["metal"]).backend == "vulkan"


def test_an_unusable_backend_is_mentioned_only_if_a_worse_one_is_chosen(machine):
    machine.add(gpu("cuda13", "GeForce"), 1), machine.add(gpu("vulkan", "GeForce", problem="too old"), 1)
    assert (machine.choose().backend, machine.passed_over) == ("cuda13", [])
    machine.devices[1] = replace(machine.devices[1], driver="crashes")
    machine.costs["cuda13", "GeForce"] = CRASH
    assert machine.choose() == CPU
    assert [device.problem[:18] for device in machine.passed_over] == ["its driver crashed", "too old"]


def test_a_machine_with_no_gpu_times_nothing(machine):
    machine.add(gpu("vulkan", "llvmpipe", is_software=True, fast_paths=PATHS), 0.001)
    machine.add(replace(CPU, backend="generic"), 1)
    assert machine.choose() == CPU
    assert machine.choose(pin="vulkan").left_out == ()
    assert (machine.trials, list(machine.folder.iterdir())) == ([], [])


def test_every_card_counts_but_not_an_integrated_gpu_beside_one(p40):
    p40.add(gpu("vulkan", "UHD 630", 1, uses_host_memory=True), 400)
    assert p40.choose().backend == "vulkan"
    p40.add(gpu("cuda12", "RTX 3090", 1), 1), p40.add(gpu("vulkan", "RTX 3090", 2), 2)
    assert p40.choose().backend == "vulkan"


@pytest.mark.parametrize(
    ("cost", "left_out"),
    [
        (lambda used: 8 / 2 ** len(used), ()),
        (lambda used: 8 + 0.1 * len(used), ()),
        (lambda used: 8 if "cooperative_matrices" in used else 4, PATHS[2:]),
        (lambda used: CRASH if "cooperative_matrices" in used else 4, PATHS[2:]),
        (lambda used: CRASH if used - {"integer_dot"} else 4, PATHS[::2]),
        (lambda used: 4 if "integer_dot" in used else CRASH, ()),
        (lambda used: None, ()),
    ],
    ids=["faster", "noise", "emulated", "one crashes", "two crash", "the plain one crashes", "the GPU is full"],
)
@pytest.mark.parametrize("pin", [None, "vulkan"])
def test_a_fast_path_that_is_slower_or_crashes_is_left_out(machine, pin, cost, left_out):
    machine.add(gpu("vulkan", "Radeon RX 6800", fast_paths=PATHS), cost)
    chosen = machine.choose(pin=pin)
    assert (chosen.backend, chosen.left_out) == ("vulkan", left_out)
    assert len([device for device in machine.trials if device != CPU]) <= 1 + len(PATHS)


def test_a_pinned_device_that_always_crashes_is_an_error_with_the_remedy(machine):
    machine.add(gpu("vulkan", "Radeon", fast_paths=PATHS), CRASH)
    with pytest.raises(BackendError, match=r"crashed .* when timed: update it, or delete .*timings-v1"):
        machine.choose(pin="vulkan")


def test_timings_are_kept_until_the_driver_or_our_version_changes(p40, monkeypatch):
    def timed_again():
        p40.trials.clear()
        assert p40.choose().backend == "vulkan"
        return sorted(device.backend for device in p40.trials)

    p40.costs["cuda12", "Tesla P40"] = None  # an ordinary error is not kept
    p40.choose()
    p40.costs["cuda12", "Tesla P40"] = CRASH
    assert timed_again() == ["cuda12"]
    p40.devices = [replace(device, memory=GIB) for device in p40.devices]
    assert timed_again() == []
    p40.devices[-1] = replace(p40.devices[-1], driver="1.1")
    assert timed_again() == ["vulkan"]
    for damage in "{", "[]", "7", '{"prefill": 0, "decode": 1}':
        for path in p40.folder.glob("timings-v1/*.json"):
            path.write_text(damage)
        assert timed_again() == ["avx2", "cuda12", "vulkan"]
    monkeypatch.setattr(timings.metadata, "distributions", lambda name: [SimpleNamespace(version="99")])
    assert timed_again() == ["avx2", "cuda12", "vulkan"]


def test_a_cache_that_cannot_be_written_changes_no_choice(p40):
    (p40.folder / "timings-v1").touch()
    assert p40.choose().backend == "vulkan"


def test_a_real_child_times_a_backend_or_reports_an_ordinary_error(tmp_path):
    timed = timings.Timings(tmp_path, threads=1).of
    timing = timed(replace(CPU, backend=CPU_BACKENDS[0]))
    (path,) = tmp_path.glob("timings-v1/*.json")
    assert isinstance(timing, Timing) and min(timing) > 0
    assert json.loads(path.read_text()).items() >= {"backend": CPU_BACKENDS[0], **timing._asdict()}.items()
    assert timed(gpu("vulkan", "gone", index=99)) is None


@pytest.mark.parametrize(
    ("body", "patience", "phrase"), [("os.kill(os.getpid(), 9)", 60, "crashed"), ("time.sleep(600)", 0.5, "hung")]
)
def test_a_real_child_that_crashes_or_hangs_gives_the_reason(tmp_path, monkeypatch, body, patience, phrase):
    (tmp_path / "bad_driver.py").write_text(f"import os, time\ndef trial(*arguments): {body}")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(timings, "_TRIAL", "bad_driver:trial")
    monkeypatch.setattr(timings, "_PATIENCE_SECONDS", patience)
    assert f"its driver {phrase}" in timings.Timings(tmp_path, 1).of(gpu("vulkan", "Radeon"))


def test_a_device_that_is_lost_in_its_trial_is_ruled_out_but_not_one_that_is_full(monkeypatch):
    def lose(*arguments):
        raise BackendError("the device was lost")

    monkeypatch.setattr(detect, "time_backend", lose)
    fields = asdict(replace(CPU, backend=CPU_BACKENDS[0]))
    assert detect.run_trial(fields, 1) == "failed (the device was lost)"
    assert detect.run_trial(fields | {"memory": 1 << 20}, 1) is None


@needs_cuda
def test_the_trial_runs_on_cuda():
    assert min(time_backend(backend("cuda"), width=256)) > 0
