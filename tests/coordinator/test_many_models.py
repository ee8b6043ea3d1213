"""Models that are loaded on demand, under a fake clock. The fake workers refuse to hold more than their memory."""

import asyncio
import logging
import random
import shutil
from collections import Counter
from dataclasses import replace

import pytest
from layerline.coordinator.cluster import Cluster
from layerline.coordinator.config.catalog import Offer
from layerline.coordinator.config.schema import ModelPolicy, Policy
from layerline.coordinator.reload import PolicyWatcher
from layerline.coordinator.serving.admission import unload
from layerline.coordinator.telemetry.status import fleet_status
from layerline.engine.errors import ModelError, PromptTooLongError, UnavailableError
from layerline.engine.files.synthetic.model import write_synthetic
from layerline.engine.graph.formats import Q8_0
from layerline.engine.loaded_model import LoadedModel
from pydantic import ValidationError

from conftest import TINY
from support.simulation import World, expected_answer

HOLDS_ONE, HOLDS_TWO = 4_500_000, 8_500_000


@pytest.fixture(scope="module")
def model(tiny_model):
    return LoadedModel(tiny_model)


def policy_of(context=1024, **models):
    sizes = {"context": context, "cache_tokens": context} if context else {}
    return Policy(models=[ModelPolicy(source="tiny", name=name, **sizes | keys) for name, keys in models.items()])


def started(model, policy, workers="ab", **traits):
    world = World(model, policy, workers, **traits)
    pass_time(world, 3)
    return world


def pass_time(world, seconds):
    until = world.now + seconds
    world.run_until(lambda: world.now >= until, seconds + 1)


def finish(world, name, generation, length):
    world.run_until(lambda: generation.is_over, 120)
    assert generation.error is None
    prompt = generation.sequence.tokens[: generation.prompt_length]
    assert generation.sequence.tokens[len(prompt) :] == expected_answer(prompt, length)
    world.cluster.deployment(name).close_request(generation)
    return {stage.worker for stage in generation.stages}


def answer(world, name, length=4):
    return finish(world, name, world.ask([1, 2, 3], length, name), length)


def ready(world):
    return "".join(name for name, state in world.states().items() if state == "ready")


def test_three_models_on_a_fleet_that_holds_one_answer_in_turn_and_at_once(model):
    world = started(model, policy_of(x={}, y={}, z={}))
    assert world.states() == {"x": "ready", "y": "unloaded", "z": "unloaded"}
    for name in "yzxzy":
        assert answer(world, name) == {"a", "b"}
        assert ready(world) == name and not world.cluster.unreadiness()
    world.loads.clear()
    asked = [(name, world.ask([index, 7], 6, name)) for index, name in enumerate("xzyxzyxz")]
    for name, generation in asked:
        finish(world, name, generation, 6)
    assert world.loads == ["x", "z"]  # each once, for all of its requests


def test_the_least_recently_used_model_makes_room(model):
    world = started(model, policy_of(x={}, y={}, z={}), "a", memory=[HOLDS_TWO])
    assert ready(world) == "xy"
    for name, left in zip("xzyx", ["xy", "xz", "yz", "xy"], strict=True):
        answer(world, name)
        pass_time(world, 1)
        assert ready(world) == left


def test_an_open_answer_is_never_interrupted_and_later_requests_wait_their_turn(model):
    world = started(model, policy_of(x={}, y={}))
    long = world.ask([5], 60, "x")
    pass_time(world, 3)
    waiting = world.ask([6], 4, "y")
    pass_time(world, 2)
    late = world.ask([7], 4, "x")
    assert "waits for x to finish" in world.cluster.deployment("y").detail and not world.cluster.unreadiness()
    finish(world, "x", long, 60)
    assert world.loads == ["x"] and late.sequence.tokens == [7]
    finish(world, "y", waiting, 4)
    finish(world, "x", late, 4)
    assert world.loads == ["x", "y", "x"]


def test_a_model_takes_requests_again_when_the_one_that_waited_gives_up(model):
    world = started(model, policy_of(x={}, y={}))
    long, waiting = world.ask([5], 200, "x"), world.ask([6], 4, "y")
    pass_time(world, 3)
    late = world.ask([7], 4, "x")
    world.cluster.deployment("y").close_request(waiting)
    finish(world, "x", late, 4)
    assert not long.is_over and world.states() == {"x": "ready", "y": "unloaded"}


