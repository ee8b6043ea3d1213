"""Writes a GGUF file piece by piece, so that memory stays bounded and a failure leaves no partial file."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from ...arrays import Floats
from ...graph.formats import F16, F32, I32, WeightFormat
from ...graph.tensors import Tensor
from ..atomic import replacing
from .parser import EncodedValue

PIECE_VALUES = 1 << 22  # read at a time
# Small matrices that llama.cpp needs as they are.
_KEPT_EXACT = ("norm", "ffn_gate_inp", "conv1d", "tid2eid", "_ape", "position_embd", "token_types", "patch_embd")


def stored_tensor(name: str, shape: tuple[int, ...], wanted: WeightFormat) -> Tensor:
    """Small tensors stay F32, and rows that do not divide into blocks fall back to F16, as llama.cpp expects."""
    if not is_quantizable(name, shape):
        return Tensor(name, I32 if "tid2eid" in name else F32, shape)
    return Tensor(name, F16 if shape[0] % wanted.block_values else wanted, shape)


def is_quantizable(name: str, shape: tuple[int, ...]) -> bool:
    return len(shape) > 1 and name.endswith(".weight") and not any(part in name for part in _KEPT_EXACT)


def quantize(values: Floats, fmt: WeightFormat) -> np.ndarray:
    return gguf.quantize(values, gguf.GGMLQuantizationType(fmt.type_id))


def file_type(fmt: WeightFormat) -> int:
    """llama.cpp's number for a file that is mostly in this format."""
    known = gguf.LlamaFileType.__members__
    names = (f"ALL_{fmt.name}", *(f"MOSTLY_{fmt.name}{mix}" for mix in ("", "_S", "_MOE")), "GUESSED")
    return int(next(known[name] for name in names if name in known))


class _Writer(gguf.GGUFWriter):
    def _pack_val(self, val: Any, *arguments: Any, **options: Any) -> bytes:
        return val.data if isinstance(val, EncodedValue) else super()._pack_val(val, *arguments, **options)


def _value_type(value: Any) -> gguf.GGUFValueType:
    is_u32 = type(value) is int or isinstance(value, EncodedValue)  # the latter carries its real type within
    return gguf.GGUFValueType.UINT32 if is_u32 else gguf.GGUFValueType.get_type(value)


def write_gguf(
    path: Path,
    metadata: Mapping[str, Any],
    tensors: Sequence[Tensor],
    pieces_of: Callable[[Tensor], Iterable[np.ndarray]],
    report: Callable[[int, int], None] = lambda done, total: None,
    private: bool = False,
) -> None:
    """`pieces_of` yields a tensor's stored bytes in order. Whole numbers are written as u32, others as f32."""
    with replacing(path, private) as scratch:
        fill_gguf(scratch, metadata, tensors, pieces_of, report)


def fill_gguf(
    path: Path,
    metadata: Mapping[str, Any],
    tensors: Sequence[Tensor],
    pieces_of: Callable[[Tensor], Iterable[np.ndarray]],
    report: Callable[[int, int], None],
) -> None:
    """As `write_gguf`, but in place."""
    writer = _Writer(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if key != "general.architecture":
            plain = value.tolist() if isinstance(value, np.ndarray) else value
            writer.add_key_value(key, plain, _value_type(plain))
    for tensor in tensors:
        kind = gguf.GGMLQuantizationType(tensor.format.type_id)
        writer.add_tensor_info(tensor.name, tensor.shape[::-1], np.dtype(np.float32), tensor.nbytes, kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()
    done, total = 0, sum(tensor.nbytes for tensor in tensors)
    with path.open("ab") as file:
        for tensor in tensors:
            file.write(bytes(-file.tell() % writer.data_alignment))
            for piece in pieces_of(tensor):
                done += file.write(np.ascontiguousarray(piece).data)
                report(done, total)
        file.write(bytes(-file.tell() % writer.data_alignment))
