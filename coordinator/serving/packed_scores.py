"""Keeps log-probabilities as bytes. As a million tuples, they would stall the garbage collector for half a second."""

from collections.abc import Iterator, Sequence
from struct import Struct
from typing import Any

from ...engine.sampling.params import Scores

_ENTRY = Struct("if")  # a token and its log-probability, as precise as a worker sends it


class _PackedTop(Sequence[tuple[int, float]]):
    __slots__ = ("_data",)

    def __init__(self, top: Sequence[tuple[int, float]]) -> None:
        self._data = b"".join([_ENTRY.pack(*entry) for entry in top])

    def __len__(self) -> int:
        return len(self._data) // _ENTRY.size

    def __iter__(self) -> Iterator[Any]:
        return _ENTRY.iter_unpack(self._data)

    def __getitem__(self, index: Any) -> Any:
        return list(self)[index]


def packed(scores: Scores) -> Scores:
    return Scores(scores.logprob, _PackedTop(scores.top))
