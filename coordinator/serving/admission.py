"""Admission: tokenizes a request, and lets it in if its model can be served and has room in its queue."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import islice

import numpy as np

from ...engine.arrays import Floats
from ...engine.errors import LayerlineError, OverloadedError, PromptTooLongError, UnavailableError
from ...engine.graph.batch import Limits
from ...engine.prepare_pooling import PreparedTexts, prepare_texts
from ...engine.requests.embedding import Pooled, PoolRequest
from ...engine.requests.request import Request
from .counters import count_ended, count_pooled
from .deployment import Deployment
from .generation import Reply
from .served import PooledText

_POLL_SECONDS = 0.05
_MOST_OPEN = Limits.sequences  # of one request's choices. The rest follow as those end, and so crowd nobody out
_MOST_OPEN_TEXTS = 4 * Limits.sequences  # of a replica, shared out among its requests for embeddings or scores


@asynccontextmanager
async def generate(
    deployment: Deployment, requests: Sequence[Request], model: str = "", tenant: str = ""
) -> AsyncIterator[Reply]:
    """Leaving the block frees the work, whether it has finished or not.

    `model` may name an adapter. `tenant` stands for the caller's API key: only its own requests share a cache.
    """

    def prepared(context: int) -> Reply:
        prompts = [deployment.prepare(replace(one, model=model), context, tenant) for one in requests]
        return Reply(prompts, deployment.requests.traffic, tenant)

    choices = min(sum(request.n for request in requests), _MOST_OPEN)
    check_capacity(deployment, choices)
    context = deployment.context
    try:
        reply = await asyncio.to_thread(prepared, context)
    except PromptTooLongError:
        if (longer := deployment.context_alone()) <= context:
            raise
        reply = await asyncio.to_thread(prepared, longer)
    check_capacity(deployment, choices)
    opened = reply.generations[:choices]

    def open_another() -> None:
        if len(opened) < len(reply.generations):
            check_capacity(deployment, 0)
            opened.append(reply.generations[len(opened)])
            deployment.open(opened[-1:])

    reply.on_finish = open_another
    try:
        deployment.open(opened)
        yield reply
    finally:
        reply.on_finish = lambda: None  # a cycle would keep its images in memory
        for generation in opened:
            outcome = "error" if generation.error else generation.answer.finish_reason or "cancelled"
            count_ended(deployment.name, outcome, generation.answer.completion([], generation.sequence.reused or 0))
            deployment.close_request(generation)


async def pool(deployment: Deployment, request: PoolRequest, model: str = "", tenant: str = "") -> Pooled:
    """Embeddings or scores. Cancelling it frees the work."""
    check_capacity(deployment, 1)
    texts = await asyncio.to_thread(prepare_texts, deployment.model, request, deployment.context)
    check_capacity(deployment, 1)
    outcome, tokens = "cancelled", 0
    deployment.requests.pooling += 1
    try:
        rows = await _rows_of(deployment, texts, deployment.model.adapter_number(model), tenant)
        answer = await asyncio.to_thread(texts.answer, rows) if len(rows) > _MOST_OPEN else texts.answer(rows)
        outcome, tokens = "stop", answer.tokens
        return answer
    except LayerlineError:
        outcome = "error"
        raise
    finally:
        deployment.requests.pooling -= 1
        count_pooled(deployment.name, outcome, tokens)


async def load(deployment: Deployment) -> None:
    """Returns once the model is ready."""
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
    residency.wants_preload, residency.is_dismissed = False, residency.is_resident
    while residency.is_dismissed:
        await asyncio.sleep(_POLL_SECONDS)


async def _rows_of(deployment: Deployment, texts: PreparedTexts, adapter: int, tenant: str) -> Floats:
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
                deployment.close_request(text)
    finally:
        for text in opened:
            deployment.close_request(text)


def check_capacity(deployment: Deployment, choices: int) -> None:
    """With no `choices`, it is for more of a request that is open already, which a stopping coordinator finishes."""
    requests = deployment.requests
    if (requests.refusal and choices) or not deployment.queues_requests:
        raise UnavailableError(f"{deployment.name} is not ready: {requests.refusal or deployment.detail}")
    deployment.touch()
    unfinished = requests.pooling or len(requests.unfinished)
    if (
        choices
        and unfinished + choices > Limits.sequences * max(1, len(deployment.pipelines)) + deployment.policy.max_queue
    ):
        raise OverloadedError(f"{deployment.name} has {unfinished} requests already: try again shortly")
