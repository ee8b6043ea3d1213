"""The fleet and the models on it: everything that the front ends serve from."""

import asyncio
from collections.abc import Sequence

from ..engine.errors import UnknownModelError
from ..engine.stored_model import StoredModel
from ..proto import worker_pb2 as pb
from .deployment import Deployment
from .fleet import Fleet, Member
from .placement import Offer
from .policy import Policy

_SETTLE_SECONDS = 0.3  # workers that join within this time of each other cause one plan


class Cluster:
    def __init__(self, policy: Policy, models: Sequence[StoredModel], exact_workers: int | None = None) -> None:
        """`models` has the opened file of each model in the policy."""
        self.policy = policy
        self.fleet = Fleet(self._fleet_changed)
        self.deployments = {
            entry.served_name: Deployment(entry, model, self.fleet, exact_workers)
            for entry, model in zip(policy.models, models, strict=True)
        }
        self._settle_seconds = 0 if exact_workers else _SETTLE_SECONDS
        self._settling: asyncio.TimerHandle | None = None
        self._reconcile()

    def deployment(self, name: str) -> Deployment:
        """An empty name will do if there is only one."""
        if name in self.deployments:
            return self.deployments[name]
        if not name and len(self.deployments) == 1:
            return next(iter(self.deployments.values()))
        problem = f"there is no model {name[:200]!r}" if name else "several models are served"
        raise UnknownModelError(f"{problem}: name one of {', '.join(self.deployments)}")

    def take_event(self, member: Member, event: pb.WorkerEvent) -> None:
        is_result = event.HasField("result")
        address = event.result.address if is_result else event.report.address
        deployment = self.deployments.get(address.pipeline)
        pipeline = deployment.pipeline if deployment else None
        if pipeline is None or pipeline.epoch != address.epoch or member not in pipeline.members:
            return
        if is_result:
            pipeline.take_result(event.result)
        else:
            pipeline.take_report(event.report)

    def close(self) -> None:
        for deployment in self.deployments.values():
            deployment.close()
        self.deployments = {}

    def _fleet_changed(self) -> None:
        if self._settling:
            self._settling.cancel()
        pipelines = [deployment.pipeline for deployment in self.deployments.values() if deployment.pipeline]
        if all(self.fleet.has(member) for pipeline in pipelines for member in pipeline.members):
            self._settling = asyncio.get_running_loop().call_later(self._settle_seconds, self._reconcile)
        else:
            self._reconcile()

    def _reconcile(self) -> None:
        """Models share each worker's memory in proportion to their weights."""
        budgets = self.fleet.budgets()
        sizes = {name: deployment.demand.weight_bytes[0, -1] for name, deployment in self.deployments.items()}
        hellos = [self.fleet.members[name].hello for name in sorted(budgets, key=lambda name: (len(name), name))]
        for name, deployment in self.deployments.items():
            share = sizes[name] / sum(sizes.values())
            deployment.reconcile(
                [Offer(hello.name, int(budgets[hello.name] * share), hello.speed, hello.max_rows) for hello in hellos]
            )
