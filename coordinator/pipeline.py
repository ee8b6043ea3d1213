"""One replica, running: its stages on their workers, and the steps that flow through them."""

import asyncio
import math
import operator
import secrets
import time
from collections.abc import Collection
from dataclasses import asdict
from itertools import accumulate
from typing import NamedTuple, Protocol

from ..engine.batch import NO_TOKEN, PAGE_TOKENS, Limits
from ..engine.chat.prepare import prepare
from ..engine.errors import BackendError, LayerlineError, RequestError
from ..engine.features import NGRAM
from ..engine.reply import Scores, StageInfo
from ..engine.request import Request, Sampling
from ..engine.sinks import STEP_ROWS
from ..engine.stored_model import StoredModel
from ..proto import worker_pb2 as pb
from ..proto.channels import MAX_HIDDEN_BYTES
from ..proto.coordinator_pb2 import LinkStatus
from ..proto.scores import unpack_scores
from .generation import Generation, Reply
from .member import Member
from .messages import step_message
from .planning.plan import Plan, Replica
from .policy import ModelPolicy
from .scheduler import Drafter, Scheduler, Shape
from .speculation.by_model import ModelDrafter
from .speculation.economy import Economy
from .speculation.ngram import NgramDrafter
from .steps import Step

_CACHED_PROMPT_WORTH = 2  # requests: how much busier a replica may be and still get a follow-up turn


class Fault(NamedTuple):
    reason: str
    culprit: Member | None = None
    suspects: Collection[Generation] = ()  # that may have caused it


class Owner(Protocol):
    def pipeline_ready(self, pipeline: "Pipeline") -> None: ...
    def pipeline_failed(self, pipeline: "Pipeline", fault: Fault) -> None: ...
    def replan(self) -> None: ...


