"""Experts in RAM, the time to a first token and the requests at once, as the planner works them out."""

from functools import cache
from itertools import pairwise

import pytest
from layerline.coordinator.config.schema import ModelPolicy
from layerline.coordinator.planning.demand import Demand
from layerline.coordinator.planning.packing import Pool, is_overdrawn, usage_of
from layerline.coordinator.planning.placement import NotYetError, place
from layerline.coordinator.planning.plan import host_bytes, stage_bytes
from layerline.coordinator.planning.prefill import first_token_seconds, step_rows
from layerline.coordinator.planning.supply import Link, Node, Speed, Supply, worker_nodes
from layerline.engine.features import Features
from layerline.engine.files.sources import read_header
from layerline.engine.loaded_model import family_of_header

GIB = 1 << 30
EXPERTS, DENSE = "qwen3-30b-a3b:Q4_K_M", "qwen3-8b:Q8_0"
GPU, CPU = Speed(400e9, 300e9, 25e12, 20e12, 24e9), Speed(50e9, 30e9, 0.5e12, 0.2e12)


@cache
def demand_of(name, expert_cache=0):
    return Demand(family_of_header(read_header(f"synthetic:{name}"), Features(expert_cache=expert_cache), None))


def machine(gpu, ram, name="a", overrides=(), gpu_layers=None, is_integrated=False):
    card = Node(name, 0, "cuda13", "", int(gpu * GIB), GPU, 2048, host_memory=None if is_integrated else ram * GIB)
    return worker_nodes([card, Node(name, 1, "avx2", "", ram * GIB, CPU, 192)], gpu_layers, overrides)


def planned(nodes, name=EXPERTS, links=None, **settings):
    policy, supply = ModelPolicy(source="m", **settings), Supply(tuple(nodes), links or {})
    demand = demand_of(name, policy.expert_cache or 0)
    plan = place(demand, policy, supply)
    assert not is_overdrawn(supply, usage_of(demand, plan.replicas))
    return plan.replicas[0]


def test_a_small_gpu_takes_every_layer_and_as_many_experts_as_fit():
    demand, replica = demand_of(EXPERTS), planned(machine(7, 32))
    ((node, layers),) = replica.stages
    assert (node.backend, len(layers), node.streams, step_rows(demand, replica.stages)) == ("cuda13", 48, True, 4096)
    assert 0 <= node.memory - sum(stage_bytes(demand, replica.stages[0], replica).values()) < 0.4 * GIB
    assert host_bytes(demand, replica.stages[0]) == demand.experts(1)[0][list(node.ram_layers)].sum()
    assert usage_of(demand, [replica])[Pool("a", 1)] > 12 * GIB
    gaps = {later - sooner for sooner, later in pairwise(sorted(set(layers) - set(node.ram_layers)))}
    assert min(gaps) > 2 and max(gaps) - min(gaps) <= 1


def test_more_of_the_gpu_keeps_more_experts_until_none_is_in_ram():
    counts = [len(planned(machine(size, 32), context=8192).stages[0].node.ram_layers) for size in (5, 8, 12, 16, 20)]
    assert counts == sorted(set(counts), reverse=True)
    assert counts[0] > 40 and counts[-1] == 0


def test_a_gpu_with_no_room_to_stream_leaves_prompts_to_the_cpu_too():
    ((node, layers),) = planned(machine(1.7, 32), context=4096).stages
    assert (len(layers), len(node.ram_layers) >= 47, node.streams, node.rows) == (48, True, False, 192)


def test_two_machines_that_each_hold_too_little_both_keep_experts_in_ram():
    nodes = [*machine(6, 8), *machine(6, 8, "b")]
    pins = [{"worker": "a", "layers": "0-22"}, {"worker": "b", "layers": "23-47"}]
    for replica in planned(nodes), planned(nodes, stages=pins):
        assert sorted(node.worker for node, _ in replica.stages) == ["a", "b"]
        assert all(node.streams and {*node.ram_layers} < {*layers} for node, layers in replica.stages)


def test_the_disk_holds_what_neither_the_gpu_nor_the_ram_can():
    with pytest.raises(NotYetError, match="expert_cache"):
        planned(machine(7, 6))
    (stage,) = planned(machine(7, 6), expert_cache="5GiB").stages
    assert 30 < len(stage.node.ram_layers) < 48
    assert host_bytes(demand_of(EXPERTS, 5 * GIB), stage) == 5 * GIB


def test_overrides_of_the_experts_stream_them_too():
    ((node, _),) = planned(machine(7, 32, overrides=(("*_exps*", "cpu"),))).stages
    assert (node.streams, demand_of(EXPERTS).ram_layers(node)) == (True, tuple(range(48)))
    ((node, _),) = planned(machine(7, 32, overrides=(("*.ffn_*", "cpu"),))).stages
    assert (node.streams, node.rows, demand_of(EXPERTS).ram_layers(node)) == (False, 192, ())


@pytest.mark.parametrize(
    ("name", "options"), [(DENSE, {}), (EXPERTS, {"gpu_layers": 10}), (EXPERTS, {"is_integrated": True})], ids=str
)
def test_whole_layers_go_to_the_cpu_where_experts_cannot(name, options):
    stages = planned(machine(7, 32, **options), name).stages
    assert sorted(node.backend for node, _ in stages) == ["avx2", "cuda13"]


def test_a_first_token_waits_for_the_slowest_of_the_bus_the_gpu_and_the_link():
    def seconds(nodes, name, link_speed=1e12, tokens=8192):
        links = dict.fromkeys([("a", "b"), ("b", "a")], Link(0.001, link_speed))
        stages = planned(nodes, name, links, context=tokens).stages
        return first_token_seconds(demand_of(name), Supply(tuple(nodes), links), stages, tokens)

    # 6.95e9 weights in the layers, and 36 layers of 32 heads, each with 256 values for a pair of tokens
    alone = 8192 * 6.95e9 / GPU.products + 36 * 32 * 256 * 8192**2 / 2 / GPU.attention
    assert seconds(machine(20, 1), DENSE) == pytest.approx(alone, rel=0.01)
    halves = [machine(6, 1)[0], machine(6, 1, "b")[0]]
    assert 0.5 * alone < seconds(halves, DENSE) < 0.7 * alone
    assert seconds(halves, DENSE, 12.5e6) == pytest.approx(8192 * 4096 * 4 / 12.5e6, rel=0.03)
    everything = machine(7, 32, overrides=(("*_exps*", "cpu"),))
    assert seconds(everything, EXPERTS, tokens=4096) == pytest.approx(17.5e9 / GPU.streamed, rel=0.04)


def test_requests_at_once_follow_from_memory_unless_they_are_set():
    def running(size, **settings):
        return planned(machine(size, 1)[:1], DENSE, **settings).running

    assert running(40) == 256
    assert running(40, cache_tokens=100_000) == 512
    assert running(40, context=512, cache_tokens=4096) == 64
    assert running(40, max_running=3) == 3
    assert running(40, max_running=1000) == 1000
    demand, least = demand_of(DENSE), planned(machine(40, 1)[:1], DENSE, cache_tokens=32768, max_running=64)
    needed = sum(stage_bytes(demand, least.stages[0], least).values())
    assert running((needed + 100.5 * demand.output_bytes) / GIB, cache_tokens=32768) == 164
