"""Puts a cluster on its ports, and keeps it there until it is told to stop."""

import asyncio
import gc
import logging
import signal
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import grpc

from ..engine.errors import STOPPING
from ..proto.coordinator_pb2_grpc import add_AdminServicer_to_server, add_CoordinatorServicer_to_server
from ..proto.net.addresses import Address
from ..proto.net.allocator import keep_message_buffers
from ..proto.net.channels import listen, renewing_credentials, server_options
from ..proto.net.discovery import announcing
from ..proto.worker_pb2_grpc import add_ControlServicer_to_server, add_WeightsServicer_to_server
from .cluster import Cluster
from .rpc.admin import AdminService
from .rpc.control import ControlService
from .rpc.generate import CoordinatorService
from .rpc.health import add_standard_services
from .rpc.relay import RelayService
from .rpc.size_guard import SizeGuard
from .rpc.weights import WeightsService
from .security.access import Access, SecuritySettings
from .security.gate import AccessInterceptor
from .stalls import IDLE_SECONDS, StallGuard

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.1
_GRACE_SECONDS = 0.5  # for open requests to hear why they end


class Ports(NamedTuple):
    listen: Address  # for clients, and the enrolment of workers
    control: int  # for workers' sessions, on the same host. 0 picks one
    http: Address | None
    announces: bool  # on the LAN, with multicast DNS

    def import_front_ends(self) -> None:
        """Call it before any model is opened: models must stay collectable."""
        if self.http:
            import_module(".http_server", __package__)
        gc.freeze()  # or each full collection would stall the event loop to walk these modules


async def serve_until_stopped(
    cluster: Cluster,
    ports: Ports,
    access: Access,
    cache_dir: Path | None,
    drain_seconds: float,
    meanwhile: Callable[[Address], Coroutine[None, None, None]],
) -> None:
    """`meanwhile` gets the address that was bound. After SIGTERM, open requests have `drain_seconds` to finish."""
    stopping = asyncio.Event()
    with suppress(NotImplementedError):  # on Windows
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopping.set)
    async with AsyncExitStack() as servers:
        await servers.enter_async_context(access.accounting.usage.saving())
        bound = await servers.enter_async_context(serving(cluster, ports.listen, ports.control, access))
        if ports.http:
            from .http_server import serving_http

            await servers.enter_async_context(serving_http(cluster, ports.http, access, bound, cache_dir))
        if ports.announces:
            servers.enter_context(announcing(bound, access.keyring.authority.pin))
        background = asyncio.create_task(meanwhile(bound))
        servers.callback(background.cancel)
        await asyncio.wait([background, asyncio.create_task(stopping.wait())], return_when=asyncio.FIRST_COMPLETED)
        if background.done():
            return background.result()
        stopping.clear()
        endings = [asyncio.create_task(_finish_requests(cluster)), asyncio.create_task(stopping.wait())]
        await asyncio.wait(endings, timeout=drain_seconds, return_when=asyncio.FIRST_COMPLETED)


@asynccontextmanager
async def serving(
    cluster: Cluster, address: Address, control_port: int = 0, access: Access | None = None
) -> AsyncIterator[Address]:
    """Yields the address that clients and workers connect to."""
    keep_message_buffers()
    access = access or Access(SecuritySettings(), address)
    front_options = [*server_options(), ("grpc.max_connection_idle_ms", int(1000 * IDLE_SECONDS))]
    front = grpc.aio.server(options=front_options, interceptors=[AccessInterceptor(access), StallGuard(), SizeGuard()])
    control = grpc.aio.server(options=server_options(cluster.fleet.silence))
    one_way = mutual = None
    if access.uses_tls:
        certificates = access.keyring.certificates
        one_way = renewing_credentials(certificates.public)
        mutual = renewing_credentials(lambda: [certificates.own()], access.keyring.authority.pem)
    address = listen(front, address, one_way)
    control_port = listen(control, Address(address.host, control_port), mutual).port
    add_CoordinatorServicer_to_server(CoordinatorService(cluster, access, control_port), front)
    add_AdminServicer_to_server(AdminService(cluster, access, address), front)
    add_standard_services(front, cluster)
    add_ControlServicer_to_server(ControlService(cluster, access), control)
    add_WeightsServicer_to_server(WeightsService(cluster, access), control)
    RelayService(cluster.fleet, access).add_to(control)
    ticking = asyncio.create_task(_keep_ticking(cluster))
    await control.start()
    await front.start()
    log.info(
        "Listening on %s%s; workers also connect to port %d", address, ", with TLS" * access.uses_tls, control_port
    )
    if not (address.is_loopback or access.uses_tls):
        log.warning("INSECURE: anyone who can reach %s can join, read prompts and take the weights", address)
    try:
        yield address
    finally:
        ticking.cancel()
        cluster.close()
        await front.stop(_GRACE_SECONDS)
        for member in cluster.fleet.present():
            member.disconnect()
        await control.stop(_GRACE_SECONDS)
        await asyncio.sleep(0.02)  # gRPC prints a traceback for each call that has yet to wind up when the loop ends


async def _finish_requests(cluster: Cluster) -> None:
    """Refuses new requests, and waits until the open ones have been answered and read. Training stops."""
    cluster.refuse_requests(STOPPING)
    if cluster.training:
        cluster.training.stop()
    if cluster.open_requests:
        log.info("Stopping after %d open requests; a second signal stops at once", cluster.open_requests)
    while cluster.open_requests or cluster.training:
        await asyncio.sleep(_TICK_SECONDS)


async def _keep_ticking(cluster: Cluster) -> None:
    while True:
        await asyncio.sleep(_TICK_SECONDS)
        try:
            cluster.tick()
        except Exception:  # every time limit depends on the next one
            log.exception("An internal error: please report it")
