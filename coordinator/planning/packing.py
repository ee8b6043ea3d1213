"""Packing: plans for several models at once, which never count the same memory twice."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import permutations
from typing import Literal, NamedTuple

from ...engine.errors import LayerlineError
from ...engine.graph.batch import Limits
from ..config.schema import ModelPolicy
from .demand import LEAST_STATES, Demand
from .placement import place
from .plan import Plan, Replica
from .supply import Node, Supply

_EXACT_MODELS = 3  # up to here every order is tried
_SMALL_SEARCH = 12  # orders times devices, up to which the first model tries other places too


class Pool(NamedTuple):
    """Memory that models compete for."""

    worker: str
    device_index: int
    part: Literal["device", "helper", "offload"] = "device"  # offloaded pages are on the worker's host, index -1


Usage = Counter[Pool]  # in bytes


@dataclass(frozen=True, eq=False)
class Claim:
    """A model that fits when it is alone."""

    policy: ModelPolicy
    demand: Demand
    supply: Supply  # all that it may use, with the speeds that were measured on its own layers
    alone: Plan
    least_context: int  # with less than this it would rather take turns
    tried: dict[object, Plan | None] = field(default_factory=dict)  # searches overlap, and hold up the event loop

    @property
    def weights(self) -> float:
        return float(self.demand.total.weights[0, -1])


Packing = dict[Claim, Plan]


def usage_of(demand: Demand, replicas: Iterable[Replica]) -> Usage:
    usage = Usage()
    for replica in replicas:
        for node, layers in replica.stages:
            ends = layers.start, layers.stop
            for pool, (part, needs) in zip(_pools(node), demand.shares(node), strict=False):
                cache = demand.cache_bytes(needs, replica.pages, replica.window_pages) + replica.states * needs.state
                usage[pool] += math.ceil((needs.weights + cache)[ends]) + demand.scratch(part.rows)
                usage[pool] += demand.more_outputs(replica.running)
            usage[_pools(node)[0]] += replica.draft_head_bytes(demand, layers)
            offloaded = demand.cache_bytes(demand.total, replica.host_pages, replica.host_window_pages)
            usage[Pool(node.worker, -1, "offload")] += math.ceil(offloaded[ends])
    return +usage


def total_usage(packing: Packing) -> Usage:
    return sum((usage_of(claim.demand, plan.replicas) for claim, plan in packing.items()), Usage())


def left_over(supply: Supply, taken: Usage, least: int = 0) -> Supply:
    def less(node: Node, size: int) -> Node:
        offloaded = taken[Pool(node.worker, -1, "offload")]
        memory = max(least, node.memory - size - offloaded * node.is_host)
        host_memory = node.host_memory and max(least, node.host_memory - offloaded)
        return replace(node, memory=memory, host_memory=host_memory)

    def shrunk(node: Node) -> Node:
        own, helper = _pools(node)
        return replace(less(node, taken[own]), helper=node.helper and less(node.helper, taken[helper]))

    return replace(supply, nodes=tuple(map(shrunk, supply.nodes))) if taken else supply


def is_overdrawn(supply: Supply, taken: Usage) -> bool:
    parts = (part for node in left_over(supply, taken, least=-1).nodes for part in (node, node.helper) if part)
    return any(min(part.memory, part.host_memory or 0) < 0 for part in parts)


def score(packing: Packing) -> float:
    """The log of the product of the speeds, so a tenth of a slow model's speed counts as much as of a fast one's."""
    return sum(math.log(plan.rate(claim.policy.goal)) for claim, plan in packing.items())


def pack(claims: Sequence[Claim], taken: Usage) -> Packing | None:
    """Each model in turn takes its best place in what is left, with its least context. Then the caches grow.

    A token's time is linear in the layers on each device, so the best packing serves one model or another first,
    but for what whole layers and hops change.
    """
    if len(claims) == 1:
        plan = _placed(claims[0], claims[0].policy, taken)
        return plan and {claims[0]: plan}
    by_size = sorted(claims, key=lambda claim: claim.weights)
    orders = list(
        permutations(claims) if len(claims) <= _EXACT_MODELS else map(tuple, (claims, by_size, by_size[::-1]))
    )
    is_small = len(orders) * max(len(claim.supply.nodes) for claim in claims) <= _SMALL_SEARCH
    openings = {first: _openings(first, taken, is_small) for first in {order[0] for order in orders}}
    packings = (_completed({first: plan}, rest, taken) for first, *rest in orders for plan in openings[first])
    best = max(filter(None, packings), key=score, default=None)
    return best and _grown({claim: best[claim] for claim in claims}, taken)


def _openings(claim: Claim, taken: Usage, tries_others: bool) -> list[Plan]:
    """Its best place, and those that leave one of its devices, or a layer's room there, to the models after it."""
    best = _smallest(claim, taken)
    if not (best and tries_others):
        return [best] if best else []
    used = usage_of(claim.demand, best.replicas)
    left = {_pools(node)[0]: node.memory for node, _ in best.replicas[0].stages}
    withheld = (Usage({pool: size}) for pool, memory in left.items() for size in (memory, memory - used[pool] + 1))
    plans = [best, *filter(None, (_smallest(claim, taken + more) for more in withheld))]
    return list({tuple(plan.replicas[0].layout): plan for plan in plans}.values())


