"""The blocking client."""

import os
import threading
from collections.abc import Generator
from typing import Any, Self, Unpack

import grpc

from ..engine.errors import UnavailableError
from ..engine.requests.outputs import Completion, Piece
from ..engine.requests.request import Options, Prompt, request_of
from ..engine.sampling.params import Sampling
from ..proto.convert import status_dict
from ..proto.coordinator_pb2 import StatusRequest
from ..proto.coordinator_pb2_grpc import CoordinatorStub
from ..proto.net.addresses import DEFAULT_COORDINATOR
from ..proto.net.channels import open_channel
from .connection import Connection
from .messages import STATUS_SECONDS, PieceReader, request_message


class Client:
    """Threads may share one."""

    def __init__(
        self,
        address: str = DEFAULT_COORDINATOR,
        *,
        api_key: str | None = None,
        ca: str | os.PathLike[str] | None = None,
        insecure: bool = False,
    ) -> None:
        self._connection = Connection(address, api_key, ca, insecure)
        self.address = str(self._connection.address)
        self._lock = threading.Lock()
        self._channel: grpc.Channel | None = None

    def stream(
        self,
        prompt: Prompt,
        sampling: Sampling | None = None,
        *,
        model: str = "",
        n: int = 1,
        **options: Unpack[Options],
    ) -> Generator[Piece, None, None]:
        """`prompt` is a user's message, a list of messages, or token ids. Closing the iterator cancels the request."""
        request = request_message(model, request_of(prompt, sampling, options, n))
        events = self._stub().Generate(request, metadata=self._connection.metadata)
        reader = PieceReader()
        try:
            yield from map(reader.read, events)
        except grpc.RpcError as error:
            raise self._connection.explain(error) from None
        finally:
            events.cancel()

    def generate(
        self, prompt: Prompt, sampling: Sampling | None = None, *, model: str = "", **options: Unpack[Options]
    ) -> Completion:
        for piece in self.stream(prompt, sampling, model=model, n=1, **options):
            if piece.completion:
                return piece.completion
        raise UnavailableError("the answer was cut short: send the request again")

    def status(self) -> dict[str, Any]:
        """What `layerline status --json` prints."""
        try:
            return status_dict(self._stub().Status(StatusRequest(), STATUS_SECONDS, self._connection.metadata))
        except grpc.RpcError as error:
            raise self._connection.explain(error) from None

    def close(self) -> None:
        if self._channel:
            self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _stub(self) -> CoordinatorStub:
        with self._lock:
            self._channel = self._channel or open_channel(self._connection.address, self._connection.trust())
            return CoordinatorStub(self._channel)
