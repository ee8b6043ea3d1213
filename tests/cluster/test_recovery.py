"""Answers that outlive their workers. No worker has the memory for the whole model."""

import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import pytest
from layerline.client import Admin, Client, LayerlineError, UnavailableError
from layerline.engine import Model
from layerline.engine.backends.detect import list_devices
from layerline.engine.backends.names import backend_kind

from support import faulty
from support.processes import assert_one_line_error, eventually, layerline, pinned
from support.streams import SEEDED, Job

HALVES = pinned(a="0-2", b="3-5")


@pytest.fixture(scope="module")
def job(tiny_model):
    return Job(tiny_model)


@cache
def instruction_set():
    """Workers are pinned to it. One whose fault ends amid its self-tests would take the next, and round otherwise."""
    return next(device.backend for device in list_devices() if device.usable and backend_kind(device.backend) == "cpu")


def start_worker(processes, name):
    program = faulty.program(processes.folder / f"fault-{name}")
    return processes.worker(name, "--memory", "2.8MiB", "--wait", 120, backend=instruction_set(), program=program)


def start(processes, model, workers, *flags, **settings):
    """The workers first, so that all are in the first plan's reckoning and no second one follows."""
    for name in workers:
        start_worker(processes, name)
    eventually(lambda: all("Waiting" in processes.log(name) for name in workers))
    processes.coordinator(model, *flags, context=1024, cache_tokens=1024, **settings)
    eventually(lambda: processes.states() == ["serving"] * 2 + ["spare"] * (len(workers) - 2))
    processes.ready(stages=2)


def set_fault(processes, name, fault):
    (processes.folder / f"fault-{name}").write_text(fault)


def plans(processes):
    return re.findall(r"Placing tiny: (.*)", processes.log("coordinator"))


def wait_for_spare(processes, name):
    eventually(lambda: processes.worker_status(name)["state"] == "spare")
    eventually(lambda: len(processes.status()["links"]) == 6)


def test_a_spare_takes_the_place_of_a_killed_or_frozen_worker_and_a_flapping_one_stays_out(processes, tiny_model, job):
    start(processes, tiny_model, "abc", "--silence", 2)
    with job.streaming(processes) as streams:
        (first, last), earlier = processes.holders(), plans(processes)
        (spare,) = {*"abc"} - {first, last}
        processes.kill(last)
        eventually(lambda: plans(processes) != earlier and processes.model()["ready"])
        streams.wait_for_tokens()
        assert plans(processes)[len(earlier)] == earlier[-1].replace(last, spare)
        assert "Keeping layers 0-" in processes.log(first)

        for _ in range(2):
            start_worker(processes, last)
            eventually(lambda: processes.worker_status(last)["state"])
            processes.kill(last)
            eventually(lambda: not processes.worker_status(last)["state"])
        start_worker(processes, last)
        eventually(lambda: "keeps dropping out" in processes.worker_status(last).get("detail", ""))

        with processes.frozen(first):  # now nothing else will do
            eventually(lambda: set(processes.holders()) == {spare, last} and processes.model()["ready"])
            streams.wait_for_tokens()
            assert processes.worker_status(first)["state"] == "away"
        eventually(lambda: "Freed layers" in processes.log(first))