def test_two_models_that_are_never_idle_take_even_turns_of_several_answers(model):
    world, answers = started(model, policy_of(x={}, y={})), Counter()
    streams = [[name, world.ask([1], 1 + index, name)] for index, name in enumerate("xyyxxy")]
    for _ in range(400):
        world.tick()
        for stream in (stream for stream in streams if stream[1].is_over):
            name, following = stream[0], world.ask([1], 2, stream[0])
            world.cluster.deployment(name).close_request(stream[1])
            answers[name], stream[1] = answers[name] + 1, following
    assert min(answers.values()) > 0.8 * max(answers.values())
    assert 10 < len(world.loads) < answers.total() / 4


def test_keep_alive_expires_one_model_and_pins_another(model):
    policy = policy_of(x={"keep_alive": "10s"}, y={}, z={"keep_alive": "forever"})
    world = started(model, policy, "a", memory=[HOLDS_TWO])
    assert ready(world) == "xz"
    pass_time(world, 5)
    answer(world, "x")
    pass_time(world, 9)
    assert ready(world) == "xz"
    pass_time(world, 2)
    assert ready(world) == "z" and len(world.workers["a"].epochs) == 1
    for name in "yxy":
        answer(world, name)
    assert ready(world) == "yz" and world.loads.count("z") == 1


def test_a_model_that_a_pinned_one_keeps_out_is_refused_until_that_is_unloaded(model):
    world = started(model, policy_of(x={}, y={"keep_alive": -1}))
    refused = world.ask([1], 4, "x")
    world.run_until(lambda: refused.is_over, 2)
    assert "beside y, which keep_alive pins" in str(refused.error)
    with pytest.raises(UnavailableError, match="beside y"):
        world.ask([1], 4, "x")

    async def unload_by_hand():
        unloading = asyncio.create_task(unload(world.cluster.deployment("y")))
        await asyncio.sleep(0)
        pass_time(world, 3)
        await unloading

    asyncio.run(unload_by_hand())
    assert world.states() == {"x": "unloaded", "y": "unloaded"}
    answer(world, "x")


def test_a_model_that_can_never_fit_disturbs_no_other(model):
    world = started(model, policy_of(x={}, y={"cache_tokens": 100_000, "preload": False}))
    with pytest.raises(UnavailableError, match="does not fit"):
        world.ask([1], 4, "y")
    assert world.loads == ["x"] and not world.cluster.unreadiness()


def test_a_private_model_never_reaches_the_laptop_and_still_fails_over(model):
    labels = [{"Site": "Office"}, {"site": "OFFICE"}, {}]
    policy = policy_of(x={"workers": {"labels": {"site": "office"}}}, y={"workers": "C"})
    world = started(model, policy, labels=labels, workers="abc", memory=[HOLDS_ONE] * 3)
    (holder,) = answer(world, "x")
    generation = world.ask([1], 30, "x")
    pass_time(world, 2)
    world.workers[holder].kill()
    assert finish(world, "x", generation, 30) == {"a", "b"} - {holder}
    assert answer(world, "y") == {"c"} and "x" not in world.workers["c"].heard_of
    world.workers[({"a", "b"} - {holder}).pop()].kill()
    pass_time(world, 2)
    assert "`workers` matches no worker" in world.deployment.detail and ready(world) == "y"


def test_an_edit_of_workers_takes_a_model_off_the_others(model):
    world = started(model, policy_of(x={"workers": "a"}), memory=[HOLDS_ONE] * 2)
    world.cluster.change_policy(policy_of(x={"workers": ["b", "nas"]}), [model])
    pass_time(world, 2)
    assert not world.workers["a"].epochs and answer(world, "x") == {"b"}


def test_an_open_answer_whose_worker_dies_takes_an_idle_models_place(model):
    world = started(model, policy_of(x={}, y={}), memory=[HOLDS_ONE] * 2)
    assert ready(world) == "xy"
    generation = world.ask([1], 30, "x")
    pass_time(world, 2)
    lost = world.workers[generation.stages[0].worker]
    lost.kill()
    finish(world, "x", generation, 30)
    assert world.states() == {"x": "ready", "y": "unloaded"}


