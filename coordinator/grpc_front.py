"""The gRPC service on --listen: clients, and the enrolment of workers."""

import re
from typing import Any

import grpc

from ..engine import errors
from ..engine.request import Piece, Sampling
from ..proto import NEWEST_PROTOCOL, OLDEST_PROTOCOL
from ..proto import coordinator_pb2 as pb
from ..proto.coordinator_pb2_grpc import CoordinatorServicer
from ..proto.fields import set_fields
from .cluster import Cluster
from .generation import Request
from .status import fleet_status, stage_status

Context = grpc.aio.ServicerContext[Any, Any]

_STATUS_CODES = {  # the more specific first
    errors.UnknownModelError: grpc.StatusCode.NOT_FOUND,
    errors.RequestError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.OverloadedError: grpc.StatusCode.RESOURCE_EXHAUSTED,
    errors.UnavailableError: grpc.StatusCode.FAILED_PRECONDITION,  # UNAVAILABLE means that we cannot be reached
    errors.LayerlineError: grpc.StatusCode.INTERNAL,
}
_MAX_ERROR_LETTERS = 1000  # a status travels in a header, which has a small limit
_WORKER_NAME = re.compile(r"\w[\w.-]{0,79}")


class CoordinatorService(CoordinatorServicer):
    def __init__(self, cluster: Cluster, control_port: int) -> None:
        self._cluster, self._control_port = cluster, control_port

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        try:
            async with self._cluster.deployment(request.model).generate(_request_of(request)) as generation:
                async for piece in generation.pieces():
                    await context.write(_event_of(piece))
        except errors.LayerlineError as error:
            code = next(code for kind, code in _STATUS_CODES.items() if isinstance(error, kind))
            await context.abort(code, str(error)[:_MAX_ERROR_LETTERS])

    async def Status(self, request: pb.StatusRequest, context: Context) -> pb.FleetStatus:
        return fleet_status(self._cluster)

    async def Enrol(self, request: pb.EnrolRequest, context: Context) -> pb.Enrolment:
        if not _WORKER_NAME.fullmatch(request.name):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "set a --name of letters, digits, '.', '-' and '_'")
        protocol = min(request.newest_protocol, NEWEST_PROTOCOL)
        if protocol < max(request.oldest_protocol, OLDEST_PROTOCOL):
            reason = (
                f"the worker speaks protocol {request.oldest_protocol} to {request.newest_protocol}, "
                f"and the coordinator {OLDEST_PROTOCOL} to {NEWEST_PROTOCOL}: upgrade the older one"
            )
            self._cluster.fleet.refuse(request.name, reason)
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, reason)
        rule = self._cluster.policy.rule_for(request.name, dict(request.labels))
        return pb.Enrolment(protocol=protocol, control_port=self._control_port, **rule.model_dump(exclude={"match"}))


def _request_of(message: pb.GenerateRequest) -> Request:
    chat = [{"role": turn.role, "content": turn.content} for turn in message.chat.messages]
    return Request(
        prompt=message.text if message.HasField("text") else chat or list(message.tokens.ids),
        sampling=Sampling(**set_fields(message.sampling)),
        max_tokens=message.max_tokens if message.HasField("max_tokens") else None,
        stop=tuple(message.stop),
        ignore_end=message.ignore_end,
    )


def _event_of(piece: Piece) -> pb.GenerateEvent:
    finish = None
    if completion := piece.completion:
        finish = pb.Finish(
            reason=completion.finish_reason,
            prompt_tokens=completion.prompt_tokens,
            prefill_tokens_per_s=completion.prefill_tokens_per_s,
            decode_tokens_per_s=completion.decode_tokens_per_s,
            stages=map(stage_status, completion.stages),
            cached_tokens=completion.cached_tokens,
        )
    return pb.GenerateEvent(text=piece.text, tokens=piece.tokens, finish=finish)
