"""What commands show. Answers and JSON go to standard output; everything else to standard error."""

import json
import logging
import os
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from typing import Any, TextIO

from ..engine.progress import Progress
from ..engine.units import format_size

_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Text from a model, a file or a peer must not be able to drive the terminal."""
    return _CONTROL_CHARACTERS.sub(lambda match: "" if match[0] == "\r" else "\ufffd", text)


def note(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)


def print_json(value: Any) -> None:
    print(json.dumps(value))


def print_table(rows: Sequence[Sequence[str]], file: TextIO | None = None, indent: str = "") -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        line = "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True))
        print(printable(indent + line.rstrip()), file=file)


def print_model(model: dict[str, Any], file: TextIO | None = None) -> None:
    """`model` is an entry of the status's `models`."""
    abilities = ", ".join(name for name in model["capabilities"] if name != "completion")
    context = f"context {model['context']}" if model["ready"] else ""
    left = model["expires_in_seconds"]
    stay = "pinned" * model["pinned"] if left is None else f"unloads in {timedelta(seconds=round(left))}"
    facts = "; ".join(filter(None, [context, abilities, stay, model["detail"]]))
    requests = f", {model['active_requests']} active requests" if model["active_requests"] else ""
    print(printable(f"{model['name']}: {model['state']}, {facts}{requests}"), file=file)
    stages = [
        (stage["worker"], "layers {}-{}".format(*stage["layers"]), stage["backend"], stage["device"])
        + ((f"replica {stage['replica'] + 1}",) if model["stages"][-1]["replica"] else ())
        for stage in model["stages"]
    ]
    print_table(stages, file, indent="  ")
    for stage in (stage for stage in model["stages"] if stage["on_cpu"]):
        print(printable(f"  {stage['worker']} runs on its CPU {stage['on_cpu']}"), file=file)
    print_experts_in_ram(model["stages"], file)


def print_experts_in_ram(stages: list[dict[str, Any]], file: TextIO | None = None) -> None:
    for stage in (stage for stage in stages if stage["ram_layers"]):
        layers, size = len(stage["ram_layers"]), format_size(stage["host_bytes"])
        print(printable(f"  {stage['worker']} keeps the experts of {layers} layers in RAM: {size}"), file=file)


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        moment = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        entry = {
            "time": moment,
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        return json.dumps(entry | ({"exception": self.formatException(record.exc_info)} if record.exc_info else {}))


def start_logging(level: int, with_times: bool = True) -> None:
    class Formatter(logging.Formatter):
        def formatMessage(self, record: logging.LogRecord) -> str:
            return printable(super().formatMessage(record)).replace("\n", " ")

    handler = logging.StreamHandler()
    if os.environ.get("LAYERLINE_LOG_FORMAT", "").lower() == "json":
        handler.setFormatter(_JsonFormatter())
    else:
        handler.setFormatter(
            Formatter("%(asctime)s %(message)s" if with_times and level <= logging.INFO else "%(message)s", "%H:%M:%S")
        )
    logger = logging.getLogger("layerline")
    logger.addHandler(handler)
    logger.setLevel(level)


@contextmanager
def progress_bars(counts_bytes: bool = True) -> Iterator[Progress]:
    """Nothing is shown, or imported, unless there is progress to show."""
    bars: Any = None
    tasks: dict[str, Any] = {}

    def report(what: str, done: int, total: int) -> None:
        nonlocal bars
        if bars is None:
            from rich import console, progress

            columns = progress.TextColumn("{task.description}", markup=False), progress.BarColumn()
            count = progress.DownloadColumn() if counts_bytes else progress.MofNCompleteColumn()
            bars = progress.Progress(*columns, count, console=console.Console(stderr=True))
            bars.start()
        if what not in tasks:
            tasks[what] = bars.add_task(what)
        bars.update(tasks[what], completed=done, total=total)

    try:
        yield report
    finally:
        if bars is not None:
            bars.stop()
