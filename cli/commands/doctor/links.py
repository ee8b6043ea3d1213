"""Checks of the links from this machine to a coordinator and to its workers, made as a worker would make them."""

import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ....engine.errors import AccessError, LayerlineError
from ....proto.auth.trust import TrustError, check_dates, offered_chain
from ....proto.coordinator_pb2 import Enrolment
from ....proto.health import probe_health
from ....proto.net.addresses import DEFAULT_COORDINATOR, Address, AddressError, unknown_host
from ....proto.net.channels import open_channel
from ....proto.net.ways import DIRECT, RELAYED
from ....proto.worker_pb2 import Route
from ....worker.session.enrolment import Enroller, check_control_port
from ....worker.settings import WorkerSettings
from ....worker.transport.dialer import Dialer
from ....worker.transport.probing import probe_link
from ...flags.client import ClientFlags
from .report import Check

_CONNECT_SECONDS = 3.0


class Links:
    """Each method uses what the one before it has found."""

    def __init__(self, settings: WorkerSettings, api_key: str | None, ca: str | None) -> None:
        self._settings, self._api_key, self._ca = settings, api_key, ca
        self.enrolment: Enrolment | None = None
        self._fleet: dict[str, Any] | None = None

    def check_coordinator(self) -> Iterator[Check]:
        settings = self._settings
        try:
            self._enroller = Enroller(settings)
        except LayerlineError as error:
            yield Check("failed", "Token", str(error))
            return
        if not self._enroller.locate():
            yield Check("failed", "Discovery", self._enroller.absence())
            return
        address = self._enroller.coordinator
        seconds, problem = _connect(address)
        if problem and not (settings.coordinator or settings.token):
            yield Check("skipped", DEFAULT_COORDINATOR, "no coordinator runs here: give --coordinator to check one")
        elif problem:
            remedy = "check the address, the coordinator's --listen and the firewall"
            yield Check("failed", str(address), unknown_host(address) or f"{problem}: {remedy}")
        else:
            yield from self._check_services(address, seconds)

    def check_neighbours(self) -> Iterator[Check]:
        if self._fleet is None:
            yield Check("skipped", "Workers", "their addresses come from the coordinator's status")
            return
        workers = self._fleet["workers"]
        if not workers:
            yield Check("warning", "Workers", "none has joined: start one with `layerline worker`")
        with ThreadPoolExecutor(16) as pool:
            yield from pool.map(self._check_worker, workers)
        for link in self._fleet["links"]:
            name = f"{link['source']} to {link['target']}"
            if link["problem"]:
                yield Check("failed", name, link["problem"])
            else:
                figures = f"{link['way']}, {_figures(link['seconds'], link['speed'])}, as the workers measured it"
                yield Check("warning" if link["way"] == RELAYED else "ok", name, figures)

    def _check_services(self, address: Address, seconds: float) -> Iterator[Check]:
        try:
            chain = offered_chain(address)
        except OSError:
            yield Check("failed", str(address), "what listens there is not a coordinator: check the port")
            return
        uses_tls = bool(chain)
        transport = f"connected in {1000 * seconds:.1f} ms, {'with' if uses_tls else 'without'} TLS"
        if probe_health(address) is not None:
            yield Check("ok", str(address), transport)
        else:
            reason = _why_unanswered(address, chain)
            yield Check("failed", str(address), f"{transport}, but a health check gets no answer: {reason}")
        if uses_tls and not self._settings.token:
            yield Check("skipped", "Joining", "set LAYERLINE_TOKEN to check it, the clocks and the second port")
        else:
            yield from self._check_joining()
        yield from self._check_status(address)

    def _check_joining(self) -> Iterator[Check]:
        """Enrols, but opens no session, so the fleet does not change."""
        enroller = self._enroller
        try:
            if (enrolment := enroller.enrol()) is None:
                raise LayerlineError(enroller.absence())
        except (LayerlineError, AddressError) as error:
            yield Check("failed", "Joining", str(error))
            return
        self.enrolment = enrolment
        yield Check("ok", "Joining", f"a worker here is admitted, with protocol {enrolment.protocol}")
        control = Address(enroller.coordinator.host, enrolment.control_port)
        try:
            with open_channel(control, enroller.tls) as channel:
                check_control_port(channel, control)
            yield Check("ok", "Second port", f"{control} answers")
        except LayerlineError as error:
            yield Check("failed", "Second port", str(error))

    def _check_status(self, address: Address) -> Iterator[Check]:
        try:
            with ClientFlags(str(address), self._api_key, self._ca, self._settings.insecure).connect() as client:
                self._fleet = client.status()
        except LayerlineError as error:
            is_unasked = isinstance(error, AccessError) and not self._api_key
            yield Check("skipped" if is_unasked else "failed", "Status", str(error))
            return
        for model in self._fleet["models"]:
            stages = ", ".join("{} {}-{}".format(stage["worker"], *stage["layers"]) for stage in model["stages"])
            facts = "; ".join(filter(None, [model["state"], model["detail"], ", ".join(model["capabilities"]), stages]))
            yield Check("ok" if model["ready"] else "warning", f"Model {model['name']}", facts)
        if problem := self._fleet["policy_problem"]:
            yield Check("warning", "Fleet file", problem)

    def _check_worker(self, worker: dict[str, Any]) -> Check:
        name, addresses = worker["name"], [worker["address"], *worker["other_addresses"]]
        if worker["state"] in ("refused", "away"):
            return Check("warning", name, f"{worker['state']}: {worker['detail']}")
        facts = f"{worker['state']}, {worker['backend']}"
        if not self._enroller.coordinator.is_local:  # they would lead to this machine
            addresses = [address for address in addresses if not Address.parse(address).is_loopback]
        problem, figures = self._dial(worker, addresses) if addresses else ("it listens on loopback only", "")
        if not problem:
            return Check("ok", name, f"{facts}, {figures}")
        facts += f"; it cannot be dialled at {worker['address']} ({problem})"
        if self.enrolment:
            link = probe_link(self._dialer(self.enrolment).connect, [Route(worker=name, way=RELAYED)])
            if link.problem:
                return Check("failed", name, f"{facts}, nor through the coordinator ({link.problem}): run doctor there")
            facts += f"; through the coordinator, {_figures(link.seconds, link.speed)}"
        advice = "For a direct one, open that port, or set --listen and --advertise there"
        return Check("warning", name, f"{facts}. A link to it is reversed or relayed. {advice}")

    def _dial(self, worker: dict[str, Any], addresses: list[str]) -> tuple[str, str]:
        """(why none of the addresses works, or else how the best one does)"""
        if not self.enrolment:
            with ThreadPoolExecutor(len(addresses)) as pool:
                tries = list(zip(pool.map(_connect, map(Address.parse, addresses)), addresses, strict=True))
            (seconds, problem), address = min(tries, key=lambda one: bool(one[0][1]))
            return problem, f"at {address}; connected in {1000 * seconds:.1f} ms"
        routes = [
            Route(worker=worker["name"], peer_id=worker["peer_id"], way=DIRECT, address=address)
            for address in addresses
        ]
        link = probe_link(self._dialer(self.enrolment).connect, routes)
        return link.problem, f"at {link.address}; {_figures(link.seconds, link.speed)}"

    def _dialer(self, enrolment: Enrolment) -> Dialer:
        control = Address(self._enroller.coordinator.host, enrolment.control_port)
        return Dialer(lambda: self._enroller.tls, lambda: control, lambda: enrolment.silence_seconds)


def _connect(address: Address) -> tuple[float, str]:
    """(the seconds that it took, why it failed)"""
    started = time.perf_counter()
    try:
        socket.create_connection(address, _CONNECT_SECONDS).close()
    except (socket.gaierror, UnicodeError):
        return 0, "the host is unknown"
    except OSError as error:
        return 0, (error.strerror or f"no answer in {_CONNECT_SECONDS:.0f} s").lower()
    return time.perf_counter() - started, ""


def _why_unanswered(address: Address, chain: list[bytes]) -> str:
    try:
        if chain:
            check_dates(address, chain[0])
    except TrustError as error:
        return str(error)
    return "check that this is the port of the coordinator's --listen"


def _figures(seconds: float, speed: float) -> str:
    return f"{1000 * seconds:.2f} ms one way, {speed / 1e6:.0f} MB/s"
