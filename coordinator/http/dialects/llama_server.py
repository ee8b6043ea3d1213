"""llama-server's own routes, which editors use for completion."""

from collections.abc import Iterator

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic import Field

from ....engine.errors import RequestError
from ....engine.requests.outputs import Piece
from ....engine.requests.request import Infill, Request
from ....engine.sampling.params import Sampling
from ..bodies import Body, List, Whole, body_of
from ..callers import models_of
from ..framing import Json
from ..openai import Speller, scored_tokens, speller, timings
from ..responses import json_response
from ..schemas import GenerationBody
from .common import respond

router = APIRouter()


class _NativeBody(GenerationBody):
    n_probs: Whole = 0
    return_tokens: bool = False

    def request_for(self, prompt: Infill | str | list[int]) -> Request:
        if self.n != 1:
            raise RequestError("this route gives one answer: use /v1/completions for n")
        return self._request(prompt, self.n_probs or None)


class _CompletionBody(_NativeBody):
    prompt: str | List[int]

    def request(self) -> Request:
        return self.request_for(self.prompt)


class _File(Body):
    filename: str = ""
    text: str


class _InfillBody(_NativeBody):
    input_prefix: str = ""
    input_suffix: str = ""
    input_extra: List[_File] = Field(default_factory=list)
    prompt: str = ""  # follows the prefix

    def request(self) -> Request:
        files = [(file.filename, file.text) for file in self.input_extra]
        return self.request_for(Infill(self.input_prefix + self.prompt, self.input_suffix, files))


class _ResultWriter:
    def __init__(self, model: str, body: _NativeBody, spelling: Speller) -> None:
        self._model, self._body, self._spelling, self._all = model, body, spelling, Piece()

    def events(self, piece: Piece) -> Iterator[Json]:
        self._all.extend(piece)
        self._all.completion = piece.completion
        yield self._result(piece)

    def whole(self) -> Json:
        return self._result(self._all)

    def _result(self, piece: Piece) -> Json:
        whole, has_tokens = piece.completion, self._body.return_tokens or self._body.stream
        result: Json = {"index": 0, "content": piece.text, "tokens": piece.tokens * has_tokens, "stop": bool(whole)}
        if piece.logprobs:
            result["completion_probabilities"] = scored_tokens(piece, self._spelling)
        if whole is None:
            return result
        return result | {
            "model": self._model,
            "stop_type": "limit" if whole.finish_reason == "length" else "word" if whole.stop_string else "eos",
            "stopping_word": whole.stop_string or "",
            "tokens_predicted": len(whole.tokens),
            "tokens_evaluated": len(whole.prompt_tokens),
            "tokens_cached": whole.cached_tokens,
            "truncated": False,
            "timings": timings(whole),
        }


def _answer(http: HttpRequest, body: _NativeBody, request: Request) -> Response:
    deployment = models_of(http).deployment(body.model)
    writer = _ResultWriter(body.model or deployment.name, body, speller(deployment.model.tokenizer.vocabulary))
    return respond(http, body.model, request, writer, body.stream)


@router.post("/completion")
@router.post("/completions")
async def completion(http: HttpRequest) -> Response:
    return _answer(http, *await body_of(http, _CompletionBody, _CompletionBody.request))


@router.post("/infill")
async def infill(http: HttpRequest) -> Response:
    return _answer(http, *await body_of(http, _InfillBody, _InfillBody.request))


@router.get("/props")
async def props(http: HttpRequest, model: str = "") -> Response:
    deployment = models_of(http).deployment(model)
    stored, vocabulary = deployment.model, deployment.model.tokenizer.vocabulary
    defaults = vars(Sampling().with_defaults(stored.sampling_defaults | deployment.policy.defaults.sampling))
    params = {name: defaults[name] for name in ("temperature", "top_k", "top_p", "min_p", "repeat_penalty")}
    return json_response(
        {
            "default_generation_settings": {"n_ctx": deployment.context, "params": params},
            "total_slots": deployment.max_running,
            "model_alias": deployment.name,
            "model_path": deployment.name,  # where the file lies is not a client's business
            "modalities": {"vision": "vision" in stored.capabilities, "audio": False},
            "capabilities": stored.capabilities,
            "chat_template": stored.template.source,
            "bos_token": vocabulary.spelling_of(vocabulary.bos),
            "eos_token": vocabulary.spelling_of(vocabulary.eos),
        }
    )
