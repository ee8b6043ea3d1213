"""Puts a cluster on its ports."""

import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import grpc

from ..proto.addresses import Address
from ..proto.allocator import keep_message_buffers
from ..proto.channels import SERVER_OPTIONS, listen
from ..proto.coordinator_pb2_grpc import add_CoordinatorServicer_to_server
from ..proto.worker_pb2_grpc import add_ControlServicer_to_server
from .cluster import Cluster
from .control import ControlService
from .grpc_front import CoordinatorService

log = logging.getLogger(__name__)

_GRACE_SECONDS = 0.5  # for open requests to hear why they end


@asynccontextmanager
async def serving(cluster: Cluster, address: Address, control_port: int = 0) -> AsyncIterator[Address]:
    """Yields the address that clients and workers connect to."""
    keep_message_buffers()
    front, control = grpc.aio.server(options=SERVER_OPTIONS), grpc.aio.server(options=SERVER_OPTIONS)
    address = listen(front, address)
    control_port = listen(control, Address(address.host, control_port)).port
    add_CoordinatorServicer_to_server(CoordinatorService(cluster, control_port), front)
    add_ControlServicer_to_server(ControlService(cluster), control)
    cluster.start()
    await control.start()
    await front.start()
    log.info("Listening on %s; workers also connect to port %d", address, control_port)
    if not address.is_loopback:
        log.warning("Links are neither encrypted nor authenticated: listen only on a network that you trust")
    try:
        yield address
    finally:
        cluster.close()
        await front.stop(_GRACE_SECONDS)
        await control.stop(None)
