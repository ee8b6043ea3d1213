"""Keeps one named actor on each node. They are detached, so they outlive the command."""

import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any, NamedTuple

from ....engine.errors import LayerlineError, UnavailableError
from ....proto.net.addresses import Address, unknown_host
from ...output import note
from .keeper import Keeper

ray: Any = import_module("ray")

_NAMESPACE = "layerline"
_RAY_PORT = 6379
_CONNECT_SECONDS = 3.0
_INIT_SECONDS = 20.0
_CALL_SECONDS = 60.0  # an actor may have to start first
_JOIN_SECONDS = 180.0
_STOP_SECONDS = 75.0  # more than a worker's default --drain-timeout
_POLL_SECONDS = 0.2
_NODES_AT_ONCE = 64
_REMEDY = "run this on a node of a running cluster, and check --address and RAY_AUTH_TOKEN"


class Outcome(NamedTuple):
    node: str
    host: str
    problem: str


@contextmanager
def connected(address: str) -> Iterator[None]:
    """Never starts a cluster."""
    if address != "auto":
        head = Address.parse(address, _RAY_PORT)
        try:
            socket.create_connection(head, _CONNECT_SECONDS).close()
        except (OSError, UnicodeError):
            silence = f"no Ray cluster answers at {head}: check --address"
            raise UnavailableError(unknown_host(head) or silence) from None
        address = str(head)
    os.environ.setdefault("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "0")  # or some releases print a warning about it
    watchdog = threading.Timer(_INIT_SECONDS, _give_up)
    watchdog.start()
    try:
        ray.init(address, namespace=_NAMESPACE, logging_level=logging.ERROR, log_to_driver=False)
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        reason = str(error).strip().partition("\n")[0].partition(". ")[0]
        raise UnavailableError(f"cannot join Ray ({reason}): {_REMEDY}") from None
    finally:
        watchdog.cancel()
    try:
        yield
    except ray.exceptions.RayError as error:
        raise LayerlineError(f"Ray failed ({_reason(error)}): check `ray status`") from None
    finally:
        ray.shutdown()


def start_workers(flags: list[str], token: str | None) -> list[Outcome]:
    """A worker with other settings is replaced. One that fails to join is taken away again."""
    keepers = _keepers()

    def start(node: dict[str, Any]) -> Outcome:
        keeper = keepers.get(name := node["NodeID"])
        if keeper and not _runs_with(keeper, flags, token):
            _stop(keeper)
            keeper = None
        keeper = keeper or _new_keeper(name, flags, token)
        if problem := _await_joining(keeper):
            ray.kill(keeper, no_restart=True)
        return Outcome(name, node["NodeManagerHostname"], problem)

    with ThreadPoolExecutor(_NODES_AT_ONCE) as pool:
        return list(pool.map(start, (node for node in ray.nodes() if node["Alive"])))


def stop_workers() -> int:
    with ThreadPoolExecutor(_NODES_AT_ONCE) as pool:
        return len(list(pool.map(_stop, _keepers().values())))


def _give_up() -> None:
    """Ray retries for many minutes, in native code that no exception can interrupt."""
    note(f"error: Ray has not answered in {_INIT_SECONDS:.0f} s: {_REMEDY}")
    os._exit(1)


def _keepers() -> dict[str, Any]:
    """By node."""
    return {name: ray.get_actor(name) for name in ray.util.list_named_actors()}


def _new_keeper(node: str, flags: list[str], token: str | None) -> Any:
    options = {
        "name": node,
        "lifetime": "detached",
        "max_restarts": -1,
        "num_cpus": 0,  # a node with no free slot, such as the head, still gets its worker
        "scheduling_strategy": ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy(node, soft=False),
        "runtime_env": {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}},  # or Ray may hide the GPUs
    }
    return ray.remote(Keeper).options(**options).remote(flags, token)


def _runs_with(keeper: Any, flags: list[str], token: str | None) -> bool:
    with suppress(ray.exceptions.RayError):
        return ray.get(keeper.runs_with.remote(flags, token), timeout=_CALL_SECONDS)
    return False


def _await_joining(keeper: Any) -> str:
    """Returns the problem, if any."""
    deadline = time.monotonic() + _JOIN_SECONDS
    while time.monotonic() < deadline:
        try:
            if (outcome := ray.get(keeper.outcome.remote(), timeout=_CALL_SECONDS)) is not None:
                return outcome
        except ray.exceptions.ActorUnavailableError:  # it is being restarted
            pass
        except ray.exceptions.RayError as error:
            return f"Ray cannot run it ({_reason(error)}): install this release of Layerline in the node's Python"
        time.sleep(_POLL_SECONDS)
    return f"it has not joined in {_JOIN_SECONDS:.0f} s: run `layerline doctor` on that node"


def _stop(keeper: Any) -> None:
    with suppress(ray.exceptions.RayError):
        ray.get(keeper.stop.remote(), timeout=_STOP_SECONDS)
    ray.kill(keeper, no_restart=True)


def _reason(error: Exception) -> str:
    return str(error).strip().rpartition("\n")[2][:200]
