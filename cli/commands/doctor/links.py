"""Checks of the links from this machine to a coordinator and to its workers, made as a worker would make them."""

import socket
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ....engine.errors import AccessError, LayerlineError
from ....proto.auth.trust import TrustError, check_dates, offered_chain, worker_name
from ....proto.coordinator_pb2 import Enrolment
from ....proto.health import probe_health
from ....proto.net.addresses import DEFAULT_COORDINATOR, Address, AddressError, unknown_host
from ....proto.net.channels import open_channel
from ....worker.profiling import probe_link
from ....worker.session.enrolment import Enroller, check_control_port
from ....worker.settings import WorkerSettings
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
                yield Check("ok", name, f"{_figures(link['seconds'], link['speed'])}, as measured on joining")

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
        name, text = worker["name"], worker["address"]
        if worker["state"] in ("refused", "away"):
            return Check("warning", name, f"{worker['state']}: {worker['detail']}")
        address, facts = Address.parse(text), f"{worker['state']}, {worker['backend']}, at {text}"
        if address.is_loopback and not self._enroller.coordinator.is_local:
            return Check("failed", name, f"{facts}, which only its machine reaches: give it this --coordinator too")
        seconds, problem = _connect(address)
        figures = f"connected in {1000 * seconds:.1f} ms"
        if self.enrolment and not problem:
            tls = self._enroller.tls
            link = probe_link(open_channel(address, tls and tls.expecting(worker_name(""))), name, text)
            figures, problem = _figures(link.seconds, link.speed), link.problem
        if problem:
            advice = f"{problem}: open that port, or set --listen and --advertise there"
            return Check("failed", name, f"{facts}; {unknown_host(address) or advice}")
        return Check("ok", name, f"{facts}; {figures}")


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
