"""What the fleet YAML can say."""

import hashlib
import re
from collections.abc import Mapping
from dataclasses import asdict
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    NonNegativeInt,
    PlainSerializer,
    PositiveInt,
    SerializationInfo,
    model_validator,
)

from ...engine.backends.names import BACKEND_NAMES, backend_name, members
from ...engine.errors import ModelError, RequestError
from ...engine.features import AUTO, DRAFT_WORDS, MAX_IMAGE_TOKENS, NO_DRAFT, NO_PROJECTOR, Features, Lora
from ...engine.files.sources import model_name
from ...engine.kv_cache.quantization import CODECS, codec_name
from ...engine.kv_cache.streaming import Sinks
from ...engine.sampling.params import Sampling
from ...engine.units import parse_duration, parse_size

_BIT_RATE = re.compile(r"(\d+(?:\.\d+)?)\s*([kmgKMG])(?:b/s|bps|[bB]it(?:/s)?|bE)")
_LAYERS = re.compile(r"(\d+)(?:\s*[-\u2013]\s*(\d+))?")


def plain_key(key: Any) -> str:
    return str(key).strip().lower().replace("-", "_")


def _label_value(value: Any) -> str:
    """YAML reads yes, on and true as one thing, and a worker's --label is text."""
    text = str(value).lower()
    return "true" if text in ("yes", "on") else "false" if text in ("no", "off") else text


def _layer_range(value: Any) -> tuple[int, int]:
    if isinstance(value, list | tuple):
        value = "-".join(map(str, value))
    match = _LAYERS.fullmatch(str(value).strip())
    if not match or int(match[2] or match[1]) < int(match[1]):
        raise ValueError(f"{value!r} is not a range of layers: write FIRST-LAST, such as 0-23")
    return int(match[1]), int(match[2] or match[1])


def _link_rate(value: Any) -> int:
    """Bytes a second. Networks are sold in bits, and in powers of ten."""
    if match := _BIT_RATE.fullmatch(str(value).strip()):
        return int(float(match[1]) * 1000 ** ("kmg".index(match[2].lower()) + 1) / 8)
    if not str(value).endswith("B/s"):
        raise ValueError(f"{value!r} is not a link's speed: write one such as 1Gbit/s, 300Mbps or 40MB/s")
    return parse_size(str(value).removesuffix("/s"))


def _dump_size(size: int, info: SerializationInfo) -> int | str:
    """A bare number is refused as a size, so one that will be read again needs its unit."""
    return f"{size} B" if info.round_trip else size


BackendName = Annotated[str, BeforeValidator(lambda value: backend_name(str(value)), Literal[*BACKEND_NAMES])]  # pyright: ignore[reportInvalidTypeForm]
Size = Annotated[PositiveInt, BeforeValidator(lambda value: parse_size(str(value)), str), PlainSerializer(_dump_size)]
Duration = Annotated[float, BeforeValidator(parse_duration, str | float)]
Rate = Annotated[PositiveInt, BeforeValidator(lambda value: parse_size(str(value).removesuffix("/s")), str)]
LinkRate = Annotated[PositiveInt, BeforeValidator(_link_rate, str)]
Labels = dict[Annotated[str, BeforeValidator(plain_key)], Annotated[str, BeforeValidator(_label_value)]]
Side = Annotated[Literal["cpu", "gpu"], BeforeValidator(lambda value: str(value).lower())]
Count = Annotated[int, Field(ge=2, le=2**30)]
Goal = Annotated[Literal["latency", "throughput"], BeforeValidator(lambda value: str(value).lower())]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _tidy(cls, given: Any) -> Any:
        """Keys may be in any case, a key with no value counts as absent, and a lone name as a list of one."""
        if not isinstance(given, dict):
            return given
        tidy = {plain_key(key): value for key, value in given.items()}
        lists = {key: [tidy[key]] for key in ("prefer", "forbid", "aliases") if isinstance(tidy.get(key), str)}
        if "source" in cls.model_fields and tidy.get("workers", ...) is None:
            tidy["workers"] = {}  # which is refused: a model's would allow every worker
        return {key: value for key, value in (tidy | lists).items() if value is not None or key not in cls.model_fields}


class PinnedStage(_Section):
    worker: str
    layers: Annotated[tuple[int, int], BeforeValidator(_layer_range, str | int)]  # both ends included


class Adapter(_Section):
    path: Path  # a GGUF adapter, or a PEFT folder
    scale: Annotated[float, Field(allow_inf_nan=False)] = 1.0
    name: str = ""  # by which requests choose it; by default the file's


def _adapters(value: Any) -> Any:
    entries = value if isinstance(value, list | tuple) else [value]
    return [asdict(Lora.parse(entry)) if isinstance(entry, str) else entry for entry in entries]


