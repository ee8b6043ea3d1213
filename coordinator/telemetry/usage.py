"""Describes the keys and the running requests, as far as the one who asks may see them."""

from ...proto import coordinator_pb2 as pb
from ..security.access import Access
from ..serving.accounting import NO_KEY, Caller
from ..serving.tickets import Ticket


def key_statuses(access: Access, viewer: Caller | None = None) -> list[pb.KeyStatus]:
    """Without a `viewer`, all of them."""
    if viewer and not viewer.sees_usage:
        return [_key_status(viewer)]
    statuses = map(_key_status, access.callers())
    return [
        one for one in statuses if one.name != NO_KEY or one.last_used or one.active_requests or not access.has_keys
    ]


def request_statuses(access: Access, viewer: Caller | None = None) -> list[pb.RequestStatus]:
    tickets = viewer.tickets if viewer and not viewer.sees_usage else access.accounting.tickets.values()
    return [request_status(ticket) for ticket in tickets if not ticket.is_cancelled]


def request_status(ticket: Ticket) -> pb.RequestStatus:
    prompt_tokens = ticket.prompt_tokens
    return pb.RequestStatus(
        id=ticket.id,
        key=ticket.key,
        model=ticket.model,
        state="running" if prompt_tokens else "queued",
        seconds=ticket.seconds,
        prompt_tokens=prompt_tokens,
        generated_tokens=ticket.generated_tokens,
    )


def _key_status(caller: Caller) -> pb.KeyStatus:
    usage, active = caller.accounting.usage.of(caller.identity), len(caller.tickets)
    return pb.KeyStatus(
        name=caller.name,
        requests=usage.requests,
        prompt_tokens=usage.prompt_tokens,
        generated_tokens=usage.generated_tokens,
        last_used=usage.last_used or None,
        active_requests=active,
        models=caller.limits.models,
        max_requests=caller.limits.max_requests,
        sees_usage=caller.sees_usage,
    )
