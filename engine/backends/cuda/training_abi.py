"""The structs of `kernels/training.cuh` and `kernels/train_*.cu`."""

from ctypes import Structure, c_float, c_int, c_void_p

from ..cpu.abi import fields


class View(Structure):
    _fields_ = (("data", c_void_p), *fields(c_int, "stride size groups step adds"))


class RowOp(Structure):
    _fields_ = (
        *fields(View, "x y dy out d_other"),
        *fields(c_void_p, "weights table"),
        *fields(c_float, "scale epsilon"),
        *fields(c_int, "choice count is_back rows"),
    )


class Scores(Structure):
    _fields_ = (
        *fields(c_void_p, "scores positions"),
        ("log_totals", View),
        *fields(c_int, "first_query queries first_key keys stride window"),
        ("scale", c_float),
    )


class DeltaRuleOp(Structure):
    _fields_ = (
        *fields(View, "q k v b a out errors dy dq dk dv db da"),
        *fields(c_void_p, "decay bias first_rows counts"),
    )
