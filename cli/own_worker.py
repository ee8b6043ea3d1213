"""The worker that `serve` starts on its own machine. It is a process of its own, so a driver's crash ends no answer."""

import asyncio
import logging
import os
import subprocess
import time
from collections.abc import Sequence

from ..coordinator.cluster import Cluster
from ..coordinator.security.access import Access
from ..engine.errors import LayerlineError
from ..proto.net.addresses import Address
from .local_cluster import worker_process

log = logging.getLogger(__name__)

_INHERITED = "LAYERLINE_STORES", "LAYERLINE_LOG_FORMAT"
_POLL_SECONDS = 0.2
_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 60.0


async def keep_worker_running(arguments: Sequence[str], cluster: Cluster, access: Access, bound: Address) -> None:
    """Raises if it ends before any worker has joined: its flags or its devices are then at fault."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(bound.host, bound.host)
    arguments = [*arguments, f"--coordinator={Address(host, bound.port)}"]
    arguments += ["--insecure"] * (not access.uses_tls and not bound.is_loopback)
    arguments += [f"--state-dir={access.settings.state_dir}"] * bool(access.settings.state_dir)
    has_joined, pause = False, _FIRST_PAUSE
    while True:
        started = time.monotonic()
        secrets = {"LAYERLINE_TOKEN": access.keyring.vault.current.join_token} if access.uses_tls else {}
        stores = {name: value for name, value in os.environ.items() if name in _INHERITED}
        with worker_process(arguments, secrets | stores) as process:
            while process.poll() is None:
                has_joined |= bool(cluster.fleet.members)
                await asyncio.sleep(_POLL_SECONDS)
        if not has_joined:
            raise LayerlineError(next(iter(cluster.fleet.refused.values()), _describe(process)))
        log.warning("%s; starting it again", _describe(process).capitalize())
        await asyncio.sleep(pause)
        pause = _FIRST_PAUSE if time.monotonic() - started > 2 * _LONGEST_PAUSE else min(2 * pause, _LONGEST_PAUSE)


def _describe(process: subprocess.Popen[bytes]) -> str:
    return f"this machine's worker exited with code {process.returncode}"
