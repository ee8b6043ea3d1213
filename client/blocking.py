"""The blocking client."""

import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, InvalidStateError, ThreadPoolExecutor, as_completed, wait
from contextlib import suppress
from functools import partial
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
from ..proto.net.channels import open_channel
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


class Client:
    """Threads may share one."""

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
        self.address = str(self._connection.address)
        self._lock = threading.Lock()
        self._channel: grpc.Channel | None = None
        self._closing = Future[None]()

    def stream(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        model: str = "",
        n: int = 1,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> Generator[Piece, None, None]:
        """`prompt` is a user's message, a list of messages, or token ids. Closing the iterator cancels the request."""
        request = request_message(model, request_of(prompt, sampling, options, n))
        yield from self._pieces(request, timeout, Future())

    def generate(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        model: str = "",
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> Completion:
        return _completion(self.stream(prompt, sampling, model=model, n=1, timeout=timeout, **options))

    def generate_many(
        self,
        prompts: Iterable[Prompt],
        sampling: Sampling | None = None,
        *,
        model: str = "",
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> list[Completion]:
        """Answers them side by side, and returns them in order. The first error cancels the rest."""
        requests = [request_message(model, request_of(prompt, sampling, options)) for prompt in listed(prompts)]
        threads, ending = ThreadPoolExecutor(AT_ONCE), Future[None]()
        try:
            answers = [threads.submit(_completion, self._pieces(request, timeout, ending)) for request in requests]
            for done in as_completed(answers):
                done.result()
            return [done.result() for done in answers]
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            ending.set_result(None)

    def embed(
        self,
        texts: Texts,
        *,
        dimensions: int | None = None,
        truncate: bool = False,
        model: str = "",
        timeout: float | None = None,
    ) -> "Floats":
        """[texts, dimensions], each of length 1. One string gives one vector."""
        request = embed_message(model, texts, dimensions, truncate)
        return vectors_of(self._call(self._stub().Embed, request, timeout, list), texts)

    def rerank(
        self,
        query: str,
        documents: Iterable[str],
        *,
        truncate: bool = False,
        model: str = "",
        timeout: float | None = None,
    ) -> list[float]:
        """A score for each document, in their order. Higher is more relevant."""
        request = rerank_message(model, query, documents, truncate)
        return self._call(self._stub().Rerank.future, request, timeout, lambda call: list(call.result().scores))

    def status(self) -> dict[str, Any]:
        """What `layerline status --json` prints."""
        try:
            return status_dict(self._stub().Status(StatusRequest(), STATUS_SECONDS, self._connection.metadata))
        except grpc.RpcError as error:
            raise self._connection.explain(error) from None

    def close(self) -> None:
        with suppress(InvalidStateError):
            self._closing.set_result(None)
        if self._channel:
            self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _pieces(self, request: GenerateRequest, timeout: float | None, ending: Future[None]) -> Iterator[Piece]:
        """Another thread may cancel it, by giving `ending` its result."""
        patience = Patience(self._timeout if timeout is None else timeout, self._contact)
        reader = PieceReader()
        while True:
            events = self._stub().Generate(request, patience.seconds_left, self._connection.metadata)
            ending.add_done_callback(partial(_cancel, weakref.ref(events)))
            try:
                for event in events:
                    patience.note_progress()
                    yield reader.read(event)
                return
            except grpc.RpcError as error:
                if reader.is_complete(request):
                    return
                reader.resume(request)
                self._pause(patience, error, ending)
            finally:
                events.cancel()

    def _call(self, start: Callable[..., Any], request: Any, timeout: float | None, read: Callable[[Any], T]) -> T:
        patience = Patience(self._timeout if timeout is None else timeout, self._contact)
        while True:
            call = start(request, patience.seconds_left, self._connection.metadata)
            try:
                result = read(call)
                patience.note_progress()
                return result
            except grpc.RpcError as error:
                self._pause(patience, error)
            finally:
                call.cancel()

    def _pause(self, patience: Patience, error: grpc.RpcError, *endings: Future[None]) -> None:
        """Raises the error unless there is to be another try."""
        problem, endings = self._connection.explain(error, has_timeout=True), (self._closing, *endings)
        is_over = any(ending.done() for ending in endings)
        if is_over or wait(endings, patience.pause_after(problem, was_accepted(error)), FIRST_COMPLETED).done:
            raise problem from None

    def _stub(self) -> CoordinatorStub:
        with self._lock:
            self._channel = self._channel or open_channel(self._connection.address, self._connection.trust())
            return CoordinatorStub(self._channel)


def _cancel(call: weakref.ref[Any], _: object) -> None:
    if live := call():
        live.cancel()


def _completion(pieces: Iterator[Piece]) -> Completion:
    for piece in pieces:
        if piece.completion:
            return piece.completion
    raise UnavailableError("the answer was cut short: send the request again")
