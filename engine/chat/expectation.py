"""What an answer may hold besides content. Its grammar and its parser are both made from this."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from ..requests.request import Tool
from .formats import GENERIC, ChatFormat


class Start(Enum):
    """Where the prompt leaves off."""

    OPEN = auto()  # a thought may come
    IN_THOUGHT = auto()
    AFTER_THOUGHT = auto()
    IN_CONTENT = auto()  # text is continued, so its first whitespace counts


@dataclass(frozen=True)
class Expectation:
    format: ChatFormat = ChatFormat(GENERIC)  # noqa: RUF009 (it is frozen)
    start: Start = Start.IN_CONTENT
    tools: Sequence[Tool] = ()  # that it may call
    must_call: bool = False
    has_one_call: bool = False  # at most
    trims_start: bool = False
    continues_thought: bool = False  # so its first whitespace counts
