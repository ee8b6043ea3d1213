"""Chooses a model's next plan: which workers to trust, and how little to move."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import count, pairwise

from ...engine.errors import LayerlineError
from ..config.schema import ModelPolicy
from .demand import Demand
from .placement import USABLE_CONTEXT, NotYetError, place
from .plan import Plan
from .replanning import Held, Layout, Past, gentlest
from .supply import Supply

_LEAST_SPEED = 0.25  # of the best plan's, for one that loads sooner. A recovery is improved on later
_NEARLY_ALL = 0.9  # of its context after a restart, and of its speed too after a swap


def best_plan(
    demand: Demand,
    policy: ModelPolicy,
    supply: Supply,
    exclusions: Sequence[Collection[str]],
    tokens: int = 0,
    exact_workers: int | None = None,
) -> tuple[Plan, Supply]:
    """With the part of `supply` that it was chosen from.

    `exclusions` are sets of workers to do without, ever smaller. The first that leaves room for `tokens` is used.
    """
    found, problem = None, None
    for trusted in _without_each(supply, exclusions):
        try:
            if exact_workers and len(trusted.workers) < exact_workers:
                raise NotYetError(f"{len(trusted.workers)} of {exact_workers} workers have joined")
            plan = place(demand, policy, trusted, use_all=exact_workers is not None)
        except LayerlineError as error:
            problem = error
            continue
        if demand.request_tokens(plan.context) > tokens:
            return plan, trusted
        found = found or (plan, trusted)
    if found is None:
        raise problem or NotYetError("there is no plan")
    return found


def successor(demand: Demand, policy: ModelPolicy, supply: Supply, past: Past, best: Plan, wanted_tokens: int) -> Plan:
    """The plan to carry out instead of `best`, when layers are already in place."""
    if policy.stages or not past.layouts:
        return best
    if past.was_unloaded:  # the same cuts need no transfer
        context = max(int(_NEARLY_ALL * best.context), min(wanted_tokens, best.context))
        return gentlest(demand, policy, supply, past, best, context, _NEARLY_ALL)
    wanted = max(USABLE_CONTEXT, wanted_tokens)
    if past.plan:
        return gentlest(demand, policy, supply, past, best, min(wanted, past.plan.context), _LEAST_SPEED)
    return gentlest(demand, policy, supply, past, best, int(_NEARLY_ALL * min(wanted, best.context)), 0)


def whole_layouts(holdings: Iterable[tuple[int, Held]], layers: int) -> list[Layout]:
    """Of what workers still hold, by the epoch of its pipeline, the sets that cover the model."""
    by_epoch: dict[int, list[Held]] = defaultdict(list)
    for epoch, held in holdings:
        by_epoch[epoch] += [held] * bool(held.layers)
    layouts = (sorted(layout, key=lambda held: held.layers.start) for layout in by_epoch.values())
    ends = Held("", range(0)), Held("", range(layers, layers))
    return [
        layout
        for layout in layouts
        if all(a.layers.stop == b.layers.start for a, b in pairwise([ends[0], *layout, ends[1]]))
    ]


def stored_layouts(stored: Mapping[str, Collection[int]], layers: int) -> list[Layout]:
    """The split that the workers' disks hold between them, if there is one: each in turn takes all that it can."""
    layout: list[Held] = []
    while (start := layout[-1].layers.stop if layout else 0) < layers:
        free = (worker for worker in stored if all(held.worker != worker for held in layout))
        runs = (Held(one, range(start, next(at for at in count(start) if at not in stored[one]))) for one in free)
        longest = max(runs, key=lambda held: len(held.layers), default=None)
        if not (longest and longest.layers):
            return []
        layout.append(longest)
    return [layout] if len(layout) > 1 else []  # a whole copy tells nothing of an earlier plan


def _without_each(supply: Supply, exclusions: Sequence[Collection[str]]) -> Iterator[Supply]:
    earlier = None
    for excluded in exclusions:
        workers = [name for name in supply.workers if name not in excluded]
        if workers != earlier:
            yield supply.only(workers)
        earlier = workers
