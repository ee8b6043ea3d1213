"""Talks to a coordinator.

from layerline.client import Client

with Client("127.0.0.1:7470") as client:
    for piece in client.stream("Why is the sky blue?"):
        print(piece.text, end="", flush=True)
"""

from ..engine.errors import LayerlineError, OverloadedError, RequestError, UnavailableError
from ..engine.request import Completion, Piece, Sampling
from .blocking import Client

__all__ = [
    "Client",
    "Completion",
    "LayerlineError",
    "OverloadedError",
    "Piece",
    "RequestError",
    "Sampling",
    "UnavailableError",
]
