"""Tells which layers a tab can hold, and has it store their weights before a plan needs them."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from ...engine.arrays import Bytes
from ...engine.backends.webgpu.backend import WebGpuBackend
from ...engine.backends.webgpu.gpu import Copy, Dispatch, Region, Write
from ...engine.errors import BackendError
from ...engine.graph.batch import Limits
from ...engine.graph.tensors import TensorSource
from ...engine.kv_cache.pages import PAGE_TOKENS
from ...engine.models import Family
from ...engine.runtime.image_encoder import ImageEncoder
from ...engine.runtime.tab_layers import declined_layers
from .gpu import TabGpu


class TabLayers:
    def __init__(self, backend: WebGpuBackend, gpu: TabGpu) -> None:
        self._storing = WebGpuBackend(backend.device, _Storage(gpu), backend.tuning)
        self.is_storing = False

    def declined(self, family: Family) -> list[int]:
        declined = declined_layers(family, self._storing.tuning.binding_kib << 10)
        if len(declined) == family.layers:
            raise BackendError(
                f"a tab holds only layers that it can run whole, and {declined[family.layers // 2]}, "
                "or run `layerline worker` there"
            )
        return list(declined)

    def store(self, family: Family, layers: Sequence[int], source: TensorSource) -> None:
        """Weights are cut into the same portions whatever the stage and its limits, so a later load finds them."""
        self.is_storing = True
        try:
            with suppress(_StorageFull):  # the rest is sent when it is loaded
                for layer in layers:
                    program = family.program(range(layer, layer + 1))
                    self._storing.compile(program, source, Limits(1, PAGE_TOKENS, 1, 1, 1)).close()
                if family.projector and 0 in layers:
                    ImageEncoder(family.projector, self._storing, source).close()
        finally:
            self.is_storing = False


class _StorageFull(Exception):
    pass


class _Storage:
    """A `Gpu` that puts weights into the browser's storage, and does nothing else."""

    def __init__(self, gpu: TabGpu) -> None:
        self._gpu, self.abilities = gpu, gpu.abilities

    def load(self, target: Region, weights: Bytes) -> None:
        if not self._gpu.send(weights, None):
            raise _StorageFull

    def allocate(self, size: int) -> int:
        return 0

    def record(self, dispatches: Sequence[Dispatch]) -> int:
        return 0

    def run(self, writes: Sequence[Write], copies: Sequence[Copy], recording: int | None, result: Region) -> Bytes:
        return np.zeros(result.size, np.uint8)

    def free(self, things: Sequence[int]) -> None:
        pass
