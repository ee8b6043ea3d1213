"""OpenAI's Responses API."""

import secrets
import time
from collections.abc import Callable, Iterator
from itertools import count
from typing import Any

from fastapi import APIRouter, Response
from fastapi import Request as HttpRequest
from pydantic_core import from_json

from ....engine.requests.outputs import CallDelta, Completion, Piece, ToolCall
from ....engine.requests.request import Request
from ....engine.sampling.params import Sampling
from ..bodies import body_of
from ..callers import caller_of, models_of
from ..framing import Json
from ..image_parts import image_letters
from .common import Kind, parts_of, respond
from .response_store import ResponseStore
from .responses_input import ResponsesBody, take_images

router = APIRouter()

_TEXTS = {  # by an item's type: the name of its text in events
    "reasoning": "reasoning_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}


class _ResponseWriter:
    def __init__(self, model: str, body: ResponsesBody, sampling: Sampling, keep: Callable[[Json], None]) -> None:
        """`keep` gets the response before the client learns that it is complete."""
        self._body, self._keep, self._numbers, self._has_begun = body, keep, count(), False
        self._open: tuple[Kind, str | None] | None = None  # the last item's kind, and its call's id
        self._items: list[Json] = []
        self._response: Json = {
            "id": f"resp_{secrets.token_hex(12)}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            "model": model,
            "output": self._items,
            "store": body.store,
            "previous_response_id": body.previous_response_id or None,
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
        for kind, text, tool_call in parts_of(piece, self._body.stream):
            if self._open != (kind, tool_call and tool_call.id):
                yield from self._close_item("completed")
                yield from self._open_item(kind, tool_call)
            holder, key = self._text_holder()
            holder[key] += text
            if key != "input":  # a custom tool's text is known only when its call's JSON is whole
                yield self._text_event("delta", delta=text)
        if whole := piece.completion:
            status = "incomplete" if whole.finish_reason == "length" else "completed"
            yield from self._close_item(status)
            details = {"reason": "max_output_tokens"} if status == "incomplete" else None
            self._response |= {"status": status, "incomplete_details": details, "usage": _usage(whole)}
            self._keep(self._response)
            yield self._event(status, response=self._response)

    def whole(self) -> Json:
        return self._response

    def _open_item(self, kind: Kind, tool_call: CallDelta | ToolCall | None) -> Iterator[Json]:
        self._open = kind, tool_call.id if tool_call else None
        item: Json = {"id": f"item_{secrets.token_hex(12)}", "status": "in_progress"}
        if tool_call:
            tool = self._body.offered[tool_call.name]
            item |= {"call_id": tool_call.id, "name": tool.name} | (
                {"namespace": tool.namespace} if tool.namespace else {}
            )
            item |= (
                {"type": "custom_tool_call", "input": ""}
                if tool.is_custom
                else {"type": "function_call", "arguments": ""}
            )
        else:
            item |= {"type": "message", "role": "assistant"} if kind == "text" else {"type": "reasoning", "summary": []}
            item["content"] = []
        self._items.append(item)
        yield self._item_event("output_item.added", item=item)
        if not tool_call:
            item["content"].append({"type": _TEXTS[item["type"]], "text": "", "annotations": []})
            yield self._item_event("content_part.added", part=item["content"][0])

    def _close_item(self, status: str) -> Iterator[Json]:
        if self._items:
            item, (holder, key) = self._items[-1], self._text_holder()
            item["status"] = status
            if key == "input":
                item[key] = _custom_input(item[key])
                yield self._text_event("delta", delta=item[key])
            yield self._text_event("done", **{key: holder[key]}, **({"name": item["name"]} if holder is item else {}))
            if holder is not item:
                yield self._item_event("content_part.done", part=holder)
            yield self._item_event("output_item.done", item=item)

    def _text_holder(self) -> tuple[Json, str]:
        item = self._items[-1]
        return (
            (item["content"][0], "text") if "content" in item else (item, "input" if "input" in item else "arguments")
        )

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
    return {
        "input_tokens": asked,
        "output_tokens": answered,
        "total_tokens": asked + answered,
        "input_tokens_details": {"cached_tokens": whole.cached_tokens, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": whole.reasoning_tokens},
    }


def _custom_input(arguments: str) -> str:
    """Of a call that may have been cut short."""
    try:
        return str(from_json(arguments, allow_partial="trailing-strings").get("input", ""))
    except ValueError:
        return ""


@router.post("/v1/responses")
async def responses(http: HttpRequest) -> Response:
    store: ResponseStore = http.app.state.responses
    tenant = caller_of(http).tenant

    def read(body: ResponsesBody) -> tuple[list[Json], Request, list[str], int]:
        items = body.items(store, tenant)
        request, recalled = body.request(items), image_letters(items) - image_letters(body.input)
        return items, request, take_images(items), recalled

    def keep(response: Json) -> None:
        if body.store:
            store.put(tenant, response["id"], items + response["output"], images)
            for item in response["output"]:
                store.put(tenant, item["id"], item)

    body, (items, request, images, recalled) = await body_of(http, ResponsesBody, read)
    http.scope["reservation"].grow(recalled)
    deployment = models_of(http).deployment(body.model)
    sampling = request.sampling.with_defaults(deployment.model.sampling_defaults)  # the response reports it
    writer = _ResponseWriter(body.model or deployment.name, body, sampling, keep)
    return respond(http, body.model, request, writer, body.stream)
