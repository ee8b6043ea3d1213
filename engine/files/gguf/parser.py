"""Parses GGUF headers, versions 2 and 3. Every length is checked against the file before it is used."""

import mmap
import struct
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from ...errors import ModelError
from ...graph.formats import FORMATS, FORMATS_BY_ID, type_name
from ...graph.tensors import Header, StringArray, Tensor
from ...units import round_up

_SCALAR_CODES = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_MAX_DIMENSIONS = 4
_MAX_ENTRIES = 1 << 20


class TruncatedHeaderError(ModelError):
    """The data ends inside the header."""


@dataclass(frozen=True)
class EncodedValue:
    """A metadata value as a file stores it, type included."""

    data: bytes


@dataclass(frozen=True)
class ParsedGguf:
    header: Header
    offsets: dict[str, int]  # of each tensor, from the start of the file
    data_start: int
    value_spans: dict[str, slice]  # of each metadata value, with its type


class _Cursor:
    def __init__(self, data: bytes | mmap.mmap, name: str) -> None:
        self.data, self.name, self.at = data, name, 0

    def damaged(self, what: str) -> ModelError:
        return ModelError(f"{self.name} is damaged ({what}): download or convert it again")

    def truncated(self) -> ModelError:
        return TruncatedHeaderError(
            f"{self.name} is truncated (it ends inside its header): download or convert it again"
        )

    def skip(self, size: int) -> int:
        start, self.at = self.at, self.at + size
        if self.at > len(self.data):
            raise self.truncated()
        return start

    def scalar(self, code: str) -> Any:
        return struct.unpack_from("<" + code, self.data, self.skip(struct.calcsize(code)))[0]

    def string(self) -> str:
        start = self.skip(self.scalar("Q"))
        return self.data[start : self.at].decode(errors="replace")

    def value(self) -> Any:
        kind = self.scalar("I")
        if kind == _ARRAY:
            return self.array()
        return self.string() if kind == _STRING else self.scalar(self.code(kind))

    def code(self, kind: int) -> str:
        if kind not in _SCALAR_CODES:
            raise self.damaged(f"a value has the unknown type {kind}")
        return _SCALAR_CODES[kind]

    def array(self) -> Any:
        kind, count = self.scalar("I"), self.scalar("Q")
        if kind != _STRING:
            dtype = np.dtype("<" + self.code(kind))
            return np.frombuffer(self.data, dtype, count, self.skip(count * dtype.itemsize))
        data, start, end, length_at = self.data, self.at, self.at, _LENGTH.unpack_from
        if count * 8 > len(data) - start:
            raise self.truncated()
        try:
            for _ in range(count):
                end += 8 + length_at(data, end)[0]
        except (struct.error, OverflowError):
            raise self.truncated() from None
        self.skip(end - start)
        return StringArray(data, start, count)

    def tensor(self) -> tuple[Tensor, int]:
        name, dimensions = self.string(), self.scalar("I")
        if not 1 <= dimensions <= _MAX_DIMENSIONS:
            raise self.damaged(f"tensor {name!r} has {dimensions} dimensions")
        shape = tuple(self.scalar("Q") for _ in range(dimensions))
        type_id, offset = self.scalar("I"), self.scalar("Q")
        if type_id not in FORMATS_BY_ID:
            raise ModelError(
                f"{self.name} stores {name!r} in weight type {type_name(type_id)}, which is not supported: "
                f"use a file in {', '.join(FORMATS)}"
            )
        fmt = FORMATS_BY_ID[type_id]
        if not all(0 < size < 2**31 for size in shape) or shape[0] % fmt.block_values:
            raise self.damaged(f"tensor {name!r} has the impossible shape {list(shape)}")
        return Tensor(name, fmt, shape), offset


def parse_gguf(data: bytes | mmap.mmap, name: str) -> ParsedGguf:
    """`data` must hold the header; it need not hold the tensors. `name` is for messages."""
    if data[:4] != b"GGUF":
        raise ModelError(f"{name} is not a GGUF file: give a .gguf file, a Hugging Face model folder or owner/repo")
    cursor = _Cursor(data, name)
    cursor.skip(4)
    version = cursor.scalar("I")
    if version not in (2, 3):
        raise ModelError(f"{name} has GGUF version {version}: use a little-endian file of version 2 or 3")
    tensor_count, key_count = cursor.scalar("Q"), cursor.scalar("Q")
    if max(tensor_count, key_count) > _MAX_ENTRIES:
        raise cursor.damaged(f"it claims {tensor_count} tensors and {key_count} keys")
    metadata, value_spans = {}, {}
    for _ in range(key_count):
        key, start = cursor.string(), cursor.at
        metadata[key] = cursor.value()
        value_spans[key] = slice(start, cursor.at)
    entries = [cursor.tensor() for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or any(offset % alignment for _, offset in entries):
        raise cursor.damaged("its tensors are misaligned")
    tensors = {tensor.name: tensor for tensor, _ in entries}
    if len(tensors) < len(entries):
        raise cursor.damaged("two tensors share a name")
    # Tensors that shared bytes would let a small file claim any amount of memory. Forks that give a type's number
    # to a smaller block show up here too.
    for (tensor, offset), (_, following) in pairwise(sorted(entries, key=lambda entry: entry[1])):
        if offset + tensor.nbytes > following:
            raise cursor.damaged(f"tensor {tensor.name!r} overlaps the next, or is not really {tensor.format.name}")
    data_start = round_up(cursor.at, alignment)
    offsets = {tensor.name: data_start + offset for tensor, offset in entries}
    return ParsedGguf(Header(metadata, tensors), offsets, data_start, value_spans)
