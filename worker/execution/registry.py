"""The stages that a worker hosts, by (pipeline, epoch, stage), and those that it keeps for the next plan."""

import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from ...engine.arrays import Bytes
from ...proto import worker_pb2 as pb
from ..profiling import take_survey
from ..services import Services
from ..transport.chunking import Incoming
from .assignment import Assignment
from .runner import StageRunner, Summary

if TYPE_CHECKING:
    from .training import TrainingRunner

_EXIT_SECONDS = 10.0  # a stage that is stuck in its device never gives its memory back


class StageRegistry:
    """Only the session's thread loads and unloads. Any thread delivers."""

    def __init__(self) -> None:
        self._runners: dict[tuple[str, int, int], StageRunner] = {}
        self._kept: list[StageRunner] = []
        self._training: dict[tuple[str, int, int], TrainingRunner] = {}
        self._leaving: list[threading.Thread] = []

    def obey(self, order: pb.WorkerOrder, services: Services) -> None:
        match order.WhichOneof("order"):
            case "step":
                self.deliver(order.step)
            case "end_iterations":
                if assignment := self._at(order.end_iterations.address):
                    assignment.end_iterations(order.end_iterations.step)
            case "relink":
                if (assignment := self._at(order.relink.address)) and assignment.sender:
                    assignment.sender.redirect(order.relink.next)
            case "load":
                self._load(Assignment(order.load, services), services)
            case "load_training":
                self._load_training(order.load_training, services)
            case "optimizer_step":
                if trainer := self._training.get(_key(order.optimizer_step.address)):
                    trainer.updates.put(order.optimizer_step.update)
            case "survey":
                arguments = order.survey, services, bool(self._runners or self._kept or self._training)
                threading.Thread(target=_answer, args=arguments, name="survey", daemon=True).start()
            case "unload":
                unload = order.unload
                self._unload([key for key in self._runners if key[:2] == (unload.pipeline, unload.epoch)], unload.keep)
                self._stop_training([key for key in self._training if key[:2] == (unload.pipeline, unload.epoch)])
            case "release":
                self._release(lambda runner: True)

    def deliver(self, step: pb.Step) -> None:
        """A step of an older plan finds no stage, and is dropped."""
        if assignment := self._at(step.address):
            assignment.inbox.put(Incoming(step))

    def receive(self, step: pb.Step, sender: str, hidden: Bytes | None = None) -> None:
        if assignment := self._at(step.address):
            assignment.receive(Incoming(step, hidden), sender)

    def summaries(self) -> list[Summary]:
        return [runner.summary() for runner in list(self._runners.values())]

    def set_aside(self) -> list[pb.Holding]:
        """Ends every plan, and returns what stays loaded."""
        self._unload(list(self._runners), keep=True)
        self._stop_training(list(self._training))
        self._release(lambda runner: not runner.is_loaded)  # it would ask for weights under a name that is gone
        return [
            pb.Holding(
                file_identity=load.model.file_identity,
                epoch=load.address.epoch,
                first_layer=load.first_layer,
                last_layer=load.last_layer,
                goal=load.goal,
            )
            for load in (runner.assignment.load for runner in self._kept)
        ]

    def free_all(self) -> None:
        self._unload(list(self._runners), keep=False)
        self._stop_training(list(self._training))
        self._release(lambda runner: True)
        while self._leaving:
            self._leaving.pop().join(_EXIT_SECONDS)

    def _at(self, address: pb.StageAddress) -> Assignment | None:
        if self._training and (trainer := self._training.get((*_key(address)[:2], max(address.stage, ~address.stage)))):
            return trainer.backward if address.stage < 0 else trainer.forward
        runner = self._runners.get(_key(address))
        return runner.assignment if runner else None

    def _load(self, assignment: Assignment, services: Services) -> None:
        runner = next((runner for runner in self._kept if runner.take(assignment)), None)
        if runner:
            self._kept.remove(runner)
        else:
            self._release(lambda kept: kept.assignment.load.device_index == assignment.load.device_index)
            runner = StageRunner(assignment, services, list(self._leaving))
        self._runners[_key(assignment.load.address)] = runner

    def _load_training(self, load: pb.LoadTraining, services: Services) -> None:
        from .training import TrainingRunner  # most workers never train, and start sooner without it

        self._release(lambda kept: True)
        self._training[_key(load.forward.address)] = TrainingRunner(load, services, list(self._leaving))

    def _stop_training(self, keys: list[tuple[str, int, int]]) -> None:
        for trainer in map(self._training.pop, keys):
            self._leaving.append(trainer.thread)
            trainer.stop()

    def _unload(self, keys: list[tuple[str, int, int]], keep: bool) -> None:
        runners = [self._runners.pop(key) for key in keys]
        for runner in runners:
            runner.assignment.end()
        self._kept += runners
        self._release(lambda runner: runner in runners and not keep)

    def _release(self, is_meant: Callable[[StageRunner], bool]) -> None:
        self._leaving = [thread for thread in self._leaving if thread.is_alive()]
        for runner in list(filter(is_meant, self._kept)):
            self._kept.remove(runner)
            self._leaving.append(runner.thread)
            runner.stop()


def _answer(survey: pb.Survey, services: Services, holds_stages: bool) -> None:
    services.tell_coordinator(pb.WorkerEvent(findings=take_survey(survey, services, holds_stages)))


def _key(address: pb.StageAddress) -> tuple[str, int, int]:
    return address.pipeline, address.epoch, address.stage
