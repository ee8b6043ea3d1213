"""Runs the HTTP front end on the coordinator's own event loop."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

import uvicorn

from ..proto.net.addresses import Address, open_listener
from .cluster import Cluster
from .dashboard.files import PUBLIC_FILES
from .dashboard.history import History
from .dashboard.routes import Dashboard
from .dashboard.tabs import MOST_MESSAGE_BYTES, SOCKET_PATH
from .http.auth import guarded
from .http.connections import WatchedConnection
from .http.routes import create_app
from .security.access import Access

log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the coordinator decides when to stop


@asynccontextmanager
async def serving_http(
    cluster: Cluster, address: Address, access: Access, listen: Address | None = None, cache_dir: Path | None = None
) -> AsyncIterator[None]:
    """`listen` is where workers join, with the port that was really bound."""
    listener, history = open_listener(address), History(cluster)
    scheme, bound = "https" if access.uses_https else "http", Address(address.host, listener.getsockname()[1])
    dashboard = Dashboard(cluster, history, access, listen or access.listen, cache_dir, bound)
    config = uvicorn.Config(
        guarded(create_app(cluster, dashboard.router), access, address, [*PUBLIC_FILES, SOCKET_PATH]),
        http=WatchedConnection,
        ws="websockets-sansio",
        ws_max_size=MOST_MESSAGE_BYTES,
        ws_per_message_deflate=False,
        ws_ping_interval=None,
        proxy_headers=False,
        log_level="error",
        lifespan="off",
        timeout_graceful_shutdown=1,
        timeout_keep_alive=60,
    )
    config.load()
    config.ssl = access.keyring.certificates.https_context() if access.uses_https else None
    server = _Server(config)
    task = asyncio.create_task(server.serve([listener]))
    log.info("Serving OpenAI's API at %s://%s/v1", scheme, bound)
    shared = bound.shareable(ipv6=":" in bound.host)
    log.info("The dashboard is at %s://%s/", scheme, shared)
    if shared.is_loopback and not bound.shareable().is_loopback:
        log.warning("This network has only IPv6, which %s does not take: give --http [::]:%d", bound, bound.port)
    if not (address.is_loopback or access.http_needs_key):
        log.warning("INSECURE: the HTTP API asks for no key")
    elif not (address.is_loopback or access.uses_https):
        log.warning("Keys and prompts cross the network unencrypted on HTTP, unless a proxy adds TLS")
    try:
        with history.recording():
            yield
    finally:
        cluster.close()  # open requests hear why they end
        server.should_exit = True
        await task
