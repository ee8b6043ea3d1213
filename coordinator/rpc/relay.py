"""The gRPC service, on the control port, for links whose sender cannot dial their receiver.

A receiver learns who sends from the coordinator, which has seen that worker's certificate, and never from the sender.
"""

import asyncio
import secrets
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, NamedTuple

import grpc

from ...engine.errors import AccessError, UnavailableError
from ...proto import worker_pb2 as pb
from ...proto.coordinator_pb2 import Done
from ...proto.net.ways import CONNECT_SECONDS, RECEIVER, RECEIVER_IDENTITY, TICKET
from ..fleet.fleet import Fleet
from ..fleet.member import Member
from ..security.access import Access
from ..security.gate import Context, explained
from .control import identify

_RECHECK_SECONDS = 1.0  # whether either end has been revoked


class _End(NamedTuple):
    messages: AsyncIterator[bytes]
    context: Context


class _Awaited(NamedTuple):
    """A sender's call, until the receiver's joins it."""

    identity: str  # the receiver's
    arrival: asyncio.Future[_End]
    ended: asyncio.Event


class RelayService:
    def __init__(self, fleet: Fleet, access: Access) -> None:
        self._fleet, self._access = fleet, access
        self._awaited: dict[str, _Awaited] = {}  # by ticket

    def add_to(self, server: grpc.aio.Server) -> None:
        """Steps pass through as bytes: parsing them would only copy their hidden states."""
        handlers = {
            "Reverse": grpc.unary_unary_rpc_method_handler(
                self.Reverse, pb.ReverseRequest.FromString, Done.SerializeToString
            ),
            "Send": grpc.stream_stream_rpc_method_handler(self.Send),
            "Collect": grpc.stream_stream_rpc_method_handler(self.Collect),
        }
        name = pb.DESCRIPTOR.services_by_name["Relay"].full_name
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(name, handlers)])

    async def Reverse(self, request: pb.ReverseRequest, context: Context) -> Done:
        identity, route = await identify(self._access, context), request.route
        async with explained(context):
            if not any(one.identity == identity and route.address in one.addresses for one in self._fleet.present()):
                raise UnavailableError("the sender has not joined from that address")
            if not (request.ticket.isascii() and request.ticket.isalnum()):  # it must fit in the receiver's metadata
                raise UnavailableError("the ticket is malformed")
            callback = pb.Callback(ticket=request.ticket, identity=identity, address=route.address)
            self._receiver(route.worker, route.identity).send(pb.WorkerOrder(callback=callback))
        return Done()

    async def Send(self, messages: AsyncIterator[bytes], context: Context) -> None:
        identity, named, ticket = await identify(self._access, context), _metadata(context), secrets.token_hex(16)
        async with explained(context):
            name = named.get(RECEIVER, b"").decode(errors="replace")
            receiver = self._receiver(name, named.get(RECEIVER_IDENTITY, ""))
            awaited = self._awaited[ticket] = _Awaited(receiver.identity, asyncio.Future(), asyncio.Event())
            try:
                receiver.send(pb.WorkerOrder(callback=pb.Callback(ticket=ticket, identity=identity)))
                await asyncio.wait([awaited.arrival], timeout=CONNECT_SECONDS)
                if not awaited.arrival.done():
                    raise UnavailableError("no answer")
                await self._join(_End(messages, context), awaited.arrival.result(), (identity, receiver.identity))
            finally:
                self._awaited.pop(ticket, None)
                awaited.ended.set()

    async def Collect(self, messages: AsyncIterator[bytes], context: Context) -> None:
        identity, ticket = await identify(self._access, context), _metadata(context).get(TICKET, "")
        async with explained(context):
            if ticket not in self._awaited or self._awaited[ticket].identity != identity:
                raise AccessError("no link waits for this worker")
        awaited = self._awaited.pop(ticket)
        awaited.arrival.set_result(_End(messages, context))
        await awaited.ended.wait()

    async def _join(self, sender: _End, receiver: _End, identities: tuple[str, str]) -> None:
        """Returns when either end has gone."""
        pumps = [asyncio.create_task(_pump(*ends)) for ends in ((sender, receiver), (receiver, sender))]
        try:
            while not any(pump.done() for pump in pumps):
                for identity in identities:
                    self._access.check_worker(identity)
                await asyncio.wait(pumps, timeout=_RECHECK_SECONDS, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for pump in pumps:
                pump.cancel()

    def _receiver(self, name: str, identity: str) -> Member:
        """With no identity, whoever has the name."""
        member = self._fleet.members.get(name)
        if member is None or member.is_away or identity not in ("", member.identity):
            raise UnavailableError("it is not connected to the coordinator")
        return member


async def _pump(source: _End, target: _End) -> None:
    """One message at a time, so a slow receiver holds its sender up, and nothing piles up here."""
    with suppress(grpc.aio.BaseError, asyncio.InvalidStateError):  # a call has ended
        async for message in source.messages:
            await target.context.write(message)


def _metadata(context: Context) -> dict[str, Any]:
    return dict(context.invocation_metadata() or ())
