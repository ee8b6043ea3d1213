"""One served model: keeps its pipelines the ones that the fleet calls for."""

import asyncio
import logging
import math
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal

from ..engine.errors import LayerlineError
from ..engine.stored_model import StoredModel
from ..proto import worker_pb2 as pb
from .fleet import Fleet
from .member import Member
from .messages import model_message
from .pipeline import Fault, Pipeline
from .planner import Planner
from .planning.continuity import Past, is_worth_a_move, layouts_of, loading_seconds, spares_beside
from .planning.demand import Demand
from .planning.placement import NotYetError, check_policy
from .planning.plan import Plan
from .planning.supply import Supply
from .policy import ModelPolicy
from .requests import DEATH, FAILURE, OpenRequests
from .setbacks import RETRY_SECONDS

log = logging.getLogger(__name__)

State = Literal["waiting", "loading", "ready", "failed"]

_LINK_PATIENCE = 0.4  # of the time for silence: a broken link is often the first sign of an absence, or the last


class Deployment:
    def __init__(
        self, policy: ModelPolicy, model: StoredModel, fleet: Fleet, plan_for: Callable[["Deployment", bool], None]
    ) -> None:
        self.policy, self.name, self.model = policy, policy.served_name, model
        self.key = secrets.token_hex(8)  # workers know the model by this, since a name can pass to another file
        self.message = model_message(self.key, self.name, model.file)
        self.demand = Demand(model.family)
        check_policy(self.demand, policy)
        self.plan: Plan | None = None  # the latest, even if it no longer runs
        self.context = policy.context or self.demand.trained_context
        self.pipelines: list[Pipeline] = []  # one per replica
        self.spares: dict[str, str] = {}
        self.fetching: dict[Member, asyncio.Task[None]] = {}  # weights for the next plan, while this one serves
        self.requests = OpenRequests(self)
        self._fleet, self._plan_for, self._planner = fleet, plan_for, Planner(self.message, self.demand, fleet)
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
        broken = {(link.source, link.target): None for p in self.pipelines for link in p.broken_links.values()}
        try:
            best, supply = self._planner.best(
                policy, replace(supply, links={**supply.links, **broken}), tokens, exact_workers
            )
        except LayerlineError as error:
            self._do_without_plan(error, is_as_wished, len(supply.workers) == exact_workers)
            return
        past = self._planner.past(self.plan)
        if self.plan and is_steady and is_as_wished and not is_worth_a_move(self.plan, best, policy.goal):
            self.spares = spares_beside(self.plan, best, supply) | self._planner.doubts()
            return
        if not (self.plan or past.layouts or policy.stages) and time.monotonic() < self._fleet.returns_end_at:
            self._expected, self._replan_at = "its workers are coming back", self._fleet.returns_end_at
            return
        keeps_places = (self.plan is None or (is_as_wished and not is_steady)) and not exact_workers
        plan = self._planner.successor(policy, supply, past, best, wanted_tokens) if keeps_places else best
        if is_as_wished and (self._waits_for_return(plan, supply, past) or self._fetches_first(plan, past)):
            return
        self._carry_out(plan, is_as_wished)
        self._planned_for = wishes

    def obstacle(self, supply: Supply) -> str:
        """Why there is no plan for `supply`, if there is none."""
        try:
            self._planner.best(self.policy, supply, 0, None)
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
        self._expected = self._warning = ""
        self._replan_at = math.inf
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

    def _waits_for_return(self, plan: Plan, supply: Supply, past: Past) -> bool:
        """For as long as `plan` would take to catch up. Whatever happens, that at most doubles the pause."""
        interrupted = [pipeline for pipeline in self.pipelines if pipeline.interruption]
        if not (interrupted and self.plan and len(self.pipelines) == len(self.plan.replicas)):
            return False
        absent = [member for pipeline in interrupted for member in pipeline.members if member.is_away]
        if any(self._fleet.is_flapping(member) or self._fleet.is_draining(member) for member in absent):
            return False
        cost = loading_seconds(self.demand, supply, past, plan) + sum(p.replay_seconds(plan) for p in interrupted)
        since = min(pipeline.interrupted_at for pipeline in interrupted)
        until = min((member.last_heard for member in absent), default=since) + cost
        if not absent:
            until = max(until, max(p.last_change for p in interrupted) + _LINK_PATIENCE * self._fleet.silence)
        until = min(until, since + self.policy.recovery_wait)
        if time.monotonic() >= until:
            return False
        reason = f"{interrupted[0].interruption}; waiting, since a new plan would take {cost:.0f} s to catch up"
        self._go_down("waiting", reason, has_prospect=True)
        self._replan_at = until
        return True

    def _fetches_first(self, plan: Plan, past: Past) -> bool:
        """A plan that works goes on serving until the next one's workers have their weights on disk."""
        if not (self.is_intact and self.state == "ready"):
            return False
        is_short = False
        for worker, layers in (stage for layout in layouts_of(plan) for stage in layout):
            if missing := past.missing(worker, layers):
                is_short, member = True, self._fleet.members[worker]
                if member not in self.fetching:
                    self.fetching[member] = asyncio.create_task(self._fetch(member, missing))
        return is_short

    async def _fetch(self, member: Member, layers: list[int]) -> None:
        findings = await member.ask(pb.Survey(model=self.message, fetch_layers=layers))
        del self.fetching[member]
        if not findings.problem:
            member.stored.setdefault(self.key, set()).update(layers)
        elif not member.is_away:
            self._planner.setbacks.add(member, f"worker {member.name}: {findings.problem}", in_step=False)
        self.replan(may_move=True)

    def _carry_out(self, plan: Plan, is_as_wished: bool) -> None:
        """Replicas that the new plan has too stay as they are."""
        layouts = [replica.layout for replica in plan.replicas] if is_as_wished and plan.context == self.context else []
        dropped = [p for p in self.pipelines if p.interruption or p.replica.layout not in layouts]
        for pipeline in dropped:
            pipeline.record_broken_links()
        self._drop(dropped)
        self.plan, self.context, self.spares = plan, plan.context, plan.spares | self._planner.doubts()
        self.requests.set_outage("")
        kept = [pipeline.replica.layout for pipeline in self.pipelines]
        for replica in plan.replicas:
            if replica.layout not in kept:
                members = [self._fleet.members[node.worker] for node, _ in replica.stages]
                places = ", ".join(f"{node.worker} {layers[0]}-{layers[-1]}" for node, layers in replica.stages)
                log.info("Placing %s: %s", self.name, places)
                settings = plan.context, self.policy.prefix_cache, is_as_wished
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
