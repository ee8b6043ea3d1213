"""The model's chat template."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..errors import RequestError
from ..graph.tensors import Header
from ..requests.request import Message
from ..text.tokenizer import Tokenizer
from . import sandbox


class ChatTemplate:
    def __init__(self, header: Header, tokenizer: Tokenizer, source: str | None = None) -> None:
        """`source` takes the place of the file's own template."""
        self.source = source or header.value("tokenizer.chat_template", str, "")
        self._tokenizer = tokenizer

    def render(self, messages: Sequence[Message], variables: Mapping[str, Any]) -> str:
        """The prompt for the next turn. Control tokens come from the template, never from what it is given."""
        vocabulary = self._tokenizer.vocabulary
        fixed = {
            "add_generation_prompt": True,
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
            raise RequestError(f"the model's chat template refuses these messages: {refusal}") from None
        except sandbox.TemplateFailure as error:
            raise RequestError(
                f"the model's chat template failed ({error}): change the messages, or send a raw prompt (--raw)"
            ) from None


def _escaped(value: Any, escape: Callable[[str], str]) -> Any:
    if isinstance(value, str):
        return escape(value)
    if isinstance(value, list | tuple):
        return [_escaped(item, escape) for item in value]
    if isinstance(value, dict):
        return {_escaped(key, escape): _escaped(item, escape) for key, item in value.items()}
    return value
