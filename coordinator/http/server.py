"""Runs the HTTP front end on the coordinator's own event loop."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn

from ...proto.addresses import Address, open_listener
from ..cluster import Cluster
from .routes import create_app

log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # the coordinator decides when to stop


@asynccontextmanager
async def serving_http(cluster: Cluster, address: Address) -> AsyncIterator[None]:
    listener = open_listener(address)
    config = uvicorn.Config(
        create_app(cluster), log_level="error", lifespan="off", timeout_graceful_shutdown=1, timeout_keep_alive=60
    )
    server = _Server(config)
    task = asyncio.create_task(server.serve([listener]))
    log.info("Serving OpenAI's API at http://%s/v1", Address(address.host, listener.getsockname()[1]))
    if not address.is_loopback:
        log.warning("The HTTP API asks for no key: listen only on a network that you trust")
    try:
        yield
    finally:
        cluster.close()  # open requests hear why they end
        server.should_exit = True
        await task
