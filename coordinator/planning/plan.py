"""A plan, and what it is expected to take and to give."""

from dataclasses import dataclass, field
from itertools import pairwise

from ...engine.speed import GROUP_ROWS
from .demand import Demand
from .search import Stage, Stages, hop_bytes, stage_seconds
from .supply import Supply


@dataclass(frozen=True)
class Replica:
    """One copy of the model."""

    stages: Stages
    pages: int
    single_rate: float  # predicted tokens a second of one stream
    total_rate: float  # and of a full decode group per stage

    @classmethod
    def of(cls, demand: Demand, supply: Supply, stages: Stages, pages: int) -> "Replica":
        single, batched = (_lap_parts(demand, supply, stages, batched) for batched in (False, True))
        step = max(*batched[: len(stages)], sum(batched) / len(stages))
        return cls(stages, pages, 1 / sum(single), GROUP_ROWS / step)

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


def stage_bytes(demand: Demand, stage: Stage, pages: int) -> dict[str, int]:
    """On the stage's own device."""
    needs, ends = demand.needs(stage.node.overrides, False), (stage.layers.start, stage.layers.stop)
    return {
        "weights": int(needs.weights[ends]),
        "cache": int(needs.page[ends]) * pages,
        "scratch": demand.scratch(stage.node.rows),
    }


def _lap_parts(demand: Demand, supply: Supply, stages: Stages, batched: bool) -> list[float]:
    """The seconds of each stage, then of each hop."""
    nodes = [node for node, _ in stages]
    return [
        *(float(stage_seconds(demand, node, batched)[layers.start, layers.stop]) for node, layers in stages),
        *(supply.hop_seconds(source, target, hop_bytes(demand, batched)) for source, target in pairwise(nodes)),
        supply.hop_seconds(nodes[-1], nodes[0], 0),
    ]
