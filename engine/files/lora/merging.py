"""Adds adapters to a model's own weights, for `convert --lora`."""

import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from ...arrays import Floats
from ...errors import ModelError
from ...features import NO_PROJECTOR, Features, Lora
from ...graph.formats import F32, Q8_0, WeightFormat
from ...graph.ops import Embed, GatedMatmul, Matmul
from ...graph.tensors import Header, Tensor, TensorSource, dequantize
from ...models import load_family
from ...models.lora import adaptable_weights
from ..convert.encoding import encoded
from .reading import MERGED_KEY, Change, adapter_digest, read_adapter
from .tensors import changes_by_op

_SLICE_VALUES = 1 << 20
_LEAST_KEPT = 0.9  # of a change, after rounding
_SAMPLE_ROWS = 64


class Merge:
    def __init__(self, header: Header, weights: TensorSource, adapters: Sequence[Lora]) -> None:
        family = load_family(header, Features(mmproj=NO_PROJECTOR))
        self._changes: dict[str, list[tuple[int, Change]]] = defaultdict(list)  # by weight, each with its first row
        digests = (adapter_digest(read_adapter(one.path, family, weights)) for one in adapters)
        self.metadata = {MERGED_KEY: " ".join([*header.value(MERGED_KEY, str, "").split(), *digests])}
        is_tied = family.output_projection().weight == family.embedding
        for op, parts in changes_by_op(family, adapters, weights):
            start, seen = 0, set[Tensor]()
            projections = (
                op.projections if isinstance(op, Matmul) else (op.gate, op.up) if isinstance(op, GatedMatmul) else ()
            )
            for index, weight in enumerate(adaptable_weights(op)):
                if weight == family.embedding and is_tied:
                    raise ModelError(
                        "the adapter changes the embedding or the head, which are one tensor here: serve it unmerged"
                    )
                scale = projections[index].read_scales(weights).item() / projections[index].factor if projections else 1
                rows = op.out.width if isinstance(op, Embed) else weight.held.rows
                for _, first, (a, b) in (
                    part for part in parts if start <= part[1] < start + rows and weight not in seen
                ):
                    change = Change(b.T, a.T) if isinstance(op, Embed) else Change(a, b / np.float32(scale))
                    self._changes[weight.name].append((first - start, change))
                start += rows
                seen.add(weight)

    def changes(self, name: str) -> bool:
        return name in self._changes

    def merged(self, target: Tensor, stored_as: WeightFormat, pieces: Iterable[Floats]) -> Iterator[Floats]:
        """Whole rows of a weight, in order, with the changes added.

        A stored weight lies on a grid, and rounding to the same grid would take a small change off again.
        Q8_0 is therefore rounded at random, which keeps it on average. Other types are refused if they lose it.
        """
        row, step = 0, max(1, _SLICE_VALUES // target.shape[0])
        random, is_checked = np.random.default_rng(zlib.crc32(target.name.encode())), target.format == F32
        for piece in pieces:
            for start in range(0, len(piece := piece.reshape(-1, target.shape[0])), step):
                values = piece[start : start + step]
                change = self._change(target.name, row, len(values))
                row += len(values)
                if stored_as == target.format == Q8_0:
                    yield _rounded_at_random(values + change, random.random)
                    continue
                if not is_checked and change.any():
                    is_checked = _check_kept(target, values[:_SAMPLE_ROWS], change[:_SAMPLE_ROWS])
                yield values + change

    def _change(self, name: str, first: int, rows: int) -> Floats:
        parts = self._changes[name]
        total = np.zeros((rows, parts[0][1].a.shape[1]), np.float32)
        for start, (a, b) in parts:
            own = b[max(0, first - start) : max(0, first + rows - start)]
            total[max(0, start - first) :][: len(own)] += own @ a
        return total


def _rounded_at_random(values: Floats, uniform: Callable[..., Floats]) -> Floats:
    """To Q8_0's grid, on which the encoder then leaves them."""
    blocks = values.reshape(-1, Q8_0.block_values)
    steps = np.maximum(np.abs(blocks).max(axis=1, keepdims=True) / 127, np.float32(1e-30))
    codes = np.clip(np.floor(blocks / steps + uniform(blocks.shape, np.float32)), -127, 127)
    return (codes * steps).reshape(values.shape)


def _check_kept(target: Tensor, values: Floats, change: Floats) -> bool:
    """Returns whether these rows could tell. Rounding noise alone must not count as a loss."""
    stored = encoded(target, values + change)
    moved = dequantize(stored.view(np.uint8).reshape(len(values), -1), target.format) - values
    size = float(np.square(change, dtype=np.float64).sum())
    noise = float(np.sqrt(np.square(moved * change, dtype=np.float64).sum()))
    if (kept := float((moved * change).sum(dtype=np.float64))) + 6 * noise < _LEAST_KEPT * size:
        raise ModelError(
            f"rounding to {target.format.name} again would erase {min(1, 1 - kept / size):.0%} of the adapter: "
            "use --quant Q8_0, or serve the adapter unmerged"
        )
    return size > 0
