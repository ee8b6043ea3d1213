"""The routes."""

import asyncio
import time
from array import array
from collections.abc import Iterator
from functools import cache, partial
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from ...engine.errors import LayerlineError, RequestError, UnavailableError
from ...engine.prepare import checked_tokens
from ...engine.requests.outputs import Completion
from ...engine.requests.request import Request as ModelRequest
from ..cluster import Cluster
from ..request_limits import FEW_SCORES, MAX_REQUEST_BYTES
from ..serving.admission import generate
from ..telemetry.metrics import exposition
from .dialects import anthropic, ollama, openai_responses
from .long_json import long_json_response
from .openai import AnswerFormat, ChatFormat, CompletionFormat, spelt
from .responses import Deferred, EventStream, error_response, json_response, refusal
from .schemas import ChatBody, CompletionBody, DetokenizeBody, GenerationBody, TokenizeBody, body_of

router = APIRouter()
_STARTED = int(time.time())


def create_app(cluster: Cluster, dashboard: APIRouter) -> FastAPI:
    handlers: Any = {LayerlineError: _refused, HTTPException: _no_such_route, ClientDisconnect: _gone}
    app = FastAPI(openapi_url=None, exception_handlers=handlers)
    app.state.cluster = cluster
    for routes in router, openai_responses.router, anthropic.router, ollama.router, dashboard:
        app.include_router(routes)
    return app


@router.post("/v1/chat/completions")
@router.post("/chat/completions")
async def chat_completions(request: Request) -> Response:
    return _generate(request, *await body_of(request, ChatBody, ChatBody.requests), ChatFormat)


@router.post("/v1/completions")
async def completions(request: Request) -> Response:
    return _generate(request, *await body_of(request, CompletionBody, CompletionBody.requests), CompletionFormat)


@router.get("/v1/models")
@router.get("/models")
async def models(request: Request) -> Response:
    return json_response({"object": "list", "data": list(map(_model_entry, _cluster(request).model_names()))})


@router.get("/v1/models/{name:path}")
async def model(request: Request, name: str) -> Response:
    deployment = _cluster(request).deployment(name)
    return json_response(_model_entry(name or deployment.name))


@router.get("/health")
@router.get("/v1/health")
async def health(request: Request) -> Response:
    if reason := _cluster(request).unreadiness():
        raise UnavailableError("not ready" if request.scope.get("is_stranger") else reason)
    return json_response({"status": "ok"})


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    return Response(exposition(_cluster(request)), media_type=CONTENT_TYPE_LATEST)


@router.post("/tokenize")
async def tokenize(request: Request) -> Response:
    _, tokens = await body_of(request, TokenizeBody, partial(_tokenize, _cluster(request)))
    return long_json_response({"tokens": tokens})


@router.post("/detokenize")
async def detokenize(request: Request) -> Response:
    _, content = await body_of(request, DetokenizeBody, partial(_detokenize, _cluster(request)))
    return json_response({"content": content})


@router.post("/v1/embeddings")
@router.post("/embeddings")
@router.post("/v1/images/{rest:path}")
@router.post("/v1/audio/{rest:path}")
async def unsupported() -> Response:
    raise RequestError("Layerline generates text only: use another server for embeddings, images and audio")


def _tokenize(cluster: Cluster, body: TokenizeBody) -> Iterator[Any]:
    tokenizer = cluster.deployment(body.model).model.tokenizer
    tokens = array("i", tokenizer.tokens_of(body.content, special=body.parse_special))
    if body.add_special and tokens[:1].tolist() != tokenizer.prompt_start:
        tokens = array("i", tokenizer.prompt_start) + tokens
    piece = cache(lambda token: {"id": token, "piece": _text_or_bytes(spelt(tokenizer.vocabulary, token))})
    return map(piece, tokens) if body.with_pieces else iter(tokens)


def _detokenize(cluster: Cluster, body: DetokenizeBody) -> str:
    stored, data = cluster.deployment(body.model).model, bytearray()
    spell = cache(partial(spelt, stored.tokenizer.vocabulary))
    for token in checked_tokens(stored, body.tokens, "tokens"):
        data += spell(token)
        if len(data) > MAX_REQUEST_BYTES:
            raise RequestError(f"the tokens spell more than {MAX_REQUEST_BYTES >> 20} MiB: send fewer")
    return data.decode(errors="replace")


def _generate(
    request: Request, body: GenerationBody, requests: list[ModelRequest], format_class: type[AnswerFormat]
) -> Response:
    deployment = _cluster(request).deployment(body.model)
    answer_format = format_class(body.model or deployment.name, deployment.model.tokenizer.vocabulary, body.n)

    async def work(stream: EventStream) -> Response | None:
        finished: dict[int, Completion] = {}
        async with generate(deployment, requests, body.model, request.scope["tenant"]) as reply:
            if body.stream:
                await stream.open()
            async for piece in reply.pieces():
                if piece.completion:
                    finished[piece.index] = piece.completion
                if body.stream and (chunk := answer_format.chunk(piece)):
                    await (stream.long_event if len(piece.logprobs) > FEW_SCORES else stream.event)(chunk)
        wholes = [finished[index] for index in sorted(finished)]
        if not body.stream:
            if sum(len(whole.logprobs) for whole in wholes) > FEW_SCORES:
                return long_json_response(await asyncio.to_thread(answer_format.whole, wholes))
            return json_response(answer_format.whole(wholes))
        if body.stream_options.include_usage:
            await stream.event(answer_format.usage_chunk(wholes))
        return None

    return Deferred(work)


def _cluster(request: Request) -> Cluster:
    return request.app.state.cluster


def _model_entry(name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": "layerline"}


def _text_or_bytes(data: bytes) -> str | list[int]:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return list(data)


async def _refused(request: Request, error: LayerlineError) -> Response:
    return error_response(request.scope, error)


async def _no_such_route(request: Request, error: HTTPException) -> Response:
    message = f"{request.method} {request.url.path[:200]} is not a route: see docs/api.md"
    return refusal(request.scope, message, error.status_code, "unknown_route")


async def _gone(request: Request, error: ClientDisconnect) -> Response:
    return Response(status_code=400)
