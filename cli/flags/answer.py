"""The flags that shape an answer."""

from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from ...engine.errors import LayerlineError
from ...engine.images import image_of
from ...engine.requests.json_input import parse_json
from ...engine.requests.request import Options, read_image, request_of
from ...engine.sampling.params import Sampling
from .common import JsonFlag


def _sampling_flag(help: str, name: str) -> Any:
    return Option(help=f"{help} Default: the model's own, or {getattr(Sampling, name)}.")


@dataclass(frozen=True)
class AnswerFlags:
    max_tokens: Annotated[int | None, Option(min=1, help="Default: until the model stops or the context is full.")] = (
        None
    )
    temperature: Annotated[float | None, _sampling_flag("0 always takes the likeliest token.", "temperature")] = None
    top_k: Annotated[int | None, _sampling_flag("Keep this many of the likeliest tokens; 0 keeps all.", "top_k")] = None
    top_p: Annotated[float | None, _sampling_flag("Keep the likeliest up to this total probability.", "top_p")] = None
    min_p: Annotated[float | None, _sampling_flag("Drop tokens below this share of the best one.", "min_p")] = None
    repeat_penalty: Annotated[float | None, _sampling_flag("Above 1, discourage repeats.", "repeat_penalty")] = None
    seed: Annotated[int | None, Option(help="Makes the answer repeatable.")] = None
    stop: Annotated[list[str] | None, Option(help="End the answer before this text. May be repeated.")] = None
    system: Annotated[str | None, Option(help="A system message.")] = None
    image: Annotated[
        list[str] | None, Option(metavar="FILE", help="A PNG, JPEG, WebP or GIF for the model to see. May be repeated.")
    ] = None
    raw: Annotated[bool, Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False
    grammar: Annotated[str | None, Option(help="Hold the answer to a GBNF grammar: a file, or the text.")] = None
    json_schema: Annotated[str | None, Option(help="Hold the answer to a JSON schema: a file, or the text.")] = None
    think: Annotated[bool | None, Option(help="Switch a model's thinking on or off.")] = None
    json: JsonFlag = False

    def __post_init__(self) -> None:
        if self.raw and (self.system is not None or self.think is not None or self.image):
            flag = "--image" if self.image else "--think" if self.system is None else "--system"
            raise LayerlineError(f"--raw uses no chat template, so {flag} has no place: leave one of them out")
        request_of("", self.sampling(), self.options)  # bad values are refused before a model is loaded

    @cached_property
    def options(self) -> Options:
        grammar = _file_or_text("--grammar", self.grammar, "::=")
        schema = _file_or_text("--json-schema", self.json_schema, "{")
        return Options(
            system=self.system,
            images=[_checked_image(path) for path in self.image or ()],
            raw=self.raw,
            max_tokens=self.max_tokens,
            stop=self.stop or (),
            grammar=grammar,
            json_schema=None if schema is None else parse_json(schema, "--json-schema"),
            chat_template_kwargs={} if self.think is None else {"enable_thinking": self.think},
        )

    def sampling(self) -> Sampling:
        names = {field.name for field in fields(Sampling)} & vars(self).keys()
        return Sampling.of(**{name: getattr(self, name) for name in names})


def _checked_image(path: str) -> bytes:
    return image_of({"type": "image", "data": read_image(path, "--image")}, repr(path[:200])).data


def _file_or_text(flag: str, value: str | None, sign_of_text: str) -> str | None:
    if value is None or sign_of_text in value:
        return value
    try:
        return Path(value).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError):
        raise LayerlineError(f"{flag}: cannot read {value[:200]!r}: give a UTF-8 file, or the text itself") from None
