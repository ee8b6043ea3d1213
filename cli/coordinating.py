"""Runs a coordinator until it is stopped, for `coordinator` and `serve`."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence

from ..coordinator.cluster import Cluster
from ..coordinator.config.catalog import ADDED_FILE, Catalog, Listing
from ..coordinator.config.load import open_model
from ..coordinator.config.schema import ModelPolicy, Policy
from ..coordinator.reload import PolicyWatcher, content_of, open_models
from ..coordinator.security.access import Access
from ..coordinator.server import Ports, serve_until_stopped
from ..engine.errors import LayerlineError
from ..engine.loaded_model import LoadedModel
from ..proto.auth.private_files import COORDINATOR_FOLDER, default_state_dir
from ..proto.net.addresses import Address, check_free, own_hosts
from .flags.coordinator import CoordinatorFlags
from .flags.security import SecurityFlags
from .output import progress_bars, start_logging

Companion = Callable[[Cluster, Access, Address], Awaitable[None]]  # runs beside it, and gets the address that was bound


def coordinate(
    flags: CoordinatorFlags,
    security: SecurityFlags,
    http: str | None,
    load_policy: Callable[[], Policy],
    find: Callable[[], Sequence[Listing]] = list,
    companion: Companion | None = None,
) -> None:
    first_content = content_of(flags.config)
    policy, address = load_policy(), Address.parse(flags.listen)
    http_address = Address.parse(http, default_port=8080) if http else None
    for wanted in filter(None, (address, http_address)):
        check_free(wanted)  # before a download that may take long
    access = security.access(address, http_address)
    if flags.announce:
        _check_can_announce(address, access.uses_tls)
    state_dir = access.settings.state_dir or default_state_dir()
    catalog = Catalog(state_dir / COORDINATOR_FOLDER / ADDED_FILE, flags.cache_dir, find)

    def open_ready(entry: ModelPolicy) -> LoadedModel:
        with progress_bars() as progress:
            stored = open_model(entry, flags.cache_dir, progress)
        stored.use_template(entry.chat_template)
        return stored

    ports = Ports(address, flags.control_port, http_address, flags.announce)
    ports.import_front_ends()
    cluster = Cluster(policy, open_models(policy.models, open_ready), silence=flags.silence, catalog=catalog)
    start_logging(logging.INFO)

    async def when_listening(bound: Address) -> None:
        security.print_commands(access, bound, flags.announce)
        tasks = [PolicyWatcher(cluster, flags.config, load_policy, open_ready, first_content).run(), catalog.follow()]
        tasks += [security.keep_token_written(access)] if security.write_token else []
        await asyncio.gather(*tasks, *[companion(cluster, access, bound)] if companion else [])

    async def run() -> None:
        await catalog.refresh()
        if companion:
            cluster.expect_worker()
        await serve_until_stopped(cluster, ports, access, flags.cache_dir, flags.drain_timeout, when_listening)

    asyncio.run(run())


def _check_can_announce(address: Address, has_token: bool) -> None:
    from ..proto.net.discovery import MISSING_EXTRA, can_discover

    if not (address.is_wildcard or address.host in own_hosts()):
        raise LayerlineError(f"--announce needs an IPv4 address on the LAN: add --listen 0.0.0.0:{address.port}")
    if not has_token:
        raise LayerlineError("workers find a coordinator by its token, and --insecure has none: leave one of them out")
    if not can_discover():
        raise LayerlineError(f"{MISSING_EXTRA}, or leave --announce out")
