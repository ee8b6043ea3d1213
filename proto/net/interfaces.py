"""This machine's addresses, in the order in which other machines are likely to reach them."""

import ipaddress
import re
import socket
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

_LOOPBACK = re.compile(r"lo\d*(:.*)?$|loopback", re.IGNORECASE)  # WSL2 keeps its resolver's address there
_TUNNEL = re.compile(
    r"u?tun|tap|wg|zt|feth|ppp|ipsec|nordlynx|.*(tailscale|wireguard|zerotier|wintun|vpn|warp)", re.IGNORECASE
)
# Networks within this machine, for its containers and virtual machines. One that has the default route is the LAN's.
_INTERNAL = re.compile(
    r"docker|podman|br-|bridge|veth|virbr|lx[cd]br|incusbr|cni|flannel|cali|cilium|kube|vmnet|vmenet|vnic|vboxnet|awdl"
    r"|llw|.*(vmware|virtualbox|hyper-v)|local area connection\*",
    re.IGNORECASE,
)
_TRANSLATED = ipaddress.ip_network("192.0.0.0/29")  # what an IPv6-only network gives every machine for IPv4
_UNROUTED = (socket.AF_INET, "198.51.100.1"), (socket.AF_INET6, "2001:db8:ffff::1")  # so they take the default route
_TEMPORARY_OR_DEPRECATED = 0x21  # Linux's flags


def own_hosts(ipv6: bool = False) -> list[str]:
    """This machine's addresses beyond loopback, the best first."""
    import psutil

    states, families = psutil.net_if_stats(), (socket.AF_INET, *[socket.AF_INET6] * ipv6)
    interfaces = {
        name: [entry.address for entry in entries if entry.family in families]
        for name, entries in psutil.net_if_addrs().items()
        if name in states and states[name].isup
    }
    return ranked(interfaces, _default_sources(), _short_lived())


def ranked(
    interfaces: Mapping[str, Sequence[str]], routed: Collection[str], short_lived: Collection[str] = ()
) -> list[str]:
    """The LAN's addresses, then those of VPNs, then internal ones. `routed` has those that the default routes use."""
    ranks: dict[str, tuple[int, ...]] = {}
    for name, hosts in interfaces.items():
        for host in () if _LOOPBACK.match(name) else hosts:
            address = ipaddress.ip_address(host)
            if address.is_loopback or address.is_link_local or address.is_unspecified or address in _TRANSLATED:
                continue
            is_routed = any(other in routed and (":" in other) == (":" in host) for other in hosts)
            kind = 1 if _TUNNEL.match(name) else 2 if _INTERNAL.match(name) and not is_routed else 0
            ranks.setdefault(host, (kind, not is_routed, address.version, host in short_lived, host not in routed))
    return sorted(ranks, key=ranks.__getitem__)


def _default_sources() -> list[str]:
    """Nothing is sent."""
    found = []
    for family, host in _UNROUTED:
        with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((host, 9))
            found.append(probe.getsockname()[0])
    return found


def _short_lived() -> list[str]:
    """IPv6's privacy addresses, where the system tells which they are."""
    try:
        rows = [line.split() for line in Path("/proc/net/if_inet6").read_text().splitlines()]
    except OSError:
        return []
    return [str(ipaddress.IPv6Address(int(row[0], 16))) for row in rows if int(row[4], 16) & _TEMPORARY_OR_DEPRECATED]
