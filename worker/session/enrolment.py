"""A worker's first call, which brings its policy and, with TLS, its certificate."""

import hashlib
import logging
import math
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import grpc

from ...engine.errors import AccessError, LayerlineError, UnavailableError
from ...proto import PROTOCOL
from ...proto.auth.private_files import write_private
from ...proto.auth.tokens import Token, bearer
from ...proto.auth.trust import TrustError, belongs_to, offered_chain, pinned
from ...proto.coordinator_pb2 import Enrolment, EnrolRequest
from ...proto.coordinator_pb2_grpc import CoordinatorStub
from ...proto.net.addresses import DEFAULT_COORDINATOR, DEFAULT_PORT, Address, unknown_host
from ...proto.net.channels import Tls, is_unreachable, open_channel, status_of
from ...proto.net.discovery import MISSING_EXTRA, announced, can_discover
from ...proto.net.interfaces import own_hosts
from ...proto.worker_pb2 import TensorNames
from ...proto.worker_pb2_grpc import WeightsStub
from ..settings import WorkerSettings

log = logging.getLogger(__name__)

_CALL_SECONDS = 3.0
_BROWSE_SECONDS = 3.0
_RENEWAL_POLL_SECONDS = 1.0
_FOLDER = "worker-v1"
_GET_A_TOKEN = "copy the command that `layerline token` prints on the coordinator"


class Enroller:
    def __init__(self, settings: WorkerSettings) -> None:
        self.tls: Tls | None = None  # with the latest certificate
        self._settings, self._token = settings, _join_token(settings)
        self.coordinator = settings.coordinator or Address.parse(DEFAULT_COORDINATOR)  # where it was last found
        self._sought_pin = self._token.pin if self._token and not settings.coordinator else None
        self._private_key = self._signing_request = b""
        self._worker_key: Token | None = None
        self._renew_at = math.inf
        # Kept under the token that earned it: the same command works after a rotation, and no other does.
        name = hashlib.sha256(f"{self._token} {settings.name}".encode()).hexdigest()[:32]
        self._key_file = settings.state_dir / _FOLDER / name if settings.state_dir else None
        if self._token:
            self._private_key, self._signing_request = _new_key()
            with suppress(OSError, UnicodeError):
                self._worker_key = Token.parse(self._key_file.read_text()) if self._key_file else None
            threading.Thread(target=self._renew, name="renewal", daemon=True).start()

    def locate(self) -> bool:
        """False if the coordinator has to be looked for, and is not found."""
        if self._sought_pin is None or (self.tls and belongs_to(self.coordinator, self._sought_pin)):
            return True
        found = _find_coordinator(self._sought_pin)
        self.coordinator = found or self.coordinator
        return found is not None

    def absence(self) -> str:
        if self._sought_pin:
            return _why_not_found()
        silence = f"no coordinator answers at {self.coordinator}: start one there, or check --coordinator"
        return unknown_host(self.coordinator) or silence

    def enrol(self, instance: str = "") -> Enrolment | None:
        """None if no coordinator answers."""
        try:
            trust = self._trust()
            enrolment = self._call(trust, instance)
        except OSError:
            return None
        except TrustError as error:
            raise UnavailableError(str(error)) from None
        except grpc.RpcError as error:
            if is_unreachable(error):
                return None
            code, details = status_of(error)
            kind = UnavailableError if code.name == UnavailableError.code else AccessError
            raise kind(f"{self.coordinator} refused this worker: {details}") from None
        if trust:
            self.tls = replace(trust, key=self._private_key, certificate=enrolment.certificate)
            self._renew_at = time.time() + enrolment.renew_after_seconds
        if enrolment.worker_key:
            self._remember(enrolment.worker_key)
        return enrolment

    def _trust(self) -> Tls | None:
        address, listen = self.coordinator, self._settings.listen
        chain = offered_chain(address)
        if self._token:
            return pinned(address, chain, self._token.pin, "the token")
        if chain:
            raise TrustError(f"{address} admits only workers that have its token: {_GET_A_TOKEN}")
        if not (self._settings.insecure or (address.is_local and (listen is None or listen.is_loopback))):
            raise TrustError(
                f"{address} does not use TLS, and this worker would be open to the network: "
                "add --insecure if that is meant, or start the coordinator with --secure"
            )
        return None

    def _call(self, trust: Tls | None, instance: str) -> Enrolment:
        request = EnrolRequest(
            name=self._settings.name,
            labels=self._settings.labels,
            oldest_protocol=PROTOCOL,
            newest_protocol=PROTOCOL,
            instance=instance,
            signing_request=self._signing_request,
            unix_time=time.time(),
        )
        with open_channel(self.coordinator, trust) as channel:
            enrol = CoordinatorStub(channel).Enrol
            if self._worker_key:
                try:
                    return enrol(request, timeout=_CALL_SECONDS, metadata=bearer(self._worker_key))
                except grpc.RpcError as error:
                    if status_of(error)[0].name != AccessError.code:
                        raise
            return enrol(request, timeout=_CALL_SECONDS, metadata=bearer(self._token))

    def _remember(self, key: str) -> None:
        self._worker_key = Token.parse(key)
        if self._key_file is None:
            return
        try:
            write_private(self._key_file, key.encode())
        except OSError as error:
            log.warning(
                "Cannot write to %s (%s), so a restart will need the current token: set --state-dir",
                self._key_file.parent,
                error.strerror,
            )

    def _renew(self) -> None:
        while True:
            time.sleep(_RENEWAL_POLL_SECONDS)
            if time.time() >= self._renew_at:
                with suppress(LayerlineError):  # a refusal is reported when the session ends
                    if self.enrol():
                        log.info("Renewed this worker's certificate")


def check_control_port(channel: grpc.Channel, address: Address) -> None:
    try:
        WeightsStub(channel).DigestTensors(TensorNames(), timeout=_CALL_SECONDS)
    except grpc.RpcError:
        raise UnavailableError(
            f"the coordinator's second port, {address}, cannot be reached: "
            "choose it with the coordinator's --control-port, and open it"
        ) from None


def _join_token(settings: WorkerSettings) -> Token | None:
    if not settings.token:
        return None
    if settings.insecure:
        raise AccessError("a token asks for TLS, and --insecure for none: leave one of them out")
    token = Token.parse(settings.token)
    if token is None or token.role != "join":
        raise AccessError(f"the token is not a join token, which begins with ll1-join: {_GET_A_TOKEN}")
    return token


def _new_key() -> tuple[bytes, bytes]:
    """(a private key, which never leaves this process; a request to certify it)"""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key, pem = ec.generate_private_key(ec.SECP256R1()), serialization.Encoding.PEM
    request = x509.CertificateSigningRequestBuilder(x509.Name([])).sign(key, hashes.SHA256())
    return key.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    ), request.public_bytes(pem)


def _find_coordinator(pin: str) -> Address | None:
    """The one that a token belongs to, when no address is given."""
    return next((address for address in _candidates(pin) if belongs_to(address, pin)), None)


def _why_not_found() -> str:
    if can_discover():
        return (
            "the token's coordinator is not announced on this network: start it with --announce, or give --coordinator"
        )
    return f"the token's coordinator is not at {DEFAULT_COORDINATOR}, and {MISSING_EXTRA}, or give --coordinator"


def _candidates(pin: str) -> Iterator[Address]:
    """This machine first, whose coordinator may listen on its address in the LAN alone."""
    yield from (Address(host, DEFAULT_PORT) for host in [*own_hosts()[:1], "127.0.0.1"])
    if can_discover():
        yield from announced(pin, _BROWSE_SECONDS)
