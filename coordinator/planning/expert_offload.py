"""Experts in RAM: a GPU holds whole layers but for the experts of some, which stay in its host's memory."""

from dataclasses import replace

import numpy as np

from ...engine.backends.names import row_step
from .demand import Demand, Needs, Table, range_sums
from .supply import Node, Supply

STREAM_ROWS = 4096  # every step of a prompt moves all those experts, so steps are long


def with_experts_in_ram(demand: Demand, supply: Supply, streams: bool) -> Supply:
    """A CPU behind a GPU then takes no layers of its own. Without `streams`, it computes prompts' experts too."""
    nodes: list[Node] = []
    for worker in supply.workers:
        *gpus, last = own = supply.only([worker]).nodes
        # An integrated GPU has no host memory besides its own, and `gpu_layers` says what goes where.
        if last.is_overflow and all(gpu.host_memory is not None and gpu.max_layers is None for gpu in gpus):
            ram = replace(last, memory=last.memory // len(gpus))
            nodes += (replace(gpu, ram=ram, streams=streams) for gpu in gpus)
        elif streams and last.host_memory is not None and _overrides_only_experts(demand, last):
            nodes += (replace(gpu, rows=STREAM_ROWS, streams=True) for gpu in own)
        else:
            nodes += own
    return replace(supply, nodes=tuple(nodes))


def offloaded_room(demand: Demand, node: Node) -> Table:
    """For how many pages a GPU has room beside each range, if its host takes as many experts as it can."""
    assert node.ram
    needs, sizes = demand.uncached(node), demand.experts(row_step(node.backend))[0]
    experts, ram = range_sums(sizes), node.ram.memory - demand.scratch(node.ram.rows)
    is_too_much = np.minimum(experts, demand.features.expert_cache or np.inf) > ram
    staying = np.where(is_too_much, experts - ram + sizes.max(), 0)  # whole layers may leave some of the RAM unused
    return np.where((experts > 0) & (ram > 0), demand.pages_within(needs, _free(demand, node, needs) - staying), -1)


def offloaded_seconds(demand: Demand, node: Node, pages: int, batched: bool) -> Table:
    """What a decode step takes longer than with all experts on the GPU."""
    assert node.ram
    needs, (sizes, read) = demand.uncached(node), demand.experts(row_step(node.backend))
    free, experts = _free(demand, node, needs) - demand.cache_bytes(needs, pages), range_sums(sizes)
    moved = np.clip(1 - (free - sizes.max() / 2) / np.maximum(experts, 1), 0, 1) * ~_fits_whole(demand, node, pages)
    return moved * range_sums(read) * (1 / node.ram.speed[batched] - 1 / node.speed[batched])


def settled(demand: Demand, node: Node, layers: range, pages: int) -> Node:
    """With the layers chosen whose experts leave it.

    Those that stay are spread evenly, so that the GPU has something to do while the others' experts are on their way.
    """
    ends = layers.start, layers.stop
    if not node.ram:
        return node
    if _fits_whole(demand, node, pages)[ends]:
        return replace(node, ram=None, streams=False)
    needs, sizes = demand.uncached(node), demand.experts(row_step(node.backend))[0]
    free = (_free(demand, node, needs) - demand.cache_bytes(needs, pages))[ends]
    routed = np.array([layer for layer in layers if sizes[layer]])
    choices = (routed[np.arange(count) * len(routed) // max(1, count)] for count in reversed(range(len(routed))))
    staying = next(chosen for chosen in choices if sizes[chosen].sum() <= free or not len(chosen))
    moved = tuple(np.setdiff1d(routed, staying).tolist())
    return replace(node, ram=None, helper=node.ram, ram_layers=moved, rows=_rows(node))


def _fits_whole(demand: Demand, node: Node, pages: int) -> np.ndarray:
    needs = demand.uncached(node)
    return demand.pages_within(needs, node.memory - demand.scratch(node.rows) - needs.fixed) >= pages


def _free(demand: Demand, node: Node, needs: Needs) -> Table:
    """For the cache and for experts."""
    experts = range_sums(demand.experts(row_step(node.backend))[0])
    return node.memory - demand.scratch(_rows(node)) - demand.stream_bytes(node) - (needs.fixed - experts)


def _rows(node: Node) -> int:
    assert node.ram
    return STREAM_ROWS if node.streams else min(node.rows, node.ram.rows)


def _overrides_only_experts(demand: Demand, node: Node) -> bool:
    if not demand.overridden_experts(node.overrides):
        return False
    helper = demand.shares(node)[1][1]
    routed = demand.experts(1)[1][list(demand.overridden_experts(node.overrides))]
    return helper.read[0, -1] == routed.sum() and not helper.head[0, -1]
