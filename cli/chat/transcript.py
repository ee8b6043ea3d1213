"""Writes a conversation to a file."""

import json
import os
from collections.abc import Sequence
from pathlib import Path

from ...engine.errors import LayerlineError
from ...engine.requests.request import Message
from ...proto.auth.private_files import write_private


def save_transcript(path: Path, model: str, messages: Sequence[Message], may_replace: bool) -> None:
    """As JSON if the file is named so, and otherwise as Markdown. Images are left out."""
    if os.path.lexists(path) and not may_replace:
        raise LayerlineError(f"{path} exists: give another name")
    if not os.path.isdir(path.parent):
        raise LayerlineError(f"{path.parent} is not a folder: make it, or give another name")
    plain = [{"role": message["role"], "content": _text_of(message)} for message in messages]
    if path.suffix.lower() == ".json":
        text = json.dumps({"version": 1, "model": model, "messages": plain}, ensure_ascii=False, indent=2)
    else:
        text = "\n\n".join(f"## {message['role'].capitalize()}\n\n{message['content']}" for message in plain)
    try:
        write_private(path, f"{text}\n".encode(errors="replace"))
    except (OSError, ValueError) as error:
        raise LayerlineError(f"cannot write {path} ({getattr(error, 'strerror', error)}): give another name") from None


def _text_of(message: Message) -> str:
    content = message["content"]
    return content if isinstance(content, str) else "\n".join(part.get("text", "[image]") for part in content)
