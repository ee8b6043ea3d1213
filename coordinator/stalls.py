"""Ends the gRPC calls of clients that stop sending or reading. `http/connections.py` does the same for HTTP."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import grpc

from .security.gate import Context

STALL_SECONDS = 60.0  # how long a client may keep the coordinator waiting
IDLE_SECONDS = 600.0  # how long a gRPC connection with no call stays open; its client reconnects by itself

T = TypeVar("T")


class StalledError(Exception):
    pass


async def from_client(progress: Awaitable[T]) -> T:
    """For a read or a write of a call."""
    try:
        async with asyncio.timeout(STALL_SECONDS):  # unlike wait_for, this starts no task for each token
            return await progress
    except TimeoutError:
        raise StalledError from None


class StallGuard(grpc.aio.ServerInterceptor):
    """gRPC waits for ever for a call's one request, so such calls are served as streams, and read here."""

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        handler = await continuation(handler_call_details)
        serve = handler and (handler.unary_unary or handler.unary_stream)
        if not inspect.iscoroutinefunction(serve):
            return handler

        async def handle(requests: Any, context: Context) -> Any:
            try:
                if (request := await from_client(context.read())) is grpc.aio.EOF:  # pyright: ignore[reportAttributeAccessIssue]
                    await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "the call has no request: send one")
                return await serve(request, context)
            except StalledError:
                message = f"the client neither sent nor read for {STALL_SECONDS:g} s: call again"
                await context.abort(grpc.StatusCode.ABORTED, message)

        kind = (
            grpc.stream_stream_rpc_method_handler
            if handler.response_streaming
            else grpc.stream_unary_rpc_method_handler
        )
        return kind(handle, handler.request_deserializer, handler.response_serializer)
