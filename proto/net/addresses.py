"""HOST:PORT, as users write it."""

import errno
import ipaddress
import re
import socket
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

from .interfaces import own_hosts

DEFAULT_PORT = 7470
DEFAULT_COORDINATOR = f"127.0.0.1:{DEFAULT_PORT}"

_ADDRESS = re.compile(r"(?:\[(?P<ipv6>[0-9A-Fa-f:.]+)\]|(?P<host>[\w.-]*))(?::(?P<port>\d{1,5}))?", re.ASCII)


class AddressError(Exception):
    """One line for the user, with the remedy."""


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def parse(cls, text: str, default_port: int = DEFAULT_PORT) -> "Address":
        match = _ADDRESS.fullmatch(text.strip())
        if not match or not text.strip() or int(match["port"] or 0) > 65535 or not _is_name(match["host"] or ""):
            raise AddressError(f"{text!r} is not an address: write HOST:PORT, such as {DEFAULT_COORDINATOR}")
        return cls(match["ipv6"] or match["host"] or "0.0.0.0", int(match["port"] or default_port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        try:
            return ipaddress.ip_address(self.host.removeprefix("::ffff:")).is_loopback  # as [::] sees IPv4
        except ValueError:
            return self.host == "localhost"

    @property
    def is_local(self) -> bool:
        """Whether connecting to it stays on loopback. Unlike `is_loopback`, this looks names up."""
        return Address(local_host_towards(self), 0).is_loopback

    @property
    def is_wildcard(self) -> bool:
        return self.host in ("0.0.0.0", "::")

    def shareable(self, ipv6: bool = True) -> "Address":
        """What others should dial to reach a server that listens here. gRPC takes IPv6 even on 0.0.0.0."""
        return Address(next(iter(own_hosts(ipv6)), "127.0.0.1"), self.port) if self.is_wildcard else self


def _is_name(host: str) -> bool:
    """Python's resolver raises UnicodeError for an empty or overlong label."""
    try:
        host.encode("idna")
    except UnicodeError:
        return False
    return True


def host_of(authority: str) -> str:
    """From a Host header or a bare address, in lower case. Empty if there is none."""
    with suppress(ValueError):
        return str(ipaddress.ip_address(authority))
    try:
        return urlsplit(f"//{authority}").hostname or ""
    except ValueError:
        return ""


def resolved(address: Address) -> list[Address]:
    """What the system's resolver makes of it. Empty if the host is unknown."""
    try:
        routes = socket.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)
    except (socket.gaierror, UnicodeError):
        return []
    return [Address(str(target[0]), address.port) for *_, target in routes]


def unknown_host(address: Address) -> str:
    """One line for the user if the host is unknown, and otherwise empty."""
    return "" if resolved(address) else f"the host {address.host!r} is unknown: check the name, or use its IP address"


def check_free(address: Address) -> None:
    """gRPC says only that binding failed. This says why."""
    open_listener(address).close()


def open_listener(address: Address) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
        takes_both = address.host == "::" and socket.has_dualstack_ipv6()
        listener = socket.create_server(address, family=family, backlog=2048, dualstack_ipv6=takes_both)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # accepted sockets inherit it
        return listener
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise AddressError(
                f"{address} is already in use: stop what listens there, or choose another port"
            ) from None
        reason = (error.strerror or str(error)).partition(" (")[0]
        problem = f"cannot listen on {address} ({reason}): choose an address of this machine"
        raise AddressError(unknown_host(address) or problem) from None


def local_host_towards(peer: Address) -> str:
    """This machine's address on the route to `peer`. Nothing is sent."""
    try:
        routes = socket.getaddrinfo(peer.host, peer.port, type=socket.SOCK_DGRAM)
        family, kind, _, _, target = min(routes, key=lambda route: route[0] != socket.AF_INET)
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return probe.getsockname()[0]
    except OSError as error:
        problem = f"cannot find a route to {peer} ({error.strerror}): check the address"
        raise AddressError(unknown_host(peer) or problem) from None
