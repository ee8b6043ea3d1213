"""What the fleet YAML can say."""

import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PositiveInt, model_validator

from ..engine.backends.names import backend_name, members
from ..engine.files.sources import model_name
from ..engine.units import parse_size

_LAYERS = re.compile(r"(\d+)(?:\s*[-\u2013]\s*(\d+))?")


def _layer_range(value: Any) -> tuple[int, int]:
    if isinstance(value, list | tuple):
        value = "-".join(map(str, value))
    match = _LAYERS.fullmatch(str(value).strip())
    if not match or int(match[2] or match[1]) < int(match[1]):
        raise ValueError(f"{value!r} is not a range of layers: write FIRST-LAST, such as 0-23")
    return int(match[1]), int(match[2] or match[1])


BackendName = Annotated[str, BeforeValidator(lambda value: backend_name(str(value)))]
Size = Annotated[PositiveInt, BeforeValidator(lambda value: parse_size(str(value)))]
Goal = Annotated[Literal["latency", "throughput"], BeforeValidator(lambda value: str(value).lower())]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)


class PinnedStage(_Section):
    worker: str
    layers: Annotated[tuple[int, int], BeforeValidator(_layer_range)]  # both ends included


class ModelPolicy(_Section):
    source: str
    name: str = ""
    context: PositiveInt | None = None
    cache_tokens: PositiveInt | None = None
    goal: Goal = "latency"
    stages: tuple[PinnedStage, ...] = ()
    chat_template: Path | None = None  # a Jinja file, in place of the model's own
    prefix_cache: bool = True
    max_queue: PositiveInt = 128  # requests that may wait behind the running ones

    @property
    def served_name(self) -> str:
        return self.name or model_name(self.source)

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
        return self


class BackendPolicy(_Section):
    prefer: tuple[BackendName, ...] = ()
    forbid: tuple[BackendName, ...] = ()


class Match(_Section):
    name: str = "*"
    labels: dict[str, str] = Field(default_factory=dict)


class WorkerRule(BackendPolicy):
    match: Match = Match()
    backend: BackendName | None = None
    device: Annotated[int, Field(ge=0, le=255)] | None = None
    memory: Size | None = None
    threads: Annotated[int, Field(ge=1, le=4096)] | None = None


class Policy(_Section):
    version: Literal[1] = 1
    models: tuple[ModelPolicy, ...] = ()
    backends: BackendPolicy = BackendPolicy()
    workers: tuple[WorkerRule, ...] = ()

    def rule_for(self, name: str, labels: dict[str, str]) -> WorkerRule:
        """The first rule that matches, merged with what holds for the whole fleet."""
        matching = (
            rule
            for rule in self.workers
            if fnmatchcase(name.lower(), rule.match.name.lower()) and rule.match.labels.items() <= labels.items()
        )
        rule = next(matching, WorkerRule())
        merged = {"prefer": rule.prefer or self.backends.prefer, "forbid": rule.forbid + self.backends.forbid}
        return rule.model_copy(update=merged)

    @model_validator(mode="after")
    def _check(self) -> Self:
        names = [model.served_name for model in self.models]
        if repeated := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two models are called {repeated[0]}: give each a name")
        for rule in self.workers:
            if rule.backend and set(members(rule.backend)) <= set(members(*rule.forbid, *self.backends.forbid)):
                raise ValueError(f"the backend {rule.backend} is both pinned and forbidden: remove one of the two")
        return self
