"""The `layerline` command."""

import io
import signal
import sys
from collections.abc import Callable, Iterable
from typing import Annotated, Any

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

_COMMANDS = (
    *(serve.serve, run.run, ask.ask, chat.chat, batch.batch, coordinator.coordinator, worker.worker),
    *(load.load, unload.unload, add.add),
    *(drain.drain, resume.resume, revoke.revoke, token.token, keys.keys),
    *(requests.requests, cancel.cancel),
    *(status.status, devices.devices, doctor, health.health, plan.plan, cache.cache),
    *(models.models, pull.pull, rm.rm),
    *(inspect.inspect, convert.convert, tokenize.tokenize, perplexity.perplexity, bench, train),
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"layerline {own_version()}")
        raise typer.Exit


def _common_flags(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


def _app_with(commands: Iterable[Callable[..., Any]]) -> typer.Typer:
    made = typer.Typer(
        help="Run one GGUF language model across whatever machines you have.",
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
    )
    made.callback()(_common_flags)
    for command in commands:
        made.command()(command)
    return made


app = _app_with(_COMMANDS)
app.add_typer(ray.app, name="ray")


def main() -> None:
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that clean-up runs
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # the locale may lack characters that a model writes
    named = [command for command in _COMMANDS if [command.__name__] == sys.argv[1:2]]
    try:
        # Typer builds the flags of every command that it has, which is a large share of a short command's time.
        (_app_with(named) if named else app)(prog_name="layerline")
    except (LayerlineError, AddressError) as error:
        sys.exit(f"error: {printable(' '.join(str(error).splitlines()))}")
