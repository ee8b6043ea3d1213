"""Request bodies. Types are strict; fields that we do not know are ignored, as clients send many."""

import asyncio
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from starlette.requests import Request as HttpRequest

from ...engine.errors import RequestError
from ...engine.json_input import parse_json
from ...engine.request import MAX_CHOICES, WHOLE_CONTEXT, Chat, Request, Sampling, check_range

MAX_BODY_BYTES = 8 << 20


class BodyTooLargeError(RequestError):
    pass


class Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    model: str = ""

    @model_validator(mode="before")
    @classmethod
    def _null_means_unset(cls, given: Any) -> Any:
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class _StreamOptions(Body):
    include_usage: bool | None = None


class _NamedSchema(Body):
    content: Any = Field(None, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None
    content: Any = Field(None, alias="schema")  # llama-server's form

    def schema_to_enforce(self) -> Any:
        schema = self.json_schema.content if self.json_schema else self.content
        if schema is None and self.type == "json_schema":
            raise RequestError("response_format has no schema: add json_schema.schema")
        return None if self.type == "text" else {"type": "object"} if schema is None else schema


class SamplingBody(Body):
    """The fields that llama-server and Ollama share. Each reads negative values in its own way."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repeat_last_n: int | None = None
    presence_penalty: float = 0
    frequency_penalty: float = 0
    seed: int = -1


class GenerationBody(SamplingBody):
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    n: int = 1
    max_tokens: int = -1
    max_completion_tokens: int | None = None
    stop: str | list[str] = ""
    ignore_eos: bool = False
    response_format: ResponseFormat | None = None
    json_schema: Any = None
    grammar: str = ""
    logit_bias: dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], float] = Field(default_factory=dict)

    def _request(self, prompt: Chat | str | list[int], logprobs: int | None) -> Request:
        """As in llama-server, -1 stands for no limit, or no seed."""
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        schema = self.response_format.schema_to_enforce() if self.response_format else None
        sampling = Sampling.of(
            **self.model_dump(include={"temperature", "top_p", "min_p", "repeat_penalty"}),
            **self.model_dump(include={"presence_penalty", "frequency_penalty"}),
            top_k=0 if self.top_k == -1 else self.top_k,
            repeat_window=WHOLE_CONTEXT if self.repeat_last_n == -1 else self.repeat_last_n,
            seed=None if self.seed == -1 else self.seed,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            logprobs=logprobs,
        )
        return Request(
            prompt=prompt,
            sampling=sampling,
            max_tokens=None if limit == -1 else limit,
            stop=self.stop if isinstance(self.stop, list) else [self.stop] * bool(self.stop),
            ignore_end=self.ignore_eos,
            grammar=self.grammar or None,
            json_schema=self.json_schema if schema is None else schema,
            n=self.n,
        )


class ChatBody(GenerationBody):
    messages: list[Any]
    tools: list[Any] = Field(default_factory=list)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    logprobs: bool = False
    top_logprobs: int = 0

    def requests(self) -> list[Request]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs: set that to true")
        chat = Chat(self.messages, self.tools, self.tool_choice, self.parallel_tool_calls, self.chat_template_kwargs)
        return [self._request(chat, self.top_logprobs if self.logprobs else None)]


class CompletionBody(GenerationBody):
    prompt: str | list[int] | list[str] | list[list[int]]
    logprobs: int | None = None
    echo: bool = False
    suffix: str = ""
    best_of: int | None = None

    def requests(self) -> list[Request]:
        if self.suffix or self.echo or self.best_of not in (None, self.n):
            raise RequestError("suffix, echo and best_of are not supported: leave them out")
        is_batch = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts: Any = self.prompt if is_batch else [self.prompt]
        requests = [self._request(prompt, self.logprobs) for prompt in prompts[: MAX_CHOICES + 1]]
        check_range("the number of prompts times n", len(prompts) * self.n, 1, MAX_CHOICES)
        return requests


class TokenizeBody(Body):
    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Body):
    tokens: list[int]


B = TypeVar("B", bound=Body)


async def body_of(request: HttpRequest, kind: type[B]) -> B:
    return await asyncio.to_thread(_parse_body, await _read_body(request), kind)


async def _read_body(request: HttpRequest) -> bytes:
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_BODY_BYTES:
            raise BodyTooLargeError(f"the body is larger than {MAX_BODY_BYTES >> 20} MiB: send less")
    return bytes(data)


def _parse_body(data: bytes, kind: type[B]) -> B:
    content = parse_json(data, "the body")
    if not isinstance(content, dict):
        raise RequestError("the body is not a JSON object: correct it")
    try:
        return kind.model_validate(content)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        raise RequestError(f"{error['loc'][0] if error['loc'] else 'the body'} is not valid: {error['msg']}") from None
