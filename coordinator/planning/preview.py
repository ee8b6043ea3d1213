"""Plans for `layerline plan`, as plain data, for a live fleet or one that a policy describes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...engine.backends.names import backend_kind, members
from ...engine.errors import LayerlineError
from ...engine.kv_cache.pages import PAGE_TOKENS
from ...engine.runtime.tab_layers import TAB_LABELS, declined_layers
from ..config.schema import DescribedWorker, ModelPolicy, Policy
from .demand import Demand
from .eviction import ModelUse, claim_of, preload
from .packing import Claim, Usage
from .placement import check_policy, place
from .plan import Plan, host_bytes, stage_bytes
from .prefill import first_token_seconds
from .reasons import why_context_is_cut
from .supply import TYPICAL_LINK, Link, Node, Speed, Supply, measured_links, worker_nodes

_LONG_PROMPT = 30_000  # tokens, as a coding agent sends them
_TYPICAL = {"cpu": (40e9, 192), "reference": (2e9, 256)}  # (speed, rows)
_TYPICAL_GPU = 400e9, 2048


def described_supply(policy: Policy) -> Supply:
    nodes = [node for worker in policy.fleet for node in _described_nodes(policy, worker)]
    links: dict[tuple[str, str], Link | None] = {
        (a.name, b.name): Link(
            max(a.latency_ms, b.latency_ms) / 1000, min(one.link_speed or TYPICAL_LINK.speed for one in (a, b))
        )
        for a in policy.fleet
        for b in policy.fleet
    }
    return Supply(tuple(nodes), links)


def reported_supply(status: Mapping[str, Any]) -> Supply:
    """`status` is what `Client.status` gives."""
    nodes = []
    for worker in status["workers"]:
        if worker["state"] in ("away", "draining", "drained"):
            continue
        devices = [
            Node(
                worker["name"],
                device_index,
                d["backend"],
                d["name"],
                d["memory"],
                Speed(*(d[f"{kind}speed"] for kind in ("", "batched_", "product_", "attention_", "streaming_"))),
                d["rows"],
                host_memory=d.get("host_memory"),
            )
            for device_index, d in enumerate(worker["devices"])
        ]
        overrides = tuple((entry["pattern"], entry["device"]) for entry in worker["overrides"])
        nodes += worker_nodes(devices, worker["gpu_layers"] if worker["gpu_layers"] >= 0 else None, overrides)
    timings = {
        (one["source"], one["target"]): None if one["problem"] else (Link(one["seconds"], one["speed"]), one["way"])
        for one in status["links"]
    }
    return Supply(tuple(nodes), measured_links(timings))


def preview(
    models: Sequence[tuple[ModelPolicy, Demand]], supply: Supply, labels: Mapping[str, Mapping[str, str]]
) -> list[dict[str, Any]]:
    """As a coordinator would load them. One with no room beside the others is planned alone. `labels`: by worker."""
    entries: dict[str, dict[str, Any]] = {}
    claims: dict[ModelUse, Claim] = {}
    for model, demand in models:
        check_policy(demand, model)
        entries[model.served_name] = entry = {"name": model.served_name, "goal": model.goal}
        own = supply.barring([name for name in supply.workers if not model.may_use(name, labels.get(name, {}))])
        own = replace(own, nodes=tuple(_as_tab(node, demand, labels.get(node.worker, {})) for node in own.nodes))
        try:
            claim = claim_of(model, demand, own, place(demand, model, own))
            claims[ModelUse(claim, Usage(), is_pinned=model.keep_alive == math.inf)] = claim
        except LayerlineError as error:
            entry |= {"fits": False, "problem": str(error), "stages": []}
    first = [use for use, claim in claims.items() if claim.policy.preload or use.is_pinned]
    together = preload(sorted(first, key=lambda use: not use.is_pinned), []).loads
    for use, claim in claims.items():
        details = _described(claim.policy, claim.demand, claim.supply, together.get(use, claim.alone))
        entries[claim.policy.served_name] |= details | {"on_demand": use not in together}
    return list(entries.values())


def _as_tab(node: Node, demand: Demand, labels: Mapping[str, str]) -> Node:
    """If it is one. A running coordinator asks the tab, whose bindings may be larger than the least."""
    is_tab = node.backend == "webgpu" and TAB_LABELS.items() <= labels.items()
    return replace(node, declined=tuple(declined_layers(demand.family))) if is_tab else node


def _described(model: ModelPolicy, demand: Demand, supply: Supply, plan: Plan) -> dict[str, Any]:
    stages = [
        {
            "worker": stage.node.worker,
            "backend": stage.node.backend,
            "device": stage.node.device,
            "layers": [stage.layers[0], stage.layers[-1]],
            "replica": index,
            "memory": stage_bytes(demand, stage, replica) | {"budget": stage.node.memory},
            "ram_layers": demand.ram_layers_among(stage.node, stage.layers),
            "host_bytes": host_bytes(demand, stage),
        }
        for index, replica in enumerate(plan.replicas)
        for stage in replica.stages
    ]
    prompt = min(_LONG_PROMPT, demand.request_tokens(plan.context))
    return {
        "fits": True,
        "context": demand.request_tokens(plan.context),
        "context_note": why_context_is_cut(demand, model, plan),
        "cache_tokens": sum(replica.pages for replica in plan.replicas) * PAGE_TOKENS,
        "predicted_tokens_per_s": plan.rate("latency"),
        "predicted_total_tokens_per_s": plan.rate("throughput"),
        "prompt_tokens": prompt,
        "predicted_first_token_s": first_token_seconds(demand, supply, plan.replicas[0].stages, prompt),
        "max_running": sum(replica.running for replica in plan.replicas),
        "stages": stages,
        "spares": plan.spares,
    }


def _described_nodes(policy: Policy, worker: DescribedWorker) -> list[Node]:
    rule = policy.rule_for(worker.name, worker.labels)
    backend = rule.backend or worker.backend
    if set(members(backend)) <= set(members(*rule.forbid)):
        backend = "cpu"
    kind = backend_kind(members(backend)[0])
    speed, rows = _TYPICAL.get(kind, _TYPICAL_GPU)
    is_as_described = kind == backend_kind(members(worker.backend)[0])
    speed = worker.speed if worker.speed and is_as_described else speed
    memory = worker.memory if is_as_described else worker.host_memory or worker.memory
    device = Node(worker.name, 0, backend, "", min(memory, rule.memory or memory), Speed(speed, speed / 1.5), rows)
    count = 1 if kind in _TYPICAL or rule.device is not None else worker.gpus
    host_memory = worker.host_memory and worker.host_memory // count
    devices = [replace(device, device_index=index, host_memory=host_memory) for index in range(count)]
    if worker.host_memory and kind != "cpu":
        speed, rows = _TYPICAL["cpu"]
        host = {"memory": worker.host_memory, "speed": Speed(speed, speed / 1.5), "rows": rows}
        devices.append(replace(device, device_index=count, backend="cpu", **host))
    return worker_nodes(devices, rule.gpu_layers, tuple(rule.overrides.items()))
