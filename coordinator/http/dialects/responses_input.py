"""Turns a request of OpenAI's Responses API into a chat."""

import json
from collections.abc import Iterator
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

from pydantic import Field

from ....engine.errors import RequestError
from ....engine.requests.request import Chat, Message, Request
from ....engine.sampling.params import Sampling
from ...request_limits import MAX_BYTES_WITH_IMAGES, MAX_REQUEST_BYTES
from ..bodies import Body, List, Whole
from ..framing import Json
from ..image_parts import image_letters, with_openai_image
from ..schemas import ResponseFormat, ThinkingBody
from ..tool_results import result_parts
from .common import call, function, unsupported
from .response_store import ResponseStore

_TEXT_INPUT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_HOSTED_CALLS = ("web_search_call", "file_search_call", "image_generation_call", "code_interpreter_call")


class OfferedTool(NamedTuple):
    """The model sees each as a function. A custom tool's text is its one argument, `input`."""

    name: str
    namespace: str | None
    is_custom: bool
    function: Json


class _Text(Body):
    format: ResponseFormat | None = None


class ResponsesBody(ThinkingBody):
    image_field: ClassVar[str] = "input"

    input: str | List[Json] = Field(default_factory=list)
    instructions: str = ""
    max_output_tokens: Whole | None = None
    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    tools: List[Json] = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    previous_response_id: str = ""
    store: bool = True
    truncation: str = "disabled"
    conversation: str | Json = ""
    background: bool = False
    top_logprobs: Whole = 0

    @cached_property
    def offered(self) -> dict[str, OfferedTool]:
        """By the name that the model sees."""
        return {tool.function["function"]["name"]: tool for given in self.tools for tool in _offered(given, None)}

    def items(self, store: ResponseStore, tenant: str) -> list[Json]:
        """The whole conversation, with what is stored filled in."""
        room = MAX_REQUEST_BYTES

        def stored(identifier: Any, prefix: str) -> Any:
            nonlocal room
            source, images = store.get(tenant, identifier, prefix)
            if (room := room - len(source)) < 0:
                raise RequestError(f"the stored items come to over {MAX_REQUEST_BYTES >> 20} MiB: refer to fewer")
            value = json.loads(source)
            for part, image in zip(_image_parts(value), images, strict=True):
                part["image_url"] = image
            return value

        items = stored(self.previous_response_id, "resp_") if self.previous_response_id else []
        for item in [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self.input:
            is_reference = item.get("type") == "item_reference" or item.keys() == {"id"}
            items.append(stored(item.get("id"), "item_") if is_reference else item)
        if image_letters(items) > MAX_BYTES_WITH_IMAGES:
            raise RequestError(
                f"the conversation has over {MAX_BYTES_WITH_IMAGES >> 20} MiB of images: begin a new one"
            )
        return items

    def request(self, items: list[Json]) -> Request:
        if self.conversation or self.background:
            raise RequestError("conversation and background are not supported: use previous_response_id, and wait")
        if self.top_logprobs:
            raise RequestError("this route gives no log-probabilities: use /v1/chat/completions")
        messages: list[Message] = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for item in items:
            _add_item(messages, item)
        choice = self.tool_choice
        chat = Chat(
            messages,
            [tool.function for tool in self.offered.values()],
            choice if isinstance(choice, str) else function(_full_name(choice.get("namespace"), choice), None, None),
            self.parallel_tool_calls,
            truncate=self.truncation == "auto",
            **self.thinking_fields(),
        )
        return Request(
            prompt=chat,
            sampling=Sampling.of(temperature=self.temperature, top_p=self.top_p),
            max_tokens=self.max_output_tokens,
            json_schema=self.text.format and self.text.format.schema_to_enforce(),
        )


def take_images(items: list[Json]) -> list[str]:
    """Leaves an empty URL in place of each."""
    images = []
    for part in list(_image_parts(items)):
        images.append(with_openai_image(part)["image_url"])
        part.clear()
        part |= {"type": "input_image", "image_url": ""}
    return images


def _image_parts(items: Any) -> Iterator[Json]:
    for item in items if isinstance(items, list) else ():
        for parts in item.get("content"), item.get("output"):
            yield from (
                part for part in (parts if isinstance(parts, list) else ()) if with_openai_image(part) is not part
            )


def _offered(tool: Any, namespace: str | None) -> Iterator[OfferedTool]:
    """Hosted tools, such as web_search, are skipped: nothing here could run them."""
    kind = tool.get("type") if isinstance(tool, dict) else None
    if kind == "namespace" and namespace is None and isinstance(tool.get("tools"), list):
        for member in tool["tools"]:
            yield from _offered(member, str(tool.get("name")))
    elif kind in ("function", "custom"):
        description, parameters, form = tool.get("description") or "", tool.get("parameters"), tool.get("format")
        if kind == "custom" and isinstance(form, dict) and form.get("definition"):
            description = f"{description}\n\n`input` follows this {form.get('syntax')} grammar:\n{form['definition']}"
        described = function(_full_name(namespace, tool), description, _TEXT_INPUT if kind == "custom" else parameters)
        yield OfferedTool(str(tool.get("name")), namespace, kind == "custom", described)


def _full_name(namespace: Any, named: Json) -> str:
    name = str(named.get("name") or "")
    return f"{str(namespace).rstrip('_')}__{name}" if namespace else name


def _add_item(messages: list[Message], item: Json) -> None:
    """An assistant's reasoning, text and calls are items of their own, and one message."""
    kind, last = item.get("type") or "message", messages[-1] if messages else {}
    is_answer = kind in ("reasoning", "function_call", "custom_tool_call") or item.get("role") == "assistant"
    has_room = kind in ("function_call", "custom_tool_call") or last.keys() <= {"role", "reasoning_content"}
    if is_answer and not (last.get("role") == "assistant" and has_room):
        messages.append(last := {"role": "assistant"})
    match kind:
        case "message" if is_answer:
            last["content"] = _content(item.get("content"))
        case "message":
            messages.append({"role": item.get("role"), "content": _content(item.get("content"))})
        case "reasoning":
            parts = item["content"] if isinstance(item.get("content"), list) else []
            last["reasoning_content"] = "".join(str(part.get("text", "")) for part in parts if isinstance(part, dict))
        case "function_call" | "custom_tool_call":
            arguments = item.get("arguments") if kind == "function_call" else {"input": item.get("input")}
            made = call(item.get("call_id"), _full_name(item.get("namespace"), item), arguments)
            last.setdefault("tool_calls", []).append(made)
        case "function_call_output" | "custom_tool_call_output":
            content = _content(result_parts(item.get("output")))
            messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": content})
        case _ if kind not in _HOSTED_CALLS:
            raise unsupported("an input item", kind)


def _content(content: Any) -> Any:
    def renamed(part: Any) -> Any:
        if isinstance(part, dict) and part.get("type") == "refusal":
            return {"type": "text", "text": part.get("refusal")}
        is_text = isinstance(part, dict) and part.get("type") in ("input_text", "output_text")
        return part | {"type": "text"} if is_text else with_openai_image(part)

    return list(map(renamed, content)) if isinstance(content, list) else content
