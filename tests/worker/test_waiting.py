import logging
from types import SimpleNamespace

from layerline.cli.flags.join import JoinFlags
from layerline.cli.flags.worker import WorkerFlags
from layerline.proto.coordinator_pb2 import Enrolment
from layerline.worker import agent

from support.processes import free_address


def test_by_default_a_worker_outwaits_a_coordinator_that_is_hours_late_and_says_so(tmp_path, monkeypatch, caplog):
    address, clock, enrolment = free_address(), [0.0], Enrolment(protocol=1)
    worker = agent.Worker(WorkerFlags(cache_dir=tmp_path, state_dir=tmp_path).settings(JoinFlags(address)))
    time = SimpleNamespace(monotonic=lambda: clock[-1], sleep=lambda seconds: clock.append(clock[-1] + seconds))
    monkeypatch.setattr(agent, "time", time)
    monkeypatch.setattr(worker._enroller, "enrol", lambda instance: enrolment if clock[-1] > 7200 else None)
    with caplog.at_level(logging.INFO, agent.log.name):
        assert worker._enrol(worker._settings.patience) is enrolment
    assert caplog.messages[0] == f"Waiting for the coordinator at {address}"
    assert 20 < len(caplog.messages) < 40
    assert all(f"no coordinator answers at {address}: start one" in line for line in caplog.messages[1:])
