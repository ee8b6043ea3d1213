"""Errors, and responses that end their work when the client goes away."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from ...engine import errors
from .bodies import BodyTooLargeError
from .framing import Wire, compact, wire_of
from .long_json import long_json

KEEP_ALIVE_SECONDS = 2.0

_ERRORS = {  # (status, code); the more specific first
    errors.UnknownModelError: (404, "model_not_found"),
    errors.PromptTooLongError: (400, "context_length_exceeded"),
    BodyTooLargeError: (413, "request_too_large"),
    errors.CancelledByAdminError: (410, "request_cancelled"),  # the official clients would repeat a 409 or a 5xx
    errors.RequestError: (400, "invalid_request"),
    errors.OverloadedError: (429, "queue_full"),
    errors.UnavailableError: (503, "model_not_ready"),
    errors.LayerlineError: (500, "model_failed"),
}
_STREAM_HEADERS = [(b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")]


def json_response(content: Any, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(compact(content), status, headers, "application/json")


def refusal(scope: Scope, message: str, status: int, code: str) -> Response:
    """In the shape of the API that the request's path belongs to."""
    headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}, 503: {"Retry-After": "1"}}.get(status)
    return json_response(wire_of(scope["path"]).error(message, status, code), status, headers)


def error_response(scope: Scope, error: errors.LayerlineError) -> Response:
    return refusal(scope, str(error), *_classify(error))


def _classify(error: errors.LayerlineError) -> tuple[int, str]:
    return next(entry for kind, entry in _ERRORS.items() if isinstance(error, kind))


class EventStream:
    """Until `open`, the request can still be answered with an ordinary response."""

    def __init__(self, send: Send, wire: Wire) -> None:
        self.is_open, self.wire = False, wire
        self._send, self._was_quiet = send, True

    async def open(self) -> None:
        self.is_open = True
        headers = [(b"content-type", self.wire.media_type.encode()), *_STREAM_HEADERS]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def event(self, content: Any) -> None:
        self._was_quiet = False
        await self._write(self.wire.frame(content))

    async def long_event(self, content: Any) -> None:
        self._was_quiet = False
        await self._write(await asyncio.to_thread(self.wire.frame, content, long_json))

    async def close(self) -> None:
        self.is_open = False
        await self._write(self.wire.ending, more=False)

    async def keep_alive(self) -> None:
        """Proxies and clients give up on a connection that is silent through a queue or a long prefill."""
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self.is_open and self._was_quiet:
                await self._write(self.wire.keep_alive)
            self._was_quiet = True

    async def _write(self, text: str, more: bool = True) -> None:
        await self._send({"type": "http.response.body", "body": text.encode(), "more_body": more})


class Deferred(Response):
    """Runs `work`, which either streams or returns a response, and cancels it if the client leaves first."""

    def __init__(self, work: Callable[[EventStream], Awaitable[Response | None]]) -> None:
        super().__init__()
        self._work = work

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream = EventStream(send, wire_of(scope["path"]))
        answering = asyncio.create_task(self._answer(stream, scope, receive, send))
        tasks = [answering, asyncio.create_task(_until_disconnect(receive)), asyncio.create_task(stream.keep_alive())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                answering.result()
        finally:
            for task in tasks:
                task.cancel()

    async def _answer(self, stream: EventStream, scope: Scope, receive: Receive, send: Send) -> None:
        response = None
        try:
            response = await self._work(stream)
        except errors.LayerlineError as error:
            if stream.is_open:
                await stream.event(stream.wire.error(str(error), *_classify(error)))
            else:
                response = error_response(scope, error)
        await (response(scope, receive, send) if response else stream.close())


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
