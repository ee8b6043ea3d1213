"""OpenAI's Responses API, with no stored state."""

import secrets
import time
from collections.abc import Iterator
from itertools import count
from typing import Any

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic import Field

from ....engine.errors import RequestError
from ....engine.requests.outputs import Completion, Piece, ToolCall
from ....engine.requests.request import Chat, Message, Request
from ....engine.sampling.params import Sampling
from ..framing import Json
from ..schemas import Body, List, ResponseFormat, body_of
from .common import Kind, call, function, parts_of, respond, thinking, unsupported

router = APIRouter()

_ITEMS = {"reasoning": "reasoning", "text": "message", "call": "function_call"}
_TEXTS = {"reasoning": "reasoning_text", "message": "output_text", "function_call": "function_call_arguments"}


class _Text(Body):
    format: ResponseFormat | None = None


class ResponsesBody(Body):
    input: str | List[Json]
    instructions: str = ""
    max_output_tokens: int | None = None
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    tools: List[Json] = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: Json | None = None
    previous_response_id: str = ""
    conversation: str | Json = ""
    background: bool = False

    def request(self) -> Request:
        if self.previous_response_id or self.conversation or self.background:
            raise RequestError("no response is stored: send the whole conversation as input, and wait for the answer")
        messages: list[Message] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input:
            _add_item(messages, item)
        if others := [tool.get("type") for tool in self.tools if tool.get("type") != "function"]:
            raise unsupported("a tool", others[0])
        tools = [function(tool.get("name"), tool.get("description"), tool.get("parameters")) for tool in self.tools]
        choice, effort = self.tool_choice, (self.reasoning or {}).get("effort")
        wanted = choice if isinstance(choice, str) else function(choice.get("name"), None, None)
        variables = thinking(effort != "none" if effort else None)
        return Request(
            prompt=Chat(messages, tools, wanted, self.parallel_tool_calls, variables),
            sampling=Sampling.of(temperature=self.temperature, top_p=self.top_p),
            max_tokens=self.max_output_tokens,
            json_schema=self.text.format and self.text.format.schema_to_enforce(),
        )


def _add_item(messages: list[Message], item: Json) -> None:
    match item.get("type", "message"):
        case "message":
            messages.append({"role": item.get("role"), "content": _content(item.get("content"))})
        case "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant"})
            made = call(item.get("call_id"), item.get("name"), item.get("arguments"))
            messages[-1].setdefault("tool_calls", []).append(made)
        case "function_call_output":
            messages.append(
                {"role": "tool", "tool_call_id": item.get("call_id"), "content": _content(item.get("output"))}
            )
        case "reasoning":  # templates leave earlier thinking out
            pass
        case other:
            raise unsupported("an input item", other)


def _content(content: Any) -> Any:
    def renamed(part: Any) -> Any:
        is_text = isinstance(part, dict) and part.get("type") in ("input_text", "output_text")
        return part | {"type": "text"} if is_text else part

    return list(map(renamed, content)) if isinstance(content, list) else content


class _ResponseWriter:
    def __init__(self, model: str, body: ResponsesBody, sampling: Sampling) -> None:
        self._numbers, self._has_begun = count(), False
        self._items: list[Json] = []
        self._response: Json = {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": model,
            "output": self._items,
            "store": False,
            "tools": body.tools,
            "tool_choice": body.tool_choice,
            "parallel_tool_calls": body.parallel_tool_calls,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
        }

    def events(self, piece: Piece) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            yield from (self._event(name, response=self._response) for name in ("created", "in_progress"))
        for kind, text, tool_call in parts_of(piece):
            if tool_call or not self._items or self._items[-1]["type"] != _ITEMS[kind]:
                yield from self._close_item("completed")
                yield from self._open_item(kind, tool_call)
            holder, key = self._text_holder()
            holder[key] += text
            yield self._text_event("delta", delta=text)
        if whole := piece.completion:
            status = "incomplete" if whole.finish_reason == "length" else "completed"
            yield from self._close_item(status)
            details = {"reason": "max_output_tokens"} if status == "incomplete" else None
            self._response |= {"status": status, "incomplete_details": details, "usage": _usage(whole)}
            yield self._event(status, response=self._response)

    def whole(self) -> Json:
        return self._response

    def _open_item(self, kind: Kind, tool_call: ToolCall | None) -> Iterator[Json]:
        item: Json = {"id": f"item_{secrets.token_hex(12)}", "type": _ITEMS[kind], "status": "in_progress"}
        if tool_call:
            item |= {"call_id": tool_call.id, "name": tool_call.name, "arguments": ""}
        else:
            item |= {"content": [], "role": "assistant"} if kind == "text" else {"content": [], "summary": []}
        self._items.append(item)
        yield self._item_event("output_item.added", item=item)
        if not tool_call:
            item["content"].append({"type": _TEXTS[item["type"]], "text": "", "annotations": []})
            yield self._item_event("content_part.added", part=item["content"][0])

    def _close_item(self, status: str) -> Iterator[Json]:
        if self._items:
            item, (holder, key) = self._items[-1], self._text_holder()
            item["status"] = status
            yield self._text_event("done", **{key: holder[key]}, **({"name": item["name"]} if holder is item else {}))
            if holder is not item:
                yield self._item_event("content_part.done", part=holder)
            yield self._item_event("output_item.done", item=item)

    def _text_holder(self) -> tuple[Json, str]:
        item = self._items[-1]
        return (item["content"][0], "text") if "content" in item else (item, "arguments")

    def _text_event(self, what: str, **fields: Any) -> Json:
        return self._item_event(f"{_TEXTS[self._items[-1]['type']]}.{what}", logprobs=[], **fields)

    def _item_event(self, name: str, /, **fields: Any) -> Json:
        place = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1, "content_index": 0}
        return self._event(name, **place, **fields)

    def _event(self, name: str, /, **fields: Any) -> Json:
        """It shares the writer's state, so it is to be encoded before the next event is drawn."""
        return {"type": f"response.{name}", "sequence_number": next(self._numbers), **fields}


def _usage(whole: Completion) -> Json:
    asked, answered = len(whole.prompt_tokens), len(whole.tokens)
    details = {"input_tokens_details": {"cached_tokens": whole.cached_tokens}, "output_tokens_details": {}}
    return {"input_tokens": asked, "output_tokens": answered, "total_tokens": asked + answered, **details}


@router.post("/v1/responses")
async def responses(http: HttpRequest) -> Response:
    body, request = await body_of(http, ResponsesBody, ResponsesBody.request)
    deployment = http.app.state.cluster.deployment(body.model)
    sampling = request.sampling.with_defaults(deployment.model.sampling_defaults)  # the response reports it
    writer = _ResponseWriter(body.model or deployment.name, body, sampling)
    return respond(http, body.model, request, writer, body.stream)
