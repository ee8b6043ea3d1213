"""KV cache quantization. Every backend stores keys and values as described here; the reference runs this code.

A head's vector is rotated, which spreads outliers over all its values. Each value then becomes a code, and stands for
scale * level[code]. Queries are rotated too, so attention never leaves the rotated space until its result.

Within a page, each KV head has a part for keys, one for values, and perhaps one for the keys' sketch. A part is
[word][token] of 32 bits, holding each token's codes as one stream from the lowest bit up, then F16 scales as
[block][token].
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from ..arrays import Floats
from .pages import PAGE_TOKENS

HEAD_SIZE_STEP = 32
# Multiples of the nominal step that are tried. The best fit has a fifth less squared error than the first alone.
STEP_TRIALS = (1.0, 0.8, 0.85, 0.9, 0.95, 1.05, 1.1, 1.2)
LEVEL_UNIT = 46  # the level that stands for one standard deviation

# Lloyd-Max levels of a standard normal variable, by bits; the negative half mirrors them.
_LLOYD_MAX = {
    1: (0.7979,),
    2: (0.4528, 1.5104),
    3: (0.2451, 0.7560, 1.3439, 2.1519),
    4: (0.1284, 0.3880, 0.6568, 0.9423, 1.2562, 1.6180, 2.0690, 2.7326),
}


@dataclass(frozen=True)
class Coding:
    bits: int
    is_turbo: bool  # Lloyd-Max levels and one scale for the head; or else even levels, and a scale for each 32 values

    @property
    def levels(self) -> list[int]:
        if not self.is_turbo:
            return list(range(-(2 ** (self.bits - 1)), 2 ** (self.bits - 1)))
        upper = [round(level * LEVEL_UNIT) for level in _LLOYD_MAX[self.bits]]
        return [-level for level in reversed(upper)] + upper

    def block(self, head_size: int) -> int:
        return head_size if self.is_turbo else HEAD_SIZE_STEP

    def part_bytes(self, head_size: int) -> int:
        return PAGE_TOKENS * (head_size * self.bits // 8 + 2 * head_size // self.block(head_size))

    def rounded(self, vectors: Floats) -> Floats:
        """What the cache gives back for these rotated vectors."""
        blocks = vectors.reshape(-1, self.block(vectors.shape[-1]))
        with np.errstate(divide="ignore", invalid="ignore"):
            levels, scales = self._fitted(blocks) if self.is_turbo else self._by_peak(blocks)
        return (levels * np.nan_to_num(scales).astype(np.float16)).astype(np.float32).reshape(vectors.shape)

    def _by_peak(self, blocks: Floats) -> tuple[np.ndarray, np.ndarray]:
        """The largest value takes the lowest level, whatever its sign."""
        scales = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1)[:, None], axis=1) / self.levels[0]
        return np.minimum(np.rint(np.nan_to_num(blocks / scales)), self.levels[-1]), scales

    def _fitted(self, blocks: Floats) -> tuple[np.ndarray, np.ndarray]:
        """The scale leaves a vector's product with itself unchanged, so that scores are not shrunk on average."""
        table, squares = np.array(self.levels, np.float32), (blocks**2).sum(axis=1, keepdims=True)
        steps = np.sqrt(squares / blocks.shape[1]) / LEVEL_UNIT * np.array(STEP_TRIALS, np.float32)[:, None, None]
        trials = table[np.searchsorted((table[1:] + table[:-1]) / 2, blocks / steps)]
        best = ((trials * blocks).sum(axis=2) ** 2 / (trials**2).sum(axis=2)).argmax(axis=0)
        levels = trials[best, np.arange(len(blocks))]
        return levels, squares / (levels * blocks).sum(axis=1, keepdims=True)


@dataclass(frozen=True)
class Codec:
    keys: Coding
    values: Coding
    has_sketch: bool = False  # QJL: the signs of what the keys' codes miss, after a second rotation

    @property
    def parts(self) -> tuple[Coding, ...]:
        return (self.keys, self.values, SKETCH) if self.has_sketch else (self.keys, self.values)

    def head_bytes(self, head_size: int) -> int:
        """Of one KV head in one page."""
        return sum(part.part_bytes(head_size) for part in self.parts)

    def rounded(self, keys: Floats, values: Floats) -> tuple[Floats, Floats]:
        """What attention sees of them, turned back out of the rotated space."""
        first, second = (rotation(keys.shape[-1], number) for number in range(2))
        kept = self.keys.rounded(rotated := keys @ first)
        if self.has_sketch:
            kept = kept + SKETCH.rounded(np.subtract(rotated, kept) @ second) @ second.T
        return kept @ first.T, self.values.rounded(values @ first) @ first.T


SKETCH = Coding(1, is_turbo=True)
CODECS: dict[str, Codec | None] = {
    "f16": None,
    **{f"q{bits}_0": Codec(Coding(bits, False), Coding(bits, False)) for bits in (8, 4)},
    **{f"turbo:{bits}": Codec(Coding(bits, True), Coding(bits, True)) for bits in (2, 3, 4)},
    **{f"turbo:{bits}+qjl": Codec(Coding(bits - 1, True), Coding(bits, True), True) for bits in (2, 3, 4)},
}


def codec_name(text: str) -> str:
    name = "".join(text.lower().split())
    if name not in CODECS:
        raise ValueError(f"there is no cache type {text!r}: use one of {', '.join(CODECS)}")
    return name


@cache
def rotation(size: int, number: int) -> Floats:
    """x @ this flips some signs, then applies a Walsh-Hadamard transform to each run of the largest power of two."""
    run, hadamard = size & -size, np.ones((1, 1))
    while len(hadamard) < run:
        hadamard = np.block([[hadamard, hadamard], [hadamard, -hadamard]])
    signs = [-1 if ((at + 256 * number) ** 2 * 0x9E3779B1) >> 31 & 1 else 1 for at in range(size)]
    return (np.diag(signs) @ np.kron(np.eye(size // run), hadamard) / run**0.5).astype(np.float32)
