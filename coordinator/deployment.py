"""One served model. It outlives plans: after a new plan, its open requests carry on with a prefill."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Literal

from ..engine.batch import Limits
from ..engine.chat.prepare import prepare
from ..engine.errors import BackendError, LayerlineError, OverloadedError, UnavailableError
from ..engine.request import Request
from ..engine.stored_model import StoredModel
from .fleet import Fleet, Member
from .generation import Generation, Reply
from .messages import model_message
from .pipeline import Pipeline
from .planning.demand import Demand
from .planning.placement import NEARLY_AS_FAST, USABLE_CONTEXT, NotYetError, check_policy, place
from .planning.plan import Plan
from .planning.sharing import share_of
from .planning.supply import Supply
from .policy import ModelPolicy

log = logging.getLogger(__name__)

State = Literal["waiting", "loading", "ready", "failed"]

_FAILURES_PER_REQUEST = 2  # a request that has seen so many stages fail may be the cause, and is not replayed
_WORTH_A_MOVE = 1.1  # a new plan must beat one that works by this much
_WORTH_A_SHORTER_CONTEXT = 1.5
_RETRY_SECONDS = 5.0
_NEWS_SECONDS = 0.1  # a broken link is often the first sign of a dead worker: let that news arrive before planning


class Deployment:
    def __init__(self, policy: ModelPolicy, model: StoredModel, fleet: Fleet, replan: Callable[[], None]) -> None:
        self.policy, self.name, self.model = policy, policy.served_name, model
        self.key = secrets.token_hex(8)  # workers know the model by this, since a name can pass to another file
        self.message = model_message(self.key, self.name, model.file)
        self.demand = Demand(model.family)
        check_policy(self.demand, policy)
        self.plan: Plan | None = None
        self.pipelines: list[Pipeline] = []  # one per replica
        self.spares: dict[str, str] = {}
        self.open: dict[Generation, None] = {}  # in order of arrival
        self._fleet, self._replan = fleet, replan
        self._problem: tuple[State, str] = "waiting", "no worker has joined: start one with `layerline worker`"
        self._context = policy.context or self.demand.trained_context  # of the latest plan
        self._planned_for: object = None
        self._holds_requests = False  # through a change of plan, or an outage that may end soon
        self._down_since = 0.0
        self._load_failures: dict[Member, str] = {}  # workers that stay out for as long as there is a plan without them
        self._warning = ""
        self._giving_up: asyncio.TimerHandle | None = None

    @property
    def state(self) -> State:
        if any(pipeline.is_ready for pipeline in self.pipelines):
            return "ready"
        return "loading" if self.pipelines else self._problem[0]

    @property
    def detail(self) -> str:
        if self.state == "ready":
            return self._warning
        return "; ".join(pipeline.describe_loading() for pipeline in self.pipelines) or self._problem[1]

    @property
    def is_intact(self) -> bool:
        return self.plan is not None and len(self.pipelines) == len(self.plan.replicas) == len(self._whole_pipelines())

    def reconcile(self, fleet: Supply, others: Sequence["Deployment"], exact_workers: int | None = None) -> None:
        """Makes the pipelines the ones that the fleet calls for. With `exact_workers`, each of so many gets layers."""
        policy = self.policy
        neighbours = [(other.key, other.policy.stages) for other in others]
        wishes = neighbours, policy.context, policy.cache_tokens, policy.goal, policy.stages, policy.prefix_cache
        may_stay = self.is_intact and wishes == self._planned_for
        unable = {member.name: reason for member, reason in self._load_failures.items() if self._fleet.has(member)}
        supply = share_of(fleet, (policy, self.demand), [(other.policy, other.demand) for other in others])
        supply = supply.only([name for name in supply.workers if name not in unable])
        self._warning = ""
        try:
            if exact_workers and len(supply.workers) < exact_workers:
                raise NotYetError(f"{len(supply.workers)} of {exact_workers} workers have joined")
            plan = place(self.demand, policy, supply, use_all=exact_workers is not None)
        except LayerlineError as error:
            if not self.is_intact:
                may_change = isinstance(error, NotYetError) and len(supply.workers) != exact_workers
                self._go_without_plan("waiting" if may_change else "failed", str(error), unable)
            elif not may_stay:  # what works is not given up for what cannot
                self._warning = f"it keeps its earlier plan, since {error}"
                log.warning("%s: %s", self.name, self._warning)
            return
        if may_stay and self.plan and not _is_worth_a_move(self.plan, plan, policy.goal):
            used = {member.name for pipeline in self.pipelines for member in pipeline.members}
            unused = (name for name in supply.workers if name not in used)
            self.spares = {name: plan.spares.get(name, "moving layers to it would gain too little") for name in unused}
        else:
            self._carry_out(plan, may_keep=wishes == self._planned_for and plan.context == self._context)
            self._planned_for = wishes
        self.spares = self.spares | unable

    def suspend(self, reason: str) -> None:
        """Drops the pipelines that have lost a worker, and plans nothing in their place."""
        self._keep_only(self._whole_pipelines())
        if not self.pipelines:
            self._go_down("loading", reason)

    def expect(self, what: str) -> None:
        """Says that a plan is on its way."""
        if not self.pipelines:
            self._problem = "loading", what

    def hold_requests(self) -> None:
        """Queues requests until the first plan serves, as when this model takes another's place."""
        self._holds_requests = True

    @asynccontextmanager
    async def generate(self, requests: Sequence[Request]) -> AsyncIterator[Reply]:
        """Leaving the block frees the work, whether it has finished or not."""
        choices = sum(request.n for request in requests)
        self._check_capacity(choices)
        prompts = await asyncio.to_thread(lambda: [prepare(self.model, request, self._context) for request in requests])
        self._check_capacity(choices)
        reply = Reply(prompts)
        try:
            for generation in reply.generations:
                self.open[generation] = None
                self._hand_over(generation)
            yield reply
        finally:
            for generation in reply.generations:
                self.open.pop(generation, None)
                for pipeline in self.pipelines:
                    pipeline.remove(generation)

    def close(self, reason: str) -> None:
        self._keep_only([])
        self._problem = "waiting", reason
        self._give_up()

    def _check_capacity(self, choices: int) -> None:
        if self.state != "ready" and not self._holds_requests:
            raise UnavailableError(f"{self.name} is not ready: {self.detail}")
        if len(self.open) + choices > Limits.sequences * max(1, len(self.pipelines)) + self.policy.max_queue:
            raise OverloadedError(f"{self.name} has {len(self.open)} requests already: try again shortly")

    def _hand_over(self, generation: Generation) -> None:
        ready = [pipeline for pipeline in self.pipelines if pipeline.is_ready]
        if generation.is_over or not ready or any(generation in pipeline.generations for pipeline in ready):
            return
        if generation.confine(self._context):
            (ready[0] if len(ready) == 1 else min(ready, key=lambda p: p.burden(generation))).add(generation)
        else:  # the workers that held a longer context may come back
            asyncio.get_running_loop().call_later(self.policy.recovery_wait, self._fail_if_too_long, generation)

    def _fail_if_too_long(self, generation: Generation) -> None:
        if not generation.is_over and len(generation.sequence.tokens) >= self._context:
            generation.fail(UnavailableError(f"the workers now hold only {self._context} tokens of context: add one"))

    def _carry_out(self, plan: Plan, may_keep: bool) -> None:
        """With `may_keep`, replicas that the new plan has too stay as they are."""
        layouts = [replica.layout for replica in plan.replicas] if may_keep else []
        self._keep_only([pipeline for pipeline in self._whole_pipelines() if pipeline.replica.layout in layouts])
        self.plan, self.spares, self._context = plan, plan.spares, plan.context
        if self._giving_up:
            self._giving_up.cancel()
            self._giving_up = None
        kept = [pipeline.replica.layout for pipeline in self.pipelines]
        for replica in plan.replicas:
            if replica.layout not in kept:
                members = [self._fleet.members[node.worker] for node, _ in replica.stages]
                log.info(
                    "Placing %s: %s", self.name, ", ".join(f"{n.worker} {r[0]}-{r[-1]}" for n, r in replica.stages)
                )
                settings = plan.context, self.policy.prefix_cache, self._became_ready, self._failed
                self.pipelines.append(Pipeline(self.message, self.model, replica, members, *settings))
        for generation in self.open:
            self._hand_over(generation)

    def _became_ready(self, pipeline: Pipeline) -> None:
        log.info("%s is ready, with a context of %d", self.name, self._context)
        self._holds_requests, self._down_since = True, 0.0
        for generation in self.open:
            self._hand_over(generation)

    def _failed(self, pipeline: Pipeline, reason: str, culprit: Member | None) -> None:
        self._keep_only([other for other in self.pipelines if other is not pipeline])
        for generation in pipeline.generations:
            generation.failures_seen += 1
            if generation.failures_seen >= _FAILURES_PER_REQUEST and not generation.is_over:
                generation.fail(BackendError(reason))
        if len(pipeline.members) > 1:
            for member in pipeline.members:  # a link may be to blame, so measure them again
                member.links = {other: link for other, link in member.links.items() if other not in pipeline.members}
        if culprit and not pipeline.is_ready:
            self._load_failures[culprit] = reason
        may_mend = pipeline.is_ready or culprit is not None
        self._go_down("loading" if may_mend else "failed", reason)
        asyncio.get_running_loop().call_later(_NEWS_SECONDS if may_mend else _RETRY_SECONDS, self._replan)

    def _go_without_plan(self, state: State, reason: str, unable: dict[str, str]) -> None:
        self._keep_only([])
        if unable:  # there is no way without them, so they get another try
            state, reason = "failed", "; ".join(unable.values())
            asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._forgive)
        self._go_down(state, reason)

    def _forgive(self) -> None:
        if not self.pipelines and self._load_failures:
            self._load_failures.clear()
            self._replan()

    def _go_down(self, state: State, reason: str) -> None:
        if reason != self._problem[1]:
            log.info("%s is not ready: %s", self.name, reason)
        self._problem = state, reason
        if self._holds_requests and not self._giving_up and self.state != "ready":
            loop = asyncio.get_running_loop()
            self._down_since = self._down_since or loop.time()  # plans that fail to load do not restart the wait
            self._giving_up = loop.call_at(self._down_since + self.policy.recovery_wait, self._give_up)

    def _give_up(self) -> None:
        self._holds_requests, self._giving_up = False, None
        for generation in self.open:
            if not generation.is_over:
                generation.fail(UnavailableError(f"{self.name} stopped: {self._problem[1]}"))

    def _whole_pipelines(self) -> list[Pipeline]:
        """Those whose workers are all still members."""
        return [pipeline for pipeline in self.pipelines if all(map(self._fleet.has, pipeline.members))]

    def _keep_only(self, pipelines: list[Pipeline]) -> None:
        for pipeline in self.pipelines:
            if pipeline not in pipelines:
                pipeline.close()
        self.pipelines = pipelines


def _is_worth_a_move(old: Plan, new: Plan, goal: str) -> bool:
    gain, growth = new.rate(goal) / old.rate(goal), new.context / old.context
    if min(old.context, new.context) < USABLE_CONTEXT and not 1 / _WORTH_A_MOVE < growth < _WORTH_A_MOVE:
        return growth > 1  # as in planning, a usable context comes before speed
    if growth < 1:
        return gain > _WORTH_A_SHORTER_CONTEXT
    return gain > _WORTH_A_MOVE or (growth > _WORTH_A_MOVE and gain >= NEARLY_AS_FAST)
