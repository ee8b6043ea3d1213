"""The client for asyncio. It mirrors the blocking one."""

import asyncio
import os
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, Self, TypeVar, Unpack

import grpc

from ..engine.errors import UnavailableError
from ..engine.requests.outputs import Completion, Piece
from ..engine.requests.request import Options, Prompt, listed, request_of
from ..engine.sampling.params import Sampling
from ..proto.convert import status_dict
from ..proto.coordinator_pb2 import GenerateRequest, StatusRequest
from ..proto.coordinator_pb2_grpc import CoordinatorStub
from ..proto.net.addresses import DEFAULT_COORDINATOR
from ..proto.net.channels import open_async_channel
from .connection import Connection, was_accepted
from .messages import (
    AT_ONCE,
    STATUS_SECONDS,
    PieceReader,
    Texts,
    embed_message,
    request_message,
    rerank_message,
    vectors_of,
)
from .patience import RECONNECT_SECONDS, Contact, Patience

if TYPE_CHECKING:
    from ..engine.arrays import Floats

T = TypeVar("T")


class AsyncClient:
    """Create it inside the event loop that uses it."""

    def __init__(
        self,
        address: str = DEFAULT_COORDINATOR,
        *,
        api_key: str | None = None,
        ca: str | os.PathLike[str] | None = None,
        insecure: bool = False,
        timeout: float | None = None,
        reconnect: float = RECONNECT_SECONDS,
    ) -> None:
        """In seconds: `timeout` for each whole request that names none, `reconnect` for a lost coordinator's return."""
        self._timeout, self._contact = timeout, Contact(reconnect)
        self._connection = Connection(address, api_key, ca, insecure)
        self._lock = asyncio.Lock()
        self._channel: grpc.aio.Channel | None = None
        self._is_closed = False

    async def stream(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        model: str = "",
        n: int = 1,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> AsyncGenerator[Piece, None]:
        def message() -> GenerateRequest:
            return request_message(model, request_of(prompt, sampling, options, n))

        request = await asyncio.to_thread(message) if options.get("images") else message()  # they may be files
        patience = Patience(self._timeout if timeout is None else timeout, self._contact)
        stub, reader = await self._stub(), PieceReader()
        while True:
            events = stub.Generate(request, timeout=patience.seconds_left, metadata=self._connection.metadata)
            try:
                async for event in events:
                    patience.note_progress()
                    yield reader.read(event)
                return
            except grpc.RpcError as error:
                if reader.is_complete(request):
                    return
                reader.resume(request)
                await self._pause(patience, error)
            finally:
                events.cancel()

    async def generate(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        model: str = "",
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> Completion:
        async with aclosing(self.stream(prompt, sampling, model=model, n=1, timeout=timeout, **options)) as pieces:
            async for piece in pieces:
                if piece.completion:
                    return piece.completion
        raise UnavailableError("the answer was cut short: send the request again")

    async def generate_many(
        self,
        prompts: Iterable[Prompt],
        sampling: Sampling | None = None,
        *,
        model: str = "",
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> list[Completion]:
        places = asyncio.Semaphore(AT_ONCE)

        async def answer(prompt: Prompt) -> Completion:
            async with places:
                return await self.generate(prompt, sampling, model=model, timeout=timeout, **options)

        tasks = [asyncio.create_task(answer(prompt)) for prompt in listed(prompts)]
        try:
            return await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    async def embed(
        self,
        texts: Texts,
        *,
        dimensions: int | None = None,
        truncate: bool = False,
        model: str = "",
        timeout: float | None = None,
    ) -> "Floats":
        request = embed_message(model, texts, dimensions, truncate)

        async def read(call: Any) -> list[Any]:
            return [event async for event in call]

        return vectors_of(await self._call((await self._stub()).Embed, request, timeout, read), texts)

    async def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        truncate: bool = False,
        model: str = "",
        timeout: float | None = None,
    ) -> list[float]:
        request = rerank_message(model, query, documents, truncate)
        reply = await self._call((await self._stub()).Rerank, request, timeout, lambda call: call)
        return list(reply.scores)

    async def status(self) -> dict[str, Any]:
        stub, metadata = await self._stub(), self._connection.metadata
        try:
            return status_dict(await stub.Status(StatusRequest(), timeout=STATUS_SECONDS, metadata=metadata))
        except grpc.RpcError as error:
            raise await asyncio.to_thread(self._connection.explain, error) from None

    async def close(self) -> None:
        self._is_closed = True
        if self._channel:
            await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close()

    async def _call(
        self, start: Callable[..., Any], request: Any, timeout: float | None, read: Callable[[Any], Awaitable[T]]
    ) -> T:
        patience = Patience(self._timeout if timeout is None else timeout, self._contact)
        while True:
            call = start(request, timeout=patience.seconds_left, metadata=self._connection.metadata)
            try:
                result = await read(call)
                patience.note_progress()
                return result
            except grpc.RpcError as error:
                await self._pause(patience, error)
            finally:
                call.cancel()

    async def _pause(self, patience: Patience, error: grpc.RpcError) -> None:
        """Raises the error unless there is to be another try."""
        problem = await asyncio.to_thread(self._connection.explain, error, True)
        await asyncio.sleep(patience.pause_after(problem, was_accepted(error)))
        if self._is_closed:
            raise problem from None

    async def _stub(self) -> CoordinatorStub:
        async with self._lock:
            if self._channel is None:
                tls = await asyncio.to_thread(self._connection.trust)
                self._channel = open_async_channel(self._connection.address, tls)
        return CoordinatorStub(self._channel)
