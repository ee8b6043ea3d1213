"""Chooses a model's next plan from the live fleet: whom to trust, how little to move, and how long to wait."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

from ..engine.errors import LayerlineError
from ..proto import worker_pb2 as pb
from .fleet import Fleet
from .pipeline import Pipeline
from .planning.continuity import Held, Layout, Past, gentlest, layouts_of
from .planning.demand import Demand
from .planning.placement import USABLE_CONTEXT, NotYetError, place
from .planning.plan import Plan
from .planning.supply import Supply
from .policy import ModelPolicy
from .setbacks import Setbacks

_LINK_PATIENCE = 0.4  # of the time for silence: a broken link is often the first sign of an absence, or the last
_FLAPPING = "it keeps dropping out, so it is used only where nothing else will do"
_LEAST_SPEED = 0.25  # of the best plan's, for one that loads sooner. A recovery is improved on later
_LEAST_CONTEXT = 0.9  # likewise, after a restart


class Planner:
    def __init__(self, model: pb.Model, demand: Demand, fleet: Fleet) -> None:
        self.setbacks = Setbacks()
        self._model, self._demand, self._fleet = model, demand, fleet

    def best(self, policy: ModelPolicy, supply: Supply, tokens: int, exact: int | None) -> tuple[Plan, Supply]:
        """With the part of `supply` that it was chosen from. Doubtful workers are used if `tokens` need them."""
        found, problem = None, None
        for trusted in self._circles(supply):
            try:
                if exact and len(trusted.workers) < exact:
                    raise NotYetError(f"{len(trusted.workers)} of {exact} workers have joined")
                plan = place(self._demand, policy, trusted, use_all=exact is not None)
            except LayerlineError as error:
                problem = error
                continue
            if self._demand.request_tokens(plan.context) > tokens:
                return plan, trusted
            found = found or (plan, trusted)
        if found is None:
            raise problem or NotYetError("there is no plan")
        return found

    def successor(self, policy: ModelPolicy, supply: Supply, past: Past, best: Plan, wanted_tokens: int) -> Plan:
        """The plan to carry out instead of `best`, when layers are already in place."""
        if policy.stages or not past.layouts:
            return best
        wanted = max(USABLE_CONTEXT, wanted_tokens)
        if past.plan:
            return gentlest(self._demand, policy, supply, past, best, min(wanted, past.plan.context), _LEAST_SPEED)
        return gentlest(self._demand, policy, supply, past, best, int(_LEAST_CONTEXT * min(wanted, best.context)), 0)

    def past(self, plan: Plan | None, goal: str) -> Past:
        """With no plan of its own yet, a coordinator goes by what the workers held for an earlier one."""
        stored = {name: member.stored.get(self._model.key, ()) for name, member in self._fleet.members.items()}
        return Past(layouts_of(plan) if plan else self._held_layouts(goal), stored, plan)

    def end_of_patience(self, interrupted: list[Pipeline], cost: float, most: float) -> float:
        """Waiting for as long as a new plan would take to catch up at most doubles the pause, whatever happens."""
        absent = [member for pipeline in interrupted for member in pipeline.members if member.is_away]
        if any(self._fleet.is_flapping(member) or self._fleet.is_draining(member) for member in absent):
            return 0
        since = min(pipeline.interrupted_at for pipeline in interrupted)
        until = min((member.last_heard for member in absent), default=since) + cost
        if not absent:
            until = max(until, max(p.last_change for p in interrupted) + _LINK_PATIENCE * self._fleet.silence)
        return min(until, since + most)

    def doubts(self) -> dict[str, str]:
        flapping = (name for name, member in self._fleet.members.items() if self._fleet.is_flapping(member))
        return dict.fromkeys(flapping, _FLAPPING) | self.setbacks.reasons()

    def _circles(self, supply: Supply) -> Iterator[Supply]:
        """Ever wider."""
        earlier = None
        for left_out in self.doubts(), self.setbacks.reasons(), self.setbacks.resting():
            workers = [name for name in supply.workers if name not in left_out]
            if workers != earlier:
                yield supply.only(workers)
            earlier = workers

    def _held_layouts(self, goal: str) -> list[Layout]:
        """Those that cover the model."""
        by_epoch: dict[int, list[Held]] = defaultdict(list)
        for member in self._fleet.present():
            for holding in member.hello.holdings:
                is_same = (holding.file_identity, holding.goal) == (self._model.file_identity, goal)
                if is_same and self._model.key in member.speeds:
                    layers = range(holding.first_layer, holding.last_layer + 1)
                    by_epoch[holding.epoch] += [Held(member.name, layers)] * bool(layers)
        layouts = (sorted(layout, key=lambda held: held.layers.start) for layout in by_epoch.values())
        ends = Held("", range(0)), Held("", range(self._demand.layers, self._demand.layers))
        return [
            layout
            for layout in layouts
            if all(a.layers.stop == b.layers.start for a, b in pairwise([ends[0], *layout, ends[1]]))
        ]
