"""Sorts a model's text into reasoning, content and tool calls, as it streams."""

import json
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from ..requests.outputs import Piece, ToolCall
from ..requests.request import Tool
from ..text.markers import unfinished_match
from .tool_formats import Call, ToolFormat

THINK, END_THINK = "<think>", "</think>"


@dataclass(frozen=True)
class Expectation:
    """What an answer may hold besides content."""

    may_think: bool = False
    is_thinking: bool = False  # the prompt has opened the thought already
    tools: Sequence[Tool] = ()
    tool_format: ToolFormat | None = None
    trims_start: bool = False


class _State(Enum):
    START = auto()
    THINKING = auto()
    CONTENT = auto()
    CALL = auto()


class Splitter:
    """However the text is cut up, the pieces add up to the same. Whitespace around markers is dropped."""

    def __init__(self, expected: Expectation) -> None:
        self._expected, self._format = expected, expected.tool_format if expected.tools else None
        self._state = _State.THINKING if expected.is_thinking else _State.START
        self._held = ""
        self._trims = expected.may_think or expected.trims_start or self._format is not None
        self._may_think = expected.may_think and not expected.is_thinking

    def feed(self, text: str, piece: Piece, is_last: bool) -> None:
        """Adds what is certain to `piece`."""
        self._held += text
        while self._advance(piece, is_last):
            pass

    def _advance(self, piece: Piece, is_last: bool) -> bool:
        """Returns whether the state has changed."""
        if self._trims:
            self._held = self._held.lstrip()
            self._trims = not self._held
        if not self._held:
            return False
        state = self._state
        if state is _State.START:
            self._start(is_last)
        elif state is _State.THINKING:
            piece.reasoning += self._take_until(END_THINK, _State.START, is_last)
        elif state is _State.CALL:
            self._take_call(piece, is_last)
        elif self._format and self._format.opening:
            piece.text += self._take_until(self._format.opening, _State.CALL, is_last)
        else:
            piece.text, self._held = piece.text + self._held, ""
        return self._state is not state

    def _start(self, is_last: bool) -> None:
        if self._may_think and self._held.startswith(THINK):
            self._held, self._state, self._trims, self._may_think = (
                self._held[len(THINK) :],
                _State.THINKING,
                True,
                False,
            )
        elif is_last or not (self._may_think and THINK.startswith(self._held)):
            is_bare_call = self._format is not None and not self._format.opening and self._held.startswith("{")
            self._state = _State.CALL if is_bare_call else _State.CONTENT

    def _take_until(self, marker: str, following: _State, is_last: bool) -> str:
        before, found, after = self._held.partition(marker)
        if found:
            self._held, self._state, self._trims = after, following, following is _State.START
            return before.rstrip()
        certain = before if is_last else before[: unfinished_match(before, [marker])].rstrip()
        self._held = before[len(certain) :]
        return certain

    def _take_call(self, piece: Piece, is_last: bool) -> None:
        assert self._format is not None
        closing = self._format.closing
        if closing:
            end = -1
            while (end := self._held.find(closing, end + 1)) >= 0:  # an argument may spell the closing too
                if call := self._format.parse(self._held[:end], self._expected.tools):
                    return self._emit(piece, call, rest=self._held[end + len(closing) :])
        elif is_last and (call := self._format.parse(self._held, self._expected.tools)):
            return self._emit(piece, call, rest="")
        if is_last:  # cut short, or no call after all: nothing that the model wrote is lost
            piece.text, self._held = piece.text + self._format.opening + self._held, ""

    def _emit(self, piece: Piece, call: Call, rest: str) -> None:
        name, arguments = call
        piece.tool_calls.append(
            ToolCall(f"call_{secrets.token_hex(8)}", name, json.dumps(arguments, ensure_ascii=False))
        )
        self._held, self._state, self._trims = rest, _State.CONTENT, True
