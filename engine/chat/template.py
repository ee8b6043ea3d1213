"""The model's chat template."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from itertools import product, starmap
from typing import Any

from ..errors import RequestError
from ..graph.tensors import Header
from ..requests.request import Message, Tool
from ..text.tokenizer import Tokenizer
from . import sandbox
from .formats import format_of
from .history import CallShape
from .image_marks import MARK, content_parts


class UnfitMessagesError(RequestError):
    """The same messages in another shape may do."""


class ChatTemplate:
    def __init__(self, header: Header, tokenizer: Tokenizer, source: str | None = None, placeholder: str = "") -> None:
        """`source` takes the place of the file's own template. `placeholder` is what it writes for an image."""
        self.source = source or header.value("tokenizer.chat_template", str, "")
        self.format = format_of(self.source)
        self._tokenizer, self._placeholder = tokenizer, placeholder

    @cached_property
    def keeps_later_system_messages(self) -> bool:
        """Some refuse one, some leave it out, and some move it to the front."""
        roles = "system", "user", "assistant", "user", "system"
        text = self._trial([{"role": role, "content": f"Trial{at}"} for at, role in enumerate(roles)], {})
        return 0 <= text.find("Trial3") < text.find("Trial4")

    @cached_property
    def lists_tools(self) -> bool:
        tool = Tool.from_openai({"function": {"name": "trial_tool"}}).as_openai()
        return "trial_tool" in self._trial([{"role": "user", "content": "Hello"}], {"tools": [tool]})

    @cached_property
    def call_shape(self) -> CallShape:
        """The first in which it shows a call."""
        call = {"id": "trial0001", "type": "function", "function": {"name": "trial_tool", "arguments": {}}}
        messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
        shapes = starmap(CallShape, product((False, True), repeat=2))
        return next((one for one in shapes if "trial_tool" in self._trial(one.given(messages), {})), CallShape())

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any], opens_turn: bool = True) -> str:
        """The prompt for the next turn. Control tokens come from the template, never from what it is given."""
        text = self._render(list(map(self._with_parts, messages)), variables, opens_turn)
        if not (MARK.search(text) and self._image_text):
            return text
        before, _, after = self._image_text.partition(self._placeholder)
        return re.sub(re.escape(self._image_text) + MARK.pattern, lambda found: before + found[1] + after, text)

    def escaped(self, text: str) -> str:
        """For a user's text that joins a prompt without going through the template."""
        return self._tokenizer.escaper()(text)

    @cached_property
    def _takes_only_parts(self) -> bool:
        """SmolVLM's first template drops a content that is a string."""
        return "TrialA" not in self._user_turn("TrialA") and "TrialA" in self._user_turn(content_parts("TrialA", False))

    @cached_property
    def _image_text(self) -> str:
        """What it writes for an image, if it knows them."""
        parts = [*content_parts("TrialA", False), {"type": "image"}, *content_parts("TrialB", False)]
        between = self._user_turn(parts).partition("TrialA")[2].partition("TrialB")[0]
        return between if self._placeholder and self._placeholder in between else ""

    def _user_turn(self, content: Any) -> str:
        try:
            return self._render([{"role": "user", "content": content}], {}, True)
        except UnfitMessagesError:
            return ""

    def _with_parts(self, message: Message) -> Message:
        if not isinstance(content := message.get("content"), str):
            return message
        shows_images = message["role"] == "user" and bool(MARK.search(content) and self._image_text)
        if shows_images or ("'text'" in self.source and self._takes_only_parts):
            return message | {"content": content_parts(content, shows_images)}
        return message

    def _render(self, messages: Sequence[Message], variables: Mapping[str, Any], opens_turn: bool) -> str:
        vocabulary = self._tokenizer.vocabulary
        fixed = {
            "add_generation_prompt": opens_turn,
            "bos_token": vocabulary.spelling_of(vocabulary.bos),
            "eos_token": vocabulary.spelling_of(vocabulary.eos),
        }
        if not self.source:
            raise RequestError(
                "the model has no chat template: supply one with --chat-template FILE "
                "(chat_template in the fleet file), or send a raw prompt (--raw, /v1/completions)"
            )
        given = _escaped({**variables, "messages": list(messages)}, self._tokenizer.escaper())
        try:
            return sandbox.render(self.source, given | fixed)
        except sandbox.TemplateRefusal as refusal:
            raise UnfitMessagesError(f"the model's chat template refuses these messages: {refusal}") from None
        except sandbox.TemplateFailure as error:
            raise (RequestError if isinstance(error, sandbox.TemplateOverrun) else UnfitMessagesError)(
                f"the model's chat template failed ({error}): change the messages, or send a raw prompt (--raw)"
            ) from None

    def _trial(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        try:
            return self.render(messages, variables)
        except UnfitMessagesError:
            return ""


def _escaped(value: Any, escape: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return escape(value)
    if isinstance(value, list | tuple):
        return [_escaped(item, escape) for item in value]
    if isinstance(value, dict):
        return {_escaped(key, escape): _escaped(item, escape) for key, item in value.items()}
    return value
