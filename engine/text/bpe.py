"""Sets up the `tokenizers` library to merge plain text into a vocabulary's tokens."""

import numpy as np
import tokenizers
from tokenizers import models, pre_tokenizers

from ..errors import ModelError
from .joins import joins
from .split_patterns import LINEAR_FORMS
from .splits import WordSplit
from .vocabulary import Algorithm, Kind, Vocabulary

Merges = list[tuple[str, str]]


def byte_bpe(vocabulary: Vocabulary, split: WordSplit) -> tokenizers.Tokenizer:
    ids, merges = {spelling: token for token, spelling in enumerate(vocabulary.spellings)}, _listed_merges(vocabulary)
    if vocabulary.surplus:
        merges = _merges_within(ids, merges)
    try:
        words = tokenizers.Tokenizer(models.BPE(ids, merges, ignore_merges=split.keeps_whole_words))
    except Exception as error:  # the library raises no narrower type
        raise ModelError(f"the model's merges are damaged ({error}): download or convert it again") from None
    patterns = (tokenizers.Regex(LINEAR_FORMS.get(pattern, pattern)) for pattern in split.patterns)
    words.pre_tokenizer = pre_tokenizers.Sequence(
        [
            *(pre_tokenizers.Split(pattern, "isolated") for pattern in patterns),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    return words


def character_bpe(vocabulary: Vocabulary) -> tokenizers.Tokenizer:
    """For text whose spaces are marked. No merge leads to a control token, so a user cannot type one."""
    spellings, kinds = vocabulary.spellings, np.array(vocabulary.kinds)
    ids = {spellings[token]: token for token in np.flatnonzero(np.isin(kinds, (Kind.NORMAL, Kind.BYTE))).tolist()}
    if vocabulary.algorithm == Algorithm.SENTENCEPIECE:
        # It joins the neighbours whose union scores best: BPE with every split of a token as a merge.
        best_first = np.argsort(-np.array(vocabulary.numbers("scores", 0.0), np.float64), kind="stable")
        normal = [spellings[token] for token in best_first[kinds[best_first] == Kind.NORMAL].tolist()]
        merges = joins(list(filter(None, normal)))
    else:
        merges = _merges_within(ids, _listed_merges(vocabulary))
    return tokenizers.Tokenizer(models.BPE(ids, merges, byte_fallback=True))


def _listed_merges(vocabulary: Vocabulary) -> Merges:
    return [
        (left, right) for left, _, right in (merge.partition(" ") for merge in vocabulary.strings("merges").decode())
    ]


def _merges_within(ids: dict[str, int], merges: Merges) -> Merges:
    return [(left, right) for left, right in merges if left in ids and right in ids and left + right in ids]
