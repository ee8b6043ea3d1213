"""One replica, running: its stages on their workers, and the steps that flow through them."""

import asyncio
import secrets
from collections.abc import Callable
from dataclasses import asdict

from ..engine.batch import Limits
from ..engine.chat.prepare import prepare
from ..engine.errors import BackendError, LayerlineError, RequestError
from ..engine.reply import Scores, StageInfo
from ..engine.request import Request, Sampling
from ..engine.stored_model import StoredModel
from ..proto import worker_pb2 as pb
from ..proto.channels import MAX_HIDDEN_BYTES
from ..proto.scores import unpack_scores
from .fleet import Member
from .generation import Generation, Reply
from .messages import step_message
from .planning.plan import Replica
from .scheduler import Scheduler, Shape

_CACHED_PROMPT_WORTH = 2  # requests: how much busier a replica may be and still get a follow-up turn


class Pipeline:
    def __init__(
        self,
        message: pb.Model,
        model: StoredModel,
        replica: Replica,
        members: list[Member],
        context: int,
        keeps_prefixes: bool,
        on_ready: Callable[["Pipeline"], None],
        on_failure: Callable[["Pipeline", str, Member | None], None],
    ) -> None:
        """`members` has the worker of each stage. They are told to load at once."""
        self.replica, self.members = replica, members
        self.epoch = secrets.randbits(63)  # unlike a counter, never repeats after a restart
        self.is_ready = False
        self.generations: set[Generation] = set()
        self.progress: dict[int, str] = dict.fromkeys(range(len(members)), "starting")  # of stages still loading
        self.busy_seconds = [0.0] * len(members)
        self.stages = [
            StageInfo(node.worker, node.backend, node.device, (layers[0], layers[-1]))
            for node, layers in replica.stages
        ]
        self._key, self._model, self._on_ready, self._on_failure = message.key, model, on_ready, on_failure
        self._trial: asyncio.Task[None] | None = None
        rows = min(MAX_HIDDEN_BYTES // (4 * model.family.width), *(node.rows for node, _ in replica.stages))
        limits = Limits(replica.pages, context, rows, states=replica.states)
        devices = (
            m.hello.devices[(node.helper or node).slot] for m, (node, _) in zip(members, replica.stages, strict=True)
        )
        self.scheduler = Scheduler(Shape(len(members), limits, min(d.efficient_rows for d in devices)), keeps_prefixes)
        self._send_loads(pb.LoadStage(model=message, **asdict(limits)))

    def add(self, generation: Generation) -> None:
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
        bonus = _CACHED_PROMPT_WORTH * self.scheduler.pool.cached_length(tokens) / len(tokens)
        return (len(self.generations) + 1 - bonus) / self.replica.total_rate

    def describe_loading(self) -> str:
        loading = (f"{self.members[stage].name}: {text}" for stage, text in self.progress.items())
        return "; ".join(loading) or "the first tokens are on their way round the ring"

    def take_report(self, report: pb.StageReport) -> None:
        stage = report.address.stage
        if report.failure:
            member = self.members[stage]
            self._on_failure(self, f"worker {member.name}: {report.failure}", None if report.blames_link else member)
        elif not report.loaded:
            self.progress[stage] = report.progress
        elif self.progress.pop(stage, None) is not None and not self.progress:
            self._trial = asyncio.create_task(self._try_out())

    def take_result(self, result: pb.StepResult) -> None:
        self.busy_seconds = list(result.busy_seconds)
        if result.failures:
            for sequence in self.scheduler.in_flight[result.step].members:
                if sequence.id in result.failures and not sequence.is_finished:
                    failure = result.failures[sequence.id]
                    sequence.owner.fail((RequestError if failure.blames_request else BackendError)(failure.reason))
                    self.scheduler.finish(sequence)
        for sequence, token in self.scheduler.complete(result.step, list(result.tokens), result.is_final):
            scores = result.scores.get(sequence.id)
            sequence.owner.add(token, Scores(*unpack_scores(scores)) if scores else None)
            if sequence.owner.is_over:
                self.scheduler.finish(sequence)
        self._advance()

    def close(self) -> None:
        if self._trial:
            self._trial.cancel()
        for member in set(self.members):
            member.send(pb.WorkerOrder(unload=pb.Unload(pipeline=self._key, epoch=self.epoch)))

    async def _try_out(self) -> None:
        """A pipeline is ready once tokens have crossed every stage, and the link from the last back to the first."""
        request = Request(prompt=[0], sampling=Sampling(temperature=0), max_tokens=3, ignore_end=True)
        trial = Reply([prepare(self._model, request, self.scheduler.limits.context)])
        self.add(trial.generations[0])
        try:
            async for _ in trial.pieces():
                pass
        except LayerlineError as error:
            self._on_failure(self, str(error), None)
            return
        self.remove(trial.generations[0])
        self.is_ready = True
        self._on_ready(self)

    def _advance(self) -> None:
        while step := self.scheduler.next_step():
            self.members[0].send(pb.WorkerOrder(step=step_message(self._address(0), step)))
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
            member.send(pb.WorkerOrder(load=load))

    def _address(self, stage: int) -> pb.StageAddress:
        return pb.StageAddress(pipeline=self._key, epoch=self.epoch, stage=stage)
