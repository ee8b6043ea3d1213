"""gRPC's standard health and reflection services."""

import asyncio

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from ...proto import coordinator_pb2
from ..cluster import Cluster
from ..security.gate import Context
from ..stalls import from_client

_Status = health_pb2.HealthCheckResponse
_SERVICES = [service.full_name for service in coordinator_pb2.DESCRIPTOR.services_by_name.values()]
_WATCH_SECONDS = 0.5


class _Health(health_pb2_grpc.HealthServicer):
    """Serving means that every model is ready."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    async def Check(self, request: health_pb2.HealthCheckRequest, context: Context) -> _Status:  # pyright: ignore[reportIncompatibleMethodOverride]
        if (found := self._status(request.service)).status == _Status.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, "there is no such service")
        return found

    async def Watch(self, request: health_pb2.HealthCheckRequest, context: Context) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        told = None
        while True:
            if (found := self._status(request.service)) != told:
                await from_client(context.write(told := found))
            await asyncio.sleep(_WATCH_SECONDS)

    def _status(self, service: str) -> _Status:
        if service not in ("", *_SERVICES):
            return _Status(status=_Status.SERVICE_UNKNOWN)
        return _Status(status=_Status.NOT_SERVING if self._cluster.unreadiness() else _Status.SERVING)


def add_standard_services(server: grpc.aio.Server, cluster: Cluster) -> None:
    health_pb2_grpc.add_HealthServicer_to_server(_Health(cluster), server)
    health = health_pb2.DESCRIPTOR.services_by_name["Health"].full_name
    reflection.enable_server_reflection([*_SERVICES, health, reflection.SERVICE_NAME], server)
