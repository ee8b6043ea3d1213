"""The worker that stands in for a tab, and tells it how it is doing."""

import threading
import time
from pathlib import Path
from typing import Any

import grpc

from ...engine.backends.device import Device
from ...engine.backends.names import members
from ...engine.backends.webgpu.backend import open_webgpu
from ...engine.errors import BackendError, LayerlineError
from ...engine.files.sources import default_cache_dir
from ...engine.runtime.tab_layers import TAB_LABELS
from ...proto.coordinator_pb2 import Enrolment
from ...proto.net.addresses import Address
from ...proto.tab_frames import ProxySettings
from ..agent import Worker
from ..devices import Devices
from ..settings import WorkerSettings
from .gpu import TabGpu
from .layers import TabLayers
from .link import Link, Offer

_BACKEND = "webgpu"
_STATUS_SECONDS = 0.5
_RESERVED_BYTES = 64 << 20  # for scratch that programs do not name


class TabWorker(Worker):
    def __init__(self, given: ProxySettings, link: Link, offer: Offer) -> None:
        settings = WorkerSettings(
            coordinator=Address.parse(given.coordinator),
            name=offer.name,
            may_rename=True,
            labels=TAB_LABELS,
            memory=offer.memory,
            cache_dir=Path(given.cache_dir or default_cache_dir()),
            state_dir=None,  # a stored key would be shared by all tabs of one name
            token=given.token,
            insecure=given.insecure,
        )
        super().__init__(settings, self._open_tab)
        self._link, self._offer, self._gpu = link, offer, TabGpu(link, offer)
        self._layers: TabLayers | None = None
        threading.Thread(target=self._keep_telling, name="status", daemon=True).start()

    def _open_devices(self, channel: grpc.Channel) -> Devices:
        """Another worker would wait for things to be mended. A tab's owner is told, and gets the GPU back."""
        try:
            return super()._open_devices(channel)
        except BackendError as error:
            raise LayerlineError(str(error)) from None

    def _open_tab(self, settings: WorkerSettings, policy: Enrolment) -> Devices:
        choice, offer = settings.choice(policy), self._offer
        if _BACKEND in members(*choice.forbid):
            raise BackendError(f"the fleet's rules forbid {_BACKEND} for this tab: ask whoever runs the coordinator")
        if choice.pin not in (None, _BACKEND):
            raise BackendError(f"the fleet's rules pin this tab to {choice.pin}, but a tab has only {_BACKEND}")
        limit = settings.memory_limit(policy) or offer.memory
        memory = limit - min(_RESERVED_BYTES, limit // 16)
        device = Device(_BACKEND, 0, f"{offer.gpu} in a browser", memory, is_software=offer.is_software)
        backend = open_webgpu(device, self._gpu)
        self._layers = TabLayers(backend, self._gpu)
        # It stands in for the CPU too, so that nothing that it declines is computed on the coordinator's machine.
        return Devices([backend], [], memory, None, (), lambda: backend, host_memory=0, tab=self._layers)

    def _keep_telling(self) -> None:
        told: dict[str, Any] = {}
        while True:
            stages = [stage._asdict() for stage in self._stages.summaries()]
            status = {"has_joined": self.has_joined(), "is_drained": self._is_drained, "stages": stages}
            status["is_storing"] = bool(self._layers and self._layers.is_storing)
            if status != told:
                self._link.tell("status", **(told := status))
            time.sleep(_STATUS_SECONDS)
