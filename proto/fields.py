"""Between messages and the plain records whose fields have the same names."""

from collections.abc import Mapping
from typing import Any

from google.protobuf.message import Message


def set_fields(message: Message) -> dict[str, Any]:
    """Only what the sender has set, so that a record's own defaults fill the rest."""
    return {field.name: dict(value) if isinstance(value, Mapping) else value for field, value in message.ListFields()}
