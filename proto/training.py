"""The files that cross a Train call, in pieces."""

from collections.abc import Iterator

from .coordinator_pb2 import FilePiece

DATA, EVAL, CHECKPOINT, GGUF_ADAPTER = "data", "eval", "checkpoint", "adapter.gguf"
PEFT_FILES = "adapter_model.safetensors", "adapter_config.json"

_PIECE_BYTES = 1 << 20


def pieces_of(name: str, data: bytes) -> Iterator[FilePiece]:
    for start in range(0, max(1, len(data)), _PIECE_BYTES):
        yield FilePiece(name=name, data=data[start : start + _PIECE_BYTES], is_last=start + _PIECE_BYTES >= len(data))
