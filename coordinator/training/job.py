"""A training job. It keeps a copy of the optimizer, so that a new plan can go on from the latest step."""

import asyncio
import logging
import math
import secrets
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from ...engine.errors import RequestError, UnavailableError
from ...engine.training.optimizer import Update, learning_rate
from ...engine.training.schedule import micro_batches
from ...engine.training.stage import MicroBatch
from ...proto import worker_pb2 as pb
from ...proto.coordinator_pb2 import TrainEvent, TrainingStatus
from ...proto.training import CHECKPOINT, pieces_of
from ..cluster import Cluster
from ..config.schema import ModelPolicy
from ..fleet.member import Member
from ..planning.packing import Usage
from ..planning.supply import Supply
from ..planning.training import TrainingPlan, plan_training, why_no_plan
from ..serving.deployment import Deployment
from ..serving.model_workers import ModelWorkers
from ..serving.tensor_server import TensorServer
from ..serving.wire import model_message
from .pipeline import Interruption, TrainingPipeline
from .preparation import PreparedJob
from .progress import JobProgress
from .supply import training_supply

log = logging.getLogger(__name__)

_POLL_SECONDS, _RETRY_SECONDS = 0.05, 1.0
_SAVE_SECONDS = 300.0
_MOST_INTERRUPTIONS = 8  # with no step between them
_LOCAL_WAIT_SECONDS = 5.0  # nobody restarts the workers of `train --workers`, but they return after Ctrl-Z

Send = Callable[[TrainEvent], Awaitable[None]]


class _Option(NamedTuple):
    unloads: list[Deployment]
    supply: Supply  # that the job would then have


class Stopped(Exception):
    """The client has asked for that."""


