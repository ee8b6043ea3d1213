"""A GGUF file on disk, or all the parts of a split one, memory-mapped."""

import os
import weakref
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np
import xxhash

from ...arrays import Bytes
from ...errors import ModelError
from ...graph.tensors import Header, Table, Tensor
from .mapping import copied_rows, map_file, mapped_rows, mapped_table
from .parser import EncodedValue, parse_gguf
from .parts import joined_header, part_names


class _Part:
    """Stays open, so that a file which is replaced or deleted is still read as it was."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.file = path.open("rb")
            weakref.finalize(self, self.file.close)
            status = os.fstat(self.file.fileno())
            if status.st_size == 0:
                raise ModelError(f"{path} is empty: download or convert it again")
            self.mapping = map_file(self.file)
        except OSError as error:
            raise ModelError(f"cannot read {path} ({error.strerror}): check the path and its permissions") from None
        self.parsed = parsed = parse_gguf(self.mapping, str(path))
        needed = max(
            (parsed.offsets[name] + tensor.nbytes for name, tensor in parsed.header.tensors.items()), default=0
        )
        if needed > status.st_size:
            raise ModelError(
                f"{path} is truncated ({status.st_size:,} of {needed:,} bytes): download or convert it again"
            )
        self.status = status
        self.header_digest = xxhash.xxh3_128_hexdigest(np.frombuffer(self.mapping, np.uint8)[: parsed.data_start].data)
        self.identity = f"{status.st_dev}:{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"

    def has_changed(self) -> bool:
        try:
            now = os.fstat(self.file.fileno())
        except OSError:  # a network drive has let go of it
            return True
        return (now.st_size, now.st_mtime_ns) != (self.status.st_size, self.status.st_mtime_ns)

    def unless_changed(self, pieces: Iterator[tuple[int, Bytes]]) -> Iterator[tuple[int, Bytes]]:
        """Checks before, since a mapping may have lost its pages, and after, since they may hold another model."""
        if not self.has_changed():
            yield from pieces
        if self.has_changed():
            raise ModelError(f"{self.path} has changed since it was opened: restart whatever reads it")


class GgufFile:
    """The header of a model and the `TensorSource` for it. `path` may name any part."""

    def __init__(self, path: Path, maps_tensors: bool = True) -> None:
        self.path, self._maps_tensors = path, maps_tensors
        named = _Part(path)
        self.paths = [Path(name) for name in part_names(str(path), named.parsed.header)]
        if missing := next((part for part in self.paths if not os.path.exists(part)), None):
            raise ModelError(f"{missing} is missing: put all {len(self.paths)} parts of the model in one folder")
        parts = {str(part): named if part == path else _Part(part) for part in self.paths}
        self.header = joined_header({name: part.parsed.header for name, part in parts.items()})
        self._added: dict[str, np.ndarray] = {}
        self._renamed: dict[str, tuple[GgufFile, Tensor]] = {}
        self.modified = named.status.st_mtime
        self._first = parts[str(self.paths[0])]
        self._holders = {name: part for part in parts.values() for name in part.parsed.offsets}
        self.header_digest = "+".join(part.header_digest for part in parts.values())
        # Equal in two processes only if both have opened the very same, unchanged files.
        self.identity = "+".join(part.identity for part in parts.values())
        # Unlike that, this outlasts a reboot, which may number the disks anew.
        self.stamp = [(part.header_digest, part.status.st_ino, part.status.st_mtime_ns) for part in parts.values()]

    def add_tensors(self, arrays: Mapping[str, np.ndarray]) -> None:
        """In memory alone."""
        self._added |= arrays
        self.header = self.header.with_tensors(arrays)

    def attach(self, other: "GgufFile", header: Header) -> None:
        """Reads the other file's tensors too. `header` describes the two together."""
        self._holders, self.header = self._holders | other._holders, header

    def attach_renamed(self, other: "GgufFile", header: Header, prefix: str) -> None:
        """As `attach`, where `header` has that before the names of the other's tensors. That file may change."""
        self._renamed |= {prefix + name: (other, tensor) for name, tensor in other.header.tensors.items()}
        self.header = header

    def read_rows(self, tensor: Tensor, rows: range | None = None) -> Iterator[tuple[int, Bytes]]:
        if tensor.name in self._added:
            return iter([(0, self._added[tensor.name].view(np.uint8).reshape(tensor.rows, -1))])
        if tensor.name in self._renamed:
            file, own = self._renamed[tensor.name]
            return file.read_rows(own, rows)
        part = self._holders[tensor.name]
        offset = part.parsed.offsets[tensor.name]
        if self._maps_tensors and rows is None:
            return part.unless_changed(mapped_rows(part.mapping, offset, tensor))
        return part.unless_changed(copied_rows(part.file, offset, tensor, rows))

    def map_table(self, tensor: Tensor) -> Table:
        part = self._holders[tensor.name]
        rows = mapped_table(part.file, part.parsed.offsets[tensor.name], tensor)

        def read(numbers: np.ndarray) -> Bytes:
            ((_, found),) = part.unless_changed((0, rows[wanted]) for wanted in [numbers])
            return found

        return read

    def reopened(self) -> "GgufFile":
        return GgufFile(self.path, self._maps_tensors)

    def has_changed(self) -> bool:
        """Whether a part has been written over."""
        return any(part.has_changed() for part in set(self._holders.values()))

    def encoded_value(self, key: str) -> EncodedValue:
        return EncodedValue(self._first.mapping[self._first.parsed.value_spans[key]])
