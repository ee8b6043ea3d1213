"""Reads SentencePiece's `tokenizer.model`, a protobuf message, by its field numbers."""

import struct
from collections import defaultdict
from typing import Any, NamedTuple

from google.protobuf.empty_pb2 import Empty
from google.protobuf.message import DecodeError
from google.protobuf.unknown_fields import UnknownFieldSet

from ...errors import ModelError
from ...text.vocabulary import Kind

_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3  # fields of the model
_SPELLING, _SCORE, _KIND = 1, 2, 3  # of a piece
_ALGORITHM, _BPE = 3, 2  # of the trainer, and its value
_CHARACTER_MAP, _ADDS_SPACE, _SQUEEZES_SPACES = 2, 3, 4  # of the normalizer


class ScoredPiece(NamedTuple):
    spelling: str
    kind: Kind
    score: float = 0.0


def read_sentencepiece(data: bytes, name: str) -> tuple[list[ScoredPiece], bool]:
    """The pieces in order of id, and whether a space goes before the text."""
    try:
        model = _fields(data)
        pieces = [_piece(_fields(piece)) for piece in model[_PIECES]]
        trainer, normalizer = _fields(model[_TRAINER][0]), _fields(model[_NORMALIZER][0])
    except (DecodeError, ValueError, TypeError, AttributeError, IndexError, struct.error):
        raise ModelError(f"{name} is not a SentencePiece model: download it again") from None
    if trainer[_ALGORITHM] != [_BPE] or any(normalizer[_CHARACTER_MAP]) or normalizer[_SQUEEZES_SPACES] != [0]:
        raise ModelError(f"{name} is not BPE, or it normalizes text, which GGUF cannot express: use another model")
    return pieces, normalizer[_ADDS_SPACE] != [0]


def _piece(fields: dict[int, list[Any]]) -> ScoredPiece:
    (score,) = struct.unpack("<f", struct.pack("<I", (fields[_SCORE] or [0])[0]))
    return ScoredPiece(fields[_SPELLING][0].decode(), Kind((fields[_KIND] or [Kind.NORMAL])[0]), score)


def _fields(message: bytes) -> dict[int, list[Any]]:
    fields = defaultdict(list)
    for field in UnknownFieldSet(Empty.FromString(message)):
        fields[field.field_number].append(field.data)
    return fields
