"""The options of a training job, as `layerline train` names them."""

import math
from dataclasses import dataclass

from ..errors import RequestError

MAX_RANK = 256
TARGET_NAMES = "qkvo", "ffn", "all"

_WHOLE = {"rank": (1, MAX_RANK), "epochs": (1, 10**4), "seq_len": (2, 2**17), "batch_size": (1, 2**12)}
_WHOLE |= {"grad_accum": (1, 2**12), "seed": (0, 2**63 - 1)}
_REAL = {"alpha": (1e-6, 1e6), "lr": (1e-12, 1), "warmup": (0, 1e9), "weight_decay": (0, 1), "max_grad_norm": (0, 1e12)}


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """All that decides what is learned. A checkpoint is only good for the same."""

    rank: int = 8
    alpha: float = 16.0
    targets: str = "all"
    lr: float = 1e-4
    epochs: int = 3
    seq_len: int | None = None
    batch_size: int | None = None
    grad_accum: int = 1
    warmup: float = 0.03  # steps, or below 1 their share
    weight_decay: float = 0.0
    max_grad_norm: float = 1.0  # 0: no clipping
    seed: int = 0
    raw: bool = False  # a prompt and its completion do not go through the chat template

    def __post_init__(self) -> None:
        for name, (least, most) in (_WHOLE | _REAL).items():
            if (value := getattr(self, name)) is not None and not least <= value <= most:
                raise RequestError(f"{flag_of(name)} is {value}: use a value from {least:g} to {most:,.0f}")
        if self.targets not in TARGET_NAMES:
            raise RequestError(f"--targets is {self.targets[:80]!r}: use one of {', '.join(TARGET_NAMES)}")

    def warmup_steps(self, steps: int) -> int:
        return min(steps, math.ceil(self.warmup * steps if self.warmup < 1 else self.warmup))


def flag_of(setting: str) -> str:
    return "--" + setting.replace("_", "-")
