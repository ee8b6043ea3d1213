"""The structs of `kernels/kernels.h`, `row_cache.h` and `streams.c`."""

from ctypes import Structure, c_float, c_int8, c_int32, c_int64, c_void_p
from typing import Any

BLOCK_VALUES = 32
MAX_PROJECTIONS = 4


def fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class StepData(Structure):
    _fields_ = (
        *fields(c_int32, "rows sequences outputs table_width threads"),
        *fields(
            c_void_p, "tokens row_positions row_sequences first_rows counts output_rows block_table states adapters"
        ),
        *fields(c_void_p, "token_types places"),
    )


class Phase(Structure):
    _fields_ = fields(c_void_p, "kernel op")


class Matrix(Structure):
    _fields_ = (*fields(c_void_p, "format panels bias grid"), *fields(c_int32, "rows columns"), ("scale", c_float))


class EmbedOp(Structure):
    _fields_ = (("table", Matrix), ("out", c_void_p), ("index", c_int32))


class NormOp(Structure):
    _fields_ = (
        *fields(c_void_p, "x weight out quantized"),
        *fields(c_int32, "width per_output"),
        ("epsilon", c_float),
        ("accumulate", c_int32),
        ("scale", c_float),
    )


class NormGroupsOp(Structure):
    _fields_ = (
        *fields(c_void_p, "out weight bias"),
        *fields(c_int32, "width size groups weight_step"),
        ("epsilon", c_float),
    )


class PointwiseOp(Structure):
    _fields_ = (
        *fields(c_void_p, "x out"),
        *fields(c_int32, "x_width out_width width function heads only_images"),
        *fields(c_float, "least most"),
    )


class MatmulOp(Structure):
    _fields_ = (
        *fields(c_void_p, "x quantized out"),
        *fields(c_int32, "x_width out_width per_output accumulate gated activation count activates"),
        ("matrices", Matrix * MAX_PROJECTIONS),
    )


class RouteOp(Structure):
    _fields_ = (
        *fields(c_void_p, "scores routes bias table"),
        *fields(c_int32, "experts used gates_shared score normalizes groups used_groups"),
        ("scale", c_float),
    )


class Routing(Structure):
    _fields_ = (*fields(c_int32, "experts used active_count"), *fields(c_void_p, "active first_jobs jobs in_layer"))


class ExpertsOp(Structure):
    _fields_ = (
        *fields(c_void_p, "routing routes layer_routes shared results out"),
        *fields(c_int32, "width accumulate"),
    )


class DealOp(Structure):
    _fields_ = (*fields(c_void_p, "routing x out"), ("row_bytes", c_int32))


class Stride(Structure):
    _fields_ = (*fields(c_int64, "panel_bytes biases"), ("scales", c_void_p))


class ExpertMatmulOp(Structure):
    _fields_ = (("first", MatmulOp), ("routing", c_void_p), ("strides", Stride * 2))


class HeadMatmulOp(Structure):
    _fields_ = (("first", MatmulOp), ("stride", Stride), ("heads", c_int32))


class AnglesOp(Structure):
    _fields_ = (
        *fields(c_void_p, "frequencies cos_sin"),
        ("pairs", c_int32),
        ("magnitude", c_float),
        ("last_place", c_int32),
        ("axes", c_void_p),
    )


class Coding(Structure):
    _fields_ = (*fields(c_int32, "bits is_turbo offset"), ("levels", c_int8 * 16))


class Heads(Structure):
    _fields_ = (
        *fields(c_void_p, "pages qkv"),
        *fields(c_int32, "qkv_width heads kv_heads head_size head_halves latent"),
        *fields(c_int32, "cache_group cache_groups sink_pages ring_pages"),
        ("sink_queries", c_void_p),
        ("codings", Coding * 3),
    )


class RopeOp(Structure):
    _fields_ = (
        ("heads", Heads),
        *fields(c_void_p, "cos_sin sink_cos_sin query_norm key_norm"),
        *fields(c_int32, "pairs half_split norms_values original_context"),
        *fields(c_float, "epsilon temperature"),
    )


class LatentOp(Structure):
    _fields_ = (
        ("heads", Heads),
        *fields(c_void_p, "cos_sin queries compressed norm plain"),
        ("plain_size", c_int32),
        ("epsilon", c_float),
    )


class AttentionOp(Structure):
    _fields_ = (
        ("heads", Heads),
        *fields(c_void_p, "out sink_logits"),
        ("scale", c_float),
        *fields(c_int32, "window sinks ahead ahead_only_in_images"),
    )


class GatesOp(Structure):
    _fields_ = (*fields(c_void_p, "x out"), *fields(c_int32, "x_width heads head_size"))


class DeltaNetOp(Structure):
    _fields_ = (
        *fields(c_void_p, "x slots convolved out taps decay bias norm kept"),
        *fields(c_int32, "key_heads value_heads head_size is_grouped gates_by_sigmoid"),
        ("epsilon", c_float),
    )


class MambaOp(Structure):
    _fields_ = (
        *fields(c_void_p, "x slots convolved out taps taps_bias decay bias skip"),
        *fields(c_int32, "key_heads value_heads key_size value_size"),
    )


class SoftCapOp(Structure):
    _fields_ = (("out", c_void_p), *fields(c_int32, "width per_output"), ("limit", c_float))


class AdapterOp(Structure):
    _fields_ = (*fields(c_void_p, "x out"), *fields(c_int32, "width per_output activation"))


class SelectOp(Structure):
    _fields_ = (*fields(c_void_p, "x out"), *fields(c_int32, "width pooling"))


class KeyDecayOp(Structure):
    _fields_ = (*fields(c_void_p, "out decay bias"), *fields(c_int32, "width head_size"), ("least", c_float))


class StreamsOp(Structure):
    _fields_ = (
        *fields(c_void_p, "x weights out scale base"),
        *fields(c_int32, "width weights_width mixes iterations"),
        *fields(c_float, "epsilon floor"),
    )


class RowCache(Structure):
    _fields_ = (("pages", c_void_p), *fields(c_int32, "width block page_rows cache_group cache_groups"))


class RotateOp(Structure):
    _fields_ = (
        *fields(c_void_p, "out frequencies"),
        *fields(c_int32, "width heads head_size pairs half_split block is_back"),
        ("magnitude", c_float),
    )


class CachedRowsOp(Structure):
    _fields_ = (("cache", RowCache), *fields(c_void_p, "values weights"), *fields(c_int32, "width span"))


class ChooseOp(Structure):
    _fields_ = (
        ("cache", RowCache),
        *fields(c_void_p, "queries weights scores out"),
        *fields(c_int32, "heads count most_blocks first_row rows"),
    )


class SparseAttentionOp(Structure):
    _fields_ = (
        *fields(RowCache, "cache pooled"),
        *fields(c_void_p, "queries chosen sink_logits out"),
        *fields(c_int32, "queries_width heads kv_heads head_size value_start value_size block count window"),
        ("scale", c_float),
    )