def test_a_slow_step_is_no_death_but_a_lost_device_nan_and_a_hang_are(processes, tiny_model, job):
    start(processes, tiny_model, "abc", "--silence", 3)
    with job.streaming(processes) as streams:
        set_fault(processes, slow := processes.holders()[0], "slow")
        eventually(lambda: not (processes.folder / f"fault-{slow}").exists())
        streams.wait_for_tokens()
        assert not re.search("silent|left|cannot reach", processes.log("coordinator"))

        set_fault(processes, lost := processes.holders()[1], "lost")
        eventually(lambda: "fallen off the bus" in processes.worker_status(lost).get("detail", ""))
        eventually(lambda: processes.worker_status(lost)["state"] == "refused")
        streams.wait_for_tokens()
        set_fault(processes, lost, "")
        wait_for_spare(processes, lost)

        for stage in range(2):  # hidden states, then logits
            set_fault(processes, broken := processes.holders()[stage], "nan")
            eventually(lambda name=broken: f"worker {name}: the model gave values" in processes.log("coordinator"))
            streams.wait_for_tokens()
            assert broken not in processes.holders()
            set_fault(processes, broken, "")
            wait_for_spare(processes, broken)

        policy = {"source": str(tiny_model), "context": 1024, "cache_tokens": 1024, "stall_timeout": 2}
        processes.write_policy({"models": [policy]})
        eventually(lambda: "Applied the changes" in processes.log("coordinator"))
        streams.wait_for_tokens()  # the new policy may move the layers, which must be over first
        eventually(lambda: processes.states() == ["serving", "serving", "spare"])
        streams.wait_for_tokens()
        set_fault(processes, stuck := processes.holders()[0], "hang")
        eventually(lambda: f"worker {stuck} has made no progress" in processes.log("coordinator"))


def test_a_request_that_makes_a_stage_fail_is_failed_and_the_others_go_on(processes, tiny_model, job):
    start(processes, tiny_model, "ab", stages=HALVES)
    with job.streaming(processes) as streams, ThreadPoolExecutor(1) as pool:
        for fault, phrase in ("poison raises", "the kernel has failed"), ("poison gives nan", "not numbers"):
            set_fault(processes, "a", fault)
            before = len(plans(processes))
            with pytest.raises(LayerlineError, match=f"not replayed: worker a: .*{phrase}"):
                processes.client.generate(faulty.POISON)
            streams.wait_for_tokens()
            assert len(plans(processes)) == before + 2

        set_fault(processes, "a", "poison kills")
        poisoned = pool.submit(processes.client.generate, faulty.POISON)
        for _ in range(3):
            processes.running["a"].wait(60)
            start_worker(processes, "a")
        with pytest.raises(LayerlineError, match="not replayed: worker a died"):
            poisoned.result(60)
    assert processes.log("b").count("Holding") == 1


def test_a_sleeper_is_waited_for_when_a_rebuild_would_take_longer(processes, tiny_model):
    start(processes, tiny_model, "abc", "--silence", 1.5)
    # From the next plan on, a row takes 10 ms on every worker, so the prompt takes 9 s to compute again.
    for name in "abc":
        set_fault(processes, name, "crawl")
    Admin(processes.address).drain(drained := processes.holders()[0])
    Admin(processes.address).resume(drained)
    prompt, options = list(range(900)), {"max_tokens": 20, "ignore_end": True}
    pieces = processes.client.stream(prompt, SEEDED, **options)
    next(pieces)
    with processes.frozen(processes.holders()[1]):
        eventually(lambda: "silent; waiting, since a new plan would take" in processes.model()["detail"])
    with Model(tiny_model, backend="cpu") as model:
        assert list(pieces)[-1].completion.tokens == model.generate(prompt, SEEDED, **options).tokens
    assert re.search("fallen silent(?!.*Placing.*carries on).*carries on", processes.log("coordinator"), re.S)


def test_with_too_few_workers_requests_wait_for_the_stated_time(processes, tiny_model, job):
    start(processes, tiny_model, "ab", "--silence", 1.5, stages=HALVES)
    with job.streaming(processes), processes.frozen("coordinator"):
        eventually(lambda: all("Lost the coordinator" in processes.log(name) for name in "ab"))
    assert len(plans(processes)) == 1

    with ThreadPoolExecutor(1) as pool, processes.frozen("b"):
        waiting = pool.submit(processes.client.generate, "hi")
        eventually(lambda: re.search(r"b has fallen silent.*requests wait 1\d\d s more", processes.model()["detail"]))
        assert not waiting.done()
        processes.write_policy({"models": [{"source": str(tiny_model), "stages": HALVES, "recovery_wait": 0.5}]})
        with pytest.raises(UnavailableError, match="stopped: worker b has fallen silent"):
            waiting.result(60)
        with pytest.raises(UnavailableError, match="not ready"):
            processes.client.generate("hi")
    processes.ready(stages=2)
    assert processes.client.generate("hi", SEEDED, **job.options[0]).tokens == job.expected[0].tokens
    assert processes.model()["pages_in_use"] == 0


