"""`layerline coordinator`: serves models on the workers that join."""

import logging
from functools import partial
from typing import Annotated

from ...engine.errors import LayerlineError
from ...proto.net.addresses import DEFAULT_COORDINATOR, Address, check_free
from ...proto.net.interfaces import own_hosts
from ..flags.common import (
    CacheDirFlag,
    ChatTemplateFlag,
    ConfigFlag,
    ContextFlag,
    DrainTimeoutFlag,
    env_flag,
    with_flag_groups,
)
from ..flags.security import SecurityFlags
from ..output import progress_bars, start_logging


@with_flag_groups
def coordinator(
    security: SecurityFlags,
    config: ConfigFlag = None,
    model: Annotated[
        str | None, env_flag("MODEL", "A GGUF file, a Hugging Face folder, or owner/repo[:QUANT].")
    ] = None,
    listen: Annotated[str, env_flag("LISTEN", "For clients and workers.", metavar="HOST:PORT")] = DEFAULT_COORDINATOR,
    http: Annotated[str | None, env_flag("HTTP", "Serve the API and dashboard here.", metavar="HOST:PORT")] = None,
    control_port: Annotated[
        int, env_flag("CONTROL_PORT", "The workers' second port; 0 picks one.", min=0, max=65535)
    ] = 0,
    announce: Annotated[
        bool, env_flag("ANNOUNCE", "Let workers on the LAN find it with the token alone.", "--announce")
    ] = False,
    context: ContextFlag = None,
    chat_template: ChatTemplateFlag = None,
    cache_dir: CacheDirFlag = None,
    silence: Annotated[
        float, env_flag("SILENCE", "Seconds after which a silent worker counts as away.", min=0.5, max=3600)
    ] = 5,
    drain_timeout: DrainTimeoutFlag = 60,
) -> None:
    """Split models over the workers that join, and answer clients."""
    import asyncio

    from ...coordinator.cluster import Cluster
    from ...coordinator.config.load import open_model
    from ...coordinator.config.schema import ModelPolicy
    from ...coordinator.reload import PolicyWatcher, content_of, open_models
    from ...coordinator.server import Ports, serve_until_stopped
    from ...engine.loaded_model import LoadedModel
    from ..flags.policy import policy_for

    load_policy = partial(policy_for, config, model, context, chat_template)
    first_content = content_of(config)
    policy, address = load_policy(), Address.parse(listen)
    http_address = Address.parse(http, default_port=8080) if http else None
    for wanted in filter(None, (address, http_address)):
        check_free(wanted)  # before a download that may take long
    access = security.access(address, http_address)
    if announce:
        _check_can_announce(address, access.uses_tls)

    def open_ready(entry: ModelPolicy) -> LoadedModel:
        with progress_bars() as progress:
            stored = open_model(entry, cache_dir, progress)
        stored.use_template(entry.chat_template)
        return stored

    ports = Ports(address, control_port, http_address, announce)
    ports.import_front_ends()
    cluster = Cluster(policy, open_models(policy.models, open_ready), silence=silence)
    start_logging(logging.INFO)

    async def when_listening(bound: Address) -> None:
        security.print_commands(access, bound, announce)
        watcher = PolicyWatcher(cluster, config, load_policy, open_ready, first_content)
        await asyncio.gather(watcher.run(), *[security.keep_token_written(access)] if security.write_token else [])

    asyncio.run(serve_until_stopped(cluster, ports, access, cache_dir, drain_timeout, when_listening))


def _check_can_announce(address: Address, has_token: bool) -> None:
    from ...proto.net.discovery import MISSING_EXTRA, can_discover

    if not (address.is_wildcard or address.host in own_hosts()):
        raise LayerlineError(f"--announce needs an IPv4 address on the LAN: add --listen 0.0.0.0:{address.port}")
    if not has_token:
        raise LayerlineError("workers find a coordinator by its token, and --insecure has none: leave one of them out")
    if not can_discover():
        raise LayerlineError(f"{MISSING_EXTRA}, or leave --announce out")
