"""Anthropic's Messages API."""

import json
import secrets
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic import Field

from ....engine.kv_cache.streaming import ENDLESS
from ....engine.requests.outputs import Completion, Piece
from ....engine.requests.request import Chat, Message, Request
from ....engine.sampling.params import Sampling
from ..bodies import Body, List, Whole, body_of
from ..callers import models_of
from ..framing import Json
from ..image_parts import with_openai_image
from ..responses import json_response
from ..schemas import ThinkingBody
from ..tool_results import result_parts
from .common import call, function, parts_of, respond, unsupported

router = APIRouter()

_BLOCKS = {  # by kind of part: (the block's type, its delta's type, the key of both's text)
    "reasoning": ("thinking", "thinking_delta", "thinking"),
    "text": ("text", "text_delta", "text"),
    "call": ("tool_use", "input_json_delta", "partial_json"),
}


class _Turn(Body):
    role: Literal["user", "assistant", "system"]
    content: str | List[Json]


class _ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Output(Body):
    format: Json | None = None
    effort: str | None = None


class MessagesBody(ThinkingBody):
    image_field: ClassVar[str] = "messages"

    messages: List[_Turn]
    system: str | List[Json] = ""
    max_tokens: Whole | None = None
    stop_sequences: List[str] = Field(default_factory=list)
    stream: bool = False
    temperature: float | None = None
    top_k: Whole | None = None
    top_p: float | None = None
    tools: List[Json] = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice()
    output_config: _Output = _Output()

    def request(self) -> Request:
        blocks = [{"type": "text", "text": self.system}] if isinstance(self.system, str) else self.system
        system = [block for block in map(_without_billing, blocks) if block.get("text") != ""]
        messages: list[Message] = [{"role": "system", "content": system}] if system else []
        messages += [message for turn in self.messages for message in _messages(turn)]
        # Hosted tools, such as web_search, have no schema, and nothing here could run them.
        offered = (tool for tool in self.tools if tool.get("type") in (None, "custom"))
        tools = [function(tool.get("name"), tool.get("description"), tool.get("input_schema")) for tool in offered]
        choice = self.tool_choice
        wanted = {"any": "required", "tool": function(choice.name, None, None)}.get(choice.type, choice.type)
        chat = Chat(
            messages,
            tools,
            wanted,
            not choice.disable_parallel_tool_use,
            **self.thinking_fields(self.output_config.effort),
            continue_final_message=True,
        )
        return Request(
            prompt=chat,
            sampling=Sampling.of(temperature=self.temperature, top_k=self.top_k, top_p=self.top_p),
            max_tokens=self.max_tokens,
            stop=self.stop_sequences,
            json_schema=(self.output_config.format or {}).get("schema"),
        )


def _without_billing(block: Json) -> Json:
    """Claude Code's first line differs in every request, and would keep all that follows out of the prefix cache."""
    text = block.get("text")
    is_billing = isinstance(text, str) and text.startswith("x-anthropic-billing-header:")
    return block | {"text": str(text).partition("\n")[2].lstrip()} if is_billing else block


def _messages(turn: _Turn) -> Iterator[Message]:
    """A turn's tool results become messages of their own."""
    message: dict[str, Any] = {"role": turn.role, "content": []}
    for block in [{"type": "text", "text": turn.content}] if isinstance(turn.content, str) else turn.content:
        match block.get("type"):
            case "text" | "image":
                message["content"].append(with_openai_image(block))
            case "redacted_thinking" | "server_tool_use" | "web_search_tool_result":  # from Anthropic's own servers
                pass
            case "thinking":
                message["reasoning_content"] = block.get("thinking")
            case "tool_use":
                message.setdefault("tool_calls", []).append(
                    call(block.get("id"), block.get("name"), block.get("input"))
                )
            case "tool_result":
                yield {
                    "role": "tool",
                    "tool_call_id": block.get("tool_use_id"),
                    "content": result_parts(block.get("content")),
                }
            case other:
                raise unsupported("content", other)
    if message["content"] or "tool_calls" in message or message.get("reasoning_content"):
        yield message


class _MessageWriter:
    def __init__(self, model: str, streams: bool) -> None:
        self._streams = streams
        self._blocks: list[Json] = []
        self._message: Json = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model,
        }
        self._has_begun = False

    def events(self, piece: Piece) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            blank = {"content": [], "stop_reason": None, "stop_sequence": None}
            usage = {"input_tokens": 0, "output_tokens": 0}  # the last event has the counts
            yield {"type": "message_start", "message": self._message | blank | {"usage": usage}}
        for kind, text, tool_call in parts_of(piece, self._streams):
            block_type, delta_type, key = _BLOCKS[kind]
            last = self._blocks[-1] if self._blocks else {}
            if (last.get("type"), last.get("id")) != (block_type, tool_call and tool_call.id):
                yield from self._close_block()
                fields = {"id": tool_call.id, "name": tool_call.name, "input": {}} if tool_call else {key: ""}
                self._blocks.append({"type": block_type, **fields} | ({"signature": ""} if kind == "reasoning" else {}))
                yield self._block_event("start", content_block=dict(self._blocks[-1]))
            if not self._streams:
                self._blocks[-1] |= {"input": json.loads(text)} if tool_call else {key: self._blocks[-1][key] + text}
            yield self._block_event("delta", delta={"type": delta_type, key: text})
        if whole := piece.completion:
            yield from self._close_block()
            ending, usage = self._ending(whole), _usage(whole)
            self._message |= ending | {"content": self._blocks, "usage": usage}
            yield {"type": "message_delta", "delta": ending, "usage": usage}
            yield {"type": "message_stop"}

    def whole(self) -> Json:
        return self._message

    def _close_block(self) -> list[Json]:
        return [self._block_event("stop")] if self._blocks else []

    def _block_event(self, what: str, **fields: Any) -> Json:
        return {"type": f"content_block_{what}", "index": len(self._blocks) - 1, **fields}

    def _ending(self, whole: Completion) -> Json:
        stop = whole.stop_string
        reasons = {"length": "max_tokens", "tool_calls": "tool_use", "stop": "stop_sequence" if stop else "end_turn"}
        return {"stop_reason": reasons[whole.finish_reason], "stop_sequence": stop}


def _usage(whole: Completion) -> Json:
    computed = len(whole.prompt_tokens) - whole.cached_tokens
    return {
        "input_tokens": computed,
        "cache_read_input_tokens": whole.cached_tokens,
        "output_tokens": len(whole.tokens),
    }


@router.post("/v1/messages")
async def messages(http: HttpRequest) -> Response:
    body, request = await body_of(http, MessagesBody, MessagesBody.request)
    deployment = models_of(http).deployment(body.model)
    writer = _MessageWriter(body.model or deployment.name, body.stream)
    return respond(http, body.model, request, writer, body.stream)


@router.post("/v1/messages/count_tokens")
async def count_tokens(http: HttpRequest) -> Response:
    def count(body: MessagesBody) -> int:
        return len(models_of(http).deployment(body.model).prepare(body.request(), ENDLESS).tokens)

    _, tokens = await body_of(http, MessagesBody, count)
    return json_response({"input_tokens": tokens})
