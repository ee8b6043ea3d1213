"""Finds and loads the kernel library of an instruction set."""

import ctypes
from ctypes import c_char_p, c_int32, c_void_p
from functools import cache
from importlib.util import find_spec

from ..base import Device
from ..host import available_memory, processor_name
from ..names import members

_SIGNATURES = {
    "supports": (c_int32, [c_char_p]),
    "repack": (None, [c_void_p, c_void_p, c_int32, c_int32, c_int32, c_void_p, c_int32]),
    "pool_create": (c_void_p, [c_void_p, c_int32, c_int32]),
    "pool_run": (None, [c_void_p, c_void_p, c_int32, c_int32]),
    "pool_destroy": (None, [c_void_p]),
    "await_rows": (c_int32, [c_void_p, c_int32, c_int32, c_int32]),
    "end_turn": (None, [c_void_p, c_int32]),
    "serve_turns": (c_int32, [c_void_p, c_void_p, c_void_p, c_void_p, c_int32, c_int32]),
}


def _path(isa: str) -> str | None:
    # Not a Python module, but named like one: the import system then finds it in an editable install too.
    spec = find_spec(f"._kernels_{isa}", __package__)
    return spec.origin if spec else None


@cache
def load_library(isa: str) -> ctypes.CDLL:
    library = ctypes.CDLL(_path(isa))  # calls release the GIL
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def symbol_address(library: ctypes.CDLL, name: str) -> int:
    return ctypes.addressof(ctypes.c_char.in_dll(library, name))


def probe_cpu() -> list[Device]:
    name, memory = processor_name(), available_memory()
    if _path("generic") is None:
        return [Device("generic", 0, name, memory, "the CPU kernels were not built: install Layerline with pip")]
    supports = load_library("generic").supports
    return [
        Device(isa, 0, name, memory, "" if supports(isa.encode()) else f"this processor lacks {isa} instructions")
        for isa in members("cpu")
        if _path(isa)
    ]
