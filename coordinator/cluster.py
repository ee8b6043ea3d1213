"""The fleet and the models on it: everything that the front ends serve from.

It has no sockets, tasks or timers. Workers' events and `tick` go in, and orders come out through the members' queues.
"""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ..engine.errors import STOPPING, LayerlineError, UnavailableError, UnknownModelError
from ..engine.loaded_model import LoadedModel
from ..proto import worker_pb2 as pb
from ..proto.net.channels import DEFAULT_SILENCE_SECONDS
from .clock import Clock
from .config.schema import Policy
from .fleet.fleet import Fleet
from .fleet.member import Member
from .fleet.profiling import Profiler
from .planning.placement import check_policy
from .planning.sharing import share_of
from .planning.supply import Supply
from .serving.deployment import Deployment, Replan

log = logging.getLogger(__name__)

# How long the fleet must stay as it is before it is planned for: briefly if a model has no plan, else for longer.
_FIRST_PLAN_SECONDS = 0.25
_REPLAN_SECONDS = 5.0
_RETURN_SECONDS = 15.0
_LEAST_ABSENCE_SECONDS = 600.0  # before a silent worker is forgotten


class Cluster:
    def __init__(
        self,
        policy: Policy,
        models: Sequence[LoadedModel | LayerlineError],
        exact_workers: int | None = None,
        silence: float = DEFAULT_SILENCE_SECONDS,
        clock: Clock | None = None,
    ) -> None:
        """`models` has the opened file of each model in the policy, or why it could not be opened.

        With `exact_workers`, no speed is measured, and each of that many workers gets layers.
        """
        self.policy, self.policy_problem = policy, ""
        self.fleet = Fleet(self._fleet_changed, silence, clock or Clock())
        self.deployments = {
            entry.served_name: Deployment(entry, model, self.fleet)
            for entry, model in zip(policy.models, models, strict=True)
            if isinstance(model, LoadedModel)
        }
        self.unopened = _unopened(policy, models)  # by name
        self.fleet.own_memory = self._drafts_memory
        self._retiring: list[Deployment] = []  # gone from the policy, but still answering
        self._exact_workers = exact_workers
        self._expected_members = 0  # while dismissed workers are on their way back
        self.profiler = Profiler(self.fleet)
        self._expects_until = self._reconcile_at = math.inf

    @property
    def is_retiring(self) -> bool:
        """A model that has left the policy is still finishing its answers."""
        return bool(self._retiring)

    @property
    def open_requests(self) -> int:
        return sum(len(deployment.requests.open) for deployment in self._all())

    def refuse_requests(self, reason: str) -> None:
        for deployment in self._all():
            deployment.requests.refusal = reason

    def tick(self) -> None:
        """Every time limit is enforced here, so call it several times a second."""
        fleet, now = self.fleet, self.fleet.clock.now()
        fleet.tick(max([_LEAST_ABSENCE_SECONDS, *(model.recovery_wait for model in self.policy.models)]))
        self._profile(now)
        self._retire(now)
        if now >= min(self._reconcile_at, self._expects_until):
            self._reconcile(now)
        for deployment in self._all():
            self._replan(deployment, deployment.tick(now), now)
        is_settled = all(deployment.is_intact and deployment.state == "ready" for deployment in self._all())
        for member in fleet.present():
            if member.is_leaving and not self.users_of(member.name):
                member.send(pb.WorkerOrder(farewell=True))
                fleet.dismiss(member)
            elif member.keeps_stages and (is_settled or fleet.is_draining(member)):
                member.keeps_stages = False
                member.send(pb.WorkerOrder(release=True))

    def close(self) -> None:
        for deployment in self._all():
            deployment.close(STOPPING, may_return=True)
        self.deployments, self._retiring = {}, []

    def deployment(self, name: str) -> Deployment:
        """An empty name will do if there is only one. An adapter's name stands for its model."""
        if name in self.deployments:
            return self.deployments[name]
        if adapted := [deployment for deployment in self.deployments.values() if name in deployment.model.adapters]:
            return adapted[0]
        if name in self.unopened:
            raise UnavailableError(f"{name} is not ready: {self.unopened[name]}")
        aliased = next((entry.served_name for entry in self.policy.models if name and entry.has_alias(name)), "")
        if aliased in self.deployments or aliased in self.unopened:
            return self.deployment(aliased)
        if not name and len(self.policy.models) == len(self.deployments) == 1:
            return next(iter(self.deployments.values()))
        problem = f"there is no model {name[:200]!r}" if name else "several models are served"
        raise UnknownModelError(
            f"{problem}: name one of {', '.join(self.model_names())}{', or add an alias' * bool(name)}"
        )

    def model_names(self) -> list[str]:
        return [name for served in self.deployments.values() for name in (served.name, *served.model.adapters)]

    def unreadiness(self) -> str:
        """Why a model is not ready, if one is not."""
        unready = (one for one in self.deployments.values() if one.state != "ready" or one.requests.refusal)
        return next((f"{one.name} is not ready: {one.requests.refusal or one.detail}" for one in unready), "")

    def by_key(self, key: str) -> Deployment | None:
        return next((deployment for deployment in self._all() if deployment.key == key), None)

    def take_event(self, member: Member, event: pb.WorkerEvent) -> None:
        now = self.fleet.clock.now()
        if not member.hear(event, now):
            return
        match event.WhichOneof("event"):
            case "result" | "report" as kind:
                content = event.result if kind == "result" else event.report
                if deployment := self.by_key(content.address.pipeline):
                    self._replan(deployment, deployment.take_event(member, content, now), now)
            case "findings":
                self.profiler.take(member, event.findings)
                self._profile(now)
                for deployment in self._all():
                    self._replan(deployment, deployment.take_findings(member, event.findings, now), now)
            case "leaving":
                log.info("Worker %s is stopping", member.name)
                member.is_leaving = True
                self._fleet_changed()

    def change_policy(self, policy: Policy, models: Sequence[LoadedModel | LayerlineError]) -> None:
        """Changes nothing if it raises. A model whose `LoadedModel` is the one in use goes on serving."""
        now = self.fleet.clock.now()
        deployments = {}
        for entry, model in zip(policy.models, models, strict=True):
            if not isinstance(model, LoadedModel):
                continue
            old = self.deployments.get(entry.served_name)
            is_kept = old is not None and old.model is model
            deployments[entry.served_name] = old if old and is_kept else Deployment(entry, model, self.fleet)
            check_policy(deployments[entry.served_name].demand, entry)
            if old and not is_kept:
                deployments[entry.served_name].requests.outage.queues_requests = True
        self._check_memory_rules(policy, deployments, now)
        for entry in policy.models:
            if entry.served_name in deployments:
                deployments[entry.served_name].policy = entry
        self.unopened = _unopened(policy, models)
        self._retiring += [old for old in self.deployments.values() if old not in deployments.values()]
        self.policy, self.policy_problem, self.deployments = policy, "", deployments
        if outdated := [member for member in self.fleet.members.values() if not self.has_current_rule(member.hello)]:
            self._expected_members, self._expects_until = len(self.fleet.present()), now + _RETURN_SECONDS
            for member in outdated:
                self.fleet.dismiss(member)
        if self._retiring:
            self._retire(now)
        else:
            self._reconcile(now)
            self._fleet_changed()

    def welcome_back(self, member: Member, hello: pb.Hello) -> None:
        self.profiler.ask_for_round(rechecks=True)
        self.fleet.resume(member, hello)

    def users_of(self, worker: str) -> list[Deployment]:
        return [d for d in self._all() if any(m.name == worker for pipeline in d.pipelines for m in pipeline.members)]

    def obstacles_without(self, worker: str) -> list[str]:
        """What would keep the models that use a worker from being served by the others."""
        supplies = ((deployment, self._supply(deployment)) for deployment in self.users_of(worker))
        now = self.fleet.clock.now()
        obstacles = (d.obstacle(s.only([other for other in s.workers if other != worker]), now) for d, s in supplies)
        return list(filter(None, obstacles))

    def has_current_rule(self, hello: pb.Hello) -> bool:
        return hello.rule_id == self.policy.rule_for(hello.name, dict(hello.labels)).identity()

    def _check_memory_rules(self, policy: Policy, deployments: dict[str, Deployment], now: float) -> None:
        """Refuses lower limits under which a model that is being served has no plan, before any worker is disturbed.

        What other changes to a rule would do, only its worker can tell.
        """
        limits = {}
        for member in self.fleet.present():
            old, new = (one.rule_for(member.hello.name, dict(member.hello.labels)) for one in (self.policy, policy))
            if old.identity() == new.identity():
                continue
            is_lower = new.memory is not None and new.memory < (old.memory or math.inf)
            if not is_lower or old.model_copy(update={"memory": new.memory}).identity() != new.identity():
                return
            limits[member.name] = new.memory
        kept = [(deployments[e.served_name], e) for e in policy.models if limits and e.served_name in deployments]
        for deployment, entry in (pair for pair in kept if pair[0].state == "ready"):
            supply = self.fleet.supply(deployment.key, measured=True)
            nodes = tuple(replace(n, memory=min(n.memory, limits.get(n.worker, n.memory))) for n in supply.nodes)
            if obstacle := deployment.obstacle(replace(supply, nodes=nodes), now, entry):
                raise UnavailableError(f"the new memory limits would stop {obstacle}")

    def _all(self) -> list[Deployment]:
        return [*self.deployments.values(), *self._retiring]

    def _drafts_memory(self) -> Counter[str]:
        return sum((d.model.draft.memory for d in self._all() if d.model.draft), Counter[str]())

    def _retire(self, now: float) -> None:
        """Models that have left the policy finish their answers first: their memory is needed for what comes next."""
        if any(old.requests.unfinished for old in self._retiring):
            for deployment in self.deployments.values():
                deployment.expect("a model that has left the policy is finishing its answers")
        elif self._retiring:
            while self._retiring:
                self._retiring.pop().close("it has been taken out of the policy")
            self._reconcile(now)
            self._fleet_changed()

    def _fleet_changed(self) -> None:
        now, self._reconcile_at = self.fleet.clock.now(), math.inf
        for deployment in self._all():
            if self._exact_workers or deployment.is_troubled:
                self._replan(deployment, Replan.IF_BROKEN, now)
            if any(deployment.key not in member.speeds for member in self.fleet.present()) and not self._exact_workers:
                deployment.expect("the workers are being measured")
        self.profiler.ask_for_round()
        self._profile(now)

    def _profile(self, now: float) -> None:
        """Once the fleet has been measured, it is planned for, if it then stays as it is for a while."""
        models = {deployment.key: deployment.message for deployment in self.deployments.values()}
        if self._exact_workers or not self.profiler.advance(models, now):
            return
        if sum(self.has_current_rule(member.hello) for member in self.fleet.present()) >= self._expected_members:
            self._expected_members, self._expects_until = 0, math.inf
        is_intact = all(deployment.is_intact for deployment in self._all())
        self._reconcile_at = now + (_REPLAN_SECONDS if is_intact else _FIRST_PLAN_SECONDS)

    def _reconcile(self, now: float) -> None:
        self._reconcile_at = math.inf
        if now >= self._expects_until:
            self._expected_members, self._expects_until = 0, math.inf
        for deployment in self._all():
            self._replan(deployment, Replan.IF_BETTER, now)

    def _replan(self, deployment: Deployment, wanted: Replan, now: float) -> None:
        if wanted == Replan.NO:
            return
        if self._expected_members:  # planning without workers that were only told to enrol again would shrink the plan
            deployment.suspend("workers are enrolling again, under the new policy", now)
        elif not (self._retiring and deployment.plan is None):
            supply, others = self._supply(deployment), self._others(deployment)
            deployment.reconcile(supply, others, self._exact_workers, wanted == Replan.IF_BETTER, now)

    def _others(self, deployment: Deployment) -> list[Deployment]:
        return [other for other in self.deployments.values() if other.name != deployment.name]

    def _supply(self, deployment: Deployment) -> Supply:
        supply = self.fleet.supply(deployment.key, measured=not self._exact_workers)
        others = [(other.policy, other.demand) for other in self._others(deployment)]
        return share_of(supply, (deployment.policy, deployment.demand), others)


def _unopened(policy: Policy, models: Sequence[LoadedModel | LayerlineError]) -> dict[str, LayerlineError]:
    pairs = zip(policy.models, models, strict=True)
    return {entry.served_name: model for entry, model in pairs if isinstance(model, LayerlineError)}
