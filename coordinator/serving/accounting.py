"""Accounting: who is asking, which requests run, and the count and the log line of each when it ends."""

import json
import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, NonNegativeInt

from ...engine.errors import CancelledByAdminError, LayerlineError, OverloadedError, RequestError
from .served import ServedSequence
from .tickets import Ticket
from .usage import KeyUsage, UsageStore

log = logging.getLogger(__name__)

NO_KEY = "(none)"


class KeyLimits(BaseModel, frozen=True):
    models: tuple[str, ...] = ()  # the only models and adapters that it may use; none stands for all
    max_requests: NonNegativeInt = 0  # at once; 0 for no limit
    sees_usage: bool = False  # of every key


class Accounting:
    def __init__(self, usage_file: Path | None = None) -> None:
        self.tickets: dict[str, Ticket] = {}  # by id, the oldest first
        self.usage = UsageStore(usage_file)

    def cancel(self, request_id: str) -> Ticket:
        if request_id not in self.tickets:
            raise RequestError(
                f"no request {request_id[:80]!r} is running: it may have ended; see `layerline requests`"
            )
        (ticket := self.tickets[request_id]).cancel()
        return ticket


@dataclass(frozen=True)
class Caller:
    accounting: Accounting
    name: str = NO_KEY
    identity: str = NO_KEY  # outlasts a restart, and never passes to another key of the same name
    limits: KeyLimits = KeyLimits()  # noqa: RUF009  (it is frozen)
    is_admin: bool = False

    @property
    def tenant(self) -> str:
        """Requests share a cache only within a tenant. It is empty with no valid key."""
        return "" if self.identity == NO_KEY else self.identity

    @property
    def sees_usage(self) -> bool:
        return self.is_admin or self.limits.sees_usage

    @property
    def tickets(self) -> list[Ticket]:
        return [ticket for ticket in self.accounting.tickets.values() if ticket.identity == self.identity]

    @contextmanager
    def request(self, model: str, release: Callable[[ServedSequence], None]) -> Iterator[Ticket]:
        ticket, tickets, usage = Ticket(self.name, self.identity, model, release), self.accounting.tickets, KeyUsage()
        try:
            if (most := self.limits.max_requests) and len(self.tickets) >= most:
                raise OverloadedError(f"the key {self.name} is at its limit of requests at once, {most}: wait for one")
            tickets[ticket.id] = ticket
            yield ticket
        except CancelledByAdminError:
            ticket.outcome = "cancelled_by_admin"
            raise
        except LayerlineError:
            ticket.outcome = "error" if ticket.is_admitted else "refused"
            raise
        finally:
            tickets.pop(ticket.id, None)
            usage.requests, usage.last_used = int(ticket.is_admitted), time.time()
            usage.prompt_tokens, usage.generated_tokens = ticket.prompt_tokens, ticket.generated_tokens
            self.accounting.usage.add(self.identity, usage)
            _log_end(ticket, usage)


def _log_end(ticket: Ticket, usage: KeyUsage) -> None:
    """Not even an error's message is logged, since that may quote the request."""
    log.info(
        "Request id=%s key=%s model=%s prompt_tokens=%d generated_tokens=%d seconds=%.3f outcome=%s",
        *(ticket.id, ticket.key, json.dumps(ticket.model, ensure_ascii=False)),
        *(usage.prompt_tokens, usage.generated_tokens, ticket.seconds, ticket.outcome),
    )
