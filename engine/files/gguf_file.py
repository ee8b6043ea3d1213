"""A GGUF file on disk, memory-mapped."""

from collections.abc import Iterator
from pathlib import Path

from ..errors import ModelError
from ..tensors import Bytes, Tensor
from .gguf_parser import parse_gguf
from .mapping import map_file, mapped_rows


class GgufFile:
    """The header of a model and the `TensorSource` for it."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            status = path.stat()
            if status.st_size == 0:
                raise ModelError(f"{path} is empty: download or convert it again")
            self._mapping = map_file(path)
        except OSError as error:
            raise ModelError(f"cannot read {path} ({error.strerror}): check the path and its permissions") from None
        parsed = parse_gguf(self._mapping, str(path))
        self.header, self._offsets = parsed.header, parsed.offsets
        needed = max((self._offsets[name] + tensor.nbytes for name, tensor in self.header.tensors.items()), default=0)
        if needed > status.st_size:
            raise ModelError(
                f"{path} is truncated ({status.st_size:,} of {needed:,} bytes): download or convert it again"
            )
        # Equal in two processes only if both have opened the very same, unchanged file.
        self.identity = f"{status.st_dev}:{status.st_ino}:{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"

    def read_rows(self, tensor: Tensor) -> Iterator[tuple[int, Bytes]]:
        return mapped_rows(self._mapping, self._offsets[tensor.name], tensor)
