"""The gRPC service on the control port: worker sessions, and weights."""

import asyncio
from collections.abc import AsyncIterator
from functools import lru_cache

import grpc

from ..engine.digest import tensor_digest
from ..engine.files.gguf_file import GgufFile
from ..engine.tensors import Tensor
from ..proto import worker_pb2 as pb
from ..proto.worker_pb2_grpc import ControlServicer
from .cluster import Cluster
from .fleet import Member
from .grpc_front import Context

_PIECE_BYTES = 1 << 20


class ControlService(ControlServicer):
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._digest = lru_cache(maxsize=16384)(tensor_digest)

    async def Session(self, request_iterator: AsyncIterator[pb.WorkerEvent], context: Context) -> None:
        events = aiter(request_iterator)
        hello = (await anext(events, pb.WorkerEvent())).hello
        if hello.problem or not hello.devices:
            self._cluster.fleet.refuse(hello.name, hello.problem)
            return
        if not self._cluster.has_current_rule(hello):  # the policy changed while it opened its devices
            return
        member = self._cluster.fleet.join(hello)
        reader = asyncio.create_task(self._read(member, events))
        try:
            while order := await member.orders.get():
                await context.write(order)
            if not self._cluster.fleet.has(member):
                reason = f"another worker has joined as {hello.name}: give each worker its own --name"
                await context.abort(grpc.StatusCode.ALREADY_EXISTS, reason)
        finally:
            reader.cancel()
            self._cluster.fleet.leave(member)

    async def DigestTensors(self, request: pb.TensorNames, context: Context) -> pb.TensorDigests:
        found = [await self._find(request.model, name, context) for name in request.names]
        return pb.TensorDigests(digests=await asyncio.to_thread(lambda: [self._digest(*pair) for pair in found]))

    async def FetchTensor(self, request: pb.TensorRequest, context: Context) -> None:
        file, tensor = await self._find(request.model, request.name, context)
        for first, rows in file.read_rows(tensor):
            data = rows.reshape(-1)
            for start in range(max(0, request.offset - first * tensor.row_bytes), len(data), _PIECE_BYTES):
                piece = await asyncio.to_thread(data[start : start + _PIECE_BYTES].tobytes)  # may wait for the disk
                await context.write(pb.TensorPiece(data=piece))

    async def FetchVocabulary(self, request: pb.VocabularyRequest, context: Context) -> pb.Vocabulary:
        deployment = self._cluster.by_key(request.model)
        if deployment is None:
            await context.abort(grpc.StatusCode.NOT_FOUND, "the coordinator has no such model")
        model = deployment.model
        end_tokens = sorted(model.tokenizer.vocabulary.end_tokens)
        return pb.Vocabulary(tokens=await asyncio.to_thread(model.token_bytes), end_tokens=end_tokens)

    async def _read(self, member: Member, events: AsyncIterator[pb.WorkerEvent]) -> None:
        try:
            async for event in events:
                self._cluster.take_event(member, event)
        finally:
            member.dismiss()

    async def _find(self, model: str, name: str, context: Context) -> tuple[GgufFile, Tensor]:
        deployment = self._cluster.by_key(model)
        if deployment is None or name not in deployment.model.file.header.tensors:
            await context.abort(grpc.StatusCode.NOT_FOUND, "the coordinator has no such model or tensor")
        if deployment.model.file.has_changed():  # its pages may be gone, or hold another model
            reason = "the model's file has changed under the coordinator, which must be restarted"
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, reason)
        return deployment.model.file, deployment.model.file.header.tensors[name]
