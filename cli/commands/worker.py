"""The long-running commands: coordinator and worker."""

import _thread
import gc
import importlib
import logging
import os
import signal
import sys
import threading
from contextlib import AsyncExitStack, ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Annotated

from typer import Option

from ...engine.backends.names import backend_name
from ...engine.errors import BackendError, LayerlineError
from ...engine.units import parse_size
from ...proto.net.addresses import DEFAULT_COORDINATOR, Address, check_free, own_hosts
from ..flags.common import (
    CacheDirFlag,
    ChatTemplateFlag,
    ConfigFlag,
    ContextFlag,
    StateDirFlag,
    backend_names,
    env_flag,
    parsed,
    with_flag_groups,
)
from ..flags.join import JoinFlags, default_worker_name
from ..flags.security import SecurityFlags
from ..output import progress_bars, start_logging

_HEALTH_PORT = 7473

DrainTimeoutFlag = Annotated[
    float, env_flag("DRAIN_TIMEOUT", "The most seconds to go on after SIGTERM.", min=0, max=1e6)
]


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
    from ...coordinator.config.schema import ModelPolicy
    from ...coordinator.config.watch import PolicyWatcher, content_of, open_models
    from ...coordinator.opening import open_model
    from ...coordinator.server import finish_requests, serving
    from ...engine.loaded_model import StoredModel
    from ...proto.net.discovery import announcing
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

    def open_ready(entry: ModelPolicy) -> StoredModel:
        with progress_bars() as progress:
            stored = open_model(entry, cache_dir, progress)
        stored.use_template(entry.chat_template)
        return stored

    if http_address:
        importlib.import_module("...coordinator.http.server", __package__)
    gc.freeze()  # each full collection would stall the loop to walk these modules; models must stay collectable
    cluster = Cluster(policy, open_models(policy.models, open_ready), silence=silence)
    start_logging(logging.INFO)

    async def serve() -> None:
        stopping = asyncio.Event()
        with suppress(NotImplementedError):  # on Windows
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
        async with AsyncExitStack() as servers:
            bound = await servers.enter_async_context(serving(cluster, address, control_port, access))
            if http_address:
                from ...coordinator.http.server import serving_http

                await servers.enter_async_context(serving_http(cluster, http_address, access, bound, cache_dir))
            if announce:
                servers.enter_context(announcing(bound, access.keyring.authority.pin))
            if security.write_token:
                servers.callback(asyncio.create_task(security.keep_token_written(access)).cancel)
            security.print_commands(access, bound, announce)
            watcher = PolicyWatcher(cluster, config, load_policy, open_ready, first_content)
            servers.callback(asyncio.create_task(watcher.run()).cancel)
            await stopping.wait()
            stopping.clear()
            endings = [asyncio.create_task(finish_requests(cluster)), asyncio.create_task(stopping.wait())]
            await asyncio.wait(endings, timeout=drain_timeout, return_when=asyncio.FIRST_COMPLETED)

    asyncio.run(serve())


