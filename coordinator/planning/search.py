"""Finds the best pipeline: which nodes, in which order, cut where."""

from collections.abc import Iterator, Sequence
from itertools import permutations
from typing import NamedTuple

import numpy as np

from ...engine.runtime.speed import GROUP_ROWS
from .demand import Demand, Table, range_sums
from .expert_offload import offloaded_room, offloaded_seconds, settled
from .supply import Node, Supply

STEP_SECONDS = 0.0002  # that a stage spends outside its backend
EXACT_NODES = 5  # up to here every order is tried

_LEVELLED_HEAD_SHARE = 0.5  # the output head works for every decoded token, but hardly at all during prefill
_STARTS = 3  # beyond EXACT_NODES, how many nodes get a turn as the first stage


class PlannedStage(NamedTuple):
    node: Node
    layers: range


Stages = tuple[PlannedStage, ...]


class Search:
    """With `level`, a pipeline costs what its slowest stage or hop does; otherwise the sum of them all."""

    def __init__(self, demand: Demand, supply: Supply, level: bool, use_all: bool = False) -> None:
        self._demand, self._nodes, self._use_all = demand, supply.nodes, use_all
        self._is_ordered, self._level = supply.is_ordered, level
        self._join = np.maximum if level else np.add
        share = _LEVELLED_HEAD_SHARE if level else 1
        self._seconds = [stage_seconds(demand, node, level, share) for node in self._nodes]
        least = np.minimum.reduce(self._seconds)[demand.is_legal]
        fastest = (index for index, times in enumerate(self._seconds) if (times[demand.is_legal] <= least).all())
        self._fastest = None if level or use_all else next(fastest, None)  # if it holds every layer, no split is better
        self._room = [room(demand, node) for node in self._nodes]
        size = hop_bytes(demand, level)
        self._hops = np.array([[supply.hop_seconds(a, b, size) for b in self._nodes] for a in self._nodes])
        self._token_hops = np.array([[supply.hop_seconds(a, b, 0) for b in self._nodes] for a in self._nodes])

    def best(self, pages: int, first_found: bool = False) -> Stages | None:
        stages = self._best(pages, first_found) or ()
        return tuple(PlannedStage(settled(self._demand, *stage, pages), stage.layers) for stage in stages) or None

    def _best(self, pages: int, first_found: bool) -> Stages | None:
        times = [
            time + offloaded_seconds(self._demand, node, pages, self._level) if node.ram else time
            for node, time in zip(self._nodes, self._seconds, strict=True)
        ]
        costs = [np.where(room >= pages, time, np.inf) for room, time in zip(self._room, times, strict=True)]
        if sum(int(self._demand.lengths[cost < np.inf].max(initial=0)) for cost in costs) < self._demand.layers:
            return None
        if self._fastest is not None and costs[self._fastest][0, -1] <= self._seconds[self._fastest][0, -1]:
            return (PlannedStage(self._nodes[self._fastest], range(self._demand.layers)),)
        best, best_key = None, (np.inf, 0)
        for order in self._orders():
            cost, stages = self._best_in_order(order, costs)
            if (cost, len(stages)) < best_key:
                best, best_key = stages, (cost, len(stages))
                if first_found:
                    break
        return best

    def _orders(self) -> Iterator[Sequence[int]]:
        nodes = self._nodes
        if self._use_all:
            yield range(len(nodes))
            return
        if self._is_ordered:
            yield from (range(first, len(nodes)) for first in range(len(nodes)))
            return
        by_speed = sorted(range(len(nodes)), key=lambda index: self._seconds[index][0, -1])
        if len(nodes) <= EXACT_NODES:
            yield from permutations(by_speed)
            return
        able = [index for index in by_speed if self._room[index][0].max() >= 1]
        largest = max(by_speed, key=lambda index: nodes[index].memory)
        for first in dict.fromkeys([*able[:_STARTS], largest]):
            rest = [index for index in by_speed if index != first]
            yield [first, *rest]
            tour = [first]  # to the nearest each time, which keeps sites together and steps around blocked links
            while rest:
                tour.append(rest.pop(int(self._hops[tour[-1], rest].argmin())))
            yield tour

    def _best_in_order(self, indices: Sequence[int], costs: list[Table]) -> tuple[float, Stages]:
        """The first node is used. Later ones may be skipped, apart from each worker's first if all must be used."""
        order, layers = np.array(indices), self._demand.layers
        best = np.empty((len(order), layers + 1))  # [the place of the latest stage, layers held so far]
        best[0], earliest = costs[order[0]][0], 0
        starts, sources = np.zeros(best.shape, int), np.zeros(best.shape, int)
        for place in range(1, len(order)):
            arrivals = self._join(best[earliest:place], self._hops[order[earliest:place], order[place], None])
            totals = self._join(arrivals.min(axis=0)[:, None], costs[order[place]])
            sources[place], starts[place] = arrivals.argmin(axis=0) + earliest, totals.argmin(axis=0)
            best[place] = totals[starts[place], np.arange(layers + 1)]
            if self._use_all and self._nodes[order[place]].worker != self._nodes[order[place - 1]].worker:
                earliest = place
        round_trips = self._join(best[earliest:, layers], self._token_hops[order[earliest:], order[0]])
        place, end, stages = int(round_trips.argmin()) + earliest, layers, []
        while end and round_trips.min() < np.inf:
            start = int(starts[place, end])
            stages.insert(0, PlannedStage(self._nodes[order[place]], range(start, end)))
            place, end = sources[place, start], start
        return float(round_trips.min()), tuple(stages)


def stage_seconds(demand: Demand, node: Node, batched: bool, head_share: float = 1) -> Table:
    """For one decode step."""
    times = ((needs.read + head_share * needs.head) / part.speed[batched] for part, needs in demand.shares(node))
    return sum(times, np.full(demand.lengths.shape, STEP_SECONDS))


def room(demand: Demand, node: Node) -> Table:
    """For how many pages `node` has memory beside each range; negative where it cannot hold the range."""
    is_range = demand.is_legal & (demand.lengths <= (demand.layers if node.max_layers is None else node.max_layers))
    if node.declined:
        is_range = is_range & (range_sums(layer in node.declined for layer in range(demand.layers)) == 0)
    shares = [(node, demand.uncached(node))] if node.ram else demand.shares(node)
    rooms = (
        demand.pages_within(needs, part.memory - demand.scratch(part.rows) - needs.fixed) for part, needs in shares
    )
    least = np.minimum.reduce(list(rooms))
    return np.where(is_range, np.maximum(least, offloaded_room(demand, node)) if node.ram else least, -1)


def hop_bytes(demand: Demand, batched: bool) -> int:
    return 4 * demand.width * (GROUP_ROWS if batched else 1)
