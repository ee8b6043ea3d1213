import math
import random
import socket
from collections import Counter
from dataclasses import replace
from itertools import combinations, pairwise, permutations

import pytest
from layerline.coordinator.clock import Clock
from layerline.coordinator.cluster import Cluster
from layerline.coordinator.config.schema import ModelPolicy, Policy
from layerline.coordinator.fleet.fleet import Fleet
from layerline.coordinator.planning.demand import Demand
from layerline.coordinator.planning.placement import NotYetError, place
from layerline.coordinator.planning.preview import reported_supply
from layerline.coordinator.planning.search import STEP_SECONDS, Search
from layerline.coordinator.planning.supply import Link, Node, Speed, Supply, worker_nodes
from layerline.coordinator.telemetry.status import fleet_status
from layerline.engine import Features
from layerline.engine.files.synthetic.model import named_synthetic, synthetic_header
from layerline.engine.graph.footprint import footprint
from layerline.engine.graph.program import Program
from layerline.engine.loaded_model import LoadedModel
from layerline.engine.models import load_family
from layerline.proto import worker_pb2 as pb
from layerline.proto.convert import status_dict
from layerline.proto.coordinator_pb2 import LinkStatus

ROWS = 64
AMPLE = 10**9


@pytest.fixture(scope="module")
def family(tiny_model):
    return LoadedModel(tiny_model).family


def node(name, memory=AMPLE, speed=1e6, backend="cpu", device_index=0):
    return Node(name, device_index, backend, "", memory, Speed(speed, speed), ROWS)


def plan(family, nodes, links=None, use_all=False, **settings):
    result = place(Demand(family), ModelPolicy(source="m", **settings), Supply(tuple(nodes), links or {}), use_all)
    for replica in result.replicas:
        assert [layer for _, layers in replica.stages for layer in layers] == list(range(family.layers))
        assert replica.pages * 32 >= result.context
        for holder, layers in replica.stages:
            assert holder.overrides or footprint(family.program(layers), ROWS).total(replica.pages) <= holder.memory
    return result


def layout(result, replica=0):
    return [(holder.worker, len(layers)) for holder, layers in result.replicas[replica].stages]


def brute_force(family, supply, pages, level):
    """The cost of every ring that fits, worked out from the programs themselves."""
    scratch, costs = footprint(family.program(range(family.layers)), ROWS).scratch, {}
    layer, head = (
        footprint(Program(tuple(ops), None, family.hidden), 0).weights for ops in (family.layer(0), family.head())
    )
    needs = {ends: footprint(family.program(range(*ends)), 0) for ends in combinations(range(family.layers + 1), 2)}
    for count in range(1, len(supply.nodes) + 1):
        for nodes in permutations(supply.nodes, count):
            hops = [supply.hop_seconds(a, b, 4 * family.width * (8 if level else 1)) for a, b in pairwise(nodes)]
            hops.append(supply.hop_seconds(nodes[-1], nodes[0], 0))
            for cuts in combinations(range(1, family.layers), count - 1):
                stages = list(zip(nodes, pairwise([0, *cuts, family.layers]), strict=True))
                if all(needs[e].weights + pages * needs[e].page + scratch <= holder.memory for holder, e in stages):
                    reads = [
                        (e[1] - e[0]) * layer + (e[1] == family.layers) * head * (0.5 if level else 1)
                        for _, e in stages
                    ]
                    times = [
                        read / holder.speed.single + STEP_SECONDS for read, holder in zip(reads, nodes, strict=True)
                    ]
                    costs[tuple((holder, range(*e)) for holder, e in stages)] = (max if level else sum)(times + hops)
    return costs


@pytest.mark.parametrize("level", [False, True], ids=["latency", "throughput"])
@pytest.mark.parametrize("seed", range(40))
def test_the_search_matches_brute_force(family, seed, level):
    chance = random.Random(seed)
    nodes = [
        node(f"w{i}", chance.randint(900_000, 1_700_000), chance.uniform(1e7, 2e8)) for i in range(chance.randint(1, 5))
    ]
    links = {
        (a.worker, b.worker): None
        if chance.random() < 0.2
        else Link(chance.uniform(1e-4, 5e-3), chance.uniform(1e6, 1e8))
        for a, b in permutations(nodes, 2)
    }
    supply = Supply(tuple(nodes), links)
    costs, found = brute_force(family, supply, 8, level), Search(Demand(family), supply, level).best(8)
    assert (costs[found] if found else math.inf) == pytest.approx(min(costs.values(), default=math.inf))


def test_a_large_fleet_gets_a_ring_around_its_blocked_links(family):
    nodes = [node(f"w{i}", 1_300_000, 1e8 - i) for i in range(12)]
    links = {
        (a.worker, b.worker): None for a, b in permutations(nodes, 2) if int(a.worker[1:]) % 2 != int(b.worker[1:]) % 2
    }
    used = [int(worker[1:]) % 2 for worker, _ in layout(plan(family, nodes, links, context=256))]
    assert len(used) > 1
    assert len(set(used)) == 1


