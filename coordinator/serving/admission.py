"""Admission: tokenizes a request, and lets it in if its model can be served and has room in its queue."""

import asyncio
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import islice

import numpy as np

from ...engine.arrays import Floats
from ...engine.errors import (
    CancelledByAdminError,
    LayerlineError,
    OverloadedError,
    UnavailableError,
)
from ...engine.graph.batch import Limits
from ...engine.prepare_pooling import PreparedTexts, prepare_texts
from ...engine.requests.embedding import Pooled, PoolRequest
from ...engine.requests.request import Request
from .accounting import Caller
from .counters import count_ended, count_pooled
from .deployment import Deployment
from .generation import Generation, Reply
from .served import PooledText
from .tickets import Ticket

_POLL_SECONDS = 0.05
_MOST_OPEN = Limits.sequences  # of one request's choices. The rest follow as those end, and so crowd nobody out
_MOST_OPEN_TEXTS = 4 * Limits.sequences  # of a replica, shared out among its requests for embeddings or scores


@asynccontextmanager
async def generate(
    deployment: Deployment, requests: Sequence[Request], model: str, caller: Caller
) -> AsyncIterator[Reply]:
    """Leaving the block frees the work, whether it has finished or not. `model` may name an adapter."""
    tenant, choices = caller.tenant, min(sum(request.n for request in requests), _MOST_OPEN)

    def prepared() -> Reply:
        context = deployment.most_context
        prompts = [deployment.prepare(replace(one, model=model), context, tenant) for one in requests]
        return Reply(prompts, deployment.requests.traffic, tenant, deployment.requests.open)

    def open_more(count: int) -> None:
        more = reply.generations[len(opened) :][:count]
        ticket.open(more)
        opened.extend(more)
        deployment.open(more)

    def open_another() -> None:
        if len(opened) < len(reply.generations):
            check_capacity(deployment, 0)
            open_more(1)

    with caller.request(listed_name(deployment, model), deployment.close_request) as ticket:
        check_capacity(deployment, choices, caller)
        reply = await asyncio.to_thread(prepared)
        check_capacity(deployment, choices, caller)
        opened: list[Generation] = []
        reply.on_finish = open_another
        try:
            open_more(choices)
            yield reply
            ticket.outcome = ",".join(sorted({_outcome_of(generation) for generation in opened})) or "stop"
        finally:
            reply.on_finish = lambda: None  # a cycle would keep its images in memory
            for generation in opened:
                whole = generation.answer.completion([], generation.sequence.reused or 0)
                count_ended(deployment.name, _outcome_of(generation), whole)
                ticket.close(generation)


async def pool(deployment: Deployment, request: PoolRequest, model: str, caller: Caller) -> Pooled:
    """Embeddings or scores. Cancelling it frees the work."""
    with caller.request(listed_name(deployment, model), deployment.close_request) as ticket:
        check_capacity(deployment, 1, caller)
        texts = await asyncio.to_thread(prepare_texts, deployment.model, request, deployment.most_context)
        check_capacity(deployment, 1, caller)
        tokens = 0
        deployment.requests.pooling += 1
        try:
            rows = await _rows_of(deployment, texts, deployment.model.adapter_number(model), caller.tenant, ticket)
            answer = await asyncio.to_thread(texts.answer, rows) if len(rows) > _MOST_OPEN else texts.answer(rows)
            ticket.outcome, tokens = "stop", answer.tokens
            return answer
        except LayerlineError:
            ticket.outcome = "cancelled" if ticket.is_cancelled else "error"
            raise
        finally:
            deployment.requests.pooling -= 1
            count_pooled(deployment.name, ticket.outcome, tokens)


def listed_name(deployment: Deployment, asked: str) -> str:
    """The adapter's or the model's own, for a name that may be an alias or empty."""
    return asked if asked in deployment.model.adapters else deployment.name


async def build_tokenizer(deployment: Deployment) -> None:
    """A model that was found on disk has none yet, and a large one would hold the event loop up for seconds."""
    if "template" not in vars(deployment.model):
        await asyncio.to_thread(lambda: deployment.model.template)


async def load(deployment: Deployment) -> None:
    """Returns once the model is ready."""
    await build_tokenizer(deployment)
    deployment.residency.askers += 1
    try:
        while deployment.state != "ready":
            check_capacity(deployment, 0)
            if deployment.state in ("waiting", "failed") and deployment.requests.outage.reason:
                raise UnavailableError(f"{deployment.name} is not ready: {deployment.problem}")
            await asyncio.sleep(_POLL_SECONDS)
    finally:
        deployment.residency.askers -= 1
        deployment.touch()


async def unload(deployment: Deployment) -> None:
    """Returns once its open answers are complete, and its workers have been told to free it."""
    residency = deployment.residency
    residency.wants_preload, residency.is_dismissed, residency.asked_keep_alive = False, residency.is_resident, None
    while residency.is_dismissed:
        await asyncio.sleep(_POLL_SECONDS)


def _outcome_of(generation: Generation) -> str:
    if generation.error:
        return "cancelled" if isinstance(generation.error, CancelledByAdminError) else "error"
    return generation.answer.finish_reason or "cancelled"


async def _rows_of(deployment: Deployment, texts: PreparedTexts, adapter: int, tenant: str, ticket: Ticket) -> Floats:
    rows = np.empty((len(texts.own), deployment.model.family.result.width), np.float32)
    requests, has_news, unopened = deployment.requests, asyncio.Event(), iter(range(len(rows)))
    opened: dict[PooledText, int] = {}
    try:
        while True:
            share = max(1, _MOST_OPEN_TEXTS * len(deployment.pipelines) // requests.pooling)
            more = {
                PooledText(texts.new_sequence(at, adapter, tenant), has_news.set, requests.traffic): at
                for at in islice(unopened, max(0, share - len(opened)))
            }
            if more:
                check_capacity(deployment, 0)
                ticket.open(list(more))
                opened |= more
                deployment.open(list(more))
            if not opened:
                return rows
            await has_news.wait()
            has_news.clear()
            for text in [text for text in opened if text.is_over]:
                if text.error:
                    raise text.error
                rows[opened.pop(text)] = text.row
                ticket.close(text)
    finally:
        for text in opened:
            ticket.close(text)


def check_capacity(deployment: Deployment, choices: int, caller: Caller | None = None) -> None:
    """With no `choices`, it is for more of a request that is open already, which a stopping coordinator finishes."""
    requests = deployment.requests
    if (requests.refusal and choices) or not deployment.queues_requests:
        raise UnavailableError(f"{deployment.name} is not ready: {requests.refusal or deployment.detail}")
    deployment.touch()
    unfinished = requests.pooling or len(requests.unfinished)
    room = deployment.max_running + deployment.policy.max_queue
    if choices and unfinished + choices > room and not (caller and _is_within_share(deployment, choices, caller, room)):
        raise OverloadedError(f"{deployment.name} has {unfinished} requests already: try again shortly")


def _is_within_share(deployment: Deployment, choices: int, caller: Caller, room: int) -> bool:
    """A queue that other keys have filled still takes a key's even share."""
    held = Counter(served.sequence.tenant for served in deployment.requests.unfinished)
    own = held[caller.tenant]
    if deployment.requests.pooling:  # these count by request, not by text
        names = deployment.name, *deployment.model.adapters
        own = sum(ticket.is_admitted and ticket.model in names for ticket in caller.tickets)
    return not own or own + choices <= room // len({*held, caller.tenant})
