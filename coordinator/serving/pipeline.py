"""One replica, running: its stages on their workers, and whether they are loaded, linked and making progress.

It calls nobody back. What its owner must act on is the `Outcome` that a method returns.
"""

import secrets
from collections.abc import Collection
from dataclasses import asdict
from enum import Enum, auto
from typing import NamedTuple

from ...engine.kv_cache.pages import PAGE_TOKENS
from ...engine.kv_cache.streaming import STEP_ROWS
from ...engine.loaded_model import LoadedModel
from ...engine.prepare import prepare
from ...engine.requests.outputs import StageInfo
from ...engine.requests.request import Request
from ...engine.sampling.params import Sampling
from ...engine.scheduling.sequence import Sequence
from ...proto import worker_pb2 as pb
from ...proto.coordinator_pb2 import LinkStatus
from ..fleet.member import Member
from ..planning.plan import Replica
from ..planning.prefill import efficient_rows
from .counters import Traffic
from .generation import Reply
from .served import PooledText, ServedSequence
from .step_driver import StepDriver

_CACHED_PROMPT_WORTH = 2  # requests: how much busier a replica may be and still get a follow-up turn


class Fault(NamedTuple):
    reason: str
    culprit: Member | None = None
    suspects: Collection[ServedSequence] = ()  # that may have caused it


class PipelineChange(Enum):
    READY = auto()
    LINK = auto()  # one has broken, or is up again


Outcome = Fault | PipelineChange | None


class PipelineSettings(NamedTuple):
    context: int
    window: int
    rows: int
    goal: str
    keeps_prefixes: bool
    allows_larger: bool  # a stage that a worker has kept will do even if its limits are larger


