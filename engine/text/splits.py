"""How each byte-BPE family cuts text into words before merging, by `tokenizer.ggml.pre`."""

import os
from typing import NamedTuple

from ..errors import ModelError

OVERRIDE_VARIABLE = "LAYERLINE_TOKENIZER_SPLIT"


class WordSplit(NamedTuple):
    patterns: tuple[str, ...]  # applied in turn; text that a pattern does not match stays a piece
    keeps_whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges say
    adds_bos: bool = False  # unless the file says otherwise


GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
DIGIT_PATTERN = r"\p{N}"

_WORD_START = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_WORDS = _WORD_START + r"\p{L}+"
_MARKS_AND_SPACES = r" ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_LLAMA3 = WordSplit((rf"{_WORDS}|\p{{N}}{{1,3}}|{_MARKS_AND_SPACES}",), keeps_whole_words=True, adds_bos=True)
_QWEN2 = WordSplit((rf"{_WORDS}|\p{{N}}|{_MARKS_AND_SPACES}",))
# Combining marks count as letters.
_QWEN35 = WordSplit((_WORD_START + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _SPACES,))

# Of several names for one split, `convert` writes the first.
WORD_SPLITS = {
    "gpt-2": WordSplit((GPT2_PATTERN,)),
    "smollm": WordSplit((DIGIT_PATTERN, GPT2_PATTERN)),
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "qwen2": _QWEN2,
    "deepseek-r1-qwen": _QWEN2,
    "qwen35": _QWEN35,
}

# Microsoft's BitNet files name no split; their tokenizer is Llama 3's.
UNNAMED_SPLITS = {"bitnet-b1.58": "llama-bpe", "bitnet-25": "llama-bpe"}  # by architecture


def chosen_split(problem: str) -> str:
    """The user's choice for a model whose own split is not known. A guess would give wrong tokens in silence."""
    name = os.environ.get(OVERRIDE_VARIABLE)
    if name not in WORD_SPLITS:
        found = f", and neither is {name!r}" if name else ""
        raise ModelError(f"{problem}{found}: set {OVERRIDE_VARIABLE} to the one it needs of {', '.join(WORD_SPLITS)}")
    return name
