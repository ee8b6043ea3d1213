"""The fleet: which workers are members, and what they have to offer."""

import logging
import math
import socket
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, count

from ...engine.backends.device import HOST_POOL
from ...engine.backends.names import members
from ...proto import worker_pb2 as pb
from ..clock import Clock
from ..planning.supply import Link, Node, Speed, Supply, measured_links, worker_nodes
from .member import TRAINING_CPU, Member, OrderQueue

log = logging.getLogger(__name__)

_REMEMBERED_REFUSALS = 64
_FLAPS = 3  # a worker that is lost so often
_FLAP_SECONDS = 120.0  # within this time is used only where nothing else will do
_RETURN_SECONDS = 5.0  # for the workers of an earlier run of the coordinator, once the first is back


class Fleet:
    def __init__(self, on_change: Callable[[], None], silence: float, clock: Clock) -> None:
        self.clock = clock
        self.silence = silence  # seconds after which a connection counts as broken
        self.members: dict[str, Member] = {}
        self.refused: dict[str, str] = {}  # name -> reason
        self.drained: set[str] = set()
        self.returns_end_at = 0.0
        self.own_memory: Callable[[], Counter[str]] = Counter  # that the coordinator takes on its machine, by pool
        self._on_change, self._joins = on_change, count(1)
        self._losses: dict[str, deque[float]] = {}  # for every name that has joined
        self._flapping: set[Member] = set()
        self._last_tick, self._woke_at = clock.wall(), -math.inf

    def join(self, hello: pb.Hello, identity: str) -> Member:
        """Takes the place of a member of the same name, if that is away or is this very worker."""
        names = chain([hello.name], (f"{hello.name}-{number}" for number in count(2)))
        earlier = self.by_instance(hello.instance)
        name = earlier.name if earlier else next(name for name in names if not self._is_taken(name))
        if replaced := self.members.get(name):
            self._forget(replaced)
        self.members[name] = member = Member(
            hello, name, identity, next(self._joins), keeps_stages=bool(hello.holdings)
        )
        member.connect(self.clock.now())
        if name not in self._losses:
            self._losses[name] = deque(maxlen=_FLAPS)
            if hello.is_returning:
                self.returns_end_at = self.returns_end_at or self.clock.now() + _RETURN_SECONDS
            if hello.is_drained:
                self.drained.add(name)
        member.send(pb.WorkerOrder(drained=name in self.drained))
        self.refused.pop(name, None)
        devices = ", ".join(f"{device.backend} ({device.name})" for device in hello.devices)
        log.info("Worker %s joined from %s, with %s", name, hello.address, devices)
        self._on_change()
        return member

    def resume(self, member: Member, hello: pb.Hello) -> None:
        member.move(hello)
        member.connect(self.clock.now())
        self.members[member.name] = self.members.pop(member.name)  # the newest: it has no links to those who came since
        log.info("Worker %s is back, at %s", member.name, hello.address)
        self._on_change()

    def lose(self, member: Member, session: OrderQueue) -> None:
        """A worker whose connection closes while it is being heard has died. One that falls silent may be back."""
        if member.session is not session:
            return
        if not self._has_slept():
            self._losses[member.name].append(self.clock.now())
        is_silent = self.clock.now() - member.last_heard > self.silence / 2 or self._has_slept()
        if is_silent:
            member.disconnect()
            log.info("Worker %s has fallen silent", member.name)
            self._on_change()
        else:
            member.has_died = not member.is_leaving
            self.dismiss(member)

    def dismiss(self, member: Member) -> None:
        """Ends its membership. If it can, it enrols again."""
        if self.has(member):
            was_away = member.is_away
            self._forget(member)
            if member.has_died:
                log.info("Worker %s is lost: it was killed or crashed, or its connection was cut", member.name)
            else:
                log.info("Worker %s %s", member.name, "is given up, after a long silence" if was_away else "left")
            self._on_change()

    def set_drained(self, name: str, is_drained: bool) -> None:
        self.drained = self.drained | {name} if is_drained else self.drained - {name}
        if member := self.members.get(name):
            member.send(pb.WorkerOrder(drained=is_drained))
        log.info("Worker %s is %s", name, "to be drained" if is_drained else "no longer drained")
        self._on_change()

    def tick(self, longest_absence: float) -> None:
        if self.clock.wall() - self._last_tick > self.silence / 2:
            self._woke_at = self.clock.wall()
        self._last_tick = self.clock.wall()
        for member in list(self.members.values()):
            member.confirm()
            if member.is_away and self.clock.now() - member.last_heard > longest_absence:
                self.dismiss(member)
        earlier, self._flapping = self._flapping, set(filter(self.is_flapping, self.members.values()))
        if any(map(self.has, earlier - self._flapping)):
            self._on_change()

    def reserve_for_training(self, sizes: Mapping[tuple[str, int], int]) -> None:
        """By worker and device, in place of what was reserved."""
        for name, member in self.members.items():
            member.training_bytes = {device: size for (worker, device), size in sizes.items() if worker == name}

    def rival(self, hello: pb.Hello) -> Member | None:
        """Another worker, which is connected under the name that this one insists on."""
        is_free = hello.may_rename or self.by_instance(hello.instance) or not self._is_taken(hello.name)
        return None if is_free else self.members[hello.name]

    def by_instance(self, instance: str) -> Member | None:
        return next((m for m in self.members.values() if m.hello.instance == instance), None)

    def present(self) -> list[Member]:
        return [member for member in self.members.values() if not member.is_away]

    def is_draining(self, member: Member) -> bool:
        return member.is_leaving or member.name in self.drained

    def is_flapping(self, member: Member) -> bool:
        losses = self._losses[member.name]
        return len(losses) == _FLAPS and self.clock.now() - losses[0] < _FLAP_SECONDS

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
        for member in self.present():  # by age, so that an unmeasured link rules out only its newer end
            is_linked = all(other in member.links and member in other.links for other in members)
            if not self.is_draining(member) and (not measured or (model in member.speeds and is_linked)):
                members.append(member)
        nodes = []
        for member in filter(members.__contains__, self.in_order()):
            hello = member.hello
            devices = self.devices(member, member.speeds.get(model) or member.nominal_speeds())
            if declined := member.declined.get(model):
                devices = [replace(device, declined=declined) for device in devices]
            overrides = tuple((entry.pattern, entry.device) for entry in hello.overrides)
            nodes += worker_nodes(devices, hello.gpu_layers if hello.HasField("gpu_layers") else None, overrides)
        timings = {
            (member.name, other.name): None if link.problem else (Link(link.seconds, link.speed), link.way)
            for member in members
            for other, link in member.links.items()
            if other in members
        }
        return Supply(tuple(nodes), measured_links(timings))

    def devices(self, member: Member, speeds: list[Speed], for_training: bool = False) -> list[Node]:
        """Devices that draw on the same memory share it, unless they have limits of their own.

        What a training job has taken is left out, except for that job itself.
        """
        neighbours = [other for other in self.members.values() if other.hello.machine == member.hello.machine]
        nearby = [device for other in neighbours for device in other.hello.devices]
        sharers = Counter(device.memory_pool for other in neighbours for device in _sharers(other.hello))
        is_here = member.hello.machine.rpartition(" ")[0] == socket.gethostname()
        taken = self.own_memory() if is_here else Counter[str]()
        training = 0 if for_training else sum(other.training_bytes.get(TRAINING_CPU, 0) for other in neighbours)
        taken[HOST_POOL] += training
        gpus = max(1, sum(device.memory_pool != HOST_POOL for device in nearby))
        host_memory = max(0, member.hello.host_memory - training) // gpus
        nodes, claimed = [], Counter[str]()
        for device_index, (device, speed) in enumerate(zip(member.hello.devices, speeds, strict=True)):
            pool = device.memory_pool
            free = max(0, max(other.free_memory for other in nearby if other.memory_pool == pool) - taken[pool])
            is_behind = device_index == len(_sharers(member.hello))
            room = (device.memory_limit or free // sharers[pool]) - claimed[pool] * is_behind
            claimed[pool] += (share := min(room, device.free_memory, free))
            share = share if for_training else max(0, share - member.training_bytes.get(device_index, 0))
            node = Node(member.name, device_index, device.backend, device.name, share, speed, device.max_rows)
            gpu = f"{member.hello.machine} {pool}"
            nodes.append(node if pool == HOST_POOL else replace(node, host_memory=host_memory, gpu=gpu))
        return nodes

    def _is_taken(self, name: str) -> bool:
        return name in self.members and not self.members[name].is_away

    def _has_slept(self) -> bool:
        """Then it is the workers that heard silence, and hung up."""
        return (
            self.clock.wall() - self._last_tick > self.silence / 2 or self.clock.wall() - self._woke_at < self.silence
        )

    def _forget(self, member: Member) -> None:
        del self.members[member.name]
        member.disconnect()
        for other in self.members.values():
            other.links.pop(member, None)


def _sharers(hello: pb.Hello) -> Sequence[pb.DeviceOffer]:
    """The devices that get an equal share of their pool. A CPU behind an integrated GPU gets only what that leaves."""
    *gpus, last = hello.devices or [pb.DeviceOffer()]
    is_behind = last.memory_pool == HOST_POOL and any(gpu.memory_pool == HOST_POOL for gpu in gpus)
    is_divided = hello.HasField("gpu_layers") or hello.overrides
    return gpus if is_behind and last.backend in members("cpu") and not is_divided else hello.devices
