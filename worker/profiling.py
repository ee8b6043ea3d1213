"""Takes the measurements that the coordinator asks for: this worker's speed, its weights and its links."""

import logging
from concurrent.futures import ThreadPoolExecutor

from ..engine.errors import LayerlineError, internal_problem
from ..engine.progress import no_progress
from ..engine.runtime.offload import OffloadingBackend
from ..engine.runtime.speed import measure_speed
from ..proto import worker_pb2 as pb
from .services import Services
from .transport.probing import probe_link
from .transport.wire import family_of

log = logging.getLogger(__name__)

_LINKS_AT_ONCE = 8


def take_survey(survey: pb.Survey, services: Services, holds_stages: bool = False) -> pb.Findings:
    findings, peers = pb.Findings(id=survey.id), survey.peers
    try:
        if survey.HasField("model"):
            _survey_model(survey, services, holds_stages, findings)
        with ThreadPoolExecutor(_LINKS_AT_ONCE) as pool:
            findings.links.extend(pool.map(lambda name: probe_link(services.connect, peers[name].routes), peers))
    except LayerlineError as error:
        findings.problem = str(error)
    except Exception as error:  # the coordinator waits for an answer
        log.exception("A measurement failed")
        findings.problem = internal_problem(error)
    return findings


def _survey_model(survey: pb.Survey, services: Services, holds_stages: bool, findings: pb.Findings) -> None:
    model, devices = survey.model, services.devices
    family = family_of(model)
    layers = [family.stage_tensors(range(index, index + 1)) for index in range(family.layers)]
    declined = devices.tab.declined(family) if devices.tab else []
    findings.declined_layers.extend(declined)
    if survey.fetch_layers:
        wanted = (tensor for index, tensors in enumerate(layers) if index in survey.fetch_layers for tensor in tensors)
        source = services.weights.source_for(model, list(dict.fromkeys(wanted)), no_progress)
        if devices.tab:
            devices.tab.store(family, survey.fetch_layers, source)
    else:
        if model.file_identity not in devices.speeds and holds_stages and devices.speeds:
            # There may be no room to measure in, and their steps would spoil the timing. Another model's speed is near.
            devices.speeds[model.file_identity] = next(iter(devices.speeds.values()))
        elif model.file_identity not in devices.speeds:
            devices.speeds[model.file_identity] = [
                measure_speed(
                    OffloadingBackend(backend, devices.open_cpu),
                    family,
                    devices.memory(index),
                    has_host=devices.has_host and backend is not devices.backends[-1],
                    layers=[index for index in range(family.layers) if index not in declined],
                )
                for index, backend in enumerate(devices.backends)
            ]
        for speed in devices.speeds[model.file_identity]:
            findings.speeds.add(**speed._asdict())
    if not devices.tab:  # what its proxy has here is no nearer to a tab
        stored = services.weights.stored(model, [tensor for tensors in layers for tensor in tensors])
        findings.stored_layers.extend(index for index, tensors in enumerate(layers) if stored.issuperset(tensors))
