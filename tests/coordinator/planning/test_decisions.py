"""Replanning, waiting and blame, as pure decisions. Times are plain numbers."""

import math
from dataclasses import dataclass, replace

import pytest
from layerline.coordinator.config.schema import ModelPolicy
from layerline.coordinator.planning.backoff import RETRY_SECONDS, WorkerBackoff
from layerline.coordinator.planning.decisions import (
    DecideAgain,
    Deploy,
    Expect,
    FinishAnswers,
    Keep,
    LackRoom,
    ModelState,
    PipelineState,
    Prefetch,
    Wait,
    decide,
)
from layerline.coordinator.planning.demand import Demand
from layerline.coordinator.planning.placement import place
from layerline.coordinator.planning.replanning import Past, layouts_of
from layerline.coordinator.planning.supply import Node, Speed, Supply
from layerline.coordinator.serving.blame import DEATH, FAILURE, Blame
from layerline.coordinator.serving.outage import Outage
from layerline.engine.loaded_model import LoadedModel

POLICY = ModelPolicy(source="m", context=1024, cache_tokens=1024)
NOW = 1000.0
ALL_LAYERS = set(range(6))


def supply(names, memory=2_200_000, **speeds):
    """Two of these workers hold the model."""
    return Supply(tuple(Node(name, 0, "cpu", "", memory, Speed(*[speeds.get(name, 1e6)] * 2), 64) for name in names))


@pytest.fixture(scope="module")
def serving(tiny_model):
    """On a and b, with c as a spare that has every layer on its disk."""
    demand = Demand(LoadedModel(tiny_model).family)
    plan = place(demand, POLICY, supply("ab"))
    past = Past(layouts_of(plan), dict.fromkeys("abc", ALL_LAYERS), plan)
    return ModelState(demand=demand, policy=POLICY, supply=supply("abc"), past=past, pipelines=(PipelineState(),))


def deployed(actions):
    (action,) = actions
    assert isinstance(action, Deploy)
    return [held.worker for held in layouts_of(action.plan)[0]]


def without_b(state, **interruption):
    silent = PipelineState(interruption="b is silent", interrupted_at=NOW, changed_at=NOW, silent_since=NOW - 5)
    return replace(state, supply=supply("ac"), pipelines=(replace(silent, **interruption),))


def test_a_plan_that_works_moves_only_when_the_fleet_is_quiet_and_the_gain_is_worth_it(serving):
    much_faster = replace(serving, supply=supply("abc", c=1e7))
    assert decide(much_faster, NOW) == []
    assert "c" in deployed(decide(replace(much_faster, may_move=True), NOW))
    (keep,) = decide(replace(serving, supply=supply("abc", c=1.05e6), may_move=True), NOW)
    assert isinstance(keep, Keep) and list(keep.spares) == ["c"]


def test_weights_are_fetched_before_a_move_but_not_before_a_recovery(serving):
    unstocked = replace(serving, past=replace(serving.past, stored={"a": ALL_LAYERS, "b": ALL_LAYERS}))
    (prefetch,) = decide(replace(unstocked, supply=supply("abc", c=1e7), may_move=True), NOW)
    assert isinstance(prefetch, Prefetch) and prefetch.worker == "c" and prefetch.layers
    assert deployed(decide(replace(unstocked, supply=supply("ac"), pipelines=()), NOW)) == ["a", "c"]


def test_a_silent_worker_is_waited_for_as_long_as_a_new_plan_would_take(serving):
    state = without_b(serving, cached_work=20 * serving.past.plan.rate("throughput"))
    wait, again = decide(state, NOW)
    assert (wait.status, wait.has_prospect) == ("waiting", True) and "b is silent; waiting" in wait.reason
    assert again.at == pytest.approx(NOW - 5 + 20, abs=0.1)
    assert decide(state, again.at - 0.01) == [wait, again]
    assert deployed(decide(state, again.at)) == ["a", "c"]
    impatient = replace(state, policy=POLICY.model_copy(update={"recovery_wait": 3}))
    assert decide(impatient, NOW)[1] == DecideAgain(NOW + 3)


def test_nobody_waits_for_a_flapping_worker_or_when_a_new_plan_is_cheap(serving):
    assert deployed(decide(without_b(serving), NOW)) == ["a", "c"]
    assert deployed(decide(without_b(serving, cached_work=1e9, may_return=False), NOW)) == ["a", "c"]


def test_a_broken_link_gets_a_moment_since_it_may_be_the_first_sign_of_an_absence(serving):
    state = replace(without_b(serving, silent_since=None), silence=5)
    assert decide(state, NOW)[1] == DecideAgain(NOW + 2)
    assert deployed(decide(state, NOW + 2)) == ["a", "c"]


