"""A GGUF file's tokens: their spellings, kinds and bytes."""

import re
from enum import IntEnum
from typing import Any

import numpy as np

from ..errors import ModelError
from ..graph.tensors import Header, StringArray

KEY = "tokenizer.ggml."
SPACE_MARK = "\u2581"  # SentencePiece's space


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


# Files often name only one of the tokens that end a turn.
_END_SPELLINGS = {
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|endoftext|>",
    "<|end|>",
    "<end_of_turn>",
    "<|end_of_turn|>",
    "<EOT>",
    "<｜end▁of▁sentence｜>",
}
_AMBIGUOUS_ENDS = {"</s>", "<eos>"}  # in Qwen's and Gemma's vocabularies, </s> is the HTML tag
_TURN_MARKER = re.compile(r"<\|\w+\|>|<start_of_turn>")
_BRACKETED = re.compile(r"<.+>|\[.+\]")
BYTE_SPELLING = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def byte_alphabet() -> list[str]:
    """GPT-2's stand-in for each byte: itself if it is printable, otherwise the next free code point from 256."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = iter(range(256, 512))
    return [chr(byte if byte in printable else next(spare)) for byte in range(256)]


_BYTES_OF_LETTERS = {letter: bytes([byte]) for byte, letter in enumerate(byte_alphabet())}


def with_plain_spaces(spelling: str, kind: int) -> str:
    """For SentencePiece. A user-defined token is matched and printed as it is spelt, such as Gemma's indents."""
    return spelling.replace(SPACE_MARK, " ") if kind == Kind.USER_DEFINED else spelling


class Vocabulary:
    def __init__(self, header: Header) -> None:
        self.model = header.value(KEY + "model", str)
        if self.model not in ("gpt2", "llama"):
            raise ModelError(
                f"the tokenizer {self.model!r} is not supported: use a model with byte BPE or SentencePiece"
            )
        self._header = header
        self.spellings = self.strings("tokens")
        self.kinds: list[int] = self.numbers("token_type", Kind.NORMAL)
        self.bos, self.eos = self._named("bos"), self._named("eos")
        if self.model == "llama" and len(self) > 2:  # SentencePiece's defaults
            self.bos, self.eos = 1 if self.bos is None else self.bos, 2 if self.eos is None else self.eos
        named = self.eos, *(self._named(role) for role in ("eot", "eom", "fim_pad", "fim_rep", "fim_sep"))
        ends = {token for token in named if token is not None}
        self._correct_control_kinds({self.spelling_of(token) for token in (self.bos, *ends)})
        special = np.flatnonzero(np.isin(self.kinds, (Kind.UNKNOWN, Kind.CONTROL, Kind.USER_DEFINED))).tolist()
        if self.model == "llama":
            for token in special:
                self.spellings[token] = with_plain_spaces(self.spellings[token], self.kinds[token])
        self.special: dict[str, int] = {self.spellings[token]: token for token in special if self.spellings[token]}
        by_spelling = (self.special[text] for text in (_END_SPELLINGS | _AMBIGUOUS_ENDS) & self.special.keys())
        self.end_tokens = frozenset(ends | {token for token in by_spelling if self.kinds[token] == Kind.CONTROL})

    def __len__(self) -> int:
        return len(self.spellings)

    def bytes_of(self, token: int) -> bytes:
        """What a token adds to an answer. Control tokens add nothing."""
        if token >= len(self.spellings):  # the output matrix may be padded
            return b""
        spelling, kind = self.spellings[token], self.kinds[token]
        if kind == Kind.USER_DEFINED:
            return spelling.encode()
        if kind == Kind.BYTE and (match := BYTE_SPELLING.fullmatch(spelling)):
            return bytes.fromhex(match[1])
        if kind != Kind.NORMAL:
            return b""
        if self.model == "llama":
            return spelling.replace(SPACE_MARK, " ").encode()
        return b"".join(_BYTES_OF_LETTERS.get(letter) or letter.encode() for letter in spelling)

    def spelling_of(self, token: int | None) -> str:
        return "" if token is None else self.spellings[token]

    def strings(self, name: str) -> list[str]:
        found = self._header.metadata.get(KEY + name)
        if not isinstance(found, StringArray):
            raise ModelError(f"the model has no list {KEY}{name}: download or convert it again")
        return found.decode()

    def numbers(self, name: str, default: float) -> list[Any]:
        """One number per token."""
        found = self._header.metadata.get(KEY + name)
        if found is None:
            return [default] * len(self)
        if not isinstance(found, np.ndarray) or len(found) != len(self):
            raise ModelError(f"the model's {KEY}{name} does not match its tokens: download or convert it again")
        return found.tolist()

    def _correct_control_kinds(self, named: set[str]) -> None:
        """Older fine-tunes give the tokens that start and end a turn the kind of ordinary text."""
        template = self._header.metadata.get("tokenizer.chat_template")
        template = template if isinstance(template, str) else ""
        controls = _END_SPELLINGS | set(filter(_BRACKETED.fullmatch, named))
        controls |= {spelling for spelling in _AMBIGUOUS_ENDS if spelling in template}
        candidates = controls | set(_TURN_MARKER.findall(template))
        for token, spelling in enumerate(self.spellings):
            if spelling in candidates and (
                self.kinds[token] == Kind.NORMAL or (self.kinds[token] == Kind.USER_DEFINED and spelling in controls)
            ):
                self.kinds[token] = Kind.CONTROL

    def _named(self, role: str) -> int | None:
        token = self._header.value(f"{KEY}{role}_token_id", int, -1)
        return token if 0 <= token < len(self) else None
