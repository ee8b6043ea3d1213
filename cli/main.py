"""The `layerline` command."""

import io
import signal
import sys
from typing import Annotated

import typer

from ..engine.errors import LayerlineError
from ..proto import own_version
from ..proto.net.addresses import AddressError
from .commands import (
    add,
    ask,
    batch,
    cache,
    cancel,
    chat,
    convert,
    coordinator,
    devices,
    drain,
    health,
    inspect,
    keys,
    load,
    models,
    perplexity,
    plan,
    pull,
    requests,
    resume,
    revoke,
    rm,
    run,
    serve,
    status,
    token,
    tokenize,
    unload,
    worker,
)
from .commands.bench.command import bench
from .commands.doctor.command import doctor
from .commands.ray import command as ray
from .commands.train.command import train
from .output import printable

app = typer.Typer(
    help="Run one GGUF language model across whatever machines you have.",
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    *(serve.serve, run.run, ask.ask, chat.chat, batch.batch, coordinator.coordinator, worker.worker),
    *(load.load, unload.unload, add.add),
    *(drain.drain, resume.resume, revoke.revoke, token.token, keys.keys),
    *(requests.requests, cancel.cancel),
    *(status.status, devices.devices, doctor, health.health, plan.plan, cache.cache),
    *(models.models, pull.pull, rm.rm),
    *(inspect.inspect, convert.convert, tokenize.tokenize, perplexity.perplexity, bench, train),
):
    app.command()(command)
app.add_typer(ray.app, name="ray")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"layerline {own_version()}")
        raise typer.Exit


@app.callback()
def _common_flags(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that clean-up runs
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may lack characters that a model writes
    try:
        app(prog_name="layerline")
    except (LayerlineError, AddressError) as error:
        sys.exit(f"error: {printable(' '.join(str(error).splitlines()))}")
