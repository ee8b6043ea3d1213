"""A model's file with what is built from its header: the family, the tokenizer and the chat template."""

from collections.abc import Sequence
from functools import cached_property
from numbers import Integral
from pathlib import Path
from typing import Any

from .errors import ModelError, RequestError
from .files.gguf_file import GgufFile
from .files.sources import resolve_model
from .models import load_family
from .progress import Progress, no_progress
from .request import chat_messages
from .text.template import ChatTemplate
from .text.tokenizer import Tokenizer


class StoredModel:
    def __init__(self, path: Path) -> None:
        self.file = GgufFile(path)
        self.family = load_family(self.file.header)

    @classmethod
    def open(cls, source: str, cache_dir: Path | None = None, progress: Progress = no_progress) -> "StoredModel":
        return cls(resolve_model(source, cache_dir, progress))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer(self.file.header)
        if len(tokenizer.vocabulary) > self.family.vocabulary:
            raise ModelError("the model has more tokens than its embedding has rows: download or convert it again")
        return tokenizer

    @cached_property
    def template(self) -> ChatTemplate:
        return ChatTemplate(self.file.header, self.tokenizer)

    def encode(self, prompt: str | Sequence[Any], *, system: str | None = None, raw: bool = False) -> list[int]:
        """`prompt` is a user's message (or with `raw`, text to continue), a list of messages, or token ids."""
        if isinstance(prompt, str):
            return self.tokenizer.encode_prompt(prompt) if raw else self.template.encode(chat_messages(prompt, system))
        if prompt and isinstance(prompt[0], dict):
            return self.template.encode(prompt)
        if not all(isinstance(token, Integral) and 0 <= int(token) < self.family.vocabulary for token in prompt):
            raise RequestError(f"the prompt has an unknown token: use ids from 0 to {self.family.vocabulary - 1}")
        return [int(token) for token in prompt]
