"""Plans that leave layers where they are, and what it costs to go from one plan to another."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby, islice, product
from typing import NamedTuple

from ...engine.errors import LayerlineError
from ...engine.kv_cache.pages import PAGE_TOKENS
from ..config.schema import ModelPolicy, PinnedStage
from .demand import Demand
from .placement import NEARLY_AS_FAST, USABLE_CONTEXT, place
from .plan import Plan
from .supply import Supply

LITTLE_GAIN = "moving layers to it would gain too little"

WORTH_A_MOVE = 1.1  # a new plan must beat one that works by this much
_WORTH_A_SHORTER_CONTEXT = 1.5
_SUBSTITUTIONS = 24  # that are tried for a replica
LOAD_SPEED = 1e9  # bytes a second, from a worker's disk into its device
_FASTEST_FETCH = 400e6


class Held(NamedTuple):
    worker: str
    layers: range


Layout = Sequence[Held]  # of one replica


@dataclass(frozen=True)
class Past:
    """Where a model's weights are now."""

    layouts: Sequence[Layout]  # in memory, or on workers that have gone
    stored: Mapping[str, Collection[int]]  # by worker: layers on its disk
    plan: Plan | None = None  # whose context and cache size may be kept, so that no survivor loads again
    was_unloaded: bool = False  # then the layouts are only on their workers' disks

    def missing(self, worker: str, layers: range) -> list[int]:
        return [layer for layer in layers if layer not in self.stored.get(worker, ())]


def layouts_of(plan: Plan) -> list[Layout]:
    return [[Held(node.worker, layers) for node, layers in replica.stages] for replica in plan.replicas]


def loading_seconds(demand: Demand, supply: Supply, past: Past, plan: Plan) -> float:
    weights, seconds = demand.total.weights, 0.0
    for worker, layers in (stage for layout in layouts_of(plan) for stage in layout):
        if not any((worker, layers) in layout for layout in past.layouts):
            speeds = [link.speed for pair, link in supply.links.items() if link and worker in pair]
            fetched = sum(weights[layer, layer + 1] for layer in past.missing(worker, layers))
            seconds += fetched / min(max(speeds, default=supply.default_link.speed), _FASTEST_FETCH)
            seconds += weights[layers.start, layers.stop] / LOAD_SPEED
    return float(seconds)


def gentlest(
    demand: Demand, model: ModelPolicy, supply: Supply, past: Past, best: Plan, context: int, share: float
) -> Plan:
    """The plan that is soonest loaded, of those with so much context and that share of the best one's speed."""
    candidates = [
        plan
        for plan in _successors(demand, model, supply, past)
        if plan.context >= min(context, best.context) and plan.rate(model.goal) >= share * best.rate(model.goal)
    ]
    chosen = min([*candidates, best], key=lambda plan: loading_seconds(demand, supply, past, plan))
    return replace(chosen, spares=spares_beside(chosen, best, supply))


def spares_beside(plan: Plan, best: Plan, supply: Supply) -> dict[str, str]:
    used = {worker for layout in layouts_of(plan) for worker, _ in layout}
    return {name: best.spares.get(name, LITTLE_GAIN) for name in supply.workers if name not in used}


def is_worth_a_move(old: Plan, new: Plan, goal: str) -> bool:
    gain, growth = new.rate(goal) / old.rate(goal), new.context / old.context
    if min(old.context, new.context) < USABLE_CONTEXT and not 1 / WORTH_A_MOVE < growth < WORTH_A_MOVE:
        return growth > 1  # as in planning, a usable context comes before speed
    if growth < 1:
        return gain > _WORTH_A_SHORTER_CONTEXT
    return gain > WORTH_A_MOVE or (growth > WORTH_A_MOVE and gain >= NEARLY_AS_FAST)


def _successors(demand: Demand, model: ModelPolicy, supply: Supply, past: Past) -> Iterator[Plan]:
    """First with spares in the places of those who are gone; then with new cuts, but the survivors in their order."""
    used = list(dict.fromkeys(worker for layout in past.layouts for worker, _ in layout))
    spares = [name for name in supply.workers if name not in used]
    order = [name for old in used for name in ([old] if old in supply.workers else spares)] + spares
    mended: list[Plan] = []
    for index, layout in enumerate(past.layouts):
        sizes: list[dict[str, int]] = [{}]
        if past.plan:
            tokens = past.plan.replicas[index].pages * PAGE_TOKENS
            sizes.insert(0, {"context": past.plan.context, "cache_tokens": tokens})
        attempts = (
            model.model_copy(update={"stages": pins, **size})
            for size in sizes
            for pins in islice(_substitutions(demand, supply, past, layout, spares), _SUBSTITUTIONS)
        )
        if plan := next(filter(None, (_attempt(demand, attempt, supply) for attempt in attempts)), None):
            mended.append(plan)
            spares = [name for name in spares if name in plan.spares]
    if mended:
        yield Plan(tuple(plan.replicas[0] for plan in mended), min(plan.context for plan in mended))
    nodes = tuple(sorted(supply.nodes, key=lambda node: order.index(node.worker)))
    if len(past.layouts) == 1 and (plan := _attempt(demand, model, replace(supply, nodes=nodes, is_ordered=True))):
        yield plan


def _substitutions(
    demand: Demand, supply: Supply, past: Past, layout: Layout, spares: list[str]
) -> Iterator[tuple[PinnedStage, ...]]:
    runs = [(worker, [held.layers for held in run]) for worker, run in groupby(layout, key=lambda held: held.worker)]
    ranges = [range(parts[0].start, parts[-1].stop) for _, parts in runs]

    def stand_ins(layers: range) -> list[str]:
        needed, nodes = demand.total.weights[layers.start, layers.stop], {s: supply.only([s]).nodes for s in spares}
        able = [s for s in spares if sum(part.memory for n in nodes[s] for part, _ in demand.shares(n)) > needed]
        return sorted(able, key=lambda name: (len(past.missing(name, layers)), -nodes[name][0].speed.single))[:4]

    choices = [[w] if w in supply.workers else stand_ins(layers) for (w, _), layers in zip(runs, ranges, strict=True)]
    for workers in islice(product(*choices), 4096):
        if len(set(workers)) == len(workers):
            yield tuple(PinnedStage(worker=w, layers=(r[0], r[-1])) for w, r in zip(workers, ranges, strict=True))


def _attempt(demand: Demand, model: ModelPolicy, supply: Supply) -> Plan | None:
    with suppress(LayerlineError):
        return place(demand, model, supply)
    return None
