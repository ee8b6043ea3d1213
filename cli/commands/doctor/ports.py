"""Checks that this machine can listen where it is asked to."""

from contextlib import suppress
from pathlib import Path

import psutil

from ....proto.health import probe_health
from ....proto.net.addresses import Address, AddressError, check_free
from .report import Check


def check_port(address: Address, is_wanted: bool) -> Check:
    """A port that the user did not name is only a default, so trouble with it is no failure."""
    try:
        check_free(address)
    except AddressError as error:
        holder = _holder_of(address.port)
        if holder == "layerline" or (holder is None and _is_coordinator(address)):
            return Check("ok", str(address), "Layerline listens there")
        return Check(
            "failed" if is_wanted else "warning", str(address), str(error) + f" (held by {holder})" * bool(holder)
        )
    return Check("ok", str(address), "free")


def _holder_of(port: int) -> str | None:
    """The program's name alone: its command line may hold secrets. None if it is hidden from this user."""
    with suppress(psutil.Error):
        for connection in psutil.net_connections("tcp"):
            if connection.status == psutil.CONN_LISTEN and connection.pid and connection.laddr[1:] == (port,):
                process = psutil.Process(connection.pid)
                return (
                    "layerline"
                    if "layerline" in (Path(word).stem for word in process.cmdline()[:4])
                    else process.name()
                )
    return None


def _is_coordinator(address: Address) -> bool:
    return address.is_loopback and probe_health(address) is not None
