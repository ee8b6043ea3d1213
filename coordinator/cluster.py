"""The fleet and the models on it: everything that the front ends serve from.

It has no sockets, tasks or timers. Workers' events and `tick` go in, and orders come out through the members' queues.
"""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from ..engine.errors import STOPPING, LayerlineError, UnavailableError, UnknownModelError
from ..engine.files.hub.names import repo_part
from ..engine.loaded_model import LoadedModel
from ..proto import worker_pb2 as pb
from ..proto.coordinator_pb2 import TrainingStatus
from ..proto.net.channels import DEFAULT_SILENCE_SECONDS
from .clock import Clock
from .config.catalog import Catalog, Offer
from .config.overlap import beside
from .config.schema import ModelPolicy, Policy
from .fleet.fleet import Fleet
from .fleet.member import Member
from .fleet.profiling import Profiler
from .planning.packing import Usage
from .planning.placement import check_policy
from .serving.deployment import Deployment, Replan
from .serving.loader import ModelLoader
from .serving.model_workers import ModelWorkers
from .serving.tensor_server import TensorServer

log = logging.getLogger(__name__)

# How long the fleet must stay as it is before it is planned for: briefly if a model has no plan, else for longer.
_FIRST_PLAN_SECONDS = 0.25
_REPLAN_SECONDS = 5.0
_RETURN_SECONDS = 15.0
_START_SECONDS = 120.0  # a first start on a GPU compiles kernels
_LEAST_ABSENCE_SECONDS = 600.0  # before a silent worker is forgotten


class Training(Protocol):
    """A job beside the served models: see `training/job.py`."""

    key: str
    model: LoadedModel
    tensors: TensorServer

    @property
    def workers(self) -> ModelWorkers: ...

    def status(self) -> TrainingStatus: ...

    def take_report(self, member: Member, report: pb.StageReport) -> None: ...

    def obstacle_without(self, worker: str) -> str: ...

    def stop(self) -> None:
        """It sends its client a checkpoint, and ends."""
        ...


