"""The routes of models that pool: embeddings as OpenAI and Ollama have them, and reranking as Jina and Cohere do."""

import secrets
import time
from base64 import b64encode
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Literal

import numpy as np
from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic import AliasChoices, Field
from pydantic_core import to_json
from starlette.responses import StreamingResponse

from ...engine.arrays import Floats
from ...engine.errors import RequestError
from ...engine.requests.embedding import EmbedRequest, Pooled, PoolRequest, RerankRequest
from ..request_limits import SMALL_BYTES
from ..serving.admission import pool
from .bodies import Body, List, Whole, body_of
from .callers import caller_of, models_of
from .dialects.ollama_models import KeepAlive, keep_for, load_or_unload, served_name
from .framing import Json, compact
from .long_json import long_json_response
from .responses import Deferred, EventStream, json_response

router = APIRouter()

_FLOATS_AT_ONCE = 1 << 14  # the encoder holds the interpreter's lock, for about a millisecond


class _EmbeddingsBody(Body):
    token_fields: ClassVar[set[str]] = {"input"}

    input: str | List[str] | List[int] | List[List[int]]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Whole | None = None
    truncate: bool = False
    embd_normalize: Literal[-1, 2] = 2  # llama-server's: none, or Euclidean

    def request(self) -> EmbedRequest:
        is_one = isinstance(self.input, str) or (self.input and isinstance(self.input[0], int))
        texts: Any = [self.input] if is_one else self.input
        return EmbedRequest(texts, self.dimensions, self.truncate, normalize=self.embd_normalize == 2)


class _OllamaBody(Body):
    input: str | List[str] = ""
    dimensions: Whole = 0
    truncate: bool = True
    keep_alive: KeepAlive = None

    def request(self) -> EmbedRequest | None:
        texts = [self.input] if isinstance(self.input, str) else self.input
        return EmbedRequest(texts, self.dimensions or None, self.truncate) if self.input else None


class _OlderOllamaBody(Body):
    prompt: str = ""
    dimensions: Whole = 0
    truncate: bool = False

    def request(self) -> EmbedRequest | None:
        request = EmbedRequest([self.prompt], self.dimensions or None, self.truncate, normalize=False)
        return request if self.prompt else None


class _RerankBody(Body):
    query: str
    documents: List[Any]
    top_n: Whole | None = Field(default=None, ge=1, validation_alias=AliasChoices("top_n", "top_k"))
    return_documents: bool = False
    truncate: bool = Field(default=False, validation_alias=AliasChoices("truncate", "truncation"))
    max_tokens_per_doc: Whole | None = None
    rank_fields: List[str] = Field(default_factory=list)

    def request(self) -> RerankRequest:
        if self.rank_fields not in ([], ["text"]):
            raise RequestError("rank_fields is not supported: join the fields into each document's text")
        texts: list[Any] = [one.get("text") if isinstance(one, dict) else one for one in self.documents]
        if wrong := [index for index, text in enumerate(texts) if not isinstance(text, str)]:
            raise RequestError(f'documents[{wrong[0]}] has no text: give a string, or {{"text": ...}}')
        return RerankRequest(self.query, texts, self.truncate or self.max_tokens_per_doc is not None)


@router.post("/v1/embeddings")
@router.post("/embeddings")
async def embeddings(http: HttpRequest) -> Response:
    body, request = await body_of(http, _EmbeddingsBody, _EmbeddingsBody.request)
    name = body.model or models_of(http).deployment("").name

    is_packed = body.encoding_format == "base64"

    def entries(first: int, vectors: Floats) -> list[Json]:
        rows = (b64encode(row.tobytes()) for row in vectors.astype("<f4")) if is_packed else vectors.tolist()
        return [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows, first)]

    def reply(pooled: Pooled) -> Response:
        fields = {"object": "list", "model": name, "usage": _usage(pooled)}
        return _vectors_response(fields, "data", pooled.values, entries, _FLOATS_AT_ONCE * (8 if is_packed else 1))

    return _respond(http, body.model, request, reply)


