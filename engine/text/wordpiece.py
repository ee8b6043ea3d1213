"""Sets up the `tokenizers` library for BERT's WordPiece."""

import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

from .rules import Normalization
from .vocabulary import SPACE_MARK, Kind, Vocabulary

CONTINUATION = "##"  # starts a piece that goes on with a word. GGUF marks the other pieces instead
_UNKNOWN = " "  # the unknown token needs a spelling, and no word can have this one


def wordpiece(vocabulary: Vocabulary, normalization: Normalization) -> tokenizers.Tokenizer:
    """As in transformers, a word of over 100 characters is unknown, which also bounds the time that one takes."""
    ids, added = {_UNKNOWN: vocabulary.bert_token("[UNK]")}, []
    for token, (spelling, kind) in enumerate(zip(vocabulary.spellings, vocabulary.kinds, strict=True)):
        if kind == Kind.NORMAL:
            starts_word = spelling.startswith(SPACE_MARK) and spelling != SPACE_MARK
            ids[spelling[1:] if starts_word else CONTINUATION + spelling] = token
        elif kind == Kind.USER_DEFINED and (word := spelling.removeprefix(SPACE_MARK).strip()):
            ids[word] = token
            added.append(word)
    words = tokenizers.Tokenizer(models.WordPiece(ids, unk_token=_UNKNOWN))
    bert = normalizers.BertNormalizer(lowercase=normalization.lowercase, strip_accents=normalization.strip_accents)
    words.normalizer = normalizers.Sequence([normalizers.NFC(), bert]) if normalization.nfc else bert
    words.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    words.add_tokens(added)  # found after normalization, and also inside words
    return words
