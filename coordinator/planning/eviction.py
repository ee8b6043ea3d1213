"""Eviction: which models give their memory up, or move, so that another can be loaded. Pure functions."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..config.schema import ModelPolicy
from .demand import Demand
from .packing import Claim, Usage, is_overdrawn, pack, score, total_usage, usage_of
from .placement import USABLE_CONTEXT
from .plan import Plan
from .replanning import LOAD_SPEED, WORTH_A_MOVE
from .supply import Supply

_ANSWER_TOKENS = 500  # of a typical answer
_SWAP_SECONDS = 2.0  # beside the time for the weights
ANSWER_ROOM = 2048  # in tokens, beyond the longest prompt
_ON_DEMAND_CONTEXT = 0.75  # of what it would have alone, so that a small neighbour is no reason to take turns


@dataclass(frozen=True, eq=False)
class ModelUse:
    claim: Claim | None  # None if it would not fit even alone just now
    held: Usage
    plan: Plan | None = None  # if all of that runs, or is loading
    is_pinned: bool = False
    is_busy: bool = False  # it has answers to finish first


class Change(NamedTuple):
    loads: dict[ModelUse, Plan]  # a model that is loaded already moves
    unloads: list[ModelUse]


def claim_of(policy: ModelPolicy, demand: Demand, supply: Supply, alone: Plan, longest_prompt: int = 0) -> Claim:
    """Company never costs a model the context that its clients have been using, with room for their chats to grow."""
    usual = USABLE_CONTEXT if policy.preload else max(USABLE_CONTEXT, int(_ON_DEMAND_CONTEXT * alone.context))
    is_fixed = policy.context or demand.sinks
    least = alone.context if is_fixed else min(alone.context, max(usual, longest_prompt * 3 // 2 + ANSWER_ROOM))
    return Claim(policy, demand, supply, alone, least)


def make_room(model: ModelUse, loaded: Sequence[ModelUse]) -> Change | None:
    """`loaded` is in the order of eviction, with the idle first. None if pinned models leave too little."""
    evictable = [other for other in loaded if not other.is_pinned]
    idle, poor = sum(not other.is_busy for other in evictable), list[Change]()
    for count in range(len(evictable) + 1):
        staying = [other for other in loaded if other not in evictable[:count]]
        for loads in _packings([model], staying, moves_busy=count >= idle):
            if _beats_taking_turns(loads, loaded):
                return Change(loads, _in_the_way(evictable[:count], loads, staying))
            poor.append(Change(loads, evictable[:count]))
    fastest = max((change.loads[model].rate("latency") for change in poor), default=0)
    return next((change for change in poor if change.loads[model].rate("latency") * WORTH_A_MOVE >= fastest), None)


def fit_beside(model: ModelUse, loaded: Sequence[ModelUse]) -> Change | None:
    """Disturbs nobody."""
    loads = _packed([model], loaded)
    return Change(loads, []) if loads and _beats_taking_turns(loads, loaded) else None


def preload(models: Sequence[ModelUse], loaded: Sequence[ModelUse]) -> Change:
    """As many as go together, the earlier first. Idle models may move for them, but none is unloaded."""
    chosen, best = list[ModelUse](), dict[ModelUse, Plan]()
    for model in models:
        packings = _packings([*chosen, model], loaded, moves_busy=False)
        if loads := next((one for one in packings if model.is_pinned or _beats_taking_turns(one, loaded)), None):
            chosen, best = [*chosen, model], loads
    return Change(best, [])


def repack(loaded: Sequence[ModelUse]) -> Change:
    """Moves idle models, if the fleet has changed so that they would be faster elsewhere."""
    present = {one: (one.claim, one.plan) for one in loaded if one.claim and one.plan and not one.is_busy}
    loads = _packed(list(present), [one for one in loaded if one not in present]) if len(present) > 1 else None
    moved = {present[one][0]: plan for one, plan in (loads or {}).items()}
    gain = score(moved) - score({claim: plan for claim, plan in present.values() if claim in moved})
    return Change(loads if loads and gain > math.log(WORTH_A_MOVE) else {}, [])


def _packings(models: list[ModelUse], loaded: Sequence[ModelUse], moves_busy: bool) -> Iterator[dict[ModelUse, Plan]]:
    """First with all of `loaded` where they are."""
    idle = tuple(other for other in loaded if other.claim and not other.is_busy)
    for movers in dict.fromkeys([(), idle, tuple(other for other in loaded if other.claim) if moves_busy else ()]):
        if loads := _packed([*models, *movers], [other for other in loaded if other not in movers]):
            yield loads


def _packed(models: Sequence[ModelUse], fixed: Sequence[ModelUse]) -> dict[ModelUse, Plan] | None:
    """Leaves out a model that can stay as it is."""
    claims = {model.claim: model for model in models if model.claim}
    packing = len(claims) == len(models) and pack(list(claims), sum((other.held for other in fixed), Usage()))
    if not packing:
        return None
    return {
        model: packing[claim]
        for claim, model in claims.items()
        if not (model.plan and _is_as_good(model, claim, model.plan, packing[claim]))
    }


def _is_as_good(model: ModelUse, claim: Claim, old: Plan, new: Plan) -> bool:
    is_same_split = [one.layout for one in old.replicas] == [one.layout for one in new.replicas]
    return is_same_split and model.held <= usage_of(claim.demand, new.replicas)


def _beats_taking_turns(loads: dict[ModelUse, Plan], loaded: Sequence[ModelUse]) -> bool:
    """For each model: it has its context, and a typical answer loses less time than a swap would take."""
    claims = [model.claim for model in {*loads, *loaded} if model.claim]
    for claim, plan in ((model.claim, plan) for model, plan in loads.items() if model.claim):
        largest = max((other.weights for other in claims if other is not claim), default=0)
        goal = claim.policy.goal
        lost = _ANSWER_TOKENS * (1 / plan.rate(goal) - 1 / claim.alone.rate(goal))
        if plan.context < claim.least_context or lost > _SWAP_SECONDS + (claim.weights + largest) / LOAD_SPEED:
            return False
    return True


def _in_the_way(victims: list[ModelUse], loads: dict[ModelUse, Plan], staying: Sequence[ModelUse]) -> list[ModelUse]:
    """Spares those that the new plans leave room for, the most recently used first."""
    claims = {model.claim: plan for model, plan in loads.items() if model.claim}
    taken = sum((other.held for other in staying if other not in loads), total_usage(claims))
    needed = []
    for victim in reversed(victims):
        if any(is_overdrawn(claim.supply, taken + victim.held) for claim in claims):
            needed.append(victim)
        else:
            taken += victim.held
    return needed