def test_with_too_few_workers_the_model_waits_and_says_why(serving):
    finish, lack, wait = decide(replace(without_b(serving), supply=supply("a")), NOW)
    assert (finish, wait.status, wait.has_prospect) == (FinishAnswers(), "waiting", False) and isinstance(
        lack, LackRoom
    )
    assert wait.reason.startswith("b is silent; the model does not fit")


def test_settings_that_cannot_be_met_leave_the_running_plan_alone(serving):
    greedy = POLICY.model_copy(update={"context": 2048, "cache_tokens": 10**6})
    *_, keep = decide(replace(serving, policy=greedy, is_policy_applied=False, may_move=True), NOW)
    assert keep.warning.startswith("it keeps its earlier plan")


def test_doubtful_workers_are_used_only_where_nothing_else_will_do(serving):
    lost = replace(serving, pipelines=(), flapping=["b"])
    assert deployed(decide(lost, NOW)) == ["a", "c"]
    assert deployed(decide(replace(lost, supply=supply("ab")), NOW)) == ["a", "b"]


def test_a_failed_load_is_tried_again_only_after_a_rest(serving):
    backoff = WorkerBackoff()
    backoff.add("b", 1, "b is out of memory", in_step=False, now=NOW)
    state = replace(serving, supply=supply("ab"), pipelines=(), failures=backoff.failures)
    assert decide(state, NOW)[2:] == [Wait("failed", "b is out of memory"), DecideAgain(NOW + RETRY_SECONDS)]
    assert deployed(decide(state, NOW + RETRY_SECONDS)) == ["a", "b"]


def test_failures_are_forgotten_with_age_with_a_new_enrolment_or_when_a_request_was_the_cause():
    backoff, members = WorkerBackoff(), {"load": 1, "step": 2, "restarted": 3}
    for name, number in members.items():
        backoff.add(name, number, "", in_step=name == "step", now=NOW)
    assert not backoff.expire(members | {"restarted": 4}, NOW + 599)
    assert list(backoff.failures) == ["load", "step"]
    assert backoff.expire(members, NOW + 601)
    backoff.add("step", 2, "", in_step=True, now=NOW)
    backoff.forget_failed_steps()
    assert list(backoff.failures) == ["load"]


def test_an_answer_too_long_for_the_next_plan_finishes_before_a_drain(serving):
    policy = ModelPolicy(source="m")
    plan = place(serving.demand, policy, supply("ab", 4_000_000))
    state = replace(serving, policy=policy, supply=supply("ac"), pipelines=(PipelineState(is_draining=True),))
    state = replace(state, past=replace(serving.past, plan=plan, layouts=layouts_of(plan)))
    assert decide(replace(state, longest_request=plan.context - 1), NOW) == [
        FinishAnswers(),
        DecideAgain(NOW + RETRY_SECONDS),
    ]
    assert sorted(deployed(decide(state, NOW))) == ["a", "c"]


def test_a_restarted_coordinator_gives_its_workers_time_to_come_back(serving):
    fresh = replace(serving, past=Past([], {}), pipelines=(), returns_end_at=NOW + 5)
    assert decide(fresh, NOW) == [Expect("its workers are coming back"), DecideAgain(NOW + 5)]
    assert len(deployed(decide(fresh, NOW + 5))) >= 2
    assert deployed(decide(replace(fresh, past=replace(serving.past, plan=None)), NOW)) == ["a", "b"]


def test_requests_wait_out_one_outage_however_many_plans_fail_in_it():
    outage = Outage()
    outage.set_reason("no workers", NOW)
    assert outage.seconds_left(120, NOW) == math.inf  # it has never served, so nothing is queued
    outage.end()
    outage.set_reason("no workers", NOW)
    outage.set_reason("", NOW + 50)
    assert outage.seconds_left(120, NOW + 60) == math.inf  # a plan is loading
    outage.set_reason("it failed to load", NOW + 70)
    assert outage.seconds_left(120, NOW + 70) == 50
    outage.end()
    outage.set_reason("no workers", NOW + 200)
    assert outage.seconds_left(120, NOW + 200) == 120


@dataclass(eq=False)
class Request:
    suspicion: int = 0
    is_over: bool = False


@pytest.mark.parametrize(("weight", "failures"), [(FAILURE, 2), (DEATH, 3)])
def test_the_request_that_fails_a_stage_is_found_and_the_one_beside_it_is_cleared(weight, failures):
    blame, innocent, guilty = Blame(), Request(), Request()
    for _ in range(failures - 1):
        assert blame.culprit(blame.to_start([innocent, guilty]), weight) is None
    assert blame.to_start([innocent, guilty]) == [innocent]
    assert blame.is_isolating([innocent])
    innocent.suspicion = 0  # it has a new token
    assert not blame.is_isolating([innocent])
    assert blame.to_start([guilty]) == [guilty]
    assert blame.culprit([innocent, guilty], weight) is guilty
    assert innocent.suspicion == 0
