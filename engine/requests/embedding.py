"""What a caller asks of a model that pools: embeddings of texts, or scores of documents for a query."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from ..errors import RequestError
from ..sampling.params import MAX_INT, check_range

if TYPE_CHECKING:
    from ..arrays import Floats

MAX_TEXTS = 2048  # of one request, as OpenAI has it


@dataclass(frozen=True)
class EmbedRequest:
    texts: Sequence[str | Sequence[int]]  # token ids are taken as they are
    dimensions: int | None = None  # keep only the first so many values
    truncate: bool = False  # cut a text that is too long, instead of refusing it
    normalize: bool = True  # to a length of 1

    def __post_init__(self) -> None:
        _check_count("texts", self.texts)
        check_range("dimensions", 1 if self.dimensions is None else self.dimensions, 1, MAX_INT)


@dataclass(frozen=True)
class RerankRequest:
    query: str
    documents: Sequence[str]
    truncate: bool = False

    def __post_init__(self) -> None:
        _check_count("documents", self.documents)


PoolRequest = EmbedRequest | RerankRequest


class Pooled(NamedTuple):
    values: "Floats"  # [texts, dimensions] of embeddings, or [documents] of scores
    tokens: int  # of all the texts


def _check_count(name: str, texts: Sequence[object]) -> None:
    if isinstance(texts, str):
        raise RequestError(f"{name} is one text: put it in a list")
    check_range(f"the number of {name}", len(texts), 1, MAX_TEXTS)
