"""Finds the CA that a pin names. gRPC has no hook for fingerprints, so the chain is read first, and checked here."""

import hashlib
import socket
import ssl
import time
from typing import Any

from ..net.addresses import Address
from ..net.channels import Tls

# Certificates carry these names, which frees TLS from addresses that change.
COORDINATOR_NAME = "coordinator.layerline"
WORKER_NAME = "worker.layerline"

_CONNECT_SECONDS = 3.0
_NOT_YET_VALID_OR_EXPIRED = 9, 10  # OpenSSL's codes
_NO_CHECK_TIME = 0x200000  # OpenSSL's flag, which the ssl module does not name


class TrustError(Exception):
    """One line for the user, with the remedy."""


def pin_of(der: bytes) -> str:
    return hashlib.sha256(der).hexdigest()[:32]


def worker_name(identity: str) -> str:
    """What only that worker's certificate says, or with no identity what every worker's does."""
    return f"{identity}.{WORKER_NAME}" if identity else WORKER_NAME


def peer_identity(context: Any) -> str:
    """Of the worker that made a call. Empty without TLS."""
    return b"".join(context.auth_context().get("x509_common_name", ())).decode(errors="replace")


def offered_chain(address: Address) -> list[bytes]:
    """In DER, unchecked; empty if the server does not speak TLS. Raises `OSError` if nothing answers."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    try:
        return _handshake(address, context, COORDINATOR_NAME, "get_unverified_chain")
    except ssl.SSLError as error:
        if error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE", "PACKET_LENGTH_TOO_LONG"):
            return []
        raise


def verified(address: Address, ca_file: str | None) -> Tls:
    """For a certificate of the user's own: checked as a browser would, against the file or the system's CAs."""
    try:
        chain = _handshake(address, ssl.create_default_context(cafile=ca_file), address.host, "get_verified_chain")
    except ssl.SSLCertVerificationError as error:
        is_about_dates = error.verify_code in _NOT_YET_VALID_OR_EXPIRED
        remedy = (
            "correct the clock skew, or renew it"
            if is_about_dates
            else "set --ca to the pin that it printed, or a CA's file"
        )
        raise TrustError(f"the certificate of {address} is not trusted ({error.verify_message}): {remedy}") from None
    return Tls(ssl.DER_cert_to_PEM_cert(chain[-1]).encode())


def pinned(address: Address, chain: list[bytes], pin: str, what: str) -> Tls:
    """`what` the pin came from, for messages."""
    if not chain:
        raise TrustError(f"{address} does not use TLS, so {what} was not sent: leave it out, or check the address")
    authority = next((der for der in chain if pin_of(der) == pin), None)
    if authority is None:
        raise TrustError(f"{address} is not the cluster that {what} belongs to: check the address, or get a new one")
    check_dates(address, chain[0])
    return Tls(ssl.DER_cert_to_PEM_cert(authority).encode(), COORDINATOR_NAME)


def belongs_to(address: Address, pin: str) -> bool:
    """Whether a coordinator there proves to be that cluster's: anyone can copy a chain. Dates are `pinned`'s matter."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN | _NO_CHECK_TIME
    try:
        context.load_verify_locations(cadata=next(der for der in offered_chain(address) if pin_of(der) == pin))
        return bool(_handshake(address, context, COORDINATOR_NAME, "get_verified_chain"))
    except (OSError, StopIteration):
        return False


def check_dates(address: Address, der: bytes) -> None:
    from cryptography import x509

    certificate, now = x509.load_der_x509_certificate(der), time.time()
    start, end = certificate.not_valid_before_utc, certificate.not_valid_after_utc
    if not start.timestamp() <= now <= end.timestamp():
        raise TrustError(
            f"the certificate of {address} is valid from {start:%F %R} to {end:%F %R} UTC, but the clock here says "
            f"{time.strftime('%Y-%m-%d %H:%M', time.gmtime(now))}: correct the clock skew"
        )


def _handshake(address: Address, context: ssl.SSLContext, name: str, get_chain: str) -> list[bytes]:
    context.set_alpn_protocols(["h2"])
    try:
        with (
            socket.create_connection(address, _CONNECT_SECONDS) as plain,
            context.wrap_socket(plain, server_hostname=name) as secured,
        ):
            chain = getattr(vars(secured)["_sslobj"], get_chain)()  # public only from Python 3.13
    except UnicodeError:
        raise OSError(f"{address.host} is not a host's name") from None
    return [ssl.PEM_cert_to_DER_cert(certificate.public_bytes()) for certificate in chain]
