"""The fleet and the models on it: everything that the front ends serve from."""

import asyncio
from collections.abc import Sequence

from ..engine.errors import UnknownModelError
from ..engine.stored_model import StoredModel
from ..proto import worker_pb2 as pb
from .deployment import Deployment
from .fleet import Fleet, Member
from .planning.placement import check_policy
from .policy import Policy
from .survey import Surveyor

# How long the fleet must stay as it is before it is planned for: briefly if a model has no plan, else for longer.
_FIRST_PLAN_SECONDS = 0.3
_REPLAN_SECONDS = 5.0
_RETURN_SECONDS = 15.0
_DRAIN_POLL_SECONDS = 0.05


class Cluster:
    def __init__(self, policy: Policy, models: Sequence[StoredModel], exact_workers: int | None = None) -> None:
        """`models` has the opened file of each model in the policy.

        With `exact_workers`, nothing is measured, and each of that many workers gets layers.
        """
        self.policy, self.policy_problem = policy, ""
        self.fleet = Fleet(self._fleet_changed)
        self.deployments = {
            entry.served_name: Deployment(entry, model, self.fleet, self._fleet_changed)
            for entry, model in zip(policy.models, models, strict=True)
        }
        self._draining: list[Deployment] = []  # gone from the policy, but still answering
        self._exact_workers = exact_workers
        self._expected_members = 0  # while dismissed workers are on their way back
        self._surveyor = Surveyor(
            self.fleet, lambda: {d.key: d.message for d in self.deployments.values()}, self._settle
        )
        self._surveying: asyncio.Task[None] | None = None
        self._settling: asyncio.TimerHandle | None = None

    def start(self) -> None:
        self._surveying = asyncio.create_task(self._surveyor.run())

    def close(self) -> None:
        if self._surveying:
            self._surveying.cancel()
        for deployment in self._all():
            deployment.close("the coordinator is stopping")
        self.deployments, self._draining = {}, []

    def deployment(self, name: str) -> Deployment:
        """An empty name will do if there is only one."""
        if name in self.deployments:
            return self.deployments[name]
        if not name and len(self.deployments) == 1:
            return next(iter(self.deployments.values()))
        problem = f"there is no model {name[:200]!r}" if name else "several models are served"
        raise UnknownModelError(f"{problem}: name one of {', '.join(self.deployments)}")

    def by_key(self, key: str) -> Deployment | None:
        return next((deployment for deployment in self._all() if deployment.key == key), None)

    def take_event(self, member: Member, event: pb.WorkerEvent) -> None:
        kind = event.WhichOneof("event")
        if kind == "findings":
            if (future := member.awaited.get(event.findings.id)) and not future.done():
                future.set_result(event.findings)
            return
        address = event.result.address if kind == "result" else event.report.address
        deployment = self.by_key(address.pipeline)
        for pipeline in deployment.pipelines if deployment else ():
            if pipeline.epoch == address.epoch and member in pipeline.members:
                if kind == "result":
                    pipeline.take_result(event.result)
                else:
                    pipeline.take_report(event.report)

    async def change_policy(self, policy: Policy, models: Sequence[StoredModel]) -> None:
        """Changes nothing if it raises. A model whose `StoredModel` is the one in use goes on serving."""
        deployments = {}
        for entry, model in zip(policy.models, models, strict=True):
            old = self.deployments.get(entry.served_name)
            is_kept = old is not None and old.model is model
            deployments[entry.served_name] = (
                old if old and is_kept else Deployment(entry, model, self.fleet, self._fleet_changed)
            )
            check_policy(deployments[entry.served_name].demand, entry)
            if old and not is_kept:
                deployments[entry.served_name].hold_requests()
        for entry in policy.models:
            deployments[entry.served_name].policy = entry
        self._draining += [old for old in self.deployments.values() if old not in deployments.values()]
        self.policy, self.policy_problem, self.deployments = policy, "", deployments
        if outdated := [member for member in self.fleet.members.values() if not self.has_current_rule(member.hello)]:
            self._expected_members = len(self.fleet.members)
            asyncio.get_running_loop().call_later(_RETURN_SECONDS, self._stop_expecting)
            for member in outdated:
                member.dismiss()
        # Their memory is needed for what comes next. An answer that is complete need not have been read.
        while any(not generation.is_over for old in self._draining for generation in old.open):
            for deployment in deployments.values():
                deployment.expect("a model that has left the policy is finishing its answers")
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        while self._draining:
            self._draining.pop().close("it has been taken out of the policy")
        self._reconcile()
        self._fleet_changed()

    def has_current_rule(self, hello: pb.Hello) -> bool:
        return hello.rule_id == self.policy.rule_for(hello.name, dict(hello.labels)).identity()

    def _all(self) -> list[Deployment]:
        return [*self.deployments.values(), *self._draining]

    def _fleet_changed(self) -> None:
        if self._settling:
            self._settling.cancel()
        if self._exact_workers:
            self._reconcile()
            return
        if any(deployment.pipelines and not deployment.is_intact for deployment in self._all()):
            self._reconcile()
        for deployment in self.deployments.values():
            if self.fleet.members and deployment.state == "waiting":
                deployment.expect("the workers are being measured")
        self._surveyor.wake()

    def _settle(self) -> None:
        if self._settling:
            self._settling.cancel()
        if sum(self.has_current_rule(member.hello) for member in self.fleet.members.values()) >= self._expected_members:
            self._expected_members = 0
        delay = _REPLAN_SECONDS if all(deployment.is_intact for deployment in self._all()) else _FIRST_PLAN_SECONDS
        self._settling = asyncio.get_running_loop().call_later(delay, self._reconcile)

    def _stop_expecting(self) -> None:
        self._expected_members = 0
        self._reconcile()

    def _reconcile(self) -> None:
        if self._expected_members:  # planning without workers that were only told to enrol again would shrink the plan
            for deployment in self._all():
                deployment.suspend("workers are enrolling again, under the new policy")
            return
        for deployment in self._all():
            if not (self._draining and deployment.plan is None):
                others = [other for other in self.deployments.values() if other.name != deployment.name]
                supply = self.fleet.supply(deployment.key, measured=not self._exact_workers)
                deployment.reconcile(supply, others, self._exact_workers)
