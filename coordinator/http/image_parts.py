"""Images as each API spells them, brought into OpenAI's form. They are decoded when the prompt is prepared."""

from collections.abc import Iterator
from typing import Any

from ...engine.images import base64_part

_HOLDERS = (None, "message", "tool_result", "function_call_output", "custom_tool_call_output")  # of parts, by type


def with_openai_image(part: Any) -> Any:
    """Any other part stays as it is."""
    if (found := _image_in(part)) is None:
        return part
    text, is_base64 = found
    return base64_part(text) if is_base64 else {"type": "image_url", "image_url": text}


def image_letters(items: Any) -> int:
    """The length of the images in any API's messages. None of these strings can become a prompt's text."""
    return sum(len(text) for text in _image_texts(items) if isinstance(text, str))


def _image_texts(items: Any) -> Iterator[Any]:
    for item in items if isinstance(items, list) else ():
        if found := _image_in(item):
            yield found[0]
        elif isinstance(item, dict) and item.get("type") in _HOLDERS:
            yield from item["images"] if isinstance(item.get("images"), list) else ()  # Ollama's
            yield from _image_texts(item.get("content"))
            yield from _image_texts(item.get("output"))


def _image_in(part: Any) -> tuple[str, bool] | None:
    """(its text, whether that is base64 rather than a URL). A stored file's id gives an empty URL."""
    match part:
        case {"type": "image", "source": {"data": str(data)}} | {"type": "image", "data": str(data)}:  # or MCP's
            return data, True
        case {"type": "image_url" | "input_image", "image_url": str(url) | {"url": str(url)}}:
            return url, False
        case {"type": "image", "source": {"url": str(url)}}:
            return url, False
        case {"type": "image", "source": _} | {"type": "input_image"}:
            return "", False
    return None