def test_a_model_that_lost_its_worker_comes_back_with_it(model):
    world = started(model, policy_of(x={}, y={}), memory=[HOLDS_ONE] * 2)
    lost = world.workers[answer(world, "x").pop()]
    lost.kill()
    pass_time(world, 2)
    assert world.states() == {"x": "unloaded", "y": "ready"}
    lost.start()
    pass_time(world, 2)
    assert ready(world) == "xy" and world.loads.count("y") == 1


def test_only_models_that_are_wanted_are_measured(model):
    world = started(model, policy_of(x={"preload": False}, y={"preload": False}))
    assert world.states() == {"x": "unloaded", "y": "unloaded"} and not world.cluster.unreadiness()
    answer(world, "y")
    assert world.workers["a"].heard_of - {""} == {"y"}


def test_a_prompt_that_outgrew_the_estimate_is_refused_at_once(model):
    world = started(model, policy_of(context=0, x={"preload": False}), "a", memory=[3_200_000])
    context = world.deployment.context
    assert context < 1000 and "would be raised" not in fleet_status(world.cluster).models[0].context_note
    world.deployment.context = 1024
    generation = world.ask([1] * 1000, 4)
    world.run_until(lambda: generation.is_over, 5)
    assert isinstance(generation.error, PromptTooLongError) and world.deployment.context == context
    assert "would be raised by `kv_quant: q8_0`" in fleet_status(world.cluster).models[0].context_note


def test_status_names_the_rules_that_do_nothing(model):
    rules = [{"match": {"name": "A"}}, {"match": {"labels": {"site": "lab"}}}, {"match": {"name": "a*"}}, {}]
    world = started(model, Policy(models=policy_of(x={}).models, workers=rules))
    assert fleet_status(world.cluster).idle_rules == [
        "Worker rule 2 (site=lab) does nothing: it matches no worker",
        "Worker rule 3 (name a*) does nothing: an earlier rule takes every worker that it matches",
    ]


@pytest.mark.parametrize("seed", range(6))
def test_random_requests_and_faults_never_spoil_or_strand_an_answer(model, seed, caplog):
    caplog.set_level(logging.CRITICAL)
    chance = random.Random(seed)
    memory = [chance.choice([2_900_000, HOLDS_ONE, HOLDS_TWO]) for _ in "abc"]
    policy = policy_of(context=1024 * (seed % 2), w={"keep_alive": 0}, x={}, y={"preload": False}, z={"keep_alive": 4})
    world, asked = started(model, policy, "abc", memory=memory), []
    for _ in range(150):
        name, worker = chance.choice("wxyz"), world.workers[chance.choice("abc")]
        if chance.random() < 0.15 and world.is_quiet:
            if chance.random() < 0.5:
                worker.kill()
                world.later(chance.choice([1, 5]), worker.start)
            else:
                worker.is_frozen = True
                world.later(chance.choice([1, 5]), worker.thaw)
        elif chance.random() < 0.5:
            asked.append(
                (name, world.ask(chance.choices(range(900), k=5), length := chance.choice([2, 9]), name), length)
            )
        world.tick()
    for name, generation, length in asked:
        finish(world, name, generation, length)
    assert len(world.loads) > 4


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    write_synthetic(path := tmp_path_factory.mktemp("long") / "long.gguf", replace(TINY, context=8192), Q8_0)
    return LoadedModel(path)


@pytest.mark.parametrize("excess", [-3, 1500])
def test_a_request_that_is_too_long_only_for_company_gets_its_context(long_model, excess):
    world = started(long_model, policy_of(context=0, x={}, y={}), "a", memory=[20_000_000])
    assert ready(world) == "xy" and 4096 <= world.deployment.context < 7000 < world.deployment.most_context == 8192
    assert "unloading y" in fleet_status(world.cluster).models[0].context_note
    short = world.ask([1], 20, "x")
    long = world.ask([2] * (world.deployment.context + excess), 200, "x")
    finish(world, "x", short, 20)
    world.run_until(lambda: long.stages, 10)
    assert world.deployment.context == 8192 and world.loads.count("x") == 2


def test_a_long_answer_whose_worker_dies_gets_the_context_that_it_needs(long_model):
    world = started(long_model, policy_of(context=0, x={}, y={}), memory=[20_000_000] * 2)
    generation = world.ask([1] * 100, 8000, "x")
    world.tick()
    generation.sequence.tokens += [1] * 7000  # as if it had been written
    world.workers[generation.stages[0].worker].kill()
    pass_time(world, 3)
    assert world.deployment.context == 8192 and world.states() == {"x": "ready", "y": "unloaded"}


