"""The coordinator's flags for security, and the commands that it prints for others to copy."""

import shlex
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from ..engine.errors import LayerlineError
from ..proto.addresses import Address
from .administering import worker_command
from .options import StateDirFlag, env_flag

if TYPE_CHECKING:
    from ..coordinator.security.access import Access


@dataclass(frozen=True)
class SecurityFlags:
    api_key: Annotated[list[str] | None, env_flag("API_KEY", "Demand this key, even on loopback. May be repeated.")] = (
        None
    )
    secure: Annotated[bool, env_flag("SECURE", "Use TLS, tokens and keys on loopback too.", "--secure")] = False
    insecure: Annotated[bool, env_flag("INSECURE", "Do without them, even beyond loopback.", "--insecure")] = False
    state_dir: StateDirFlag = None
    https: Annotated[bool, env_flag("HTTPS", "Serve --http with TLS.", "--https")] = False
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

    def access(self, listen: Address, http: Address | None) -> "Access":
        from ..coordinator.security.access import Access, SecuritySettings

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
        return Access(settings, listen, http)

    def print_commands(self, access: "Access", address: Address) -> None:
        """On standard output: the log, on standard error, never holds a secret."""
        from ..proto.private_files import DEFAULT_KEY

        shared, lines = str(address.shareable()), []
        kept = access.keyring.vault.current if access.grpc_needs_key or access.http_needs_key else None
        key = kept.api_keys.get(DEFAULT_KEY) if kept and not self.api_key else None
        if kept and access.uses_tls:
            client = ["--api-key", key] if key else ["--api-key", "KEY", "--ca", access.keyring.authority.pin]
            lines += ["Add a worker:", f"  {worker_command(shared, kept.join_token)}", "Ask from another machine:"]
            lines += [f"  {shlex.join(['layerline', 'chat', '--coordinator', shared, *client])}"]
        elif not address.is_loopback:
            lines += ["Add a worker:", f"  {worker_command(shared, None)} --insecure"]
        if key and access.http_needs_key:
            lines += [f"The API key for HTTP: {key}"]
        if kept and self.hide_secrets:
            lines = ["`layerline token` prints the command that adds a worker, and `layerline keys --add NAME` a key."]
        if lines:
            print("\n".join(lines), flush=True)


def _both(prefix: str, certificate: Path | None, key: Path | None) -> tuple[Path, Path] | None:
    if (certificate is None) != (key is None):
        raise LayerlineError(f"{prefix}-cert and {prefix}-key go together: give both")
    return (certificate, key) if certificate and key else None
