"""Between gRPC's messages and the requests of models that pool."""

from collections.abc import Iterator

from ...engine.requests.embedding import MAX_TEXTS, EmbedRequest, Pooled, RerankRequest
from ...engine.requests.json_input import MAX_TOKEN_VALUES, TooManyValuesError
from ...engine.sampling.params import check_range
from ...proto import coordinator_pb2 as pb

_EVENT_FLOATS = 1 << 18  # 1 MiB: most gRPC clients take no message over 4 MiB


def embed_request_of(message: pb.EmbedRequest) -> EmbedRequest:
    check_range("the number of texts", len(message.texts), 1, MAX_TEXTS)
    if sum(len(one.tokens.ids) for one in message.texts) > MAX_TOKEN_VALUES:
        raise TooManyValuesError("texts")
    texts = [list(one.tokens.ids) if one.HasField("tokens") else one.text for one in message.texts]
    return EmbedRequest(texts, message.dimensions if message.HasField("dimensions") else None, message.truncate)


def rerank_request_of(message: pb.RerankRequest) -> RerankRequest:
    return RerankRequest(message.query, list(message.documents), message.truncate)


def embed_events(pooled: Pooled) -> Iterator[pb.EmbedEvent]:
    texts, dimensions = pooled.values.shape
    rows = max(1, _EVENT_FLOATS // dimensions)
    for first in range(0, texts, rows):
        values = pooled.values[first : first + rows].astype("<f4").tobytes()
        yield pb.EmbedEvent(values=values, dimensions=dimensions, tokens=pooled.tokens)
