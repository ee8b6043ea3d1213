"""What tools return besides text."""

import json
from typing import Any

from .image_parts import with_openai_image


def result_parts(content: Any) -> Any:
    """A tool's result as text and images. An agent cannot take a file out of its history, so that is a note."""

    def converted(part: Any) -> Any:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind == "tool_reference":
            return {"type": "text", "text": f"The tool {part.get('tool_name')} is now available."}
        if kind == "search_result":
            return {"type": "text", "text": json.dumps(part, ensure_ascii=False)}
        if kind in ("document", "file", "input_file"):
            return {"type": "text", "text": f"[{kind.removeprefix('input_')} left out: this model reads no files]"}
        return with_openai_image(part)

    return list(map(converted, content)) if isinstance(content, list) else content or ""
