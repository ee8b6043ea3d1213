"""The model's chat template."""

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


class UnfitMessagesError(RequestError):
    """The same messages in another shape may do."""


class ChatTemplate:
    def __init__(self, header: Header, tokenizer: Tokenizer, source: str | None = None) -> None:
        """`source` takes the place of the file's own template."""
        self.source = source or header.value("tokenizer.chat_template", str, "")
        self.format = format_of(self.source)
        self._tokenizer = tokenizer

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

    def escaped(self, text: str) -> str:
        """For a user's text that joins a prompt without going through the template."""
        return self._tokenizer.escaper()(text)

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
