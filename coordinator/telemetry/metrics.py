"""Prometheus metrics. Counters of a plan's work start again with each plan, which `rate` takes in its stride."""

from collections import Counter
from collections.abc import Iterator, Sequence

from prometheus_client import REGISTRY, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from ...engine.kv_cache.pages import PAGE_TOKENS
from ...proto.coordinator_pb2 import KeyStatus
from ..cluster import Cluster
from .status import fleet_status


class _Snapshot:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    def collect(self) -> Iterator[Metric]:
        status = fleet_status(self._cluster)
        workers = GaugeMetricFamily("layerline_workers", "Workers, by state.", labels=["state"])
        for state, count in Counter(worker.state for worker in status.workers).items():
            workers.add_metric([state], count)
        yield workers
        for kind, name, meaning, value in (
            (GaugeMetricFamily, "ready", "Whether the model is served.", lambda model: model.ready),
            (GaugeMetricFamily, "active_requests", "Running or queued.", lambda model: model.active_requests),
            (
                GaugeMetricFamily,
                "queued_requests",
                "Not yet running, or preempted.",
                lambda model: model.queued_requests,
            ),
            (GaugeMetricFamily, "cache_pages", "In the pool.", lambda model: model.cache_tokens // PAGE_TOKENS),
            (GaugeMetricFamily, "cache_pages_in_use", "By running requests.", lambda model: model.pages_in_use),
            (CounterMetricFamily, "recoveries", "Plans that replaced a broken one.", lambda model: model.recoveries),
            (CounterMetricFamily, "guessed_tokens", "Sent to be checked.", lambda model: model.guessed_tokens),
            (CounterMetricFamily, "accepted_guesses", "That were right.", lambda model: model.accepted_guesses),
        ):
            family = kind(f"layerline_{name}", meaning, labels=["model"])
            for model in status.models:
                family.add_metric([model.name], value(model))
            yield family
        busy = CounterMetricFamily("layerline_stage_busy_seconds", "Computing.", labels=["model", "worker", "layers"])
        for model in status.models:
            for stage in model.stages:
                busy.add_metric(
                    [model.name, stage.worker, f"{stage.first_layer}-{stage.last_layer}"], stage.busy_seconds
                )
        yield busy


class _KeySnapshot:
    def __init__(self, keys: Sequence[KeyStatus]) -> None:
        self._keys = keys

    def collect(self) -> Iterator[Metric]:
        requests = CounterMetricFamily("layerline_key_requests", "That were let in, and have ended.", labels=["key"])
        tokens = CounterMetricFamily("layerline_key_tokens", "Of requests that have ended.", labels=["key", "kind"])
        active = GaugeMetricFamily("layerline_key_active_requests", "Running or queued.", labels=["key"])
        last = GaugeMetricFamily(
            "layerline_key_last_used_timestamp_seconds", "Its latest request's end.", labels=["key"]
        )
        for key in self._keys:
            requests.add_metric([key.name], key.requests)
            tokens.add_metric([key.name, "prompt"], key.prompt_tokens)
            tokens.add_metric([key.name, "generated"], key.generated_tokens)
            active.add_metric([key.name], key.active_requests)
            if key.last_used:
                last.add_metric([key.name], key.last_used)
        yield from (requests, tokens, active, last)


def exposition(cluster: Cluster, keys: Sequence[KeyStatus]) -> bytes:
    return generate_latest(REGISTRY) + generate_latest(_Snapshot(cluster)) + generate_latest(_KeySnapshot(keys))
