"""Turns a tensor's weights into its stored bytes, a slice at a time on each of several threads."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import numpy as np

from ...arrays import Floats
from ...errors import ModelError
from ...graph.formats import BF16, F32, WeightFormat
from ...graph.tensors import Header, Tensor, TensorSource
from ..gguf.writing import quantize
from .k_quants import K_FORMATS, quantize_k

SLICE_VALUES = 1 << 18
_MAX_DEFAULT_THREADS = 32  # one thread reads and writes for them all
_LARGEST_F16 = 65504


class Changes(Protocol):
    """What is added to some weights on the way: see lora/merging.py."""

    metadata: dict[str, str]

    def changes(self, name: str) -> bool: ...

    def merged(self, target: Tensor, stored_as: WeightFormat, pieces: Iterable[Floats]) -> Iterator[Floats]: ...


ChangesFor = Callable[[Header, TensorSource], Changes]


class Encoder:
    """A block's bytes depend on its weights alone, so any number of threads writes the same file."""

    def __init__(self, threads: int | None = None) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._threads = threads or min(cores, _MAX_DEFAULT_THREADS)
        self._pool = ThreadPoolExecutor(self._threads, "encoder")

    def __enter__(self) -> "Encoder":
        return self

    def __exit__(self, *exception: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def encode(
        self, tensor: Tensor, pieces: Iterable[np.ndarray], decode: Callable[[np.ndarray], Floats] = np.asarray
    ) -> Iterator[np.ndarray]:
        """Each piece is whole rows, which `decode` makes floats of. It need not outlast the next piece."""
        step = max(1, SLICE_VALUES // tensor.columns)
        pending: deque[Future[np.ndarray]] = deque()
        for piece in pieces:
            rows = piece.reshape(-1, piece.shape[-1])
            for start in range(0, len(rows), step):
                pending.append(self._pool.submit(encoded, tensor, rows[start : start + step].copy(), decode))
                if len(pending) > 2 * self._threads:
                    yield pending.popleft().result()
        yield from (future.result() for future in pending)


def encoded(tensor: Tensor, rows: np.ndarray, decode: Callable[[np.ndarray], Floats] = np.asarray) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):  # the check below says it better
        values = decode(rows)
        largest = np.maximum(values.max(), -values.min())
    if not np.isfinite(largest):
        raise ModelError(f"the tensor {tensor.name!r} has NaN or infinite weights: download the model again")
    if largest > _LARGEST_F16 and tensor.format not in (F32, BF16):  # the scales of blocks are F16 too
        raise ModelError(
            f"the tensor {tensor.name!r} has a weight of size {largest:.3g}, which is too large for "
            f"{tensor.format.name}: download the model again, or convert it to BF16 or F32"
        )
    return quantize_k(values, tensor.format) if tensor.format in K_FORMATS else quantize(values, tensor.format)