class Pipeline:
    def __init__(
        self,
        message: pb.Model,
        model: LoadedModel,
        replica: Replica,
        members: list[Member],
        settings: PipelineSettings,
        now: float,
    ) -> None:
        """`members` has the worker of each stage. They are told to load at once."""
        self.replica, self.members = replica, members
        self.epoch = secrets.randbits(63)  # unlike a counter, never repeats after a restart
        self.is_ready = False
        self.is_closing = False  # it finishes its answers, and takes no more
        self.broken_links: dict[int, LinkStatus] = {}  # by the stage that sends
        self.interruption = ""  # why steps cannot go round just now
        self.interrupted_at = self.changed_at = self._last_news = now
        self.progress: dict[int, str] = dict.fromkeys(range(len(members)), "starting")  # of stages still loading
        self.on_cpu = [""] * len(members)  # what each stage's backend does not support
        self.stages = [
            StageInfo(node.worker, node.backend, node.device, (layers[0], layers[-1]))
            for node, layers in replica.stages
        ]
        self._key, self._model = message.key, model
        self._routes: dict[int, pb.Route] = {}  # by the stage that sends
        self._trial: ServedSequence | None = None
        limits = replica.limits(
            settings.context, min(settings.rows, STEP_ROWS) if model.family.sinks else settings.rows
        )
        shape = model.pipeline_shape(len(members), limits, efficient_rows(replica.stages), settings.window)
        devices = len({node.gpu or index for index, (node, _) in enumerate(replica.stages)})
        shape = shape._replace(max_running=replica.running, devices=devices)
        stages = [(member, self._address(index)) for index, member in enumerate(members)]
        self.steps = StepDriver(model, shape, settings.keeps_prefixes, stages)
        common = pb.LoadStage(model=message, allows_larger=settings.allows_larger, goal=settings.goal)
        common.limits.CopyFrom(pb.Limits(**asdict(limits)))
        self._send_loads(common)

    @property
    def is_serving(self) -> bool:
        return self.is_ready and not self.interruption

    @property
    def cached_work(self) -> float:
        """The seconds that it would take to compute what the caches hold, times this replica's predicted rate."""
        scheduler = self.steps.scheduler
        pool = scheduler.cache.pages  # its pages count a shared prefix once
        tokens = min(sum(sequence.sent for sequence in scheduler.running), (pool.size - pool.available) * PAGE_TOKENS)
        return tokens * self.steps.row_seconds * self.replica.total_rate if self.is_ready else 0

    def add(self, served: ServedSequence, now: float) -> None:
        if not self.steps.scheduler.in_flight:
            self._last_news = now
        served.stages = self.stages
        self.steps.add(served)

    def burden(self, served: ServedSequence) -> float:
        """How busy this replica would be with one more request. A prompt that it has mostly cached counts for less."""
        cached_share = self.steps.scheduler.cache.cached_length(served.sequence) / len(served.sequence.tokens)
        return (len(self.steps.served) + 1 - _CACHED_PROMPT_WORTH * cached_share) / self.replica.total_rate

    def describe_loading(self) -> str:
        loading = (f"{self.members[stage].name}: {text}" for stage, text in self.progress.items())
        return "; ".join(loading) or "the first tokens are on their way through the stages"

    def follow_moves(self) -> None:
        """Has profiling look for another way round a broken link, and tells a stage whose route has changed."""
        for stage, route in self._routes.items():
            member, following = self.members[stage], self._after(stage)
            if stage in self.broken_links:
                member.doubted.add(following)
            if (latest := member.route_to(following)) != route:
                self._routes[stage] = latest
                member.send(pb.WorkerOrder(relink=pb.Relink(address=self._address(stage), next=latest)))

    def notice_interruption(self, now: float) -> None:
        absences = [f"worker {member.name} has fallen silent" for member in self.members if member.is_away]
        interruption = next(iter([*absences, *(link.problem for link in self.broken_links.values())]), "")
        if interruption != self.interruption:
            self.interrupted_at = self.interrupted_at if self.interruption else now
            self.interruption = interruption
            self.changed_at = self._last_news = now

    def record_broken_links(self) -> None:
        """Later plans avoid them, until profiling finds them open."""
        for stage, link in self.broken_links.items():
            self.members[stage].links[self._after(stage)] = link

    def check_progress(self, seconds: float, now: float) -> Fault | None:
        """A process that answers pings may still be stuck in its device."""
        is_busy = self.progress or self.steps.scheduler.in_flight
        if not is_busy or self.interruption or now - self._last_news < seconds:
            return None
        advice = f"no progress in {seconds:g} s: check its device, or raise stall_timeout"
        if self.progress:
            member = self.members[next(iter(self.progress))]
            return Fault(f"worker {member.name} has made {advice}", member)
        # The stage that is stuck will be known when it does not take up the next plan.
        return Fault(f"a stage has made {advice}", None, self.steps.in_flight())

    def take_report(self, report: pb.StageReport, now: float) -> Outcome:
        stage, self._last_news = report.address.stage, now
        member, following = self.members[stage], self._after(stage)
        match report.WhichOneof("report"):
            case "failure":
                suspects = self.steps.in_flight(report.step, report.sequences)
                return Fault(
                    f"worker {member.name}: {report.failure}", None if report.blames_link else member, suspects
                )
            case "link_problem":
                self.broken_links.pop(stage, None)
                member.doubted.discard(following)
                if report.link_problem:
                    self.broken_links[stage] = member.cannot_reach(following, report.link_problem)
                return PipelineChange.LINK
            case "progress":
                self.progress[stage] = report.progress
            case "loaded":
                member.stored.setdefault(self._key, set()).update(self.replica.stages[stage].layers)
                self.on_cpu[stage] = report.loaded.on_cpu
                if report.loaded.has_draft_head:
                    self.steps.use_draft_head()
                if self.progress.pop(stage, None) is not None and not self.progress:
                    self._start_trial(now)
        return None

    def take_result(self, result: pb.StepResult, now: float) -> Outcome:
        self._last_news, last = now, self.members[-1]
        if not self.steps.take_result(result):
            return Fault(f"worker {last.name} sent a malformed result: restart it", last)
        if not (self._trial and self._trial.is_over):
            return None
        trial, self._trial = self._trial, None
        if trial.error:
            return Fault(str(trial.error))
        self.steps.remove(trial)
        self.is_ready = True
        return PipelineChange.READY

    def close(self, keepers: Collection[Member]) -> None:
        """Those in `keepers` hold on to their layers, for the next plan."""
        self.steps.is_closed = True
        for member in dict.fromkeys(self.members):
            member.keeps_stages |= member in keepers
            member.send(pb.WorkerOrder(unload=pb.Unload(pipeline=self._key, epoch=self.epoch, keep=member in keepers)))

    def _start_trial(self, now: float) -> None:
        """A pipeline is ready once tokens have crossed every stage, and the link from the last back to the first."""
        if self._model.family.pooled:  # it never uses that link
            self._trial = PooledText(Sequence([0], 1, prompt_length=1), lambda: None, Traffic())
        else:
            request = Request(prompt=[0], sampling=Sampling(temperature=0), max_tokens=3, ignore_end=True)
            (self._trial,) = Reply([prepare(self._model, request, self.steps.scheduler.limits.context)]).generations
        self.add(self._trial, now)
        self.steps.send_steps()

    def _send_loads(self, common: pb.LoadStage) -> None:
        for index, (member, stage) in enumerate(zip(self.members, self.stages, strict=True)):
            load = pb.LoadStage(address=self._address(index), first_layer=stage.layers[0], last_layer=stage.layers[1])
            load.MergeFrom(common)
            node = self.replica.stages[index].node
            load.device_index, load.streams_experts = node.device_index, node.streams
            load.with_draft_head = self.replica.has_draft_head and index == len(self.members) - 1
            load.ram_layers.extend(node.ram_layers)
            if (following := self._after(index)) is not member:
                self._routes[index] = member.route_to(following)
                load.next.CopyFrom(self._routes[index])
            load.previous_identity = self.members[index - 1].identity
            member.send(pb.WorkerOrder(load=load))

    def _after(self, stage: int) -> Member:
        return self.members[(stage + 1) % len(self.members)]

    def _address(self, stage: int) -> pb.StageAddress:
        return pb.StageAddress(pipeline=self._key, epoch=self.epoch, stage=stage)
