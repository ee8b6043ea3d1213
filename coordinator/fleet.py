"""The workers that have joined."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain, count

from ..proto import worker_pb2 as pb

log = logging.getLogger(__name__)

_REMEMBERED_REFUSALS = 64


@dataclass(eq=False)
class Member:
    hello: pb.Hello
    orders: asyncio.Queue[pb.WorkerOrder | None] = field(default_factory=asyncio.Queue)

    @property
    def name(self) -> str:
        return self.hello.name

    def send(self, order: pb.WorkerOrder) -> None:
        self.orders.put_nowait(order)


class Fleet:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self.members: dict[str, Member] = {}
        self.refused: dict[str, str] = {}  # name -> reason
        self._on_change = on_change

    def join(self, hello: pb.Hello) -> Member:
        """Takes the place of a member of the same name, which is most often this worker before a restart."""
        if hello.may_rename:
            names = chain([hello.name], (f"{hello.name}-{number}" for number in count(2)))
            hello.name = next(name for name in names if name not in self.members)
        if replaced := self.members.get(hello.name):
            replaced.orders.put_nowait(None)
        self.members[hello.name] = member = Member(hello)
        self.refused.pop(hello.name, None)
        log.info("Worker %s joined from %s, on %s (%s)", hello.name, hello.address, hello.backend, hello.device)
        self._on_change()
        return member

    def leave(self, member: Member) -> None:
        if self.has(member):
            del self.members[member.name]
            log.info("Worker %s left", member.name)
            self._on_change()

    def refuse(self, name: str, reason: str) -> None:
        log.info("Worker %s stays out: %s", name, reason)
        self.refused = dict([*self.refused.items(), (name, reason)][-_REMEMBERED_REFUSALS:])

    def has(self, member: Member) -> bool:
        return self.members.get(member.name) is member

    def budgets(self) -> dict[str, int]:
        """Workers that draw on the same memory share what was free when the first of them started."""
        hellos = [member.hello for member in self.members.values()]
        sharers = Counter(hello.memory_pool for hello in hellos)
        budgets = {}
        for hello in hellos:
            free = max(other.free_memory for other in hellos if other.memory_pool == hello.memory_pool)
            share = free // sharers[hello.memory_pool]
            budgets[hello.name] = min(hello.memory_limit, free) if hello.memory_limit else share
        return budgets
