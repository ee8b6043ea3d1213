"""The gRPC service on --listen: clients, and the enrolment of workers."""

import asyncio
from typing import Any

from ...engine import errors
from ...engine.requests.embedding import Pooled, PoolRequest
from ...engine.requests.json_input import MAX_TOKEN_VALUES, MAX_VALUES, JsonAllowance, TooManyValuesError
from ...engine.requests.outputs import Piece
from ...engine.requests.request import MAX_CHOICES, Chat, Message, Request
from ...engine.requests.resume import Received, Resume
from ...engine.sampling.params import Sampling, check_range
from ...proto import coordinator_pb2 as pb
from ...proto.convert import pack_scores, set_fields
from ...proto.coordinator_pb2_grpc import CoordinatorServicer
from ...proto.net.channels import ACCEPTED
from ..allowed_models import AllowedModels
from ..cluster import Cluster
from ..request_limits import SMALL_BYTES, aside, has_many_scores
from ..security.access import Access
from ..security.gate import Context, explained, secret_in
from ..serving.accounting import Caller
from ..serving.admission import generate, pool
from ..stalls import from_client
from ..telemetry.status import fleet_status, stage_status
from .enrolment import enrol
from .pooling import embed_events, embed_request_of, rerank_request_of

_FEW_MESSAGES = 256


class CoordinatorService(CoordinatorServicer):
    def __init__(self, cluster: Cluster, access: Access, control_port: int) -> None:
        self._cluster, self._access, self._control_port = cluster, access, control_port

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> None:
        caller = self._caller(context)
        async with explained(context):
            deployment = AllowedModels(self._cluster, caller).deployment(request.model)
            asked = await asyncio.to_thread(_request_of, request) if _is_large(request) else _request_of(request)
            async with generate(deployment, [asked], request.model, caller) as reply:
                await from_client(context.send_initial_metadata([ACCEPTED]))
                checkpoint = reply.checkpoint
                async for piece in reply.pieces():
                    is_long = has_many_scores([piece])
                    event = await asyncio.to_thread(_event_of, piece) if is_long else _event_of(piece)
                    event.checkpoint, checkpoint = checkpoint, ""
                    await from_client(context.write(event))

    async def Embed(self, request: pb.EmbedRequest, context: Context) -> None:
        async with explained(context):
            asked = await aside(request.ByteSize(), lambda: embed_request_of(request))
            for event in embed_events(await self._pool(request.model, asked, context)):
                await from_client(context.write(event))

    async def Rerank(self, request: pb.RerankRequest, context: Context) -> pb.RerankReply:
        async with explained(context):
            asked = await aside(request.ByteSize(), lambda: rerank_request_of(request))
            pooled = await self._pool(request.model, asked, context)
            return pb.RerankReply(scores=pooled.values.tolist(), tokens=pooled.tokens)

    async def Status(self, request: pb.StatusRequest, context: Context) -> pb.FleetStatus:
        return AllowedModels(self._cluster, self._caller(context)).narrowed(fleet_status(self._cluster))

    async def Enrol(self, request: pb.EnrolRequest, context: Context) -> pb.Enrolment:
        async with explained(context):
            secret = secret_in(context.invocation_metadata())
            return enrol(self._cluster, self._access, self._control_port, request, secret)

    async def _pool(self, model: str, request: PoolRequest, context: Context) -> Pooled:
        caller = self._caller(context)
        return await pool(AllowedModels(self._cluster, caller).deployment(model), request, model, caller)

    def _caller(self, context: Context) -> Caller:
        return self._access.caller_of(secret_in(context.invocation_metadata()))


def _is_large(message: pb.GenerateRequest) -> bool:
    """`ByteSize` would copy every image."""
    turns = message.chat.messages
    return len(turns) > _FEW_MESSAGES or any(turn.images for turn in turns) or message.ByteSize() > SMALL_BYTES


def _request_of(message: pb.GenerateRequest) -> Request:
    given, allowance = set_fields(message), JsonAllowance()
    if len(message.tokens.ids) > MAX_TOKEN_VALUES or len(message.chat.messages) > MAX_VALUES // 3:
        raise TooManyValuesError("the prompt")
    return Request(
        prompt=_chat_of(message.chat, allowance) if "chat" in given else given.get("text", list(message.tokens.ids)),
        sampling=Sampling(**set_fields(message.sampling)),
        max_tokens=given.get("max_tokens"),
        stop=tuple(message.stop),
        ignore_end=message.ignore_end,
        grammar=given.get("grammar"),
        json_schema=_json(allowance, message.json_schema, "json_schema", dict) if "json_schema" in given else None,
        n=given.get("n", 1),
        resume=_resume_of(message.resume),
    )


def _resume_of(resume: pb.Resume) -> Resume:
    check_range("the number of choices to resume", len(resume.choices), 0, MAX_CHOICES)
    choices = [Received(one.tokens, one.written_bytes, one.call_id, one.is_finished) for one in resume.choices]
    return Resume(resume.checkpoint, choices)


def _chat_of(chat: pb.Chat, allowance: JsonAllowance) -> Chat:
    return Chat(
        [_message_of(turn, allowance) for turn in chat.messages],
        _json(allowance, chat.tools_json or "[]", "tools_json", list),
        _json(allowance, chat.tool_choice_json or '"auto"', "tool_choice_json", str | dict),
        not chat.single_tool_call,
        _json(allowance, chat.template_kwargs_json or "{}", "template_kwargs_json", dict),
        chat.reasoning_effort if chat.HasField("reasoning_effort") else None,
        chat.thinking_budget if chat.HasField("thinking_budget") else None,
        chat.continue_final_message,
        chat.truncate,
    )


def _message_of(turn: pb.ChatMessage, allowance: JsonAllowance) -> Message:
    given = {name: value for name, value in set_fields(turn).items() if name != "images"}
    message = given | _json(allowance, turn.more_json or "{}", "more_json", dict)
    if not turn.images:
        return message
    content, images = message.get("content"), [{"type": "image", "data": data} for data in turn.images]
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}] if content else []
    places = [index for index, part in enumerate(parts) if part == {"type": "image"}]
    if places and len(places) != len(images):
        raise errors.RequestError(f"a message has {len(images)} images and {len(places)} parts for them: give one each")
    for index, image in zip(places, images, strict=False):
        parts[index] = image
    return message | {"content": parts if places else images + parts}


def _json(allowance: JsonAllowance, text: str, name: str, kind: Any) -> Any:
    value = allowance.parse(text, name)
    if not isinstance(value, kind):
        raise errors.RequestError(f"{name} holds the wrong kind of JSON value: see coordinator.proto")
    return value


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
            reasoning_tokens=completion.reasoning_tokens,
            stop_string=completion.stop_string,
            dropped_messages=completion.dropped_messages,
        )
    return pb.GenerateEvent(
        text=piece.text,
        tokens=piece.tokens,
        finish=finish,
        reasoning=piece.reasoning,
        tool_calls=[pb.ToolCall(**vars(call)) for call in piece.tool_calls],
        logprobs=[pack_scores(*scores) for scores in piece.logprobs],
        index=piece.index,
        call_deltas=[pb.ToolCall(**vars(delta)) for delta in piece.call_deltas],
    )
