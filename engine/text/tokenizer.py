"""Text to tokens, by the `tokenizers` library, set up from a GGUF file's metadata."""

import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, chain

from ..errors import RequestError
from ..graph.tensors import Header
from .bpe import byte_bpe, character_bpe
from .rules import text_frame, text_rules
from .spellings import Spellings
from .vocabulary import SPACE_MARK, Kind, Vocabulary
from .word_ends import SLICE, WORDPIECE_ENDS, byte_bpe_ends, sentencepiece_ends, slices
from .wordpiece import wordpiece

# Put inside a control token's spelling, this keeps it from being recognised. Nobody can type it by design or chance.
_ESCAPE = f"\ufdd0{secrets.randbits(64)}\ufdd0"
_MAX_ESCAPED = 200_000  # characters of control tokens in a request's messages; each grows twentyfold
_BATCH_PARTS = 1024
_END_OF_TEXT = -1
_CUT_TOKENS = 256  # more than a cut at any place can add
_LEADING_SPACE = re.compile(r"\A[^\S\x1c-\x1f]+")  # Python counts these four as whitespace, and Unicode does not


class Tokenizer:
    def __init__(self, header: Header) -> None:
        self.vocabulary = vocabulary = Vocabulary(header)
        split, adds_bos, self.adds_space, self._strips_after, normalization = text_rules(header, vocabulary)
        # Around a text that is embedded, and between a query and a document. `encode` adds none of them.
        self.text_start, self.separator, self.text_end = text_frame(header, vocabulary, adds_bos)
        self.prompt_start = list(self.text_start)
        self._marks_spaces = not (split or normalization)
        if split:
            self._words, self._word_ends = byte_bpe(vocabulary, split), byte_bpe_ends(split)
        elif normalization:
            self._words, self._word_ends = wordpiece(vocabulary, normalization), WORDPIECE_ENDS
        else:
            self._words, self._word_ends = character_bpe(vocabulary), sentencepiece_ends(vocabulary.spellings)
        user_defined = {
            text for text, token in vocabulary.special.items() if vocabulary.kinds[token] == Kind.USER_DEFINED
        }
        self._any_special = Spellings(vocabulary.special)
        self._user_defined = Spellings(user_defined)
        self._control = Spellings(vocabulary.special.keys() - user_defined)

    def encode(self, text: str, *, special: bool = False) -> list[int]:
        """With `special`, the spellings of control tokens become those tokens. No BOS is added."""
        return list(self.tokens_of(text, special=special))

    def tokens_of(self, text: str, *, special: bool = False) -> Iterator[int]:
        """As `encode`, in little memory however long the text is."""
        return chain.from_iterable(self._encoded(self._parts(text, special)))

    def encode_many(self, texts: Iterable[str]) -> list[list[int]]:
        """As `encode` of each. Short texts share calls into the library, which spreads them over the cores."""
        encoded: list[list[int]] = [[]]
        for tokens in self._encoded(part for text in texts for part in chain(self._parts(text, False), [_END_OF_TEXT])):
            if tokens == [_END_OF_TEXT]:
                encoded.append([])
            else:
                encoded[-1] += tokens
        return encoded[:-1]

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

    def _encoded(self, parts: Iterable[str | int]) -> Iterator[list[int]]:
        """The tokens of each part."""
        for batch in self._batches(parts):
            plain = iter(self._words.encode_batch_fast([part for part in batch if isinstance(part, str)]))
            for part in batch:
                yield next(plain).ids if isinstance(part, str) else [part]

    def _batches(self, parts: Iterable[str | int]) -> Iterator[list[str | int]]:
        batch, size = list[str | int](), 0
        for part in parts:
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
        strips = False
        for plain, spelling in (self._any_special if special else self._user_defined).split(text):
            yield from slices(self._prepare(_LEADING_SPACE.sub("", plain) if strips else plain), self._word_ends)
            strips = spelling in self._strips_after
            if spelling:
                yield self.vocabulary.special[spelling]

    def _prepare(self, piece: str) -> str:
        piece = piece.replace(_ESCAPE, "")
        if self.adds_space and piece:
            piece = " " + piece
        return piece.replace(" ", SPACE_MARK) if self._marks_spaces else piece