class TrainingJob:
    def __init__(
        self, prepared: PreparedJob, policy: Callable[[], ModelPolicy], cluster: Cluster, save_every: int, send: Send
    ) -> None:
        """`policy` gives the model's present entry, of which `workers` and `recovery_wait` count."""
        self.prepared, self.model, self.key = prepared, prepared.model, secrets.token_hex(8)
        self.message, self.tensors = model_message(self.key, prepared.name, self.model), TensorServer(self.model)
        self.progress = JobProgress(prepared, cluster.fleet.clock)
        self.pipeline: TrainingPipeline | None = None
        self._policy, self._cluster, self._save_every, self._send = policy, cluster, save_every, send
        self._checkpoint, self._fleet = prepared.checkpoint, cluster.fleet
        self._failed: dict[tuple[Member, int], str] = {}  # devices, with why
        self._saved_step, self._saved_at = self._checkpoint.step, self._fleet.clock.now()
        self._uses_all = cluster.is_local and len(self._fleet.members) > 1  # a lone worker may use all its devices
        self._notes: list[str] = []  # for the client, with the next report
        self._is_stopping = False

    @property
    def workers(self) -> ModelWorkers:
        return ModelWorkers(self._fleet, self.message, self._policy())

    def status(self) -> TrainingStatus:
        return self.progress.summary()

    def take_report(self, member: Member, report: pb.StageReport) -> None:
        if self.pipeline:
            self.pipeline.take_report(member, report)

    def obstacle_without(self, worker: str) -> str:
        """Why the job could not go on without that worker, if so."""
        if not (self.pipeline and any(member.name == worker for member in self.pipeline.members)):
            return ""
        try:
            option = self._options()[-1]
        except UnavailableError:
            return ""
        rest = option.supply.only([name for name in option.supply.workers if name != worker])
        fits = rest.nodes and plan_training(self.prepared.needs, self.prepared.workload, rest, False)
        return "" if fits else "the training job would not fit on the others"

    def stop(self) -> None:
        self._is_stopping = True
        if self.pipeline:
            self.pipeline.interrupt(Stopped())

    async def run(self) -> bool:
        """Returns whether all the steps are done. If not, or if the workers fail it, it has sent a checkpoint."""
        try:
            await self._run_plans()
            return True
        except Stopped:
            await self._save()
            return False
        except UnavailableError:
            await self._save()
            raise
        finally:
            self._fleet.reserve_for_training({})
            self._cluster.memory_changed()

    async def report(self, state: str, detail: str = "") -> None:
        self.progress.state, self.progress.detail = state, detail
        while self._notes:
            await self._send(TrainEvent(note=self._notes.pop(0)))
        await self._send(TrainEvent(status=self.progress.news()))

    async def _run_plans(self) -> None:
        interrupted_at: list[int] = []  # the steps
        while self._checkpoint.step < self.prepared.schedule.steps or self._needs_eval(self._checkpoint.step):
            plan = await (self._plan_again() if interrupted_at else self._plan())
            self.pipeline = pipeline = TrainingPipeline(self.message, self.prepared.shape, plan, self._fleet)
            try:
                await self._load(pipeline)
                await self._train(pipeline)
            except Interruption as interruption:
                interrupted_at.append(step := self._checkpoint.step)
                if interrupted_at.count(step) > _MOST_INTERRUPTIONS:
                    raise UnavailableError(f"training keeps being interrupted: {interruption}") from None
                if interruption.culprit:
                    self._failed[interruption.culprit] = str(interruption)
                self.progress.recoveries += 1
                log.info("Training goes on from step %d, since %s", step, interruption)
                self._notes.append(f"Going on from step {step}, since {interruption}")
            finally:
                self.pipeline = None
                pipeline.close()

    async def _plan(self) -> TrainingPlan:
        """Served models stay if there is room. If not, idle ones are unloaded, the longest unused first."""
        self._cluster.measure_for_training()
        while True:
            while not self._cluster.is_measured:
                await self._pause(_POLL_SECONDS)
            options = self._options()
            outcome = await asyncio.to_thread(self._first_plan, options)
            if (options[-1] if isinstance(outcome, str) else outcome[0]) in self._options():  # or the fleet has changed
                break
        if isinstance(outcome, str):
            names = ", ".join(one.name for one in self._cluster.loaded_deployments() if one not in options[-1].unloads)
            hint = f". `layerline unload` would free the memory of {names}" * bool(names)
            raise UnavailableError("; ".join([*self._failed.values(), f"{outcome}{hint}"]))
        for deployment in outcome[0].unloads:
            self._cluster.unload_for_training(deployment)
        # It stays reserved between two plans, or a served model could take it meanwhile.
        self._fleet.reserve_for_training(
            {(one.node.worker, one.node.device_index): one.memory for one in outcome[1].stages}
        )
        self._notes += [
            f"{one.name} is unloaded to make room. It may not fit again until the job ends"
            for one in outcome[0].unloads
        ]
        return outcome[1]

    def _options(self) -> list[_Option]:
        loaded = sorted(self._cluster.loaded_deployments(), key=lambda one: one.residency.last_used)
        idle, options = [one for one in loaded if not (one.residency.is_pinned or one.residency.has_askers)], []
        for unloads in (idle[:count] for count in range(len(idle) + 1)):
            taken = sum((one.usage for one in loaded if one not in unloads), Usage())
            supply = training_supply(self.workers, taken, self._failed, self._uses_all)
            if not supply.nodes:
                why = "no worker that can train has joined, among those that this model may use: start one"
                raise UnavailableError(next(reversed(self._failed.values()), why))
            options.append(_Option(unloads, supply))
        return options

    def _first_plan(self, options: list[_Option]) -> tuple[_Option, TrainingPlan] | str:
        needs, load = self.prepared.needs, self.prepared.workload
        for option in options:
            if plan := plan_training(needs, load, option.supply, self._uses_all):
                return option, plan
        return why_no_plan(needs, load, options[-1].supply, self._uses_all)

    async def _plan_again(self) -> TrainingPlan:
        clock = self._fleet.clock
        deadline = clock.now() + (_LOCAL_WAIT_SECONDS if self._cluster.is_local else self._policy().recovery_wait)
        while True:
            try:
                return await self._plan()
            except UnavailableError as error:
                await self._save()
                await self.report("waiting", f"{error} (waiting {max(0, deadline - clock.now()):.0f} s more)")
                if clock.now() >= deadline:
                    raise
                await self._pause(_RETRY_SECONDS)

    async def _pause(self, seconds: float) -> None:
        await asyncio.sleep(seconds)
        if self._is_stopping:
            raise Stopped

    async def _load(self, pipeline: TrainingPipeline) -> None:
        self.progress.stages = pipeline.stages
        while shown := dict(pipeline.progress):
            await self.report(
                "loading", "; ".join(f"{pipeline.members[at].name}: {text}" for at, text in shown.items())
            )
            await pipeline.until(lambda shown=shown: pipeline.progress != shown)
        await self.report("training")

    async def _train(self, pipeline: TrainingPipeline) -> None:
        """The copy of the optimizer takes each step while the stages are at the next."""
        settings, schedule = self.prepared.settings, self.prepared.schedule
        copying = asyncio.ensure_future(self._evaluate(pipeline, self._checkpoint.step))
        try:
            await copying
            self.progress.start_timing()
            for step in range(self._checkpoint.step + 1, schedule.steps + 1):
                loss, squares, targets, tokens = await self._pass(pipeline, schedule.examples(step), trains=True)
                self.progress.count(tokens)
                await asyncio.shield(copying)
                if not math.isfinite(loss + squares):
                    raise RequestError(
                        f"at step {step} the loss or its gradient is not a number: lower --lr, or check the model"
                    )
                norm = math.sqrt(squares) / targets
                clip = min(1, settings.max_grad_norm / (norm + 1e-6)) if settings.max_grad_norm else 1
                rate = learning_rate(settings.lr, step, settings.warmup_steps(schedule.steps), schedule.steps)
                update = Update.of(step, rate, settings.weight_decay, clip / targets)
                copying = asyncio.ensure_future(self._copy_step(pipeline, pipeline.update(update), update, loss))
                if self._needs_eval(step):
                    await asyncio.shield(copying)
                    await self._evaluate(pipeline, step)
                    self.progress.start_timing()
            await asyncio.shield(copying)
        finally:
            pipeline.interrupt(Stopped())
            await asyncio.gather(copying, return_exceptions=True)  # it must not be left half done

    async def _pass(
        self, pipeline: TrainingPipeline, examples: list[MicroBatch], trains: bool
    ) -> tuple[float, float, int, int]:
        """The mean loss, the sum of squares of the summed loss's gradients, and the numbers of targets and tokens."""
        if barred := [member.name for member in pipeline.members if not self.workers.includes(member)]:
            raise Interruption(f"the model's `workers` now leaves {barred[0]} out")
        if self._is_stopping:
            raise Stopped
        tokens = sum(len(one.tokens) for one in examples)
        most = self.prepared.schedule.batch_size, pipeline.plan.micro_batch_tokens(tokens)
        batches = list(micro_batches(examples, *most))
        loss, squares = await pipeline.run(batches, trains)
        targets = sum(batch.target_count for batch in batches)
        return loss / targets, squares, targets, tokens

    async def _copy_step(self, pipeline: TrainingPipeline, number: int, update: Update, loss: float) -> None:
        checkpoint = self._checkpoint
        await asyncio.to_thread(checkpoint.optimizer.apply, await pipeline.gradients(number), update)
        checkpoint.losses.append(loss)
        await self.report("training")
        is_due = self._fleet.clock.now() - self._saved_at > _SAVE_SECONDS
        if checkpoint.step % self._save_every == 0 if self._save_every else is_due:
            await self._save()

    def _needs_eval(self, step: int) -> bool:
        """Before the first step, and after each epoch."""
        is_due = step % self.prepared.schedule.epoch_steps == 0 and step not in self._checkpoint.eval_losses
        return is_due and self.prepared.eval is not None

    async def _evaluate(self, pipeline: TrainingPipeline, step: int) -> None:
        if self.prepared.eval and self._needs_eval(step):
            self._checkpoint.eval_losses[step], *_ = await self._pass(
                pipeline, self.prepared.eval.sequences, trains=False
            )
            await self.report("training")

    async def _save(self) -> None:
        if self._checkpoint.step > self._saved_step:
            self._saved_step, self._saved_at = self._checkpoint.step, self._fleet.clock.now()
            for piece in pieces_of(CHECKPOINT, await asyncio.to_thread(self._checkpoint.encode)):
                await self._send(TrainEvent(piece=piece))
