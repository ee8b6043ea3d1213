"""In a message's text, a mark stands for each image. So it passes through any reshaping and any chat template."""

import re
import secrets
from typing import Any

_SECRET = secrets.token_hex(8)  # so that nobody can type a mark
MARK = re.compile(f"(IMAGE{_SECRET}N[0-9]+N)")  # in letters that no template escapes or trims


def mark_of(number: int) -> str:
    return f"IMAGE{_SECRET}N{number}N"


def content_parts(text: str, shows_images: bool) -> list[dict[str, Any]]:
    """As templates for images take it. If they are shown, each mark comes right after its image."""
    parts: list[dict[str, Any]] = []
    for at, piece in enumerate(MARK.split(text) if shows_images else [text]):
        parts += [{"type": "image"}] * (at % 2) + [{"type": "text", "text": piece}] * bool(piece)
    return parts or [{"type": "text", "text": ""}]
