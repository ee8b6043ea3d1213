"""Random weights in any format, including those that nothing here can quantize to."""

import numpy as np

from ...arrays import Bytes
from ...graph.formats import I2_S, WeightFormat
from ...graph.tensors import dequantize
from ..gguf.writing import quantize

# Any bytes make a valid block, apart from its factors. This is where the F16 scale is.
_SCALE_AT = {"Q2_K": 80, "Q3_K": 108, "Q6_K": 208} | dict.fromkeys(
    ("Q4_K", "Q5_K", "IQ4_NL", "IQ4_XS", "Q1_0", "IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"), 0
)
# These have the minimums' factor next, which centers the weights if it is the scale times the mean code.
_MEAN_CODE = {"Q2_K": 1.5, "Q4_K": 7.5, "Q5_K": 15.5}
_SAMPLE_BLOCKS = 256


def random_blocks(fmt: WeightFormat, count: int, deviation: float, random: np.random.Generator) -> Bytes:
    """[count, bytes], each row a block or 32 values if that is more, of weights about `deviation` in size."""
    if fmt == I2_S:
        return (random.integers(3, size=(count, fmt.block_bytes, 4)) << np.arange(0, 8, 2)).sum(axis=2).astype(np.uint8)
    if fmt.name not in (*_SCALE_AT, "IQ1_M", "NVFP4"):
        values = random.standard_normal((count, max(32, fmt.block_values)), np.float32)
        return quantize(values * np.float32(deviation), fmt).view(np.uint8)
    blocks = random.integers(256, size=(count, fmt.block_bytes), dtype=np.uint8)
    _set_scales(blocks, fmt, np.ones(count))
    unscaled = np.sqrt(np.mean(dequantize(blocks[:_SAMPLE_BLOCKS], fmt) ** 2))
    _set_scales(blocks, fmt, random.uniform(0.7, 1.3, count) * deviation / unscaled)
    return blocks


def trailer(fmt: WeightFormat, deviation: float) -> Bytes:
    """What follows the last of a tensor's `random_blocks`. For most formats it is empty."""
    scale = np.array([deviation * 1.5**0.5], np.float32)  # a third of ternary weights are zero
    return np.pad(scale.view(np.uint8), (0, fmt.trailer_bytes))[: fmt.trailer_bytes]


def _set_scales(blocks: Bytes, fmt: WeightFormat, scales: np.ndarray) -> None:
    if fmt.name == "NVFP4":  # four 8-bit floats, with three bits of mantissa
        blocks[:, :4] = np.clip(np.round(8 * (np.log2(scales) + 7)), 1, 126)[:, None]
    elif fmt.name == "IQ1_M":  # the F16 is spread over the top nibbles of the last four shorts
        nibbles = scales.astype(np.float16).view(np.uint16)[:, None] >> np.arange(0, 16, 4) & 15
        blocks[:, 49::2] = blocks[:, 49::2] & 15 | nibbles << 4
    else:
        factors = np.outer(scales, [1, _MEAN_CODE[fmt.name]] if fmt.name in _MEAN_CODE else [1]).astype(np.float16)
        blocks[:, _SCALE_AT[fmt.name] :][:, : factors[0].nbytes] = factors.view(np.uint8)
