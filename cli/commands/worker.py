"""`layerline worker`: lends this machine to a coordinator."""

import _thread
import logging
import os
import signal
import sys
import threading
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Option

from ...engine.backends.names import backend_name
from ...engine.errors import BackendError
from ...engine.units import parse_size
from ...proto.net.addresses import Address
from ..flags.common import (
    CacheDirFlag,
    DrainTimeoutFlag,
    StateDirFlag,
    backend_names,
    env_flag,
    parsed,
    with_flag_groups,
)
from ..flags.join import JoinFlags, default_worker_name
from ..output import start_logging

_HEALTH_PORT = 7473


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
