"""Resuming: what a caller has of an answer whose call broke, so that a coordinator with no memory of it can go on."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import LayerlineError, RequestError


class ChangedError(LayerlineError):
    """What would follow is not the rest of the answer that the caller has."""

    code = "ABORTED"

    def __init__(self) -> None:
        super().__init__(
            "the answer was cut off and cannot go on, since the model's file, its chat template or its settings "
            "have changed meanwhile: ask again"
        )


@dataclass(frozen=True)
class Received:
    """Of one choice."""

    tokens: Sequence[int] = ()
    written_bytes: int = 0  # as a `Piece` counts them
    call_id: str = ""  # of the latest tool call, which may be unfinished
    is_finished: bool = False


@dataclass(frozen=True)
class Resume:
    """An empty one only asks for a checkpoint."""

    checkpoint: str = ""  # the context that the answer began with, and a digest of all else that decides it
    choices: Sequence[Received] = ()

    def __post_init__(self) -> None:
        number = self.checkpoint.partition("-")[0]
        if (self.checkpoint or self.choices) and not (number.isascii() and number.isdigit() and len(number) < 20):
            raise RequestError("resume has no checkpoint: send that of the answer's first event")

    @property
    def context(self) -> int:
        """0 if the answer has not begun."""
        return int(self.checkpoint.partition("-")[0] or 0)
