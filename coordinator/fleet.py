"""The workers that have joined, and what is known of them."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain, count

from ..proto import worker_pb2 as pb
from ..proto.coordinator_pb2 import LinkStatus
from .planning.supply import Link, Node, Speed, Supply, worker_nodes

log = logging.getLogger(__name__)

_REMEMBERED_REFUSALS = 64


@dataclass(eq=False)
class Member:
    hello: pb.Hello
    name: str  # the hello's, or that with a number
    orders: asyncio.Queue[pb.WorkerOrder | None] = field(default_factory=asyncio.Queue)
    speeds: dict[str, list[Speed]] = field(default_factory=dict)  # by model key, then by slot
    problems: dict[str, str] = field(default_factory=dict)  # by model key: why it cannot run that model
    links: dict["Member", LinkStatus] = field(default_factory=dict)  # to others
    awaited: dict[int, asyncio.Future[pb.Findings]] = field(default_factory=dict)  # by survey id

    def send(self, order: pb.WorkerOrder) -> None:
        self.orders.put_nowait(order)

    def dismiss(self) -> None:
        """Ends its session. Unless it has been replaced, it enrols again."""
        self.orders.put_nowait(None)

    def nominal_speeds(self) -> list[Speed]:
        return [Speed(device.nominal_speed, device.nominal_speed) for device in self.hello.devices]


class Fleet:
    def __init__(self, on_change: Callable[[], None]) -> None:
        self.members: dict[str, Member] = {}
        self.refused: dict[str, str] = {}  # name -> reason
        self._on_change = on_change

    def join(self, hello: pb.Hello) -> Member:
        """Takes the place of a member of the same name, which is most often this worker before a restart."""
        names = chain([hello.name], (f"{hello.name}-{number}" for number in count(2)))
        name = next(name for name in names if name not in self.members or not hello.may_rename)
        if replaced := self.members.get(name):
            self._forget(replaced)
            replaced.dismiss()
        self.members[name] = member = Member(hello, name)
        self.refused.pop(name, None)
        devices = ", ".join(f"{device.backend} ({device.name})" for device in hello.devices)
        log.info("Worker %s joined from %s, with %s", name, hello.address, devices)
        self._on_change()
        return member

    def leave(self, member: Member) -> None:
        if self.has(member):
            self._forget(member)
            log.info("Worker %s left", member.name)
            self._on_change()

    def refuse(self, name: str, reason: str) -> None:
        if self.refused.get(name) != reason:
            log.info("Worker %s stays out: %s", name, reason)
        self.refused = dict([*self.refused.items(), (name, reason)][-_REMEMBERED_REFUSALS:])

    def has(self, member: Member) -> bool:
        return self.members.get(member.name) is member

    def in_order(self) -> list[Member]:
        """By name, with worker-2 before worker-10."""
        return sorted(self.members.values(), key=lambda member: (len(member.name), member.name))

    def supply(self, model: str, measured: bool) -> Supply:
        """The members that can take layers of a model: if `measured`, only those whose survey is complete."""
        members: list[Member] = []
        for member in self.members.values():  # by age, so that an unmeasured link rules out only its newer end
            is_linked = all(other in member.links and member in other.links for other in members)
            if not measured or (model in member.speeds and is_linked):
                members.append(member)
        nodes = []
        for member in filter(members.__contains__, self.in_order()):
            hello = member.hello
            devices = self.devices(member, member.speeds.get(model) or member.nominal_speeds())
            overrides = tuple((entry.pattern, entry.device) for entry in hello.overrides)
            nodes += worker_nodes(devices, hello.gpu_layers if hello.HasField("gpu_layers") else None, overrides)
        links = {
            (member.name, other.name): None if link.problem else Link(link.seconds, link.speed)
            for member in members
            for other, link in member.links.items()
        }
        return Supply(tuple(nodes), links)

    def devices(self, member: Member, speeds: list[Speed]) -> list[Node]:
        """Devices that draw on the same memory share it, unless they have limits of their own."""
        neighbours = (other for other in self.members.values() if other.hello.machine == member.hello.machine)
        nearby = [device for other in neighbours for device in other.hello.devices]
        sharers = Counter(device.memory_pool for device in nearby)
        nodes = []
        for slot, (device, speed) in enumerate(zip(member.hello.devices, speeds, strict=True)):
            free = max(other.free_memory for other in nearby if other.memory_pool == device.memory_pool)
            share = min(device.memory_limit or free // sharers[device.memory_pool], device.free_memory)
            nodes.append(Node(member.name, slot, device.backend, device.name, share, speed, device.max_rows))
        return nodes

    def _forget(self, member: Member) -> None:
        del self.members[member.name]
        for other in self.members.values():
            other.links.pop(member, None)
        for future in member.awaited.values():
            if not future.done():
                future.set_result(pb.Findings(problem="it left"))
