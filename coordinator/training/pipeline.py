"""One plan of a training job, running: its stages on their workers, and the micro-batches between them."""

import asyncio
import math
import secrets
from collections.abc import Callable, Sequence

import numpy as np

from ...engine.arrays import Floats
from ...engine.errors import RequestError
from ...engine.training.forward import LoraShape
from ...engine.training.optimizer import Update
from ...engine.training.stage import MicroBatch
from ...proto import worker_pb2 as pb
from ...proto.coordinator_pb2 import TrainingStageStatus
from ...proto.net.channels import MICRO_BATCH_IDS
from ..fleet.fleet import Fleet
from ..fleet.member import Member
from ..planning.training import TrainingPlan
from .supply import why_on_cpu

_POLL_SECONDS = 0.1
_BREAK_SILENCES = 3  # for which a worker or a link may be away
_LEAST_STALL_SECONDS, _STALL_FACTOR = 600.0, 50  # the latter times a micro-batch's predicted time


class Interruption(Exception):
    """This plan cannot go on. Another may."""

    def __init__(self, reason: str, culprit: tuple[Member, int] | None = None) -> None:
        super().__init__(reason)
        self.culprit = culprit  # a device that has failed


class TrainingPipeline:
    def __init__(self, model: pb.Model, shape: LoraShape, plan: TrainingPlan, fleet: Fleet) -> None:
        """The stages are told to load at once."""
        self.plan, self.epoch = plan, secrets.randbits(63)
        self.members = [fleet.members[stage.node.worker] for stage in plan.stages]
        self.progress = dict.fromkeys(range(len(plan.stages)), "starting")  # of the stages that are loading
        self.stages = [
            TrainingStageStatus(
                worker=node.worker, layers=(layers[0], layers[-1]), planned_bytes=memory, note=why_on_cpu(member, node)
            )
            for (node, layers, _, memory), member in zip(plan.stages, self.members, strict=True)
        ]
        self._key, self._fleet = model.key, fleet
        self._news, self._last_news = asyncio.Event(), fleet.clock.now()
        self._interruption: Exception | None = None
        self._routes: dict[int, pb.Route] = {}  # by the address's stage, as is the next
        self._broken: dict[int, tuple[float, str]] = {}  # since when, and why
        self._sent = self._through = self._updates = 0
        self._losses: list[Floats] = []
        self._squares: dict[int, Sequence[float]] = {}  # by stage
        self._gradients: dict[int, dict[int, Floats]] = {}  # by the number of updates before them, then by stage
        for index, (member, stage) in enumerate(zip(self.members, plan.stages, strict=True)):
            forward = self._link(index)
            forward.MergeFrom(pb.LoadStage(model=model, device_index=stage.node.device_index))
            forward.first_layer, forward.last_layer = stage.layers[0], stage.layers[-1]
            load = pb.LoadTraining(forward=forward, backward=self._link(~index), **vars(shape))
            load.tokens, load.longest, load.slots = stage.sizes[:3]
            member.send(pb.WorkerOrder(load_training=load))

    async def until(self, condition: Callable[[], object]) -> None:
        """Raises if the plan has been interrupted before the condition holds."""
        while not condition():
            self._check()
            self._news.clear()
            timer = asyncio.get_running_loop().call_later(_POLL_SECONDS, self._news.set)
            await self._news.wait()
            timer.cancel()

    async def run(self, batches: Sequence[MicroBatch], trains: bool) -> tuple[float, float]:
        """Gives the sum of the losses, and of the squares of its gradients. Both sums are exact, in any order."""
        self._losses, self._squares, self._last_news = [], {}, self._fleet.clock.now()
        self._check()
        for index, batch in enumerate(batches):
            await self.until(lambda: self._sent - self._through < self.plan.in_flight)
            content = pb.MicroBatch(**{name: array.tobytes() for name, array in vars(batch).items()})
            content.trains, content.ends_step = trains, trains and index == len(batches) - 1
            step = pb.Step(address=self._address(0), micro_batch=content)
            step.id, step.oldest_in_flight = self._sent * MICRO_BATCH_IDS, self._through * MICRO_BATCH_IDS
            self.members[0].send(pb.WorkerOrder(step=step))
            self._sent += 1
        wanted = len(batches), self._sent, len(self.members) * trains
        await self.until(lambda: (len(self._losses), self._through, len(self._squares)) == wanted)
        losses, squares = np.concatenate(self._losses).tolist(), [one for own in self._squares.values() for one in own]
        return math.fsum(losses), math.fsum(squares)

    def update(self, update: Update) -> int:
        """Gives the number under which the step's gradients will be found."""
        for index, member in enumerate(self.members):
            member.send(pb.WorkerOrder(optimizer_step=pb.OptimizerStep(address=self._address(index), update=update)))
        self._updates += 1
        return self._updates - 1

    async def gradients(self, number: int) -> Floats:
        """The whole model's."""
        await self.until(lambda: len(self._gradients.get(number, ())) == len(self.members))
        return np.concatenate([own for _, own in sorted(self._gradients.pop(number).items())])

    def stage_at(self, address: pb.StageAddress, identity: str) -> range:
        """The layers of the stage, if the caller is its worker."""
        if address.epoch != self.epoch or not 0 <= address.stage < len(self.members):
            raise RequestError("that plan of the training job has ended")
        if self.members[address.stage].identity != identity:
            raise RequestError("that stage is another worker's")
        return self.plan.stages[address.stage].layers

    def take_gradients(self, stage: int, number: int, gradients: Floats) -> None:
        if self._updates - 1 <= number <= self._updates:
            self._gradients.setdefault(number, {})[stage] = gradients
            self._gradients.pop(number - 3, None)  # if it was sent twice
            self._news.set()

    def take_report(self, member: Member, report: pb.StageReport) -> None:
        link, index = report.address.stage, max(report.address.stage, ~report.address.stage)
        if report.address.epoch != self.epoch or [member] != self.members[index:][:1]:
            return
        self._last_news = self._fleet.clock.now()
        self._news.set()
        match report.WhichOneof("report"):
            case "failure":
                culprit = None if report.blames_link else (member, self.plan.stages[index].node.device_index)
                self.interrupt(Interruption(f"worker {member.name}: {report.failure}", culprit))
            case "link_problem" if report.link_problem:
                self._broken[link] = self._last_news, report.link_problem
            case "link_problem":
                self._broken.pop(link, None)
            case "progress" if index in self.progress:
                self.progress[index] = report.progress
            case "loaded":
                self.stages[index].backend, self.stages[index].device = report.loaded.backend, report.loaded.device
                self.progress.pop(index, None)
            case "training":
                self._through += report.training.is_through
                if report.training.losses:
                    self._losses.append(np.frombuffer(report.training.losses, np.float32))
                if report.training.ends_step:
                    self._squares[index] = report.training.sums_of_squares

    def interrupt(self, why: Exception) -> None:
        self._interruption = self._interruption or why
        self._news.set()

    def close(self) -> None:
        for member in dict.fromkeys(self.members):
            member.send(pb.WorkerOrder(unload=pb.Unload(pipeline=self._key, epoch=self.epoch)))

    def _check(self) -> None:
        fleet, now = self._fleet, self._fleet.clock.now()
        patience = _BREAK_SILENCES * fleet.silence
        for member in self.members:
            if not fleet.has(member):
                self.interrupt(Interruption(f"worker {member.name} {'has died' if member.has_died else 'has left'}"))
            elif fleet.is_draining(member):
                self.interrupt(Interruption(f"worker {member.name} is being drained"))
            elif member.is_away and now - member.last_heard > patience:
                self.interrupt(Interruption(f"worker {member.name} has fallen silent"))
        for link, route in self._routes.items():
            sender, receiver = self._ends(link)
            if (latest := sender.route_to(receiver)) != route:
                self._routes[link] = latest
                sender.send(pb.WorkerOrder(relink=pb.Relink(address=self._address(link), next=latest)))
            if link in self._broken and not self._interruption:
                sender.doubted.add(receiver)
                if now - self._broken[link][0] > patience:
                    sender.links[receiver] = status = sender.cannot_reach(receiver, self._broken[link][1])
                    self.interrupt(Interruption(status.problem))
        predicted = self.plan.token_seconds * self.plan.stages[0].sizes.tokens
        if now - self._last_news > (seconds := max(_LEAST_STALL_SECONDS, _STALL_FACTOR * predicted)):
            self.interrupt(Interruption(f"a stage has made no progress in {seconds:.0f} s: check the workers' devices"))
        if self._interruption:
            raise self._interruption

    def _ends(self, link: int) -> tuple[Member, Member]:
        """Of what a stage sends forward, or with ~stage, back."""
        return (
            (self.members[link], self.members[link + 1])
            if link >= 0
            else (self.members[~link], self.members[~link - 1])
        )

    def _link(self, link: int) -> pb.LoadStage:
        """A stage at an end of the pipeline names a previous worker that cannot exist."""
        load, order = pb.LoadStage(address=self._address(link), previous_identity="-"), self.members
        index, order = (link, order) if link >= 0 else (len(order) + link, order[::-1])
        if index > 0:
            load.previous_identity = order[index - 1].identity
        if index + 1 < len(order) and order[index + 1] is not order[index]:
            self._routes[link] = order[index].route_to(order[index + 1])
            load.next.CopyFrom(self._routes[link])
        return load

    def _address(self, stage: int) -> pb.StageAddress:
        return pb.StageAddress(pipeline=self._key, epoch=self.epoch, stage=stage)
