import random
from collections import deque

import pytest
from layerline.coordinator.config.schema import ModelPolicy
from layerline.coordinator.planning.demand import Demand
from layerline.coordinator.planning.placement import place
from layerline.coordinator.planning.replanning import Past, gentlest, layouts_of, loading_seconds
from layerline.coordinator.planning.supply import Link, Node, Speed, Supply
from layerline.engine.loaded_model import LoadedModel
from layerline.proto.net.ledger import Ledger
from layerline.proto.worker_pb2 import WorkerEvent, WorkerOrder

POLICY = ModelPolicy(source="m", context=1024)


@pytest.fixture(scope="module")
def demand(tiny_model):
    return Demand(LoadedModel(tiny_model).family)


def supply(memory=2_200_000, **speeds):
    return Supply(tuple(Node(name, 0, "cpu", "", memory, Speed(speed, speed), 64) for name, speed in speeds.items()))


def thirds(demand):
    stages = [{"worker": name, "layers": layers} for name, layers in zip("abc", ("0-1", "2-3", "4-5"), strict=True)]
    return place(demand, ModelPolicy(source="m", context=1024, stages=stages), supply(a=1e6, b=1e6, c=1e6))


def after(demand, fleet, **stored):
    old = thirds(demand)
    past = Past(layouts_of(old), {"a": {0, 1}, "c": {4, 5}, **stored}, old)
    best = place(demand, POLICY, fleet)
    return gentlest(demand, POLICY, fleet, past, best, 1024, 0.25), best, past


def test_the_spare_that_has_the_layers_takes_the_lost_place_and_nobody_else_moves(demand):
    fleet = supply(c=2e6, fast=2e6, stocked=1e6, a=1e6)
    plan, best, past = after(demand, fleet, stocked={2, 3})
    assert layouts_of(plan) == [[("a", range(2)), ("stocked", range(2, 4)), ("c", range(4, 6))]] != layouts_of(best)
    assert (plan.replicas[0].pages, list(plan.spares)) == (past.plan.replicas[0].pages, ["fast"])
    assert loading_seconds(demand, fleet, past, plan) < loading_seconds(demand, fleet, past, best)


def test_without_a_spare_the_survivors_keep_their_order(demand):
    plan, best, _ = after(demand, supply(c=1e6, a=1e6))
    assert [held.worker for held in layouts_of(best)[0]] == ["c", "a"]
    assert [held.worker for held in layouts_of(plan)[0]] == ["a", "c"]


def test_a_spare_that_is_far_too_slow_is_passed_over(demand):
    plan, *_ = after(demand, supply(a=1e6, c=1e6, slow=1e4), slow={2, 3})
    assert "slow" in plan.spares


def test_fetching_over_a_slow_link_is_what_makes_a_rebuild_costly(demand):
    fleet = supply(a=1e6, c=1e6, d=1e6)
    plan, _, past = after(demand, fleet)
    slow = Supply(fleet.nodes, {("a", "d"): Link(0.01, 1e3)})
    assert loading_seconds(demand, slow, past, plan) == pytest.approx(demand.total.weights[2, 4] / 1e3, rel=0.01)
    assert loading_seconds(demand, slow, after(demand, fleet, d={2, 3})[2], plan) < 0.01


@pytest.mark.parametrize("seed", range(5))
def test_messages_arrive_once_and_in_order_however_sessions_break(seed):
    chance, kinds = random.Random(seed), (WorkerEvent, WorkerOrder)
    ledgers, wires, sent, arrived = (Ledger(), Ledger()), [deque(), deque()], [0, 0], ([], [])

    def deliver(side):
        if ledgers[1 - side].is_new(message := wires[side].popleft()):
            arrived[side].append(message.number)

    for _ in range(2000):
        side, action = chance.randrange(2), chance.random()
        if action < 0.4:
            ledgers[side].stamp(message := kinds[side]())
            wires[side].append(message)
            sent[side] += 1
        elif action < 0.42:
            wires = [deque(ledger.unconfirmed) for ledger in ledgers]
        elif wires[side]:
            deliver(side)
    for side in range(2):
        while wires[side]:
            deliver(side)
        assert arrived[side] == list(range(1, sent[side] + 1))
        ledgers[side].is_new(kinds[1 - side](received=ledgers[1 - side].received))
        assert not ledgers[side].unconfirmed
