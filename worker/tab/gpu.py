"""A tab's GPU, as the WebGPU backend sees it. `dashboard/static/join/replay.js` does what this asks."""

import hashlib
import threading
from collections.abc import Sequence
from itertools import count

import numpy as np

from ...engine.arrays import Bytes
from ...engine.backends.webgpu.gpu import UNIFORM_BYTES, Abilities, Copy, Dispatch, Region, Write
from .link import Link, Offer


class TabGpu:
    def __init__(self, link: Link, offer: Offer) -> None:
        self.abilities = Abilities(
            binding_bytes=offer.binding_bytes,
            subgroups=offer.subgroups,
            f16=offer.f16,
            packed_dot=offer.packed_dot,
            is_browser=True,
        )
        self._link, self._numbers = link, count(1)
        self._shaders: dict[str, int] = {}  # that the tab has, by source
        self._compiling = threading.Lock()

    def allocate(self, size: int) -> int:
        self._link.ask("allocate", number=(number := next(self._numbers)), size=size)
        return number

    def load(self, target: Region, weights: Bytes) -> None:
        self.send(weights, target)

    def send(self, weights: Bytes, target: Region | None) -> bool:
        """Returns whether the browser has them in its storage, where they lie under their digest."""
        if np.array_equal(weights[0], weights[-1]) and (weights == weights[0]).all():
            weights = weights[:1]  # the filler that speeds are measured with crosses as one item
        fields = {"target": target, "digest": hashlib.sha256(data := weights.tobytes()).hexdigest()}
        return self._link.ask("recall", **fields).is_stored or self._link.ask("load", data, **fields).is_stored

    def record(self, dispatches: Sequence[Dispatch]) -> int:
        with self._compiling:
            for shader in (one.shader for one in dispatches if one.shader.source not in self._shaders):
                number, bindings = next(self._numbers), list(shader.bindings.values())
                self._link.ask("compile", shader.source.encode(), number=number, bindings=bindings)
                self._shaders[shader.source] = number
        listed = [(self._shaders[one.shader.source], one.grid, one.buffers) for one in dispatches]
        uniforms = b"".join(one.uniform.ljust(UNIFORM_BYTES, b"\0") for one in dispatches)
        self._link.ask("record", uniforms, number=(number := next(self._numbers)), dispatches=listed)
        return number

    def run(self, writes: Sequence[Write], copies: Sequence[Copy], recording: int | None, result: Region) -> Bytes:
        data, targets = b"".join(write.data.data for write in writes), [write.target for write in writes]
        answer = self._link.ask(
            "run", data, result.size, writes=targets, copies=copies, recording=recording, result=result
        )
        return np.frombuffer(answer.data, np.uint8)

    def free(self, things: Sequence[int]) -> None:
        self._link.tell("free", numbers=things)
