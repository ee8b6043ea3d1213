"""CPU seconds to open a 250,000-token vocabulary, to build its tokenizer, and to tokenize ever longer texts."""

import random
import string
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from layerline.engine.files.gguf.file import GgufFile
from layerline.engine.files.gguf.writing import write_gguf
from layerline.engine.text.splits import MAIN_NAMES, WORD_SPLITS
from layerline.engine.text.tokenizer import Tokenizer
from layerline.engine.text.vocabulary import KEY, SPACE_MARK, Kind, byte_alphabet

VOCABULARY = 250_000
LENGTHS = (100_000, 1_000_000)
PATTERNS = {
    "prose": "The quick brown fox, 12 times over.\n",
    "one word": "abcdefghij",
    "spaces": " ",
    "newlines": " \n",
    "digits": "7",
    "CJK": "日本語",
}


def grown_vocabulary(first: list[str], space: str) -> tuple[list[str], list[str]]:
    """Tokens and merges. Each new token joins two older ones, which gives lengths like those of real ones."""
    choose = random.Random(0)
    words = [space, *string.ascii_lowercase]
    tokens, merges = dict.fromkeys([*first, *words, space * 2]), [f"{space} {space}"]
    while len(tokens) < VOCABULARY:
        left, right = (words[int(len(words) * choose.random() ** power)] for power in (2, 6))
        if left + right not in tokens and len(left + right) <= 12:
            tokens[left + right] = None
            words.append(left + right)
            merges.append(f"{left} {right}")
    return list(tokens), merges


def tokenizer_keys() -> dict[str, dict[str, Any]]:
    tokens, merges = grown_vocabulary(byte_alphabet(), byte_alphabet()[32])
    splits = {WORD_SPLITS[name].patterns: name for name in reversed(MAIN_NAMES)}.values()  # one for each pattern
    keys = {split: {"model": "gpt2", "pre": split, "tokens": tokens, "merges": merges} for split in splits}
    pieces, piece_merges = grown_vocabulary([f"<0x{byte:02X}>" for byte in range(256)], SPACE_MARK)
    kinds = [int(Kind.BYTE if token < 256 else Kind.NORMAL) for token in range(VOCABULARY)]
    scores = [float(-token) for token in range(VOCABULARY)]
    return keys | {
        "SentencePiece": {"model": "llama", "tokens": pieces, "token_type": kinds, "scores": scores},
        "gemma4": {"model": "gemma4", "tokens": pieces, "token_type": kinds, "merges": piece_merges},
    }


def timed(work: Callable[..., Any], *arguments: Any) -> tuple[Any, float]:
    start = time.process_time()
    return work(*arguments), time.process_time() - start


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, keys in tokenizer_keys().items():
            path = Path(folder) / f"{name}.gguf"
            write_gguf(path, {"general.architecture": "llama", **{KEY + key: keys[key] for key in keys}}, [], iter)
            file, opening = timed(GgufFile, path)
            tokenizer, building = timed(Tokenizer, file.header)
            print(f"{name}: open {opening:.2f} s, with its tokenizer {opening + building:.2f} s")
            for label, pattern in PATTERNS.items():
                costs = [timed(tokenizer.encode, pattern * (length // len(pattern)))[1] / length for length in LENGTHS]
                print(f"  {label:9} µs a character at {LENGTHS}:", *(f"{cost * 1e6:.2f}" for cost in costs))


if __name__ == "__main__":
    main()
