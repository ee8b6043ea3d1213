"""One served model: keeps its pipelines the ones that the fleet calls for."""

import logging
import math
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

from ..engine.errors import LayerlineError
from ..engine.stored_model import StoredModel
from .fleet import Fleet
from .messages import model_message
from .pipeline import Fault, Pipeline
from .planner import Planner
from .planning.continuity import Past, is_worth_a_move, loading_seconds, spares_beside
from .planning.demand import Demand
from .planning.placement import NotYetError, check_policy
from .planning.plan import Plan
from .planning.supply import Supply
from .policy import ModelPolicy
from .prefetch import Prefetcher
from .requests import DEATH, FAILURE, OpenRequests
from .setbacks import RETRY_SECONDS
from .tensor_server import TensorServer

log = logging.getLogger(__name__)

State = Literal["waiting", "loading", "ready", "failed"]


class Deployment:
    def __init__(
        self, policy: ModelPolicy, model: StoredModel, fleet: Fleet, plan_for: Callable[["Deployment", bool], None]
    ) -> None:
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
        self.requests = OpenRequests(self)
        self._fleet, self._plan_for, self._planner = fleet, plan_for, Planner(self.message, self.demand, fleet)
        self.prefetcher = Prefetcher(self.message, fleet, self._planner.setbacks, lambda: self.replan(may_move=True))
        self._problem: tuple[State, str] = "waiting", "no worker has joined: start one with `layerline worker`"
        self._expected = self._warning = ""
        self._planned_for: object = None
        self._replan_at = math.inf

    @property
    def state(self) -> State:
        if any(pipeline.is_serving for pipeline in self.pipelines):
            return "ready"
        return "loading" if self._loading() or self._expected else self._problem[0]

    @property
    def detail(self) -> str:
        if self.state == "ready":
            return self._warning
        text = (
            "; ".join(pipeline.describe_loading() for pipeline in self._loading()) or self._expected or self._problem[1]
        )
        left = self.requests.seconds_left()
        return f"{text} (requests wait {max(0, left):.0f} s more)" if left < math.inf else text

    @property
    def problem(self) -> str:
        """Why there is no plan, if there is none."""
        return self._problem[1]

    @property
    def is_intact(self) -> bool:
        """All of the plan runs, or is loading."""
        sound = [pipeline for pipeline in self._whole_pipelines() if not pipeline.interruption]
        return self.plan is not None and len(sound) == len(self.plan.replicas)

    @property
    def is_troubled(self) -> bool:
        """It cannot wait for the fleet to settle."""
        members = (member for pipeline in self.pipelines for member in pipeline.members)
        is_affected = any(m.is_away or self._fleet.is_draining(m) for m in members)
        return self.plan is not None and (
            is_affected or not self.is_intact or any(p.is_closing for p in self.pipelines)
        )

    def reconcile(
        self, supply: Supply, others: Sequence["Deployment"], exact_workers: int | None, may_move: bool
    ) -> None:
        """With `exact_workers`, each of so many gets layers. A plan that works stays, unless it `may_move`."""
        self._take_stock()
        policy, (tokens, wanted_tokens) = self.policy, self.requests.longest()
        neighbours = [(other.key, other.policy.stages) for other in others]
        wishes = neighbours, policy.context, policy.cache_tokens, policy.goal, policy.stages, policy.prefix_cache
        is_as_wished = wishes == self._planned_for
        is_steady = self.is_intact and not self._draining_pipelines()
        if is_steady and not may_move:
            return
        self._warning = ""
        broken = {(link.source, link.target): None for p in self.pipelines for link in p.broken_links.values()}
        try:
            best, supply = self._planner.best(
                policy, replace(supply, links={**supply.links, **broken}), tokens, exact_workers
            )
        except LayerlineError as error:
            self._do_without_plan(error, is_as_wished, len(supply.workers) == exact_workers)
            return
        past = self._planner.past(self.plan, policy.goal)
        if self.plan and is_steady and is_as_wished and not is_worth_a_move(self.plan, best, policy.goal):
            self.spares = spares_beside(self.plan, best, supply) | self._planner.doubts()
            return
        if not (self.plan or past.layouts or policy.stages) and time.monotonic() < self._fleet.returns_end_at:
            self._expected, self._replan_at = "its workers are coming back", self._fleet.returns_end_at
            return
        keeps_places = (self.plan is None or (is_as_wished and not is_steady)) and not exact_workers
        plan = self._planner.successor(policy, supply, past, best, wanted_tokens) if keeps_places else best
        if is_as_wished and self._puts_off(plan, supply, past, tokens):
            return
        self._carry_out(plan, is_as_wished)
        self._planned_for = wishes

    def obstacle(self, supply: Supply, policy: ModelPolicy | None = None) -> str:
        """Why there is no plan for `supply`, if there is none."""
        try:
            self._planner.best(policy or self.policy, supply, 0, None)
        except LayerlineError as error:
            return f"{self.name}: {error}"
        return ""

    def suspend(self, reason: str) -> None:
        """Drops the pipelines that have lost a worker, and plans nothing in their place."""
        self._take_stock()
        if not self.pipelines:
            self._go_down("loading", reason)

    def expect(self, what: str) -> None:
        """Says that a plan is on its way."""
        if self.state != "failed":
            self._expected = what

    def tick(self) -> None:
        for pipeline in self.pipelines:
            pipeline.follow_moves()
            pipeline.check_progress(self.policy.stall_timeout)
        if done := [p for p in self.pipelines if p.is_closing and all(g.is_over for g in p.generations)]:
            self._drop(done)
        is_forgiven = self._planner.setbacks.expire(list(self._fleet.members.values()))
        if is_forgiven or done or time.monotonic() >= self._replan_at:
            self.replan(may_move=is_forgiven)
        self.requests.tick()

    def close(self, reason: str, may_return: bool = False) -> None:
        """With `may_return`, the workers keep their layers."""
        self._drop(self.pipelines, may_return)
        self._problem = "waiting", reason
        self.requests.fail_all(reason)

    def replan(self, may_move: bool = False) -> None:
        self._plan_for(self, may_move)

    def pipeline_ready(self, pipeline: Pipeline) -> None:
        log.info("%s is ready, with a context of %d", self.name, self.context)
        self._planner.setbacks.clear(pipeline.members)
        self._problem = "loading", ""
        self.requests.dispatch()

    def pipeline_failed(self, pipeline: Pipeline, fault: Fault) -> None:
        log.warning("%s: %s", self.name, fault.reason)
        if self.requests.suspect(fault.suspects, FAILURE, fault.reason):
            self._planner.setbacks.pardon_steps()
        elif fault.culprit:
            self._planner.setbacks.add(fault.culprit, fault.reason, in_step=pipeline.is_ready)
        self._drop([pipeline])
        if pipeline.is_ready or fault.culprit:
            self.replan()
        else:  # the same plan would come next
            self._go_down("failed", fault.reason)
            self._replan_at = time.monotonic() + RETRY_SECONDS

    def _take_stock(self) -> None:
        self._expected, self._replan_at = "", math.inf
        broken = [pipeline for pipeline in self.pipelines if pipeline not in self._whole_pipelines()]
        for pipeline in broken:
            if dead := [member.name for member in pipeline.members if member.has_died]:
                self.requests.suspect(pipeline.in_flight, DEATH, f"worker {dead[0]} died")
        self._drop(broken)
        self._planner.setbacks.expire(list(self._fleet.members.values()))
        for pipeline in self.pipelines:
            was_interrupted = bool(pipeline.interruption)
            pipeline.is_closing = False
            pipeline.notice_interruption()
            if was_interrupted and not pipeline.interruption:
                log.info("%s carries on where it stopped", self.name)
                self._problem = "loading", ""
                self.requests.set_outage("")
        self.requests.dispatch()

    def _do_without_plan(self, error: LayerlineError, is_as_wished: bool, is_complete: bool) -> None:
        """What runs, or may run again, is not given up for what cannot."""
        for pipeline in self._draining_pipelines():
            pipeline.is_closing = True
        if self.is_intact:
            if not is_as_wished:
                self._warning = f"it keeps its earlier plan, since {error}"
                log.warning("%s: %s", self.name, self._warning)
        elif failures := self._planner.setbacks.resting():
            self._go_down("failed", "; ".join(failures.values()))
            self._replan_at = self._planner.setbacks.next_retry()
        else:
            reason = str(error)
            if cause := next((pipeline.interruption for pipeline in self.pipelines if pipeline.interruption), ""):
                rest = "nothing can take its place" if self.policy.stages or not self._fleet.present() else reason
                reason = f"{cause}; {rest}"
            may_change = isinstance(error, NotYetError) and not is_complete
            self._go_down("waiting" if may_change else "failed", reason)

    def _puts_off(self, plan: Plan, supply: Supply, past: Past, tokens: int) -> bool:
        """While the present plan serves and the next one's weights arrive, or while a return is worth waiting for."""
        # An open answer that the plan could not hold has to finish where it is.
        if self.is_intact and self.demand.request_tokens(plan.context) <= tokens < self.context:
            for pipeline in self._draining_pipelines():
                pipeline.is_closing = True
            self._replan_at = time.monotonic() + RETRY_SECONDS
            return True
        if self.is_intact:
            return self.state == "ready" and self.prefetcher.fetch_for(plan, past)
        interrupted = [pipeline for pipeline in self.pipelines if pipeline.interruption]
        if not (interrupted and self.plan and len(self.pipelines) == len(self.plan.replicas)):
            return False
        cost = loading_seconds(self.demand, supply, past, plan) + sum(p.replay_seconds(plan) for p in interrupted)
        until = self._planner.end_of_patience(interrupted, cost, self.policy.recovery_wait)
        if time.monotonic() >= until:
            return False
        reason = f"{interrupted[0].interruption}; waiting, since a new plan would take {math.ceil(cost)} s to catch up"
        self._go_down("waiting", reason, has_prospect=True)
        self._replan_at = until
        return True

    def _carry_out(self, plan: Plan, is_as_wished: bool) -> None:
        """Replicas that the new plan has too stay as they are."""
        self.recoveries += self.plan is not None and not self.is_intact
        context = self.demand.request_tokens(plan.context)
        layouts = [replica.layout for replica in plan.replicas] if is_as_wished and context == self.context else []
        dropped = [p for p in self.pipelines if p.interruption or p.replica.layout not in layouts]
        for pipeline in dropped:
            pipeline.record_broken_links()
        self._drop(dropped)
        self.plan, self.context, self.spares = plan, context, plan.spares | self._planner.doubts()
        self.requests.set_outage("")
        kept = [pipeline.replica.layout for pipeline in self.pipelines]
        for replica in plan.replicas:
            if replica.layout not in kept:
                members = [self._fleet.members[node.worker] for node, _ in replica.stages]
                places = ", ".join(f"{node.worker} {layers[0]}-{layers[-1]}" for node, layers in replica.stages)
                log.info("Placing %s: %s", self.name, places)
                settings = plan.context, self.policy, is_as_wished
                self.pipelines.append(Pipeline(self.message, self.model, replica, members, *settings, self))

    def _go_down(self, state: State, reason: str, has_prospect: bool = False) -> None:
        if reason != self._problem[1]:
            log.info("%s is not ready: %s", self.name, reason)
        self._problem = state, reason
        self.requests.set_outage("" if has_prospect or self.state == "ready" or self._loading() else reason)

    def _loading(self) -> list[Pipeline]:
        return [pipeline for pipeline in self.pipelines if not (pipeline.is_ready or pipeline.interruption)]

    def _whole_pipelines(self) -> list[Pipeline]:
        """Those whose workers are all still members."""
        return [pipeline for pipeline in self.pipelines if all(map(self._fleet.has, pipeline.members))]

    def _draining_pipelines(self) -> list[Pipeline]:
        return [pipeline for pipeline in self.pipelines if any(map(self._fleet.is_draining, pipeline.members))]

    def _drop(self, pipelines: list[Pipeline], may_return: bool = True) -> None:
        for pipeline in pipelines:
            pipeline.close(
                [member for member in pipeline.members if may_return and not self._fleet.is_draining(member)]
            )
        self.pipelines = [pipeline for pipeline in self.pipelines if pipeline not in pipelines]
