"""Checks messages in OpenAI's form, and brings them into the form that chat templates take."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

from ..errors import RequestError
from ..images import is_image
from ..requests.json_input import JsonAllowance, NotJsonError, TooManyValuesError, load_json
from ..requests.request import Message

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}

ImageText = Callable[[dict[str, Any], str, str], str]  # (a part, where it is, its message's role) -> what stands for it


def template_messages(messages: Sequence[Any], image_text: ImageText) -> list[Message]:
    if not messages:
        raise RequestError("messages is empty: send at least one")
    allowance = JsonAllowance()
    checked = [_message(message, f"messages[{index}]", allowance, image_text) for index, message in enumerate(messages)]
    return with_whole_characters(checked)


def with_whole_characters(value: Any) -> Any:
    """A client that cuts text at a UTF-16 unit leaves half an emoji, which becomes U+FFFD."""
    if isinstance(value, str):
        return value if value.isascii() else value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if isinstance(value, list | tuple):
        return list(map(with_whole_characters, value))
    if isinstance(value, dict):
        return {with_whole_characters(key): with_whole_characters(item) for key, item in value.items()}
    return value


def _message(message: Any, where: str, allowance: JsonAllowance, image_text: ImageText) -> Message:
    role = message.get("role") if isinstance(message, dict) else None
    if not isinstance(role, str) or role not in _ROLES:
        raise RequestError(f"{where} has no valid role: use one of {', '.join(_ROLES)}")
    if message.get("content") is None and role != "assistant":
        raise RequestError(f"{where} has no content: add it")
    result: Message = {
        "role": _ROLES[role],
        "content": _text(message.get("content"), f"{where}.content", role, image_text),
    }
    result |= {key: message[key] for key in ("name", "tool_call_id", "reasoning_content") if _has_text(message, key)}
    if "reasoning_content" not in result and _has_text(message, "reasoning"):
        result["reasoning_content"] = message["reasoning"]
    if calls := message.get("tool_calls"):
        result["tool_calls"] = [
            _call(call, where, allowance) for call in (calls if isinstance(calls, list) else [None])
        ]
    return result


def _text(content: Any, where: str, role: str, image_text: ImageText) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list) or not all(isinstance(part, dict) for part in content):
        raise RequestError(f"{where} is neither text nor a list of parts: correct it")
    pieces = []
    for at, part in enumerate(content):
        if is_image(part):
            pieces.append(image_text(part, f"{where}[{at}]", role))
        elif part.get("type") == "text" and isinstance(part.get("text"), str):
            pieces += "\n" * (at > 0 and not is_image(content[at - 1])), part["text"]
        else:
            kind = str(part.get("type"))[:40]
            raise RequestError(
                f"{where} has a part of type {kind!r} with no text, and only text and images are supported: remove it"
            )
    return "".join(pieces)


def _call(call: Any, where: str, allowance: JsonAllowance) -> dict[str, Any]:
    try:
        name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
        arguments = _arguments(arguments, f"{where}.tool_calls", allowance) if isinstance(arguments, str) else arguments
        if isinstance(name, str) and isinstance(arguments, dict):
            return {
                "id": str(call.get("id", "")),
                "type": "function",
                "function": {"name": name, "arguments": arguments},
            }
    except TooManyValuesError:
        raise
    except (KeyError, TypeError, AttributeError, RequestError):
        pass
    raise RequestError(f"{where}.tool_calls is malformed: give each a function with a name, and JSON arguments")


def _arguments(source: str, where: str, allowance: JsonAllowance) -> Any:
    """An earlier call may have been cut off, or never have been JSON. It keeps what can be read of it."""
    try:
        value = load_json(source, where)
    except NotJsonError:
        from pydantic_core import from_json

        value = None
        with suppress(ValueError):
            value = from_json(with_whole_characters(source), allow_partial="trailing-strings")
    allowance.admit(value, where)
    return value if isinstance(value, dict) else {}


def _has_text(message: dict[str, Any], key: str) -> bool:
    return isinstance(message.get(key), str) and message[key] != ""
