"""A GGUF file's tokens: their spellings, kinds and bytes."""

import re
from enum import IntEnum, StrEnum
from typing import Any

import numpy as np

from ..errors import ModelError
from ..graph.tensors import Header, StringArray
from .end_tokens import AMBIGUOUS_ENDS, END_SPELLINGS, continuing_spellings, ending_spellings

KEY = "tokenizer.ggml."
SPACE_MARK = "\u2581"  # SentencePiece's space


class Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


class Algorithm(StrEnum):
    """By `tokenizer.ggml.model`."""

    BYTE_BPE = "gpt2"
    SENTENCEPIECE = "llama"
    CHARACTER_BPE = "gemma4"  # SentencePiece's spellings, with a list of merges in place of scores
    WORDPIECE = "bert"  # a piece that starts a word is spelt with SentencePiece's space before it


_MAX_SURPLUS = 256  # tokens with no row in the embedding. Many more would mean another model's tokenizer
_BERT_TOKENS = {  # the roles that files name each by, and its id in the first BERT
    "[CLS]": (("bos", "cls"), 101),
    "[SEP]": (("seperator", "separator", "eos"), 102),  # GGUF's own key is misspelt
    "[UNK]": (("unknown",), 100),
}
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


def _algorithm(header: Header) -> Algorithm:
    name = header.value(KEY + "model", str)
    if name not in list(Algorithm):
        raise ModelError(
            f"the tokenizer {name!r} is not supported: use a model with byte BPE, SentencePiece BPE or WordPiece"
        )
    # Ollama's Gemma 4 files call their tokenizer SentencePiece, but their scores are only the ids.
    return Algorithm.CHARACTER_BPE if header.value(KEY + "pre", str, "") == "gemma4" else Algorithm(name)


class Vocabulary:
    def __init__(self, header: Header) -> None:
        self._header, self.algorithm = header, _algorithm(header)
        self.marks_spaces = self.algorithm != Algorithm.BYTE_BPE
        listed, embedding = self.strings("tokens"), header.tensors.get("token_embd.weight")
        # Ollama's Gemma 3 files list an image token that has no row. Its spelling is then ordinary text.
        self.spellings = listed.decode()[: embedding.shape[-1] if embedding else None]
        self.surplus = len(listed) - len(self)
        if self.surplus > _MAX_SURPLUS:
            raise ModelError(
                f"the model has {len(listed):,} tokens, but its embedding has {len(self):,} rows: "
                "download or convert it again"
            )
        self.kinds: list[int] = self.numbers("token_type", Kind.NORMAL)
        self.bos, self.eos = self.named("bos"), self.named("eos")
        if self.algorithm == Algorithm.SENTENCEPIECE and len(self) > 2:  # its defaults
            self.bos, self.eos = 1 if self.bos is None else self.bos, 2 if self.eos is None else self.eos
        named = self._named_ends()
        self._correct_control_kinds({self.spelling_of(token) for token in (self.bos, *named)})
        verbatim = () if self.algorithm == Algorithm.WORDPIECE else (Kind.USER_DEFINED,)  # it normalizes them first
        special = np.flatnonzero(np.isin(self.kinds, (Kind.UNKNOWN, Kind.CONTROL, *verbatim))).tolist()
        if self.marks_spaces:
            for token in special:
                self.spellings[token] = with_plain_spaces(self.spellings[token], self.kinds[token])
        self.special: dict[str, int] = {self.spellings[token]: token for token in special if self.spellings[token]}
        controls = {text: token for text, token in self.special.items() if self.kinds[token] == Kind.CONTROL}
        ends, continuing = (
            named | {controls[text] for text in ending_spellings(controls)},
            continuing_spellings(controls),
        )
        self.end_tokens = frozenset(token for token in ends if self.spellings[token] not in continuing)

    def __len__(self) -> int:
        return len(self.spellings)

    def bytes_of(self, token: int) -> bytes:
        """What a token adds to an answer. Control tokens add nothing."""
        if token >= len(self.spellings):  # the output matrix may be padded
            return b""
        spelling, kind = self.spellings[token], self.kinds[token]
        if kind == Kind.USER_DEFINED:
            return (with_plain_spaces(spelling, kind) if self.marks_spaces else spelling).encode()
        # Ollama's Gemma 4 files give bytes the kind of ordinary text.
        may_be_byte = kind == Kind.BYTE or self.algorithm == Algorithm.CHARACTER_BPE
        if may_be_byte and (match := BYTE_SPELLING.fullmatch(spelling)):
            return bytes.fromhex(match[1])
        if kind != Kind.NORMAL:
            return b""
        if self.marks_spaces:
            return spelling.replace(SPACE_MARK, " ").encode()
        return b"".join(_BYTES_OF_LETTERS.get(letter) or letter.encode() for letter in spelling)

    def spelling_of(self, token: int | None) -> str:
        return "" if token is None else self.spellings[token]

    def strings(self, name: str) -> StringArray:
        found = self._header.metadata.get(KEY + name)
        if not isinstance(found, StringArray):
            raise ModelError(f"the model has no list {KEY}{name}: download or convert it again")
        return found

    def numbers(self, name: str, default: float) -> list[Any]:
        """One number per token."""
        found = self._header.metadata.get(KEY + name)
        if found is None:
            return [default] * len(self)
        if not isinstance(found, np.ndarray) or len(found) != len(self) + self.surplus:
            raise ModelError(f"the model's {KEY}{name} does not match its tokens: download or convert it again")
        return found[: len(self)].tolist()

    def _correct_control_kinds(self, named: set[str]) -> None:
        """Older fine-tunes give the tokens that start and end a turn the kind of ordinary text."""
        template = self._header.metadata.get("tokenizer.chat_template")
        template = template if isinstance(template, str) else ""
        controls = END_SPELLINGS | set(filter(_BRACKETED.fullmatch, named))
        controls |= {spelling for spelling in AMBIGUOUS_ENDS if spelling in template}
        candidates = controls | set(_TURN_MARKER.findall(template))
        for token, spelling in enumerate(self.spellings):
            if spelling in candidates and (
                self.kinds[token] == Kind.NORMAL or (self.kinds[token] == Kind.USER_DEFINED and spelling in controls)
            ):
                self.kinds[token] = Kind.CONTROL

    def _named_ends(self) -> set[int]:
        roles = "eot", "eom", "fim_pad", "fim_rep", "fim_sep"
        ends = {token for token in (self.eos, *map(self.named, roles)) if token is not None}
        listed = self._header.metadata.get(KEY + "eos_token_ids")  # Ollama's key
        if isinstance(listed, np.ndarray) and listed.dtype.kind in "iu":
            ends.update(listed[(listed >= 0) & (listed < len(self))].tolist())
        return ends

    def named(self, role: str) -> int | None:
        token = self._header.value(f"{KEY}{role}_token_id", int, -1)
        return token if 0 <= token < len(self) else None

    def bert_token(self, spelling: str) -> int:
        """[CLS], [SEP] or [UNK], whatever the model calls it. Old files have no key for some."""
        roles, usual = _BERT_TOKENS[spelling]
        for token in (*map(self.named, roles), self.special.get(spelling), usual):
            if token is not None and token < len(self):
                return token
        raise ModelError(f"the model has no {spelling} token: download or convert it again")
