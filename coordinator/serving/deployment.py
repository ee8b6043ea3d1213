"""One served model, with its pipelines and requests. It takes a snapshot, asks `decide`, and carries the answer out.

It calls nobody back: a method that returns a `Replan` tells the cluster whether to call `reconcile`.
"""

import logging
import math
import secrets
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from enum import IntEnum
from typing import assert_never

from ...engine.errors import LayerlineError
from ...engine.graph.batch import Limits
from ...engine.loaded_model import LoadedModel
from ...engine.prepare import Prepared, prepare
from ...engine.requests.request import Request
from ...proto import worker_pb2 as pb
from ..config.schema import ModelPolicy
from ..fleet.fleet import Fleet
from ..fleet.member import Member
from ..planning import decisions
from ..planning.backoff import RETRY_SECONDS, WorkerBackoff
from ..planning.decisions import ModelState, ModelStatus, PipelineState
from ..planning.demand import Demand
from ..planning.eviction import ANSWER_ROOM, claim_of
from ..planning.packing import Claim, Usage, left_over, usage_of
from ..planning.placement import NotYetError, check_policy, place
from ..planning.plan import Plan
from ..planning.planner import stored_layouts, whole_layouts
from ..planning.prefill import step_rows
from ..planning.replanning import Layout, Past, layouts_of
from ..planning.supply import Supply
from .blame import DEATH, FAILURE
from .defaults import with_defaults
from .model_workers import ModelWorkers
from .open_requests import OpenRequests
from .pipeline import Fault, Outcome, Pipeline, PipelineChange, PipelineSettings
from .prefetch import Prefetcher
from .residency import Residency
from .served import ServedSequence
from .tensor_server import TensorServer
from .wire import model_message

log = logging.getLogger(__name__)


class Replan(IntEnum):
    NO = 0
    IF_BROKEN = 1
    IF_BETTER = 2  # a plan that works may give way too


