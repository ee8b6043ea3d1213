"""Predicts how long a prompt takes to its first token."""

from itertools import pairwise

from ...engine.scheduling.scheduler import prompt_chunk_rows
from ...engine.units import ceil_div
from .demand import Demand
from .search import STEP_SECONDS, PlannedStage, Stages
from .supply import Node, Supply

MAX_STEP_BYTES = 32 << 20  # the links' MAX_HIDDEN_BYTES, which planning may not import

# Where a device has not been measured: multiplications in the time that it reads one byte, and a PCIe 4 link.
_TYPICAL_GPU_PRODUCTS, _TYPICAL_CPU_PRODUCTS, _TYPICAL_STREAMING = 60, 10, 22e9


def step_rows(demand: Demand, stages: Stages) -> int:
    """The most that a step may have."""
    rows = demand.step_rows(min(node.rows for node, _ in stages))
    return min(rows, MAX_STEP_BYTES // (4 * demand.width)) if len(stages) > 1 else rows


def efficient_rows(stages: Stages) -> int:
    """A chunk of fewer rows wastes the stages. A step that streams experts takes nearly as long whatever its rows."""
    most = min(node.rows for node, _ in stages)
    return most // 2 if any(node.streams for node, _ in stages) else max(1, most // 4)


def first_token_seconds(demand: Demand, supply: Supply, stages: Stages, tokens: int) -> float:
    """Chunks follow one another through the stages and links, so the slowest of those sets the pace."""
    rows = min(step_rows(demand, stages), prompt_chunk_rows(tokens, len(stages), efficient_rows(stages)))
    steps, nodes = ceil_div(tokens, rows), [node for node, _ in stages]
    delays = sum(supply.hop_seconds(source, target, 0) for source, target in pairwise([*nodes, nodes[0]]))
    transfers = (
        supply.hop_seconds(source, target, 4 * demand.width * tokens) - supply.hop_seconds(source, target, 0)
        for source, target in pairwise(nodes)
    )
    parts = [*(_stage_seconds(demand, stage, tokens, steps) for stage in stages), *transfers]
    return max(parts) + (sum(parts) - max(parts)) / steps + delays


def _stage_seconds(demand: Demand, stage: PlannedStage, tokens: int, steps: int) -> float:
    node, ends = stage.node, (stage.layers.start, stage.layers.stop)
    moved = demand.ram_layers_among(node, stage.layers)
    products = tokens * demand.product_work[ends]
    attention = demand.attention_work(tokens)[ends] / (node.speed.attention or _products(node) / 2)
    if node.streams:
        streaming = steps * demand.experts(1)[0][moved].sum() / (node.speed.streamed or _TYPICAL_STREAMING)
        computing = products / _products(node) + attention
        return float(max(streaming, computing) + min(streaming, computing) / max(1, len(moved)))
    seconds = products / _products(node) + attention
    if node.helper:
        (_, own), (_, helper) = demand.shares(node)
        left = products * helper.read[ends] / max(1, own.read[ends] + helper.read[ends])
        seconds += left * (1 / _products(node.helper) - 1 / _products(node))
    return float(seconds + steps * STEP_SECONDS)


def _products(node: Node) -> float:
    return node.speed.products or node.speed.single * (_TYPICAL_CPU_PRODUCTS if node.is_host else _TYPICAL_GPU_PRODUCTS)