def _completed(packing: Packing, rest: Sequence[Claim], taken: Usage) -> Packing | None:
    for claim in rest:
        if not (plan := _smallest(claim, taken + total_usage(packing))):
            return None
        packing = packing | {claim: plan}
    return packing


def _smallest(claim: Claim, taken: Usage) -> Plan | None:
    """One replica, with nothing that it could do without."""
    policy, demand = claim.policy, claim.demand
    context = policy.context or claim.least_context
    least = {"context": context, "cache_tokens": policy.cache_tokens or context, "goal": "latency"}
    if plan := _placed(claim, policy.model_copy(update=least), taken):
        (replica,) = plan.replicas
        windows, states = demand.least_window_pages(replica.pages), min(replica.states, LEAST_STATES)
        running = min(replica.running, policy.max_running or Limits.sequences)
        replica = replace(replica, window_pages=windows, states=states, running=running, has_draft_head=False)
        return replace(plan, replicas=(replica,))
    return None


def _grown(packing: Packing, taken: Usage) -> Packing | None:
    """First each model gets an even share of the free memory around it, and then whatever the others have left."""
    for is_even in True, False:
        waiting = list(packing)
        while waiting:
            claim = waiting.pop(0)
            others = taken + total_usage({other: plan for other, plan in packing.items() if other is not claim})
            if is_even:
                others += _shares_of([total_usage({other: packing[other]}) for other in waiting], claim, packing, taken)
            plan = _placed(claim, claim.policy, others)
            if plan and plan.context >= claim.least_context:
                packing[claim] = plan
            elif not is_even:
                return None
    return packing


def _shares_of(waiting: Sequence[Usage], claim: Claim, packing: Packing, taken: Usage) -> Usage:
    """The free memory that `claim` leaves to models that have yet to grow."""
    shares = Usage()
    for node in left_over(claim.supply, taken + total_usage(packing)).nodes:
        for pool, part in zip(_pools(node), filter(None, (node, node.helper)), strict=False):
            count = sum(pool in usage for usage in waiting)
            shares[pool] = part.memory * count // (count + 1)
    return shares


def _placed(claim: Claim, policy: ModelPolicy, taken: Usage) -> Plan | None:
    supply = left_over(claim.supply, taken)
    offered = sum(part.memory for node in supply.nodes for part, _ in claim.demand.shares(node))
    key = policy.context, policy.cache_tokens, policy.goal, supply.nodes
    if key not in claim.tried and offered >= claim.weights:
        claim.tried[key] = None
        with suppress(LayerlineError):
            claim.tried[key] = place(claim.demand, policy, supply)
    return claim.tried.get(key)


def _pools(node: Node) -> tuple[Pool, Pool]:
    own = Pool(node.worker, node.device_index)
    if node.helper and node.ram_layers:  # that CPU may hold other models' layers too
        return own, Pool(node.worker, node.helper.device_index)
    return own, own._replace(part="helper")
