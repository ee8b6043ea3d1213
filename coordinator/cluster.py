"""The fleet and the models on it: everything that the front ends serve from."""

import asyncio
import logging
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ..engine.errors import LayerlineError, UnavailableError, UnknownModelError
from ..engine.stored_model import StoredModel
from ..proto import worker_pb2 as pb
from ..proto.channels import DEFAULT_SILENCE_SECONDS
from .deployment import Deployment
from .fleet import Fleet
from .member import Member
from .planning.placement import check_policy
from .planning.sharing import share_of
from .planning.supply import Supply
from .policy import Policy
from .survey import Surveyor

log = logging.getLogger(__name__)

# How long the fleet must stay as it is before it is planned for: briefly if a model has no plan, else for longer.
_FIRST_PLAN_SECONDS = 0.3
_REPLAN_SECONDS = 5.0
_RETURN_SECONDS = 15.0
_TICK_SECONDS = 0.1
_LEAST_ABSENCE_SECONDS = 600.0  # before a silent worker is forgotten


class Cluster:
    def __init__(
        self,
        policy: Policy,
        models: Sequence[StoredModel | LayerlineError],
        exact_workers: int | None = None,
        silence: float = DEFAULT_SILENCE_SECONDS,
    ) -> None:
        """`models` has the opened file of each model in the policy, or why it could not be opened.

        With `exact_workers`, no speed is measured, and each of that many workers gets layers.
        """
        self.policy, self.policy_problem = policy, ""
        self.fleet = Fleet(self._fleet_changed, silence)
        self.deployments = {
            entry.served_name: Deployment(entry, model, self.fleet, self._plan_for)
            for entry, model in zip(policy.models, models, strict=True)
            if isinstance(model, StoredModel)
        }
        self.unopened = _unopened(policy, models)  # by name
        self.fleet.own_memory = self._drafts_memory
        self._retiring: list[Deployment] = []  # gone from the policy, but still answering
        self._exact_workers = exact_workers
        self._expected_members = 0  # while dismissed workers are on their way back
        self._surveyor = Surveyor(
            self.fleet, lambda: {d.key: d.message for d in self.deployments.values() if not exact_workers}, self._settle
        )
        self._tasks: list[asyncio.Task[None]] = []
        self._settling: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self._tasks = [asyncio.create_task(self._surveyor.run()), asyncio.create_task(self._keep_watch())]

    async def finish(self) -> None:
        """Refuses new requests, and waits until the open ones have been answered and read."""
        for deployment in self._all():
            deployment.requests.refusal = "the coordinator is stopping"
        if count := sum(len(deployment.requests.open) for deployment in self._all()):
            log.info("Stopping after %d open requests; a second signal stops at once", count)
        while any(deployment.requests.open for deployment in self._all()):
            await asyncio.sleep(_TICK_SECONDS)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        for deployment in self._all():
            deployment.close("the coordinator is stopping", may_return=True)
        self.deployments, self._retiring = {}, []

    def deployment(self, name: str) -> Deployment:
        """An empty name will do if there is only one. An adapter's name stands for its model."""
        if name in self.deployments:
            return self.deployments[name]
        if adapted := [deployment for deployment in self.deployments.values() if name in deployment.model.adapters]:
            return adapted[0]
        if name in self.unopened:
            raise UnavailableError(f"{name} is not ready: {self.unopened[name]}")
        if not name and len(self.policy.models) == len(self.deployments) == 1:
            return next(iter(self.deployments.values()))
        problem = f"there is no model {name[:200]!r}" if name else "several models are served"
        raise UnknownModelError(f"{problem}: name one of {', '.join(self.model_names())}")

    def model_names(self) -> list[str]:
        return [name for served in self.deployments.values() for name in (served.name, *served.model.adapters)]

    def unreadiness(self) -> str:
        """Why a model is not ready, if one is not."""
        unready = (one for one in self.deployments.values() if one.state != "ready" or one.requests.refusal)
        return next((f"{one.name} is not ready: {one.requests.refusal or one.detail}" for one in unready), "")

    def by_key(self, key: str) -> Deployment | None:
        return next((deployment for deployment in self._all() if deployment.key == key), None)

    def take_event(self, member: Member, event: pb.WorkerEvent) -> None:
        kind = event.WhichOneof("event")
        if kind == "findings" and (future := member.awaited.get(event.findings.id)) and not future.done():
            future.set_result(event.findings)
        elif kind == "leaving":
            log.info("Worker %s is stopping", member.name)
            member.is_leaving = True
            self._fleet_changed()
        if kind not in ("result", "report"):
            return
        address = event.result.address if kind == "result" else event.report.address
        deployment = self.by_key(address.pipeline)
        for pipeline in deployment.pipelines if deployment else ():
            if pipeline.epoch == address.epoch and [member] == pipeline.members[address.stage :][:1]:
                if kind == "result":
                    pipeline.take_result(event.result)
                else:
                    pipeline.take_report(event.report)

    async def change_policy(self, policy: Policy, models: Sequence[StoredModel | LayerlineError]) -> None:
        """Changes nothing if it raises. A model whose `StoredModel` is the one in use goes on serving."""
        deployments = {}
        for entry, model in zip(policy.models, models, strict=True):
            if not isinstance(model, StoredModel):
                continue
            old = self.deployments.get(entry.served_name)
            is_kept = old is not None and old.model is model
            deployments[entry.served_name] = (
                old if old and is_kept else Deployment(entry, model, self.fleet, self._plan_for)
            )
            check_policy(deployments[entry.served_name].demand, entry)
            if old and not is_kept:
                deployments[entry.served_name].requests.hold()
        self._check_memory_rules(policy, deployments)
        for entry in policy.models:
            if entry.served_name in deployments:
                deployments[entry.served_name].policy = entry
        self.unopened = _unopened(policy, models)
        self._retiring += [old for old in self.deployments.values() if old not in deployments.values()]
        self.policy, self.policy_problem, self.deployments = policy, "", deployments
        if outdated := [member for member in self.fleet.members.values() if not self.has_current_rule(member.hello)]:
            self._expected_members = len(self.fleet.present())
            asyncio.get_running_loop().call_later(_RETURN_SECONDS, self._stop_expecting)
            for member in outdated:
                self.fleet.dismiss(member)
        # Their memory is needed for what comes next. An answer that is complete need not have been read.
        while any(not generation.is_over for old in self._retiring for generation in old.requests.open):
            for deployment in deployments.values():
                deployment.expect("a model that has left the policy is finishing its answers")
            await asyncio.sleep(_TICK_SECONDS)
        while self._retiring:
            self._retiring.pop().close("it has been taken out of the policy")
        self._reconcile()
        self._fleet_changed()

    def welcome_back(self, member: Member, hello: pb.Hello) -> None:
        self.fleet.resume(member, hello)
        self._surveyor.wake(rechecks=True)

    def users_of(self, worker: str) -> list[Deployment]:
        return [d for d in self._all() if any(m.name == worker for pipeline in d.pipelines for m in pipeline.members)]

    def obstacles_without(self, worker: str) -> list[str]:
        """What would keep the models that use a worker from being served by the others."""
        supplies = ((deployment, self._supply(deployment)) for deployment in self.users_of(worker))
        obstacles = (d.obstacle(s.only([other for other in s.workers if other != worker])) for d, s in supplies)
        return list(filter(None, obstacles))

    def has_current_rule(self, hello: pb.Hello) -> bool:
        return hello.rule_id == self.policy.rule_for(hello.name, dict(hello.labels)).identity()

    def _check_memory_rules(self, policy: Policy, deployments: dict[str, Deployment]) -> None:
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
            if obstacle := deployment.obstacle(replace(supply, nodes=nodes), entry):
                raise UnavailableError(f"the new memory limits would stop {obstacle}")

    def _all(self) -> list[Deployment]:
        return [*self.deployments.values(), *self._retiring]

    def _drafts_memory(self) -> Counter[str]:
        return sum((d.model.draft.memory for d in self._all() if d.model.draft), Counter[str]())

    async def _keep_watch(self) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            try:
                self._tick()
            except Exception:  # every time limit depends on the next one
                log.exception("An internal error: please report it")

    def _tick(self) -> None:
        self.fleet.tick(max([_LEAST_ABSENCE_SECONDS, *(model.recovery_wait for model in self.policy.models)]))
        for deployment in self._all():
            deployment.tick()
        is_settled = all(deployment.is_intact and deployment.state == "ready" for deployment in self._all())
        for member in self.fleet.present():
            if member.is_leaving and not self.users_of(member.name):
                member.send(pb.WorkerOrder(farewell=True))
                self.fleet.dismiss(member)
            elif member.keeps_stages and (is_settled or self.fleet.is_draining(member)):
                member.keeps_stages = False
                member.send(pb.WorkerOrder(release=True))

    def _fleet_changed(self) -> None:
        if self._settling:
            self._settling.cancel()
        for deployment in self._all():
            if self._exact_workers or deployment.is_troubled:
                self._plan_for(deployment, may_move=False)
            if any(deployment.key not in member.speeds for member in self.fleet.present()) and not self._exact_workers:
                deployment.expect("the workers are being measured")
        if not self._exact_workers:
            self._surveyor.wake()

    def _settle(self) -> None:
        if self._settling:
            self._settling.cancel()
        if sum(self.has_current_rule(member.hello) for member in self.fleet.present()) >= self._expected_members:
            self._expected_members = 0
        delay = _REPLAN_SECONDS if all(deployment.is_intact for deployment in self._all()) else _FIRST_PLAN_SECONDS
        self._settling = asyncio.get_running_loop().call_later(delay, self._reconcile)

    def _stop_expecting(self) -> None:
        self._expected_members = 0
        self._reconcile()

    def _reconcile(self) -> None:
        for deployment in self._all():
            self._plan_for(deployment, may_move=True)

    def _plan_for(self, deployment: Deployment, may_move: bool) -> None:
        if self._expected_members:  # planning without workers that were only told to enrol again would shrink the plan
            deployment.suspend("workers are enrolling again, under the new policy")
        elif deployment in self._all() and not (self._retiring and deployment.plan is None):
            deployment.reconcile(self._supply(deployment), self._others(deployment), self._exact_workers, may_move)

    def _others(self, deployment: Deployment) -> list[Deployment]:
        return [other for other in self.deployments.values() if other.name != deployment.name]

    def _supply(self, deployment: Deployment) -> Supply:
        supply = self.fleet.supply(deployment.key, measured=not self._exact_workers)
        others = [(other.policy, other.demand) for other in self._others(deployment)]
        return share_of(supply, (deployment.policy, deployment.demand), others)


def _unopened(policy: Policy, models: Sequence[StoredModel | LayerlineError]) -> dict[str, LayerlineError]:
    pairs = zip(policy.models, models, strict=True)
    return {entry.served_name: model for entry, model in pairs if isinstance(model, LayerlineError)}
