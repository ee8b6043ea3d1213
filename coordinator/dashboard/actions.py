"""What an admin does from the page."""

from collections.abc import Awaitable, Callable

from fastapi import APIRouter, Request, Response
from pydantic import Field

from ..cluster import Cluster
from ..http.auth import refusal_of_admin
from ..http.bodies import Body, body_of
from ..http.callers import caller_of
from ..http.responses import Deferred, EventStream, json_response
from ..serving.admission import load, unload

router = APIRouter(prefix="/dashboard")


class _CancelBody(Body):
    id: str = Field(max_length=80)


@router.get("/admin")
async def check_key(request: Request) -> Response:
    return refusal_of_admin(request) or json_response({}, headers={"Cache-Control": "no-store"})


@router.post("/models/load")
async def load_model(request: Request) -> Response:
    return await _on_model(request, lambda cluster, name: load(cluster.deployment(name)))


@router.post("/models/unload")
async def unload_model(request: Request) -> Response:
    return await _on_model(request, lambda cluster, name: unload(cluster.deployment(name)))


@router.post("/models/remove")
async def remove_model(request: Request) -> Response:
    return await _on_model(request, lambda cluster, name: cluster.catalog.remove(name))


@router.post("/cancel")
async def cancel_request(request: Request) -> Response:
    if refused := refusal_of_admin(request):
        return refused
    _, request_id = await body_of(request, _CancelBody, lambda body: body.id)
    caller_of(request).accounting.cancel(request_id)
    return json_response({})


async def _on_model(request: Request, action: Callable[[Cluster, str], Awaitable[None]]) -> Response:
    if refused := refusal_of_admin(request):
        return refused
    _, name = await body_of(request, Body, lambda body: body.model)

    async def work(_: EventStream) -> Response:
        await action(request.app.state.cluster, name)
        return json_response({})

    return Deferred(work)
