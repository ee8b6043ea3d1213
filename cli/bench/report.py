"""A benchmark's results, as a table and as a file."""

import json
import time
from pathlib import Path
from typing import Any

from ...engine.files.writing import replacing
from ..output import print_table

FORMAT_VERSION = 1

_HEADINGS = (
    *("backend", "workers", "streams", "depth", "prefill/s", "decode/s", "total/s", "GB/s", "first ms"),
    *("gap ms p50/90/99", "stages ms", "sampling", "hops", "scheduling"),
)


def print_results(results: list[dict[str, Any]]) -> None:
    print_table([_HEADINGS, *map(_cells, results)])


def save(report: dict[str, Any], cache_dir: Path) -> Path:
    path = cache_dir / "benchmarks" / f"{time.time_ns()}.json"
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(report))
    return path


def _cells(result: dict[str, Any]) -> list[str]:
    parts = result["token_ms"]
    return [
        *(str(result[key]) for key in ("backend", "workers", "streams", "depth")),
        *(_short(result[f"{rate}_tokens_per_s"]) for rate in ("prefill", "decode", "total")),
        _short(result["decode_gb_per_s"]),
        _short(result["first_token_ms"]["p50"]),
        "/".join(map(_short, result["between_tokens_ms"].values())),
        "+".join(map(_short, parts["stages"])),
        *(_short(parts[key]) for key in ("sampling", "hops", "scheduling")),
    ]


def _short(value: float) -> str:
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"
