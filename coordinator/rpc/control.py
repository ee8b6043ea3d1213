"""The gRPC service for workers' sessions, on the control port."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator

import grpc

from ...proto import worker_pb2 as pb
from ...proto.auth.trust import peer_identity
from ...proto.net.addresses import Address, AddressError
from ...proto.worker_pb2_grpc import ControlServicer
from ..cluster import Cluster
from ..fleet.member import Member, OrderQueue
from ..security.access import Access
from ..security.gate import Context, explained

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05


class ControlService(ControlServicer):
    def __init__(self, cluster: Cluster, access: Access) -> None:
        self._cluster, self._access = cluster, access

    async def Session(self, request_iterator: AsyncIterator[pb.WorkerEvent], context: Context) -> None:
        await identify(self._access, context)
        events = aiter(request_iterator)
        hello = (await anext(events, pb.WorkerEvent())).hello
        await identify(self._access, context, hello.name)
        if problem := hello.problem or _flaw_in(hello):
            self._cluster.fleet.refuse(hello.name, problem)
            return
        member = await self._admit(hello, context)
        if member is None or member.session is None:
            return
        session = member.session
        reader = asyncio.create_task(self._read(member, session, events))
        try:
            while order := await session.get():
                await context.write(order)
        finally:
            reader.cancel()
            self._cluster.fleet.lose(member, session)

    async def _admit(self, hello: pb.Hello, context: Context) -> Member | None:
        """None sends the worker back to enrol."""
        fleet = self._cluster.fleet
        deadline = time.monotonic() + fleet.silence  # the rival may be this worker before a power cut
        while rival := fleet.rival(hello):
            if time.monotonic() > deadline and not rival.is_leaving:
                reason = f"a worker called {hello.name} is running at {rival.hello.address}: give each its own --name"
                log.warning("Refused a second worker, at %s, since %s", hello.address, reason)
                await context.abort(grpc.StatusCode.ALREADY_EXISTS, reason)
            await asyncio.sleep(_POLL_SECONDS)
        identity = await identify(self._access, context)  # it may have been revoked meanwhile
        if not self._cluster.has_current_rule(hello):  # the policy changed while it opened its devices
            return None
        if not hello.resumes:
            return fleet.join(hello, identity)
        member = fleet.by_instance(hello.instance)
        if member is None or member.identity != identity:
            return None
        self._cluster.welcome_back(member, hello)
        return member

    async def _read(self, member: Member, session: OrderQueue, events: AsyncIterator[pb.WorkerEvent]) -> None:
        try:
            async for event in events:
                if member.session is session:
                    self._cluster.take_event(member, event)
        except Exception:  # the event is lost, so its plan cannot go on
            log.exception("Could not handle an event of worker %s", member.name)
            self._cluster.fleet.dismiss(member)
        finally:
            self._cluster.fleet.lose(member, session)


async def identify(access: Access, context: Context, name: str | None = None) -> str:
    """Ends the call unless a worker is making it."""
    identity = peer_identity(context)
    async with explained(context):
        access.check_worker(identity, name)
    return identity


def _flaw_in(hello: pb.Hello) -> str:
    try:
        for address in hello.address, *hello.other_addresses:
            Address.parse(address)
    except AddressError as error:
        return str(error)
    if not hello.instance:
        return "it names no instance"
    is_sound = hello.devices and all(min(d.nominal_speed, d.max_rows) > 0 for d in hello.devices)
    return "" if is_sound else "it offers no usable device"
