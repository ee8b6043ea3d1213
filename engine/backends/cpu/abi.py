"""The structs of `kernels/kernels.h`."""

from ctypes import Structure, c_float, c_int32, c_void_p
from typing import Any

BLOCK_VALUES = 32
INPUT_BLOCK_BYTES = 40
MAX_PROJECTIONS = 4


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class Step(Structure):
    _fields_ = (
        *_fields(c_int32, "rows sequences outputs table_width threads"),
        *_fields(c_void_p, "tokens row_positions row_sequences first_rows counts output_rows page_table"),
    )


class Phase(Structure):
    _fields_ = _fields(c_void_p, "kernel op")


class Matrix(Structure):
    _fields_ = (*_fields(c_void_p, "format panels bias"), *_fields(c_int32, "rows columns"))


class EmbedOp(Structure):
    _fields_ = (("table", Matrix), ("out", c_void_p))


class NormOp(Structure):
    _fields_ = (
        *_fields(c_void_p, "x weight out quantized"),
        *_fields(c_int32, "width per_output"),
        ("epsilon", c_float),
    )


class MatmulOp(Structure):
    _fields_ = (
        *_fields(c_void_p, "x quantized out"),
        *_fields(c_int32, "out_width per_output accumulate gated count"),
        ("matrices", Matrix * MAX_PROJECTIONS),
    )


class AnglesOp(Structure):
    _fields_ = (*_fields(c_void_p, "frequencies cos_sin"), ("pairs", c_int32), ("magnitude", c_float))


class Heads(Structure):
    _fields_ = (*_fields(c_void_p, "pages qkv"), *_fields(c_int32, "heads kv_heads head_size"))


class RopeOp(Structure):
    _fields_ = (
        ("heads", Heads),
        *_fields(c_void_p, "cos_sin query_norm key_norm"),
        *_fields(c_int32, "pairs half_split"),
        ("epsilon", c_float),
    )


class AttentionOp(Structure):
    _fields_ = (("heads", Heads), ("out", c_void_p), ("scale", c_float))


class SelectOp(Structure):
    _fields_ = (*_fields(c_void_p, "x out"), ("width", c_int32))