class Cluster:
    def __init__(
        self,
        policy: Policy,
        models: Sequence[LoadedModel | LayerlineError],
        exact_workers: int | None = None,
        silence: float = DEFAULT_SILENCE_SECONDS,
        clock: Clock | None = None,
        catalog: Catalog | None = None,
    ) -> None:
        """`models` has the opened file of each model in the policy, or why it could not be opened.

        With `exact_workers`, no speed is measured, and each of that many workers gets layers.
        """
        self.policy, self.policy_problem = policy, ""
        self.fleet = Fleet(self._fleet_changed, silence, clock or Clock())
        self.deployments = {
            one.served_name: Deployment(one, model, self.fleet) for one, model in _opened(policy, models)
        }
        self._renamed: dict[str, str] = {}  # the catalog's names for listed models
        self.unopened = _unopened(policy, models)  # by name
        self.catalog = catalog or Catalog()  # it offers nothing until it is refreshed
        self.catalog.on_change, self.catalog.listed = self._follow_catalog, self._listed_files
        self.fleet.own_memory = self._drafts_memory
        self._retiring: list[Deployment] = []  # gone from the policy, but still answering
        self._exact_workers = exact_workers
        self._expected_members = 0  # while dismissed workers are on their way back
        self.profiler = Profiler(self.fleet)
        self._loader = ModelLoader(self._all)
        self._is_profiling = False  # a round has been asked for, and has yet to end
        self._expects_until = self._first_plans_at = self._better_plans_at = math.inf
        self._refusal = ""
        self.training: Training | None = None
        self.last_training: TrainingStatus | None = None  # of the job that has ended
        for deployment in self._all() if exact_workers else ():
            deployment.residency.grant(Usage(), self.fleet.clock.now())

    @property
    def is_retiring(self) -> bool:
        """A model that has left the policy is still finishing its answers."""
        return bool(self._retiring)

    @property
    def is_measured(self) -> bool:
        return not (self._is_profiling or self._expected_members or self._first_plans_at < math.inf)

    @property
    def open_requests(self) -> int:
        return sum(len(deployment.requests.open) or deployment.requests.pooling for deployment in self._all())

    def refuse_requests(self, reason: str) -> None:
        self._refusal = reason
        for deployment in self._all():
            deployment.requests.refusal = reason

    def expect_worker(self) -> None:
        """One is starting, so requests wait for it."""
        self._expected_members, self._expects_until = 1, self.fleet.clock.now() + _START_SECONDS
        self._fleet_changed()

    def tick(self) -> None:
        """Every time limit is enforced here, so call it several times a second."""
        fleet, now = self.fleet, self.fleet.clock.now()
        fleet.tick(max([_LEAST_ABSENCE_SECONDS, *(model.recovery_wait for model in self.policy.models)]))
        self._profile(now)
        self._retire(now)
        if now >= self._expects_until:
            self._expected_members, self._expects_until, self._first_plans_at = 0, math.inf, now
        if now >= self._first_plans_at:
            self._make_first_plans(now)
        if now >= self._better_plans_at:
            self._make_better_plans(now)
        if not self._exact_workers:
            for deployment in (one for one in self._all() if one.residency.is_needed and not one.workers.are_measured):
                deployment.expect("the workers are being measured")
                self.profiler.ask_for_round()
                self._profile(now)
            self._loader.tick(self.is_measured, now)
        for deployment in self._all():
            self._replan(deployment, deployment.tick(now), now)
        is_settled = self.is_measured and all(one.is_intact and one.state == "ready" for one in self._resident())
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
        self.deployments, self._retiring, self._refusal = {}, [], STOPPING

    @property
    def listed_models(self) -> list[LoadedModel | LayerlineError]:
        """One for each model in the policy."""
        names = (entry.served_name for entry in self.policy.models)
        return [self.unopened.get(name) or self.deployments[name].model for name in names]

    @property
    def default_name(self) -> str:
        """For requests that name no model: the policy's only one, or else the only one on offer."""
        names = [entry.served_name for entry in self.policy.models] or list(self.deployments)
        return names[0] if len(names) == 1 else ""

    def check_open(self) -> None:
        """A call may come in after the models have been closed. Its client must hear that it can try again."""
        if self._refusal and not self.deployments:
            raise UnavailableError(self._refusal)

    def deployment(self, name: str) -> Deployment:
        """An adapter's name stands for its model."""
        self.check_open()
        name = name or self.default_name
        if name in self.deployments:
            return self.deployments[name]
        if adapted := [deployment for deployment in self.deployments.values() if name in deployment.model.adapters]:
            return adapted[0]
        if problem := self.unopened.get(name) or self.catalog.unopened.get(name):
            raise UnavailableError(f"{name} is not ready: {problem}")
        entries = [*self.policy.models, *(deployment.policy for deployment in self.deployments.values())]
        exact = (entry.served_name for entry in entries if name in entry.aliases)
        matching = (entry.served_name for entry in entries if name and entry.has_alias(name))
        if aliased := next(exact, "") or self._renamed.get(name) or next(matching, ""):
            return self.deployment(aliased)
        if not self.deployments and not self.unopened:
            raise UnknownModelError("no model is on offer: fetch one with `layerline add owner/repo`")
        problem = f"there is no model {name[:200]!r}" if name else "several models are served"
        raise UnknownModelError(
            f"{problem}: name one of {', '.join(self.model_names())}{', or add an alias' * bool(name)}"
        )

    def model_names(self) -> list[str]:
        return [name for served in self.deployments.values() for name in (served.name, *served.model.adapters)]

    def unreadiness(self) -> str:
        """Why no model can be served, if none can. One that a request would load counts."""
        models = self.deployments.values()
        is_swapping = any(one.state == "loading" and (one.was_unloaded or not one.policy.preload) for one in models)
        if self._refusal or is_swapping or any(one.state in ("ready", "unloaded") for one in models):
            return self._refusal
        reasons = [f"{one.name} is not ready: {one.detail}" for one in models]
        reasons += [f"{name} is not ready: {error}" for name, error in self.unopened.items()]
        return reasons[0] if reasons else "" if self.fleet.present() else "no worker has joined"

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
                elif self.training and self.training.key == event.report.address.pipeline:
                    self.training.take_report(member, event.report)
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
        more = beside(policy, _files(policy, models), self.catalog.offers)
        offered = [*_opened(policy, models), *((offer.entry, offer.model) for offer in more.offers)]
        for entry, model in offered:
            old = self.deployments.get(entry.served_name)
            is_kept = old is not None and old.model is model
            deployments[entry.served_name] = old if old and is_kept else Deployment(entry, model, self.fleet)
            check_policy(deployments[entry.served_name].demand, entry)
            if old and not is_kept:
                deployments[entry.served_name].requests.outage.queues_requests = old.state == "ready"
        self._check_memory_rules(policy, deployments, now)
        for entry, _ in offered:
            deployments[entry.served_name].set_policy(entry)
        self.unopened, self._renamed = _unopened(policy, models), more.renamed
        self._retiring += [old for old in self.deployments.values() if old not in deployments.values()]
        for old in self._retiring:
            old.residency.retire()
        self.policy, self.policy_problem, self.deployments = policy, "", deployments
        if outdated := [member for member in self.fleet.members.values() if not self.has_current_rule(member.hello)]:
            self._expected_members, self._expects_until = len(self.fleet.present()), now + _RETURN_SECONDS
            for member in outdated:
                self.fleet.dismiss(member)
        self.refuse_requests(self._refusal)
        self._make_better_plans(now)
        self._fleet_changed()
        self._retire(now)

    def welcome_back(self, member: Member, hello: pb.Hello) -> None:
        self.profiler.ask_for_round(rechecks=True)
        self.fleet.resume(member, hello)

    def users_of(self, worker: str) -> list[Deployment]:
        return [d for d in self._all() if any(m.name == worker for pipeline in d.pipelines for m in pipeline.members)]

    def obstacles_without(self, worker: str) -> list[str]:
        """What would keep the models that use a worker, or are listed and unloaded, from being served without it.

        A training job counts too.
        """
        listed = (self.deployments[name] for name in self.policy.served_names if name in self.deployments)
        concerned = [*self.users_of(worker), *(deployment for deployment in listed if deployment.state == "unloaded")]
        supplies = ((one, one.workers.supply(one.workers.are_measured)) for one in concerned)
        now = self.fleet.clock.now()
        obstacles = (d.obstacle(s.only([other for other in s.workers if other != worker]), now) for d, s in supplies)
        return list(filter(None, [*obstacles, self.training.obstacle_without(worker) if self.training else ""]))

    @property
    def is_local(self) -> bool:
        """Its workers were started for one command, and each is to get layers."""
        return bool(self._exact_workers)

    def loaded_deployments(self) -> list[Deployment]:
        return [deployment for deployment in self._all() if deployment.usage]

    def policy_for(self, entry: ModelPolicy, model: LoadedModel) -> ModelPolicy | None:
        """What the fleet file says of a model's file or repository, if anything. The model may not be on offer."""
        files, path = _files(self.policy, self.listed_models), model.file.path.resolve()
        served = self.deployments.get(entry.name)
        if served and served.model.file.path.resolve() == path:
            return served.policy
        probe = entry.model_copy(update={"name": f"{repo_part(entry.source)}:training"})  # no listed model's name
        others = beside(self.policy, files, [Offer(probe, model, "added")])
        listed = (one for one in self.policy.models if one.served_name == others.renamed.get(probe.name))
        return next(listed, next((offer.entry for offer in others.offers if offer.entry is not probe), None))

    def measure_for_training(self) -> None:
        if not self._exact_workers:
            self._is_profiling = True
            self.profiler.ask_for_round()

    def unload_for_training(self, deployment: Deployment) -> None:
        self._loader.unload(deployment, "to make room for training")

    def memory_changed(self) -> None:
        """A training job has given back what it had."""
        self._fleet_changed()

    def has_current_rule(self, hello: pb.Hello) -> bool:
        return hello.rule_id == self.policy.rule_for(hello.name, dict(hello.labels)).identity()

    def _listed_files(self) -> dict[str, str]:
        return dict.fromkeys(self.policy.served_names, "") | _files(self.policy, self.listed_models)

    def _follow_catalog(self) -> None:
        problem = self.policy_problem
        self.change_policy(self.policy, self.listed_models)
        self.policy_problem = problem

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
            supply = deployment.workers._replace(policy=entry).supply()
            nodes = tuple(replace(n, memory=min(n.memory, limits.get(n.worker, n.memory))) for n in supply.nodes)
            if obstacle := deployment.obstacle(replace(supply, nodes=nodes), now, entry):
                raise UnavailableError(f"the new memory limits would stop {obstacle}")

    def _all(self) -> list[Deployment]:
        return [*self.deployments.values(), *self._retiring]

    def _drafts_memory(self) -> Counter[str]:
        return sum((d.model.draft.memory for d in self._all() if d.model.draft), Counter[str]())

    def _resident(self) -> list[Deployment]:
        return [deployment for deployment in self._all() if deployment.residency.is_resident]

    def _wanted(self) -> list[Deployment]:
        """Only these are measured: a worker need not time every model on the disk."""
        return [d for d in self._all() if d.residency.is_resident or d.residency.wants_preload or d.residency.is_needed]

    def _retire(self, now: float) -> None:
        """Models that have left the policy finish their answers first: their memory is needed for what comes next."""
        if any(old.requests.unfinished for old in self._retiring):
            for deployment in (one for one in self._wanted() if one.plan is None and one not in self._retiring):
                deployment.expect("a model that has left the policy is finishing its answers")
        elif self._retiring:
            while self._retiring:
                self._retiring.pop().close("it has been taken out of the policy")
            self._make_better_plans(now)
            self._fleet_changed()

    def _fleet_changed(self) -> None:
        now, self._first_plans_at, self._better_plans_at = self.fleet.clock.now(), math.inf, math.inf
        for deployment in self._resident():
            if self._exact_workers or deployment.is_troubled:
                self._replan(deployment, Replan.IF_BROKEN, now)
        if self._exact_workers:
            return
        for deployment in (one for one in self._all() if not one.residency.is_resident):
            deployment.residency.wants_preload |= now < self.fleet.returns_end_at and deployment.is_still_held
            if self.fleet.present() or self._expected_members:
                deployment.rest()  # until it is known whether it fits
        for deployment in self._wanted():
            if not deployment.workers.are_measured:
                deployment.expect("the workers are being measured")
            elif self._expected_members and deployment.plan is None:
                deployment.expect("a worker is starting")
        self._is_profiling = True
        self._loader.look_again()
        self.profiler.ask_for_round()
        self._profile(now)

    def _profile(self, now: float) -> None:
        """Once the fleet has been measured, it is planned for, if it then stays as it is for a while."""

        def models_for(member: Member) -> dict[str, pb.Model]:
            wanted = (one.workers for one in (*self._wanted(), self.training) if one)
            return {workers.model.key: workers.model for workers in wanted if workers.includes(member)}

        if self._exact_workers or not self.profiler.advance(models_for, now):
            return
        if sum(self.has_current_rule(member.hello) for member in self.fleet.present()) >= self._expected_members:
            self._expected_members, self._expects_until = 0, math.inf
        self._is_profiling, self._first_plans_at = False, now + _FIRST_PLAN_SECONDS
        if any(deployment.is_intact for deployment in self._all()):
            self._better_plans_at = now + _REPLAN_SECONDS

    def _make_first_plans(self, now: float) -> None:
        self._first_plans_at = math.inf
        self._loader.look_again()
        for deployment in self._resident():
            if not deployment.is_intact and (deployment.plan or self._expected_members):
                self._replan(deployment, Replan.IF_BETTER, now)
        if not (self._expected_members or self._retiring):
            self._loader.preload(now)

    def _make_better_plans(self, now: float) -> None:
        self._better_plans_at = math.inf
        if not self._expected_members:
            self._loader.repack(now)
        for deployment in self._resident():
            if deployment.plan:
                self._replan(deployment, Replan.IF_BETTER, now)

    def _replan(self, deployment: Deployment, wanted: Replan, now: float) -> None:
        if wanted == Replan.NO or not deployment.residency.is_resident:
            return
        if self._expected_members:  # planning without workers that were only told to enrol again would shrink the plan
            deployment.suspend("workers are enrolling again, under the new policy", now)
        else:
            self._loader.reconcile(deployment, wanted == Replan.IF_BETTER, now, self._exact_workers)


def _opened(policy: Policy, models: Sequence[LoadedModel | LayerlineError]) -> list[tuple[ModelPolicy, LoadedModel]]:
    return [
        (entry, model) for entry, model in zip(policy.models, models, strict=True) if isinstance(model, LoadedModel)
    ]


def _files(policy: Policy, models: Sequence[LoadedModel | LayerlineError]) -> dict[str, str]:
    return {entry.served_name: str(model.file.path.resolve()) for entry, model in _opened(policy, models)}


def _unopened(policy: Policy, models: Sequence[LoadedModel | LayerlineError]) -> dict[str, LayerlineError]:
    pairs = zip(policy.models, models, strict=True)
    return {entry.served_name: model for entry, model in pairs if isinstance(model, LayerlineError)}
