"""A cluster on this machine: a coordinator on a thread of this process, and a process per worker."""

import asyncio
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, ExitStack, contextmanager
from typing import Any

from ..client import Client
from ..coordinator.cluster import Cluster
from ..coordinator.config.schema import Policy
from ..coordinator.server import serving
from ..engine.backends.names import backend_name
from ..engine.errors import LayerlineError
from ..engine.loaded_model import LoadedModel
from ..proto.net.addresses import Address
from .conversation import wait_until_ready
from .flags.common import parsed

_POLL_SECONDS = 0.02

# For Popen: Ctrl-C at the terminal must not reach the child. Each system ignores the other's setting.
OWN_PROCESS_GROUP: dict[str, Any] = {
    "start_new_session": True,
    "creationflags": getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
}


@contextmanager
def local_cluster(
    policy: Policy, model: LoadedModel, workers: Mapping[str, str | None], flags: Mapping[str, object]
) -> Iterator[Client]:
    """Yields once the policy's one model is ready. `workers` maps each name to its backend, or None for the best."""
    # Nobody restarts these workers, but Ctrl-Z may pause us.
    entry = policy.models[0].model_copy(update={"recovery_wait": 2})
    policy = policy.model_copy(update={"models": (entry,)})
    with _started(Cluster(policy, [model], exact_workers=len(workers)), model, workers, flags) as (
        _,
        client,
        all_alive,
    ):
        model.use_template(entry.chat_template)  # while the workers start
        wait_until_ready(client, "", all_alive)
        yield client


@contextmanager
def idle_cluster(model: LoadedModel, workers: Mapping[str, str | None], flags: Mapping[str, object]) -> Iterator[str]:
    """As `local_cluster`, but it serves nothing. Yields the coordinator's address once all the workers have joined."""
    cluster = Cluster(Policy(), [], exact_workers=len(workers))
    with _started(cluster, model, workers, flags) as (address, _, all_alive):
        while all_alive() and len(cluster.fleet.members) < len(workers):
            time.sleep(_POLL_SECONDS)
        yield str(address)


def backends_of(backend: str | None, count: int | None) -> list[str | None]:
    """Each worker's, from --backend and --workers."""
    backends = [parsed("--backend", backend_name, name) for name in backend.split(",")] if backend else [None]
    if count and len(backends) not in (1, count):
        raise LayerlineError(f"--backend names {len(backends)} backends for {count} workers: give one, or one each")
    return [*backends] * ((count or len(backends)) // len(backends))


@contextmanager
def _started(
    cluster: Cluster, model: LoadedModel, workers: Mapping[str, str | None], flags: Mapping[str, object]
) -> Iterator[tuple[Address, Client, Callable[[], bool]]]:
    """Yields the coordinator's address, a client, and a check that raises if a worker has exited."""
    with ExitStack() as cleanup:
        address = cleanup.enter_context(_coordinator_thread(cluster))
        common = [f"--coordinator={address}", f"--local-copy={model.file.path}"]
        processes = {
            name: cleanup.enter_context(
                worker_process(common + _arguments({**flags, "name": name, "backend": backend}))
            )
            for name, backend in workers.items()
        }
        client = cleanup.enter_context(Client(str(address)))

        def all_alive() -> bool:
            for name, process in processes.items():
                if process.poll() is not None:
                    refusals = (
                        worker["detail"] for worker in client.status()["workers"] if worker["state"] == "refused"
                    )
                    raise LayerlineError(next(refusals, f"{name} exited with code {process.returncode} while starting"))
            return True

        yield address, client, all_alive


@contextmanager
def _coordinator_thread(cluster: Cluster) -> Iterator[Address]:
    loop, servers = asyncio.new_event_loop(), AsyncExitStack()
    threading.Thread(target=loop.run_forever, name="coordinator", daemon=True).start()
    start = servers.enter_async_context(serving(cluster, Address("127.0.0.1", 0)))
    try:
        yield asyncio.run_coroutine_threadsafe(start, loop).result()
    finally:
        asyncio.run_coroutine_threadsafe(servers.aclose(), loop).result()


def _arguments(flags: Mapping[str, object]) -> list[str]:
    return [f"--{flag}={value}" for flag, value in flags.items() if value is not None]


@contextmanager
def worker_process(
    arguments: Sequence[str], variables: Mapping[str, str] | None = None
) -> Iterator[subprocess.Popen[Any]]:
    """The worker ends when its standard input closes, so it cannot outlive this process, however that dies."""
    command = [sys.executable, "-P", "-m", "layerline.cli", "worker", "--supervised", *arguments]
    # Settings meant for this machine's own long-running worker, such as its port, are not for these.
    environment = {key: value for key, value in os.environ.items() if not key.startswith("LAYERLINE_")}
    environment |= variables or {}
    process = subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, env=environment, **OWN_PROCESS_GROUP
    )
    try:
        yield process
    finally:
        process.kill()
        process.communicate()
