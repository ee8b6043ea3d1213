"""`layerline serve`: a coordinator, this machine's worker and HTTP, with every model on this machine on offer."""

from functools import partial
from typing import Annotated

from typer import Argument

from ..flags.common import env_flag, with_flag_groups
from ..flags.coordinator import CoordinatorFlags
from ..flags.security import SecurityFlags
from ..flags.worker import DeviceFlags


@with_flag_groups
def serve(
    flags: CoordinatorFlags,
    worker: DeviceFlags,
    security: SecurityFlags,
    models: Annotated[list[str] | None, Argument(help="Models to load now. The others load on demand.")] = None,
    http: Annotated[str, env_flag("HTTP", "The API and the dashboard.", metavar="HOST:PORT")] = "127.0.0.1:8080",
) -> None:
    """Serve every model on this machine, with its own devices and those of any worker that joins."""
    from ...coordinator.config.catalog import found_listings
    from ..coordinating import coordinate
    from ..flags.policy import policy_of_models
    from ..own_worker import keep_worker_running

    arguments = worker.arguments() + [f"--cache-dir={flags.cache_dir}"] * bool(flags.cache_dir)
    load_policy = partial(policy_of_models, flags.config, models or [], flags.context, flags.chat_template)
    coordinate(
        flags,
        security,
        http,
        load_policy,
        partial(found_listings, flags.cache_dir),
        partial(keep_worker_running, arguments),
    )
