"""gRPC's standard health check: a small server of it for workers, and a probe for any."""

import ssl
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthServicer, HealthStub, add_HealthServicer_to_server

from .auth.trust import COORDINATOR_NAME, offered_chain
from .net.addresses import Address
from .net.channels import Tls, listen, open_channel, server_options

_CALL_SECONDS = 3.0


class _Health(HealthServicer):
    def __init__(self, is_serving: Callable[[], bool]) -> None:
        self._is_serving = is_serving

    def Check(self, request: HealthCheckRequest, context: grpc.ServicerContext) -> HealthCheckResponse:  # pyright: ignore[reportIncompatibleMethodOverride]
        return HealthCheckResponse(status="SERVING" if self._is_serving() else "NOT_SERVING")


@contextmanager
def serving_health(address: Address, is_serving: Callable[[], bool]) -> Iterator[None]:
    """Without TLS, which Kubernetes' probes lack. It tells nothing else."""
    server = grpc.server(ThreadPoolExecutor(2), options=server_options())
    add_HealthServicer_to_server(_Health(is_serving), server)
    listen(server, address)
    server.start()
    try:
        yield
    finally:
        server.stop(grace=None).wait()


def probe_health(address: Address) -> bool | None:
    """Whether it serves; None if nothing answers. No secret is sent, so any certificate will do."""
    try:
        chain = offered_chain(address)
        tls = Tls(ssl.DER_cert_to_PEM_cert(chain[-1]).encode(), COORDINATOR_NAME) if chain else None
        with open_channel(address, tls) as channel:
            reply = HealthStub(channel).Check(HealthCheckRequest(), timeout=_CALL_SECONDS)  # pyright: ignore[reportAttributeAccessIssue]
    except (OSError, grpc.RpcError):
        return None
    return reply.status == HealthCheckResponse.SERVING
