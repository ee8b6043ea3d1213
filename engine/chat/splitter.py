"""Sorts a model's text into reasoning, content and tool calls, as it streams."""

import re
import secrets
from collections.abc import Sequence
from functools import cached_property

from ..requests.outputs import CallDelta, Piece, ToolCall
from ..text.markers import unfinished_match
from ..text.scanner import Scanner, Waiting
from .arguments import Mismatch, is_valid, loaded, read_arguments
from .expectation import Expectation, Start
from .formats import SPACE, JsonArguments, pattern

_MAX_FALSE_STARTS = 64  # in a thought. Each may read the rest of the answer again


class Splitter:
    """However the text is cut up, the pieces add up to the same. Whitespace around markers is dropped."""

    def __init__(self, expected: Expectation) -> None:
        self.is_thinking = False
        self._expected, self._form = expected, expected.format.calls
        self._tools = {tool.name: tool for tool in expected.tools}
        self._triggers = self._form.triggers if expected.tools and not self._form.is_bare else []
        self._text, self._piece, self._was_cut = Scanner(), Piece(), False
        self._reading = self._messages() if expected.format.channels else self._answer()

    def feed(self, text: str, piece: Piece, is_last: bool, was_cut: bool = False) -> None:
        """Adds what is certain to `piece`. `was_cut` says that the answer ends against the model's will."""
        self._text.text += text
        if was_cut and self._expected.format.channels and (thought := self._expected.format.thought):
            self._text.text = self._text.text[: unfinished_match(self._text.text, [thought.closing])]
        self._text.is_last, self._piece, self._was_cut = is_last, piece, was_cut
        next(self._reading, None)

    def _answer(self) -> Waiting[None]:
        expected, text, thought = self._expected, self._text, self._expected.format.thought
        if expected.trims_start:
            yield from text.skip_space()
        if thought and (
            expected.start is Start.IN_THOUGHT
            or (expected.start is Start.OPEN and (yield from text.accept(thought.opening)))
        ):
            yield from self._thought(thought.closing, self._triggers)
            yield from text.skip_space()
        if expected.tools and self._form.is_bare and (yield from text.has_more()) and text.text[0] == "{":
            yield from self._calls() if expected.must_call else self._calls_that_end_it("")
        while trigger := (yield from text.until(self._triggers, self._say, keeps_space=True)):
            if not (yield from self._calls()):
                self._say(text.take(text.text.index(trigger) + len(trigger)))

    def _messages(self) -> Waiting[None]:
        """For a format with channels."""
        expected, text = self._expected, self._text
        thought, channels = expected.format.thought, expected.format.channels
        assert thought and channels
        calls = f"|(?P<call>(?={pattern(*self._form.opening)}))" if expected.tools else ""
        header = re.compile(f"(?P<thought>{pattern(thought.opening)})|{pattern(*channels.content_headers)}{calls}")
        kind = {Start.IN_THOUGHT: "thought", Start.IN_CONTENT: "content"}.get(expected.start)
        has_spoken = False
        while (yield from text.has_more()):
            if kind is None:
                yield from text.skip_space()
                found = yield from text.match(header)
                if not found and self._was_cut and text.is_last and text.text.startswith(("<|", "to=")):
                    return  # half a header says nothing
                kind = found.lastgroup if found else None
            if kind == "thought":
                yield from self._thought(thought.closing, [])
            elif not (kind == "call" and (yield from self._calls())):
                self._say("\n\n" * has_spoken)
                has_spoken = True
                yield from text.until([thought.closing], self._say)
                text.take(len(thought.closing))
            kind = None

    def _thought(self, closing: str, triggers: Sequence[str]) -> Waiting[None]:
        text, false_starts, self.is_thinking = self._text, 0, True
        if not self._expected.continues_thought:
            yield from text.skip_space()
        while (marker := (yield from text.until([closing, *triggers], self._think, keeps_space=True))) in triggers:
            if not (yield from self._calls_that_end_it(closing)):
                self._think(text.take(text.text.index(marker) + len(marker)))
                false_starts += 1
                triggers = triggers if false_starts < _MAX_FALSE_STARTS else []
        text.take(text.text.index(marker) + len(marker))
        self.is_thinking = False

    def _calls(self) -> Waiting[bool]:
        """Streams calls that the grammar has checked. Returns False, having taken nothing, if there is none."""
        text, count = self._text, 0
        while True:
            text.mark()
            yield from text.skip_space()
            if not (head := (yield from self._head(is_first=not count))):
                text.rewind()
                if count:
                    yield from self._after_calls()
                return count > 0
            try:
                call = yield from self._call(head, streams=True)
            except Mismatch:  # cut short: nothing that the model wrote is lost
                yield from text.until([], len)
                self._piece.cut_call = text.release().lstrip()
                return True
            text.release()
            self._piece.tool_calls.append(call)
            count += 1

    def _after_calls(self) -> Waiting[None]:
        """Takes the closing. Only a cut leaves anything else."""
        rest: list[str] = []
        yield from self._text.until([], rest.append)
        if not re.fullmatch(f"{pattern(*self._form.closing)}?", left := "".join(rest).strip()):
            self._piece.cut_call = left

    def _calls_that_end_it(self, thought_closing: str) -> Waiting[bool]:
        """Takes calls that no grammar has checked, if they are valid and the answer ends with them."""
        text, calls = self._text, list[ToolCall]()
        ending = re.compile(rf"\s*{pattern(*self._form.closing)}\s*(?:{re.escape(thought_closing)})?\s*")
        text.mark()
        try:
            yield from text.skip_space()
            while head := (yield from self._head(is_first=not calls)):
                calls.append((yield from self._call(head, streams=False)))
        except Mismatch:
            calls.clear()
        is_whole = all(is_valid(loaded(call.arguments), self._tools[call.name]) for call in calls)
        is_in_thought = not any(thought_closing and thought_closing in call.arguments for call in calls)
        if not (
            calls and is_whole and is_in_thought and text.is_last and not self._was_cut and ending.fullmatch(text.text)
        ):
            text.rewind()
            return False
        text.take(len(text.text))
        text.release()
        for call in calls[: 1 if self._expected.has_one_call else None]:
            self._piece.call_deltas.append(CallDelta(call.id, call.name, call.arguments))
            self._piece.tool_calls.append(call)
        return True

    def _head(self, is_first: bool) -> Waiting[str | None]:
        """Takes the text before a call's arguments, and returns the tool's name."""
        found = yield from self._text.match(self._heads[not is_first], self._may_be_call if is_first else None)
        return found[1] if found else None

    def _may_be_call(self, text: str) -> bool:
        """So that a marker which is only named does not hold up the text after it."""
        start, openings = "".join(text.split()), (opening.replace(" ", "") for opening in self._form.opening)
        heads = (opening + name for opening in openings for name in self._tools)
        return bool(self._expected.format.channels) or any(head[: len(start)] == start[: len(head)] for head in heads)

    def _call(self, name: str, streams: bool) -> Waiting[ToolCall]:
        identifier, parts = f"call_{secrets.token_hex(8)}", list[str]()

        def emit(part: str) -> None:
            parts.append(part)
            if streams and (part or len(parts) == 1):
                self._piece.add_call_delta(CallDelta(identifier, name, part))

        emit("")
        yield from read_arguments(self._text, self._form, self._tools[name], emit)
        has_tail = not any(self._form.tail) or (
            yield from self._text.match(re.compile(SPACE + pattern(*self._form.tail)))
        )
        if not has_tail or not isinstance(loaded(arguments := "".join(parts)), dict):
            raise Mismatch
        return ToolCall(identifier, name, arguments)

    @cached_property
    def _heads(self) -> list[re.Pattern[str]]:
        """Of the first call, and of later ones."""
        form, names = self._form, "|".join(map(re.escape, sorted(self._tools, key=len, reverse=True)))
        # One name may begin another, so something must follow it.
        following = "{" if isinstance(form.arguments, JsonArguments) else "<"
        after = pattern(*form.after_name) if any(form.after_name) else f"(?={SPACE}[{following}])"
        return [
            re.compile(f"{SPACE}{pattern(*openings)}({names}){after}" if openings else "(?!)")
            for openings in (form.opening, form.next_opening)
        ]

    def _say(self, text: str) -> None:
        self._piece.text += text

    def _think(self, text: str) -> None:
        self._piece.reasoning += text
