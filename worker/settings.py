"""What a worker is told on its command line, and how the fleet's policy combines with it."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..engine.backends.detect import Choice
from ..engine.runtime.offload import Overrides
from ..proto.coordinator_pb2 import Enrolment
from ..proto.net.addresses import Address
from .weights.cache import DEFAULT_CAP


@dataclass(frozen=True, kw_only=True)
class WorkerSettings:
    coordinator: Address | None  # None: the token's, wherever it is found; with no token, the default
    name: str
    may_rename: bool = False  # the name is only a default, which another worker on this host may have too
    cache_dir: Path
    state_dir: Path | None  # without one, the worker's key lasts as long as its process
    token: str | None = field(default=None, repr=False)
    insecure: bool = False
    labels: Mapping[str, str] = field(default_factory=dict)
    backend: str | None = None
    device: int | None = None
    memory: int | None = None
    threads: int | None = None
    gpu_layers: int | None = None
    cache_size: int = DEFAULT_CAP
    listen: Address | None = None
    advertise: Address | None = None
    local_copies: tuple[Path, ...] = ()
    maps_files: bool = True
    patience: float = math.inf  # seconds to wait for the coordinator at first; once joined, a worker waits for ever

    def choice(self, policy: Enrolment) -> Choice:
        """A pin in the policy outranks the worker's own."""
        return Choice(
            pin=policy.backend or self.backend,
            prefer=tuple(policy.prefer),
            forbid=tuple(policy.forbid),
            device=policy.device if policy.HasField("device") else self.device,
            threads=_smaller(policy.threads, self.threads),
            cache_dir=self.cache_dir,
        )

    def hybrid(self, policy: Enrolment) -> tuple[int | None, Overrides]:
        """(gpu_layers, overrides), of which one at most is set."""
        if policy.overrides:
            return None, tuple((entry.pattern, entry.device) for entry in policy.overrides)
        return policy.gpu_layers if policy.HasField("gpu_layers") else self.gpu_layers, ()

    def memory_limit(self, policy: Enrolment) -> int | None:
        return _smaller(policy.memory, self.memory)


def _smaller(*limits: int | None) -> int | None:
    return min(filter(None, limits), default=None)
