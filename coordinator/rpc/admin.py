"""The gRPC service for administration: workers, models, running requests and secrets."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import aclosing
from typing import Any

from ...engine.errors import LayerlineError, RequestError, UnavailableError
from ...proto import coordinator_pb2 as pb
from ...proto.coordinator_pb2_grpc import AdminServicer
from ...proto.net.addresses import Address
from ...proto.worker_pb2 import Revoked, WorkerOrder
from ..cluster import Cluster
from ..security.access import Access
from ..security.gate import Context, explained
from ..serving.admission import listed_name, load, unload
from ..telemetry.usage import key_statuses, request_status, request_statuses

log = logging.getLogger(__name__)

_POLL_SECONDS = 0.05


class AdminService(AdminServicer):
    def __init__(self, cluster: Cluster, access: Access, address: Address) -> None:
        self._cluster, self._fleet, self._access, self._address = cluster, cluster.fleet, access, address
        self._training = asyncio.Lock()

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
            vault, limits = self._access.keyring.vault, self._limits_in(request)
            if request.remove:
                vault.remove_key(request.remove)
                log.info("The API key %s is removed", request.remove)
            new_key = vault.add_key(request.add, limits) if request.add else ""
            if request.change:
                vault.change_key(request.change, limits)
                log.info("The API key %s has new limits", request.change)
        return pb.ApiKeys(names=vault.key_digests(), new_key=new_key, keys=key_statuses(self._access))

    async def ListRequests(self, request: pb.Done, context: Context) -> pb.RequestList:
        return pb.RequestList(requests=request_statuses(self._access))

    async def CancelRequests(self, request: pb.CancelRequest, context: Context) -> pb.RequestList:
        accounting, ids = self._access.accounting, [request.id]
        async with explained(context):
            if request.HasField("key"):  # which may have been removed, with its requests still running
                ids = [one.id for one in request_statuses(self._access) if one.key == request.key]
                if not ids and all(caller.name != request.key for caller in self._access.callers()):
                    raise RequestError(f"there is no key called {request.key[:80]!r}: see `layerline keys`")
            # The youngest go first, or queued ones would start as the running ones end.
            return pb.RequestList(requests=[request_status(accounting.cancel(one)) for one in reversed(ids)])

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

    async def Train(self, request_iterator: AsyncIterator[pb.TrainRequest], context: Context) -> None:
        from .training import serve_training  # most coordinators never train, and start sooner without it

        async with explained(context):
            if self._training.locked():
                raise UnavailableError("another training job is running: wait for it, or stop it")
            async with self._training:
                await serve_training(self._cluster, aiter(request_iterator), context)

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

    def _limits_in(self, request: pb.KeysRequest) -> dict[str, Any]:
        limits = {name: getattr(request, name) for name in ("max_requests", "sees_usage") if request.HasField(name)}
        if request.HasField("models"):
            limits["models"] = tuple(dict.fromkeys(map(self._listed_name, request.models.names)))
        return limits

    def _listed_name(self, name: str) -> str:
        """Raises for a name that is not on offer, since a typo would lock the key out."""
        return name if name in self._cluster.unopened else listed_name(self._cluster.deployment(name), name)

    def _check_tokens(self) -> None:
        if not self._access.uses_tls:
            raise RequestError("workers join this coordinator without a token: start it with --secure to have one")

    def _token(self) -> pb.JoinToken:
        return pb.JoinToken(token=self._access.keyring.vault.current.join_token, address=str(self._address.shareable()))

    def _unknown(self, name: str) -> LayerlineError:
        return RequestError(f"there is no worker {name[:80]!r}: see `layerline status`")