def test_latency_uses_only_the_fastest_worker_that_holds_the_model_and_says_why(family):
    result = plan(family, [node("a"), node("b", speed=4e6), node("c", 1000)])
    assert layout(result) == [("b", 6)]
    assert "25% of the speed" in result.spares["a"]
    assert "do not hold one layer" in result.spares["c"]


def test_throughput_levels_the_stages_and_leaves_a_slow_worker_out(family):
    nodes = [node("a", 3_700_000, 2e6), node("b", 3_100_000), node("slow", 2_000_000, 1e5)]
    result = plan(family, nodes, goal="throughput")
    assert sorted(layout(result)) == [("a", 4), ("b", 2)]
    assert "slow the model down" in result.spares["slow"]


def test_throughput_runs_replicas_when_the_fleet_holds_several_copies(family):
    nodes = [node("big"), node("a", 3_100_000), node("b", 3_100_000)]
    result = plan(family, nodes, goal="throughput")
    assert sorted(len(replica.stages) for replica in result.replicas) == [1, 2]
    assert len(plan(family, nodes).replicas) == 1


def test_an_exact_count_gives_even_a_slow_worker_a_layer(family):
    assert layout(plan(family, [node("a", speed=1e9), node("b", speed=1)], use_all=True)) == [("a", 5), ("b", 1)]


def test_the_context_is_the_largest_that_fits(family):
    nodes = [node("a", 1_900_000), node("b", 1_900_000)]
    context = plan(family, nodes).context
    assert 256 < context < 2048
    with pytest.raises(NotYetError, match=f"context of {context} or less"):
        plan(family, nodes, context=context + 1)


def test_a_longer_context_is_not_bought_with_speed(family, monkeypatch):
    monkeypatch.setattr(family, "trained_context", 32768)
    fast, slow = node("fast", 12_000_000, 1e8), node("slow")
    alone = plan(family, [fast])
    assert 4096 < alone.context < 32768
    assert plan(family, [fast, slow]).replicas == alone.replicas
    assert "slow" in dict(layout(plan(family, [fast, slow], context=32768)))


def test_a_model_that_does_not_fit_names_the_shortfall_and_what_would(family):
    with pytest.raises(NotYetError, match=r"offer 1 MiB, \d+ KiB too little: .* quantization of \d+ KiB or less"):
        plan(family, [node("a", 1_300_000)])


def test_pins_are_followed_or_waited_for(family):
    stages = [{"worker": "b", "layers": "0-0"}, {"worker": "a", "layers": "1-5"}]
    assert layout(plan(family, [node("a"), node("b")], stages=stages)) == [("b", 1), ("a", 5)]
    with pytest.raises(NotYetError, match="b has not joined"):
        plan(family, [node("a")], stages=stages)
    with pytest.raises(NotYetError, match="a cannot reach b"):
        plan(family, [node("a"), node("b")], {("a", "b"): None}, stages=stages)


@pytest.mark.parametrize("stages", [[], [{"worker": "a", "layers": "0-5"}]], ids=["automatic", "pinned"])
def test_a_gpu_worker_runs_on_its_cpu_what_its_gpu_cannot_or_may_not_hold(family, stages):
    gpu, cpu = node("a", speed=1e8, backend="cuda13"), node("a", device_index=1)

    def on_gpu(gpu, gpu_layers=None, **settings):
        result = plan(family, worker_nodes([gpu, cpu], gpu_layers, ()), stages=stages, **settings)
        return sum(len(layers) for holder, layers in result.replicas[0].stages if holder.device_index == 0)

    assert on_gpu(gpu) == on_gpu(gpu, goal="throughput") == 6
    assert 0 < on_gpu(replace(gpu, memory=2_500_000)) < 6
    assert (on_gpu(gpu, 2), on_gpu(gpu, 0)) == (2, 0)


def test_overrides_move_their_bytes_to_the_hosts_budget(family):
    gpu, overrides = node("a", 1_400_000, backend="vulkan"), (("*.ffn_*", "cpu"), ("token_embd*", "cpu"))
    with pytest.raises(NotYetError):
        plan(family, [gpu], context=32)
    assert layout(plan(family, worker_nodes([gpu, node("a", device_index=1)], None, overrides), context=32)) == [
        ("a", 6)
    ]
    with pytest.raises(NotYetError):
        plan(family, worker_nodes([gpu, node("a", 900_000, device_index=1)], None, overrides), context=32)


def test_a_host_fills_its_second_gpu_before_its_cpu(family):
    gpus = [node("a", 3_100_000, 1e8, "vulkan", device_index) for device_index in range(2)]
    (replica,) = plan(family, worker_nodes([*gpus, node("a", device_index=2)], None, ())).replicas
    assert sorted(holder.device_index for holder, _ in replica.stages) == [0, 1]


