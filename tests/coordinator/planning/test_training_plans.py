"""Placing a training job."""

import re
from dataclasses import replace
from itertools import combinations

import pytest
from layerline.coordinator.planning.supply import Link, Node, Speed, Supply
from layerline.coordinator.planning.training import Workload, plan_training, why_no_plan
from layerline.engine.backends.training_workspace import cpu_workspace_bytes, cuda_workspace_bytes
from layerline.engine.files.sources import read_header
from layerline.engine.graph.footprint import footprint
from layerline.engine.graph.training_program import Sizes
from layerline.engine.loaded_model import LoadedModel
from layerline.engine.models import load_family
from layerline.engine.training.footprint import TrainingFootprint
from layerline.engine.training.forward import LoraShape
from layerline.engine.training.program import StageOps

SHAPE, LOAD = LoraShape(8, 16, "all"), Workload(1024, 8, 8)


@pytest.fixture(scope="module")
def needs():
    return TrainingFootprint(load_family(read_header("synthetic:qwen3-8b:Q4_K_M")), SHAPE)


def node(name, gibibytes, speed=1e12, backend="avx2"):
    return Node(name, 0, backend, "", int(gibibytes * 2**30), Speed(1, 1, speed), 1)


def layout(needs, *nodes, load=LOAD, uses_all=False, **supply):
    plan = plan_training(needs, load, Supply(nodes, **supply), uses_all)
    assert [layer for stage in plan.stages for layer in stage.layers] == list(range(36))
    assert all(stage.memory <= stage.node.memory for stage in plan.stages)
    return {stage.node.worker: len(stage.layers) for stage in plan.stages}


def test_stages_get_equal_times_and_a_slow_device_only_what_it_must(needs):
    assert layout(needs, node("a", 20), node("b", 20)) == {"a": 19, "b": 17}
    assert layout(needs, node("a", 20, 2e12), node("b", 20)) == {"a": 26, "b": 10}
    assert layout(needs, node("cpu", 60), node("gpu", 24, 1e14, "cuda13")) == {"gpu": 36}
    spilt = layout(needs, node("cpu", 60), node("gpu", 5, 1e14, "cuda13"))
    assert spilt["gpu"] > spilt["cpu"] > 0
    assert len(layout(needs, node("cpu", 60), node("gpu", 24, 1e14, "cuda13"), uses_all=True)) == 2


def test_a_slow_or_blocked_link_is_left_alone(needs):
    pair = node("a", 20, 1e14), node("b", 20, 1e14)
    assert len(layout(needs, *pair, default_link=Link(0.001, 1e10))) == 2
    assert len(layout(needs, *pair, default_link=Link(0.001, 1e6))) == 1
    assert len(layout(needs, *pair, default_link=Link(0.001, 1e10), links={("b", "a"): None, ("a", "b"): None})) == 1


def test_a_refusal_says_what_would_fit(needs):
    nodes = node("a", 3.5), node("b", 3.5)
    assert plan_training(needs, LOAD, Supply(nodes), False) is None
    refusal = why_no_plan(needs, LOAD, Supply(nodes), False)
    fitting = int(re.search(r"with examples of 1024 tokens .* a 3.5 GiB.* fit with --seq-len (\d+)", refusal)[1])
    assert len(layout(needs, *nodes, load=LOAD._replace(longest=fitting))) == 2
    assert plan_training(needs, LOAD._replace(longest=fitting + 16), Supply(nodes), False) is None
    assert "Even the shortest examples need" in why_no_plan(needs, LOAD, Supply(nodes[:1]), False)
    assert layout(needs, replace(node("gpu", 24, 1e14, "cuda13"), max_layers=10), node("cpu", 60))["gpu"] == 10


@pytest.mark.parametrize("name", ["qwen35moe", "gemma4-small"])
def test_every_range_takes_no_more_than_is_planned(name, converted, families):
    family = LoadedModel(families / f"{name}.gguf" if "gemma4" in name else converted(name)).family
    needs, sizes = TrainingFootprint(family, SHAPE), Sizes(700, 300, 3)
    for layers in (range(*ends) for ends in combinations(needs.cuts, 2)):
        program = StageOps(family, layers, SHAPE).program(sizes)
        own = needs.parameters(layers)
        assert own.stop - own.start == program.parameters
        for is_gpu, step, workspace in ((False, 1, cpu_workspace_bytes), (True, 256, cuda_workspace_bytes)):
            weights = footprint(family.program(layers), 0, step).weights
            taken = weights + 4 * program.floats + workspace(program) + 8 * program.parameters
            assert (
                taken <= needs.memory(layers, sizes, is_gpu) < 4 * taken
            )  # each range is given the scratch of the largest layer


def test_memory_grows_with_the_layers_only_by_their_inputs():
    family = load_family(read_header("synthetic:qwen3-8b:Q4_K_M"))
    few, many = (StageOps(family, range(start, 36), SHAPE).program(Sizes(4096, 4096)) for start in (34, 16))
    assert many.slot_floats - few.slot_floats == 18 * 4096 * family.width
    assert many.scratch_floats <= 1.1 * few.scratch_floats < 4096 * family.vocabulary
