"""One served model. It outlives plans: after a new plan, its open requests carry on with a prefill."""

import asyncio
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from typing import Literal

from ..engine.batch import Limits
from ..engine.chat.prepare import prepare
from ..engine.errors import BackendError, LayerlineError, OverloadedError, UnavailableError
from ..engine.request import Request, Sampling
from ..engine.stored_model import StoredModel
from .fleet import Fleet
from .generation import Generation, Reply
from .pipeline import Pipeline
from .placement import Demand, NotYetError, Offer, Placement, check_policy, place
from .policy import ModelPolicy

log = logging.getLogger(__name__)

State = Literal["waiting", "loading", "ready", "failed"]

_FAILURES_PER_REQUEST = 2  # a request that has seen so many stages fail may be the cause, and is not replayed
_RETRY_SECONDS = 5.0


class Deployment:
    def __init__(self, policy: ModelPolicy, model: StoredModel, fleet: Fleet, exact_workers: int | None) -> None:
        """With `exact_workers`, nothing loads until that many have joined, and each of them gets layers."""
        self.policy, self.name, self.model = policy, policy.served_name, model
        self.demand = Demand.of(model.family)
        check_policy(self.demand, policy)
        self.pipeline: Pipeline | None = None
        self.state: State = "waiting"
        self.detail = ""
        self.open: dict[Generation, None] = {}  # in order of arrival
        self._fleet, self._exact_workers = fleet, exact_workers
        self._context = 0  # of the latest plan
        self._offers: Sequence[Offer] = ()
        self._is_replacing = False  # the plan that is loading follows one that served
        self._trial: asyncio.Task[None] | None = None

    def reconcile(self, offers: Sequence[Offer]) -> None:
        """Makes the pipeline the one that these workers call for."""
        self._offers = offers
        try:
            if self._exact_workers and len(offers) < self._exact_workers:
                raise NotYetError(f"{len(offers)} of {self._exact_workers} workers have joined")
            placement = place(self.demand, self.policy, offers, use_all=self._exact_workers is not None)
        except LayerlineError as error:
            if self._is_intact():  # a newcomer to a machine shrinks its neighbours' budgets, but not their memory
                return
            may_change = isinstance(error, NotYetError) and len(offers) != self._exact_workers
            self._stop("waiting" if may_change else "failed", str(error))
            return
        if not (self.pipeline and self._is_intact() and self.pipeline.placement.stages == placement.stages):
            self._start(placement)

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
                if self.pipeline:
                    self.pipeline.remove(generation)

    def close(self) -> None:
        self._offers = ()
        self._stop("waiting", "the coordinator is stopping")

    def _check_capacity(self, choices: int) -> None:
        if self.state != "ready" and not self._is_replacing:
            raise UnavailableError(f"{self.name} is not ready: {self.detail}")
        if len(self.open) + choices > Limits.sequences + self.policy.max_queue:
            raise OverloadedError(f"{self.name} has {len(self.open)} requests already: try again shortly")

    def _hand_over(self, generation: Generation) -> None:
        if self.pipeline and self.state == "ready":
            generation.confine(self._context)
            if not generation.is_over:
                self.pipeline.add(generation)

    def _is_intact(self) -> bool:
        return self.pipeline is not None and all(map(self._fleet.has, self.pipeline.members))

    def _start(self, placement: Placement) -> None:
        self._is_replacing |= self.state == "ready"
        self._drop_pipeline()
        self._context = placement.context
        members = [self._fleet.members[worker] for worker, _ in placement.stages]
        self.pipeline = Pipeline(
            self.name, self.model, placement, members, self.policy.prefix_cache, self._loaded, self._failed
        )
        self.state, self.detail = "loading", "the workers are loading their layers"

    def _loaded(self) -> None:
        if self.pipeline:
            self._trial = asyncio.create_task(self._try_out(self.pipeline))

    async def _try_out(self, pipeline: Pipeline) -> None:
        """A model is ready once tokens have crossed every stage, and the link from the last back to the first."""
        request = Request(prompt=[0], sampling=Sampling(temperature=0), max_tokens=3, ignore_end=True)
        trial = Reply([prepare(self.model, request, self._context)])
        pipeline.add(trial.generations[0])
        try:
            async for _ in trial.pieces():
                pass
        except LayerlineError as error:
            self._is_replacing = False
            self._failed(str(error))
            return
        self.state, self.detail, self._is_replacing = "ready", "", False
        split = ", ".join(f"{stage.worker} {stage.layers[0]}-{stage.layers[1]}" for stage in pipeline.stages)
        log.info("%s is ready, with a context of %d: %s", self.name, pipeline.placement.context, split)
        for generation in self.open:
            self._hand_over(generation)

    def _failed(self, reason: str) -> None:
        if self.state != "ready":
            self._stop("failed", reason)
            asyncio.get_running_loop().call_later(_RETRY_SECONDS, self._retry)
            return
        log.warning("%s is reloading, since %s", self.name, reason)
        for generation in self.open:
            generation.failures_seen += 1
            if generation.failures_seen >= _FAILURES_PER_REQUEST and not generation.is_over:
                generation.fail(BackendError(reason))
        self._drop_pipeline()
        self.state, self.detail, self._is_replacing = "loading", reason, True
        # A broken link is often the first sign of a dead worker: let that news arrive before planning.
        asyncio.get_running_loop().call_later(0.1, self._retry)

    def _retry(self) -> None:
        if self.pipeline is None and self._offers:
            self.reconcile([offer for offer in self._offers if offer.worker in self._fleet.members])

    def _stop(self, state: State, detail: str) -> None:
        if detail != self.detail:
            log.info("%s is not ready: %s", self.name, detail)
        self._drop_pipeline()
        self.state, self.detail, self._is_replacing = state, detail, False
        for generation in self.open:
            if not generation.is_over:
                generation.fail(UnavailableError(f"{self.name} stopped: {detail}"))

    def _drop_pipeline(self) -> None:
        if self._trial:
            self._trial.cancel()
        if self.pipeline:
            self.pipeline.close()
        self.pipeline = self._trial = None
