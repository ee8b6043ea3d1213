"""cuBLAS for long prompts. Called directly, because CuPy refuses to call it while a graph is being recorded."""

from ctypes import CDLL, byref, c_float, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any

import cupy  # pyright: ignore[reportMissingImports]
from cuda.pathfinder import load_nvidia_dynamic_lib

from ...errors import BackendError

_PLAIN, _TRANSPOSED = 0, 1  # cublasOperation_t
_F32, _F16 = 0, 2  # cudaDataType_t
_COMPUTE_F32, _DEFAULT_ALGORITHM = 68, -1
_WORKSPACE_BYTES = 32 << 20


class Cublas:
    def __init__(self, stream: int) -> None:
        self._library = CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
        self._handle = c_void_p()
        self._workspace = cupy.empty(_WORKSPACE_BYTES, cupy.uint8)  # or cuBLAS would allocate inside the graph
        self._check(self._library.cublasCreate_v2(byref(self._handle)))
        self.call("cublasSetStream_v2", c_void_p(stream))
        self.call("cublasSetWorkspace_v2", c_void_p(self._workspace.data.ptr), c_size_t(_WORKSPACE_BYTES))

    def call(self, name: str, *arguments: Any) -> None:
        self._check(getattr(self._library, name)(self._handle, *arguments))

    def close(self) -> None:
        self.call("cublasDestroy_v2")

    @staticmethod
    def _check(status: int) -> None:
        if status:
            raise BackendError(f"cuBLAS failed with status {status}: free some GPU memory, or use --backend cpu")


@dataclass(frozen=True)
class Gemm:
    """out[tokens, rows] (+)= scale * x[tokens, columns] @ weights[rows, columns].T, in F16 with F32 sums."""

    cublas: Cublas
    weights: int
    weight_stride: int
    x: int
    out: int
    out_stride: int
    tokens: int
    rows: int
    columns: int
    accumulate: bool
    scale: float

    def __call__(self, stream: int, overlap: bool = False) -> None:
        self.cublas.call(
            "cublasGemmEx",
            *(_TRANSPOSED, _PLAIN, self.rows, self.tokens, self.columns, byref(c_float(self.scale))),
            *(c_void_p(self.weights), _F16, self.weight_stride),
            *(c_void_p(self.x), _F16, self.columns, byref(c_float(self.accumulate))),
            *(c_void_p(self.out), _F32, self.out_stride),
            *(_COMPUTE_F32, _DEFAULT_ALGORITHM),
        )
