"""Admission: tokenizes a request, and lets it in if its model is ready and has room in its queue."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace

from ...engine.errors import OverloadedError, UnavailableError
from ...engine.graph.batch import Limits
from ...engine.prepare import prepare
from ...engine.requests.request import Request
from .counters import count_ended
from .deployment import Deployment
from .generation import Reply

_MOST_OPEN = Limits.sequences  # of one request's choices. The rest follow as those end, and so crowd nobody out


@asynccontextmanager
async def generate(
    deployment: Deployment, requests: Sequence[Request], model: str = "", tenant: str = ""
) -> AsyncIterator[Reply]:
    """Leaving the block frees the work, whether it has finished or not.

    `model` may name an adapter. `tenant` stands for the caller's API key: only its own requests share a cache.
    """

    def prepared() -> Reply:
        prompts = [prepare(deployment.model, replace(one, model=model), deployment.context) for one in requests]
        return Reply(prompts, deployment.requests.traffic, tenant)

    choices = min(sum(request.n for request in requests), _MOST_OPEN)
    check_capacity(deployment, choices)
    reply = await asyncio.to_thread(prepared)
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
        for generation in opened:
            outcome = "error" if generation.error else generation.answer.finish_reason or "cancelled"
            count_ended(deployment.name, outcome, generation.answer.completion([], generation.sequence.reused or 0))
            deployment.close_request(generation)


def check_capacity(deployment: Deployment, choices: int) -> None:
    requests = deployment.requests
    if requests.refusal or not requests.outage.queues_requests:
        raise UnavailableError(f"{deployment.name} is not ready: {requests.refusal or deployment.detail}")
    unfinished = len(requests.unfinished)
    if (
        choices
        and unfinished + choices > Limits.sequences * max(1, len(deployment.pipelines)) + deployment.policy.max_queue
    ):
        raise OverloadedError(f"{deployment.name} has {unfinished} requests already: try again shortly")
