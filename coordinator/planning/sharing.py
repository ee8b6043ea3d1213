"""How several models share a fleet's memory."""

from collections.abc import Sequence
from dataclasses import replace

from ..config.schema import ModelPolicy
from .demand import Demand
from .supply import Node, Supply

Claim = tuple[ModelPolicy, Demand]


def share_of(supply: Supply, own: Claim, others: Sequence[Claim]) -> Supply:
    """Each worker's memory is divided in proportion to the weights that each model may put on it."""

    def weight(claim: Claim, worker: str) -> float:
        policy, demand = claim
        if not policy.stages:
            return demand.total.weights[0, -1] / len(supply.workers)
        return sum(demand.total.weights[s.layers[0], s.layers[1] + 1] for s in policy.stages if s.worker == worker)

    def shrunk(node: Node) -> Node:
        mine, theirs = weight(own, node.worker), sum(weight(claim, node.worker) for claim in others)
        share = mine / (mine + theirs) if theirs else 1
        memory, host_memory = int(node.memory * share), node.host_memory and int(node.host_memory * share)
        return replace(node, memory=memory, host_memory=host_memory, helper=node.helper and shrunk(node.helper))

    return replace(supply, nodes=tuple(map(shrunk, supply.nodes)))
