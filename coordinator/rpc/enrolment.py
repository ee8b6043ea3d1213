"""Answers a worker's first call: the protocol, its policy and, with TLS, its certificate."""

import re
import time

from ...engine.errors import LayerlineError, RequestError, UnavailableError
from ...proto import PROTOCOL
from ...proto import coordinator_pb2 as pb
from ..cluster import Cluster
from ..config.schema import WorkerRule
from ..security.access import Access

_WORKER_NAME = re.compile(r"\w[\w.-]{0,79}")


def enrol(cluster: Cluster, access: Access, control_port: int, request: pb.EnrolRequest, secret: str) -> pb.Enrolment:
    if not _WORKER_NAME.fullmatch(request.name):
        raise RequestError("set a --name of letters, digits, '.', '-' and '_'")
    enrolment = enrolment_for(cluster.policy.rule_for(request.name, dict(request.labels)))
    enrolment.protocol, enrolment.control_port = PROTOCOL, control_port
    enrolment.silence_seconds, enrolment.is_loopback_only = cluster.fleet.silence, access.listen.is_loopback
    try:
        _check_protocol(request.newest_protocol)
        identity = _certify(access, request, secret, enrolment) if access.uses_tls else ""
    except LayerlineError as error:
        cluster.fleet.refuse(request.name, str(error))
        raise
    member = cluster.fleet.by_instance(request.instance)
    enrolment.may_resume = member is not None and member.identity == identity
    return enrolment


def enrolment_for(rule: WorkerRule) -> pb.Enrolment:
    settings = rule.settings()
    settings["overrides"] = [pb.Override(pattern=pattern, device=to) for pattern, to in rule.overrides.items()]
    return pb.Enrolment(rule_id=rule.identity(), **settings)


def _check_protocol(protocol: int) -> None:
    if protocol != PROTOCOL:
        older = "this worker" if protocol < PROTOCOL else "the coordinator"
        raise UnavailableError(
            f"the worker speaks protocol {protocol}, and the coordinator protocol {PROTOCOL}: "
            f"upgrade Layerline on {older}, so that both run the same release"
        )


def _certify(access: Access, request: pb.EnrolRequest, secret: str, enrolment: pb.Enrolment) -> str:
    """Returns the worker's identity."""
    from ..security.authority import MAX_SKEW_SECONDS

    authority, vault = access.keyring.authority, access.keyring.vault
    identity, skew = access.check_joiner(secret), request.unix_time - time.time()
    if not abs(skew) <= MAX_SKEW_SECONDS:
        raise UnavailableError(
            f"clock skew: the worker's clock is {abs(skew) / 60:.0f} minutes {'ahead of' if skew > 0 else 'behind'} "
            "the coordinator's, so certificates would be refused: set the clock that is wrong"
        )
    if identity is None:
        identity, enrolment.worker_key = vault.add_worker(request.name)
    access.check_worker(identity, request.name)
    enrolment.certificate = authority.certify_worker(request.signing_request, identity)
    enrolment.renew_after_seconds = authority.lifetime / 2
    enrolment.revoked.extend(vault.current.revoked)
    return identity
