"""The sizes that the kernels are compiled for, as measured on an H100. `benchmarks/cuda_profile.py` tries others."""

import os
from dataclasses import dataclass, field


@dataclass
class Tuning:
    # Hopper's own instructions and overlapping launches. CUDA_HOPPER=0 shows what any other card would run.
    hopper: bool = os.environ.get("CUDA_HOPPER") != "0"
    matvec: dict[str, int] = field(default_factory=lambda: {"WARPS": 8, "HELD_BYTES": 320, "MIN_BLOCKS": 2})
    matvec_blocks: int = 2
    one_row_experts: bool = True
    matmul: dict[int, tuple[int, ...]] = field(default_factory=lambda: dict.fromkeys((2, 4, 8), (2, 4, 2, 2, 2)))
    prompt: tuple[int, ...] = (2, 1, 1, 2)
    prompt_kernel: bool = True
    hopper_attention: bool = True
    stages: int = 6
    split_rows: int = 128
    carveout: int = -1


TUNING = Tuning()
