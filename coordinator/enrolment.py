"""Answers a worker's first call: the protocol, its policy and, with TLS, its certificate."""

import re
import time

from ..engine.errors import LayerlineError, RequestError, UnavailableError
from ..proto import NEWEST_PROTOCOL, OLDEST_PROTOCOL
from ..proto import coordinator_pb2 as pb
from .cluster import Cluster
from .security.access import Access

_WORKER_NAME = re.compile(r"\w[\w.-]{0,79}")


def enrol(cluster: Cluster, access: Access, control_port: int, request: pb.EnrolRequest, secret: str) -> pb.Enrolment:
    if not _WORKER_NAME.fullmatch(request.name):
        raise RequestError("set a --name of letters, digits, '.', '-' and '_'")
    rule = cluster.policy.rule_for(request.name, dict(request.labels))
    settings = rule.settings()
    settings["overrides"] = [pb.Override(pattern=pattern, device=to) for pattern, to in rule.overrides.items()]
    enrolment = pb.Enrolment(
        control_port=control_port, rule_id=rule.identity(), silence_seconds=cluster.fleet.silence, **settings
    )
    try:
        enrolment.protocol = _agree_on_protocol(request)
        identity = _certify(access, request, secret, enrolment) if access.uses_tls else ""
    except LayerlineError as error:
        cluster.fleet.refuse(request.name, str(error))
        raise
    member = cluster.fleet.by_instance(request.instance)
    enrolment.may_resume = member is not None and member.identity == identity
    return enrolment


def _agree_on_protocol(request: pb.EnrolRequest) -> int:
    protocol = min(request.newest_protocol, NEWEST_PROTOCOL)
    if protocol < max(request.oldest_protocol, OLDEST_PROTOCOL):
        raise UnavailableError(
            f"the worker speaks protocol {request.oldest_protocol} to {request.newest_protocol}, "
            f"and the coordinator {OLDEST_PROTOCOL} to {NEWEST_PROTOCOL}: upgrade the older one"
        )
    return protocol


def _certify(access: Access, request: pb.EnrolRequest, secret: str, enrolment: pb.Enrolment) -> str:
    """Returns the worker's identity."""
    from .security.authority import MAX_SKEW_SECONDS

    authority, vault = access.keyring.authority, access.keyring.vault
    identity, skew = access.check_joiner(secret), request.unix_time - time.time()
    if not abs(skew) <= MAX_SKEW_SECONDS:
        raise UnavailableError(
            f"clock skew: the worker's clock is {abs(skew) / 60:.0f} minutes {'ahead of' if skew > 0 else 'behind'} "
            "the coordinator's, so certificates would be refused: set the clock that is wrong"
        )
    if identity is None:
        identity = vault.add_worker(request.name)
        enrolment.worker_key = vault.current.workers[identity].key
    access.check_worker(identity, request.name)
    enrolment.certificate = authority.certify_worker(request.signing_request, identity)
    enrolment.renew_after_seconds = authority.lifetime / 2
    enrolment.revoked.extend(vault.current.revoked)
    return identity
