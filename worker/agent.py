"""A worker's life: enrol, open a backend, serve a session, and start again when the coordinator goes away."""

import logging
import math
import socket
import time
from contextlib import suppress
from queue import SimpleQueue
from typing import NoReturn

import grpc

from ..engine.backends.base import Backend, Device
from ..engine.backends.detect import open_backend
from ..engine.backends.names import family_of
from ..engine.errors import BackendError, LayerlineError, UnavailableError
from ..engine.files.gguf_file import GgufFile
from ..proto import NEWEST_PROTOCOL, OLDEST_PROTOCOL
from ..proto import worker_pb2 as pb
from ..proto.addresses import Address, check_free, local_host_towards
from ..proto.channels import open_channel, status_of
from ..proto.coordinator_pb2 import Enrolment, EnrolRequest
from ..proto.coordinator_pb2_grpc import CoordinatorStub
from ..proto.worker_pb2_grpc import ControlStub
from .ring import RingServer
from .runner import Host
from .settings import WorkerSettings
from .stages import Stages
from .weights import WeightStore

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.2
_CALL_SECONDS = 3.0
_TRANSIENT = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED)


class Worker:
    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._local_copies = [GgufFile(path) for path in settings.local_copies]
        self._stages = Stages()
        if settings.listen:
            check_free(settings.listen)

    def run(self) -> NoReturn:
        patience = self._settings.patience
        while True:
            self._serve(self._enrol(patience))
            log.warning("Lost the coordinator at %s", self._settings.coordinator)
            patience = math.inf
            time.sleep(_RETRY_SECONDS)

    def _enrol(self, patience: float) -> Enrolment:
        settings, started, has_warned = self._settings, time.monotonic(), False
        request = EnrolRequest(
            name=settings.name, labels=settings.labels, oldest_protocol=OLDEST_PROTOCOL, newest_protocol=NEWEST_PROTOCOL
        )
        while True:
            try:
                with open_channel(settings.coordinator) as channel:
                    return CoordinatorStub(channel).Enrol(request, timeout=_CALL_SECONDS)
            except grpc.RpcError as error:
                code, details = status_of(error)
                if code not in _TRANSIENT:
                    raise LayerlineError(f"{settings.coordinator} refused this worker: {details}") from None
            if time.monotonic() - started >= patience:
                raise UnavailableError(
                    f"no coordinator answers at {settings.coordinator}: start one there, or check --coordinator"
                )
            if not has_warned:
                has_warned = True
                log.info("Waiting for the coordinator at %s", settings.coordinator)
            time.sleep(_RETRY_SECONDS)

    def _serve(self, policy: Enrolment) -> None:
        settings = self._settings
        control_address = Address(settings.coordinator.host, policy.control_port)
        with open_channel(control_address) as channel:
            control = ControlStub(channel)
            backend, passed_over = self._open_backend(policy, control)
            own_host = local_host_towards(control_address)
            ring = RingServer(settings.listen or Address(own_host, 0), self._stages.deliver)
            address = Address(own_host, ring.address.port) if ring.address.is_wildcard else ring.address
            if settings.advertise:
                address = Address(settings.advertise.host, settings.advertise.port or address.port)
            outbox: SimpleQueue[pb.WorkerEvent | None] = SimpleQueue()
            outbox.put(pb.WorkerEvent(hello=self._hello(backend, passed_over, address, policy)))
            weights = WeightStore(control, settings.cache_dir, self._local_copies)
            host = Host(backend, weights, outbox.put, self._stages.deliver)
            try:
                orders = control.Session(iter(outbox.get, None))
                log.info("Joining %s, on %s", settings.coordinator, backend.device.backend)
                for order in orders:
                    self._stages.obey(order, host)
            except grpc.RpcError as error:
                code, details = status_of(error)
                if code == grpc.StatusCode.ALREADY_EXISTS:
                    raise LayerlineError(details) from None
            finally:
                outbox.put(None)
                self._stages.unload_all()
                ring.close()

    def _open_backend(self, policy: Enrolment, control: ControlStub) -> tuple[Backend, list[Device]]:
        try:
            backend, passed_over = open_backend(self._settings.choice(policy))
        except BackendError as error:
            refusal = pb.WorkerEvent(hello=pb.Hello(name=self._settings.name, problem=str(error)))
            with suppress(grpc.RpcError):  # so that the reason shows on both ends
                list(control.Session(iter([refusal]), timeout=_CALL_SECONDS))
            raise
        for device in passed_over:
            if device.memory and family_of(device.backend) != "cpu":  # a GPU that is there, and stays unused
                log.warning("Not using %s: %s", device.name, device.problem)
        return backend, passed_over

    def _hello(self, backend: Backend, passed_over: list[Device], address: Address, policy: Enrolment) -> pb.Hello:
        device = backend.device
        in_host_memory = family_of(device.backend) in ("cpu", "reference")
        return pb.Hello(
            name=self._settings.name,
            may_rename=self._settings.may_rename,
            address=str(address),
            backend=device.backend,
            device=device.name,
            memory_pool=f"{socket.gethostname()} {address.host} {'host' if in_host_memory else device.index}",
            free_memory=device.memory,
            memory_limit=self._settings.memory_limit(policy),
            speed=backend.nominal_speed,
            efficient_rows=backend.efficient_rows,
            max_rows=backend.max_rows,
            passed_over=[f"{other.backend}: {other.problem}" for other in passed_over],
        )
