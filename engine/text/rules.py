"""How a model's text is prepared and cut before merging. Needs only the header, and builds no tokenizer."""

import re
from typing import NamedTuple

from ..graph.tensors import Header
from .splits import WordSplit, word_split
from .vocabulary import KEY, Algorithm, Vocabulary

_PHI3_NAME = re.compile(r"phi-?3", re.IGNORECASE)  # some are published in Llama's architecture
_PHI3_UNSTRIPPED = {"<unk>", "<s>", "<|endoftext|>"}


class TextRules(NamedTuple):
    split: WordSplit | None  # of byte BPE
    adds_bos: bool
    adds_space: bool = False  # before the text, and after each special token
    strips_after: frozenset[str] = frozenset()  # special tokens that swallow the whitespace after them


def text_rules(header: Header, vocabulary: Vocabulary) -> TextRules:
    """Refuses a tokenizer that cannot be built."""
    if vocabulary.algorithm == Algorithm.SENTENCEPIECE:
        return _sentencepiece_rules(header, vocabulary)
    vocabulary.strings("merges")  # which must be there
    if vocabulary.algorithm == Algorithm.CHARACTER_BPE:
        return TextRules(None, adds_bos=True)  # Gemma 4 needs it, although early files and Ollama's say not
    split = word_split(header)
    return TextRules(split, header.value(KEY + "add_bos_token", bool, split.adds_bos))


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
