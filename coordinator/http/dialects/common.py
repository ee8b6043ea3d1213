"""What the dialects share."""

from collections.abc import Iterator
from typing import Any, Literal, Protocol

from fastapi import Request as HttpRequest
from fastapi import Response

from ....engine.errors import RequestError
from ....engine.requests.outputs import Piece, ToolCall
from ....engine.requests.request import Request
from ...cluster import Cluster
from ...serving.admission import generate
from ..framing import Json
from ..responses import Deferred, EventStream, json_response

Kind = Literal["reasoning", "text", "call"]


class Writer(Protocol):
    """Is given every piece, whether or not its events are sent."""

    def events(self, piece: Piece) -> Iterator[Json]: ...
    def whole(self) -> Json: ...


def respond(http: HttpRequest, model: str, request: Request, writer: Writer, streams: bool) -> Response:
    cluster: Cluster = http.app.state.cluster
    deployment = cluster.deployment(model)

    async def work(stream: EventStream) -> Response | None:
        async with generate(deployment, [request], model, http.scope["tenant"]) as reply:
            if streams:
                await stream.open()
            async for piece in reply.pieces():
                for event in writer.events(piece):
                    if streams:
                        await stream.event(event)
        return None if streams else json_response(writer.whole())

    return Deferred(work)


def parts_of(piece: Piece) -> Iterator[tuple[Kind, str, ToolCall | None]]:
    """In the order in which a model writes them. A call's text is its arguments."""
    if piece.reasoning:
        yield "reasoning", piece.reasoning, None
    if piece.text:
        yield "text", piece.text, None
    for call in piece.tool_calls:
        yield "call", call.arguments, call


def function(name: Any, description: Any, parameters: Any) -> Json:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def call(identifier: Any, name: Any, arguments: Any) -> Json:
    return {"id": identifier, "function": {"name": name, "arguments": arguments}}


def thinking(is_wanted: bool | None) -> Json:
    return {} if is_wanted is None else {"enable_thinking": is_wanted}


def unsupported(what: str, kind: Any) -> RequestError:
    return RequestError(f"{what} of type {str(kind)[:40]!r} is not supported: remove it")
