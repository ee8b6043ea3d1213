"""Takes the measurements that the coordinator asks for: this worker's speed, its weights and its links."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor

import grpc

from ..engine.errors import LayerlineError, internal_problem
from ..engine.progress import no_progress
from ..engine.runtime.offload import OffloadingBackend
from ..engine.runtime.speed import measure_speed
from ..proto import worker_pb2 as pb
from ..proto.coordinator_pb2 import LinkStatus
from ..proto.net.addresses import Address, resolved
from ..proto.net.channels import status_of
from ..proto.worker_pb2_grpc import PeerStub
from .services import Services
from .transport.wire import family_of

log = logging.getLogger(__name__)

_CONNECT_SECONDS = 3.0
_PINGS = 5
_LARGE_PING = pb.Ping(padding=bytes(256 << 10))
_FASTEST_LINK = 10e9


def take_survey(survey: pb.Survey, services: Services) -> pb.Findings:
    findings, peers = pb.Findings(id=survey.id), survey.peers
    try:
        if survey.HasField("model"):
            _survey_model(survey, services, findings)
        with ThreadPoolExecutor(8) as pool:
            findings.links.extend(
                pool.map(lambda name: probe_link(services.dial("", peers[name]), name, peers[name]), peers)
            )
    except LayerlineError as error:
        findings.problem = str(error)
    except Exception as error:  # the coordinator waits for an answer
        log.exception("A measurement failed")
        findings.problem = internal_problem(error)
    return findings


def _survey_model(survey: pb.Survey, services: Services, findings: pb.Findings) -> None:
    model, devices = survey.model, services.devices
    family = family_of(model)
    layers = [family.stage_tensors(range(index, index + 1)) for index in range(family.layers)]
    if survey.fetch_layers:
        wanted = (tensor for index, tensors in enumerate(layers) if index in survey.fetch_layers for tensor in tensors)
        services.weights.source_for(model, list(dict.fromkeys(wanted)), no_progress)
    else:
        if model.file_identity not in devices.speeds:  # kept, since by the next time the memory may hold layers
            devices.speeds[model.file_identity] = [
                measure_speed(OffloadingBackend(backend, devices.open_cpu), family, devices.memory(device_index))
                for device_index, backend in enumerate(devices.backends)
            ]
        for single, batched in devices.speeds[model.file_identity]:
            findings.speeds.add(single=single, batched=batched)
    stored = services.weights.stored(model, [tensor for tensors in layers for tensor in tensors])
    findings.stored_layers.extend(index for index, tensors in enumerate(layers) if stored.issuperset(tensors))


def probe_link(channel: grpc.Channel, name: str, address: str) -> LinkStatus:
    """Closes the channel."""
    with channel:
        peer = PeerStub(channel)

        def round_trip(ping: pb.Ping) -> float:
            started = time.perf_counter()
            if peer.Echo(ping, timeout=_CONNECT_SECONDS).address != address:
                raise LookupError
            return time.perf_counter() - started

        try:
            small = min(round_trip(pb.Ping()) for _ in range(_PINGS))
            large = min(round_trip(_LARGE_PING) for _ in range(2))
        except grpc.RpcError as error:
            is_silent = status_of(error)[0] == grpc.StatusCode.DEADLINE_EXCEEDED
            if not resolved(Address.parse(address)):
                return LinkStatus(target=name, problem="its host is unknown")
            return LinkStatus(target=name, problem="no answer" if is_silent else "no connection")
        except LookupError:
            return LinkStatus(target=name, problem="another worker answers there")
    size = len(_LARGE_PING.padding)
    return LinkStatus(target=name, seconds=small / 2, speed=size / max(large - small, size / _FASTEST_LINK))
