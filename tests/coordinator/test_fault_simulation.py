"""Ten thousand faults, up to three at a time, under a fake clock. No process is started."""

import logging
import random
from collections import Counter

import pytest
from layerline.coordinator.config.schema import ModelPolicy, Policy
from layerline.coordinator.planning import planner, replanning
from layerline.coordinator.planning.placement import place
from layerline.engine.errors import BackendError, LayerlineError, UnavailableError
from layerline.engine.loaded_model import LoadedModel

from support.simulation import POISON, World, expected_answer

SEEDS, FAULTS_EACH = 4, 2500
RECOVERY_WAIT, STALL_TIMEOUT = 6, 3
POLICY = Policy(
    models=[
        ModelPolicy(
            source="tiny", context=1024, cache_tokens=1024, recovery_wait=RECOVERY_WAIT, stall_timeout=STALL_TIMEOUT
        )
    ]
)
PLANS = {}


@pytest.fixture
def world(tiny_model, monkeypatch, caplog):
    def remembered_place(demand, policy, supply, use_all=False):
        """Placement is pure and has tests of its own, and few fleets occur here."""
        key = policy.stages, policy.context, supply.nodes, supply.is_ordered, frozenset(supply.links.items())
        if key not in PLANS:
            try:
                PLANS[key] = place(demand, policy, supply, use_all)
            except LayerlineError as error:
                PLANS[key] = error
        if isinstance(PLANS[key], LayerlineError):
            raise PLANS[key].with_traceback(None)
        return PLANS[key]

    monkeypatch.setattr(planner, "place", remembered_place)
    monkeypatch.setattr(replanning, "place", remembered_place)
    caplog.set_level(logging.CRITICAL)
    world = World(LoadedModel(tiny_model), POLICY, "abc")
    world.run_until(lambda: world.deployment.state == "ready", 5)
    assert len(world.deployment.pipelines[0].members) == 2
    return world


def inject(world, chance):
    """Returns the kind of fault, or None if that one cannot happen now. Each is mended after a while."""
    kind = chance.choice(["kill", "freeze", "failed step", "failed load", "cut link", "hang", "drain", "poison"])
    serving = [member.name for pipeline in world.deployment.pipelines for member in pipeline.members]
    worker, seconds = (
        world.workers[chance.choice([*serving, *serving, *world.workers])],
        chance.choice([0.5, 1, 3, 3, 9]),
    )
    if not worker.is_running or worker.hangs:
        return None
    match kind:
        case "kill":
            worker.kill()
            world.later(seconds, worker.start)
        case "freeze":
            worker.is_frozen = True
            world.later(seconds, worker.thaw)
        case "failed step":
            worker.fails_step = True
            world.later(1, lambda: setattr(worker, "fails_step", False))
        case "failed load":  # of the plan that follows its own restart
            worker.kill()
            worker.fails_load = True
            world.later(0.5, worker.start)
            world.later(2, lambda: setattr(worker, "fails_load", False))
        case "cut link":
            link = worker.name, chance.choice([name for name in world.workers if name != worker.name])
            world.cut_links.add(link)
            world.later(seconds, lambda: world.cut_links.discard(link))
        case "hang":
            worker.hangs = True
            world.later(seconds, lambda: (worker.kill(), worker.start()))
        case "drain":
            world.cluster.fleet.set_drained(worker.name, True)
            world.later(seconds, lambda: world.cluster.fleet.set_drained(worker.name, False))
    return kind


@pytest.mark.parametrize("seed", range(SEEDS))
def test_every_answer_is_whole_or_fails_for_a_reason_and_service_always_returns(world, seed):
    chance, deployment, faults, outcomes = random.Random(seed), world.deployment, Counter(), Counter()
    while faults.total() < FAULTS_EACH:
        prompts = [chance.choices(range(900), k=chance.choice([2, 40])) for _ in range(2)]
        asked, kinds, seconds_down = [(prompt, world.ask(prompt, 4)) for prompt in prompts], [], 0
        for _ in range(chance.randint(1, 3)):
            for _ in range(chance.randrange(3)):
                world.tick()
                seconds_down += 0.5 * (deployment.state != "ready")
            if kind := inject(world, chance):
                kinds.append(kind)
            if kind == "poison":
                asked.append(([POISON, 1], world.ask([POISON, 1], 4)))
        started = world.now
        while not (world.is_quiet and deployment.state == "ready" and all(one.is_over for _, one in asked)):
            assert world.now < started + 60, f"stuck after {kinds}: {deployment.state}, {deployment.detail}"
            world.tick()
            seconds_down += 0.5 * (not any(one.is_serving and not one.is_closing for one in deployment.pipelines))

        for prompt, generation in asked:
            answer, error = generation.sequence.tokens[len(prompt) :], generation.error
            assert answer == expected_answer(prompt, 4)[: len(answer) if error else 4]
            if isinstance(error, UnavailableError):
                assert seconds_down >= RECOVERY_WAIT - 0.5, (kinds, error)
            elif prompt[0] == POISON:
                assert isinstance(error, BackendError) and "not replayed" in str(error) and not answer
            elif error:  # it was unlucky twice
                assert len(kinds) > 1 and "not replayed" in str(error), (kinds, error)
            outcomes["poisoned" if prompt[0] == POISON else type(error).__name__] += 1
            deployment.close_request(generation)
        faults.update(kinds)

    world.run_until(lambda: not any(one.steps.scheduler.in_flight for one in deployment.pipelines), 10)
    (pipeline,) = deployment.pipelines
    pages = pipeline.steps.scheduler.cache.pages
    assert (pages.available, deployment.requests.open) == (pages.size, {})
    assert {epoch for worker in world.workers.values() for epoch in worker.epochs} == {pipeline.epoch}
    assert min(faults.values()) > FAULTS_EACH / 12 and len(faults) == 8
    assert outcomes["NoneType"] > 0.95 * (outcomes.total() - outcomes["poisoned"])
    assert outcomes["UnavailableError"] > 0