@router.post("/api/embed")
async def ollama_embed(http: HttpRequest) -> Response:
    body, request = await body_of(http, _OllamaBody, _OllamaBody.request)
    name, started = served_name(models_of(http), body.model), time.perf_counter_ns()
    deployment = models_of(http).deployment(name)
    fields = {"model": body.model or deployment.name}
    keep_for(deployment, body.keep_alive)
    if request is None:
        return load_or_unload(deployment, body.keep_alive, fields | {"embeddings": []})

    def reply(pooled: Pooled) -> Response:
        elapsed = time.perf_counter_ns() - started
        counts = {"total_duration": elapsed, "load_duration": 0, "prompt_eval_count": pooled.tokens}
        return _vectors_response(fields | counts, "embeddings", pooled.values, lambda _, vectors: vectors.tolist())

    return _respond(http, name, request, reply)


@router.post("/api/embeddings")
async def older_ollama_embed(http: HttpRequest) -> Response:
    body, request = await body_of(http, _OlderOllamaBody, _OlderOllamaBody.request)
    models_of(http).deployment(name := served_name(models_of(http), body.model))
    if request is None:
        return json_response({"embedding": []})
    return _respond(http, name, request, lambda pooled: _encoded(to_json({"embedding": pooled.values[0].tolist()})))


@router.post("/v1/rerank")
@router.post("/v2/rerank")
@router.post("/rerank")
async def rerank(http: HttpRequest) -> Response:
    body, request = await body_of(http, _RerankBody, _RerankBody.request)
    deployment = models_of(http).deployment(body.model)
    if body.max_tokens_per_doc is not None and body.max_tokens_per_doc < deployment.context:
        raise RequestError(
            f"documents are cut only at the context, {deployment.context} tokens: raise max_tokens_per_doc to that"
        )

    def reply(pooled: Pooled) -> Response:
        best: list[int] = np.argsort(-pooled.values, kind="stable")[: body.top_n].tolist()
        scores, texts = pooled.values.tolist(), request.documents
        results = (
            {"index": index, "relevance_score": scores[index]}
            | ({"document": {"text": texts[index]}} if body.return_documents else {})
            for index in best
        )
        fields = {"id": f"rerank-{secrets.token_hex(12)}", "object": "list", "model": body.model or deployment.name}
        is_long = body.return_documents and sum(len(texts[index]) for index in best) > SMALL_BYTES
        content = fields | {"usage": _usage(pooled), "results": results}
        return long_json_response(content) if is_long else json_response(content)

    return _respond(http, body.model, request, reply)


def _respond(http: HttpRequest, model: str, request: PoolRequest, reply: Callable[[Pooled], Response]) -> Response:
    deployment = models_of(http).deployment(model)

    async def work(_: EventStream) -> Response:
        return reply(await pool(deployment, request, model, caller_of(http)))

    return Deferred(work)


def _vectors_response(
    fields: Json, key: str, vectors: Floats, entries: Callable[[int, Floats], list[Any]], at_once: int = _FLOATS_AT_ONCE
) -> Response:
    """`entries` makes the items of the array `key` from some rows, given the index of the first."""
    rows = max(1, at_once // vectors.shape[1])

    def chunks() -> Iterator[bytes]:
        for first in range(0, len(vectors), rows):
            start = b"," if first else f'{compact(fields)[:-1]},"{key}":['.encode()
            items = to_json(entries(first, vectors[first : first + rows]))[1:-1]  # many times faster than `json`
            yield start + items + b"]}" * (first + rows >= len(vectors))

    if len(vectors) <= rows:
        return _encoded(next(chunks()))
    return StreamingResponse(chunks(), media_type="application/json")  # which iterates on a thread


def _encoded(content: bytes) -> Response:
    return Response(content, media_type="application/json")


def _usage(pooled: Pooled) -> Json:
    return {"prompt_tokens": pooled.tokens, "total_tokens": pooled.tokens}
