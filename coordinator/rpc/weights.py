"""The gRPC service from which workers fetch a model's tensors and vocabulary, on the control port."""

import asyncio
from collections.abc import AsyncIterator

import grpc

from ...engine.graph.tensors import Tensor
from ...proto import worker_pb2 as pb
from ...proto.coordinator_pb2 import Done
from ...proto.worker_pb2_grpc import WeightsServicer
from ..cluster import Cluster
from ..security.access import Access
from ..security.gate import Context, explained
from ..serving.tensor_server import TensorServer
from .control import identify

_PIECE_BYTES = 1 << 20


class WeightsService(WeightsServicer):
    def __init__(self, cluster: Cluster, access: Access) -> None:
        self._cluster, self._access = cluster, access

    async def DigestTensors(self, request: pb.TensorNames, context: Context) -> pb.TensorDigests:
        await identify(self._access, context)
        found = [await self._find(request.model, name, context) for name in request.names]
        async with explained(context):
            return pb.TensorDigests(digests=[await server.digest(tensor) for server, tensor in found])

    async def FetchTensor(self, request: pb.TensorRequest, context: Context) -> None:
        await identify(self._access, context)
        server, tensor = await self._find(request.model, request.name, context)
        async with explained(context):
            for first, rows in (await server.source_of(tensor)).read_rows(tensor):
                data = rows.reshape(-1)
                for start in range(max(0, request.offset - first * tensor.row_bytes), len(data), _PIECE_BYTES):
                    piece = await asyncio.to_thread(data[start : start + _PIECE_BYTES].tobytes)  # may wait for the disk
                    await context.write(pb.TensorPiece(data=piece))

    async def FetchVocabulary(self, request: pb.VocabularyRequest, context: Context) -> pb.Vocabulary:
        await identify(self._access, context)
        deployment = self._cluster.by_key(request.model)
        if deployment is None:
            await context.abort(grpc.StatusCode.NOT_FOUND, "the coordinator has no such model")
        model = deployment.model
        end_tokens = sorted(model.tokenizer.vocabulary.end_tokens)
        return pb.Vocabulary(tokens=await asyncio.to_thread(model.token_bytes), end_tokens=end_tokens)

    async def FetchTrainingState(self, request: pb.StageAddress, context: Context) -> None:
        from .training import send_state

        identity = await identify(self._access, context)
        async with explained(context):
            await send_state(self._cluster, request, identity, context)

    async def StoreGradients(self, request_iterator: AsyncIterator[pb.GradientPiece], context: Context) -> Done:
        from .training import take_gradients

        identity = await identify(self._access, context)
        async with explained(context):
            await take_gradients(self._cluster, aiter(request_iterator), identity)
        return Done()

    async def _find(self, model: str, name: str, context: Context) -> tuple[TensorServer, Tensor]:
        training = self._cluster.training
        deployment = training if training and training.key == model else self._cluster.by_key(model)
        if deployment is None or name not in deployment.model.file.header.tensors:
            await context.abort(grpc.StatusCode.NOT_FOUND, "the coordinator has no such model or tensor")
        return deployment.tensors, deployment.model.file.header.tensors[name]
