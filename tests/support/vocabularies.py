"""Hard texts, and small tokenizers trained on them, so that every way of cutting the texts changes the ids."""

import json
import os
import random
import struct
from functools import cache
from pathlib import Path

import pytest
from layerline.engine.files.gguf.writing import write_gguf
from layerline.engine.text.vocabulary import KEY, SPACE_MARK
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

VECTORS = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "layerline-ci", "vocabularies-2")
needs_vectors = pytest.mark.skipif(not VECTORS.exists(), reason="run .ci/fetch-vocabularies for real vocabularies")

TEXTS = [
    "def f(x_1, *args):\n\tif x_1 >= 10000 and args[0] != 'a':\n        return {\"k\": 3.14159e-10}  # done\r\n",
    "I'm sure they'LL say it's 1234567 o'clock, we'd've 'Twas",
    "日本語のテキスト、中文（简体）和한국어 １２３ ½ Ⅳ",
    "👩‍👩‍👧 🇫🇷 ok👍🏽!! ❤️ 🦙",
    "cafe\u0301 naïve हिन्दी भाषा ภาษาไทย مَرْحَبًا Привет",
    " a  b   c\t\td \n \n\n  \r\n\u00a0e\u3000f\u2003\u2028g\x0b\x0c\x85h\u200b\ufeff   ",
    "XMLHttpRequest camelCase ПриветМир 中文Latin a = = b;\n//c </p>\n/ .x $y",
]
_random = random.Random(5)
_FRAGMENTS = [text[start : start + 4] for text in TEXTS for start in range(len(text))]
MIXED_TEXT = "".join([*TEXTS, *_random.choices(_FRAGMENTS, k=1500)])
_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


@cache
def _trained_byte_bpe():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(_FRAGMENTS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    return json.loads(tokenizer.to_str())["model"]


def write_byte_bpe(path, split, architecture="llama", controls=()):
    """A GGUF file with no tensors. Its merges cross every kind of boundary, unless the split keeps them from it."""
    model = _trained_byte_bpe()
    keys = {
        "model": "gpt2",
        "tokens": [*sorted(model["vocab"], key=model["vocab"].get), "Ġreturn"],  # no merge leads to the last
        "merges": [" ".join(merge) for merge in model["merges"]],
        **({"pre": split} if split else {}),
    }
    if controls:  # the first ends a turn
        keys |= {"token_type": [1] * len(keys["tokens"]) + [3] * len(controls), "eos_token_id": len(keys["tokens"])}
        keys["tokens"] += controls
    write_gguf(path, {"general.architecture": architecture, **{KEY + key: keys[key] for key in keys}}, [], None)
    return path


def wordpiece_tokenizer(lowercase=True, strip_accents=None):
    """Laid out as BERT's tokenizer.json is, with [CLS] as 2 and [SEP] as 3. Some of the texts' letters are unknown."""
    tokenizer = Tokenizer(models.WordPiece(unk_token="[UNK]"))
    tokenizer.normalizer = normalizers.BertNormalizer(lowercase=lowercase, strip_accents=strip_accents)
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    normalized = tokenizer.normalizer.normalize_str(" ".join(TEXTS[:3] + TEXTS[4:]))
    words = [word for word, _ in tokenizer.pre_tokenizer.pre_tokenize_str(normalized)]
    letters = sorted(set("".join(words)) - set("y한"))
    pieces = [*letters, *(f"##{letter}" for letter in letters if letter.isascii()), *words[::3]]
    pieces += [f"##{word[-2:]}" for word in words[::4]]
    controls = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    ids = {text: token for token, text in enumerate(dict.fromkeys(controls + pieces))}
    tokenizer.model = models.WordPiece(ids, unk_token="[UNK]")
    tokenizer.add_special_tokens(controls)
    return tokenizer


def write_wordpiece(path, tokenizer, **keys):
    """A GGUF file with no tensors. Like the oldest files, it names no token unless `keys` do."""
    added = tokenizer.get_added_tokens_decoder()
    texts = [tokenizer.id_to_token(token) for token in range(tokenizer.get_vocab_size())]
    kinds = [1 if token not in added else 3 if added[token].special else 4 for token in range(len(texts))]
    marked = [text[2:] if text.startswith("##") else SPACE_MARK + text for text in texts]
    tokens = [text if kind == 3 else other for text, other, kind in zip(texts, marked, kinds, strict=True)]
    keys = {"model": "bert", "tokens": tokens, "token_type": kinds, **keys}
    write_gguf(path, {"general.architecture": "bert", **{KEY + key: keys[key] for key in keys}}, [], None)
    return path


def sentencepiece_tokenizer(size):
    """Laid out as Llama 2's tokenizer.json is. Rare characters are left to the byte tokens."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace()
    trained.train_from_iterator(TEXTS[:2], trainers.BpeTrainer(vocab_size=size - 259, show_progress=False))
    learnt = sorted(trained.get_vocab(), key=lambda text: (len(text) == 1, trained.token_to_id(text)))
    ids = {text: token for token, text in enumerate(["<unk>", "<s>", "</s>", *_BYTE_TOKENS, *learnt])}
    cuts = [(text[:cut], text[cut:]) for text in learnt for cut in range(1, len(text))]
    merges = [(left, right) for left, right in cuts if left in ids and right in ids]
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(SPACE_MARK), normalizers.Replace(" ", SPACE_MARK)])
    tokenizer.add_special_tokens(["<unk>", "<s>", "</s>"])
    return tokenizer


def sentencepiece_model(tokenizer, algorithm=2):
    """The same tokenizer as the bytes of a tokenizer.model."""

    def nested(number, body):
        return bytes([number << 3 | 2, len(body)]) + body

    kinds = [2, 3, 3, *[6] * 256, *[1] * tokenizer.get_vocab_size()]
    pieces = [
        nested(
            1, nested(1, tokenizer.id_to_token(token).encode()) + struct.pack("<BfBB", 0x15, -token, 0x18, kinds[token])
        )
        for token in range(tokenizer.get_vocab_size())
    ]
    return b"".join(pieces) + nested(2, bytes([0x18, algorithm])) + nested(3, nested(1, b"identity") + b"\x20\x00")