def test_drain_resume_and_sigterm_fail_no_request(processes, tiny_model, job):
    start(processes, tiny_model, "abc")
    with job.streaming(processes):
        drained, staying = processes.holders()
        (spare,) = {*"abc"} - {drained, staying}
        assert processes.admin("drain", drained).returncode == 0
        assert (processes.worker_status(drained)["state"], processes.model()["ready"]) == ("drained", True)
        assert processes.holders() == [spare, staying]
        assert re.search("Fetched [1-9].*Fetched 0 bytes.*Holding", processes.log(spare), re.S)  # before the pause
        eventually(lambda: "Freed layers" in processes.log(drained))
        assert_one_line_error(processes.admin("drain", spare), "cannot be spared", "does not fit", "--force")
        assert processes.admin("resume", drained).returncode == 0
        processes.running[staying].terminate()
        assert processes.running[staying].wait(60) == 0

    # With nobody to take over, a worker first finishes the answers that are open.
    eventually(lambda: not processes.model()["pages_in_use"])  # of the streams above
    with ThreadPoolExecutor(1) as pool:
        with processes.frozen(spare):
            answer = pool.submit(processes.client.generate, "hi", SEEDED, **job.options[0])
            eventually(lambda: processes.model()["pages_in_use"])
            processes.running[drained].terminate()
            eventually(lambda: processes.worker_status(drained)["state"] == "draining")
        assert answer.result(60).tokens == job.expected[0].tokens
    assert processes.running[drained].wait(60) == 0


def test_the_coordinator_drains_and_after_a_restart_nothing_is_fetched_or_loaded(processes, tiny_model, job):
    start(processes, tiny_model, "abc", "--silence", 10)
    Admin(processes.address).drain(drained := processes.holders()[0])
    with ThreadPoolExecutor(1) as pool:
        with processes.frozen(processes.holders()[0]):
            answer = pool.submit(processes.client.generate, "hi", SEEDED, **job.options[0])
            eventually(lambda: processes.model()["active_requests"])
            processes.running["coordinator"].terminate()
            eventually(lambda: "Stopping after 1 open" in processes.log("coordinator"))
            with Client(processes.address) as new, pytest.raises(UnavailableError, match="the coordinator is stopping"):
                new.generate("hi")
        assert answer.result(60).tokens == job.expected[0].tokens
    assert processes.running["coordinator"].wait(60) == 0

    def loads():
        return [len(re.findall("Fetched|Holding", processes.log(name))) for name in "abc"]

    before = loads()
    processes.coordinator(tiny_model, "--silence", 10, context=1024, cache_tokens=1024)
    processes.ready(stages=2)
    assert plans(processes)[-1] == plans(processes)[-2]
    assert processes.client.generate("hi", SEEDED, **job.options[0]).tokens == job.expected[0].tokens
    assert loads() == before
    eventually(lambda: processes.worker_status(drained)["state"] == "drained")
    assert "Traceback" not in processes.log("coordinator")


def test_of_two_workers_with_one_name_the_one_that_is_running_stays(processes, tiny_model, job):
    start(processes, tiny_model, "ab", "--silence", 2, stages=HALVES)
    with job.streaming(processes):
        twin = layerline("worker", *processes.joining, "--name", "a", "--backend", "cpu")
        assert twin.returncode == 1
        assert twin.stderr.endswith("give each its own --name\n")
        assert len(plans(processes)) == 1

        sleeper = processes.running["a"]
        with processes.frozen("a"):
            processes.running["sleeper"] = sleeper
            (processes.folder / "sleeper.log").touch()
            start_worker(processes, "a")
            eventually(lambda: len(plans(processes)) == 2)
        assert sleeper.wait(60) == 1
        assert processes.running["a"].poll() is None
