"""The gRPC service for administration: draining workers, loading and adding models, and looking after secrets."""

import asyncio
import logging
from contextlib import aclosing

from ...engine.errors import LayerlineError, RequestError, UnavailableError
from ...proto import coordinator_pb2 as pb
from ...proto.coordinator_pb2_grpc import AdminServicer
from ...proto.net.addresses import Address
from ...proto.worker_pb2 import Revoked, WorkerOrder
from ..cluster import Cluster
from ..security.access import Access
from ..security.gate import Context, explained
from ..serving.admission import load, unload

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05


class AdminService(AdminServicer):
    def __init__(self, cluster: Cluster, access: Access, address: Address) -> None:
        self._cluster, self._fleet, self._access, self._address = cluster, cluster.fleet, access, address

    async def Drain(self, request: pb.DrainRequest, context: Context) -> pb.Done:
        async with explained(context):
            if request.name not in self._fleet.members:
                raise self._unknown(request.name)
            if not request.force and (obstacles := self._cluster.obstacles_without(request.name)):
                raise UnavailableError(f"{request.name} cannot be spared ({obstacles[0]}); --force drains it anyway")
            await self._drain(request.name, request.force)
        return pb.Done()

    async def Resume(self, request: pb.WorkerName, context: Context) -> pb.Done:
        async with explained(context):
            if request.name not in {*self._fleet.members, *self._fleet.drained}:
                raise self._unknown(request.name)
            self._fleet.set_drained(request.name, False)
        return pb.Done()

    async def Revoke(self, request: pb.WorkerName, context: Context) -> pb.JoinToken:
        async with explained(context):
            self._check_tokens()
            vault, member = self._access.keyring.vault, self._fleet.members.get(request.name)
            identities = {identity for identity, worker in vault.current.workers.items() if worker.name == request.name}
            identities |= {member.identity} if member else set()
            if not identities:
                raise self._unknown(request.name)
            vault.revoke(identities, self._access.keyring.authority.lifetime)
        log.info("Worker %s is revoked, and the join token rotated", request.name)
        for member in list(self._fleet.members.values()):
            member.send(WorkerOrder(revoked=Revoked(identities=vault.current.revoked)))
            if member.identity in identities:
                self._fleet.dismiss(member)
        return self._token()

    async def GetToken(self, request: pb.TokenRequest, context: Context) -> pb.JoinToken:
        async with explained(context):
            self._check_tokens()
            if request.rotate:
                self._access.keyring.vault.rotate_token()
                log.info("The join token is rotated")
        return self._token()

    async def EditKeys(self, request: pb.KeysRequest, context: Context) -> pb.ApiKeys:
        async with explained(context):
            vault = self._access.keyring.vault
            if request.remove:
                vault.remove_key(request.remove)
                log.info("The API key %s is removed", request.remove)
            new_key = vault.add_key(request.add) if request.add else ""
        return pb.ApiKeys(names=vault.api_keys(), new_key=new_key)

    async def RotateAdminKey(self, request: pb.Done, context: Context) -> pb.ApiKeys:
        async with explained(context):
            return pb.ApiKeys(new_key=self._access.keyring.vault.rotate_admin_key())

    async def Load(self, request: pb.ModelName, context: Context) -> pb.Done:
        async with explained(context):
            await load(self._cluster.deployment(request.name))
        return pb.Done()

    async def Unload(self, request: pb.ModelName, context: Context) -> pb.Done:
        async with explained(context):
            await unload(self._cluster.deployment(request.name))
        return pb.Done()

    async def AddModel(self, request: pb.AddModelRequest, context: Context) -> None:
        adding = self._cluster.catalog.add(request.source, request.name)
        async with explained(context), aclosing(adding) as events:
            async for event in events:
                await context.write(pb.AddModelEvent(**event._asdict()))

    async def RemoveModel(self, request: pb.ModelName, context: Context) -> pb.Done:
        async with explained(context):
            await self._cluster.catalog.remove(request.name)
        return pb.Done()

    async def _drain(self, name: str, force: bool) -> None:
        affected = self._cluster.users_of(name)
        self._fleet.set_drained(name, True)
        while self._cluster.users_of(name) or any(deployment.state == "loading" for deployment in affected):
            if name not in self._fleet.drained:
                raise UnavailableError(f"{name} was resumed before it had been drained")
            await asyncio.sleep(_POLL_SECONDS)
        if not force and (
            down := [deployment for deployment in affected if deployment.state not in ("ready", "unloaded")]
        ):
            reason = f"{name} stays, since {down[0].name} cannot do without it: {down[0].detail}"
            self._fleet.set_drained(name, False)
            raise UnavailableError(reason)

    def _check_tokens(self) -> None:
        if not self._access.uses_tls:
            raise RequestError("workers join this coordinator without a token: start it with --secure to have one")

    def _token(self) -> pb.JoinToken:
        return pb.JoinToken(token=self._access.keyring.vault.current.join_token, address=str(self._address.shareable()))

    def _unknown(self, name: str) -> LayerlineError:
        return RequestError(f"there is no worker {name[:80]!r}: see `layerline status`")
