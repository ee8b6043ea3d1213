"""Describes the cluster for `layerline status`."""

import math
from collections.abc import Iterator

from ...engine.kv_cache.pages import PAGE_TOKENS
from ...engine.requests.outputs import StageInfo
from ...proto import coordinator_pb2 as pb
from ...proto import own_version
from ..cluster import Cluster
from ..fleet.member import Member
from ..planning.plan import host_bytes, stage_bytes
from ..planning.reasons import why_context_is_cut
from ..serving.deployment import Deployment
from ..serving.pipeline import Pipeline


def fleet_status(cluster: Cluster) -> pb.FleetStatus:
    fleet = cluster.fleet
    workers = [_worker_status(cluster, member) for member in fleet.in_order()]
    workers += [
        pb.WorkerStatus(name=name, state="refused", detail=reason, gpu_layers=-1)
        for name, reason in fleet.refused.items()
        if name not in fleet.members
    ]
    unopened = (
        pb.ModelStatus(name=name, state="failed", detail=str(why), origin=origin)
        for origin, problems in (("listed", cluster.unopened), ("added", cluster.catalog.unopened))
        for name, why in problems.items()
        if name not in cluster.deployments
    )
    return pb.FleetStatus(
        workers=workers,
        models=[*(_model_status(cluster, deployment) for deployment in cluster.deployments.values()), *unopened],
        links=[link for member in fleet.in_order() for link in member.links.values()],
        policy_problem=cluster.policy_problem,
        version=own_version(),
        idle_rules=_idle_rules(cluster),
        training=cluster.training.status() if cluster.training else cluster.last_training,
    )


def stage_status(stage: StageInfo) -> pb.StageStatus:
    return pb.StageStatus(
        worker=stage.worker,
        backend=stage.backend,
        device=stage.device,
        first_layer=stage.layers[0],
        last_layer=stage.layers[1],
    )


def _idle_rules(cluster: Cluster) -> Iterator[str]:
    """A worker that was refused counts by its name alone, since its labels are not kept."""
    hellos, untaken = [member.hello for member in cluster.fleet.members.values()], set(cluster.fleet.members)
    for number, match in enumerate((rule.match for rule in cluster.policy.workers), 1):
        fitting = {name for name, one in cluster.fleet.members.items() if match.fits(one.hello.name, one.hello.labels)}
        if (
            hellos
            and not fitting & untaken
            and not any(match.fits(name, match.labels) for name in cluster.fleet.refused)
        ):
            why = "an earlier rule takes every worker that it matches" if fitting else "it matches no worker"
            yield f"Worker rule {number} ({match}) does nothing: {why}"
        untaken -= fitting


def _placed_stage_status(deployment: Deployment, pipeline: Pipeline, index: int) -> pb.StageStatus:
    replica, status = pipeline.replica, stage_status(pipeline.stages[index])
    sizes = stage_bytes(deployment.demand, replica.stages[index], replica)
    status.weight_bytes, status.cache_bytes, status.scratch_bytes = sizes["weights"], sizes["cache"], sizes["scratch"]
    stage = replica.stages[index]
    status.memory, status.host_bytes = stage.node.memory, host_bytes(deployment.demand, stage)
    status.ram_layers.extend(deployment.demand.ram_layers_among(stage.node, stage.layers))
    status.replica, status.busy_seconds = deployment.pipelines.index(pipeline), pipeline.steps.busy_seconds[index]
    status.progress, status.on_cpu = pipeline.progress.get(index, ""), pipeline.on_cpu[index]
    if link := pipeline.broken_links.get(index):
        status.link_problem = link.problem
    return status


def _worker_status(cluster: Cluster, member: Member) -> pb.WorkerStatus:
    hello, (state, detail) = member.hello, _worker_state(cluster, member)
    devices = [
        pb.DeviceStatus(
            backend=node.backend,
            name=node.device,
            memory=node.memory,
            speed=node.speed.single,
            batched_speed=node.speed.batched,
            product_speed=node.speed.products,
            attention_speed=node.speed.attention,
            streaming_speed=node.speed.streamed,
            rows=node.rows,
            host_memory=node.host_memory,
        )
        for node in cluster.fleet.devices(member, next(iter(member.speeds.values()), member.nominal_speeds()))
    ]
    return pb.WorkerStatus(
        name=member.name,
        backend=devices[0].backend,
        state=state,
        device=devices[0].name,
        memory=devices[0].memory,
        address=hello.address,
        other_addresses=hello.other_addresses,
        peer_id=hello.peer_id,
        detail=detail,
        passed_over=hello.passed_over,
        devices=devices,
        gpu_layers=hello.gpu_layers if hello.HasField("gpu_layers") else -1,
        overrides=hello.overrides,
        host=hello.machine.partition(" ")[0],
        labels=sorted(map("=".join, hello.labels.items())),
        version=hello.version,
    )


