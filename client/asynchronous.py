"""The client for asyncio. It mirrors the blocking one."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Self, Unpack

import grpc

from ..engine.errors import UnavailableError
from ..engine.reply import Completion, Piece
from ..engine.request import Options, Prompt, Sampling, request_of
from ..proto.addresses import DEFAULT_COORDINATOR
from ..proto.channels import open_async_channel
from ..proto.coordinator_pb2 import StatusRequest
from ..proto.coordinator_pb2_grpc import CoordinatorStub
from .messages import STATUS_SECONDS, PieceReader, error_of, parse_address, request_message, status_dict


class AsyncClient:
    """Create it inside the event loop that uses it."""

    def __init__(self, address: str = DEFAULT_COORDINATOR) -> None:
        self._address = parse_address(address)
        self._channel = open_async_channel(self._address)
        self._stub = CoordinatorStub(self._channel)

    async def stream(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        model: str = "",
        n: int = 1,
        **options: Unpack[Options],
    ) -> AsyncGenerator[Piece, None]:
        events = self._stub.Generate(request_message(model, request_of(prompt, sampling, options, n)))
        reader = PieceReader()
        try:
            async for event in events:
                yield reader.read(event)
        except grpc.RpcError as error:
            raise error_of(error, self._address) from None
        finally:
            events.cancel()

    async def generate(
        self, prompt: Prompt, sampling: Sampling | None = None, *, model: str = "", **options: Unpack[Options]
    ) -> Completion:
        async with aclosing(self.stream(prompt, sampling, model=model, n=1, **options)) as pieces:
            async for piece in pieces:
                if piece.completion:
                    return piece.completion
        raise UnavailableError("the answer was cut short: send the request again")

    async def status(self) -> dict[str, Any]:
        try:
            return status_dict(await self._stub.Status(StatusRequest(), timeout=STATUS_SECONDS))
        except grpc.RpcError as error:
            raise error_of(error, self._address) from None

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()