class Pipeline:
    def __init__(
        self,
        message: pb.Model,
        model: StoredModel,
        replica: Replica,
        members: list[Member],
        context: int,
        policy: ModelPolicy,
        allows_larger: bool,
        owner: Owner,
    ) -> None:
        """`members` has the worker of each stage. They are told to load at once."""
        self.replica, self.members = replica, members
        self.epoch = secrets.randbits(63)  # unlike a counter, never repeats after a restart
        self.is_ready = False
        self.is_closing = False  # it finishes its answers, and takes no more
        self.broken_links: dict[int, LinkStatus] = {}  # by the stage that sends
        self.interruption = ""  # why steps cannot go round just now
        self.interrupted_at = self.last_change = self._last_news = time.monotonic()
        self._row_seconds = math.inf  # the least that its slowest stage has taken for a row
        self.generations: set[Generation] = set()
        self.progress: dict[int, str] = dict.fromkeys(range(len(members)), "starting")  # of stages still loading
        self.busy_seconds = [0.0] * len(members)
        self.sampling_seconds = self.scheduling_seconds = 0.0
        self.stages = [
            StageInfo(node.worker, node.backend, node.device, (layers[0], layers[-1]))
            for node, layers in replica.stages
        ]
        self._key, self._model, self._owner = message.key, model, owner
        self._addresses = [member.hello.address for member in members]
        self._trial: asyncio.Task[None] | None = None
        rows = min(MAX_HIDDEN_BYTES // (4 * model.family.width), *(node.rows for node, _ in replica.stages))
        sinks = model.family.sinks
        rows = min(rows, STEP_ROWS) if sinks else rows
        limits = Limits(replica.pages, context, rows, states=replica.states, host_pages=replica.host_pages)
        devices = (
            m.hello.devices[(node.helper or node).slot] for m, (node, _) in zip(members, replica.stages, strict=True)
        )
        shape = Shape(len(members), limits, min(d.efficient_rows for d in devices), sinks)
        self._economy, self._is_closed = Economy(), False
        self._lap_starts: dict[int, float] = {}  # by step
        self.scheduler = Scheduler(shape, policy.prefix_cache, self._drafter())
        self._send_loads(pb.LoadStage(model=message, allows_larger=allows_larger, goal=policy.goal, **asdict(limits)))

    @property
    def is_serving(self) -> bool:
        return self.is_ready and not self.interruption

    @property
    def in_flight(self) -> set[Generation]:
        return {sequence.owner for step in self.scheduler.in_flight.values() for sequence in step.members}

    def add(self, generation: Generation) -> None:
        if not self.scheduler.in_flight:
            self._last_news = time.monotonic()
        generation.stages = self.stages
        self.generations.add(generation)
        self.scheduler.add(generation.sequence)
        self._advance()

    def remove(self, generation: Generation) -> None:
        if generation in self.generations:
            self.generations.remove(generation)
            self.scheduler.finish(generation.sequence)
            self._advance()

    def burden(self, generation: Generation) -> float:
        """How busy this replica would be with one more request. A prompt that it has mostly cached counts for less."""
        tokens = generation.sequence.tokens
        bonus = (
            _CACHED_PROMPT_WORTH
            * self.scheduler.pool.cached_length(tokens, generation.sequence.cache_salt)
            / len(tokens)
        )
        return (len(self.generations) + 1 - bonus) / self.replica.total_rate

    def describe_loading(self) -> str:
        loading = (f"{self.members[stage].name}: {text}" for stage, text in self.progress.items())
        return "; ".join(loading) or "the first tokens are on their way round the ring"

    def follow_moves(self) -> None:
        for stage, member in enumerate(self.members):
            if member.hello.address != self._addresses[stage]:
                self._addresses[stage], before = member.hello.address, (stage - 1) % len(self.members)
                relink = pb.Relink(address=self._address(before), next_address=member.hello.address)
                self.members[before].send(pb.WorkerOrder(relink=relink))

    def notice_interruption(self) -> None:
        absences = [f"worker {member.name} has fallen silent" for member in self.members if member.is_away]
        interruption = next(iter([*absences, *(link.problem for link in self.broken_links.values())]), "")
        if interruption != self.interruption:
            self.interrupted_at = self.interrupted_at if self.interruption else time.monotonic()
            self.interruption = interruption
            self.last_change = self._last_news = time.monotonic()

    def record_broken_links(self) -> None:
        """Later plans avoid them, until a survey finds them open."""
        for stage, link in self.broken_links.items():
            self.members[stage].links[self.members[(stage + 1) % len(self.members)]] = link

    def replay_seconds(self, plan: Plan) -> float:
        """How long another plan would take to compute what the caches here hold."""
        pool = self.scheduler.pool  # its pages count a shared prefix once
        tokens = min(sum(s.sent for s in self.scheduler.running), (pool.size - pool.available) * PAGE_TOKENS)
        seconds = tokens * self._row_seconds if self.is_ready else 0
        return seconds * self.replica.total_rate / plan.rate("throughput")

    def check_progress(self, seconds: float) -> None:
        """A process that answers pings may still be stuck in its device."""
        is_busy = self.progress or self.scheduler.in_flight
        if not is_busy or self.interruption or time.monotonic() - self._last_news < seconds:
            return
        advice = f"no progress in {seconds:g} s: check its device, or raise stall_timeout"
        if self.progress:
            member = self.members[next(iter(self.progress))]
            self._owner.pipeline_failed(self, Fault(f"worker {member.name} has made {advice}", member))
        else:  # the stage that is stuck will be known when it does not take up the next plan
            self._owner.pipeline_failed(self, Fault(f"a stage has made {advice}", None, self.in_flight))

    def take_report(self, report: pb.StageReport) -> None:
        stage, self._last_news = report.address.stage, time.monotonic()
        member, following = self.members[stage], self.members[(stage + 1) % len(self.members)]
        match report.WhichOneof("report"):
            case "failure":
                step = self.scheduler.in_flight.get(report.step)
                suspects = [s.owner for s in step.members if s.id in (report.sequences or [s.id])] if step else []
                reason = f"worker {member.name}: {report.failure}"
                self._owner.pipeline_failed(self, Fault(reason, None if report.blames_link else member, suspects))
            case "link_problem":
                self.broken_links.pop(stage, None)
                if report.link_problem:
                    self.broken_links[stage] = member.cannot_reach(following, report.link_problem)
                self._owner.replan()
            case "progress":
                self.progress[stage] = report.progress
            case "loaded":
                member.stored.setdefault(self._key, set()).update(self.replica.stages[stage].layers)
                if self.progress.pop(stage, None) is not None and not self.progress:
                    self._trial = asyncio.create_task(self._try_out())

    def take_result(self, result: pb.StepResult) -> None:
        started = time.perf_counter()
        self._last_news, step = time.monotonic(), self.scheduler.in_flight.get(result.step)
        if step is None or not self._is_sound(result, step):
            last = self.members[-1]
            self._owner.pipeline_failed(self, Fault(f"worker {last.name} sent a malformed result: upgrade it", last))
            return
        seconds = max(map(operator.sub, result.busy_seconds, self.busy_seconds))
        self._row_seconds = min(self._row_seconds, seconds / sum(len(chunk.tokens) for chunk in step.chunks))
        self.busy_seconds = list(result.busy_seconds)
        self.sampling_seconds += result.sampling_seconds
        lap_start = self._lap_starts.pop(step.id)
        if not result.is_final:
            self._lap_starts[step.id] = started
        if not step.begin_sampling and all(chunk.outputs for chunk in step.chunks):  # it only decodes
            self._economy.record_lap(started - lap_start, step.guesses)
        if result.failures:
            for sequence in step.members:
                if sequence.id in result.failures and not sequence.is_finished:
                    failure = result.failures[sequence.id]
                    sequence.owner.fail((RequestError if failure.blames_request else BackendError)(failure.reason))
                    self.scheduler.finish(sequence)
        for sequence, token in self.scheduler.complete(result.step, list(result.tokens), result.is_final):
            if sequence.owner.is_over:  # a stop string lay among the guesses
                continue
            scores = result.scores.get(sequence.id)
            sequence.owner.add(token, Scores(*unpack_scores(scores)) if scores else None)
            if sequence.owner.is_over:
                self.scheduler.finish(sequence)
        self._advance()
        self.scheduling_seconds += time.perf_counter() - started

    def close(self, keepers: Collection[Member]) -> None:
        """Those in `keepers` hold on to their layers, for the next plan."""
        self._is_closed = True
        if self._trial:
            self._trial.cancel()
        for member in set(self.members):
            member.keeps_stages |= member in keepers
            member.send(pb.WorkerOrder(unload=pb.Unload(pipeline=self._key, epoch=self.epoch, keep=member in keepers)))

    async def _try_out(self) -> None:
        """A pipeline is ready once tokens have crossed every stage, and the link from the last back to the first."""
        request = Request(prompt=[0], sampling=Sampling(temperature=0), max_tokens=3, ignore_end=True)
        trial = Reply([prepare(self._model, request, self.scheduler.limits.context)])
        self.add(trial.generations[0])
        try:
            async for _ in trial.pieces():
                pass
        except LayerlineError as error:
            self._owner.pipeline_failed(self, Fault(str(error)))
            return
        self.remove(trial.generations[0])
        self.is_ready = True
        self._owner.pipeline_ready(self)

    def _is_sound(self, result: pb.StepResult, step: Step) -> bool:
        tokens, vocabulary = result.tokens, self._model.family.vocabulary
        if (len(tokens), len(result.busy_seconds)) != (len(step.sampled), len(self.members)):
            return False
        if step.guesses:  # each sequence gets one token at least
            firsts = accumulate((chunk.outputs for chunk in step.chunks[:-1]), initial=0)
            return all(NO_TOKEN <= token < vocabulary for token in tokens) and all(tokens[at] >= 0 for at in firsts)
        return all(0 <= token < vocabulary for token in tokens)

    def _drafter(self) -> Drafter | None:
        if self._model.draft:
            return ModelDrafter(self._model.draft, self._economy, self._advance)
        return NgramDrafter(self._economy) if self._model.features.draft == NGRAM else None

    def _advance(self) -> None:
        while not self._is_closed and (step := self.scheduler.next_step()):
            self._lap_starts[step.id] = time.perf_counter()
            message = step_message(self._address(0), step, min(self.scheduler.in_flight))
            self.members[0].send(pb.WorkerOrder(step=message))
        for step_id in self.scheduler.recalls():
            recall = pb.Recall(address=self._address(len(self.members) - 1), step=step_id)
            self.members[-1].send(pb.WorkerOrder(recall=recall))

    def _send_loads(self, common: pb.LoadStage) -> None:
        for index, (member, stage) in enumerate(zip(self.members, self.stages, strict=True)):
            load = pb.LoadStage(address=self._address(index), first_layer=stage.layers[0], last_layer=stage.layers[1])
            load.MergeFrom(common)
            load.slot = self.replica.stages[index].node.slot
            following = self.members[(index + 1) % len(self.members)]
            if following is not member:
                load.next_worker, load.next_address = following.name, following.hello.address
                load.next_identity = following.identity
            load.previous_identity = self.members[index - 1].identity
            member.send(pb.WorkerOrder(load=load))

    def _address(self, stage: int) -> pb.StageAddress:
        return pb.StageAddress(pipeline=self._key, epoch=self.epoch, stage=stage)
