"""Checks of what a worker would do with its flags."""

from collections.abc import Iterator

from ....engine.errors import LayerlineError
from ....engine.files.gguf.file import GgufFile
from ....engine.units import format_size
from ....proto.coordinator_pb2 import Enrolment
from ....proto.net.addresses import unknown_host
from ....worker.devices import Devices
from ....worker.settings import WorkerSettings
from .report import Check


def check_worker(settings: WorkerSettings, policy: Enrolment | None) -> Iterator[Check]:
    """`policy` is the coordinator's for this name and these labels, if it could be asked."""
    try:
        devices = Devices.open(settings, policy or Enrolment())
        offers = (
            f"{format_size(devices.memory(index))} on {backend.device.backend} ({backend.device.name})"
            for index, backend in enumerate(devices.backends)
        )
        yield Check("ok", "Devices", f"it would offer {', and '.join(offers)}")
    except LayerlineError as error:
        yield Check("failed", "Devices", str(error))
    if settings.advertise and (problem := unknown_host(settings.advertise)):
        yield Check("warning", "--advertise", problem)
    for path in settings.local_copies:
        try:
            if not path.is_dir():
                GgufFile(path, settings.maps_files)
            yield Check("ok", "Local copy", str(path))
        except LayerlineError as error:
            yield Check("failed", "Local copy", str(error))
