"""A checkpoint: a safetensors file with the optimizer's `state`, and with the `facts` of its job as JSON bytes."""

import json
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import xxhash
from safetensors import SafetensorError
from safetensors.numpy import load, save

from ..errors import RequestError
from .optimizer import AdamW
from .settings import flag_of

_VERSION = 1
_AFRESH = "or start afresh with --force in place of --resume"


@dataclass
class Checkpoint:
    """A job as it stands after an optimizer step."""

    job: dict[str, Any]  # its settings, and digests of its `model` and `data`
    optimizer: AdamW
    losses: list[float] = field(default_factory=list)  # of each step so far
    eval_losses: dict[int, float] = field(default_factory=dict)  # by the steps before it

    @property
    def step(self) -> int:
        return len(self.losses)

    def encode(self) -> bytes:
        facts = {"version": _VERSION, "job": self.job, "losses": self.losses, "eval": list(self.eval_losses.items())}
        facts["digest"] = xxhash.xxh3_64_hexdigest(self.optimizer.state.data)
        return save({"state": self.optimizer.state, "facts": np.frombuffer(json.dumps(facts).encode(), np.uint8)})

    def resume(self, data: bytes) -> None:
        """Takes up a stored checkpoint, if it is of this very job."""
        try:
            tensors = load(data)
            facts = json.loads(tensors["facts"].tobytes())
            if facts["version"] != _VERSION:
                raise RequestError(f"the checkpoint is from a later release: upgrade Layerline, {_AFRESH}")
            for name, own in self.job.items():
                if (stored := facts["job"][name]) != own:
                    raise RequestError(f"the checkpoint was made {_difference(name, stored)}: use the same, {_AFRESH}")
            if xxhash.xxh3_64_hexdigest(tensors["state"].data) != facts["digest"]:
                raise ValueError
            self.optimizer.state[:] = tensors["state"].reshape(self.optimizer.state.shape)
            self.losses = list(map(float, facts["losses"]))
            self.eval_losses = {int(step): float(loss) for step, loss in facts["eval"]}
        except (SafetensorError, KeyError, TypeError, ValueError):
            raise RequestError(f"the checkpoint is damaged: restore it, {_AFRESH}") from None


def _difference(name: str, stored: object) -> str:
    if name in ("model", "data"):
        return "with another model" if name == "model" else "with other data, or with another chat template"
    if stored is None or isinstance(stored, bool):
        return f"with{'' if stored else 'out'} {flag_of(name)}"
    return f"with {flag_of(name)} {stored}"
