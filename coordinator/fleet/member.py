"""One worker that has joined. It stays a member through a broken connection, and gets its orders when it is back."""

import asyncio
from dataclasses import dataclass, field

from ...proto import worker_pb2 as pb
from ...proto.coordinator_pb2 import LinkStatus
from ...proto.net.ledger import Ledger
from ...proto.net.ways import DIRECT, RELAYED, REVERSED
from ..planning.supply import Speed

TRAINING_CPU = -1  # the device index of a CPU that trains, and is not among its worker's devices

OrderQueue = asyncio.Queue[pb.WorkerOrder | None]  # of one session, which None ends


@dataclass(eq=False)
class Member:
    hello: pb.Hello
    name: str  # the hello's, or that with a number
    identity: str = ""  # in its certificate
    number: int = 0  # counts the fleet's joins: a worker that has enrolled again is another member
    speeds: dict[str, list[Speed]] = field(default_factory=dict)  # by model key, then by device
    stored: dict[str, set[int]] = field(default_factory=dict)  # by model key: layers that it need not fetch
    declined: dict[str, tuple[int, ...]] = field(default_factory=dict)  # likewise: those that it cannot hold
    problems: dict[str, str] = field(default_factory=dict)  # by model key: why it cannot run that model
    links: dict["Member", LinkStatus] = field(default_factory=dict)  # to others
    doubted: set["Member"] = field(default_factory=set)  # the links to these are to be looked for afresh
    training_bytes: dict[int, int] = field(default_factory=dict)  # by device: what a training job has taken
    session: OrderQueue | None = None
    last_heard: float = 0.0
    is_leaving: bool = False  # it has been told to stop, and waits to be drained
    has_died: bool = False
    keeps_stages: bool = False  # that no plan uses
    _ledger: Ledger[pb.WorkerOrder] = field(default_factory=Ledger)
    _confirmed: int = 0

    @property
    def is_away(self) -> bool:
        return self.session is None

    @property
    def addresses(self) -> list[str]:
        return [self.hello.address, *self.hello.other_addresses]

    def move(self, hello: pb.Hello) -> None:
        """Takes the addresses of a session that resumes. With new ones, it may be on another network."""
        if [hello.address, *hello.other_addresses] != self.addresses:
            self.hello.address, self.hello.other_addresses[:] = hello.address, hello.other_addresses
            for peer in self.links:
                self.doubted.add(peer)
                peer.doubted.add(self)

    def connect(self, now: float) -> None:
        self.disconnect()
        self.session, self.last_heard = OrderQueue(), now
        for order in self._ledger.unconfirmed:
            self.session.put_nowait(order)

    def disconnect(self) -> None:
        if self.session:
            self.session.put_nowait(None)
        self.session = None

    def send(self, order: pb.WorkerOrder) -> None:
        self._ledger.stamp(order)
        if self.session:
            self.session.put_nowait(order)

    def hear(self, event: pb.WorkerEvent, now: float) -> bool:
        """Whether the event is new."""
        self.last_heard = now
        return self._ledger.is_new(event)

    def confirm(self) -> None:
        """Lets the worker forget the events that have arrived."""
        if self.session and self._confirmed != self._ledger.received:
            self._confirmed = self._ledger.received
            self.session.put_nowait(pb.WorkerOrder(received=self._confirmed))

    def nominal_speeds(self) -> list[Speed]:
        return [Speed(device.nominal_speed, device.nominal_speed) for device in self.hello.devices]

    def route(self, peer: "Member", way: str, address: str = "") -> pb.Route:
        """An address that the dialled end no longer has gives way to its first."""
        known = {DIRECT: peer.addresses, REVERSED: self.addresses, RELAYED: [""]}[way]
        address = address if address in known else known[0]
        return pb.Route(worker=peer.name, identity=peer.identity, peer_id=peer.hello.peer_id, way=way, address=address)

    def route_to(self, peer: "Member") -> pb.Route:
        """The one that was last found to work, or else the plainest."""
        link = self.links.get(peer, LinkStatus())
        return self.route(peer, link.way or DIRECT, link.address)

    def cannot_reach(self, peer: "Member", why: str) -> LinkStatus:
        route = self.route_to(peer)
        where = {DIRECT: f"at {route.address}", REVERSED: f"by a call to {route.address}"}
        problem = (
            f"{self.name} cannot reach {peer.name} {where.get(route.way, 'through the coordinator')} ({why}): "
            "if that lasts, run `layerline doctor` on both"
        )
        return LinkStatus(source=self.name, target=peer.name, problem=problem, way=route.way, address=route.address)