def test_a_busy_model_still_yields_after_its_worker_has_slept(model):
    world = started(model, policy_of(x={}, y={}))
    stream, sleeper = world.ask([1], 40, "x"), world.workers["a"]
    sleeper.is_frozen = True
    world.later(5, sleeper.thaw)
    pass_time(world, 8)
    waiting = world.ask([2], 2, "y")
    pass_time(world, 1)
    late = world.ask([3], 2, "x")
    finish(world, "y", waiting, 2)
    assert stream.is_over and late.sequence.tokens == [3]


def test_a_pinned_model_that_is_opened_again_waits_for_its_own_open_answers(model, tiny_model):
    world = started(model, policy := policy_of(x={"keep_alive": "forever"}))
    earlier, old = world.ask([1], 20), world.deployment
    world.cluster.change_policy(policy, [LoadedModel(tiny_model)])
    pass_time(world, 2)
    assert not earlier.is_over
    answer(world, "x")
    assert earlier.error is None and old is not world.cluster.deployment("x")


def test_an_edit_that_makes_a_model_private_is_never_taken_back(model, tmp_path):
    world, edited = started(model, policy_of(x={}), "a", memory=[HOLDS_ONE]), policy_of(x={"workers": "site=office"})
    watcher = PolicyWatcher(world.cluster, path := tmp_path / "fleet.yaml", lambda: edited, lambda _: model, b"")
    path.write_text("edited")

    async def follow():
        for _ in range(8):
            await watcher._follow_edits()
            await watcher._judge_edit()
            world.tick()

    asyncio.run(follow())
    assert world.cluster.policy == edited and not world.workers["a"].epochs


@pytest.mark.parametrize("workers", [None, {}, [], {"labels": None}, [{"match": {}}]])
def test_workers_that_is_left_empty_does_not_allow_every_worker(workers):
    with pytest.raises(ValidationError):
        ModelPolicy(source="m", workers=workers)


def test_the_catalog_offers_a_private_file_on_no_other_worker_even_if_its_entry_cannot_be_opened(model):
    def offer(name, **keys):
        return Offer(ModelPolicy(source="blob", name=name, preload=False, **keys), model, "found")

    secret = ModelPolicy(source="secret", name="notes", workers={"site": "office"})
    policy = Policy(models=[secret, ModelPolicy(source="m", name="any", aliases="*")])
    cluster = Cluster(policy, broken := [ModelError("no template"), ModelError("no file")])
    cluster.catalog.offers = [
        offer("secret:latest", aliases="secret"),
        offer("pirate:1b", aliases="pirate", defaults={"system": "Arr."}),
    ]
    cluster.change_policy(policy, broken)
    assert cluster.model_names() == ["pirate:1b"] and cluster.deployment("pirate").policy.workers == secret.workers
    with pytest.raises(UnavailableError, match="notes is not ready"):
        cluster.deployment("secret:latest")


def test_a_worker_that_an_unloaded_model_needs_cannot_be_spared(model):
    world = started(model, policy_of(x={"preload": False}), "a", memory=[HOLDS_ONE])
    assert world.cluster.obstacles_without("a")
    world.cluster.fleet.set_drained("a", True)
    pass_time(world, 2)
    assert "a is drained" in world.deployment.detail


def test_a_request_that_comes_in_as_the_coordinator_ends_may_be_sent_again(model):
    world = started(model, policy_of(x={}))
    world.cluster.close()
    with pytest.raises(UnavailableError, match="the coordinator is stopping"):
        world.ask([1], 1, "x")


def test_an_added_model_whose_file_has_gone_shows_as_failed(tiny_model, tmp_path):
    cluster, path = Cluster(Policy(), []), shutil.copy(tiny_model, tmp_path / "gone.gguf")

    async def add_and_lose():
        assert [event async for event in cluster.catalog.add(str(path))][-1].name == "gone"
        assert cluster.model_names() == ["gone"]
        path.unlink()
        await cluster.catalog.refresh()

    asyncio.run(add_and_lose())
    assert [(one.name, one.state, one.origin) for one in fleet_status(cluster).models] == [("gone", "failed", "added")]
    with pytest.raises(UnavailableError, match=r"gone\.gguf"):
        cluster.deployment("gone")
