"""Text to tokens, by the `tokenizers` library, set up from a GGUF file's metadata."""

import secrets
from collections.abc import Callable, Iterator
from itertools import accumulate

import numpy as np
import tokenizers
from tokenizers import models, pre_tokenizers

from ..errors import ModelError, RequestError
from ..graph.tensors import Header
from .joins import joins
from .spellings import Spellings
from .splits import UNNAMED_SPLITS, WORD_SPLITS, WordSplit, chosen_split
from .vocabulary import KEY, SPACE_MARK, Kind, Vocabulary
from .word_ends import BYTE_BPE_ENDS, SLICE, sentencepiece_ends, slices

# Put inside a control token's spelling, this keeps it from being recognised. Nobody can type it by design or chance.
_ESCAPE = f"\ufdd0{secrets.randbits(64)}\ufdd0"
_MAX_ESCAPED = 200_000  # characters of control tokens in a request's messages; each grows twentyfold
_BATCH_PARTS = 1024
_CUT_TOKENS = 256  # more than a cut at any place can add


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
        self._any_special = Spellings(vocabulary.special)
        self._user_defined = Spellings(user_defined)
        self._control = Spellings(vocabulary.special.keys() - user_defined)
        self._word_ends = BYTE_BPE_ENDS if split else sentencepiece_ends(vocabulary.spellings)

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        """With `special`, the spellings of control tokens become those tokens. No BOS is added."""
        return list(self.tokens_of(text, special=special))

    def tokens_of(self, text: str, *, special: bool = False) -> Iterator[int]:
        """As `encode`, in little memory however long the text is."""
        for batch in self._batches(text, special):
            plain = iter(self._words.encode_batch_fast([part for part in batch if isinstance(part, str)]))
            for part in batch:
                yield from next(plain).ids if isinstance(part, str) else [part]

    def surely_exceeds(self, text: str, limit: int) -> bool:
        """Whether a prompt has far more tokens than `limit`, at a cost that grows with the limit and not the text."""
        if len(text) <= SLICE or 4 * len(text) <= limit:
            return False
        counts = (len(self.encode(text[at : at + SLICE], special=True)) for at in range(0, len(text), SLICE))
        return any(total > limit for total in accumulate(count - _CUT_TOKENS for count in counts))

    def encode_prompt(self, text: str) -> list[int]:
        """With control tokens, and one BOS if the model wants it."""
        tokens = self.encode(text, special=True)
        return tokens if tokens[:1] == self.prompt_start else self.prompt_start + tokens

    def escaper(self) -> Callable[[str], str]:
        """Gives a function that marks the texts of one request, so that `encode` reads no control token in them."""
        escaped = 0

        def escape(text: str) -> str:
            nonlocal escaped
            parts = []
            for plain, spelling in self._control.split(text):
                if (escaped := escaped + len(spelling)) > _MAX_ESCAPED:
                    raise RequestError(
                        f"the messages spell over {_MAX_ESCAPED:,} characters of control tokens: send less"
                    )
                parts += plain, _ESCAPE.join(spelling)
            return "".join(parts)

        return escape

    def _batches(self, text: str, special: bool) -> Iterator[list[str | int]]:
        batch, size = list[str | int](), 0
        for part in self._parts(text, special):
            batch.append(part)
            size += len(part) if isinstance(part, str) else 0
            if size >= SLICE or len(batch) == _BATCH_PARTS:
                yield batch
                batch, size = [], 0
        yield batch

    def _parts(self, text: str, special: bool) -> Iterator[str | int]:
        """Slices of plain text, and the special tokens between them."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError("the text is not valid Unicode: send it as UTF-8") from None
        for plain, spelling in (self._any_special if special else self._user_defined).split(text):
            yield from slices(self._prepare(plain), self._word_ends)
            if spelling:
                yield self.vocabulary.special[spelling]

    def _prepare(self, piece: str) -> str:
        piece = piece.replace(_ESCAPE, "")
        if self.adds_space and piece:
            piece = " " + piece
        return piece.replace(" ", SPACE_MARK) if self._is_sentencepiece else piece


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
