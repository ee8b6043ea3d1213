"""Decides what each port demands, and checks what callers show."""

import socket
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ...engine.errors import AccessError, LayerlineError
from ...proto.auth.private_files import ADMIN_KEY, COORDINATOR_FOLDER, default_state_dir
from ...proto.auth.tokens import can_be_sent
from ...proto.net.addresses import Address, host_of
from ...proto.net.interfaces import own_hosts
from ..serving.accounting import Accounting, Caller, KeyLimits
from ..serving.usage import USAGE_FILE
from .vault import Vault, digest_of, is_among

if TYPE_CHECKING:
    from .authority import Authority
    from .certificates import Certificates


@dataclass(frozen=True, kw_only=True)
class SecuritySettings:
    secure: bool | None = None  # None: wherever a port is beyond loopback
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    state_dir: Path | None = None
    https: bool | None = None  # None: beyond loopback unless `secure` is False, and with a `certificate`
    certificate: tuple[Path, Path] | None = None  # with its key
    authority: tuple[Path, Path] | None = None  # likewise
    certificate_seconds: float = 7 * 86400
    allowed_hosts: tuple[str, ...] = ()
    allowed_origins: tuple[str, ...] = ()


class Keyring(NamedTuple):
    authority: "Authority"
    certificates: "Certificates"
    vault: Vault
    ca_file: Path


class Access:
    def __init__(self, settings: SecuritySettings, listen: Address, http: Address | None = None) -> None:
        def is_secured(address: Address | None) -> bool:
            return address is not None and (not address.is_loopback if settings.secure is None else settings.secure)

        if not all(map(can_be_sent, settings.api_keys)):
            raise LayerlineError("--api-key is empty, or cannot go in a header: use ASCII letters, digits and signs")
        if settings.https and not http:
            raise LayerlineError("--https needs a port: add --http HOST:PORT")
        self.settings, self.listen, self.uses_tls = settings, listen, is_secured(listen)
        wants_https = settings.https
        if wants_https is None:
            is_exposed = http is not None and not http.is_loopback and settings.secure is not False
            wants_https = is_exposed or settings.certificate is not None
        self.uses_https = http is not None and wants_https
        self.grpc_needs_key = self.uses_tls or bool(settings.api_keys)
        # An allowed host means a proxy. Its clients choose their own Host header, so no name can be exempt.
        is_proxied = http is not None and bool(settings.allowed_hosts)
        self.http_needs_key = is_secured(http) or bool(settings.api_keys) or (is_proxied and self.grpc_needs_key)
        self.has_keys = self.grpc_needs_key or self.http_needs_key
        if (settings.certificate or settings.authority) and not (self.uses_tls or self.uses_https):
            raise LayerlineError("no port uses TLS, so the certificate has no place: add --secure, or leave it out")
        is_needed = self.has_keys or self.uses_https
        self._keyring = self._open_keyring([listen, *filter(None, [http])]) if is_needed else None
        self.accounting = Accounting(self._folder / USAGE_FILE if self.has_keys else None)

    @property
    def keyring(self) -> Keyring:
        if self._keyring is None:
            raise LayerlineError("this coordinator asks for no keys or tokens: start it with --secure to have them")
        return self._keyring

    def check_client(self, key: str) -> None:
        if not self.caller_of(key).tenant:
            problem = "the API key is wrong, or has been removed" if key else "an API key is needed"
            raise AccessError(f"{problem}: give the coordinator's, or make one there with `layerline keys --add NAME`")

    def caller_of(self, key: str) -> Caller:
        """Anything but a valid key counts as none. Where there are no keys at all, everyone administers."""
        if not self.has_keys:
            return Caller(self.accounting, is_admin=True)
        vault, digest = self.keyring.vault, digest_of(key)
        if is_among(key, [vault.current.admin_key]):
            return self._admin()
        name = next((name for name, known in vault.key_digests().items() if known == digest), None)
        return Caller(self.accounting) if name is None else self._holder(name, digest)

    def callers(self) -> list[Caller]:
        """One for each key in force, and one for requests with none."""
        if not self.has_keys:
            return [self.caller_of("")]
        holders = [self._holder(name, digest) for name, digest in self.keyring.vault.key_digests().items()]
        return [*holders, self._admin(), Caller(self.accounting)]

    def check_admin(self, key: str) -> None:
        if not is_among(key, [self.keyring.vault.current.admin_key]):
            raise AccessError(
                "this needs the admin key: run it on the coordinator's machine, with its --state-dir, "
                "or set LAYERLINE_ADMIN_KEY to what `layerline keys --admin` prints there"
            )

    def check_joiner(self, secret: str) -> str | None:
        """Returns the identity of a worker that has enrolled before."""
        vault = self.keyring.vault
        identity = vault.worker_with(secret)
        if identity is None and not is_among(secret, [vault.current.join_token]):
            raise AccessError(
                "the token is wrong or has been rotated, or this worker has been revoked: "
                "copy the command that `layerline token` prints on the coordinator"
            )
        return identity

    def check_worker(self, identity: str, name: str | None = None) -> None:
        """`identity` is from a certificate, which stays valid when its worker is revoked."""
        worker = self.keyring.vault.current.workers.get(identity) if self.uses_tls else None
        if self.uses_tls and (worker is None or name not in (None, worker.name)):
            raise AccessError("this worker has been revoked, or has enrolled under another name: join it afresh")

    @property
    def _folder(self) -> Path:
        return (self.settings.state_dir or default_state_dir()) / COORDINATOR_FOLDER

    def _admin(self) -> Caller:
        return Caller(self.accounting, ADMIN_KEY, ADMIN_KEY, is_admin=True)

    def _holder(self, name: str, digest: str) -> Caller:
        return Caller(self.accounting, name, digest, self.keyring.vault.current.limits.get(digest) or KeyLimits())

    def _open_keyring(self, addresses: list[Address]) -> Keyring:
        from filelock import FileLock

        from .authority import Authority
        from .certificates import Certificates

        settings, lifetime, folder = self.settings, self.settings.certificate_seconds, self._folder
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            with FileLock(folder / "ca.lock", mode=0o600):
                supplied = settings.authority and Authority.supplied(*settings.authority, lifetime)
                authority = supplied or Authority.kept_in(folder, lifetime)
        except OSError as error:
            raise LayerlineError(f"cannot keep keys in {folder} ({error.strerror}): set --state-dir") from None
        named = [address.host for address in addresses if not address.is_wildcard]
        names = socket.gethostname(), f"{socket.gethostname().partition('.')[0]}.local"  # the latter is mDNS's
        own = "localhost", "127.0.0.1", "::1", *own_hosts(ipv6=True)
        hosts = [*names, *own, *named, *map(host_of, settings.allowed_hosts)]
        hosts = [host for host in dict.fromkeys(hosts) if host and host.isascii()]
        certificates = Certificates(authority, hosts, settings.certificate, folder)
        ca_file = settings.authority[0] if settings.authority else folder / "ca.pem"
        return Keyring(authority, certificates, Vault(folder, authority.pin, settings.api_keys), ca_file)
