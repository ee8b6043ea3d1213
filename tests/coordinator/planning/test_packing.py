import math
import random
from functools import cache
from itertools import combinations, pairwise, permutations

import numpy as np
import pytest
from layerline.coordinator.config.schema import ModelPolicy, Policy
from layerline.coordinator.planning.demand import Demand
from layerline.coordinator.planning.eviction import claim_of
from layerline.coordinator.planning.packing import Usage, pack, score, usage_of
from layerline.coordinator.planning.placement import NotYetError, place
from layerline.coordinator.planning.preview import described_supply, preview
from layerline.coordinator.planning.search import STEP_SECONDS
from layerline.coordinator.planning.supply import Link, Node, Speed, Supply
from layerline.engine.files.synthetic.model import named_synthetic, synthetic_header
from layerline.engine.graph.footprint import footprint
from layerline.engine.graph.program import Program
from layerline.engine.models import load_family

ROWS = 16
HOME = [
    {"name": "gpu", "backend": "cuda", "memory": "24GiB", "speed": "900GB/s"},
    {"name": "mac", "backend": "metal", "memory": "32GiB", "speed": "200GB/s"},
    {"name": "nas", "memory": "16GiB", "speed": "15GB/s"},
]


@cache
def family_of(name):
    return load_family(synthetic_header(*named_synthetic(name)))


@cache
def demand_of(name):
    return Demand(family_of(name))


def planned(fleet, *names, **keys):
    models = [(ModelPolicy(source=name, name=str(index), **keys), demand_of(name)) for index, name in enumerate(names)]
    return preview(models, described_supply(Policy(fleet=fleet)), {})


def workers_of(model):
    return [stage["worker"] for stage in model["stages"]]


def test_a_draft_head_is_counted_and_takes_only_memory_that_is_left():
    def plan(name, mebibytes):
        supply = described_supply(Policy(fleet=[{"name": "gpu", "backend": "cuda", "memory": f"{mebibytes}MiB"}]))
        (replica,) = place(demand_of(name), ModelPolicy(source=name, context=8192), supply).replicas
        return replica, sum(usage_of(demand_of(name), [replica]).values())

    found = set()
    for mebibytes in range(9000, 14000, 150):
        try:
            plain, _ = plan("qwen3.5-9b", mebibytes)
        except NotYetError:
            continue
        replica, used = plan("qwen3.5-9b-mtp", mebibytes)
        assert (replica.pages, replica.layout) == (plain.pages, plain.layout) and used <= mebibytes << 20
        found.add(replica.has_draft_head)
    assert found == {False, True}
    assert 250e6 < plan("qwen3.5-9b-mtp", 80000)[1] - plan("qwen3.5-9b", 80000)[1] < 900e6  # its block has 240M weights


@cache
def footprint_of(name, count, is_first, is_last):
    """These models' layers are all alike."""
    family = family_of(name)
    start = 0 if is_first else family.layers - count if is_last else 1
    return footprint(family.program(range(start, start + count)), ROWS)


def size_of(name, start, stop, pages):
    return footprint_of(name, stop - start, start == 0, stop == family_of(name).layers).total(pages)


def every_split(name, supply, pages):
    """A row for each ring, worked out from the programs themselves: its bytes on each worker, then its log speed."""
    family, rows = family_of(name), []
    layer, head = (
        footprint(Program(tuple(ops), None, family.hidden), 0).read for ops in (family.layer(0), family.head())
    )
    size = cache(lambda start, stop: size_of(name, start, stop, pages))
    for count in range(1, len(supply.nodes) + 1):
        for nodes in permutations(supply.nodes, count):
            fixed = head / nodes[-1].speed.single + supply.hop_seconds(nodes[-1], nodes[0], 0) + count * STEP_SECONDS
            fixed += sum(supply.hop_seconds(a, b, 4 * family.hidden.width) for a, b in pairwise(nodes))
            for cuts in combinations(range(1, family.layers), count - 1):
                stages = {
                    node.worker: ends for node, ends in zip(nodes, pairwise([0, *cuts, family.layers]), strict=True)
                }
                seconds = fixed + sum(
                    (stages[n.worker][1] - stages[n.worker][0]) * layer / n.speed.single for n in nodes
                )
                rows.append(
                    [size(*stages[n.worker]) if n.worker in stages else 0 for n in supply.nodes] + [-math.log(seconds)]
                )
    return np.array(rows)


