"""Bounds a client's message before it is parsed: two bytes of it can become a hundred in memory."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.message import DecodeError

from ...engine.errors import RequestError
from ..request_limits import MAX_REQUEST_BYTES, SMALL_BYTES, aside
from ..security.gate import Context, explained

MAX_FIELDS = 300_000  # a logit_bias has one for each token

_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # by wire type


class SizeGuard(grpc.aio.ServerInterceptor):
    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        handler = await continuation(handler_call_details)
        serve = handler and (handler.unary_unary or handler.unary_stream)
        if not inspect.iscoroutinefunction(serve):
            return handler
        method = descriptor_pool.Default().FindMethodByName(handler_call_details.method[1:].replace("/", "."))

        def parse(data: bytes) -> Any:
            if len(data) > MAX_REQUEST_BYTES:
                raise RequestError(f"the request is larger than {MAX_REQUEST_BYTES >> 20} MiB: send less")
            try:
                if len(data) > SMALL_BYTES:
                    _fields_left(memoryview(data), method.input_type, MAX_FIELDS)
                return handler.request_deserializer(data)
            except (DecodeError, IndexError):
                raise RequestError(f"the request is not a {method.input_type.name}: see coordinator.proto") from None

        async def handle(data: bytes, context: Context) -> Any:
            async with explained(context):
                request = await aside(len(data), lambda: parse(data)) if len(data) > SMALL_BYTES else parse(data)
            return await serve(request, context)

        kind = grpc.unary_stream_rpc_method_handler if handler.unary_stream else grpc.unary_unary_rpc_method_handler
        return kind(handle, None, handler.response_serializer)


def _fields_left(data: memoryview, kind: Any, left: int) -> int:
    """Walks the wire format, since protobuf's parser has no such limit."""
    at = 0
    inner = {f.number: t for f in kind.fields if (t := f.message_type) and not t.GetOptions().map_entry}
    while at < len(data):
        if (left := left - 1) < 0:
            raise RequestError(f"the request has more than {MAX_FIELDS:,} fields: send less")
        tag, at = _varint(data, at)
        if tag & 7 == _VARINT:
            _, at = _varint(data, at)
        elif tag & 7 == _DELIMITED:
            size, at = _varint(data, at)
            if size and tag >> 3 in inner:
                left = _fields_left(data[at : at + size], inner[tag >> 3], left)
            at += size
        else:
            at += _FIXED_BYTES.get(tag & 7, 0)
    return left


def _varint(data: memoryview, at: int) -> tuple[int, int]:
    """(its value, where it ends)"""
    if data[at] < 0x80:
        return data[at], at + 1
    value = 0
    for index in range(10):
        value |= (data[at + index] & 0x7F) << 7 * index
        if data[at + index] < 0x80:
            return value, at + index + 1
    raise DecodeError
