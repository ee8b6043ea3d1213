"""The structs of `kernels/training.h` and `kernels/train_*.c`."""

from ctypes import Structure, c_float, c_int32, c_void_p

from .abi import MAX_PROJECTIONS, Matrix, StepData, Stride, fields


class TrainingStep(Structure):
    _fields_ = (("base", StepData), ("jobs", c_int32), *fields(c_void_p, "token_jobs job_tokens targets"))


class View(Structure):
    _fields_ = (("data", c_void_p), *fields(c_int32, "stride size groups step adds kind"))


class BackwardMatmulOp(Structure):
    _fields_ = (
        *fields(View, "dy dx"),
        ("count", c_int32),
        ("matrices", Matrix * MAX_PROJECTIONS),
        ("routing", c_void_p),
        ("stride", Stride),
    )


class LoraOp(Structure):
    _fields_ = (
        *fields(View, "x y dx"),
        *fields(c_void_p, "a b da db ranks d_ranks"),
        *fields(c_int32, "count rank"),
        ("outputs", c_int32 * MAX_PROJECTIONS),
        ("scale", c_float),
    )


class RowOp(Structure):
    _fields_ = (
        *fields(View, "x y dy out d_other"),
        ("weights", c_void_p),
        *fields(c_float, "scale epsilon"),
        *fields(c_int32, "choice pairs is_back"),
    )


class AttentionOp(Structure):
    _fields_ = (
        *fields(View, "q k v out log_totals dy dq dk dv"),
        ("alongs", c_void_p),
        ("scale", c_float),
        ("window", c_int32),
    )


class DeltaRuleOp(Structure):
    _fields_ = (*fields(View, "q k v b a out errors dy dq dk dv db da"), *fields(c_void_p, "decay bias"))
