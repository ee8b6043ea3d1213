"""Writes a GGUF file piece by piece, so that memory stays bounded and a failure leaves no partial file."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from ..errors import ModelError
from ..formats import F16, F32, WeightFormat
from ..tensors import Floats, Tensor


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path, which takes the place of `path` only if the block succeeds."""
    scratch = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise ModelError(f"cannot write {path} ({error.strerror}): make room, or choose another place") from None


def stored_tensor(name: str, shape: tuple[int, ...], wanted: WeightFormat) -> Tensor:
    """Vectors stay F32, and rows that do not divide into blocks fall back to F16, as llama.cpp expects."""
    if len(shape) == 1:
        return Tensor(name, F32, shape)
    return Tensor(name, F16 if shape[0] % wanted.block_values else wanted, shape)


def quantize(values: Floats, fmt: WeightFormat) -> np.ndarray:
    return gguf.quantize(values, gguf.GGMLQuantizationType(fmt.type_id))


def file_type(fmt: WeightFormat) -> int:
    return int(gguf.LlamaFileType["ALL_F32" if fmt == F32 else f"MOSTLY_{fmt.name}"])


def write_gguf(
    path: Path,
    metadata: Mapping[str, Any],
    tensors: Sequence[Tensor],
    pieces_of: Callable[[Tensor], Iterable[np.ndarray]],
) -> None:
    """`pieces_of` yields a tensor's stored bytes in order. Whole numbers are written as u32, others as f32."""
    with replacing(path) as scratch:
        writer = gguf.GGUFWriter(scratch, metadata["general.architecture"])
        for key, value in metadata.items():
            if key != "general.architecture":
                kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
                writer.add_key_value(key, value, kind)
        for tensor in tensors:
            kind = gguf.GGMLQuantizationType(tensor.format.type_id)
            writer.add_tensor_info(tensor.name, tensor.shape[::-1], np.dtype(np.float32), tensor.nbytes, kind)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
        finally:
            writer.close()
        with scratch.open("ab") as file:
            for tensor in tensors:
                file.write(bytes(-file.tell() % writer.data_alignment))
                for piece in pieces_of(tensor):
                    file.write(np.ascontiguousarray(piece).data)
            file.write(bytes(-file.tell() % writer.data_alignment))
