"""A worker's life: enrol, open a backend, serve a session, and start again when the coordinator goes away."""

import logging
import math
import time
from contextlib import suppress
from queue import SimpleQueue
from typing import NoReturn

import grpc

from ..engine.errors import BackendError, LayerlineError, UnavailableError
from ..engine.files.gguf_file import GgufFile
from ..proto import NEWEST_PROTOCOL, OLDEST_PROTOCOL
from ..proto import worker_pb2 as pb
from ..proto.addresses import Address, check_free, local_host_towards
from ..proto.allocator import keep_message_buffers
from ..proto.channels import open_channel, status_of
from ..proto.coordinator_pb2 import Enrolment, EnrolRequest
from ..proto.coordinator_pb2_grpc import CoordinatorStub
from ..proto.worker_pb2_grpc import ControlStub
from .devices import Devices
from .ring import RingServer
from .runner import Host
from .settings import WorkerSettings
from .stages import Stages
from .tensor_cache import TensorCache
from .weights import WeightStore

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.2
_REFUSED_RETRY_SECONDS = 2.0
_CALL_SECONDS = 3.0
_TRANSIENT = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED)


class Worker:
    def __init__(self, settings: WorkerSettings) -> None:
        self._settings = settings
        self._local_copies = [GgufFile(path, settings.maps_files) for path in settings.local_copies]
        self._stages = Stages()
        if settings.listen:
            check_free(settings.listen)

    def run(self) -> NoReturn:
        keep_message_buffers()
        self._serve(self._enrol(self._settings.patience))
        refusal = ""
        while True:  # a worker that has served stays around, since the next edit of the policy may let it back in
            time.sleep(_REFUSED_RETRY_SECONDS if refusal else _RETRY_SECONDS)
            try:
                self._serve(self._enrol(math.inf))
                refusal = ""
            except (BackendError, UnavailableError) as error:
                if str(error) != refusal:
                    log.error("Staying out: %s", error)
                refusal = str(error)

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
            try:
                control.DigestTensors(pb.TensorNames(), timeout=_CALL_SECONDS)
            except grpc.RpcError:
                raise UnavailableError(
                    f"the coordinator's second port, {control_address}, cannot be reached: "
                    "choose it with the coordinator's --control-port, and open it"
                ) from None
            devices = self._open_devices(policy, control)
            own_host = local_host_towards(control_address)
            ring = RingServer(settings.listen or Address(own_host, 0), self._stages.deliver)
            address = Address(own_host, ring.address.port) if ring.address.is_wildcard else ring.address
            if settings.advertise:
                address = Address(settings.advertise.host, settings.advertise.port or address.port)
            outbox: SimpleQueue[pb.WorkerEvent | None] = SimpleQueue()
            ring.announced = str(address)
            hello = pb.Hello(
                name=settings.name, may_rename=settings.may_rename, labels=settings.labels, address=str(address)
            )
            hello.rule_id = policy.rule_id
            devices.describe(hello, own_host)
            outbox.put(pb.WorkerEvent(hello=hello))
            weights = WeightStore(control, TensorCache(settings.cache_dir, settings.cache_size), self._local_copies)
            host = Host(devices, weights, outbox.put, self._stages.deliver)
            try:
                orders = control.Session(iter(outbox.get, None))
                log.info("Joining %s, on %s", settings.coordinator, hello.devices[0].backend)
                for order in orders:
                    self._stages.obey(order, host)
            except grpc.RpcError as error:
                code, details = status_of(error)
                if code == grpc.StatusCode.ALREADY_EXISTS:
                    raise LayerlineError(details) from None
                log.warning("Lost the coordinator at %s", settings.coordinator)
            finally:
                outbox.put(None)
                self._stages.unload_all()
                ring.close()

    def _open_devices(self, policy: Enrolment, control: ControlStub) -> Devices:
        try:
            return Devices.open(self._settings, policy)
        except BackendError as error:
            refusal = pb.WorkerEvent(hello=pb.Hello(name=self._settings.name, problem=str(error)))
            with suppress(grpc.RpcError):  # so that the reason shows on both ends
                list(control.Session(iter([refusal]), timeout=_CALL_SECONDS))
            raise