class Deployment:
    def __init__(self, policy: ModelPolicy, model: LoadedModel, fleet: Fleet) -> None:
        self.policy, self.name, self.model = policy, policy.served_name, model
        self.key = secrets.token_hex(8)  # workers know the model by this, since a name can pass to another file
        self.message = model_message(self.key, self.name, model)
        self.tensors = TensorServer(model)
        self.demand = Demand(model.family)
        check_policy(self.demand, policy)
        self.plan: Plan | None = None  # the latest, even if it no longer runs
        self.context = self.demand.request_tokens(policy.context or self.demand.trained_context)
        self.pipelines: list[Pipeline] = []  # one per replica
        self.spares: dict[str, str] = {}
        self.recoveries = 0
        self.requests, self.prefetcher = OpenRequests(), Prefetcher(self.message)
        self.problem = "no worker has joined: start one with `layerline worker`"  # why there is no plan
        self.residency = Residency(policy, self.requests)
        self.lacks_room = False  # its latest decision found no plan
        self._fleet, self._backoff = fleet, WorkerBackoff()
        self._status_without_plan: ModelStatus = "waiting"
        self._expected = self._warning = ""
        self._planned_for: object = None
        self._decide_at = math.inf
        self._is_alone, self._is_closed = True, False
        self._roomier_context = 0
        self._has_fitted = False  # so a lack of workers is an outage, even before it has been served
        self._earlier_layouts: list[Layout] | None = None  # of the plan that was unloaded
        self._alone: tuple[object, tuple[Plan, Supply] | LayerlineError] | None = None  # with what it was made for

    @property
    def max_running(self) -> int:
        """Requests at once. While there is no plan, as many as the least would take."""
        return sum(one.replica.running for one in self.pipelines) or self.policy.max_running or Limits.sequences

    @property
    def state(self) -> ModelStatus:
        if any(pipeline.is_serving for pipeline in self.pipelines):
            return "ready"
        is_called = self._status_without_plan == "unloaded" and self.residency.is_needed
        return "loading" if self._loading() or self._expected or is_called else self._status_without_plan

    @property
    def detail(self) -> str:
        if self.state == "ready":
            return self._warning
        text = "; ".join(pipeline.describe_loading() for pipeline in self._loading()) or self._expected or self.problem
        left = self.requests.outage.seconds_left(self.policy.recovery_wait, self._fleet.clock.now())
        return f"{text} (requests wait {max(0, left):.0f} s more)" if left < math.inf else text

    @property
    def is_intact(self) -> bool:
        """All of the plan runs, or is loading."""
        sound = [pipeline for pipeline in self._whole_pipelines() if not pipeline.interruption]
        return self.plan is not None and len(sound) == len(self.plan.replicas)

    @property
    def is_troubled(self) -> bool:
        """It cannot wait for the fleet to settle."""
        members = (member for pipeline in self.pipelines for member in pipeline.members)
        is_affected = any(member.is_away or self._fleet.is_draining(member) for member in members)
        is_closing = any(pipeline.is_closing for pipeline in self.pipelines)
        return self.plan is not None and (is_affected or is_closing or not self.is_intact)

    @property
    def queues_requests(self) -> bool:
        is_on_its_way = self.state in ("unloaded", "loading") or self._fleet.clock.now() < self._fleet.returns_end_at
        return self.requests.outage.queues_requests or ((is_on_its_way or self._has_fitted) and not self._is_closed)

    @property
    def most_context(self) -> int:
        """That a request may use: other models make room for one that needs more than `context`."""
        return max(self.context, self._roomier_context)

    @property
    def is_still_held(self) -> bool:
        return not self.was_unloaded and self.workers.brought_layers

    @property
    def was_unloaded(self) -> bool:
        return self._earlier_layouts is not None

    @property
    def needs_memory(self) -> bool:
        """To run, it would need more than it has been given."""
        return self.plan is None or self.lacks_room

    @property
    def is_busy(self) -> bool:
        """Unloading it now would throw work away."""
        is_at_work = any(not pipeline.interruption for pipeline in self.pipelines) or bool(self.residency.reserved)
        return is_at_work and (self.requests.has_begun or bool(self.residency.askers))

    @property
    def usage(self) -> Usage:
        return usage_of(self.demand, (pipeline.replica for pipeline in self.pipelines)) | self.residency.reserved

    @property
    def expires_at(self) -> float:
        return math.inf if self.state == "loading" else self.residency.expires_at

    @property
    def workers(self) -> ModelWorkers:
        return ModelWorkers(self._fleet, self.message, self.policy)

    def set_policy(self, policy: ModelPolicy) -> None:
        self.policy = policy
        self.residency.set_policy(policy)

    def claim(self, now: float) -> Claim:
        """Raises if the model would not fit even alone."""
        state = self._snapshot(self.workers.supply(self.workers.are_measured))
        basis = state.supply, state.policy, state.doubts, state.resting(now)
        if self._alone is None or self._alone[0] != basis:
            try:
                self._alone = basis, replace(state, longest_request=0).best_plan(now)
            except LayerlineError as error:
                self._alone = basis, error
        if isinstance(found := self._alone[1], LayerlineError):
            raise found.with_traceback(None)
        longest = max(state.longest_request, self.requests.longest_prompt)
        return claim_of(self.policy, self.demand, found[1], found[0], longest)

    def estimate(self, pinned: Usage, has_company: bool, now: float) -> None:
        """Finds out what context it would have if all but the pinned models made room, and whether it fits at all."""
        is_unloaded, self._roomier_context = not self.residency.is_resident, 0
        if not (is_unloaded or has_company):
            return
        try:
            claim = self.claim(now + RETRY_SECONDS)  # a load that has just failed may be tried again
        except LayerlineError as error:
            if is_unloaded:
                self._status_without_plan = "waiting" if isinstance(error, NotYetError) else "failed"
                self.problem, self._expected = self._with_training(str(error)), ""
            return
        with suppress(LayerlineError):
            plan = place(self.demand, self.policy, left_over(claim.supply, pinned)) if pinned else claim.alone
            self._roomier_context = self.demand.request_tokens(plan.context)
        if is_unloaded:
            self.context = self._roomier_context or self.demand.request_tokens(claim.alone.context)
            self._has_fitted, self._expected = True, ""
            self.rest()

    def rest(self) -> None:
        self._status_without_plan, self.problem = "unloaded", "a request loads it"
        self.requests.outage.call_off()

    def unload(self) -> None:
        """Open requests wait for the next plan."""
        if self.plan:
            self._earlier_layouts = layouts_of(self.plan)
        self._drop(self.pipelines, may_return=False)
        self.plan, self.lacks_room, self._decide_at, self._expected = None, False, math.inf, ""
        self.residency.revoke()
        self.rest()

    def touch(self) -> None:
        self.residency.last_used = self._fleet.clock.now()

    def prepare(self, request: Request, context: int, tenant: str = "") -> Prepared:
        return prepare(self.model, with_defaults(request, self.policy.defaults, self.model.system), context, tenant)

    def open(self, sequences: Sequence[ServedSequence]) -> None:
        lengths = (min(served.wanted_length, len(served.sequence.tokens) + ANSWER_ROOM) for served in sequences)
        if self.plan and self.most_context > self.context and max(lengths, default=0) > self.context:
            self.residency.is_dismissed = True  # to come back with more
        self.requests.add(sequences, are_held=not self.residency.takes_requests)
        self.touch()
        self._dispatch(self._fleet.clock.now())

    def close_request(self, served: ServedSequence) -> None:
        self.requests.remove(served)
        self.touch()
        for pipeline in self.pipelines:
            pipeline.steps.remove(served)

    def reconcile(self, supply: Supply, exact_workers: int | None, may_move: bool, is_alone: bool, now: float) -> None:
        """With `exact_workers`, each of so many gets layers. A plan that works stays, unless it `may_move`."""
        self._take_stock(now)
        policy, self._is_alone = self.policy, is_alone
        self.lacks_room &= self.is_intact and not may_move
        settings = policy.context, policy.cache_tokens, policy.goal, policy.stages, policy.prefix_cache
        broken = {(link.source, link.target): None for one in self.pipelines for link in one.broken_links.values()}
        state = replace(
            self._snapshot(replace(supply, links={**supply.links, **broken})),
            is_policy_applied=settings == self._planned_for,
            may_move=may_move,
            exact_workers=exact_workers,
        )
        for action in decisions.decide(state, now):
            self._apply(action, state, now)
            if isinstance(action, decisions.Deploy):
                self._planned_for = settings

    def obstacle(self, supply: Supply, now: float, policy: ModelPolicy | None = None) -> str:
        """Why there is no plan for `supply`, if there is none."""
        try:
            replace(self._snapshot(supply), policy=policy or self.policy, longest_request=0).best_plan(now)
        except LayerlineError as error:
            return f"{self.name}: {error}"
        return ""

    def suspend(self, reason: str, now: float) -> None:
        """Drops the pipelines that have lost a worker, and plans nothing in their place."""
        self._take_stock(now)
        if not self.pipelines:
            self._go_down(decisions.Wait("loading", reason), now)

    def wait(self, wait: decisions.Wait, now: float) -> None:
        """For memory that other models hold."""
        self._expected = ""
        if wait.has_prospect:
            self.requests.outage.call_off()
        self._go_down(wait, now)

    def expect(self, what: str) -> None:
        """Says that a plan is on its way."""
        if self.state != "failed":
            self._expected = what

    def take_event(self, member: Member, event: pb.StepResult | pb.StageReport, now: float) -> Replan:
        """One of an older plan, or from another worker than the stage's, is dropped."""
        address = event.address
        for pipeline in self.pipelines:
            if pipeline.epoch == address.epoch and [member] == pipeline.members[address.stage :][:1]:
                is_result = isinstance(event, pb.StepResult)
                outcome = pipeline.take_result(event, now) if is_result else pipeline.take_report(event, now)
                return self._follow(pipeline, outcome, now)
        return Replan.NO

    def take_findings(self, member: Member, findings: pb.Findings, now: float) -> Replan:
        if not self.prefetcher.take(member, findings):
            return Replan.NO
        if findings.problem:
            self._backoff.add(member.name, member.number, f"worker {member.name}: {findings.problem}", False, now)
        return Replan.IF_BETTER

    def tick(self, now: float) -> Replan:
        """Enforces the time limits."""
        wanted = [Replan.IF_BROKEN if now >= self._decide_at else Replan.NO]
        for pipeline in self.pipelines:
            pipeline.follow_moves()
            wanted.append(self._follow(pipeline, pipeline.check_progress(self.policy.stall_timeout, now), now))
        closing = (pipeline for pipeline in self.pipelines if pipeline.is_closing)
        if done := [one for one in closing if all(served.is_over for served in one.steps.served.values())]:
            self._drop(done)
            wanted.append(Replan.IF_BROKEN)
        if self._expire_failures(now) | self.prefetcher.forget_absent():
            wanted.append(Replan.IF_BETTER)
        outage = self.requests.outage
        if max(wanted) == Replan.NO and outage.seconds_left(self.policy.recovery_wait, now) <= 0:
            self.requests.fail_all(f"{self.name} stopped: {outage.reason}")
        elif max(wanted) == Replan.NO and outage.reason and not self.queues_requests:
            self.requests.fail_all(f"{self.name} is not ready: {outage.reason}")
        self._dispatch(now)
        return max(wanted)

    def close(self, reason: str, may_return: bool = False) -> None:
        """With `may_return`, the workers keep their layers."""
        self._drop(self.pipelines, may_return)
        self.residency.revoke()
        self._status_without_plan, self.problem, self._expected, self._is_closed = "waiting", reason, "", True
        self.requests.fail_all(f"{self.name} stopped: {reason}")

    def _snapshot(self, supply: Supply) -> ModelState:
        fleet, unfinished = self._fleet, self.requests.unfinished
        return ModelState(
            demand=self.demand,
            policy=self.policy,
            supply=supply,
            past=self._past(),
            pipelines=tuple(map(self._pipeline_state, self.pipelines)),
            has_members=bool(fleet.present()),
            flapping=[name for name, member in fleet.members.items() if fleet.is_flapping(member)],
            failures=dict(self._backoff.failures),
            longest_request=max((len(served.sequence.tokens) for served in unfinished), default=0),
            longest_wanted=max((served.wanted_length for served in unfinished), default=0),
            returns_end_at=fleet.returns_end_at,
            silence=fleet.silence,
        )

    def _pipeline_state(self, pipeline: Pipeline) -> PipelineState:
        fleet, absent = self._fleet, [member for member in pipeline.members if member.is_away]
        return PipelineState(
            is_ready=pipeline.is_ready,
            is_draining=any(map(fleet.is_draining, pipeline.members)),
            interruption=pipeline.interruption,
            interrupted_at=pipeline.interrupted_at,
            changed_at=pipeline.changed_at,
            silent_since=min((member.last_heard for member in absent), default=None),
            may_return=not any(fleet.is_flapping(member) or fleet.is_draining(member) for member in absent),
            cached_work=pipeline.cached_work,
        )

    def _past(self) -> Past:
        """With no plan of its own yet, a coordinator goes by what the workers held for an earlier one."""
        stored = self.workers.stored_layers()
        if self.plan:
            return Past(layouts_of(self.plan), stored, self.plan)
        if self._earlier_layouts is not None:
            return Past(self._earlier_layouts, stored, was_unloaded=True)
        if held := whole_layouts(self.workers.holdings(), self.demand.layers):
            return Past(held, stored)
        return Past(stored_layouts(stored, self.demand.layers), stored, was_unloaded=True)

    def _apply(self, action: decisions.Action, state: ModelState, now: float) -> None:
        self._warning = ""
        match action:
            case decisions.Deploy(plan, spares):
                self.spares, self.residency.reserved = spares, Usage()
                self._deploy(plan, state.is_policy_applied, now)
            case decisions.Keep(spares, warning):
                self.spares, self._warning = self.spares if spares is None else spares, warning
                self.residency.reserved = Usage()
                if warning:
                    log.warning("%s: %s", self.name, warning)
            case decisions.Prefetch(worker, layers):
                self.prefetcher.fetch(self._fleet.members[worker], layers)
                for pipeline in self.pipelines:  # they serve on meanwhile
                    pipeline.is_closing = False
            case decisions.FinishAnswers():
                for pipeline in self.pipelines:
                    pipeline.is_closing = any(map(self._fleet.is_draining, pipeline.members))
            case decisions.LackRoom():
                is_content = state.is_intact and state.is_policy_applied and not self.is_troubled
                self.lacks_room, self.residency.reserved = not is_content, Usage()
            case decisions.Expect(what):
                self._expected = what
            case decisions.Wait():
                self._go_down(action, now)
            case decisions.DecideAgain(at):
                self._decide_at = at
            case _:
                assert_never(action)

    def _follow(self, pipeline: Pipeline, outcome: Outcome, now: float) -> Replan:
        if isinstance(outcome, Fault):
            return self._fail(pipeline, outcome, now)
        if outcome == PipelineChange.READY:
            log.info("%s is ready, with a context of %d", self.name, self.context)
            self.residency.begin_turn(now)
            self._has_fitted = False  # from now on its outage keeps the count
            self._backoff.clear([member.name for member in pipeline.members])
            self._status_without_plan, self.problem = "loading", ""
            self._dispatch(now)
        return Replan.IF_BROKEN if outcome == PipelineChange.LINK else Replan.NO

    def _fail(self, pipeline: Pipeline, fault: Fault, now: float) -> Replan:
        log.warning("%s: %s", self.name, fault.reason)
        if self.requests.suspect(fault.suspects, FAILURE, fault.reason):
            self._backoff.forget_failed_steps()
        elif fault.culprit:
            self._backoff.add(fault.culprit.name, fault.culprit.number, fault.reason, pipeline.is_ready, now)
        self._drop([pipeline])
        if pipeline.is_ready or fault.culprit:
            return Replan.IF_BROKEN
        self._go_down(decisions.Wait("failed", fault.reason), now)  # the same plan would come next
        self._decide_at = now + RETRY_SECONDS
        return Replan.NO

    def _take_stock(self, now: float) -> None:
        """Brings the pipelines up to date with the fleet."""
        self._expected, self._decide_at = "", math.inf
        broken = [pipeline for pipeline in self.pipelines if pipeline not in self._whole_pipelines()]
        for pipeline in broken:
            if dead := [member.name for member in pipeline.members if member.has_died]:
                self.requests.suspect(pipeline.steps.in_flight(), DEATH, f"worker {dead[0]} died")
        self._drop(broken)
        self._expire_failures(now)
        for pipeline in self.pipelines:
            was_interrupted = bool(pipeline.interruption)
            pipeline.is_closing &= any(map(self._fleet.is_draining, pipeline.members))
            pipeline.notice_interruption(now)
            if was_interrupted and not pipeline.interruption:
                log.info("%s carries on where it stopped", self.name)
                self._status_without_plan, self.problem = "loading", ""
                self.requests.outage.set_reason("", now)
        self._dispatch(now)

    def _deploy(self, plan: Plan, is_policy_applied: bool, now: float) -> None:
        """Replicas that the new plan has too stay as they are."""
        self.recoveries += self.plan is not None and not self.is_intact
        context = self.demand.request_tokens(plan.context)
        layouts = [replica.layout for replica in plan.replicas] if is_policy_applied and context == self.context else []
        dropped = [one for one in self.pipelines if one.interruption or one.replica.layout not in layouts]
        for pipeline in dropped:
            pipeline.record_broken_links()
        self._drop(dropped)
        self.plan, self.context, self._has_fitted = plan, context, True
        self.requests.outage.set_reason("", now)
        kept, policy = [pipeline.replica.layout for pipeline in self.pipelines], self.policy
        allows_larger = is_policy_applied and self._is_alone  # or it would hold memory that counts as free
        for replica in (replica for replica in plan.replicas if replica.layout not in kept):
            members = [self._fleet.members[node.worker] for node, _ in replica.stages]
            places = ", ".join(f"{node.worker} {layers[0]}-{layers[-1]}" for node, layers in replica.stages)
            log.info("Placing %s: %s", self.name, places)
            sizes = plan.context, self.demand.window, step_rows(self.demand, replica.stages)
            settings = PipelineSettings(*sizes, policy.goal, policy.prefix_cache, allows_larger)
            self.pipelines.append(Pipeline(self.message, self.model, replica, members, settings, now))

    def _with_training(self, reason: str) -> str:
        is_training = any(member.training_bytes for member in self._fleet.present())
        return reason + "; a training job holds memory until it ends" * is_training

    def _go_down(self, wait: decisions.Wait, now: float) -> None:
        wait = wait if wait.has_prospect else wait._replace(reason=self._with_training(wait.reason))
        if wait.reason != self.problem:
            log.info("%s is not ready: %s", self.name, wait.reason)
        self._status_without_plan, self.problem = wait.status, wait.reason
        self.requests.outage.queues_requests |= self._has_fitted and wait.status == "waiting"
        self._has_fitted &= wait.has_prospect
        may_recover = wait.has_prospect or self.state == "ready" or self._loading()
        self.requests.outage.set_reason("" if may_recover else wait.reason, now)

    def _dispatch(self, now: float) -> None:
        if self.residency.takes_requests:
            self.requests.held.clear()
        self.requests.dispatch(self.pipelines, self.context, self.policy.recovery_wait, now)

    def _expire_failures(self, now: float) -> bool:
        return self._backoff.expire({name: member.number for name, member in self._fleet.members.items()}, now)

    def _loading(self) -> list[Pipeline]:
        return [pipeline for pipeline in self.pipelines if not (pipeline.is_ready or pipeline.interruption)]

    def _whole_pipelines(self) -> list[Pipeline]:
        """Those whose workers are all still members, and still among the model's `workers`."""
        return [
            one for one in self.pipelines if all(self._fleet.has(m) and self.workers.includes(m) for m in one.members)
        ]

    def _drop(self, pipelines: list[Pipeline], may_return: bool = True) -> None:
        for pipeline in pipelines:
            keepers = (
                one for one in pipeline.members if self.workers.includes(one) and not self._fleet.is_draining(one)
            )
            pipeline.close(list(keepers) if may_return else [])
        self.pipelines = [pipeline for pipeline in self.pipelines if pipeline not in pipelines]
