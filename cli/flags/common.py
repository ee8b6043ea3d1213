"""Arguments and flags that several commands share."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property, wraps
from itertools import chain
from pathlib import Path
from typing import Annotated, Any, TypeVar

from typer import Argument, Option

from ...engine.backends.names import BACKEND_NAMES
from ...engine.errors import LayerlineError
from ...engine.requests.json_input import parse_json
from ...engine.requests.request import Options, Sampling, request_of

T = TypeVar("T")

ModelArgument = Annotated[str, Argument(help="A GGUF file, a Hugging Face model folder, or owner/repo[:QUANT].")]
PromptArgument = Annotated[str | None, Argument(help="Without it, read standard input, or chat on a terminal.")]
CoordinatorFlag = Annotated[str, Option(metavar="HOST:PORT", envvar="LAYERLINE_COORDINATOR")]
ServedModelFlag = Annotated[str, Option(help="Which model, if the coordinator serves several.")]
ConfigFlag = Annotated[Path | None, Option(envvar="LAYERLINE_CONFIG", help="The fleet YAML.")]
ContextFlag = Annotated[
    int | None, Option(min=2, envvar="LAYERLINE_CONTEXT", help="Tokens in one request. Default: the most that fit.")
]
ChatTemplateFlag = Annotated[
    Path | None, Option(envvar="LAYERLINE_CHAT_TEMPLATE", help="A Jinja file, in place of the model's own template.")
]
CacheDirFlag = Annotated[Path | None, Option(envvar="LAYERLINE_CACHE_DIR", help="Default: ~/.cache/layerline.")]
StateDirFlag = Annotated[
    Path | None, Option(envvar="LAYERLINE_STATE_DIR", help="For keys and tokens. Default: ~/.local/state/layerline.")
]
JsonFlag = Annotated[bool, Option("--json", help="Print one JSON object.")]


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
    raw: Annotated[bool, Option("--raw", help="Continue the prompt as it is, with no chat template.")] = False
    grammar: Annotated[str | None, Option(help="Hold the answer to a GBNF grammar: a file, or the text.")] = None
    json_schema: Annotated[str | None, Option(help="Hold the answer to a JSON schema: a file, or the text.")] = None
    think: Annotated[bool | None, Option(help="Switch a model's thinking on or off.")] = None
    json: JsonFlag = False

    def __post_init__(self) -> None:
        if self.raw and (self.system is not None or self.think is not None):
            flag = "--think" if self.system is None else "--system"
            raise LayerlineError(f"--raw uses no chat template, so {flag} has no place: leave one of them out")
        request_of("", self.sampling(), self.options)  # bad values are refused before a model is loaded

    @cached_property
    def options(self) -> Options:
        grammar = _file_or_text("--grammar", self.grammar, "::=")
        schema = _file_or_text("--json-schema", self.json_schema, "{")
        return Options(
            system=self.system,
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


def backend_names() -> tuple[str, ...]:
    """For shell completion."""
    return BACKEND_NAMES


def env_flag(name: str, help: str, *spellings: str, **settings: Any) -> Any:
    return Option(*spellings, envvar=f"LAYERLINE_{name}", help=help, **settings)


@dataclass(frozen=True)
class CacheFlags:
    """Each is a key of a model in the fleet YAML, and outranks it."""

    kv_quant: Annotated[str | None, Option(help="Compress the cache: q8_0, q4_0, turbo:2, turbo:3 or turbo:4.")] = None
    attention: Annotated[str | None, Option(help="sinks:64,4096 streams without end, in fixed memory.")] = None
    expert_cache: Annotated[
        str | None, Option(metavar="SIZE", help="Of experts in each stage; the rest stay on disk.")
    ] = None
    lora: Annotated[list[str] | None, Option(metavar="PATH[:SCALE]", help="A GGUF adapter, or a PEFT folder.")] = None


@dataclass(frozen=True)
class FeatureFlags(CacheFlags):
    kv_offload: Annotated[str | None, Option(metavar="SIZE", help="Host memory in each stage, for cached pages.")] = (
        None
    )
    draft: Annotated[str | None, Option(metavar="ngram|MODEL", help="Guess several tokens for each lap.")] = None
    draft_backend: Annotated[str | None, Option(help="For a draft model. Default: the best.")] = None


def with_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """A parameter whose type is a dataclass becomes a flag for each of its fields."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: one.annotation for name, one in own.items() if is_dataclass(one.annotation)}
    members = {name: inspect.signature(group).parameters for name, group in groups.items()}
    flat = [*(one for name, one in own.items() if name not in groups), *chain(*(m.values() for m in members.values()))]
    parameters = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in flat]

    @wraps(command)
    def wrapper(**arguments: Any) -> None:
        for name, group in groups.items():
            arguments[name] = group(**{field: arguments.pop(field) for field in members[name]})
        command(**arguments)

    vars(wrapper)["__signature__"] = inspect.Signature(parameters)
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _file_or_text(flag: str, value: str | None, sign_of_text: str) -> str | None:
    if value is None or sign_of_text in value:
        return value
    try:
        return Path(value).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError):
        raise LayerlineError(f"{flag}: cannot read {value[:200]!r}: give a UTF-8 file, or the text itself") from None


def parsed(flag: str, parse: Callable[[str], T], text: str) -> T:
    try:
        return parse(text)
    except ValueError as error:
        raise LayerlineError(f"{flag}: {error}") from None
