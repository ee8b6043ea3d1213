"""One worker that has joined. It stays a member through a broken connection, and gets its orders when it is back."""

import asyncio
from dataclasses import dataclass, field

from ...proto import worker_pb2 as pb
from ...proto.coordinator_pb2 import LinkStatus
from ...proto.net.ledger import Ledger
from ..planning.supply import Speed

OrderQueue = asyncio.Queue[pb.WorkerOrder | None]  # of one session, which None ends


@dataclass(eq=False)
class Member:
    hello: pb.Hello
    name: str  # the hello's, or that with a number
    identity: str = ""  # in its certificate
    number: int = 0  # counts the fleet's joins: a worker that has enrolled again is another member
    speeds: dict[str, list[Speed]] = field(default_factory=dict)  # by model key, then by device
    stored: dict[str, set[int]] = field(default_factory=dict)  # by model key: layers that it need not fetch
    problems: dict[str, str] = field(default_factory=dict)  # by model key: why it cannot run that model
    links: dict["Member", LinkStatus] = field(default_factory=dict)  # to others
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

    def cannot_reach(self, peer: "Member", why: str) -> LinkStatus:
        problem = (
            f"{self.name} at {self.hello.address} cannot reach {peer.name} at {peer.hello.address} "
            f"({why}): open that port, or set --listen and --advertise on {peer.name}"
        )
        return LinkStatus(source=self.name, target=peer.name, problem=problem)