@with_flag_groups
def worker(
    joining: JoinFlags,
    name: Annotated[str | None, env_flag("NAME", "Default: the host's name, and a number if that is taken.")] = None,
    label: Annotated[list[str] | None, env_flag("LABEL", "For the policy to match.", metavar="KEY=VALUE")] = None,
    backend: Annotated[
        str | None, env_flag("BACKEND", "A pin: cuda, cpu, avx2... Default: the best.", autocompletion=backend_names)
    ] = None,
    device: Annotated[int | None, env_flag("DEVICE", "Which GPU. Default: all.", min=0)] = None,
    memory: Annotated[str | None, env_flag("MEMORY", "The most to use, such as 8GiB.", metavar="SIZE")] = None,
    threads: Annotated[int | None, env_flag("THREADS", "Default: one per core.", min=1, max=4096)] = None,
    gpu_layers: Annotated[
        int | None, env_flag("GPU_LAYERS", "The rest run on the CPU. Default: what fits.", min=0)
    ] = None,
    listen: Annotated[
        str | None, env_flag("LISTEN", "For other workers. Default: any port.", metavar="HOST:PORT")
    ] = None,
    advertise: Annotated[str | None, env_flag("ADVERTISE", "Where others reach this one.", metavar="HOST:PORT")] = None,
    cache_dir: CacheDirFlag = None,
    cache_size: Annotated[str, env_flag("CACHE_SIZE", "The most weights to keep on disk.", metavar="SIZE")] = "100GiB",
    local_copy: Annotated[list[Path] | None, env_flag("LOCAL_COPY", "A GGUF file to read if it matches.")] = None,
    mmap: Annotated[bool, env_flag("MMAP", "Map a local copy's weights, or read them.")] = True,
    wait: Annotated[float, env_flag("WAIT", "Seconds to wait for the coordinator at first.", min=0)] = 30,
    drain_timeout: DrainTimeoutFlag = 60,
    health: Annotated[str | None, env_flag("HEALTH", "Answer health checks here.", metavar="HOST:PORT")] = None,
    state_dir: StateDirFlag = None,
    supervised: Annotated[bool, Option("--supervised", hidden=True)] = False,
    ends_with_input: Annotated[bool, Option("--ends-with-input", hidden=True)] = False,
) -> None:
    """Lend this machine to a coordinator."""
    if supervised or ends_with_input:
        threading.Thread(target=_exit_with_parent, args=[_take_input()], daemon=True).start()
    from ...engine.files.sources import default_cache_dir
    from ...proto.auth.private_files import default_state_dir
    from ...worker.agent import Worker
    from ...worker.settings import WorkerSettings

    start_logging(logging.WARNING if supervised else logging.INFO)
    if supervised:  # its failures reach the parent through the coordinator
        logging.getLogger("layerline.worker.execution.runner").setLevel(logging.CRITICAL)
    settings = WorkerSettings(
        coordinator=joining.address(),
        name=name or default_worker_name(),
        may_rename=name is None,
        labels=dict(parsed("--label", _label, text) for text in label or ()),
        backend=parsed("--backend", backend_name, backend) if backend else None,
        device=device,
        memory=parsed("--memory", parse_size, memory) if memory else None,
        threads=threads,
        gpu_layers=gpu_layers,
        cache_size=parsed("--cache-size", parse_size, cache_size),
        maps_files=mmap,
        listen=Address.parse(listen, default_port=0) if listen else None,
        advertise=Address.parse(advertise, default_port=0) if advertise else None,
        cache_dir=cache_dir or default_cache_dir(),
        state_dir=state_dir or default_state_dir(),
        token=joining.read_token(),
        insecure=joining.insecure,
        local_copies=tuple(local_copy or ()),
        patience=wait,
    )
    agent = Worker(settings)

    def stop(*_: object) -> None:
        if not agent.leave():
            sys.exit(0)
        timer = threading.Timer(drain_timeout, _thread.interrupt_main, [signal.SIGTERM])
        timer.daemon = True
        timer.start()

    signal.signal(signal.SIGTERM, stop)
    try:
        with ExitStack() as servers:
            if health:
                from ...proto.health import serving_health

                servers.enter_context(serving_health(Address.parse(health, _HEALTH_PORT), agent.has_joined))
            agent.run()
    except BackendError:
        if supervised:  # the parent has heard the reason from the coordinator, and prints it once
            sys.exit(1)
        raise


def _check_can_announce(address: Address, has_token: bool) -> None:
    from ...proto.net.discovery import MISSING_EXTRA, can_discover

    if not (address.is_wildcard or address.host in own_hosts()):
        raise LayerlineError(f"--announce needs an IPv4 address on the LAN: add --listen 0.0.0.0:{address.port}")
    if not has_token:
        raise LayerlineError("workers find a coordinator by its token, and --insecure has none: leave one of them out")
    if not can_discover():
        raise LayerlineError(f"{MISSING_EXTRA}, or leave --announce out")


def _label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise ValueError(f"{text!r} is not a label: write KEY=VALUE")
    return key, value


def _take_input() -> int:
    """Moves standard input to a private descriptor. On Windows, a read that blocks it keeps any DLL from loading."""
    pipe = os.dup(0)
    with open(os.devnull, "rb") as nothing:
        os.dup2(nothing.fileno(), 0)
    return pipe


def _exit_with_parent(pipe: int) -> None:
    while os.read(pipe, 1024):
        pass
    os._exit(0)


COMMANDS = (coordinator, worker)
