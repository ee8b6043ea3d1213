"""A model's open requests. They outlive plans: on a new pipeline, each carries on with a prefill."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Collection, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import Protocol

from ..engine.batch import Limits
from ..engine.chat.prepare import prepare
from ..engine.errors import BackendError, OverloadedError, RequestError, UnavailableError
from ..engine.request import Request
from ..engine.stored_model import StoredModel
from ..engine.units import format_size
from ..proto.channels import MAX_HIDDEN_BYTES
from .generation import Generation, Reply
from .pipeline import Pipeline
from .policy import ModelPolicy
from .tally import count_ended
from .traffic import Traffic

# What an event adds to the suspicion of the requests that were in flight. Most deaths have nothing to do with them.
FAILURE, DEATH = 2, 1
_ON_TRIAL = 2


class Service(Protocol):
    name: str
    policy: ModelPolicy
    model: StoredModel
    pipelines: list[Pipeline]
    context: int  # of the latest plan

    @property
    def detail(self) -> str: ...


class OpenRequests:
    def __init__(self, service: Service) -> None:
        self.open: dict[Generation, None] = {}  # in order of arrival
        self.refusal = ""  # for all new requests
        self._service = service
        self._traffic = Traffic()
        self._holds = False  # new requests, through a change of plan or an outage that may end soon
        self._down_since: float | None = None
        self._outage = ""  # why there is no plan
        self._too_long_since: dict[Generation, float] = {}
        self._on_trial: Generation | None = None

    @property
    def queued(self) -> int:
        running = {sequence.owner for pipeline in self._service.pipelines for sequence in pipeline.scheduler.running}
        return sum(not (generation.is_over or generation in running) for generation in self.open)

    @asynccontextmanager
    async def generate(self, requests: Sequence[Request], model: str = "", tenant: str = "") -> AsyncIterator[Reply]:
        """Leaving the block frees the work, whether it has finished or not.

        `model` may name an adapter. `tenant` stands for the caller's API key: only its own requests share a cache.
        """
        requests = [replace(request, model=model) for request in requests]
        service, choices = self._service, sum(request.n for request in requests)
        self._check_capacity(choices)
        reply = await asyncio.to_thread(
            lambda: Reply([prepare(service.model, r, service.context) for r in requests], self._traffic, tenant)
        )
        self._check_capacity(choices)
        try:
            self.open.update(dict.fromkeys(reply.generations))
            self.dispatch()
            yield reply
        finally:
            for generation in reply.generations:
                count_ended(service.name, generation)
                self.open.pop(generation, None)
                self._too_long_since.pop(generation, None)
                for pipeline in service.pipelines:
                    pipeline.remove(generation)

    def take_traffic(self) -> Traffic:
        """Since the last call."""
        for generation in self.open:
            generation.count_prompt()
        return self._traffic.take()

    def dispatch(self) -> None:
        """Hands over what has no pipeline. A suspect goes ahead of the rest, alone, until it has a new token."""
        pipelines = self._service.pipelines
        serving = [pipeline for pipeline in pipelines if pipeline.is_serving and not pipeline.is_closing]
        if serving:
            self._holds, self._down_since, self._outage = True, None, ""
        placed = set().union(*(pipeline.generations for pipeline in pipelines))
        if (tried := self._on_trial) and not (tried in placed and tried.suspicion and not tried.is_over):
            self._on_trial = None
        if self._on_trial or not serving:
            return
        waiting = [g for g in self.open if not (g.is_over or g in placed) and self._fits(g)]
        self._on_trial = next((generation for generation in waiting if generation.suspicion >= _ON_TRIAL), None)
        for generation in [self._on_trial] if self._on_trial else waiting:
            (serving[0] if len(serving) == 1 else min(serving, key=lambda p: p.burden(generation))).add(generation)

    def suspect(self, generations: Collection[Generation], weight: int, reason: str) -> bool:
        """Returns whether a request was found to be the cause, and failed."""
        tried = self._on_trial
        if tried and tried in generations and tried.suspicion and not tried.is_over:
            tried.fail(BackendError(f"this request made a stage fail again, so it is not replayed: {reason}"))
            return True
        for generation in generations:
            generation.suspicion += weight
        return False

    def hold(self) -> None:
        """Queues requests until the first plan serves, as when this model takes another's place."""
        self._holds = True

    def set_outage(self, reason: str) -> None:
        """With a reason, requests fail once `recovery_wait` is up. Plans that fail to load do not restart that."""
        self._outage = reason
        if reason and self._down_since is None and self._holds:
            self._down_since = time.monotonic()

    def seconds_left(self) -> float:
        """That requests go on waiting, if there is an outage."""
        if not (self._outage and self._holds) or self._down_since is None:
            return math.inf
        return self._down_since + self._service.policy.recovery_wait - time.monotonic()

    def fail_all(self, reason: str) -> None:
        self._holds = False
        for generation in self.open:
            if not generation.is_over:
                generation.fail(UnavailableError(f"{self._service.name} stopped: {reason}"))

    def longest(self) -> tuple[int, int]:
        """(the most tokens that a request has, the most that one may come to have)"""
        unfinished = [generation for generation in self.open if not generation.is_over]
        lengths = [(len(generation.sequence.tokens), generation.wanted_length) for generation in unfinished]
        return max((now for now, _ in lengths), default=0), max((wanted for _, wanted in lengths), default=0)

    def tick(self) -> None:
        if self.seconds_left() <= 0:
            self.fail_all(self._outage)
        self.dispatch()

    def _fits(self, generation: Generation) -> bool:
        """If not, it waits: the workers that held a longer context may come back."""
        context = self._service.context
        if generation.sequence.setup_bytes > MAX_HIDDEN_BYTES:  # no message could take it to the last stage
            size = format_size(MAX_HIDDEN_BYTES)
            generation.fail(RequestError(f"the tokens, grammar and logit_bias take more than {size}: send less"))
            return False
        if generation.confine(context):
            self._too_long_since.pop(generation, None)
            return True
        since = self._too_long_since.setdefault(generation, time.monotonic())
        if time.monotonic() - since >= self._service.policy.recovery_wait:
            generation.fail(UnavailableError(f"the workers now hold only {context} tokens of context: add one"))
        return False

    def _check_capacity(self, choices: int) -> None:
        service = self._service
        if self.refusal or not self._holds:
            raise UnavailableError(f"{service.name} is not ready: {self.refusal or service.detail}")
        unfinished = sum(not generation.is_over for generation in self.open)  # the others only wait to be read
        if unfinished + choices > Limits.sequences * max(1, len(service.pipelines)) + service.policy.max_queue:
            raise OverloadedError(f"{service.name} has {unfinished} requests already: try again shortly")
