"""Loads models on demand, and unloads them to make room. It asks `planning.eviction`, and carries the answer out."""

import logging
import math
from collections.abc import Callable, Sequence
from contextlib import suppress

from ...engine.errors import LayerlineError
from ..planning.decisions import Wait
from ..planning.eviction import Change, ModelUse, fit_beside, make_room, preload, repack
from ..planning.packing import Usage, left_over, usage_of
from .deployment import Deployment

log = logging.getLogger(__name__)

_Uses = dict[ModelUse, Deployment]


class ModelLoader:
    def __init__(self, deployments: Callable[[], Sequence[Deployment]]) -> None:
        self._all = deployments
        self._arranged_for: object = None
        self._estimated: set[str] = set()  # the keys of the unloaded models whose status is up to date

    def reconcile(self, deployment: Deployment, may_move: bool, now: float, exact_workers: int | None = None) -> None:
        """Has a resident model plan within what the others leave."""
        supply = deployment.workers.supply(measured=not exact_workers)
        taken = sum((other.usage for other in self._all() if other is not deployment), Usage())
        if taken and self._use_of(deployment, now).claim:  # if not, the whole fleet gives the better explanation
            supply = left_over(supply, taken)
        deployment.reconcile(supply, exact_workers, may_move, len(self._all()) == 1, now)
        if deployment.lacks_room:
            self._arranged_for = None

    def look_again(self) -> None:
        """The fleet or the policy has changed."""
        self._arranged_for = None
        self._estimated.clear()

    def tick(self, is_fleet_measured: bool, now: float) -> None:
        for deployment in self._all():
            self._unload_if_due(deployment, now)
        if not is_fleet_measured:
            return
        situation = [_situation(deployment, now) for deployment in self._all()]
        if situation != self._arranged_for:
            self._serve_the_waiting(now)
            self._arranged_for = situation
        settled = (one for one in self._all() if one.plan or not (one.residency.is_resident or one.residency.is_needed))
        if stale := next((one for one in settled if one.key not in self._estimated), None):  # one a tick: it plans
            self._estimated.add(stale.key)
            others = [other for other in self._all() if other is not stale and other.usage]
            pinned = [other.usage for other in others if other.residency.is_pinned]
            stale.estimate(sum(pinned, Usage()), len(others) > len(pinned), now)

    def preload(self, now: float) -> None:
        """Loads the models that want it, as far as there is room. One that has lost its room is unloaded."""
        if any(one.needs_memory and one.residency.has_askers for one in self._all()):
            self._serve_the_waiting(now)
        wanting = [one for one in self._all() if one.residency.wants_preload or one.residency.is_resident]
        wanting = [
            one for one in wanting if one.needs_memory and not one.residency.has_askers and one.workers.are_measured
        ]
        wanting.sort(key=lambda one: (not one.residency.is_pinned, not one.is_still_held))
        loaded = [one for one in self._all() if one.usage and one not in wanting]
        if len(wanting) == 1 and not loaded:
            self._grant({wanting[0]: Usage()}, now)
        elif wanting and not any(
            one.residency.waits_since < math.inf and one.residency.has_askers for one in self._all()
        ):
            self._preload_together(wanting, loaded, now)
        self._arranged_for = None

    def repack(self, now: float) -> None:
        loaded = [one for one in self._all() if one.usage]
        if len(loaded) > 1:
            uses = self._uses(loaded, now)
            self._carry_out(repack(list(uses)), uses, "to be placed better", now)

    def unload(self, deployment: Deployment, why: str, may_preload: bool = False) -> None:
        if deployment.pipelines:
            log.info("Unloading %s %s", deployment.name, why)
        deployment.unload()
        deployment.residency.wants_preload &= may_preload
        self.look_again()

    def _unload_if_due(self, deployment: Deployment, now: float) -> None:
        residency = deployment.residency
        if not residency.is_resident:
            residency.asked_keep_alive = None if residency.is_forgotten(now) else residency.asked_keep_alive
        elif residency.is_dismissed and not deployment.is_busy:
            self.unload(deployment, "for a longer context" if residency.has_askers else "as was asked", True)
        elif now >= deployment.expires_at:
            self.unload(deployment, "since its keep_alive is up")
        elif residency.is_forgotten(now) and not (
            residency.wants_preload or deployment.policy.preload or deployment.usage
        ):
            self.unload(deployment, "since it could not be loaded")  # or it would try again and again, for nobody

    def _preload_together(self, wanting: list[Deployment], loaded: list[Deployment], now: float) -> None:
        new, old = self._uses(wanting, now), self._uses(loaded, now)
        change = preload([use for use in new if use.claim], list(old))
        for use, deployment in new.items():
            if use.claim and (use not in change.loads or len(wanting) > 1):
                self.unload(deployment, "for lack of room", may_preload=True)
        self._carry_out(change, new | old, "to share its devices", now)
        self._grant({deployment: Usage() for use, deployment in new.items() if not use.claim}, now)  # they say why not

    def _serve_the_waiting(self, now: float) -> None:
        """First come, first served. While one waits for a busy model, the next may use only what that leaves free."""
        for one in self._all():
            is_waiting = _is_waiting(one)
            if is_waiting:  # if its callers give up, its status is out of date
                self._estimated.discard(one.key)
            one.residency.waits_since = min(one.residency.waits_since, now) if is_waiting else math.inf
        waiting = [one for one in self._all() if one.residency.waits_since < math.inf and one.workers.are_measured]
        promised, yielding = list[ModelUse](), set[Deployment]()
        for deployment in sorted(waiting, key=lambda one: (not one.requests.has_begun, one.residency.waits_since)):
            others = [one for one in self._all() if one.usage and one is not deployment]
            use = self._use_of(deployment, now) if others else None
            if use is None or use.claim is None:
                if deployment.plan is None or use is None:
                    self._grant({deployment: Usage()}, now)
                continue
            others.sort(key=lambda one: (one.is_busy, not one.residency.is_yielding, one.residency.last_used))
            loaded = self._uses(others, now)
            change = fit_beside(use, [*loaded, *promised]) if promised else make_room(use, list(loaded))
            if change is None:
                self._keep_waiting(deployment, None if promised else others, now)
            elif busy := [loaded[one] for one in (*change.unloads, *change.loads) if one in loaded and one.is_busy]:
                yielding = {one for one in busy if now >= one.residency.turn_ends_at}
                promised = [ModelUse(None, size) for size in _sizes(change).values()]
                deployment.wait(Wait("loading", f"it waits for {busy[0].name} to finish its answers", True), now)
            else:
                self._carry_out(change, loaded | {use: deployment}, f"to make room for {deployment.name}", now)
        for one in self._all():
            one.residency.is_yielding = one in yielding

    def _keep_waiting(self, deployment: Deployment, obstacles: list[Deployment] | None, now: float) -> None:
        if obstacles is None:
            deployment.wait(Wait("loading", "it waits for its turn", has_prospect=True), now)
            return
        pinned = ", ".join(one.name for one in obstacles if one.residency.is_pinned)
        reason = f"it does not fit beside {pinned}, which keep_alive pins: unload that, unpin it, or add a worker"
        deployment.wait(Wait("failed", reason), now)
        self._estimated.add(deployment.key)
        if not deployment.residency.is_resident:
            deployment.requests.fail_all(f"{deployment.name} is not ready: {reason}")

    def _carry_out(self, change: Change, uses: _Uses, why: str, now: float) -> None:
        for use in change.unloads:
            self.unload(uses[use], why)
        for use in (use for use in change.loads if not uses[use].needs_memory):
            self.unload(uses[use], why, may_preload=True)
        self._grant({uses[use]: size for use, size in _sizes(change).items()}, now)

    def _grant(self, reservations: dict[Deployment, Usage], now: float) -> None:
        for deployment, reserved in reservations.items():
            deployment.residency.grant(reserved, now)
        for deployment in reservations:
            self.reconcile(deployment, True, now)
        self._estimated -= {one.key for one in self._all() if one.residency.is_resident}

    def _uses(self, deployments: Sequence[Deployment], now: float) -> _Uses:
        return {self._use_of(deployment, now): deployment for deployment in deployments}

    def _use_of(self, deployment: Deployment, now: float) -> ModelUse:
        claim = None
        with suppress(LayerlineError):
            claim = deployment.claim(now)
        plan = deployment.plan if deployment.is_intact and not deployment.needs_memory else None
        return ModelUse(claim, deployment.usage, plan, deployment.residency.is_pinned, deployment.is_busy)


def _sizes(change: Change) -> dict[ModelUse, Usage]:
    return {use: usage_of(use.claim.demand, plan.replicas) for use, plan in change.loads.items() if use.claim}


def _is_waiting(deployment: Deployment) -> bool:
    return deployment.residency.is_needed and deployment.needs_memory


def _situation(deployment: Deployment, now: float) -> tuple[object, ...]:
    """All that decides who makes room for whom, but for the fleet."""
    residency, is_waiting = deployment.residency, _is_waiting(deployment)
    can_start = is_waiting and deployment.workers.are_measured
    return deployment.key, is_waiting, can_start, deployment.is_busy, now >= residency.turn_ends_at
