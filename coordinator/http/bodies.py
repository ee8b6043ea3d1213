"""Reads a request's body. Unknown fields are ignored, unless they would change the answer."""

from collections.abc import Callable
from contextlib import suppress
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from starlette.requests import Request as HttpRequest
from starlette.types import ASGIApp, Receive, Scope, Send

from ...engine.errors import LayerlineError, RequestError
from ...engine.requests.json_input import JsonAllowance, load_json
from ..request_limits import MAX_BYTES_WITH_IMAGES, MAX_REQUEST_BYTES, Reservation, aside
from ..serving.admission import build_tokenizer
from .callers import models_of
from .image_parts import image_letters
from .long_strings import without_long_strings

T = TypeVar("T")

# Every list in a body is one of these. Otherwise pydantic builds an error for each wrong item, in each arm of a union.
List = Annotated[list[T], Field(fail_fast=True)]
# Many clients have one type for all numbers, and write 40.0.
Whole = Annotated[int, BeforeValidator(lambda one: int(one) if isinstance(one, float) and one.is_integer() else one)]

_MAX_FIELDS = 1000
# Other servers obey these, so ignoring one would give a wrong answer. Each has what to use instead.
_UNSUPPORTED_FIELDS = {
    **dict.fromkeys(("functions", "function_call"), "tools and tool_choice"),
    **dict.fromkeys(("guided_json", "structured_outputs"), "response_format"),
    **dict.fromkeys(("guided_choice", "guided_regex", "guided_grammar", "allowed_token_ids"), "grammar"),
    **dict.fromkeys(("grammar_lazy", "grammar_triggers"), "tools"),
    **dict.fromkeys(("mirostat", "dynatemp_range", "use_beam_search"), "temperature"),
    **dict.fromkeys(("xtc_probability", "top_a", "top_n_sigma", "typical_p", "tfs_z"), "top_k, top_p or min_p"),
    **dict.fromkeys(("dry_multiplier", "no_repeat_ngram_size"), "repeat_penalty"),
    **dict.fromkeys(("bad_words", "min_tokens"), "logit_bias"),
    **dict.fromkeys(("documents", "system_prompt"), "a system message"),
    **dict.fromkeys(("image_data", "multimodal_data"), "a message with images"),
    "include_stop_str_in_output": "stop",
    "prompt_logprobs": "echo with logprobs",
    "truncate_prompt_tokens": "truncate",
    "chat_template": "--chat-template",
    "lora": "the adapter's name as the model",
    "output_format": "output_config.format",
}
_OF_SOME_ROUTES = ("stop", "stop_token_ids", "logit_bias", "grammar", "json_schema", "response_format", "images")
_SWITCHED_OFF = {"typical_p": 1, "tfs_z": 1, "top_n_sigma": -1}  # beside the values that count as false


class BodyTooLargeError(RequestError):
    pass


class Body(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    token_fields: ClassVar[set[str]] = {"prompt", "tokens", "logit_bias"}  # these alone may have many values
    image_field: ClassVar[str] = ""  # the one that may hold images

    model: str = Field(default="", max_length=1024)  # every chunk of a stream repeats it

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, given: Any) -> Any:
        """Null means unset."""
        if not isinstance(given, dict):
            return given
        for name, remedy in _UNSUPPORTED_FIELDS.items():
            if given.get(name) and given[name] != _SWITCHED_OFF.get(name) and name not in cls.model_fields:
                raise RequestError(f"{name} is not supported: use {remedy} instead")
        if foreign := [name for name in _OF_SOME_ROUTES if given.get(name) and name not in cls.model_fields]:
            raise RequestError(f"{foreign[0]} is not supported: use this API's own field, or /v1/chat/completions")
        return {key: value for key, value in given.items() if value is not None}


B = TypeVar("B", bound=Body)


def reserving(app: ASGIApp) -> ASGIApp:
    """A request's images stay in memory until it is answered."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        with Reservation() as scope["reservation"]:
            await app(scope, receive, send)

    return serve


async def body_of(request: HttpRequest, kind: type[B], use: Callable[[B], T]) -> tuple[B, T]:
    """The body, and what `use` makes of it. Both are made off the event loop."""
    data = await _read_body(request, kind)
    body, made = await aside(len(data), lambda: (body := _parse_body(data, kind), use(body)))
    with suppress(LayerlineError):  # the route says what is wrong
        await build_tokenizer(models_of(request).deployment(body.model))
    return body, made


async def _read_body(request: HttpRequest, kind: type[Body]) -> bytearray:
    data, most = bytearray(), MAX_BYTES_WITH_IMAGES if kind.image_field else MAX_REQUEST_BYTES
    async for chunk in request.stream():
        data += chunk
        if len(data) > most:
            remedy = "send fewer images, or smaller ones" if kind.image_field else "send less"
            raise BodyTooLargeError(f"the body is larger than {most >> 20} MiB: {remedy}")
        request.scope["reservation"].grow(len(chunk))
    return data


def _load_with_images(data: bytes | bytearray, field: str) -> Any:
    if parted := without_long_strings(data, MAX_REQUEST_BYTES):
        rest, strings = parted
        content = load_json(rest, "the body", strings)
        given = {field: content.get(field)} if isinstance(content, dict) else {}
        JsonAllowance().admit(given, "the body")
        images = image_letters([given] if field == "images" else given.get(field))
        if len(rest) + sum(map(len, strings.values())) - images <= MAX_REQUEST_BYTES:
            return content
    raise BodyTooLargeError(f"the body is larger than {MAX_REQUEST_BYTES >> 20} MiB, apart from any images: send less")


def _parse_body(data: bytes | bytearray, kind: type[B]) -> B:
    is_large = len(data) > MAX_REQUEST_BYTES
    content = _load_with_images(data, kind.image_field) if is_large else load_json(data, "the body")
    if not isinstance(content, dict):
        raise RequestError("the body is not a JSON object: correct it")
    if len(content) > _MAX_FIELDS:
        raise RequestError(f"the body has more than {_MAX_FIELDS} fields: leave out those that are not needed")
    long_fields = kind.token_fields & kind.model_fields.keys()
    JsonAllowance().admit({name: value for name, value in content.items() if name not in long_fields}, "the body")
    try:
        return kind.model_validate(content)
    except ValidationError as invalid:
        error = invalid.errors()[0]
        raise RequestError(f"{error['loc'][0] if error['loc'] else 'the body'} is not valid: {error['msg']}") from None
