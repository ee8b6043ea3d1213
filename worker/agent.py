"""A worker's life: enrol, open its devices, serve a session, and pick up again when that breaks."""

import logging
import math
import secrets
import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress

import grpc

from ..engine.errors import BackendError, LayerlineError, UnavailableError
from ..proto import worker_pb2 as pb
from ..proto.coordinator_pb2 import Enrolment
from ..proto.net.addresses import Address, AddressError, check_free, local_host_towards, unknown_host
from ..proto.net.allocator import keep_message_buffers
from ..proto.net.channels import BEATS_PER_SILENCE, open_channel, status_of
from ..proto.net.interfaces import own_hosts
from ..proto.worker_pb2_grpc import ControlStub
from .devices import Devices
from .execution.registry import StageRegistry
from .services import Services
from .session.control_stream import ControlStream
from .session.enrolment import Enroller, check_control_port
from .settings import WorkerSettings
from .transport.dialer import Dialer
from .transport.receiver import Receiver
from .weights.cache import TensorCache
from .weights.copies import LocalCopies
from .weights.store import WeightStore

log = logging.getLogger(__name__)

_RETRY_SECONDS = 0.2
_REFUSED_RETRY_SECONDS = 2.0
_SLOW_RETRY_SECONDS = 1.0  # once the coordinator is overdue
_OVERDUE_SECONDS, _REMINDER_SECONDS = 15.0, 300.0
_CALL_SECONDS = 3.0
_KEEP_LAYERS_SECONDS = 600.0  # for a coordinator that has gone
_MOST_ADDRESSES = 8


