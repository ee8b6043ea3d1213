"""What tools return besides text."""

import json
from typing import Any


def result_parts(content: Any) -> Any:
    """A tool's result as text parts. An agent cannot take a picture out of its history, so that becomes a note."""

    def as_text(part: Any) -> Any:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "tool_reference":
            return {"type": "text", "text": f"The tool {part.get('tool_name')} is now available."}
        if kind == "search_result":
            return {"type": "text", "text": json.dumps(part, ensure_ascii=False)}
        if kind in ("image", "image_url", "input_image", "document", "file", "input_file"):
            return {
                "type": "text",
                "text": f"[{kind.removeprefix('input_').removesuffix('_url')} left out: this model reads text only]",
            }
        return part

    return list(map(as_text, content)) if isinstance(content, list) else content or ""
