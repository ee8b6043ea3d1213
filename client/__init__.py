"""Talks to a coordinator.

from layerline.client import Client

with Client("127.0.0.1:7470") as client:
    for piece in client.stream("Why is the sky blue?"):
        print(piece.text, end="", flush=True)
"""

from .. import proto as _proto  # noqa: F401  (sets gRPC up, so it comes before gRPC loads)
from ..engine.errors import AccessError, LayerlineError, OverloadedError, RequestError, UnavailableError
from ..engine.requests.outputs import CallDelta, Completion, Piece, ToolCall
from ..engine.sampling.params import Sampling
from .admin import Admin
from .asynchronous import AsyncClient
from .blocking import Client

__all__ = [
    "AccessError",
    "Admin",
    "AsyncClient",
    "CallDelta",
    "Client",
    "Completion",
    "LayerlineError",
    "OverloadedError",
    "Piece",
    "RequestError",
    "Sampling",
    "ToolCall",
    "UnavailableError",
]