def _worker_state(cluster: Cluster, member: Member) -> tuple[str, str]:
    deployments = cluster.deployments.values()
    progress = [
        pipeline.progress.get(index)
        for deployment in deployments
        for pipeline in deployment.pipelines
        for index, holder in enumerate(pipeline.members)
        if holder is member
    ]
    if member.is_away:
        return "away", f"it has been silent for {cluster.fleet.clock.now() - member.last_heard:.0f} s"
    if cluster.fleet.is_draining(member):
        if progress:
            return "draining", "its layers are being handed over"
        return "drained", f"`layerline resume {member.name}` brings it back"
    if progress:
        return next((("loading", text) for text in progress if text), ("serving", ""))
    if member.training_bytes:
        return "training", ""
    if any(member in deployment.prefetcher.busy for deployment in deployments):
        return "loading", "fetching weights for the next plan"
    if member in cluster.profiler.pending:
        return "measuring", ""
    reasons = (member.problems.get(d.key) or (d.spares.get(member.name) if d.pipelines else None) for d in deployments)
    loaded = [deployment for deployment in deployments if deployment.state != "unloaded"]
    if not any(deployment.workers.includes(member) for deployment in loaded):
        return "spare", "no loaded model has it among its `workers`" if loaded else "no model is loaded"
    return "spare", next(filter(None, reasons), "it has not been planned for yet")


def _model_status(cluster: Cluster, deployment: Deployment) -> pb.ModelStatus:
    running = {sequence for pipeline in deployment.pipelines for sequence in pipeline.steps.scheduler.running}
    status = pb.ModelStatus(
        name=deployment.name,
        ready=deployment.state == "ready",
        active_requests=len(deployment.requests.open),
        state=deployment.state,
        detail=deployment.requests.refusal or deployment.detail,
        adapters=deployment.model.adapters,
        queued_requests=sum(one.sequence not in running for one in deployment.requests.unfinished),
        recoveries=deployment.recoveries,
        layer_count=deployment.demand.layers,
        kv_quant=deployment.policy.kv_quant,
        attention=deployment.policy.attention,
        capabilities=deployment.model.capabilities,
        pinned=deployment.residency.is_pinned,
        is_default=deployment.name == cluster.default_name,
        origin=next((one.origin for one in cluster.catalog.offers if one.model is deployment.model), "listed"),
        size=int(deployment.demand.total.weights[0, -1]),
    )
    if deployment.state == "unloaded":
        status.context = deployment.context
    for pipeline in deployment.pipelines:
        steps, pool = pipeline.steps, pipeline.steps.scheduler.cache.pages
        status.stages.extend(_placed_stage_status(deployment, pipeline, index) for index in range(len(pipeline.stages)))
        status.cache_tokens += pool.size * PAGE_TOKENS
        status.max_running += steps.scheduler.max_running
        status.decode_groups += steps.scheduler.groups
        status.pages_in_use += pool.size - pool.available
        status.sampling_seconds += steps.sampling_seconds
        status.scheduling_seconds += steps.scheduling_seconds
        status.computed_tokens += steps.scheduler.computed_tokens
        status.guessed_tokens += steps.scheduler.draft_tokens
        status.accepted_guesses += steps.scheduler.accepted_drafts
    if deployment.plan and deployment.pipelines:
        status.context, pools = deployment.context, deployment.usage.keys()
        beside = [
            one.name for one in cluster.deployments.values() if one is not deployment and one.usage.keys() & pools
        ]
        status.context_note = why_context_is_cut(deployment.demand, deployment.policy, deployment.plan, beside)
        if deployment.expires_at < math.inf:
            status.expires_in_seconds = max(0, deployment.expires_at - cluster.fleet.clock.now())
        status.predicted_tokens_per_s = deployment.plan.rate("latency")
        status.predicted_total_tokens_per_s = deployment.plan.rate("throughput")
    return status