def _attention(value: Any) -> str:
    sinks = Sinks.parse(str(value))
    return f"sinks:{sinks.tokens},{sinks.window}" if sinks else "full"


def _draft(value: Any) -> str:
    """YAML reads no and off as false, and yes and on as true."""
    word = AUTO if value is True else str(value or NO_DRAFT).strip().lower()
    return word if word in DRAFT_WORDS else str(value)


def _projector(value: Any) -> str:
    """YAML reads no and off as false."""
    if value is True:
        return ""
    return NO_PROJECTOR if value is False or str(value).strip().lower() == NO_PROJECTOR else str(value)


class Match(_Section):
    name: str = "*"
    labels: Labels = Field(default_factory=dict)

    def fits(self, name: str, labels: Mapping[str, str]) -> bool:
        given = {plain_key(key): _label_value(value) for key, value in labels.items()}
        return fnmatchcase(name.lower(), self.name.lower()) and self.labels.items() <= given.items()

    def __str__(self) -> str:
        return ", ".join(
            [f"name {self.name}"] * (self.name != "*" or not self.labels) + [*map("=".join, self.labels.items())]
        )


def _matches(value: Any) -> Any:
    return list(map(_match, value if isinstance(value, list | tuple) else [value]))


def _match(given: Any) -> Any:
    """Also a bare name, KEY=VALUE, bare labels, or a worker rule's `match: ...`. An empty one would allow all."""
    if isinstance(given, str | int):
        key, equals, value = str(given).partition("=")
        return {"labels": {key: value}} if equals else {"name": given}
    if not isinstance(given, dict):
        return given
    keys = set(map(plain_key, given))
    if keys == {"match"}:
        return _match(*given.values())
    if all(value in (None, {}) for value in given.values()):
        raise ValueError("it names no worker: give a name or labels, or leave it out")
    return given if keys & {"name", "labels"} else {"labels": given}


class Defaults(_Section):
    """For what a request leaves out."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = None
    repeat_window: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    max_tokens: Annotated[int, Field(ge=1, le=2**30)] | None = None
    system: str = ""  # for a chat that has no system message
    chat_template_kwargs: dict[str, JsonValue] = Field(default_factory=dict)

    @property
    def sampling(self) -> dict[str, Any]:
        return self.model_dump(exclude={"max_tokens", "system", "chat_template_kwargs"}, exclude_none=True)

    @model_validator(mode="after")
    def _check(self) -> Self:
        try:
            Sampling(**self.sampling)
        except RequestError as error:
            raise ValueError(str(error)) from None
        return self


class ModelPolicy(_Section):
    source: str
    name: str = ""
    aliases: tuple[str, ...] = ()  # other names that requests may use, with * and ? as wildcards
    context: Count | None = None
    cache_tokens: Count | None = None
    goal: Goal = "latency"
    stages: tuple[PinnedStage, ...] = ()
    workers: Annotated[
        tuple[Match, ...], BeforeValidator(_matches, list[Match | str] | Match | str), Field(min_length=1)
    ] = (Match(),)
    preload: bool = True  # load it before any request, if there is room
    keep_alive: Duration | None = None  # unload it after so long unused. If endless, it never makes room for another
    defaults: Defaults = Defaults()
    chat_template: Path | None = None  # a Jinja file, in place of the model's own
    prefix_cache: bool = True
    recovery_wait: Annotated[float, Field(ge=0, le=86400)] = 120  # seconds that requests wait for workers to return
    stall_timeout: Annotated[float, Field(gt=0, le=86400)] = 300  # seconds that a step or a load may show no progress
    max_running: Annotated[int, Field(ge=1, le=4096)] | None = None  # requests at once; by default, from memory
    max_queue: NonNegativeInt = 128  # requests that may wait behind the running ones
    kv_quant: Annotated[str, BeforeValidator(lambda value: codec_name(str(value)), Literal[*CODECS])] = "f16"  # pyright: ignore[reportInvalidTypeForm]
    attention: Annotated[str, BeforeValidator(_attention)] = "full"
    kv_offload: Size | None = None  # host memory for each stage
    expert_cache: Size | None = None  # in each stage
    lora: Annotated[tuple[Adapter, ...], BeforeValidator(_adapters, list[Adapter | str] | Adapter | str)] = ()
    draft: Annotated[str, BeforeValidator(_draft, str | bool)] = AUTO  # auto, none, ngram, or a model
    draft_backend: BackendName | None = None
    mmproj: Annotated[str, BeforeValidator(_projector, str | bool)] = ""  # the image encoder's file, or none
    image_tokens: Annotated[int, Field(ge=1, le=MAX_IMAGE_TOKENS)] | None = None  # the most that one image takes

    @property
    def features(self) -> Features:
        return Features(
            kv_quant=self.kv_quant,
            attention=self.attention,
            kv_offload=self.kv_offload or 0,
            expert_cache=self.expert_cache or 0,
            lora=tuple(Lora(adapter.path, adapter.scale, adapter.name) for adapter in self.lora),
            draft=self.draft,
            draft_backend=self.draft_backend,
            mmproj=self.mmproj,
            image_tokens=self.image_tokens or 0,
        )

    @property
    def served_name(self) -> str:
        return self.name or model_name(self.source)

    def may_use(self, worker: str, labels: Mapping[str, str]) -> bool:
        return any(match.fits(worker, labels) for match in self.workers)

    def has_alias(self, name: str) -> bool:
        """An alias may also be spelt out, as Claude Code's `opus[1m]` is."""
        return any(name == alias or fnmatchcase(name.lower(), alias.lower()) for alias in self.aliases)

    @model_validator(mode="after")
    def _check(self) -> Self:
        expected = 0
        for stage in self.stages:
            first, last = stage.layers
            if first != expected:
                problem = "overlap" if first < expected else "leave a gap"
                raise ValueError(
                    f"the stages {problem} at layer {min(first, expected)}: start {stage.worker} at {expected}"
                )
            expected = last + 1
        if self.context and self.cache_tokens and self.cache_tokens < self.context:
            raise ValueError("cache_tokens is less than context: raise it, or lower the context")
        try:
            sinks = self.features.sinks
        except ModelError as error:
            raise ValueError(str(error)) from None
        if sinks and self.context:
            raise ValueError("with sinks a request has no limit on its length: leave the context out")
        if sinks and (self.cache_tokens or sinks.cache_tokens) < sinks.cache_tokens:
            raise ValueError(f"these sinks take {sinks.cache_tokens} tokens of cache: raise cache_tokens to that")
        if self.kv_offload and not self.prefix_cache:
            raise ValueError("kv_offload extends the prefix cache, which is off: leave one of the two out")
        if self.draft_backend and self.draft in DRAFT_WORDS:
            raise ValueError("draft_backend is for a draft model: name one as the draft")
        return self


