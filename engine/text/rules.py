"""How a model's text is prepared and cut before merging. Needs only the header, and builds no tokenizer."""

import re
from typing import NamedTuple

from ..graph.tensors import Header
from .splits import WordSplit, word_split
from .vocabulary import KEY, Algorithm, Vocabulary

_PHI3_NAME = re.compile(r"phi-?3", re.IGNORECASE)  # some are published in Llama's architecture
_PHI3_UNSTRIPPED = {"<unk>", "<s>", "<|endoftext|>"}


class Normalization(NamedTuple):
    lowercase: bool
    strip_accents: bool
    nfc: bool


class Frame(NamedTuple):
    """The tokens around a text that is embedded, and between a query and a document."""

    start: list[int]
    separator: list[int]
    end: list[int]


class TextRules(NamedTuple):
    split: WordSplit | None  # of byte BPE
    adds_bos: bool
    adds_space: bool = False  # before the text, and after each special token
    strips_after: frozenset[str] = frozenset()  # special tokens that swallow the whitespace after them
    normalization: Normalization | None = None  # of WordPiece


def text_rules(header: Header, vocabulary: Vocabulary) -> TextRules:
    """Refuses a tokenizer that cannot be built."""
    if vocabulary.algorithm == Algorithm.SENTENCEPIECE:
        return _sentencepiece_rules(header, vocabulary)
    if vocabulary.algorithm == Algorithm.WORDPIECE:
        return _wordpiece_rules(header, vocabulary)
    vocabulary.strings("merges")  # which must be there
    if vocabulary.algorithm == Algorithm.CHARACTER_BPE:
        return TextRules(None, adds_bos=True)  # Gemma 4 needs it, although early files and Ollama's say not
    split = word_split(header)
    return TextRules(split, header.value(KEY + "add_bos_token", bool, split.adds_bos))


def text_frame(header: Header, vocabulary: Vocabulary, adds_bos: bool) -> Frame:
    if vocabulary.algorithm == Algorithm.WORDPIECE:  # whatever the add_* keys say, as in llama.cpp
        first, last = vocabulary.bert_token("[CLS]"), vocabulary.bert_token("[SEP]")
        return Frame([first], [last], [last])

    def added(token: int | None, is_added: bool) -> list[int]:
        return [token] if is_added and token is not None else []

    end = added(vocabulary.eos, header.value(KEY + "add_eos_token", bool, False))
    between = added(vocabulary.named("seperator"), header.value(KEY + "add_sep_token", bool, False))
    return Frame(added(vocabulary.bos, adds_bos), end + between, end)


def _wordpiece_rules(header: Header, vocabulary: Vocabulary) -> TextRules:
    for spelling in ("[CLS]", "[SEP]", "[UNK]"):
        vocabulary.bert_token(spelling)  # which must be there
    lowercase = header.value(KEY + "normalizer.lowercase", bool, True)
    normalization = Normalization(
        lowercase,
        header.value(KEY + "normalizer.strip_accents", bool, lowercase),
        header.value(KEY + "normalizer.nfc", bool, False),
    )
    return TextRules(None, adds_bos=True, normalization=normalization)


def _sentencepiece_rules(header: Header, vocabulary: Vocabulary) -> TextRules:
    architecture = header.value("general.architecture", str, "")
    # No key says which tokens strip. These are the ones in Phi-3's tokenizer.json.
    is_phi3 = architecture == "phi3" or _PHI3_NAME.search(header.value("general.name", str, ""))
    return TextRules(
        None,
        header.value(KEY + "add_bos_token", bool, True),
        header.value(KEY + "add_space_prefix", bool, not architecture.startswith("gemma")),  # Ollama leaves it out
        frozenset(vocabulary.special.keys() - _PHI3_UNSTRIPPED if is_phi3 else ()),
    )
