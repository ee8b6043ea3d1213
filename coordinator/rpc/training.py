"""The gRPC calls of training: the admin's Train, and the two by which stages exchange the optimizer's state."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

import numpy as np

from ...engine.errors import RequestError
from ...engine.training.records import check_size
from ...proto import worker_pb2 as pb
from ...proto.coordinator_pb2 import TrainEvent, TrainRequest, TrainStart
from ...proto.training import CHECKPOINT, DATA, EVAL
from ..cluster import Cluster
from ..security.gate import Context
from ..stalls import StalledError, from_client
from ..training.call import TrainingCall
from ..training.job import TrainingJob

_MOST_CHECKPOINT_BYTES = 64 << 30
_PIECE_VALUES = 1 << 18


async def serve_training(cluster: Cluster, requests: AsyncIterator[TrainRequest], context: Context) -> None:
    writing = asyncio.Lock()

    async def send(event: TrainEvent) -> None:
        async with writing:
            await context.write(event)

    async def stop_when_asked() -> None:
        async for request in requests:
            if request.stop:
                call.stop()

    with suppress(StalledError):
        call = TrainingCall(cluster, *await _receive(requests), send)
        listener = asyncio.create_task(stop_when_asked())
        try:
            await call.run()
        finally:
            call.stop()  # for its thread, if that is still reading the data
            listener.cancel()


async def _receive(requests: AsyncIterator[TrainRequest]) -> tuple[TrainStart, dict[str, bytes]]:
    files: dict[str, bytearray] = {}
    while (request := await from_client(anext(requests, TrainRequest()))).HasField("piece"):
        if (name := request.piece.name) not in (DATA, EVAL, CHECKPOINT):
            raise RequestError(f"a training job has no file {name[:80]!r}: see coordinator.proto")
        (data := files.setdefault(name, bytearray())).extend(request.piece.data)
        if name != CHECKPOINT:
            check_size(f"the {name} file", len(data))
        elif len(data) > _MOST_CHECKPOINT_BYTES:
            raise RequestError("the checkpoint is too large to be one: check the file")
    if not request.HasField("start"):
        raise RequestError("a Train call has no start: send one after the files")
    return request.start, {name: bytes(data) for name, data in files.items()}


async def send_state(cluster: Cluster, address: pb.StageAddress, identity: str, context: Context) -> None:
    job, own = _stage_at(cluster, address, identity)
    for values in job.prepared.checkpoint.optimizer.state[:, own]:
        for start in range(0, len(values), _PIECE_VALUES):
            await context.write(pb.TensorPiece(data=values[start : start + _PIECE_VALUES].tobytes()))


async def take_gradients(cluster: Cluster, pieces: AsyncIterator[pb.GradientPiece], identity: str) -> None:
    first = await anext(pieces, pb.GradientPiece())
    (job, own), data = _stage_at(cluster, first.address, identity), bytearray(first.data)
    pipeline, size = job.pipeline, 4 * (own.stop - own.start)
    while len(data) < size and (piece := await anext(pieces, None)):
        data += piece.data
    if not pipeline or len(data) != size:
        raise RequestError("a stage's gradients do not match its parameters")
    pipeline.take_gradients(first.address.stage, first.number, np.frombuffer(data, np.float32))


def _stage_at(cluster: Cluster, address: pb.StageAddress, identity: str) -> tuple[TrainingJob, slice]:
    """With the stage's part of the parameters."""
    job = cluster.training
    if not (isinstance(job, TrainingJob) and job.key == address.pipeline and job.pipeline):
        raise RequestError("that training job has ended")
    return job, job.prepared.needs.parameters(job.pipeline.stage_at(address, identity))