def test_a_gpu_offloads_no_more_than_its_host_has_room_for(tiny_model):
    family = LoadedModel(tiny_model, Features(kv_offload=1 << 20)).family
    page = footprint(family.program(range(family.layers)), 0).page
    for host_memory, expected in (None, (1 << 20) // page), (AMPLE, (1 << 20) // page), (3 * page + 5, 3), (0, 0):
        gpu = replace(node("a", backend="cuda"), host_memory=host_memory)
        assert plan(family, [gpu], kv_offload="1MiB").replicas[0].host_pages == expected


def test_a_plan_for_a_live_fleet_knows_what_each_gpus_host_has_free():
    cluster, offers = Cluster(Policy(), []), [pb.DeviceOffer(memory_pool="GPU 0", free_memory=1000)]
    for name, free in ("a", 800), ("b", 0):
        cluster.fleet.join(pb.Hello(name=name, instance=name, machine=name, devices=offers, host_memory=free), "")
    supply = reported_supply(status_dict(fleet_status(cluster)))
    assert [one.host_memory for one in supply.nodes] == [800, 0]


def test_workers_share_a_gpu_only_if_it_is_the_same_one_of_the_same_machine():
    fleet = Fleet(lambda: None, 5, Clock())
    for name, (machine, pool) in enumerate([("a", "GPU 1"), ("a", "GPU 1"), ("a", "GPU 2"), ("b", "GPU 1")]):
        offers = [pb.DeviceOffer(memory_pool=pool, free_memory=1000)]
        fleet.join(pb.Hello(name=str(name), instance=str(name), machine=machine, devices=offers), "")
    nodes = fleet.supply("m", measured=False).nodes
    assert [one.memory for one in nodes] == [500, 500, 1000, 1000]
    assert nodes[0].gpu == nodes[1].gpu and len({one.gpu for one in nodes}) == 3


@pytest.mark.parametrize(
    ("gpu_memory", "workers", "settings", "expected"),
    [
        (1000, "a", {}, [1000, 0]),
        (600, "a", {}, [600, 400]),
        (1200, "a", {}, [1200, 0]),  # with memory that the firmware has reserved
        (1000, "ab", {}, [500, 0, 500, 0]),
        (1000, "a", {"gpu_layers": 3}, [500, 500]),
    ],
)
def test_an_integrated_gpu_has_first_claim_to_the_hosts_memory(family, gpu_memory, workers, settings, expected):
    fleet, sizes = Fleet(lambda: None, 5, Clock()), {"cuda13": gpu_memory, "neondot": 1000}
    offers = [
        pb.DeviceOffer(backend=name, memory_pool="host", free_memory=size << 20, nominal_speed=1e9, max_rows=192)
        for name, size in sizes.items()
    ]
    offers[1].nominal_speed /= 10
    for name in workers:
        fleet.join(pb.Hello(name=name, instance=name, machine="spark", devices=offers, **settings), "")
    nodes = fleet.supply("m", measured=False).nodes
    assert [one.memory >> 20 for one in nodes] == expected
    assert "cuda13" in {stage.node.backend for stage in plan(family, nodes).replicas[0].stages}


def test_what_the_coordinator_takes_counts_against_workers_on_its_machine():
    fleet = Fleet(lambda: None, 5, Clock())
    fleet.own_memory = lambda: Counter({"GPU 0": 300})
    offers = [pb.DeviceOffer(memory_pool=pool, free_memory=1000) for pool in ("GPU 0", "host")]
    for name, host in ("here", socket.gethostname()), ("there", "another"):
        fleet.join(pb.Hello(name=name, instance=name, machine=f"{host} 10.0.0.1", devices=offers, host_memory=800), "")
    found = [(one.worker, one.memory, one.host_memory) for one in fleet.supply("m", measured=False).nodes]
    assert found == [("here", 700, 800), ("here", 1000, None), ("there", 1000, 800), ("there", 1000, None)]


def test_the_padding_of_cudas_rows_is_counted():
    demand = Demand(load_family(synthetic_header(*named_synthetic("gpt-oss-20b"))))
    cpu, cuda = (demand.shares(node("a", backend=name))[0][1].weights[0, -1] for name in ("avx2", "cuda13"))
    assert cuda / cpu == pytest.approx(3072 / 2880, rel=0.005)


def test_noise_in_one_direction_of_a_link_adds_no_stage(family):
    fleet, offers = (
        Fleet(lambda: None, 5, Clock()),
        [pb.DeviceOffer(free_memory=2_900_000, nominal_speed=1e9, max_rows=192)],
    )
    members = [fleet.join(pb.Hello(name=name, instance=name, machine=name, devices=offers), "") for name in "abc"]
    for source, target in permutations(members, 2):
        is_noisy = source.name + target.name not in "abca"
        source.links[target] = LinkStatus(seconds=0.005 if is_noisy else 0.0002, speed=1e8, way="direct")
    policy = ModelPolicy(source="m", context=1024, cache_tokens=1024)
    assert len(place(Demand(family), policy, fleet.supply("m", measured=False)).replicas[0].stages) == 2
