"""`layerline inspect`: shows a model's shapes, weight types and memory needs."""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated, Any

from typer import Option

from ...engine.units import format_size
from ..flags.common import CacheDirFlag, JsonFlag, ModelArgument
from ..output import print_json, print_table, printable

_LAYER_NUMBER = re.compile(r"\bblk\.\d+\.")


def inspect(
    model: ModelArgument,
    tensors: Annotated[bool, Option("--tensors", help="List every tensor, not one line for all layers.")] = False,
    cache_dir: CacheDirFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a model's shapes, weight types and memory needs, without downloading its weights."""
    from ...engine.files.sources import model_name, read_header, read_projector_header
    from ...engine.files.summary import summarize, summarize_projector, why_blind

    header, skipped = read_header(model, cache_dir), list[str]()
    summary = {"name": model_name(model), **summarize(header)}
    projector = None if summary["problem"] else read_projector_header(model, cache_dir, skipped)
    summary["projector"] = projector and summarize_projector(projector)
    summary["why_blind"] = None if summary["problem"] else why_blind(header, projector, skipped)
    if as_json:
        print_json(summary)
    else:
        _print_summary(summary, tensors)


def _print_summary(summary: dict[str, Any], every_tensor: bool) -> None:
    size = f"{summary['parameters'] / 1e6:,.0f}M parameters, {format_size(summary['bytes'])}"
    print(printable(f"{summary['name']}: {summary['architecture']}, {size}"))
    if summary["purpose"]:
        print(f"It is for {summary['purpose']}.")
    if summary["why_blind"]:
        print(printable(f"It cannot read images: {summary['why_blind']}."))
    elif projector := summary["projector"]:
        print(f"It reads images, with an mmproj file: {projector['type']}, {format_size(projector['bytes'])}.")
    _section("Settings", _settings(summary))
    types = summary["types"].items()
    _section("Weight types", [(name, f"{use['tensors']} tensors", format_size(use["bytes"])) for name, use in types])
    _section("Tensors", _tensor_rows(summary["tensors"], every_tensor))
    if memory := summary["memory"]:
        parts = [(name.replace("_", " "), format_size(size)) for name, size in memory.items() if name != "totals"]
        totals = [(f"in all, context {total['context']}", format_size(total["bytes"])) for total in memory["totals"]]
        _section("Memory", parts + totals)
    if summary["problem"]:
        print(printable(f"\nIt cannot be run: {summary['problem']}"))


def _section(title: str, rows: Sequence[Sequence[str]]) -> None:
    if rows:
        print(f"\n{title}")
        print_table(rows, indent="  ")


def _settings(summary: dict[str, Any]) -> list[tuple[str, str]]:
    prefix = summary["architecture"] + "."
    return [
        (key.removeprefix(prefix), f"{value:.7g}" if isinstance(value, float) else str(value))
        for key, value in summary["metadata"].items()
        if key.startswith(prefix) or key in ("tokenizer.ggml.model", "tokenizer.ggml.pre")
    ]


def _tensor_rows(tensors: list[dict[str, Any]], every_tensor: bool) -> list[tuple[str, ...]]:
    groups = defaultdict(list)
    for tensor in tensors:
        name = tensor["name"] if every_tensor else _LAYER_NUMBER.sub("blk.*.", tensor["name"])
        groups[name, " x ".join(map(str, tensor["shape"]))].append(tensor)
    return [
        (*group, ", ".join(sorted({one["type"] for one in members})), format_size(sum(one["bytes"] for one in members)))
        for group, members in groups.items()
    ]
