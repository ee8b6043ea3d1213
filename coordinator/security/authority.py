"""The cluster's CA, which certifies the coordinator and its workers."""

import ipaddress
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

from cryptography import x509
from cryptography.exceptions import UnsupportedAlgorithm
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from ...engine.errors import AccessError, LayerlineError
from ...proto.auth.private_files import write_private
from ...proto.auth.trust import COORDINATOR_NAME, WORKER_NAME, pin_of, worker_name

MAX_SKEW_SECONDS = 1800  # of a worker's clock from the coordinator's; so two workers may differ by twice that

_PEM = serialization.Encoding.PEM


class Pair(NamedTuple):
    """In PEM."""

    key: bytes
    chain: bytes


class Authority:
    def __init__(self, pair: Pair, lifetime: float) -> None:
        """`lifetime` is that of what it issues, in seconds."""
        self.lifetime = lifetime
        self._key: Any = serialization.load_pem_private_key(pair.key, None)
        self._certificate = x509.load_pem_x509_certificates(pair.chain)[0]
        self.pem = self._certificate.public_bytes(_PEM)
        self.pin = pin_of(self._certificate.public_bytes(serialization.Encoding.DER))

    @classmethod
    def kept_in(cls, folder: Path, lifetime: float) -> "Authority":
        """Created on first use."""
        certificate, key = folder / "ca.pem", folder / "ca.key"
        if not certificate.exists():
            pair = _new_authority()
            write_private(key, pair.key)
            write_private(certificate, pair.chain)
        return cls.supplied(certificate, key, lifetime)

    @classmethod
    def supplied(cls, certificate: Path, key: Path, lifetime: float) -> "Authority":
        authority = cls(read_pair(certificate, key), lifetime)
        extensions = authority._certificate.extensions
        if not any(isinstance(e.value, x509.BasicConstraints) and e.value.ca for e in extensions):
            raise LayerlineError(f"{certificate} is not a CA's certificate: give one with CA:TRUE, or use --tls-cert")
        if not isinstance(authority._key, ec.EllipticCurvePrivateKey | rsa.RSAPrivateKey):
            raise LayerlineError(f"{key} is of a kind that gRPC cannot verify: use an ECDSA or RSA key")
        if authority._certificate.not_valid_after_utc.timestamp() < time.time():
            raise LayerlineError(f"{certificate} has expired: renew it, or correct the clock")
        return authority

    def certify_coordinator(self, hosts: Sequence[str]) -> Pair:
        """`hosts` are for HTTPS, whose clients check the name that they have dialled."""
        key = ec.generate_private_key(ec.SECP256R1())
        uses = [ExtendedKeyUsageOID.SERVER_AUTH]
        return Pair(_key_pem(key), self._issue(key.public_key(), COORDINATOR_NAME, [COORDINATOR_NAME, *hosts], uses))

    def certify_worker(self, signing_request: bytes, identity: str) -> bytes:
        """Only the key is taken from the request."""
        try:
            request = x509.load_pem_x509_csr(signing_request)
            key = request.public_key()
            is_sound = request.is_signature_valid and isinstance(key, ec.EllipticCurvePublicKey)
        except (ValueError, UnsupportedAlgorithm, x509.InvalidVersion):
            key, is_sound = None, False
        if not is_sound:
            raise AccessError("the request for a certificate is malformed: run the same release on both")
        uses = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        return self._issue(key, identity, [worker_name(identity), WORKER_NAME], uses)

    def _issue(self, key: Any, subject: str, names: Sequence[str], uses: list[x509.ObjectIdentifier]) -> bytes:
        period = time.time() - 2 * MAX_SKEW_SECONDS, time.time() + self.lifetime
        own_ids = (e.value for e in self._certificate.extensions if isinstance(e.value, x509.SubjectKeyIdentifier))
        own_id = next(own_ids, x509.SubjectKeyIdentifier.from_public_key(self._key.public_key()))
        certificate = (
            _builder(self._certificate.subject, subject, key, period, is_authority=False)
            .add_extension(x509.SubjectAlternativeName(list(map(_alternative_name, names))), critical=False)
            .add_extension(x509.ExtendedKeyUsage(uses), critical=False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_subject_key_identifier(own_id), critical=False)
            .sign(self._key, hashes.SHA256())
        )
        return certificate.public_bytes(_PEM) + self.pem


def read_pair(certificate: Path, key: Path) -> Pair:
    try:
        chain = x509.load_pem_x509_certificates(certificate.read_bytes())
        private = serialization.load_pem_private_key(key.read_bytes(), None)
    except OSError as error:
        raise LayerlineError(f"cannot read {error.filename} ({error.strerror}): check the path") from None
    except (ValueError, TypeError, UnsupportedAlgorithm):
        raise LayerlineError(
            f"{certificate} and {key} are not a certificate and its key: give both in PEM, with no password"
        ) from None
    if chain[0].public_key() != private.public_key():
        raise LayerlineError(f"{key} is not the key of the first certificate in {certificate}: give the matching one")
    return Pair(_key_pem(private), b"".join(link.public_bytes(_PEM) for link in chain))


def _new_authority() -> Pair:
    key, subject = ec.generate_private_key(ec.SECP256R1()), "Layerline cluster CA"
    period = 0, datetime(9999, 1, 1, tzinfo=UTC).timestamp()  # whatever the clock says now: every token pins it
    certificate = _builder(_name(subject), subject, key.public_key(), period, is_authority=True)
    return Pair(_key_pem(key), certificate.sign(key, hashes.SHA256()).public_bytes(_PEM))


def _builder(
    issuer: x509.Name, subject: str, key: Any, period: tuple[float, float], is_authority: bool
) -> x509.CertificateBuilder:
    start, end = (datetime.fromtimestamp(moment, UTC) for moment in period)
    usage = x509.KeyUsage(True, False, False, False, False, is_authority, is_authority, False, False)
    return (
        x509.CertificateBuilder(issuer, _name(subject), key, x509.random_serial_number(), start, end)
        .add_extension(x509.BasicConstraints(is_authority, 0 if is_authority else None), critical=True)
        .add_extension(usage, critical=True)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key), critical=False)
    )


def _name(text: str) -> x509.Name:
    return x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, text)])


def _alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _key_pem(key: Any) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
