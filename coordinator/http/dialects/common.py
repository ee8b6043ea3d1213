"""What the dialects share."""

from collections.abc import Iterator
from typing import Any, Literal, Protocol

from fastapi import Request as HttpRequest
from fastapi import Response

from ....engine.errors import RequestError
from ....engine.requests.outputs import CallDelta, Piece, ToolCall
from ....engine.requests.request import Request
from ...request_limits import has_many_scores
from ...serving.admission import generate
from ..callers import caller_of, models_of
from ..framing import Json
from ..long_json import long_json_response
from ..openai import streamed_text
from ..responses import Deferred, EventStream, json_response

Kind = Literal["reasoning", "text", "call"]


class Writer(Protocol):
    """Is given every piece, whether or not its events are sent."""

    def events(self, piece: Piece) -> Iterator[Json]: ...
    def whole(self) -> Json: ...


def respond(http: HttpRequest, model: str, request: Request, writer: Writer, streams: bool) -> Response:
    deployment = models_of(http).deployment(model)

    async def work(stream: EventStream) -> Response | None:
        async with generate(deployment, [request], model, caller_of(http)) as reply:
            if streams:
                await stream.open()
            async for piece in reply.pieces():
                for event in writer.events(piece):
                    if streams:
                        await (stream.long_event if has_many_scores([piece]) else stream.event)(event)
        if streams:
            return None
        return (
            long_json_response(writer.whole())
            if request.sampling.logprobs is not None
            else json_response(writer.whole())
        )

    return Deferred(work)


def parts_of(piece: Piece, streams: bool) -> Iterator[tuple[Kind, str, CallDelta | ToolCall | None]]:
    """In the order in which a model writes them. A call's text is its arguments, or if it `streams`, more of them."""
    if piece.reasoning:
        yield "reasoning", piece.reasoning, None
    cut_call, text = piece.cut_call, streamed_text(piece)
    if text:
        yield "text", text, None
    for call in piece.call_deltas if streams else piece.tool_calls:
        yield "call", call.arguments, call
    if cut_call and not streams:
        yield "text", cut_call, None


def function(name: Any, description: Any, parameters: Any) -> Json:
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def call(identifier: Any, name: Any, arguments: Any) -> Json:
    return {"id": identifier, "function": {"name": name, "arguments": arguments}}


def unsupported(what: str, kind: Any) -> RequestError:
    return RequestError(f"{what} of type {str(kind)[:40]!r} is not supported: remove it")
