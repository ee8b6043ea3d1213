"""Decides how to reach a coordinator. A key is sent only to a server that has been checked, or over loopback."""

import os
import ssl
from contextlib import suppress
from pathlib import Path

import grpc

from ..engine import errors
from ..proto.auth.private_files import own_secrets
from ..proto.auth.tokens import PIN, Token, bearer, can_be_sent
from ..proto.auth.trust import TrustError, offered_chain, pin_of, pinned, verified
from ..proto.net.addresses import Address, AddressError, unknown_host
from ..proto.net.channels import ACCEPTED, Tls, is_unreachable, status_of


class UnreachableError(errors.UnavailableError):
    """No coordinator answers."""


def was_accepted(error: grpc.RpcError) -> bool:
    """Whether the coordinator had let the request in."""
    return ACCEPTED in tuple(error.initial_metadata() or ())  # pyright: ignore[reportAttributeAccessIssue]


class Connection:
    def __init__(self, address: str, key: str | None, ca: str | os.PathLike[str] | None, insecure: bool) -> None:
        try:
            self.address = Address.parse(address)
        except AddressError as error:
            raise errors.LayerlineError(str(error)) from None
        self._key, self._ca, self._insecure = (key or "").strip(), os.fspath(ca or ""), insecure
        if self._key and not can_be_sent(self._key):
            raise errors.AccessError("the key has characters that no key has: copy it again")
        self.metadata = bearer(self._key)

    def trust(self) -> Tls | None:
        """Waits for the network, unless there is nothing to protect."""
        if not (self._key or self._ca):
            return None
        try:
            return self._trust(offered_chain(self.address))
        except TrustError as error:
            raise errors.AccessError(str(error)) from None
        except (OSError, AddressError):
            raise self._unreachable() from None

    def explain(self, error: grpc.RpcError, has_timeout: bool = False) -> errors.LayerlineError:
        """gRPC reports a failed handshake as it does an empty port, so this looks again."""
        code, details = status_of(error)
        if code == grpc.StatusCode.DEADLINE_EXCEEDED and has_timeout:
            return errors.UnavailableError("the answer was not complete within the timeout: raise it, or ask for less")
        if not is_unreachable(error) and code != grpc.StatusCode.UNIMPLEMENTED:
            return errors.error_class(code.name)(details)
        if code == grpc.StatusCode.UNAVAILABLE:
            with suppress(OSError):
                if not self._key and offered_chain(self.address):
                    return errors.AccessError(
                        f"{self.address} needs an API key: set LAYERLINE_API_KEY, or api_key= in Python"
                    )
            try:
                self.trust()
            except errors.LayerlineError as found:
                return found
        return self._unreachable()

    def _trust(self, chain: list[bytes]) -> Tls | None:
        address, token = self.address, Token.parse(self._key)
        if not chain:
            if self._insecure or (address.is_local and not self._ca):
                return None
            raise TrustError(f"{address} does not use TLS, so nothing was sent: add --insecure if that is meant")
        if PIN.fullmatch(self._ca):
            return pinned(address, chain, self._ca, "--ca")
        if token and not self._ca:
            return pinned(address, chain, token.pin, "the key")
        known = next((pin for pin in self._known_pins() if pin in map(pin_of, chain)), None)
        return pinned(address, chain, known, "--ca") if known else verified(address, self._ca or None)

    def _known_pins(self) -> list[str]:
        if not self._ca:  # a coordinator of this user's, on this machine
            return [token.pin for token in own_secrets().values()]
        try:
            blocks = Path(self._ca).read_text(encoding="ascii", errors="replace").split(ssl.PEM_HEADER)[1:]
            bodies = (block.partition(ssl.PEM_FOOTER)[0] for block in blocks)
            pins = [pin_of(ssl.PEM_cert_to_DER_cert(ssl.PEM_HEADER + body + ssl.PEM_FOOTER)) for body in bodies]
        except (OSError, ValueError):
            pins = []
        if not pins:
            raise TrustError(f"--ca is neither a pin nor a file of PEM certificates: check {self._ca[:200]!r}")
        return pins

    def _unreachable(self) -> UnreachableError:
        return UnreachableError(
            unknown_host(self.address)
            or f"no coordinator answers at {self.address}: start one there, or check the address"
        )
