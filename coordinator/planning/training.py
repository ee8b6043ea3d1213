"""Placement for a training job: which devices take which layers, and how many tokens a micro-batch may have."""

import math
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import NamedTuple

from ...engine.graph.training_program import Sizes
from ...engine.training.footprint import TrainingFootprint
from ...engine.units import ceil_div, format_size
from .supply import Node, Supply

_CPU_TOKENS, _GPU_TOKENS = 256, 4096  # of a micro-batch. More gain nothing
_LEAST_SHARE = 8  # and under an eighth of that wastes the device
_MICRO_BATCHES_A_STAGE = 4  # in a step, so that a stage waits for a fifth of it at most
_LEAST_GAIN = 1.05
_SHORTEST = 16
_MOST_DEVICES = 32


class Workload(NamedTuple):
    longest: int  # example
    step_examples: int
    batch_size: int


class TrainingStagePlan(NamedTuple):
    node: Node
    layers: range
    sizes: Sizes
    memory: int


@dataclass(frozen=True)
class TrainingPlan:
    stages: tuple[TrainingStagePlan, ...]
    token_seconds: float  # predicted

    @property
    def in_flight(self) -> int:
        return _in_flight(len(self.stages))

    def micro_batch_tokens(self, step_tokens: int) -> int:
        """At most, unless one example has more."""
        most, count = self.stages[0].sizes.tokens, len(self.stages)
        least = _useful_tokens([stage.node for stage in self.stages]) // _LEAST_SHARE
        return most if count == 1 else min(most, max(least, ceil_div(step_tokens, _MICRO_BATCHES_A_STAGE * count)))


def plan_training(needs: TrainingFootprint, load: Workload, supply: Supply, uses_all: bool) -> TrainingPlan | None:
    """A node's `speed.products` is its speed. With `uses_all`, each node is a stage, in their order."""
    sizes = [max(load.longest, min(_useful_tokens(supply.nodes), load.longest * load.batch_size))]
    while sizes[-1] > load.longest:  # smaller micro-batches leave a fast device room for more layers
        sizes.append(max(load.longest, sizes[-1] // 2))
    return _best(needs, load, supply, uses_all, sizes)


def why_no_plan(needs: TrainingFootprint, load: Workload, supply: Supply, uses_all: bool) -> str:
    """With what would fit."""
    if uses_all and len(supply.nodes) >= len(needs.cuts):
        return f"this model can be cut into {len(needs.cuts) - 1} stages at most: use fewer workers"

    def memory(longest: int) -> str:
        is_gpu = not all(node.is_host for node in supply.nodes)
        return format_size(needs.memory(range(needs.cuts[-1]), Sizes(longest, longest), is_gpu))

    def fails(longest: int) -> bool:
        return not _best(needs, load._replace(longest=longest), supply, uses_all, [longest])

    offered = ", ".join(f"{node.worker} {format_size(node.memory)}" for node in supply.nodes)
    problem = (
        f"the job does not fit: with examples of {load.longest} tokens it needs {memory(load.longest)} on one device, "
        f"and more when split, and the workers have free: {offered}"
    )
    if blocked := [pair for pair, link in supply.links.items() if not link and set(pair) <= set(supply.workers)]:
        problem += ". Besides, {} cannot reach {}".format(*blocked[0])
    lengths = range(_SHORTEST, load.longest, _SHORTEST)
    if fitting := bisect_left(lengths, True, key=fails):
        return f"{problem}. It would fit with --seq-len {lengths[fitting - 1]}, or with another worker"
    remedy = "add a worker, lower --rank, or use a smaller quantization"
    return f"{problem}. Even the shortest examples need {memory(_SHORTEST)}: {remedy}"


def _best(
    needs: TrainingFootprint, load: Workload, supply: Supply, uses_all: bool, sizes: Sequence[int]
) -> TrainingPlan | None:
    """Large micro-batches, few devices and the nodes' own order come first, and give way only to a clear gain."""
    best, orders = None, [supply.nodes] if uses_all else list(_orders(supply.nodes, len(needs.cuts) - 1))
    for tokens, nodes in product(sizes, orders):
        if best and _LEAST_GAIN * needs.work(range(needs.cuts[-1])) > best.token_seconds * sum(
            one.speed.products for one in nodes
        ):
            continue  # not even a perfect split would do
        plan = _split(needs, load, supply, nodes, tokens)
        if plan and (best is None or _LEAST_GAIN * plan.token_seconds < best.token_seconds):
            best = plan
    return best


def _orders(nodes: Sequence[Node], most: int) -> Iterator[tuple[Node, ...]]:
    """The fastest few, or the largest few: in their own order, or with the largest last, where the loss needs room."""
    rankings = [sorted(nodes, key=key) for key in (lambda node: -node.speed.products, lambda node: -node.memory)]
    for count in range(1, min(len(nodes), most, _MOST_DEVICES) + 1):
        orders = []
        for ranking in rankings:
            largest, *rest = sorted(ranking[:count], key=lambda node: -node.memory)
            orders += [tuple(node for node in nodes if node in ranking[:count]), (*rest, largest)]
        yield from dict.fromkeys(orders)


def _split(
    needs: TrainingFootprint, load: Workload, supply: Supply, nodes: Sequence[Node], tokens: int
) -> TrainingPlan | None:
    """The cuts that make the slowest stage fastest."""
    size = load.longest * needs.crossing_bytes
    hops = [
        max(supply.hop_seconds(a, b, size), supply.hop_seconds(b, a, size)) / load.longest for a, b in pairwise(nodes)
    ]
    best: dict[int, tuple[float, float, tuple[TrainingStagePlan, ...]]] = {0: (0, 0, ())}  # by cut: slowest, total
    for index, node in enumerate(nodes):
        is_last, earlier, best = index == len(nodes) - 1, best, {}
        sizes = Sizes(tokens, load.longest, 1 if is_last else min(_in_flight(len(nodes)), load.step_examples))
        for start, (slowest, total, stages) in earlier.items():
            for stop in (cut for cut in (needs.cuts[-1:] if is_last else needs.cuts[:-1]) if cut > start):
                layers = range(start, stop)
                memory, seconds = (
                    needs.memory(layers, sizes, not node.is_host),
                    needs.work(layers) / node.speed.products,
                )
                if memory > node.memory or len(layers) > (node.max_layers or math.inf):
                    break
                times = max(slowest, seconds), total + seconds
                if stop not in best or times < best[stop][:2]:
                    best[stop] = *times, (*stages, TrainingStagePlan(node, layers, sizes, memory))
    if not best or math.inf in hops:
        return None
    ((slowest, total, stages),) = best.values()
    slowest, total = max([slowest, *hops]), total + 2 * sum(hops)
    return TrainingPlan(stages, slowest + (total - slowest) / load.step_examples)


def _in_flight(stages: int) -> int:
    """Micro-batches. With one more than there are stages, each stage has its next one waiting."""
    return stages + 1


def _useful_tokens(nodes: Sequence[Node]) -> int:
    return _CPU_TOKENS if all(node.is_host for node in nodes) else _GPU_TOKENS
