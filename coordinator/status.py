"""Describes the cluster for `layerline status`."""

from ..engine.batch import PAGE_TOKENS
from ..engine.reply import StageInfo
from ..proto import coordinator_pb2 as pb
from .cluster import Cluster
from .deployment import Deployment
from .fleet import Member


def fleet_status(cluster: Cluster) -> pb.FleetStatus:
    fleet, budgets = cluster.fleet, cluster.fleet.budgets()
    workers = [_worker_status(cluster, member, budgets[name]) for name, member in sorted(fleet.members.items())]
    workers += [
        pb.WorkerStatus(name=name, state="refused", detail=reason)
        for name, reason in fleet.refused.items()
        if name not in fleet.members
    ]
    return pb.FleetStatus(workers=workers, models=map(_model_status, cluster.deployments.values()))


def stage_status(stage: StageInfo, busy_seconds: float = 0.0) -> pb.StageStatus:
    return pb.StageStatus(
        worker=stage.worker,
        backend=stage.backend,
        device=stage.device,
        first_layer=stage.layers[0],
        last_layer=stage.layers[1],
        busy_seconds=busy_seconds,
    )


def _worker_status(cluster: Cluster, member: Member, memory: int) -> pb.WorkerStatus:
    deployments = cluster.deployments.values()
    pipelines = [deployment.pipeline for deployment in deployments if deployment.pipeline]
    progress = [
        pipeline.progress.get(index)
        for pipeline in pipelines
        for index, holder in enumerate(pipeline.members)
        if holder is member
    ]
    if any(progress):
        state, detail = "loading", next(filter(None, progress))
    elif progress:
        state, detail = "serving", ""
    elif not pipelines:
        state, detail = "spare", "no model is placed yet"
    elif all(deployment.policy.stages for deployment in deployments):
        state, detail = "spare", "the pinned stages do not name it"
    else:
        state, detail = "spare", "the model fits without it, and would not be faster with it"
    hello = member.hello
    return pb.WorkerStatus(
        name=hello.name,
        backend=hello.backend,
        state=state,
        device=hello.device,
        memory=memory,
        address=hello.address,
        detail=detail,
        passed_over=hello.passed_over,
    )


def _model_status(deployment: Deployment) -> pb.ModelStatus:
    status = pb.ModelStatus(
        name=deployment.name,
        ready=deployment.state == "ready",
        active_requests=len(deployment.open),
        state=deployment.state,
        detail=deployment.detail,
    )
    if pipeline := deployment.pipeline:
        pool = pipeline.scheduler.pool
        status.stages.extend(map(stage_status, pipeline.stages, pipeline.busy_seconds))
        status.context, status.cache_tokens = pipeline.placement.context, pool.size * PAGE_TOKENS
        status.pages_in_use = pool.size - pool.available
    return status
