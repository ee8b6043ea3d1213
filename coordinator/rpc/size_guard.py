"""Bounds a client's message before it is parsed: two bytes of it can become a hundred in memory."""

import inspect
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf import descriptor_pool
from google.protobuf.message import DecodeError

from ...engine.errors import RequestError
from ...proto.coordinator_pb2 import ChatMessage
from ..request_limits import MAX_REQUEST_BYTES, SMALL_BYTES, Reservation, aside
from ..security.gate import Context, explained

MAX_FIELDS = 300_000  # a logit_bias has one for each token

_VARINT, _DELIMITED, _FIXED_BYTES = 0, 2, {1: 8, 5: 4}  # by wire type
_IMAGES = ChatMessage.DESCRIPTOR.full_name, ChatMessage.IMAGES_FIELD_NUMBER


class SizeGuard(grpc.aio.ServerInterceptor):
    async def intercept_service(self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any) -> Any:
        handler = await continuation(handler_call_details)
        serve = handler and (handler.unary_unary or handler.unary_stream)
        if not inspect.iscoroutinefunction(serve):
            return handler
        method = descriptor_pool.Default().FindMethodByName(handler_call_details.method[1:].replace("/", "."))

        def parse(data: bytes) -> Any:
            try:
                if len(data) > SMALL_BYTES:
                    _check(data, method.input_type)
                return handler.request_deserializer(data)
            except (DecodeError, IndexError):
                raise RequestError(f"the request is not a {method.input_type.name}: see coordinator.proto") from None

        async def handle(data: bytes, context: Context) -> Any:
            with Reservation() as reservation:
                async with explained(context):
                    reservation.grow(len(data))
                    request = await aside(len(data), lambda: parse(data)) if len(data) > SMALL_BYTES else parse(data)
                return await serve(request, context)

        kind = grpc.unary_stream_rpc_method_handler if handler.unary_stream else grpc.unary_unary_rpc_method_handler
        return kind(handle, None, handler.response_serializer)


def _check(data: bytes, kind: Any) -> None:
    """gRPC itself bounds the whole, images and all."""
    images: list[int] = []
    _fields_left(memoryview(data), kind, MAX_FIELDS, images)
    if len(data) - sum(images) > MAX_REQUEST_BYTES:
        raise RequestError(
            f"the request is larger than {MAX_REQUEST_BYTES >> 20} MiB, apart from any images: send less"
        )


def _fields_left(data: memoryview, kind: Any, left: int, images: list[int]) -> int:
    """Walks the wire format, since protobuf's parser has no such limit. Adds the size of each image to `images`."""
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
                left = _fields_left(data[at : at + size], inner[tag >> 3], left, images)
            elif (kind.full_name, tag >> 3) == _IMAGES:
                images.append(len(data[at : at + size]))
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
