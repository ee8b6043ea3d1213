"""Says why a plan is as it is, or why there is none."""

from collections.abc import Sequence

from ...engine.graph.footprint import DEFAULT_CONTEXT_CAP, MIN_CONTEXT
from ...engine.kv_cache.pages import PAGE_TOKENS, pages_for
from ...engine.units import format_size
from ..config.schema import ModelPolicy
from .demand import Demand
from .plan import Plan
from .search import room
from .supply import Supply


def why_it_does_not_fit(demand: Demand, supply: Supply, pages: int, fitting_pages: int) -> str:
    devices = [part for node in supply.nodes for part, _ in demand.shares(node)]
    weights = demand.total.weights[0, -1]
    cache = demand.total.fixed[0, -1] - weights + demand.cache_bytes(demand.total, pages)[0, -1]
    scratch, offered = sum(demand.scratch(part.rows) for part in devices), sum(part.memory for part in devices)
    needed, tokens = weights + cache + scratch, fitting_pages * PAGE_TOKENS
    remedies = ["add a worker"]
    if needed > offered:
        cause = f"{format_size(needed - offered)} too little"
    elif blocked := [pair for pair, link in supply.links.items() if link is None]:
        cause, remedies = "but {} cannot reach {}".format(*blocked[0]), ["open that link", *remedies]
    elif tab := next((node for node in supply.nodes if node.declined), None):
        cause = f"but the tab {tab.worker} cannot run {len(tab.declined)} of its layers"
    else:
        cause = "but not in whole layers where they have to go"
    if tokens >= MIN_CONTEXT:
        remedies.append(f"use a context of {tokens} or less")
    elif needed > offered > cache + scratch:
        remedies.append(f"use a quantization of {format_size(offered - cache - scratch)} or less")
    if demand.experts(1)[0].any() and not demand.features.expert_cache and needed > offered:
        remedies.append("read some experts from disk (expert_cache)")
    if demand.encoder_bytes:
        remedies.append(f"do without images and their encoder's {format_size(demand.encoder_bytes)} (mmproj: none)")
    return (
        f"the model does not fit: with {pages * PAGE_TOKENS} tokens of cache it needs {format_size(needed)}, "
        f"and the workers offer {format_size(offered)}, {cause}: {', or '.join(remedies)}"
    )


def why_spare(demand: Demand, model: ModelPolicy, supply: Supply, plan: Plan, worker: str) -> str:
    nodes = supply.only([worker]).nodes
    used = [node for copy in plan.replicas for node, _ in copy.stages]
    if model.stages:
        return "the pinned stages do not name it"
    if all(room(demand, node).max() < pages_for(plan.context) for node in nodes):
        return f"its {format_size(nodes[0].memory)} do not hold one layer with its cache"
    for other in used:
        for pair in (worker, other.worker), (other.worker, worker):
            if supply.links.get(pair, supply.default_link) is None:
                return "the plan does without it, since {} cannot reach {}".format(*pair)
    batched = model.goal == "throughput"
    share = nodes[0].speed[batched] / min(node.speed[batched] for node in used)
    if share < 0.9:
        return f"it would slow the model down: it has {share:.0%} of the speed of the slowest worker in use"
    return "the model fits without it, and using it would gain no more than its links cost"


def why_context_is_cut(demand: Demand, model: ModelPolicy, plan: Plan, neighbours: Sequence[str] = ()) -> str:
    """Empty if the context is the whole model's, or was asked for. `neighbours` are the models on its devices."""
    most = min(demand.trained_context, DEFAULT_CONTEXT_CAP)
    if model.context or demand.sinks or plan.context >= demand.trained_context:
        return ""
    cut = f"its context is {plan.context} of the {demand.trained_context} tokens that it was trained for"
    if plan.context >= most:
        return f"{cut}, as far as the default goes: set `context` for more"
    if model.cache_tokens:
        return f"{cut}: raise its `cache_tokens`"
    sizes = (demand.cache_bytes(demand.total, pages_for(tokens))[0, -1] for tokens in (most, plan.context))
    remedies = ["`kv_quant: q8_0`"] * (model.kv_quant == "f16") + [f"unloading {name}" for name in neighbours]
    return (
        f"{cut}; {most} take {format_size(next(sizes) - next(sizes))} more on its devices. "
        f"It would be raised by {', '.join([*remedies, 'a smaller quantization'])} or another worker, "
        "or by setting `context`, which puts it before speed"
    )
