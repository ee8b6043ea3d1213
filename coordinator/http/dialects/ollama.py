"""Ollama's API."""

import hashlib
import time
from collections.abc import Iterator
from datetime import UTC, datetime
from json import loads
from typing import Literal

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic import Field

from ....engine.errors import RequestError
from ....engine.requests.outputs import Completion, Piece
from ....engine.requests.request import Chat, Message, Request
from ....engine.sampling.params import WHOLE_CONTEXT, Sampling
from ...cluster import Cluster
from ..framing import Json
from ..responses import json_response
from ..schemas import Body, List, SamplingBody, body_of
from .common import respond, thinking

router = APIRouter()


class _Options(SamplingBody):
    num_predict: int = -1
    stop: List[str] = Field(default_factory=list)


class _OllamaBody(Body):
    stream: bool = True
    format: Literal["", "json"] | Json = ""
    options: _Options = _Options()
    think: bool | str | None = None  # text is a level of effort

    def request_for(self, prompt: Chat | str) -> Request:
        options = self.options
        sampling = Sampling.of(
            **options.model_dump(exclude={"model", "top_k", "repeat_last_n", "seed", "num_predict", "stop"}),
            top_k=options.top_k and max(0, options.top_k),
            repeat_window=WHOLE_CONTEXT if (options.repeat_last_n or 0) < 0 else options.repeat_last_n,
            seed=None if options.seed < 0 else options.seed,
        )
        limit = None if options.num_predict < 0 else options.num_predict
        schema = {"type": "object"} if self.format == "json" else self.format or None
        return Request(prompt=prompt, sampling=sampling, max_tokens=limit, stop=options.stop, json_schema=schema)

    @property
    def variables(self) -> Json:
        return thinking(None if self.think is None else bool(self.think))


class _ChatBody(_OllamaBody):
    messages: List[Json] = Field(default_factory=list)
    tools: List[Json] = Field(default_factory=list)

    def request(self) -> Request | None:
        chat = Chat(list(map(_message, self.messages)), self.tools, template_kwargs=self.variables)
        return self.request_for(chat) if self.messages else None


class _GenerateBody(_OllamaBody):
    prompt: str = ""
    system: str = ""
    raw: bool = False
    suffix: str = ""
    template: str = ""
    images: List[str] = Field(default_factory=list)
    context: List[int] = Field(default_factory=list)

    def request(self) -> Request | None:
        if self.suffix or self.template or self.images or self.context:
            raise RequestError("suffix, template, images and context are not supported: leave them out")
        if self.raw and self.system:
            raise RequestError("raw uses no chat template, so system has no place: leave one of them out")
        turns = [
            {"role": role, "content": text} for role, text in (("system", self.system), ("user", self.prompt)) if text
        ]
        prompt = self.prompt if self.raw else Chat(turns, template_kwargs=self.variables)
        return self.request_for(prompt) if self.prompt else None


def _message(message: Json) -> Message:
    if message.get("images"):
        raise RequestError("only text is supported: remove the images")
    renamed = {"reasoning_content": message.get("thinking"), "name": message.get("tool_name")}
    return message | renamed | {"content": message.get("content") or ""}


class _LineWriter:
    def __init__(self, model: str, is_chat: bool) -> None:
        self._model, self._is_chat, self._started = model, is_chat, time.perf_counter_ns()
        self._all = Piece()

    def events(self, piece: Piece) -> Iterator[Json]:
        self._all.extend(piece)
        self._all.completion = piece.completion
        if piece.text or piece.reasoning or piece.tool_calls or piece.completion:
            yield self.line(piece)

    def whole(self) -> Json:
        return self.line(self._all)

    def line(self, piece: Piece) -> Json:
        content: Json = {"thinking": piece.reasoning} if piece.reasoning else {}
        if piece.tool_calls:
            calls = ({"name": call.name, "arguments": loads(call.arguments)} for call in piece.tool_calls)
            content["tool_calls"] = [{"function": call} for call in calls]
        if self._is_chat:
            content = {"message": {"role": "assistant", "content": piece.text, **content}}
        else:
            content["response"] = piece.text
        ending = self._ending(piece.completion) if piece.completion else {"done": False}
        return {"model": self._model, "created_at": datetime.now(UTC).isoformat(), **content, **ending}

    def _ending(self, whole: Completion) -> Json:
        computed, answered = len(whole.prompt_tokens) - whole.cached_tokens, len(whole.tokens)
        return {
            "done": True,
            "done_reason": "length" if whole.finish_reason == "length" else "stop",
            "total_duration": time.perf_counter_ns() - self._started,
            "load_duration": 0,
            "prompt_eval_count": len(whole.prompt_tokens),
            "prompt_eval_duration": round(1e9 * computed / whole.prefill_tokens_per_s),
            "eval_count": answered,
            "eval_duration": round(1e9 * answered / whole.decode_tokens_per_s) if whole.decode_tokens_per_s else 0,
        }


def _answer(http: HttpRequest, body: _ChatBody | _GenerateBody, request: Request | None) -> Response:
    cluster: Cluster = http.app.state.cluster
    name = body.model if body.model in cluster.model_names() else body.model.removesuffix(":latest")
    writer = _LineWriter(body.model or cluster.deployment(name).name, isinstance(body, _ChatBody))
    if request:
        return respond(http, name, request, writer, body.stream)
    cluster.deployment(name)  # with nothing to answer, a client only asks for the model to be loaded
    return json_response(writer.line(Piece()) | {"done": True, "done_reason": "load"})


@router.post("/api/chat")
async def chat(http: HttpRequest) -> Response:
    return _answer(http, *await body_of(http, _ChatBody, _ChatBody.request))


@router.post("/api/generate")
async def generate(http: HttpRequest) -> Response:
    return _answer(http, *await body_of(http, _GenerateBody, _GenerateBody.request))


@router.get("/api/tags")
async def tags(http: HttpRequest) -> Response:
    cluster: Cluster = http.app.state.cluster
    entries = []
    for name in cluster.model_names():
        model = cluster.deployment(name).model
        entries.append(
            {
                "name": name,
                "model": name,
                "modified_at": datetime.fromtimestamp(model.file.modified, UTC).isoformat(),
                "size": sum(tensor.nbytes for tensor in model.file.header.tensors.values()),
                "digest": hashlib.sha256(f"{name} {model.file.identity}".encode()).hexdigest(),
                "details": {"format": "gguf", "family": model.family.architecture},
            }
        )
    return json_response({"models": entries})
