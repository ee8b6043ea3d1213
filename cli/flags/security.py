"""The coordinator's flags for security, and the commands that it prints for others to copy."""

import logging
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from ...engine.errors import LayerlineError
from ...proto.auth.commands import with_secret, worker_command
from ...proto.net.addresses import Address
from .common import StateDirFlag, env_flag

if TYPE_CHECKING:
    from ...coordinator.security.access import Access

log = logging.getLogger(__name__)

_TOKEN_POLL_SECONDS = 0.5


@dataclass(frozen=True)
class SecurityFlags:
    api_key: Annotated[list[str] | None, env_flag("API_KEY", "Demand this key, even on loopback. May be repeated.")] = (
        None
    )
    secure: Annotated[bool, env_flag("SECURE", "Use TLS, tokens and keys on loopback too.", "--secure")] = False
    insecure: Annotated[bool, env_flag("INSECURE", "Do without them, even beyond loopback.", "--insecure")] = False
    state_dir: StateDirFlag = None
    https: Annotated[bool | None, env_flag("HTTPS", "Serve --http with TLS. Default: beyond loopback.")] = None
    tls_cert: Annotated[Path | None, env_flag("TLS_CERT", "Your own certificate for clients, in PEM.")] = None
    tls_key: Annotated[Path | None, env_flag("TLS_KEY", "Its key.")] = None
    ca_cert: Annotated[Path | None, env_flag("CA_CERT", "Your own CA for the cluster, in PEM.")] = None
    ca_key: Annotated[Path | None, env_flag("CA_KEY", "Its key.")] = None
    certificate_hours: Annotated[
        float, env_flag("CERTIFICATE_HOURS", "How long certificates last; they renew half-way.", min=0.001, max=1e5)
    ] = 168
    allow_host: Annotated[
        list[str] | None, env_flag("ALLOW_HOST", "Another name that --http is reached by.", metavar="NAME")
    ] = None
    allow_origin: Annotated[
        list[str] | None, env_flag("ALLOW_ORIGIN", "Let web pages from there call --http (CORS).", metavar="URL")
    ] = None
    hide_secrets: Annotated[bool, env_flag("HIDE_SECRETS", "Print no token or key.", "--hide-secrets")] = False
    write_token: Annotated[Path | None, env_flag("WRITE_TOKEN", "Keep the join token in this file too.")] = None

    def access(self, listen: Address, http: Address | None) -> "Access":
        from ...coordinator.security.access import Access, SecuritySettings

        if self.secure and self.insecure:
            raise LayerlineError("--secure and --insecure contradict each other: leave one of them out")
        if odd := [origin for origin in self.allow_origin or () if origin != "*" and "://" not in origin]:
            raise LayerlineError(f"--allow-origin: {odd[0]!r} has no scheme: write it as http://localhost:3000")
        settings = SecuritySettings(
            secure=self.secure or (False if self.insecure else None),
            api_keys=tuple(self.api_key or ()),
            state_dir=self.state_dir,
            https=self.https,
            certificate=_both("--tls", self.tls_cert, self.tls_key),
            authority=_both("--ca", self.ca_cert, self.ca_key),
            certificate_seconds=self.certificate_hours * 3600,
            allowed_hosts=tuple(self.allow_host or ()),
            allowed_origins=tuple(self.allow_origin or ()),
        )
        access = Access(settings, listen, http)
        if self.write_token:
            if not access.uses_tls:
                raise LayerlineError("workers need no token here: add --secure, or leave --write-token out")
            _write_token(self.write_token, access.keyring.vault.current.join_token)
        return access

    async def keep_token_written(self, access: "Access") -> None:
        """Follows rotations, which another coordinator that shares the state folder may make too."""
        import asyncio

        written = None
        while self.write_token:
            if (token := access.keyring.vault.current.join_token) != written:
                try:
                    _write_token(self.write_token, written := token)
                except LayerlineError as error:
                    log.warning("%s", error)
            await asyncio.sleep(_TOKEN_POLL_SECONDS)

    def print_commands(self, access: "Access", address: Address, is_announced: bool) -> None:
        """On standard output, and with secrets only if that is a terminal: anything else may be a log."""
        lines = _commands(access, address, is_announced, sys.stdout.isatty() and not self.hide_secrets)
        if access.uses_https and not self.tls_cert:
            lines += _ways_to_trust(access.keyring.ca_file.absolute())
        if lines:
            print("\n".join(lines), flush=True)
        if self.api_key and not all(access.caller_of(key).tenant for key in self.api_key):
            log.warning("A key in --api-key or LAYERLINE_API_KEY has been removed, and stays refused: give another")


def _commands(access: "Access", address: Address, is_announced: bool, shows_secrets: bool) -> list[str]:
    from ...proto.auth.private_files import DEFAULT_KEY

    shared, lines = str(address.shareable()), []
    key = access.keyring.vault.current.api_keys.get(DEFAULT_KEY) if access.has_keys and shows_secrets else None
    if access.uses_tls:
        token = access.keyring.vault.current.join_token if shows_secrets else "TOKEN"
        has_own_keys = access.settings.api_keys and not key  # which carry no pin
        chat = ["chat", "--coordinator", shared, *(["--ca", access.keyring.authority.pin] if has_own_keys else [])]
        lines += ["Add a worker:", f"  {worker_command(shared, token)}"]
        lines += ["Or, on this network:", f"  {worker_command(None, token)}"] * is_announced
        lines += ["Ask from another machine:", f"  {with_secret('LAYERLINE_API_KEY', key or 'KEY', *chat)}"]
        lines += ["`layerline token` prints the worker's command with its token."] * (not shows_secrets)
    elif not address.is_loopback:
        lines += ["Add a worker:", f"  {worker_command(shared, None, is_beyond_loopback=True)}"]
    if access.has_keys and not key:
        lines += ["`layerline keys --add NAME` prints a new API key."]
    return lines + [f"The API key for HTTP: {key}"] * bool(key and access.http_needs_key)


def _ways_to_trust(ca_file: Path) -> list[str]:
    path = shlex.quote(str(ca_file))
    return [
        "HTTPS clients must trust this cluster's CA. Its file is no secret: copy it to their machines.",
        f"  curl:                    curl --cacert {path} ...",
        f"  Python (openai, httpx):  SSL_CERT_FILE={path} python ...",
        f"  Node.js:                 NODE_EXTRA_CA_CERTS={path} node ...",
        f"  A browser:               import {path} as an authority, in its settings for certificates",
    ]


def _write_token(path: Path, token: str) -> None:
    from ...proto.auth.private_files import write_private

    if path.exists() and not path.is_file():  # it is replaced, not written to
        raise LayerlineError(f"--write-token: {path} is not a regular file: name another")
    try:
        write_private(path, f"{token}\n".encode())
    except OSError as error:
        raise LayerlineError(f"--write-token: cannot write {path} ({error.strerror}): check the path") from None


def _both(prefix: str, certificate: Path | None, key: Path | None) -> tuple[Path, Path] | None:
    if (certificate is None) != (key is None):
        raise LayerlineError(f"{prefix}-cert and {prefix}-key go together: give both")
    return (certificate, key) if certificate and key else None
