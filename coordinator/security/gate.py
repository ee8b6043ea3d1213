"""Checks each call on --listen before its message is read. A service that is not named here needs an API key."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import asynccontextmanager
from typing import Any

import grpc

from ...engine.errors import AccessError, LayerlineError
from .access import Access

Context = grpc.aio.ServicerContext[Any, Any]

_MAX_ERROR_LETTERS = 1000  # a status travels in a header, which has a small limit


def secret_in(headers: Iterable[Any] | None) -> str:
    """From gRPC's metadata or HTTP's headers, as (name, value) pairs."""
    values = dict(headers or ())
    scheme, _, secret = values.get("authorization", "").partition(" ")
    return (secret if scheme.lower() == "bearer" else values.get("x-api-key", "")).strip()


@asynccontextmanager
async def explained(context: Context) -> AsyncIterator[None]:
    """Ends a call with the status of the error that the block raises."""
    try:
        yield
    except LayerlineError as error:
        await context.abort(grpc.StatusCode[error.code], str(error)[:_MAX_ERROR_LETTERS])


class AccessInterceptor(grpc.aio.ServerInterceptor):
    def __init__(self, access: Access) -> None:
        self._access = access

    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        try:
            self._check(handler_call_details.method, secret_in(handler_call_details.invocation_metadata))
        except AccessError as error:
            return _refusal(error)
        return await continuation(handler_call_details)

    def _check(self, method: str, secret: str) -> None:
        access = self._access
        if method == "/layerline.v1.Coordinator/Enrol":
            if access.uses_tls:
                access.check_joiner(secret)
        elif method.startswith("/layerline.v1.Admin/"):
            if access.has_keys:  # its keys open the HTTP port too
                access.check_admin(secret)
        elif access.grpc_needs_key and method != "/grpc.health.v1.Health/Check":  # probes learn only that all is well
            access.check_client(secret)


def _refusal(error: AccessError) -> Any:
    async def handle(requests: Any, context: Context) -> None:
        async with explained(context):
            raise error

    return grpc.stream_stream_rpc_method_handler(handle)
