"""Request bodies. Types are strict; unknown fields are ignored, unless they would constrain the answer."""

from collections.abc import Callable
from dataclasses import replace
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from starlette.requests import Request as HttpRequest

from ...engine.errors import RequestError
from ...engine.requests.json_input import JsonAllowance, load_json
from ...engine.requests.request import MAX_CHOICES, Chat, Request
from ...engine.sampling.params import WHOLE_CONTEXT, Sampling, check_range
from ..request_limits import MAX_REQUEST_BYTES, aside

T = TypeVar("T")

# Every list in a body is one of these. Otherwise pydantic builds an error for each wrong item, in each arm of a union.
List = Annotated[list[T], Field(fail_fast=True)]

_TOKEN_FIELDS = {"prompt", "tokens", "logit_bias"}  # these alone may be long
_MAX_FIELDS = 1000
# Other servers hold an answer to these, so ignoring one would give a wrong answer. Each has what to use instead.
_UNSUPPORTED_FIELDS = {
    **dict.fromkeys(("functions", "function_call"), "tools and tool_choice"),
    **dict.fromkeys(("guided_json", "structured_outputs"), "response_format"),
    **dict.fromkeys(("guided_choice", "guided_regex", "guided_grammar", "allowed_token_ids"), "grammar"),
    "stop_token_ids": "stop",
    "bad_words": "logit_bias",
    "output_format": "output_config.format",
}


class BodyTooLargeError(RequestError):
    pass


class Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    model: str = Field(default="", max_length=1024)  # every chunk of a stream repeats it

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
    stop: str | List[str] = ""
    ignore_eos: bool = False
    response_format: ResponseFormat | None = None
    json_schema: Any = None
    grammar: str = ""
    logit_bias: Any = None  # pydantic cannot stop at a dictionary's first wrong item

    def _biases(self) -> dict[int, float]:
        given = {} if self.logit_bias is None else self.logit_bias
        if not (isinstance(given, dict) and all(_is_bias(token, bias) for token, bias in given.items())):
            raise RequestError("logit_bias is not valid: give an object of token ids, each with a number")
        return {int(token): bias for token, bias in given.items()}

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
            logit_bias=self._biases(),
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


def _is_bias(token: str, bias: Any) -> bool:
    return len(token) < 10 and token.isascii() and token.isdigit() and type(bias) in (int, float) and abs(bias) < 1e300


class ChatBody(GenerationBody):
    messages: List[Any]
    tools: List[Any] = Field(default_factory=list)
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
    prompt: str | List[int] | List[str] | List[List[int]]
    logprobs: int | None = None
    echo: bool = False
    suffix: str = ""
    best_of: int | None = None

    def requests(self) -> list[Request]:
        if self.suffix or self.echo or self.best_of not in (None, self.n):
            raise RequestError("suffix, echo and best_of are not supported: leave them out")
        is_batch = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts: Any = self.prompt if is_batch else [self.prompt]
        first = self._request(prompts[0], self.logprobs)
        check_range("the number of prompts times n", len(prompts) * self.n, 1, MAX_CHOICES)
        return [replace(first, prompt=prompt) for prompt in prompts]


class TokenizeBody(Body):
    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Body):
    tokens: List[int]


B = TypeVar("B", bound=Body)


async def body_of(request: HttpRequest, kind: type[B], use: Callable[[B], T]) -> tuple[B, T]:
    """The body, and what `use` makes of it. Both are made off the event loop."""
    data = await _read_body(request)
    return await aside(len(data), lambda: (body := _parse_body(data, kind), use(body)))


async def _read_body(request: HttpRequest) -> bytes:
    data = bytearray()
    async for chunk in request.stream():
        data += chunk
        if len(data) > MAX_REQUEST_BYTES:
            raise BodyTooLargeError(f"the body is larger than {MAX_REQUEST_BYTES >> 20} MiB: send less")
    return bytes(data)


def _parse_body(data: bytes, kind: type[B]) -> B:
    content = load_json(data, "the body")
    if not isinstance(content, dict):
        raise RequestError("the body is not a JSON object: correct it")
    if len(content) > _MAX_FIELDS:
        raise RequestError(f"the body has more than {_MAX_FIELDS} fields: leave out those that are not needed")
    if unsupported := next((name for name in _UNSUPPORTED_FIELDS if content.get(name)), None):
        raise RequestError(f"{unsupported} is not supported: use {_UNSUPPORTED_FIELDS[unsupported]} instead")
    long_fields = _TOKEN_FIELDS & kind.model_fields.keys()
    JsonAllowance().admit({name: value for name, value in content.items() if name not in long_fields}, "the body")
    try:
        return kind.model_validate(content)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        raise RequestError(f"{error['loc'][0] if error['loc'] else 'the body'} is not valid: {error['msg']}") from None
