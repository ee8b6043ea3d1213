"""A plan, and what it is expected to take and to give."""

from dataclasses import dataclass, field
from itertools import pairwise

from ...engine.batch import Limits
from ...engine.speed import GROUP_ROWS
from .demand import LEAST_STATES, Demand
from .search import Stage, Stages, hop_bytes, stage_seconds
from .supply import Supply

_MOST_HOST_PAGES = 1 << 20
_MOST_STATES = Limits.sequences + 16  # the rest hold snapshots, even under full load


@dataclass(frozen=True)
class Replica:
    """One copy of the model."""

    stages: Stages
    pages: int
    single_rate: float  # predicted tokens a second of one stream
    total_rate: float  # and of a full decode group per stage
    states: int = 0  # slots of recurrent state
    host_pages: int = 0

    @classmethod
    def of(cls, demand: Demand, supply: Supply, stages: Stages, pages: int) -> "Replica":
        single, batched = (_lap_parts(demand, supply, stages, batched) for batched in (False, True))
        step = max(*batched[: len(stages)], sum(batched) / len(stages))
        states, host_pages = _states(demand, stages, pages), _host_pages(demand, stages)
        return cls(stages, pages, 1 / sum(single), GROUP_ROWS / step, states, host_pages)

    @property
    def layout(self) -> list[tuple[str, int, range]]:
        return [(node.worker, node.slot, layers) for node, layers in self.stages]


@dataclass(frozen=True)
class Plan:
    replicas: tuple[Replica, ...]
    context: int
    spares: dict[str, str] = field(default_factory=dict)  # worker -> why it holds nothing

    def rate(self, goal: str) -> float:
        return self.replicas[0].single_rate if goal == "latency" else sum(copy.total_rate for copy in self.replicas)


def stage_bytes(demand: Demand, stage: Stage, pages: int, states: int = 0) -> dict[str, int]:
    """On the stage's own device."""
    needs, ends = demand.needs(stage.node.overrides, False), (stage.layers.start, stage.layers.stop)
    return {
        "weights": int(needs.weights[ends]),
        "cache": int(needs.page[ends]) * pages + int(needs.state[ends]) * states,
        "scratch": demand.scratch(stage.node.rows),
    }


def share_a_device(stages: Stages) -> bool:
    """Such stages cannot be given its free memory, for each would count it."""
    return len({(node.worker, node.slot) for node, _ in stages}) < len(stages)


def _states(demand: Demand, stages: Stages, pages: int) -> int:
    """As many as the memory holds that the pages leave over."""
    if not demand.total.state[0, -1]:
        return 0
    spare = 0 if share_a_device(stages) else _MOST_STATES - LEAST_STATES
    for node, layers in stages:
        ends = layers.start, layers.stop
        for part, needs in demand.shares(node):
            free = part.memory - demand.scratch(part.rows) - needs.fixed[ends] - pages * needs.page[ends]
            spare = min(spare, int(free // needs.state[ends]) if needs.state[ends] else spare)
    return LEAST_STATES + max(0, spare)


def _host_pages(demand: Demand, stages: Stages) -> int:
    """As many as `kv_offload` allows each stage, and its host has room for."""
    size, counts = demand.features.kv_offload, [_MOST_HOST_PAGES]
    for node, layers in stages:
        room = size if node.host_memory is None else min(size, node.host_memory)
        counts.append(int(room // max(1, demand.total.page[layers.start, layers.stop])))
    return min(counts)


def _lap_parts(demand: Demand, supply: Supply, stages: Stages, batched: bool) -> list[float]:
    """The seconds of each stage, then of each hop."""
    nodes = [node for node, _ in stages]
    return [
        *(float(stage_seconds(demand, node, batched)[layers.start, layers.stop]) for node, layers in stages),
        *(supply.hop_seconds(source, target, hop_bytes(demand, batched)) for source, target in pairwise(nodes)),
        supply.hop_seconds(nodes[-1], nodes[0], 0),
    ]
