"""Takes the measurements that the coordinator asks for: this worker's speed, and its links to others."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

from ..engine.errors import LayerlineError
from ..engine.models import load_family
from ..engine.speed import measure_speed
from ..proto import worker_pb2 as pb
from ..proto.addresses import Address
from ..proto.channels import open_channel, status_of
from ..proto.coordinator_pb2 import LinkStatus
from ..proto.worker_pb2_grpc import RingStub
from .devices import Devices
from .messages import header_of

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 3.0
_PINGS = 5
_LARGE_PING = pb.Ping(padding=bytes(256 << 10))
_FASTEST_LINK = 10e9


def take_survey(survey: pb.Survey, devices: Devices) -> pb.Findings:
    findings = pb.Findings(id=survey.id)
    try:
        if survey.HasField("model"):
            family = load_family(header_of(survey.model))
            for slot, backend in enumerate(devices.backends):
                single, batched = measure_speed(backend, family, devices.memory(slot))
                findings.speeds.add(single=single, batched=batched)
    except LayerlineError as error:
        findings.problem = str(error)
    except Exception as error:  # the coordinator waits for an answer
        log.exception("A measurement failed")
        findings.problem = f"an internal error, {error!r}: please report it"
    with ThreadPoolExecutor(8) as pool:
        findings.links.extend(pool.map(_probe_link, survey.peers.items()))
    return findings


def _probe_link(peer: tuple[str, str]) -> LinkStatus:
    name, address = peer
    with open_channel(Address.parse(address)) as channel:
        ring = RingStub(channel)

        def round_trip(ping: pb.Ping) -> float:
            started = time.perf_counter()
            if ring.Echo(ping, timeout=_CONNECT_SECONDS).address != address:
                raise LookupError
            return time.perf_counter() - started

        try:
            small = min(round_trip(pb.Ping()) for _ in range(_PINGS))
            large = min(round_trip(_LARGE_PING) for _ in range(2))
        except grpc.RpcError as error:
            is_silent = status_of(error)[0] == grpc.StatusCode.DEADLINE_EXCEEDED
            return LinkStatus(target=name, problem="no answer" if is_silent else "no connection")
        except LookupError:
            return LinkStatus(target=name, problem="another worker answers there")
    size = len(_LARGE_PING.padding)
    return LinkStatus(target=name, seconds=small / 2, speed=size / max(large - small, size / _FASTEST_LINK))
