import pytest
from layerline.coordinator.placement import Demand, NotYetError, Offer, place
from layerline.coordinator.policy import ModelPolicy
from layerline.engine.footprint import footprint
from layerline.engine.stored_model import StoredModel

ROWS = 64


@pytest.fixture(scope="module")
def family(tiny_model):
    return StoredModel(tiny_model).family


def plan(family, memories, speeds=None, use_all=False, **settings):
    offers = [Offer(f"w{i}", memory, speeds[i] if speeds else 1e6, ROWS) for i, memory in enumerate(memories)]
    placement = place(Demand.of(family), ModelPolicy(source="m", **settings), offers, use_all)
    assert [layer for _, layers in placement.stages for layer in layers] == list(range(family.layers))
    for worker, layers in placement.stages:
        assert footprint(family.program(layers), ROWS).total(placement.pages) <= memories[int(worker[1:])]
    return placement


def test_latency_uses_only_the_fastest_worker_that_holds_the_model(family):
    assert plan(family, [10**9] * 3, [1e6, 3e6, 2e6]).stages == (("w1", range(6)),)


def test_throughput_levels_the_stages(family):
    placement = plan(family, [10**9] * 2, [2e6, 1e6], goal="throughput")
    assert [len(layers) for _, layers in placement.stages] in ([4, 2], [5, 1])


def test_an_exact_count_gives_even_a_slow_worker_a_layer(family):
    assert [len(layers) for _, layers in plan(family, [10**9] * 2, [1e9, 1], use_all=True).stages] == [5, 1]


def test_the_context_is_the_largest_that_fits(family):
    placement = plan(family, [1_900_000] * 2)
    assert len(placement.stages) == 2
    assert 256 < placement.context < 2048
    with pytest.raises(NotYetError, match=f"context of {placement.context} or less"):
        plan(family, [1_900_000] * 2, context=placement.context + 1)


def test_a_model_that_does_not_fit_names_the_shortfall(family):
    with pytest.raises(NotYetError, match=r"needs \d+ MiB, and the workers offer 977 KiB: add a worker"):
        plan(family, [1_000_000])


def test_pins_are_followed_or_waited_for(family):
    stages = [{"worker": "w1", "layers": "0-0"}, {"worker": "w0", "layers": "1-5"}]
    assert plan(family, [10**9] * 2, stages=stages).stages == (("w1", range(1)), ("w0", range(1, 6)))
    with pytest.raises(NotYetError, match="w1 has not joined"):
        plan(family, [10**9], stages=stages)
