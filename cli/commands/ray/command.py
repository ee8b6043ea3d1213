"""The commands' flags."""

from importlib.util import find_spec
from typing import Annotated

from typer import Argument, Option, Typer

from ....engine.errors import LayerlineError
from ...flags.common import with_flag_groups
from ...flags.join import JoinFlags
from ...output import note, print_table

app = Typer(help="Run a worker on every node of a Ray cluster.", no_args_is_help=True, rich_markup_mode=None)

RayAddressFlag = Annotated[
    str, Option(envvar="RAY_ADDRESS", metavar="HOST:PORT", help="Ray's head. auto: the one that this machine is in.")
]


@app.command()
@with_flag_groups
def up(
    joining: JoinFlags,
    address: RayAddressFlag = "auto",
    worker_flags: Annotated[
        list[str] | None, Argument(metavar="-- FLAGS", help="For each worker: -- --memory 8GiB")
    ] = None,
) -> None:
    """Start a worker on each node that has none. Ray restarts them."""
    coordinator, token = joining.address(), joining.read_token()
    flags = [f"--coordinator={coordinator}"] * bool(coordinator) + ["--insecure"] * joining.insecure
    _require_ray()
    from .fleet import connected, start_workers

    with connected(address):
        outcomes = start_workers([*flags, *(worker_flags or ())], token)
    print_table([("NODE", "HOST", "WORKER"), *((o.node[:8], o.host, o.problem or "joined") for o in outcomes)])
    if failed := [outcome for outcome in outcomes if outcome.problem]:
        raise LayerlineError(f"{len(failed)} of {len(outcomes)} nodes have no worker: {failed[0].problem}")


@app.command()
def down(address: RayAddressFlag = "auto") -> None:
    """Stop those workers, once their open answers are complete."""
    _require_ray()
    from .fleet import connected, stop_workers

    with connected(address):
        note(f"Workers stopped: {stop_workers()}")


def _require_ray() -> None:
    spec = find_spec("ray")
    if not (spec and spec.origin):  # a mere folder of that name, such as Ray's own in /tmp, has no origin
        raise LayerlineError(
            "this needs Ray: install the version that the cluster runs, with `pip install ray==VERSION`"
        )