class Worker:
    def __init__(
        self, settings: WorkerSettings, find_devices: Callable[[WorkerSettings, Enrolment], Devices] = Devices.open
    ) -> None:
        self._settings, self._enroller, self._find_devices = settings, Enroller(settings), find_devices
        self._weights = WeightStore(
            lambda: open_channel(self._control_address, self._enroller.tls),
            TensorCache(settings.cache_dir, settings.cache_size),
            LocalCopies(settings.local_copies, settings.maps_files, settings.cache_dir),
        )
        self._stages, self._control = StageRegistry(), ControlStream()
        self._dialer = Dialer(lambda: self._enroller.tls, lambda: self._control_address, lambda: self._silence)
        self._instance, self._peer_id = secrets.token_hex(16), secrets.token_hex(8)
        self._policy = Enrolment()  # of the latest session
        self._devices: Devices | None = None
        self._receiver: Receiver | None = None
        self._is_returning = self._is_drained = self._is_leaving = False
        if settings.listen:
            check_free(settings.listen)

    def run(self) -> None:
        """Returns only after `leave`."""
        keep_message_buffers()
        try:
            self._serve(self._enrol(self._settings.patience))
            refusal = ""
            while not self._is_leaving:  # once it has served it stays: what keeps it out now may be mended
                time.sleep(_REFUSED_RETRY_SECONDS if refusal else _RETRY_SECONDS)
                try:
                    self._serve(self._enrol(math.inf))
                    refusal = ""
                except (BackendError, UnavailableError, AddressError) as error:
                    if str(error) != refusal:
                        log.error("Staying out: %s", error)
                    refusal = str(error)
        finally:
            if self._receiver:
                self._receiver.close()

    def leave(self) -> bool:
        """For a signal handler: has the layers taken over. False if there is nothing to wait for."""
        if self._is_leaving or not self._control.is_connected:
            return False
        self._is_leaving = True
        threading.Thread(target=self._ask_to_leave, daemon=True).start()
        return True

    def has_joined(self) -> bool:
        return self._control.is_connected

    @property
    def _control_address(self) -> Address:
        return Address(self._enroller.coordinator.host, self._policy.control_port)

    @property
    def _silence(self) -> float:
        return self._policy.silence_seconds

    def _ask_to_leave(self) -> None:
        log.info("Handing this worker's layers over; a second signal stops it at once")
        self._control.tell(pb.WorkerEvent(leaving=True))

    def _enrol(self, patience: float) -> Enrolment:
        enroller, started, has_warned = self._enroller, time.monotonic(), False
        remind_after = _OVERDUE_SECONDS
        while not (enroller.locate() and (enrolment := enroller.enrol(self._instance))):
            waited = time.monotonic() - started
            if waited >= patience:
                raise UnavailableError(enroller.absence())
            if waited > _KEEP_LAYERS_SECONDS:
                self._instance = secrets.token_hex(16)
                self._stages.free_all()
            if not has_warned:
                has_warned = True
                given = self._settings.coordinator
                is_known = given and not unknown_host(given)
                log.info(
                    "Waiting for the coordinator%s", f" at {given}" if is_known else f", since {enroller.absence()}"
                )
            elif waited >= remind_after:
                remind_after = waited + min(waited, _REMINDER_SECONDS)
                log.warning("Still waiting after %.0f s, since %s", waited, enroller.absence())
            time.sleep(_RETRY_SECONDS if waited < _OVERDUE_SECONDS else _SLOW_RETRY_SECONDS)
        return enrolment

    def _serve(self, policy: Enrolment) -> None:
        earlier, self._policy = self._policy, policy
        if policy.rule_id != earlier.rule_id:
            self._devices = None
        if self._receiver and policy.silence_seconds != earlier.silence_seconds:
            self._receiver.close()
            self._receiver = None
        resumes = policy.may_resume and self._devices is not None
        with open_channel(self._control_address, self._enroller.tls, self._silence) as channel:
            check_control_port(channel, self._control_address)
            devices = self._devices = self._devices or self._open_devices(channel)
            hosts = self._own_hosts()
            receiver = self._open_receiver(hosts[0])
            hello = self._hello(resumes, self._addresses(receiver.address, hosts))
            receiver.revoked, receiver.pong = set(policy.revoked), pb.Pong(peer_id=self._peer_id)
            devices.describe(hello, hosts[0])
            host = Services(
                devices,
                self._weights,
                self._control.tell,
                self._stages.deliver,
                self._dialer.connect,
                self._check_device,
            )
            verb = "Resuming with" if resumes else "Joining"
            log.info("%s %s, on %s", verb, self._enroller.coordinator, hello.devices[0].backend)
            if not (self._enroller.tls or receiver.address.is_loopback):
                log.warning(
                    "INSECURE: anyone who can reach %s can send it steps, and its links can be read", receiver.address
                )
            self._is_returning = True
            try:
                with closing(self._control.session(channel, hello, self._silence / BEATS_PER_SILENCE)) as orders:
                    for order in orders:
                        if order.farewell:
                            return
                        self._obey(order, host, receiver)
            except grpc.RpcError as error:
                code, details = status_of(error)
                if code in (grpc.StatusCode.ALREADY_EXISTS, grpc.StatusCode.UNAUTHENTICATED):
                    raise LayerlineError(details) from None
                log.warning("Lost the coordinator at %s", self._enroller.coordinator)

    def _obey(self, order: pb.WorkerOrder, host: Services, receiver: Receiver) -> None:
        match order.WhichOneof("order"):
            case "drained":
                self._is_drained = order.drained
            case "revoked":
                receiver.revoked = set(order.revoked.identities)
            case "callback":
                receiver.call_back(order.callback)
            case _:
                self._stages.obey(order, host)

    def _hello(self, resumes: bool, addresses: list[Address]) -> pb.Hello:
        return pb.Hello(
            name=self._settings.name,
            may_rename=self._settings.may_rename,
            labels=self._settings.labels,
            address=str(addresses[0]),
            other_addresses=map(str, addresses[1:]),
            peer_id=self._peer_id,
            rule_id=self._policy.rule_id,
            instance=self._instance,
            resumes=resumes,
            is_returning=self._is_returning,
            holdings=[] if resumes else self._stages.set_aside(),
            is_drained=self._is_drained,
        )

    def _open_devices(self, channel: grpc.Channel) -> Devices:
        self._stages.free_all()  # so that their memory counts as free
        try:
            return self._find_devices(self._settings, self._policy)
        except BackendError as error:
            refusal = pb.WorkerEvent(hello=pb.Hello(name=self._settings.name, problem=str(error)))
            with suppress(grpc.RpcError):  # so that the reason shows on both ends
                list(ControlStub(channel).Session(iter([refusal]), timeout=_CALL_SECONDS))
            raise

    @property
    def _may_listen_everywhere(self) -> bool:
        """Only with TLS, and only if the cluster is meant to reach beyond this machine."""
        is_private = self._policy.is_loopback_only and self._control_address.is_local
        return self._enroller.tls is not None and not is_private

    def _own_hosts(self) -> list[str]:
        """First the one on the way to the coordinator, unless that is loopback, where only this machine finds it."""
        host, others = local_host_towards(self._control_address), own_hosts(ipv6=True)[: _MOST_ADDRESSES - 1]
        is_last = Address(host, 0).is_loopback and self._may_listen_everywhere
        return list(dict.fromkeys([*others, host] if is_last else [host, *others]))

    def _open_receiver(self, own_host: str) -> Receiver:
        """The port stays open between sessions, unless the address that it is bound to has changed."""
        wanted = self._settings.listen or Address("0.0.0.0" if self._may_listen_everywhere else own_host, 0)
        if self._receiver and self._receiver.address.host != wanted.host:
            self._receiver.close()
            self._receiver = None
        if self._receiver is None:
            tls, receive = lambda: self._enroller.tls, self._stages.receive
            self._receiver = Receiver(wanted, receive, self._dialer, tls, self._silence)
        return self._receiver

    def _addresses(self, bound: Address, hosts: list[str]) -> list[Address]:
        """Where the other workers are to look for this one. gRPC takes IPv6 even on 0.0.0.0."""
        if advertise := self._settings.advertise:
            return [Address(advertise.host, advertise.port or bound.port)]
        return [Address(host, bound.port) for host in hosts] if bound.is_wildcard else [bound]

    def _check_device(self, device_index: int) -> None:
        """A worker that has lost a device joins afresh, with what it has left."""
        if self._devices and (problem := self._devices.problem(device_index)):
            log.error("A device has stopped working: %s", problem)
            self._devices = None
            self._control.hang_up()
