"""How each byte-BPE family cuts text into words before merging, by `tokenizer.ggml.pre`."""

from typing import NamedTuple


class WordSplit(NamedTuple):
    patterns: tuple[str, ...]  # applied in turn; text that a pattern does not match stays a piece
    keeps_whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges say
    adds_bos: bool = False  # unless the file says otherwise


GPT2_PATTERN = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
DIGIT_PATTERN = r"\p{N}"

_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_MARKS_AND_SPACES = r" ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_LLAMA3 = WordSplit((rf"{_WORDS}|\p{{N}}{{1,3}}|{_MARKS_AND_SPACES}",), keeps_whole_words=True, adds_bos=True)
_QWEN2 = WordSplit((rf"{_WORDS}|\p{{N}}|{_MARKS_AND_SPACES}",))

# Of several names for one split, `convert` writes the first.
WORD_SPLITS = {
    "gpt-2": WordSplit((GPT2_PATTERN,)),
    "smollm": WordSplit((DIGIT_PATTERN, GPT2_PATTERN)),
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "llama-v3": _LLAMA3,
    "qwen2": _QWEN2,
    "deepseek-r1-qwen": _QWEN2,
}
