"""The `layerline` command."""

import io
import os
import signal
import sys

import typer

from ..engine.errors import LayerlineError
from ..proto.addresses import AddressError
from . import administering, asking, inspecting, model_files, planning, serving
from .bench import command as benchmarking
from .output import printable

app = typer.Typer(
    help="Run one GGUF language model across whatever machines you have.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for group in (asking, serving, administering, inspecting, planning, model_files, benchmarking):
    for command in group.COMMANDS:
        app.command()(command)


def main() -> None:
    # OpenBLAS's threads would spin against our own, and nothing but the reference backend has use for them.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that clean-up runs
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may lack characters that a model writes
    try:
        app(prog_name="layerline")
    except (LayerlineError, AddressError) as error:
        sys.exit(f"error: {printable(' '.join(str(error).splitlines()))}")
