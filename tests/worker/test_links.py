"""Reversed and relayed links, between real receivers and a real relay with TLS: who gets what, and from whom."""

import asyncio
import threading
from contextlib import ExitStack
from queue import SimpleQueue

import grpc
import numpy as np
import pytest
from layerline.coordinator.clock import Clock
from layerline.coordinator.fleet.fleet import Fleet
from layerline.coordinator.rpc.relay import RelayService
from layerline.coordinator.security.access import Access, SecuritySettings
from layerline.proto import worker_pb2 as pb
from layerline.proto.auth.trust import COORDINATOR_NAME
from layerline.proto.net.addresses import Address
from layerline.proto.net.channels import Tls, listen, renewing_credentials, server_options
from layerline.proto.net.ways import DIRECT, RELAYED, REVERSED, TICKET
from layerline.proto.worker_pb2_grpc import PeerStub, RelayStub
from layerline.worker.session.enrolment import _new_key
from layerline.worker.transport.chunking import PART_BYTES, Outgoing
from layerline.worker.transport.connections import LinkError
from layerline.worker.transport.dialer import Dialer
from layerline.worker.transport.probing import probe_link
from layerline.worker.transport.receiver import Receiver
from layerline.worker.transport.sender import Sender

from support.processes import free_address

ANY_PORT = Address("127.0.0.1", 0)
INDIRECT = pytest.mark.parametrize("way", [REVERSED, RELAYED])


class End:
    """A worker's transport, with no stages."""

    def __init__(self, name, access, control, fleet):
        self.identity, (key, request) = access.keyring.vault.add_worker(name)[0], _new_key()
        authority, self.steps = access.keyring.authority, SimpleQueue()
        tls = Tls(authority.pem, COORDINATOR_NAME, key, authority.certify_worker(request, self.identity))
        self.dialer = Dialer(lambda: tls, lambda: control, lambda: 20)
        self.receiver = Receiver(ANY_PORT, lambda *got: self.steps.put(got), self.dialer, lambda: tls, 20)
        self.receiver.pong = pb.Pong(peer_id=name)
        hello = pb.Hello(name=name, instance=name, peer_id=name, address=str(self.receiver.address))
        self.member = fleet.join(hello, self.identity)
        self.member.send = lambda order: self.on_callback(order.callback)
        self.on_callback = self.receiver.call_back

    def route(self, other, way):
        return self.member.route(other.member, way)


@pytest.fixture
def access(tmp_path):
    return Access(SecuritySettings(secure=True, state_dir=tmp_path), ANY_PORT)


@pytest.fixture
def ends(access):
    loop, fleet, keyring = asyncio.new_event_loop(), Fleet(lambda: None, 20, Clock()), access.keyring

    async def start():
        server = grpc.aio.server(options=server_options())
        RelayService(fleet, access).add_to(server)
        mutual = renewing_credentials(lambda: [keyring.certificates.own()], keyring.authority.pem)
        address = listen(server, ANY_PORT, mutual)
        await server.start()
        return server, address

    threading.Thread(target=loop.run_forever, daemon=True).start()
    server, control = asyncio.run_coroutine_threadsafe(start(), loop).result()
    with ExitStack() as cleanup:
        cleanup.callback(lambda: asyncio.run_coroutine_threadsafe(server.stop(None), loop).result())
        made = [End(name, access, control, fleet) for name in "abc"]
        for end in made:
            cleanup.callback(end.receiver.close)
        yield made


def test_large_steps_cross_every_way_in_their_senders_name_and_a_new_route_is_no_break(ends):
    (a, b, _), changes = ends, []
    hidden = np.arange(PART_BYTES * 3 // 4, dtype=np.float32)
    sender = Sender(a.route(b, DIRECT), a.dialer.connect, changes.append)
    for number, way in enumerate((DIRECT, REVERSED, RELAYED), 1):
        sender.redirect(a.route(b, way))
        sender.send(Outgoing.of(pb.Step(id=number, oldest_in_flight=number), hidden))
        while (got := b.steps.get(timeout=60))[0].number < number:  # what was kept comes again
            pass
        assert (got[1], got[2].tobytes()) == (a.identity, hidden.tobytes())
    sender.close()
    assert changes == []


def test_of_several_addresses_the_one_that_leads_to_the_worker_is_measured(ends):
    a, b, c = ends
    addresses = free_address(), str(c.receiver.address), str(b.receiver.address)
    routes = [pb.Route(worker="b", peer_id="b", way=DIRECT, address=address) for address in addresses]
    link = probe_link(a.dialer.connect, routes)
    assert (link.problem, link.address) == ("", addresses[2])
    assert probe_link(a.dialer.connect, routes[1:2]).problem == "another worker answers there"


@INDIRECT
def test_a_ticket_is_good_only_for_the_worker_that_it_was_sent_to(ends, way):
    (a, b, c), callbacks = ends, SimpleQueue()
    b.on_callback = callbacks.put
    connection, callback = a.dialer.connect(a.route(b, way)), callbacks.get(timeout=60)
    assert callback.identity == a.identity
    with c.dialer.to_worker("", callback.address) if way == REVERSED else c.dialer.to_coordinator() as channel:
        stub = (PeerStub if way == REVERSED else RelayStub)(channel)
        with pytest.raises(grpc.RpcError, match="no link waits for this worker"):
            list(stub.Collect(iter([]), metadata=[(TICKET, callback.ticket)]))
    b.receiver.call_back(callback)
    assert connection.ping().peer_id == "b"
    connection.close()


def test_a_worker_cannot_name_anothers_address_or_reach_a_namesake(ends):
    a, b, c = ends
    assert "has not joined from that address" in probe_link(c.dialer.connect, [a.route(b, REVERSED)]).problem
    namesake = pb.Route(worker="b", identity=c.identity, way=RELAYED)
    assert "not connected" in probe_link(a.dialer.connect, [namesake]).problem


@INDIRECT
def test_a_revoked_worker_loses_its_link_and_gets_no_other(ends, access, way):
    a, b, _ = ends
    connection = a.dialer.connect(a.route(b, way))
    connection.ping()
    access.keyring.vault.revoke({a.identity}, 3600)
    if way == REVERSED:  # the relay does not wait for the receiver to hear of it
        b.receiver.revoked = {a.identity}
    with pytest.raises(LinkError):
        connection.carry(iter([pb.Step(id=1)] * (way == REVERSED)))
    connection.close()
    assert b.steps.empty()
    assert "revoked" in probe_link(a.dialer.connect, [a.route(b, way)]).problem
