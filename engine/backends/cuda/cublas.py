"""cuBLAS, for long prompts and for training. It is called directly, because CuPy refuses while a graph is recorded."""

from ctypes import CDLL, byref, c_float, c_longlong, c_size_t, c_void_p
from dataclasses import dataclass
from typing import Any, NamedTuple

import cupy  # pyright: ignore[reportMissingImports]
from cuda.pathfinder import load_nvidia_dynamic_lib

from ...errors import BackendError

_PLAIN, _TRANSPOSED = 0, 1  # cublasOperation_t
_F32, _F16, _BF16 = 0, 2, 14  # cudaDataType_t
_COMPUTE_F32, _DEFAULT_ALGORITHM = 68, -1
_WORKSPACE_BYTES = 32 << 20


class Block(NamedTuple):
    """A row-major matrix on the device, of BF16 or F32. In a batch, the next one is `step` values further on."""

    address: int
    item_bytes: int
    rows: int
    columns: int
    stride: int
    step: int = 0
    is_transposed: bool = False  # as a product takes it. The sizes above are as it is stored

    @property
    def transposed(self) -> "Block":
        return Block(*self[:6], True)

    def part(self, first_row: int, rows: int, first_column: int = 0, columns: int = 0) -> "Block":
        address = self.address + self.item_bytes * (first_row * self.stride + first_column)
        return Block(address, self.item_bytes, rows, columns or self.columns, self.stride, self.step)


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

    def multiply(self, a: Block, b: Block, out: Block, scale: float = 1.0, adds: bool = False, batch: int = 1) -> None:
        """out (+)= scale * a @ b, with F32 sums. cuBLAS is column-major, so it is asked for the transpose."""

        def described(block: Block) -> tuple[Any, ...]:
            layout = c_void_p(block.address), _BF16 if block.item_bytes == 2 else _F32, block.stride
            return (*layout, c_longlong(block.step)) if batch > 1 else layout

        self.call(
            "cublasGemmStridedBatchedEx" if batch > 1 else "cublasGemmEx",
            *(b.is_transposed, a.is_transposed, out.columns, out.rows, a.rows if a.is_transposed else a.columns),
            *(byref(c_float(scale)), *described(b), *described(a), byref(c_float(adds)), *described(out)),
            *([batch] if batch > 1 else []),
            *(_COMPUTE_F32, _DEFAULT_ALGORITHM),
        )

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
