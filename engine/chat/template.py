"""The model's chat template, run in Jinja's sandbox."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ..errors import RequestError
from ..request import Message
from ..tensors import Header
from ..text.tokenizer import Tokenizer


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
        try:
            return self._template.render(self._escape({**variables, "messages": list(messages)}) | fixed)
        except RequestError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise RequestError(
                f"the model's chat template failed ({error}): change the messages, or send a raw prompt (--raw)"
            ) from None

    @cached_property
    def _template(self) -> jinja2.Template:
        if not self.source:
            raise RequestError(
                "the model has no chat template: supply one with --chat-template FILE "
                "(chat_template in the fleet file), or send a raw prompt (--raw, /v1/completions)"
            )
        # The settings and helpers that templates expect from transformers.
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        return environment.from_string(self.source, {"raise_exception": _refuse, "strftime_now": _format_now})

    def _escape(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._tokenizer.escape(value)
        if isinstance(value, list):
            return [self._escape(item) for item in value]
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        return value


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _format_now(pattern: str) -> str:
    return datetime.now().strftime(pattern)


def _refuse(reason: str) -> NoReturn:
    raise RequestError(f"the model's chat template refuses these messages: {reason}")
