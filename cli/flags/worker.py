"""The flags that set a worker up. `doctor` takes them too."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from ...engine.backends.names import backend_name
from ...engine.units import parse_size
from ...proto.net.addresses import Address
from .common import CacheDirFlag, DrainTimeoutFlag, StateDirFlag, backend_names, env_flag, parsed
from .join import JoinFlags, default_worker_name

if TYPE_CHECKING:
    from ...worker.settings import WorkerSettings

_HEALTH_PORT = 7473


@dataclass(frozen=True)
class DeviceFlags:
    """What a worker is called, and what it offers. `serve` takes these for its own."""

    name: Annotated[str | None, env_flag("NAME", "Default: the host's name, and a number if that is taken.")] = None
    label: Annotated[list[str] | None, env_flag("LABEL", "For the policy to match.", metavar="KEY=VALUE")] = None
    backend: Annotated[
        str | None, env_flag("BACKEND", "A pin: cuda, cpu, avx2... Default: the best.", autocompletion=backend_names)
    ] = None
    device: Annotated[int | None, env_flag("DEVICE", "Which GPU. Default: all.", min=0)] = None
    memory: Annotated[str | None, env_flag("MEMORY", "The most to use, such as 8GiB.", metavar="SIZE")] = None
    threads: Annotated[int | None, env_flag("THREADS", "Default: one per core.", min=1, max=4096)] = None
    gpu_layers: Annotated[int | None, env_flag("GPU_LAYERS", "The rest run on the CPU. Default: what fits.", min=0)] = (
        None
    )
    cache_size: Annotated[str, env_flag("CACHE_SIZE", "The most weights to keep on disk.", metavar="SIZE")] = "100GiB"

    def arguments(self) -> list[str]:
        """As a worker's command line has them. Raises for one that it would refuse."""
        for flag, parse, texts in (
            ("--label", _label, self.label or ()),
            ("--backend", backend_name, filter(None, [self.backend])),
            ("--memory", parse_size, filter(None, [self.memory])),
            ("--cache-size", parse_size, [self.cache_size]),
        ):
            for text in texts:
                parsed(flag, parse, text)
        given = [(name, value) for name, value in vars(self).items() if value is not None and name != "label"]
        given += [("label", text) for text in self.label or ()]
        return [f"--{name.replace('_', '-')}={value}" for name, value in given]


@dataclass(frozen=True)
class WorkerFlags(DeviceFlags):
    advertise: Annotated[str | None, env_flag("ADVERTISE", "Where others reach this one.", metavar="HOST:PORT")] = None
    cache_dir: CacheDirFlag = None
    local_copy: Annotated[
        list[Path] | None, env_flag("LOCAL_COPY", "A GGUF file, or a folder of them, to read if it matches.")
    ] = None
    mmap: Annotated[bool, env_flag("MMAP", "Map a local copy's weights, or read them.")] = True
    wait: Annotated[
        float | None, env_flag("WAIT", "Seconds to wait for the coordinator at first. Default: no limit.", min=0)
    ] = None
    drain_timeout: DrainTimeoutFlag = 60
    health: Annotated[str | None, env_flag("HEALTH", "Answer health checks here.", metavar="HOST:PORT")] = None
    state_dir: StateDirFlag = None

    def health_address(self) -> Address | None:
        return Address.parse(self.health, _HEALTH_PORT) if self.health else None

    def settings(self, joining: JoinFlags, listen: str | None = None) -> "WorkerSettings":
        from ...engine.files.sources import default_cache_dir
        from ...proto.auth.private_files import default_state_dir
        from ...worker.settings import WorkerSettings

        return WorkerSettings(
            coordinator=joining.address(),
            name=self.name or default_worker_name(),
            may_rename=self.name is None,
            labels=dict(parsed("--label", _label, text) for text in self.label or ()),
            backend=parsed("--backend", backend_name, self.backend) if self.backend else None,
            device=self.device,
            memory=parsed("--memory", parse_size, self.memory) if self.memory else None,
            threads=self.threads,
            gpu_layers=self.gpu_layers,
            cache_size=parsed("--cache-size", parse_size, self.cache_size),
            maps_files=self.mmap,
            listen=Address.parse(listen, default_port=0) if listen else None,
            advertise=Address.parse(self.advertise, default_port=0) if self.advertise else None,
            cache_dir=self.cache_dir or default_cache_dir(),
            state_dir=self.state_dir or default_state_dir(),
            token=joining.read_token(),
            insecure=joining.insecure,
            local_copies=tuple(self.local_copy or ()),
            patience=math.inf if self.wait is None else self.wait,
        )


def _label(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not key or not equals:
        raise ValueError(f"{text!r} is not a label: write KEY=VALUE")
    return key, value
