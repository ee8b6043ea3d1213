"""The stages that a worker hosts, by (pipeline, epoch, stage)."""

import threading

from ..proto import worker_pb2 as pb
from .runner import Host, StageRunner
from .survey import take_survey


class Stages:
    """Only the session's thread loads and unloads. Any thread delivers."""

    def __init__(self) -> None:
        self._runners: dict[tuple[str, int, int], StageRunner] = {}
        self._leaving: list[StageRunner] = []

    def obey(self, order: pb.WorkerOrder, host: Host) -> None:
        match order.WhichOneof("order"):
            case "step":
                self.deliver(order.step)
            case "recall":
                if runner := self._runners.get(_key(order.recall.address)):
                    runner.recall(order.recall.step)
            case "load":
                self._leaving = [runner for runner in self._leaving if runner.thread.is_alive()]
                self._runners[_key(order.load.address)] = StageRunner(order.load, host, list(self._leaving))
            case "survey":
                threading.Thread(target=_answer, args=(order.survey, host), name="survey", daemon=True).start()
            case "unload":
                self._unload([key for key in self._runners if key[:2] == (order.unload.pipeline, order.unload.epoch)])

    def deliver(self, step: pb.Step) -> None:
        """A step of an older plan finds no stage, and is dropped."""
        if runner := self._runners.get(_key(step.address)):
            runner.submit(step)

    def unload_all(self) -> None:
        self._unload(list(self._runners))

    def _unload(self, keys: list[tuple[str, int, int]]) -> None:
        for key in keys:
            self._leaving.append(self._runners.pop(key))
            self._leaving[-1].stop()


def _answer(survey: pb.Survey, host: Host) -> None:
    host.tell_coordinator(pb.WorkerEvent(findings=take_survey(survey, host.devices)))


def _key(address: pb.StageAddress) -> tuple[str, int, int]:
    return address.pipeline, address.epoch, address.stage
