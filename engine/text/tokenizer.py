"""Text to tokens, by the `tokenizers` library, set up from a GGUF file's metadata."""

import re
import secrets
from collections.abc import Iterable

import numpy as np
import tokenizers
from tokenizers import models, pre_tokenizers

from ..errors import ModelError, RequestError
from ..tensors import Header
from .joins import joins
from .splits import UNNAMED_SPLITS, WORD_SPLITS, WordSplit, chosen_split
from .vocabulary import KEY, SPACE_MARK, Kind, Vocabulary

# Put inside a control token's spelling, this keeps it from being recognised. Nobody can type it by design or chance.
_ESCAPE = f"\ufdd0{secrets.randbits(64)}\ufdd0"


class Tokenizer:
    def __init__(self, header: Header) -> None:
        self.vocabulary = vocabulary = Vocabulary(header)
        self._is_sentencepiece = vocabulary.model == "llama"
        split = None if self._is_sentencepiece else _word_split(header)
        adds_bos = header.value(KEY + "add_bos_token", bool, split.adds_bos if split else True)
        self.prompt_start = [vocabulary.bos] if adds_bos and vocabulary.bos is not None else []
        self.adds_space = self._is_sentencepiece and header.value(KEY + "add_space_prefix", bool, True)
        self._words = _byte_bpe(vocabulary, split) if split else _sentencepiece(vocabulary)
        user_defined = {
            text for text, token in vocabulary.special.items() if vocabulary.kinds[token] == Kind.USER_DEFINED
        }
        self._any_special = _any_of(vocabulary.special)
        self._user_defined = _any_of(user_defined)
        self._control = _any_of(vocabulary.special.keys() - user_defined)

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        """With `special`, the spellings of control tokens become those tokens. No BOS is added."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError("the text is not valid Unicode: send it as UTF-8") from None
        pieces = (self._any_special if special else self._user_defined).split(text)  # text, token, text, ...
        plain = self._words.encode_batch_fast([self._prepare(piece) for piece in pieces[::2]])
        tokens = plain[0].ids
        for spelling, following in zip(pieces[1::2], plain[1:], strict=True):
            tokens += [self.vocabulary.special[spelling], *following.ids]
        return tokens

    def encode_prompt(self, text: str) -> list[int]:
        """With control tokens, and one BOS if the model wants it."""
        tokens = self.encode(text, special=True)
        return tokens if tokens[:1] == self.prompt_start else self.prompt_start + tokens

    def escape(self, text: str) -> str:
        """Marks text from a user so that `encode` reads no control token in it."""
        return self._control.sub(lambda match: _ESCAPE.join(match[0]), text)

    def _prepare(self, piece: str) -> str:
        piece = piece.replace(_ESCAPE, "")
        if self.adds_space and piece:
            piece = " " + piece
        return piece.replace(" ", SPACE_MARK) if self._is_sentencepiece else piece


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted(spellings, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


def _word_split(header: Header) -> WordSplit:
    unnamed = UNNAMED_SPLITS.get(header.value("general.architecture", str, ""), "")
    name = header.value(KEY + "pre", str, unnamed)
    if name not in WORD_SPLITS:
        name = chosen_split(f"the tokenizer's split pattern {repr(name) + ' ' if name else ''}is not known")
    return WORD_SPLITS[name]


def _byte_bpe(vocabulary: Vocabulary, split: WordSplit) -> tokenizers.Tokenizer:
    ids = {spelling: token for token, spelling in enumerate(vocabulary.spellings)}
    merges = [(left, right) for left, _, right in (merge.partition(" ") for merge in vocabulary.strings("merges"))]
    try:
        words = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=split.keeps_whole_words))
    except Exception as error:  # the library raises no narrower type
        raise ModelError(f"the model's merges are damaged ({error}): download or convert it again") from None
    words.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in split.patterns),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return words


def _sentencepiece(vocabulary: Vocabulary) -> tokenizers.Tokenizer:
    """SentencePiece joins the neighbours whose union scores best: BPE with every split of a token as a merge."""
    spellings, kinds = vocabulary.spellings, np.array(vocabulary.kinds)
    best_first = np.argsort(-np.array(vocabulary.numbers("scores", 0.0), np.float64), kind="stable")
    ids = {spellings[token]: token for token in np.flatnonzero(np.isin(kinds, (Kind.NORMAL, Kind.BYTE))).tolist()}
    normal = [spellings[token] for token in best_first[kinds[best_first] == Kind.NORMAL].tolist()]
    merges = joins(list(filter(None, normal)))
    return tokenizers.Tokenizer(models.BPE(ids, merges, byte_fallback=True))
