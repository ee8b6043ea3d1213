"""Ollama's API."""

import time
from collections.abc import Iterator
from datetime import UTC, datetime
from json import loads
from typing import ClassVar, Literal

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic import Field

from ....engine.errors import RequestError
from ....engine.images import base64_part
from ....engine.requests.outputs import Completion, Piece
from ....engine.requests.request import Chat, Infill, Message, Request
from ....engine.sampling.params import WHOLE_CONTEXT, Sampling
from ..bodies import List, Whole, body_of
from ..callers import models_of
from ..framing import Json
from ..openai import Speller, scored_tokens, speller
from ..schemas import SamplingBody, ThinkingBody
from .common import respond
from .ollama_models import KeepAlive, keep_for, load_or_unload, served_name

router = APIRouter()


class _Options(SamplingBody):
    num_predict: Whole = -1
    stop: List[str] = Field(default_factory=list)


class _OllamaBody(ThinkingBody):
    stream: bool = True
    format: Literal["", "json"] | Json = ""
    options: _Options = _Options()
    think: bool | str | None = None  # text is a level of effort
    truncate: bool = True
    logprobs: bool = False
    top_logprobs: Whole = 0
    keep_alive: KeepAlive = None

    def request_for(self, prompt: Chat | Infill | str) -> Request:
        options = self.options
        sampling = Sampling.of(
            **options.model_dump(exclude={"model", "top_k", "repeat_last_n", "seed", "num_predict", "stop"}),
            top_k=options.top_k and max(0, options.top_k),
            repeat_window=WHOLE_CONTEXT if (options.repeat_last_n or 0) < 0 else options.repeat_last_n,
            seed=None if options.seed < 0 else options.seed,
            logprobs=self.top_logprobs if self.logprobs or self.top_logprobs else None,
        )
        limit = None if options.num_predict < 0 else options.num_predict
        schema = {"type": "object"} if self.format == "json" else self.format or None
        return Request(prompt=prompt, sampling=sampling, max_tokens=limit, stop=options.stop, json_schema=schema)

    def chat_of(self, messages: list[Message], tools: list[Json]) -> Chat:
        fields = self.thinking_fields(self.think if isinstance(self.think, str) else "none" * (self.think is False))
        variables = {"enable_thinking": True} if self.think is True else {}
        return Chat(
            messages, tools, template_kwargs=variables, continue_final_message=True, truncate=self.truncate, **fields
        )


class _ChatBody(_OllamaBody):
    image_field: ClassVar[str] = "messages"

    messages: List[Json] = Field(default_factory=list)
    tools: List[Json] = Field(default_factory=list)

    def request(self) -> Request | None:
        chat = self.chat_of(list(map(_message, self.messages)), self.tools)
        return self.request_for(chat) if self.messages else None


class _GenerateBody(_OllamaBody):
    image_field: ClassVar[str] = "images"

    prompt: str = ""
    system: str = ""
    raw: bool = False
    suffix: str = ""
    template: str = ""
    images: List[str] = Field(default_factory=list)
    context: List[int] = Field(default_factory=list)

    def request(self) -> Request | None:
        if self.template or self.context:
            raise RequestError("template and context are not supported: leave them out")
        if (self.raw or self.suffix) and (self.system or self.images):
            mode, unused = "raw" if self.raw else "suffix", "system has" if self.system else "images have"
            raise RequestError(f"{mode} uses no chat template, so {unused} no place: leave one of them out")
        if self.suffix:
            return self.request_for(Infill(self.prompt, self.suffix))
        turns = [{"role": "system", "content": self.system}] if self.system else []
        turns.append(_message({"role": "user", "content": self.prompt, "images": self.images}))
        prompt = self.prompt if self.raw else self.chat_of(turns, [])
        return self.request_for(prompt) if self.prompt or self.images else None


def _message(message: Json) -> Message:
    content, images = message.get("content") or "", message.get("images") or []
    if not isinstance(images, list) or not all(isinstance(image, str) for image in images):
        raise RequestError("a message's images are not a list of strings: send each image's bytes in base64")
    if images:
        content = [*map(base64_part, images), *([{"type": "text", "text": content}] if content else [])]
    renamed = {"reasoning_content": message.get("thinking"), "name": message.get("tool_name")}
    return message | renamed | {"content": content}


class _LineWriter:
    def __init__(self, model: str, is_chat: bool, spelling: Speller) -> None:
        self._model, self._is_chat, self._started = model, is_chat, time.perf_counter_ns()
        self._all, self._spelling = Piece(), spelling

    def events(self, piece: Piece) -> Iterator[Json]:
        self._all.extend(piece)
        self._all.completion = piece.completion
        if piece.text or piece.reasoning or piece.tool_calls or piece.logprobs or piece.completion:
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
        if piece.logprobs:
            content["logprobs"] = scored_tokens(piece, self._spelling)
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
        } | ({"dropped_messages": whole.dropped_messages} if whole.dropped_messages else {})


def _answer(http: HttpRequest, body: _ChatBody | _GenerateBody, request: Request | None) -> Response:
    allowed = models_of(http)
    deployment = allowed.deployment(name := served_name(allowed, body.model))
    spelling = speller(deployment.model.tokenizer.vocabulary)
    writer = _LineWriter(body.model or deployment.name, isinstance(body, _ChatBody), spelling)
    keep_for(deployment, body.keep_alive)
    if request:
        return respond(http, name, request, writer, body.stream)
    ending = {"done": True, "done_reason": "unload" if body.keep_alive == 0 else "load"}
    return load_or_unload(deployment, body.keep_alive, writer.line(Piece()) | ending)


@router.post("/api/chat")
async def chat(http: HttpRequest) -> Response:
    return _answer(http, *await body_of(http, _ChatBody, _ChatBody.request))


@router.post("/api/generate")
async def generate(http: HttpRequest) -> Response:
    return _answer(http, *await body_of(http, _GenerateBody, _GenerateBody.request))