def best_score(splits, memory):
    sums = np.zeros((1, len(memory) + 1))
    for rows in splits:
        rows = rows[(rows[:, :-1] <= memory).all(axis=1)]
        fits = np.logical_and.reduce([sums[:, None, at] + rows[:, at] <= most for at, most in enumerate(memory)])
        earlier, added = fits.nonzero()
        sums = sums[earlier] + rows[added]
    return sums[:, -1].max(initial=-math.inf)


def compared(seed):
    """The geometric mean of the speeds as a share of the best possible. None if the models cannot go together."""
    chance = random.Random(seed)
    count, workers = chance.choice([(2, "ab"), (2, "abc"), (3, "ab")])
    names = chance.choices(["qwen3-8b:q4_k", "qwen3-8b:q8_0", "qwen3-30b-a3b:q4_k"], k=count)
    share = sum(demand_of(name).total.weights[0, -1] for name in names) / len(workers)
    memory = {worker: int(chance.uniform(0.7, 1.9) * share) for worker in workers}
    speeds = {worker: 10 ** chance.uniform(10.3, 12) for worker in workers}
    links = {pair: Link(chance.uniform(1e-4, 2e-3), 1e8) for pair in permutations(workers, 2)}
    claims, splits = {}, []
    for name in names:
        own = {worker: speed * chance.uniform(0.7, 1.4) for worker, speed in speeds.items()}
        supply = Supply(tuple(Node(w, 0, "cpu", "", memory[w], Speed(own[w], own[w]), ROWS) for w in workers), links)
        context = chance.choice([1024, 8192])
        policy, demand = ModelPolicy(source="m", context=context, cache_tokens=context), demand_of(name)
        try:
            claims[claim_of(policy, demand, supply, place(demand, policy, supply))] = name
        except NotYetError:
            return None
        splits.append(every_split(name, supply, context // 32))
    best, packing = best_score(splits, list(memory.values())), pack(list(claims), Usage())
    if packing is None:
        return None if best == -math.inf else 0
    for claim, plan in packing.items():
        for node, layers in plan.replicas[0].stages:
            memory[node.worker] -= size_of(claims[claim], layers.start, layers.stop, plan.replicas[0].pages)
    assert min(memory.values()) >= 0
    return math.exp((score(packing) - best) / count)


def test_packing_is_nearly_as_good_as_brute_force():
    shares = [share for seed in range(40) if (share := compared(seed)) is not None]
    assert len(shares) > 20 and max(shares) < 1.001
    assert min(shares) > 0.85 and sum(share > 0.999 for share in shares) > 0.9 * len(shares)


def test_two_models_each_get_a_device_rather_than_a_slice_of_all():
    (alone,) = planned(HOME, "qwen3-8b:q4_k_m")
    dense, experts = planned(HOME, "qwen3-8b:q4_k_m", "qwen3-30b-a3b:q8_0")
    assert workers_of(dense) == ["gpu"] and "mac" in workers_of(experts) and "nas" not in workers_of(experts)
    assert dense["predicted_tokens_per_s"] == alone["predicted_tokens_per_s"]
    assert not (dense["on_demand"] or experts["on_demand"])


def test_models_on_one_device_share_the_room_for_context():
    first, second = planned([HOME[0] | {"memory": "16GiB"}], "qwen3-8b:q4_k_m", "qwen3-8b:q4_k_m")
    assert 8192 < first["context"] < 32768 and abs(first["context"] - second["context"]) <= 64


def test_a_model_takes_turns_on_the_gpu_rather_than_crawl_on_the_cpu():
    desk = {"name": "desk", "backend": "cuda", "memory": "8GiB", "speed": "400GB/s", "host_memory": "64GiB"}
    first, second = planned([desk], "qwen3-8b:q4_k_m", "qwen3-8b:q4_k_m")
    assert (first["on_demand"], second["on_demand"]) == (False, True)
    assert [stage["backend"] for stage in second["stages"]] == ["cuda"]


def test_a_described_machine_may_have_several_gpus_and_a_link_speed():
    rig = {"name": "rig", "backend": "cuda", "memory": "8GiB", "gpus": 3}
    assert workers_of(*planned([rig], "qwen3-30b-a3b:q4_k_m")) == ["rig"] * 3
    pair = [{"name": name, "backend": "cuda", "memory": "12GiB"} for name in "ab"]
    rates = [
        planned([one | {"link_speed": speed} for one in pair], "qwen3-30b-a3b:q4_k_m")[0]["predicted_tokens_per_s"]
        for speed in ("10Mbit/s", "40MB/s", "2.5GbE")
    ]
    assert 1 / rates[0] - 1 / rates[2] == pytest.approx(4 * 2048 * 8 * (1 / 10e6 - 1 / 2.5e9)) and rates == sorted(
        rates
    )
