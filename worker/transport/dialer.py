"""Opens connections to other workers, in the way that a route names."""

import secrets
from collections.abc import Callable

import grpc

from ...engine.errors import AccessError
from ...proto import worker_pb2 as pb
from ...proto.auth.trust import worker_name
from ...proto.net.addresses import Address
from ...proto.net.channels import Tls, open_channel
from ...proto.net.ways import CONNECT_SECONDS, RELAYED, REVERSED
from ...proto.worker_pb2_grpc import RelayStub
from .connections import Connection, DirectConnection, LinkError, RelayedConnection, ReversedConnection, problem_of


class Dialer:
    """It outlasts sessions, as stages do, so it asks each time what a new session may have changed."""

    def __init__(
        self, tls: Callable[[], Tls | None], control_address: Callable[[], Address], silence: Callable[[], float]
    ) -> None:
        self._tls, self._control_address, self._silence = tls, control_address, silence
        self._awaited: dict[str, ReversedConnection] = {}  # by ticket

    def connect(self, route: pb.Route) -> Connection:
        if route.way == RELAYED:
            return RelayedConnection(self.to_coordinator(), route)
        if route.way == REVERSED:
            return self._reverse(route)
        return DirectConnection(self.to_worker(route.identity, route.address), Address.parse(route.address))

    def claim(self, ticket: str, identity: str) -> ReversedConnection:
        """For a worker that calls back. A ticket is good once, and only for the worker that it was sent to."""
        connection = self._awaited.get(ticket)
        if connection is None or connection.identity != identity or not self._awaited.pop(ticket, None):
            raise AccessError("no link waits for this worker")
        return connection

    def to_worker(self, identity: str, address: str) -> grpc.Channel:
        """With no identity, any of the cluster's workers may answer."""
        tls = self._tls()
        return open_channel(Address.parse(address), tls and tls.expecting(worker_name(identity)), self._silence())

    def to_coordinator(self) -> grpc.Channel:
        return open_channel(self._control_address(), self._tls(), self._silence())

    def _reverse(self, route: pb.Route) -> Connection:
        ticket = secrets.token_hex(16)
        self._awaited[ticket] = connection = ReversedConnection(route.identity, lambda: self._awaited.pop(ticket, None))
        try:
            with self.to_coordinator() as channel:
                RelayStub(channel).Reverse(pb.ReverseRequest(route=route, ticket=ticket), timeout=CONNECT_SECONDS)
        except grpc.RpcError as error:
            connection.close()
            raise LinkError(problem_of(error, "no connection to the coordinator")) from None
        return connection
