"""Decides what to do about one model: keep its plan, replace it, or wait. A pure function of state and time."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from ...engine.errors import LayerlineError
from ..config.schema import ModelPolicy
from .backoff import RETRY_SECONDS, Failure
from .demand import Demand
from .placement import NotYetError
from .plan import Plan
from .planner import best_plan, successor
from .replanning import Past, is_worth_a_move, layouts_of, loading_seconds, spares_beside
from .supply import Supply

ModelStatus = Literal["unloaded", "waiting", "loading", "ready", "failed"]

_LINK_PATIENCE = 0.4  # of the time for silence: a broken link is often the first sign of an absence, or the last
_FLAPPING = "it keeps dropping out, so it is used only where nothing else will do"


@dataclass(frozen=True, kw_only=True)
class PipelineState:
    """One replica whose workers are all still members."""

    is_ready: bool = True
    is_draining: bool = False  # one of its workers is to hand its layers over
    interruption: str = ""  # why steps cannot go round just now
    interrupted_at: float = 0.0
    changed_at: float = 0.0  # when the interruption last changed
    silent_since: float | None = None  # of the worker that has been away longest
    may_return: bool = True  # no absent worker is flapping or draining
    cached_work: float = 0.0  # the seconds that filled its caches, times its predicted rate


@dataclass(frozen=True, kw_only=True)
class ModelState:
    demand: Demand
    policy: ModelPolicy
    supply: Supply
    past: Past  # with the latest plan, even if that no longer runs
    pipelines: tuple[PipelineState, ...] = ()
    is_policy_applied: bool = True  # the latest plan was made for the present settings
    may_move: bool = False  # the fleet is quiet, so a plan that works may give way to a better one
    exact_workers: int | None = None  # if set, each of so many workers gets layers
    has_members: bool = True  # that are connected, whether they can take layers or not
    flapping: Collection[str] = ()
    failures: Mapping[str, Failure] = field(default_factory=dict)
    longest_request: int = 0  # in tokens, so far
    longest_wanted: int = 0  # and once it is complete
    returns_end_at: float = 0.0  # until then, the workers of an earlier coordinator may be on their way back
    silence: float = 5.0

    @property
    def is_intact(self) -> bool:
        """All of the plan runs, or is loading."""
        sound = sum(not pipeline.interruption for pipeline in self.pipelines)
        return self.past.plan is not None and sound == len(self.past.plan.replicas)

    @property
    def doubts(self) -> dict[str, str]:
        """Why some workers are used only where nothing else will do."""
        return dict.fromkeys(self.flapping, _FLAPPING) | {name: one.reason for name, one in self.failures.items()}

    def resting(self, now: float) -> dict[str, Failure]:
        """The failures that are too recent for another try, even as a last resort."""
        return {name: failure for name, failure in self.failures.items() if now < failure.retry_at}

    def best_plan(self, now: float) -> tuple[Plan, Supply]:
        exclusions = self.doubts, self.failures, self.resting(now)
        return best_plan(self.demand, self.policy, self.supply, exclusions, self.longest_request, self.exact_workers)


class Deploy(NamedTuple):
    plan: Plan
    spares: dict[str, str]


class Keep(NamedTuple):
    """The present plan stays."""

    spares: dict[str, str] | None = None  # if they have changed
    warning: str = ""


class Prefetch(NamedTuple):
    worker: str
    layers: list[int]


class FinishAnswers(NamedTuple):
    """Pipelines with a draining worker take no more requests."""


class LackRoom(NamedTuple):
    """There is no plan within this supply. Other models may have memory to give up."""


class Expect(NamedTuple):
    """A plan is on its way."""

    what: str


class Wait(NamedTuple):
    """The model is not ready. Without a prospect, requests fail once `recovery_wait` is up."""

    status: ModelStatus
    reason: str
    has_prospect: bool = False


class DecideAgain(NamedTuple):
    at: float


Action = Deploy | Keep | Prefetch | FinishAnswers | LackRoom | Expect | Wait | DecideAgain


def decide(state: ModelState, now: float) -> list[Action]:
    demand, policy, past, old = state.demand, state.policy, state.past, state.past.plan
    is_steady = state.is_intact and not any(pipeline.is_draining for pipeline in state.pipelines)
    if is_steady and not state.may_move:
        return []
    try:
        best, supply = state.best_plan(now)
    except LayerlineError as error:
        return [FinishAnswers(), LackRoom(), *_without_a_plan(state, error, now)]
    if old and is_steady and state.is_policy_applied and not is_worth_a_move(old, best, policy.goal):
        return [Keep(spares_beside(old, best, supply) | state.doubts)]
    if not (old or past.layouts or policy.stages) and now < state.returns_end_at:
        return [Expect("its workers are coming back"), DecideAgain(state.returns_end_at)]
    keeps_places = (old is None or (state.is_policy_applied and not is_steady)) and not state.exact_workers
    plan = successor(demand, policy, supply, past, best, state.longest_wanted) if keeps_places else best
    if old and state.is_policy_applied:
        first = _before_a_move(state, old, plan, now) if state.is_intact else _patience(state, old, plan, supply, now)
        if first:
            return first
    return [Deploy(plan, plan.spares | state.doubts)]


def _without_a_plan(state: ModelState, error: LayerlineError, now: float) -> list[Action]:
    """What runs, or may run again, is not given up for what cannot."""
    if state.is_intact:
        return [Keep(warning="" if state.is_policy_applied else f"it keeps its earlier plan, since {error}")]
    if resting := state.resting(now).values():
        reasons = "; ".join(failure.reason for failure in resting)
        return [Wait("failed", reasons), DecideAgain(min(failure.retry_at for failure in resting))]
    reason = str(error)
    if cause := next((pipeline.interruption for pipeline in state.pipelines if pipeline.interruption), ""):
        reason = f"{cause}; {'nothing can take its place' if state.policy.stages or not state.has_members else reason}"
    may_change = isinstance(error, NotYetError) and len(state.supply.workers) != state.exact_workers
    return [Wait("waiting" if may_change else "failed", reason)]


def _before_a_move(state: ModelState, old: Plan, plan: Plan, now: float) -> list[Action]:
    """What must happen while the present plan still serves, if anything."""
    # An open answer that the new plan could not hold has to finish where it is.
    if state.demand.request_tokens(plan.context) <= state.longest_request < state.demand.request_tokens(old.context):
        return [FinishAnswers(), DecideAgain(now + RETRY_SECONDS)]
    if not any(pipeline.is_ready for pipeline in state.pipelines):
        return []
    missing = ((worker, state.past.missing(worker, layers)) for layout in layouts_of(plan) for worker, layers in layout)
    return [Prefetch(worker, layers) for worker, layers in missing if layers]


def _patience(state: ModelState, old: Plan, plan: Plan, supply: Supply, now: float) -> list[Action]:
    """Waiting for a return for as long as a new plan would take to catch up at most doubles the pause."""
    interrupted = [pipeline for pipeline in state.pipelines if pipeline.interruption]
    if not interrupted or len(state.pipelines) < len(old.replicas) or not all(one.may_return for one in interrupted):
        return []
    replay_seconds = sum(pipeline.cached_work for pipeline in interrupted) / plan.rate("throughput")
    cost = loading_seconds(state.demand, supply, state.past, plan) + replay_seconds
    since = min(pipeline.interrupted_at for pipeline in interrupted)
    if silences := [pipeline.silent_since for pipeline in interrupted if pipeline.silent_since is not None]:
        until = min(silences) + cost
    else:
        until = max(since + cost, max(one.changed_at for one in interrupted) + _LINK_PATIENCE * state.silence)
    until = min(until, since + state.policy.recovery_wait)
    if now >= until:
        return []
    reason = f"{interrupted[0].interruption}; waiting, since a new plan would take {math.ceil(cost)} s to catch up"
    return [Wait("waiting", reason, has_prospect=True), DecideAgain(until)]
