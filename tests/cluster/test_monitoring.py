import json
import shutil
import subprocess
import urllib.request

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from prometheus_client.parser import text_string_to_metric_families

from support.processes import LAYERLINE, eventually, free_address, pinned

STATUS = health_pb2.HealthCheckResponse


def test_metrics_health_and_logs_follow_a_cluster_through_a_recovery(tiny_model, processes, monkeypatch):
    def metric(name, **labels):
        with urllib.request.urlopen(f"http://{http}/metrics") as response:
            samples = [s for family in text_string_to_metric_families(response.read().decode()) for s in family.samples]
        (value,) = (s.value for s in samples if s.name == f"layerline_{name}" and labels.items() <= s.labels.items())
        return value

    monkeypatch.setenv("LAYERLINE_LOG_FORMAT", "json")
    processes.coordinator(tiny_model, "--http", http := free_address(), name='a "m"', stages=pinned(a="0-2", b="3-5"))
    eventually(lambda: "Serving OpenAI" in processes.log("coordinator"))
    with grpc.insecure_channel(processes.address) as channel:
        health = health_pb2_grpc.HealthStub(channel)
        changes = health.Watch(health_pb2.HealthCheckRequest())
        assert (next(changes).status, metric("ready")) == (STATUS.NOT_SERVING, 0)
        processes.worker("a"), processes.worker("b")
        assert next(changes).status == health.Check(health_pb2.HealthCheckRequest()).status == STATUS.SERVING
        assert "layerline.v1.Coordinator" in ProtoReflectionDescriptorDatabase(channel).get_services()
    for _ in range(2):
        processes.client.generate(list(range(1, 51)), max_tokens=7, ignore_end=True)
    eventually(lambda: metric("requests_total", outcome="length", model='a "m"') == 2)
    assert [metric("tokens_total", kind=kind) for kind in ("prompt", "cached", "generated")] == [100, 49, 14]
    assert metric("time_to_first_token_seconds_count") == metric("time_per_token_seconds_count") == 2
    assert metric("stage_busy_seconds_total", worker="b", layers="3-5") > 0
    assert (metric("workers", state="serving"), metric("queued_requests"), metric("recoveries_total")) == (2, 0, 0)

    processes.running["b"].kill()
    eventually(lambda: not processes.model()["ready"])
    processes.worker("b")
    processes.ready(stages=2)
    assert metric("recoveries_total") == 1
    assert any("Placing" in json.loads(line)["message"] for line in processes.log("coordinator").splitlines())

    command = [*LAYERLINE, "status", "--coordinator", processes.address, "--watch", "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as watching:
        shown = [json.loads(watching.stdout.readline()) for _ in range(2)]
        watching.kill()
    assert [fleet["models"][0]["recoveries"] for fleet in shown] == [1, 1]
    if shutil.which("grpcurl"):
        output = subprocess.check_output(
            ["grpcurl", "-plaintext", processes.address, "layerline.v1.Coordinator/Status"]
        )
        assert len(json.loads(output)["models"][0]["stages"]) == 2
