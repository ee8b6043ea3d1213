"""A benchmark's results, as a table and as a file."""

import json
import math
import time
from collections import Counter
from pathlib import Path
from typing import Any

from ....coordinator.dashboard.benchmarks import results_folder
from ....engine.files.atomic import replacing
from ....engine.loaded_model import LoadedModel
from ...output import print_table

_HEADINGS = (
    *("backend", "workers", "streams", "depth", "prefill/s", "decode/s", "total/s", "GB/s", "first ms"),
    *("gap ms p50/90/99", "stages ms", "sampling", "hops", "scheduling"),
)


def print_results(results: list[dict[str, Any]]) -> None:
    print_table([_HEADINGS, *map(_cells, results)])


def weights_of(model: LoadedModel) -> dict[str, Any]:
    """Two quantizations of a model have the same name. The type is the one that holds most of the weights."""
    tensors, values = model.file.header.tensors.values(), Counter[str]()
    for tensor in tensors:
        values[tensor.format.name] += math.prod(tensor.shape)
    return {"type": values.most_common(1)[0][0], "bytes": sum(tensor.nbytes for tensor in tensors)}


def save(report: dict[str, Any], cache_dir: Path | None = None) -> Path:
    path = results_folder(cache_dir) / f"{time.time_ns()}.json"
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
