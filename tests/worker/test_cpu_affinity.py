import os
import sys
import threading
from types import SimpleNamespace

import pytest
from layerline.worker.execution import cpu_affinity
from layerline.worker.execution.cpu_affinity import CpuAffinity
from layerline.worker.execution.step_loop import may_pin_threads

pytestmark = pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="needs two cores")


@pytest.fixture
def world(monkeypatch):
    """A clock of the test's own, a thread like gRPC's, and a affinity."""
    clock, done = SimpleNamespace(wall=1.0, used=0.0), threading.Event()
    monkeypatch.setattr(
        cpu_affinity, "time", SimpleNamespace(monotonic=lambda: clock.wall, process_time=lambda: clock.used)
    )
    monkeypatch.setattr(cpu_affinity, "_LEAST_CORES", 2)
    monkeypatch.setattr(cpu_affinity, "_COMPUTING", ("computing",))  # other tests may have left stages behind
    (link := threading.Thread(target=done.wait)).start()
    tested, everywhere = CpuAffinity(True), os.sched_getaffinity(0)

    def step(rows=1, share=1.0):
        """Gives the core of both threads afterwards, or None if they are free."""
        with tested.around(rows):
            clock.wall, clock.used = clock.wall + 0.1, clock.used + 0.1 * share
        cores = os.sched_getaffinity(0)
        assert cores == os.sched_getaffinity(link.native_id)
        assert cores == everywhere or len(cores) == 1
        return None if cores == everywhere else min(cores)

    yield SimpleNamespace(step=step, affinity=tested, clock=clock, done=done, everywhere=everywhere)
    tested.close()
    done.set()


def test_threads_share_a_core_for_decode_but_not_for_prefill(world):
    core = world.step()
    assert core is not None
    assert [world.step(), world.step(rows=512)] == [core, None]


def test_polling_ends_when_no_step_comes(world):
    def is_empty():
        world.clock.wall += 0.01
        return True

    assert world.step() is not None
    world.affinity.poll(is_empty)
    assert os.sched_getaffinity(0) == world.everywhere


def test_a_crowded_core_is_left_and_a_busy_machine_is_left_alone(world):
    cores = [world.step(share=0.5) for _ in range(8)]
    assert None not in cores[:5]
    assert cores[0] != cores[1]
    assert cores[5:] == [None] * 3
    world.clock.wall += 60
    assert world.step() is not None


def test_a_process_with_two_stages_keeps_its_cores(world):
    assert world.step() is not None
    stages = [threading.Thread(target=world.done.wait, name="computing") for _ in range(2)]
    for stage in stages:
        stage.start()
    assert world.step() is None
    world.done.set()
    for stage in stages:
        stage.join()


@pytest.mark.parametrize(
    ("backend", "needs_host", "may"),
    [("cuda13", False, True), ("vulkan", False, True), ("avx2", False, False), ("cuda13", True, False)],
)
def test_only_a_stage_that_needs_no_other_cores_pins_its_threads(backend, needs_host, may):
    devices = SimpleNamespace(backends=[SimpleNamespace(device=SimpleNamespace(backend=backend))], tab=None)
    assert may_pin_threads(SimpleNamespace(needs_host=needs_host), devices, 0) == may
    devices.tab = object()  # its proxy runs on the coordinator's machine
    assert not may_pin_threads(SimpleNamespace(needs_host=needs_host), devices, 0)
