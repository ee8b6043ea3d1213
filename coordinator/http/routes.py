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
from ...engine.requests.outputs import Piece
from ...engine.requests.request import Request as ModelRequest
from ..allowed_models import AllowedModels
from ..cluster import Cluster
from ..request_limits import MAX_REQUEST_BYTES, has_many_scores
from ..serving.admission import generate
from ..telemetry.metrics import exposition
from ..telemetry.usage import key_statuses
from . import embeddings
from .bodies import body_of, reserving
from .callers import caller_of, models_of
from .dialects import anthropic, llama_server, ollama, ollama_models, openai_responses
from .dialects.response_store import ResponseStore
from .long_json import long_json_response
from .model_facts import ModelFacts
from .openai import AnswerFormat, ChatFormat, CompletionFormat, spelt
from .responses import Deferred, EventStream, error_response, json_response, refusal
from .schemas import ChatBody, CompletionBody, DetokenizeBody, GenerationBody, TokenizeBody

router = APIRouter()
_STARTED = int(time.time())


def create_app(cluster: Cluster, dashboard: APIRouter) -> FastAPI:
    handlers: Any = {LayerlineError: _refused, HTTPException: _no_such_route, ClientDisconnect: _gone}
    app = FastAPI(openapi_url=None, exception_handlers=handlers)
    app.state.cluster, app.state.responses = cluster, ResponseStore()
    app.add_middleware(reserving)
    for routes in (
        router,
        embeddings.router,
        openai_responses.router,
        anthropic.router,
        ollama.router,
        ollama_models.router,
        llama_server.router,
        dashboard,
    ):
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
    allowed = models_of(request)
    return json_response({"object": "list", "data": [_model_entry(allowed, name) for name in allowed.names()]})


@router.get("/v1/models/{name:path}")
async def model(request: Request, name: str) -> Response:
    return json_response(_model_entry(models_of(request), name))


@router.get("/health")
@router.get("/v1/health")
async def health(request: Request) -> Response:
    if reason := _cluster(request).unreadiness():
        is_outsider = request.scope.get("is_stranger") or caller_of(request).limits.models  # the reason names a model
        raise UnavailableError("not ready" if is_outsider else reason)
    return json_response({"status": "ok"})


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    caller = caller_of(request)
    if caller.limits.models and not caller.sees_usage:
        message = "metrics cover every model, and this key is limited to some: use one made with --sees-usage"
        return refusal(request.scope, message, 403, "forbidden")
    keys = key_statuses(request.scope["access"], caller)
    return Response(exposition(_cluster(request), keys), media_type=CONTENT_TYPE_LATEST)


@router.post("/tokenize")
async def tokenize(request: Request) -> Response:
    _, tokens = await body_of(request, TokenizeBody, partial(_tokenize, models_of(request)))
    return long_json_response({"tokens": tokens})


@router.post("/detokenize")
async def detokenize(request: Request) -> Response:
    _, content = await body_of(request, DetokenizeBody, partial(_detokenize, models_of(request)))
    return json_response({"content": content})


@router.post("/v1/images/{rest:path}")
@router.post("/v1/audio/{rest:path}")
async def unsupported() -> Response:
    raise RequestError("Layerline generates text only: use another server to make images, and for audio")


def _tokenize(allowed: AllowedModels, body: TokenizeBody) -> Iterator[Any]:
    stored = allowed.deployment(body.model).model
    tokenizer = stored.tokenizer
    tokens = array("i", tokenizer.tokens_of(body.content, special=body.parse_special))
    if body.add_special and tokens[:1].tolist() != tokenizer.prompt_start:
        tokens = array("i", tokenizer.prompt_start) + tokens
    if body.add_special and "completion" not in stored.capabilities and tokens[-1:].tolist() != tokenizer.text_end:
        tokens.extend(tokenizer.text_end)  # so that /v1/embeddings gives these ids the text's own vector
    piece = cache(lambda token: {"id": token, "piece": _text_or_bytes(spelt(tokenizer.vocabulary, token))})
    return map(piece, tokens) if body.with_pieces else iter(tokens)


def _detokenize(allowed: AllowedModels, body: DetokenizeBody) -> str:
    stored, data = allowed.deployment(body.model).model, bytearray()
    spell = cache(partial(spelt, stored.tokenizer.vocabulary))
    for token in checked_tokens(stored, body.tokens, "tokens"):
        data += spell(token)
        if len(data) > MAX_REQUEST_BYTES:
            raise RequestError(f"the tokens spell more than {MAX_REQUEST_BYTES >> 20} MiB: send fewer")
    return data.decode(errors="replace")


def _generate(
    request: Request, body: GenerationBody, requests: list[ModelRequest], format_class: type[AnswerFormat]
) -> Response:
    deployment = models_of(request).deployment(body.model)
    answer_format = format_class(body.model or deployment.name, deployment.model.tokenizer.vocabulary, body.n)

    async def work(stream: EventStream) -> Response | None:
        async with generate(deployment, requests, body.model, caller_of(request)) as reply:
            wholes = [Piece(index=index) for index in range(len(reply.generations))]
            if isinstance(answer_format, CompletionFormat) and isinstance(body, CompletionBody) and body.echo:
                answer_format.scores_prompt = requests[0].scores_prompt
                for index, one in enumerate(reply.generations):
                    answer_format.echo(
                        index, requests[index // body.n].prompt, one.sequence.tokens[: one.prompt_length]
                    )
            if body.stream:
                await stream.open()
            async for piece in reply.pieces():
                wholes[piece.index].extend(piece)
                wholes[piece.index].completion = piece.completion
                if body.stream and (chunk := answer_format.chunk(piece)):
                    await (stream.long_event if has_many_scores([piece]) else stream.event)(chunk)
        if not body.stream:
            if has_many_scores(wholes):
                return long_json_response(await asyncio.to_thread(answer_format.whole, wholes))
            return json_response(answer_format.whole(wholes))
        if body.stream_options.include_usage:
            await stream.event(answer_format.usage_chunk([whole.completion for whole in wholes if whole.completion]))
        return None

    return Deferred(work)


def _cluster(request: Request) -> Cluster:
    return request.app.state.cluster


def _model_entry(allowed: AllowedModels, name: str) -> dict[str, Any]:
    """With the context under each name that clients look for: OpenRouter's, vLLM's and llama-server's."""
    deployment = allowed.deployment(name)
    facts = ModelFacts.of(deployment)
    meta = {
        "n_ctx": facts.context,
        "n_ctx_train": facts.trained_context,
        "n_params": facts.parameters,
        "size": facts.size,
    } | ({"n_embd": facts.dimensions} if facts.dimensions else {})
    entry = {"id": name or deployment.name, "object": "model", "created": _STARTED, "owned_by": "layerline"}
    return entry | {
        "context_length": facts.context,
        "max_model_len": facts.context,
        "quantization": facts.quant,
        "capabilities": deployment.model.capabilities,
        "meta": meta,
    }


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
