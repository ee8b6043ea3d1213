"""Which ways are tried for a link, when they are tried again, and what placement is told."""

import pytest
from layerline.coordinator.clock import Clock
from layerline.coordinator.fleet.fleet import Fleet
from layerline.coordinator.fleet.profiling import Profiler
from layerline.proto import worker_pb2 as pb
from layerline.proto.coordinator_pb2 import LinkStatus

SECONDS = {"direct": 0.001, "reversed": 0.002, "relayed": 0.03}


class Network:
    """Two workers, each with two addresses."""

    def __init__(self, open_addresses):
        self.now, self.open, self.tried = 0.0, set(open_addresses), []
        self.fleet = Fleet(lambda: None, 5, Clock(lambda: self.now, lambda: self.now))
        self.profiler = Profiler(self.fleet)
        offer = pb.DeviceOffer(backend="cpu", memory_pool="host", nominal_speed=1)
        for name in "ab":
            addresses = {"address": f"{name}-vpn", "other_addresses": [f"{name}-lan"]}
            self.fleet.join(pb.Hello(name=name, instance=name, machine=name, devices=[offer], **addresses), name)
        self.a, self.b = self.fleet.members.values()
        self.profiler.ask_for_round()
        self.wait(0)

    def wait(self, seconds):
        """Returns whether a new plan is called for."""
        self.now += seconds
        while not (needs_plan := self.profiler.advance(lambda member: {}, self.now)) and self.profiler.pending:
            for member in self.a, self.b:
                while not member.session.empty():
                    if (survey := member.session.get_nowait().survey).peers:
                        links = [self._probe(member, peer.routes) for peer in survey.peers.values()]
                        self.profiler.take(member, pb.Findings(id=survey.id, links=links))
        return needs_plan

    def _probe(self, member, routes):
        self.tried += [route.way for route in routes[:1] if member is self.a]
        for route in routes:
            if (route.address or "relay") in self.open:
                return LinkStatus(target=route.worker, address=route.address, seconds=SECONDS[route.way], speed=1e8)
        return LinkStatus(target=routes[0].worker, problem="no answer")


@pytest.mark.parametrize(
    ("open_addresses", "tried", "address"),
    [
        (["a-lan", "b-lan", "relay"], ["direct"], "b-lan"),
        (["a-lan", "relay"], ["direct", "reversed"], "a-lan"),
        (["relay"], ["direct", "relayed"], ""),
    ],
)
def test_the_best_way_that_works_is_used_and_placement_gets_its_cost(open_addresses, tried, address):
    network = Network(open_addresses)
    route = network.a.route_to(network.b)
    assert (network.tried, route.way, route.address, route.identity) == (tried, tried[-1], address, "b")
    assert network.fleet.supply("", measured=False).links["a", "b"].seconds == SECONDS[tried[-1]]


def test_with_no_way_a_link_is_blocked_until_one_opens():
    network = Network([])
    assert network.fleet.supply("", measured=False).links["a", "b"] is None
    assert "a cannot reach b at b-vpn (no answer, and no relay either)" in network.a.links[network.b].problem
    network.open = {"relay"}
    assert network.wait(5)
    assert network.a.route_to(network.b).way == "relayed"


def test_a_relayed_link_is_tried_ever_more_seldom_and_becomes_direct_when_it_can():
    network = Network(["relay"])
    network.tried.clear()
    assert not any(network.wait(5) for _ in range(100))
    assert network.tried == ["direct"] * 3  # after one, three and seven minutes
    network.open |= {"b-lan"}
    assert network.wait(600)
    assert [network.a.route_to(network.b).way, network.b.route_to(network.a).way] == ["direct", "reversed"]


def test_the_links_of_a_worker_that_comes_back_elsewhere_are_found_afresh():
    network = Network(["a-lan", "b-lan", "relay"])
    network.fleet.resume(network.b, pb.Hello(address="b-hotel"))
    assert network.a.route_to(network.b).address == "b-hotel"
    assert network.wait(5)
    assert network.a.route_to(network.b).way == "reversed"