class BackendPolicy(_Section):
    prefer: tuple[BackendName, ...] = ()
    forbid: tuple[BackendName, ...] = ()


class WorkerRule(BackendPolicy):
    match: Match = Match()
    backend: BackendName | None = None
    device: Annotated[int, Field(ge=0, le=255)] | None = None
    memory: Size | None = None
    threads: Annotated[int, Field(ge=1, le=4096)] | None = None
    gpu_layers: Annotated[int, Field(ge=0, le=100_000)] | None = None
    overrides: dict[str, Side] = Field(default_factory=dict)  # tensor name pattern -> where it lives

    def settings(self) -> dict[str, Any]:
        return self.model_dump(exclude={"match"})

    def identity(self) -> str:
        return hashlib.sha256(repr(self.settings()).encode()).hexdigest()[:16]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.overrides and self.gpu_layers is not None:
            raise ValueError("gpu_layers and overrides both divide a worker's layers: keep one of the two")
        return self


class DescribedWorker(_Section):
    """For `layerline plan` only."""

    name: str
    memory: Size
    backend: BackendName = "cpu"
    speed: Rate | None = None
    gpus: Annotated[int, Field(ge=1, le=64)] = 1  # alike, each with `memory`
    host_memory: Size | None = None
    latency_ms: Annotated[float, Field(ge=0, le=10_000)] = 0.5
    link_speed: LinkRate | None = None
    labels: Labels = Field(default_factory=dict)


class Policy(_Section):
    version: Literal[1] = 1
    models: tuple[ModelPolicy, ...] = ()
    backends: BackendPolicy = BackendPolicy()
    workers: tuple[WorkerRule, ...] = ()
    fleet: tuple[DescribedWorker, ...] = ()

    @property
    def served_names(self) -> list[str]:
        return [served.served_name for model in self.models for served in (model, *model.features.lora)]

    def rule_for(self, name: str, labels: dict[str, str]) -> WorkerRule:
        """The first rule that matches, merged with what holds for the whole fleet."""
        rule = next((rule for rule in self.workers if rule.match.fits(name, labels)), WorkerRule())
        merged = {"prefer": rule.prefer or self.backends.prefer, "forbid": rule.forbid + self.backends.forbid}
        return rule.model_copy(update=merged)

    @model_validator(mode="after")
    def _check(self) -> Self:
        names = self.served_names
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two models are called {repeated[0]}: give each a name")
        for rule in self.workers:
            if rule.backend and set(members(rule.backend)) <= set(members(*rule.forbid, *self.backends.forbid)):
                raise ValueError(f"the backend {rule.backend} is both pinned and forbidden: remove one of the two")
        return self
