"""Announces and finds coordinators with multicast DNS. An announcement holds the cluster's pin, and no secret."""

import logging
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from queue import Empty, SimpleQueue

from .addresses import Address
from .interfaces import own_hosts

log = logging.getLogger(__name__)

SERVICE = "_layerline._tcp.local."
MISSING_EXTRA = "discovery needs zeroconf: run `pip install zeroconf`"

_RECHECK_SECONDS = 2.0
_DETAILS_MILLISECONDS = 1000


def can_discover() -> bool:
    return find_spec("zeroconf") is not None


@contextmanager
def announcing(address: Address, pin: str) -> Iterator[None]:
    """A wildcard stands for this machine's addresses, which are followed as they change."""
    stopping = threading.Event()

    def hosts() -> list[str]:
        return own_hosts() if address.is_wildcard else [address.host]

    def announce() -> None:
        while not stopping.is_set():
            with _registered(announced := hosts(), address.port, pin):
                while not stopping.wait(_RECHECK_SECONDS) and hosts() == announced:
                    pass

    thread = threading.Thread(target=announce, name="announcer", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()


def announced(pin: str, seconds: float) -> Iterator[Address]:
    """Addresses that claim to be that cluster's. Anyone can claim it, so check each."""
    from zeroconf import ServiceBrowser, Zeroconf

    names: SimpleQueue[str] = SimpleQueue()
    deadline = time.monotonic() + seconds
    if not (interfaces := own_hosts()):
        return
    with suppress(Empty, OSError), Zeroconf(interfaces) as network:
        ServiceBrowser(network, SERVICE, handlers=[lambda name, **_: names.put(name)])
        while (left := deadline - time.monotonic()) > 0:
            name = names.get(timeout=left)
            if name.startswith(pin) and (info := network.get_service_info(SERVICE, name, _DETAILS_MILLISECONDS)):
                yield from (Address(host, info.port or 0) for host in info.parsed_addresses())


@contextmanager
def _registered(hosts: list[str], port: int, pin: str) -> Iterator[None]:
    from zeroconf import Error, ServiceInfo, Zeroconf

    name, network = f"{pin}-{secrets.token_hex(4)}", None  # coordinators that share a state folder share the pin
    try:
        if hosts:
            network = Zeroconf(hosts)
            info = ServiceInfo(SERVICE, f"{name}.{SERVICE}", port, server=f"{name}.local.", parsed_addresses=hosts)
            network.register_service(info, cooperating_responders=True)  # a random name needs no probing
            log.info("Announcing this coordinator on %s", ", ".join(hosts))
        else:
            log.warning("There is no network to announce this coordinator on yet")
    except (OSError, Error) as error:
        log.warning("Cannot announce this coordinator (%r): give workers its address", error)
    try:
        yield
    finally:
        if network:
            network.close()
