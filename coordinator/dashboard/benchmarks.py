"""Reads the results that `layerline bench --save` keeps, as rows that can be compared."""

import json
from pathlib import Path, PureWindowsPath
from typing import Annotated, Any

from pydantic import AwareDatetime, BaseModel, Field, ValidationError

from ...engine.files.sources import default_cache_dir
from ...engine.units import format_size

FORMAT_VERSION = 1

_MOST_FILES = 1000
_MOST_FILE_BYTES = 4 << 20

Json = dict[str, Any]
Figure = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Count = Annotated[int, Field(ge=0, lt=2**53)]


class _Percentiles(BaseModel):
    p50: Figure
    p99: Figure


class _Stage(BaseModel):
    backend: str
    device: str


class _Result(BaseModel):
    workers: Count
    streams: Count
    depth: Count
    prefill_tokens_per_s: Figure
    decode_tokens_per_s: Figure
    total_tokens_per_s: Figure
    decode_gb_per_s: Figure
    first_token_ms: _Percentiles
    between_tokens_ms: _Percentiles
    stages: Annotated[list[_Stage], Field(min_length=1)]


class _Adapter(BaseModel):
    path: str


class _Settings(BaseModel):
    """A file may leave out what is at its default."""

    kv_quant: str = "f16"
    attention: str = "full"
    kv_offload: Count = 0
    expert_cache: Count = 0
    lora: list[_Adapter] = []
    context: Count | None = None
    cache_tokens: Count | None = None
    goal: str = ""
    prefix_cache: bool = True
    draft: str = ""
    threads: Count | None = None
    tokens: Count
    temperature: float
    repeat_penalty: float

    def cache(self) -> str:
        sizes = {"offload": self.kv_offload, "experts": self.expert_cache}
        parts = [self.kv_quant, *[self.attention] * (self.attention != "full")]
        return ", ".join(parts + [f"{name} {format_size(size)}" for name, size in sizes.items() if size])

    def others(self) -> str:
        """No path is shown: whoever has an API key need not know this machine's folders."""
        parts = {
            f"threads {self.threads}": self.threads,
            f"draft {PureWindowsPath(self.draft).name}": self.draft,
            **{f"adapter {PureWindowsPath(adapter.path).name}": True for adapter in self.lora[:1]},  # the one measured
            f"context {self.context}": self.context,
            f"a cache of {self.cache_tokens} tokens": self.cache_tokens,
            f"goal {self.goal}": self.goal,
            "no prefix cache": not self.prefix_cache,
            f"temperature {self.temperature:g}": True,
            f"repeat penalty {self.repeat_penalty:g}": self.repeat_penalty != 1,
        }
        return ", ".join(text for text, applies in parts.items() if applies)


class _Weights(BaseModel):
    type: str
    bytes: Count


class _Report(BaseModel):
    model: str
    weights: _Weights | None = None
    host: str = "unknown"
    time: AwareDatetime
    settings: _Settings
    results: list[_Result]


class _UnreadableError(Exception):
    pass


def results_folder(cache_dir: Path | None = None) -> Path:
    return (cache_dir or default_cache_dir()) / "benchmarks"


def saved_results(folder: Path) -> Json:
    """The newest first. A file that cannot be read is named, and hides no others."""
    rows, skipped = [], []
    paths = sorted(folder.glob("*.json"), reverse=True)
    for path in paths[:_MOST_FILES]:
        try:
            report = _read(path)
        except _UnreadableError as error:
            skipped.append({"file": path.name, "problem": str(error)})
        else:
            rows += [_row(report, result) for result in report.results]
    if older := paths[_MOST_FILES:]:
        problem = f"only {_MOST_FILES} files are read: delete those that you no longer need"
        skipped.append({"file": f"{len(older)} more", "problem": problem})
    return {"rows": sorted(rows, key=lambda row: -row["time"]), "skipped": skipped}


def _read(path: Path) -> _Report:
    try:
        if not path.is_file() or path.stat().st_size > _MOST_FILE_BYTES:
            raise _UnreadableError("it is not a file of results: move it away")
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise _UnreadableError(f"it cannot be read ({error.strerror}): check its permissions") from None
    except (ValueError, RecursionError):
        raise _UnreadableError("it is not JSON: delete it, and run the benchmark again") from None
    version = content.get("version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise _UnreadableError("`layerline bench` did not write it: move it away")
    if version > FORMAT_VERSION:
        raise _UnreadableError(f"its format is version {version}, which is newer than this program: upgrade Layerline")
    try:
        return _Report.model_validate(content)
    except ValidationError as error:
        place = ".".join(map(str, error.errors()[0]["loc"]))
        raise _UnreadableError(f"{place} is missing or wrong: delete it, and run the benchmark again") from None


def _row(report: _Report, result: _Result) -> Json:
    weights = report.weights
    return {
        "time": report.time.timestamp(),
        "model": f"{report.model} ({weights.type}, {format_size(weights.bytes)})" if weights else report.model,
        "host": report.host,
        "backend": " + ".join(dict.fromkeys(stage.backend for stage in result.stages)),
        "device": " + ".join(dict.fromkeys(stage.device for stage in result.stages)),
        "cache": report.settings.cache(),
        "tokens": report.settings.tokens,
        "others": report.settings.others(),
        **result.model_dump(exclude={"stages", "first_token_ms", "between_tokens_ms"}),
        "first_token_ms": result.first_token_ms.p50,
        "between_tokens_ms": result.between_tokens_ms.p50,
        "between_tokens_p99_ms": result.between_tokens_ms.p99,
    }
