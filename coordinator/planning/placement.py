"""From a model's policy and a fleet to a plan."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from ...engine.errors import LayerlineError, ModelError
from ...engine.graph.batch import Limits
from ...engine.graph.footprint import DEFAULT_CONTEXT_CAP, MIN_CONTEXT, fit_context
from ...engine.kv_cache.pages import PAGE_TOKENS, pages_for
from ...engine.kv_cache.sliding_window import LEAST_WINDOWS, window_pool_pages
from ..config.schema import ModelPolicy
from .demand import Demand
from .expert_offload import settled, with_experts_in_ram
from .plan import Plan, Replica, share_a_device
from .prefill import first_token_seconds
from .reasons import why_it_does_not_fit, why_spare
from .search import PlannedStage, Search, Stages, room
from .supply import Node, Supply

NEARLY_AS_FAST = 0.96
USABLE_CONTEXT = 4096

_TURN_PROMPT, _TURN_ANSWER = 4096, 256  # tokens of a typical turn of a coding agent
_SLOWEST_REPLICA = 1 / 3  # of the best one's speed: a slower copy would make its users wait for little gain

Splitter = Callable[[int], Stages | None]  # the stages for a pool of so many pages, if that fits


class NotYetError(LayerlineError):
    """A change in the fleet could mend this."""


def check_policy(demand: Demand, model: ModelPolicy) -> None:
    """Refuses what no fleet could carry out."""
    fit_context(demand.trained_context, model.context, room=demand.trained_context)
    if model.stages and (end := model.stages[-1].layers[1]) != demand.layers - 1:
        raise ModelError(f"the pinned stages end at layer {end}: make them end at {demand.layers - 1}, the last")
    for stage in model.stages:
        demand.check_range(range(stage.layers[0], stage.layers[1] + 1))


def place(demand: Demand, model: ModelPolicy, supply: Supply, use_all: bool = False) -> Plan:
    """With `use_all`, every worker gets layers, in the order given."""
    if not supply.nodes and supply.drained:
        raise NotYetError(
            f"{supply.drained[0]} is drained: run `layerline resume {supply.drained[0]}`, or add a worker"
        )
    if not supply.nodes and supply.problem:
        raise NotYetError(supply.problem)
    if not supply.nodes and supply.barred:
        raise NotYetError("its `workers` matches no worker: start one that it does, or see their labels in `status`")
    if not supply.nodes:
        raise NotYetError("no worker has joined: start one with `layerline worker`")
    if use_all and len(supply.workers) > demand.layers:
        raise ModelError(f"the model has only {demand.layers} layers: use at most that many workers")
    if demand.sinks:
        model = model.model_copy(update={"context": demand.sinks.cache_tokens})
    if model.kv_offload:
        sizes = (model.kv_offload * len(supply.only([node.worker]).nodes) for node in supply.nodes)
        supply = replace(supply, nodes=tuple(map(_less_on_the_host, supply.nodes, sizes)))
    if set_aside := demand.more_outputs(model.max_running or 0):
        supply = replace(supply, nodes=tuple(_with_less(node, set_aside) for node in supply.nodes))
    plans: list[Plan] = []
    problem = None
    for variant in _variants(demand, supply):
        try:
            plans.append(_place(demand, model, variant, use_all))
        except NotYetError as error:
            problem = problem or error
        if plans and _is_all_on_gpus(demand, model, plans[0]):
            break
    if not plans:
        raise problem or NotYetError("there is no plan")
    return min(plans, key=partial(_drawbacks, demand, model, supply)) if len(plans) > 1 else plans[0]


def _variants(demand: Demand, supply: Supply) -> list[Supply]:
    """Ways to use the CPUs behind GPUs: for whole layers, or for experts, with and without streaming."""
    kinds = (True, False) if demand.experts(1)[0].any() else ()
    variants = [supply, *(with_experts_in_ram(demand, supply, streams) for streams in kinds)]
    return list({variant.nodes: variant for variant in variants}.values())


def _is_all_on_gpus(demand: Demand, model: ModelPolicy, plan: Plan) -> bool:
    has_room = model.context or plan.context >= min(USABLE_CONTEXT, demand.trained_context)
    nodes = (node for replica in plan.replicas for node, _ in replica.stages)
    return bool(has_room) and not model.expert_cache and not any(node.is_host or node.helper for node in nodes)


def _drawbacks(demand: Demand, model: ModelPolicy, supply: Supply, plan: Plan) -> tuple[int, bool, float]:
    """The least is best: too short a context, experts read from disk that RAM could hold, and the time of a turn."""
    stages = plan.replicas[0].stages
    evicts = bool(model.expert_cache) and not any(node.helper for node, _ in stages)
    prompt = first_token_seconds(demand, supply, stages, _TURN_PROMPT) / len(plan.replicas)
    return -min(plan.context, USABLE_CONTEXT), evicts, prompt + _TURN_ANSWER / plan.rate(model.goal)


def _place(demand: Demand, model: ModelPolicy, supply: Supply, use_all: bool) -> Plan:
    level = use_all or model.goal == "throughput"
    if model.stages:
        _check_pins(model, supply)
        fits = split = partial(_pinned_stages, demand, model, supply)
    else:
        fits, split = _splitters(demand, supply, level, use_all)

    def rate(pages: int) -> float:
        stages = split(pages)
        return Plan((Replica.of(demand, supply, stages, pages),), 0).rate(model.goal) if stages else 0

    # A usable context comes before speed. Beyond that, it grows only as far as it costs next to nothing.
    asked = model.cache_tokens or model.context
    least = pages_for(asked or min(MIN_CONTEXT, demand.trained_context))
    usable = pages_for(asked or min(USABLE_CONTEXT, demand.trained_context))
    most = pages_for(min(DEFAULT_CONTEXT_CAP, demand.trained_context))
    pages = _most_pages(fits, 0, usable)
    if pages == usable and not asked:
        floor = NEARLY_AS_FAST * rate(usable)
        pages = _most_pages(lambda pages: rate(pages) >= floor, usable, most, precision=usable // 4)
    stages = split(pages) if pages >= least else None
    if stages is None:
        raise NotYetError(why_it_does_not_fit(demand, supply, least, pages))
    if not asked:
        pages = max(pages, min(_pages_left(demand, stages), most))
    context = model.context or min(demand.trained_context, DEFAULT_CONTEXT_CAP, pages * PAGE_TOKENS)

    def replica(stages: Stages) -> Replica:
        spare_room = min(_pages_left(demand, stages), _useful_pages(demand, stages))
        own_pages = pages if model.cache_tokens else max(pages, spare_room)
        # Many short requests at once need as many windows. Otherwise a few will do for each context's worth of cache.
        windows = own_pages if model.goal == "throughput" else LEAST_WINDOWS * own_pages // pages_for(context)
        return Replica.of(
            demand, supply, stages, own_pages, window_pool_pages(demand.window, windows), model.max_running
        )

    plan = Plan((replica(stages),), context)
    if model.goal == "throughput" and not (use_all or model.stages):
        copies = [replica(stages) for stages in _copies(demand, supply, pages)]
        fastest = max((copy.total_rate for copy in copies), default=0)
        replicated = Plan(tuple(copy for copy in copies if copy.total_rate >= _SLOWEST_REPLICA * fastest), context)
        if replicated.rate(model.goal) >= 0.9 * plan.rate(model.goal):  # at a near-tie, copies answer sooner
            plan = replicated
    used = {node.worker for copy in plan.replicas for node, _ in copy.stages}
    spares = {name: why_spare(demand, model, supply, plan, name) for name in supply.workers if name not in used}
    return replace(plan, spares=spares)


def _with_less(node: Node, size: int) -> Node:
    return replace(node, memory=node.memory - size, helper=node.helper and _with_less(node.helper, size))


def _less_on_the_host(node: Node, size: int) -> Node:
    """`size` is what all the stages of its worker may offload."""
    helper = node.helper and _less_on_the_host(node.helper, size)
    return replace(node, memory=node.memory - size if node.is_host else node.memory, helper=helper)


def _splitters(demand: Demand, supply: Supply, level: bool, use_all: bool = False) -> tuple[Splitter, Splitter]:
    """(a quick one that gives any stages that fit, one that gives the best)"""
    searches = [Search(demand, supply, level, use_all)]
    # Levelling would hand every GPU worker's CPU a layer, and with it cap the rows of a step: only if need be.
    if level and any(node.is_overflow for node in supply.nodes):
        main = replace(supply, nodes=tuple(node for node in supply.nodes if not node.is_overflow))
        searches.insert(0, Search(demand, main, level, use_all))

    def split(pages: int, first_found: bool = False) -> Stages | None:
        return next(filter(None, (search.best(pages, first_found) for search in searches)), None)

    return partial(split, first_found=True), split


def _copies(demand: Demand, supply: Supply, pages: int) -> list[Stages]:
    """Fills groups of workers, the fastest first, until each holds the model. Any left over join the last group."""
    needed = demand.total.weights[0, -1] + demand.cache_bytes(demand.total, pages)[0, -1]
    groups: list[list[str]] = [[]]
    for worker in sorted(supply.workers, key=lambda name: -supply.only([name]).nodes[0].speed.batched):
        groups[-1].append(worker)
        group = supply.only(groups[-1])
        memory = sum(part.memory for node in group.nodes for part in (node, node.helper, node.ram) if part)
        if memory >= needed and _splitters(demand, group, level=True)[0](pages):
            groups.append([])
    leftover = groups.pop()
    if len(groups) < 2:
        return []
    groups[-1] += leftover
    return list(filter(None, (_splitters(demand, supply.only(group), level=True)[1](pages) for group in groups)))


def _check_pins(model: ModelPolicy, supply: Supply) -> None:
    names = [stage.worker for stage in model.stages]
    if barred := [name for name in names if name in supply.barred]:
        raise ModelError(f"its stages pin {barred[0]}, which its `workers` leaves out: change one of the two")
    if absent := [name for name in names if name not in supply.workers]:
        raise NotYetError(f"the pinned worker {absent[0]} has not joined: start it with --name {absent[0]}")
    for source, target in zip(names, [*names[1:], names[0]], strict=True):
        if supply.links.get((source, target), supply.default_link) is None:
            raise NotYetError(f"the pinned worker {source} cannot reach {target}: see `layerline status`")


def _pinned_stages(demand: Demand, model: ModelPolicy, supply: Supply, pages: int) -> Stages | None:
    """Each worker fills its devices in turn, the best first."""
    stages: Stages = ()
    for pin in model.stages:
        start, stop = pin.layers[0], pin.layers[1] + 1
        for node in supply.only([pin.worker]).nodes:
            # A GPU that fills up with experts has no room for a second stage.
            if node.ram and any((one.worker, one.device_index) == (pin.worker, node.device_index) for one, _ in stages):
                continue
            fitting = (room(demand, _less(demand, node, stages, pages))[start, : stop + 1] >= pages).nonzero()[0]
            if len(fitting):
                layers = range(start, int(fitting[-1]))
                stages += (PlannedStage(settled(demand, node, layers, pages), layers),)
                start = int(fitting[-1])
        if start < stop:
            return None
    return stages


def _less(demand: Demand, node: Node, stages: Stages, pages: int) -> Node:
    """`node` without the memory that those of `stages` take that are on it."""
    held = [(layers.start, layers.stop) for holder, layers in stages if holder is node]
    own, *helper = (
        replace(
            part,
            memory=part.memory
            - int(sum(n.fixed[e] + demand.cache_bytes(n, pages)[e] + demand.scratch(part.rows) for e in held)),
        )
        for part, n in demand.shares(node)
    )
    return replace(own, helper=helper[0]) if helper else own


def _useful_pages(demand: Demand, stages: Stages) -> int:
    """A model that takes whole texts keeps no prefixes, so it needs pages only for the steps in flight."""
    in_flight = (len(stages) + 1) * (pages_for(demand.step_rows(stages[0].node.rows)) + Limits.sequences)
    return (
        min(pages_for(DEFAULT_CONTEXT_CAP), in_flight) if demand.takes_whole_texts else pages_for(DEFAULT_CONTEXT_CAP)
    )


def _pages_left(demand: Demand, stages: Stages) -> int:
    if share_a_device(stages):
        return 0
    return int(min(room(demand, node)[layers.start, layers.stop] for node, layers in stages))


def _most_pages(fits: Callable[[int], object], low: int, high: int, precision: int = 1) -> int:
    """`low` if nothing above it fits."""
    if fits(high):
        return high
    while high - low > max(1, precision):
        middle = (low + high) // 2
        low, high = (middle, high) if fits(middle) else (low, middle)
    return low
