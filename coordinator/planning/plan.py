"""A plan, and what it is expected to take and to give."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from operator import attrgetter

import numpy as np

from ...engine.graph.batch import Limits
from ...engine.kv_cache.pages import PAGE_TOKENS
from ...engine.runtime.speed import GROUP_ROWS
from .demand import LEAST_STATES, Demand, Needs, Table
from .prefill import step_rows
from .search import PlannedStage, Stages, hop_bytes, stage_seconds
from .supply import Supply

_MOST_HOST_PAGES = 1 << 20
_SNAPSHOTS = 16  # slots of recurrent state beyond the running requests'
_MOST_RUNNING = 512  # unless more are asked for
_LEAST_TOKENS = 128  # of cache that a running request is expected to need


@dataclass(frozen=True)
class Replica:
    """One copy of the model."""

    stages: Stages
    pages: int
    single_rate: float  # predicted tokens a second of one stream
    total_rate: float  # and of a full decode group per stage
    states: int = 0  # slots of recurrent state
    window_pages: int = 0  # of the sliding-window layers
    host_pages: int = 0
    host_window_pages: int = 0
    running: int = Limits.sequences  # requests at once
    has_draft_head: bool = False  # on its last stage

    @classmethod
    def of(
        cls,
        demand: Demand,
        supply: Supply,
        stages: Stages,
        pages: int,
        wanted_window_pages: int = 0,
        max_running: int | None = None,
    ) -> "Replica":
        """Memory that the pages leave over goes to a draft head, to more windows, as far as they are wanted, to states,
        and to the logits of more requests. Memory for those of `max_running` has been set aside already.
        """
        single, batched = (_iteration_parts(demand, supply, stages, batched) for batched in (False, True))
        step = max(*batched[: len(stages)], sum(batched) / len(stages))
        windows, states = demand.least_window_pages(pages), 0
        rest = _beside_draft_head(demand, stages, pages, windows, max(windows, min(pages, wanted_window_pages)))
        has_draft_head, rest = rest is not None, rest or stages
        if (more := min(pages, wanted_window_pages) - windows) > 0:
            windows += _more_that_fit(demand, rest, pages, windows, attrgetter("window_page"), more)
        if demand.total.state[0, -1]:
            more = (max_running or Limits.sequences) + _SNAPSHOTS - LEAST_STATES
            states = LEAST_STATES + _more_that_fit(demand, rest, pages, windows, attrgetter("state"), more)
        on_host = _host_pages(demand, stages, windows / pages)
        rates = 1 / sum(single), GROUP_ROWS / step
        rows = step_rows(demand, stages)
        running = min(rows, max_running) if max_running else Limits.sequences
        # Half of a step's rows stay free for prompts.
        if (
            not (max_running or states)
            and (most := min(_MOST_RUNNING, rows // 2, pages * PAGE_TOKENS // _LEAST_TOKENS)) > running
        ):
            size = np.full_like(demand.total.state, demand.output_bytes)
            running += _more_that_fit(demand, rest, pages, windows, lambda _: size, most - running)
        return cls(stages, pages, *rates, states, windows, on_host, on_host * windows // pages, running, has_draft_head)

    def draft_head_bytes(self, demand: Demand, layers: range) -> int:
        """On the stage with these layers."""
        node, last = self.stages[-1]
        is_there = self.has_draft_head and layers == last
        return demand.draft_head_bytes(node, last, self.pages, self.window_pages) if is_there else 0

    def limits(self, context: int, rows: int) -> Limits:
        """Sliding-window layers whose pool is as large as the full one simply share its block tables."""
        limits = Limits(self.pages, context, rows, max(self.running, Limits.sequences), self.states, self.host_pages)
        if 0 < self.window_pages < self.pages:
            return replace(limits, window_pages=self.window_pages, host_window_pages=self.host_window_pages)
        return limits

    @property
    def layout(self) -> list[tuple[str, int, range]]:
        return [(node.worker, node.device_index, layers) for node, layers in self.stages]


@dataclass(frozen=True)
class Plan:
    replicas: tuple[Replica, ...]
    context: int
    spares: dict[str, str] = field(default_factory=dict)  # worker -> why it holds nothing

    def rate(self, goal: str) -> float:
        return self.replicas[0].single_rate if goal == "latency" else sum(copy.total_rate for copy in self.replicas)


def stage_bytes(demand: Demand, stage: PlannedStage, replica: Replica) -> dict[str, int]:
    """On the stage's own device."""
    needs, ends = demand.shares(stage.node)[0][1], (stage.layers.start, stage.layers.stop)
    return {
        "weights": int(needs.weights[ends]) + replica.draft_head_bytes(demand, stage.layers),
        "cache": int(
            (demand.cache_bytes(needs, replica.pages, replica.window_pages) + replica.states * needs.state)[ends]
        ),
        "scratch": demand.scratch(stage.node.rows) + demand.more_outputs(replica.running),
    }


def host_bytes(demand: Demand, stage: PlannedStage) -> int:
    """Of the weights that a GPU leaves in host memory."""
    return sum(int(needs.weights[stage.layers.start, stage.layers.stop]) for _, needs in demand.shares(stage.node)[1:])


def share_a_device(stages: Stages) -> bool:
    """Such stages cannot be given its free memory, for each would count it."""
    return len({(node.worker, node.device_index) for node, _ in stages}) < len(stages)


def _beside_draft_head(demand: Demand, stages: Stages, pages: int, windows: int, most_windows: int) -> Stages | None:
    """The stages with the memory that the head leaves, if there is room for it."""
    node, layers = stages[-1]
    size = demand.draft_head_bytes(node, layers, pages, most_windows)
    if not size or share_a_device(stages):
        return None
    needs = demand.shares(node)[0][1]
    held = (needs.fixed + demand.cache_bytes(needs, pages, windows))[layers.start, layers.stop]
    fits = held + demand.scratch(node.rows) + size <= node.memory
    return (*stages[:-1], PlannedStage(replace(node, memory=node.memory - size), layers)) if fits else None


def _more_that_fit(
    demand: Demand, stages: Stages, pages: int, window_pages: int, size: Callable[[Needs], Table], most: int
) -> int:
    """How many more things of that size every stage has room for, beside its caches."""
    more = 0 if share_a_device(stages) else most
    for node, layers in stages:
        ends = layers.start, layers.stop
        for part, needs in demand.shares(node):
            free = (
                part.memory
                - demand.scratch(part.rows)
                - (needs.fixed + demand.cache_bytes(needs, pages, window_pages))[ends]
            )
            more = min(more, int(free // size(needs)[ends]) if size(needs)[ends] else more)
    return max(0, more)


def _host_pages(demand: Demand, stages: Stages, window_share: float) -> int:
    """As many as `kv_offload` allows each stage, and its host has room for. Window pages go in proportion."""
    size, counts = demand.features.kv_offload, [_MOST_HOST_PAGES]
    page = demand.total.page + window_share * demand.total.window_page
    for node, layers in stages:
        room = size if node.host_memory is None else min(size, node.host_memory)
        counts.append(int(room // max(1, page[layers.start, layers.stop])))
    return min(counts)


def _iteration_parts(demand: Demand, supply: Supply, stages: Stages, batched: bool) -> list[float]:
    """The seconds of each stage, then of each hop."""
    nodes = [node for node, _ in stages]
    return [
        *(float(stage_seconds(demand, node, batched)[layers.start, layers.stop]) for node, layers in stages),
        *(supply.hop_seconds(source, target, hop_bytes(demand, batched)) for source, target in pairwise(nodes)),
        supply.hop_seconds(nodes[-1], nodes[0], 0),
    ]
