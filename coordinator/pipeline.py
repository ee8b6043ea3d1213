"""One plan, carried out: its stages on their workers, and the steps that flow through them."""

import secrets
from collections.abc import Callable

from ..engine.batch import Limits
from ..engine.errors import BackendError, RequestError
from ..engine.reply import Scores, StageInfo
from ..engine.stored_model import StoredModel
from ..proto import worker_pb2 as pb
from ..proto.channels import MAX_HIDDEN_BYTES
from .fleet import Member
from .generation import Generation
from .messages import load_message, step_message
from .placement import Placement
from .scheduler import Scheduler, Shape


class Pipeline:
    def __init__(
        self,
        name: str,
        model: StoredModel,
        placement: Placement,
        members: list[Member],
        keeps_prefixes: bool,
        on_loaded: Callable[[], None],
        on_failure: Callable[[str], None],
    ) -> None:
        """`members` has the worker of each stage. They are told to load at once."""
        self.name, self.placement, self.members = name, placement, members
        self.epoch = secrets.randbits(63)  # unlike a counter, never repeats after a restart
        self.progress: dict[int, str] = dict.fromkeys(range(len(members)), "starting")  # of stages still loading
        self.busy_seconds = [0.0] * len(members)
        self.stages = [
            StageInfo(member.name, member.hello.backend, member.hello.device, (layers[0], layers[-1]))
            for member, (_, layers) in zip(members, placement.stages, strict=True)
        ]
        self._on_loaded, self._on_failure = on_loaded, on_failure
        rows = min(MAX_HIDDEN_BYTES // (4 * model.family.width), *(member.hello.max_rows for member in members))
        limits = Limits(placement.pages, placement.context, rows)
        efficient_rows = min(member.hello.efficient_rows for member in members)
        self.scheduler = Scheduler(Shape(len(members), limits, efficient_rows), keeps_prefixes)
        self._send_loads(load_message(name, model.file, limits))

    def add(self, generation: Generation) -> None:
        generation.stages = self.stages
        self.scheduler.add(generation.sequence)
        self._advance()

    def remove(self, generation: Generation) -> None:
        self.scheduler.finish(generation.sequence)
        self._advance()

    def take_report(self, report: pb.StageReport) -> None:
        stage = report.address.stage
        if report.failure:
            self._on_failure(f"worker {self.members[stage].name}: {report.failure}")
        elif not report.loaded:
            self.progress[stage] = report.progress
        elif self.progress.pop(stage, None) is not None and not self.progress:
            self._on_loaded()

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
            top = list(zip(scores.top_tokens, scores.top_logprobs, strict=True)) if scores else []
            sequence.owner.add(token, Scores(scores.logprob, top) if scores else None)
            if sequence.owner.is_over:
                self.scheduler.finish(sequence)
        self._advance()

    def close(self) -> None:
        for member in set(self.members):
            member.send(pb.WorkerOrder(unload=pb.Unload(pipeline=self.name, epoch=self.epoch)))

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
            following = self.members[(index + 1) % len(self.members)]
            if following is not member:
                load.next_worker, load.next_address = following.name, following.hello.address
            member.send(pb.WorkerOrder(load=load))

    def _address(self, stage: int) -> pb.StageAddress:
        return pb.StageAddress(pipeline=self.name, epoch=self.epoch, stage=stage)
