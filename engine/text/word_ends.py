"""Where a long text may be cut without changing its tokens. Tokenizing takes hundreds of bytes a character."""

import re
from collections.abc import Iterator, Sequence

from ..errors import RequestError
from .splits import WordSplit
from .vocabulary import SPACE_MARK

SLICE = 1 << 15
MAX_WORD = 1 << 20
_WINDOW = 1 << 15  # a search holds the interpreter's lock

# Every split ends a word between a letter or digit and these. Not an apostrophe: to some, "it's" is one word.
_BEFORE_PUNCTUATION = r"[^\W_](?=[\r\n!-&(-/:-@\[-`{-~、。，])"

# Before whitespace, punctuation and Chinese characters. Not before a control character, which is only dropped.
WORDPIECE_ENDS = re.compile(r".(?=[ \t\r\n\xa0\u3000!-/:-@\[-`{-~、。，\u4e00-\u9fff])", re.DOTALL)


def byte_bpe_ends(split: WordSplit) -> re.Pattern[str]:
    before_space = "[A-Za-z0-9]" if split.spans_spaces else r"\S"
    return re.compile(f"{before_space}(?=[ \\t])|{_BEFORE_PUNCTUATION}")


def sentencepiece_ends(spellings: Sequence[str]) -> re.Pattern[str]:
    """It has no words, but nothing joins a character to a space unless some token does."""
    joined = set(re.findall(f"(?=([^\\n]){SPACE_MARK})", "\n".join(s for s in spellings if SPACE_MARK in s[1:])))
    return re.compile(f"[^\\n{re.escape(''.join(joined))}](?={SPACE_MARK})")


def slices(text: str, ends: re.Pattern[str]) -> Iterator[str]:
    start = 0
    while start < len(text):
        windows = range(start + SLICE, min(start + SLICE + MAX_WORD, len(text)), _WINDOW)
        end = next(filter(None, (ends.search(text, at, at + _WINDOW + 1) for at in windows)), None)
        if not end and len(text) - start > MAX_WORD + SLICE:
            raise RequestError(f"the text has over {MAX_WORD:,} characters with no break between words: divide it")
        stop = end.end() if end else len(text)
        yield text[start:stop]
        start = stop
