"""The files for Compose, Kubernetes and systemd. `.ci/run` installs the tools that check them."""

import json
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from layerline.cli.main import app
from layerline.coordinator.config.load import load_policy
from layerline.engine import Model, Sampling
from typer.main import get_command

from support.compose import ROOT, Compose, compose_config
from support.network import HUB, can_make_namespaces
from support.processes import eventually

BIN = Path(sys.executable).parent


def needs(*tools):
    missing = [tool for tool in tools if not shutil.which(tool)]
    return pytest.mark.skipif(bool(missing), reason=f"needs {missing}")


def assert_understood(arguments, variables):
    command = get_command(app).commands[arguments[0]]
    command.make_context(arguments[0], arguments[1:])  # raises for an unknown flag, or a bad value
    known = {parameter.envvar for parameter in command.params} | {"LAYERLINE_LOG_FORMAT"}
    assert {name for name in variables if name.startswith("LAYERLINE_")} <= known


@needs("docker-compose")
def test_every_profile_has_a_target_and_a_command_that_exist():
    services = compose_config("--profile", "cuda", "--profile", "vulkan")["services"]
    assert set(services) - set(compose_config()["services"]) == {"worker-cuda", "worker-vulkan"}
    targets = re.findall(r"^FROM runtime AS (\w+)", (ROOT / "Dockerfile").read_text(), re.MULTILINE)
    for service in services.values():
        assert service["build"]["target"] in targets
        assert_understood(service["command"], service["environment"])


@needs("docker-compose", "grpcurl")
@pytest.mark.skipif(not can_make_namespaces(), reason="needs root, iproute2 and network namespaces")
def test_the_compose_files_own_commands_make_a_cluster(tmp_path, tiny_model):
    variables = {"MODELS": str(tiny_model.parent), "MODEL": f"/models/{tiny_model.name}", "CONTEXT": "1024"}
    with Compose(tmp_path, WORKER_MEMORY="2.8MiB", WORKER_THREADS="1", **variables) as compose:

        def layerline(*arguments):
            result = compose.execute(HUB, "layerline", *arguments)
            assert result.returncode == 0, result.stderr
            return result.stdout

        def grpcurl(*arguments):
            authority = "-cacert=/var/lib/layerline/coordinator-v1/ca.pem"
            return compose.execute(HUB, shutil.which("grpcurl"), authority, *arguments)

        compose.up(HUB)
        eventually(lambda: compose.is_healthy(HUB))
        assert "is not ready" in compose.execute(HUB, "layerline", "health").stderr
        old_token = (token_file := tmp_path / "join" / "token").read_text()
        layerline("token", "--rotate")
        eventually(lambda: token_file.read_text() != old_token)
        assert [path.name for path in token_file.parent.iterdir()] == ["token"]

        workers = [f"worker-{number + 1}" for number in range(compose.services["worker"]["deploy"]["replicas"])]
        for worker in workers:
            compose.up(worker)
        eventually(lambda: "is ready" in compose.log(HUB))
        assert all(map(compose.is_healthy, workers))
        assert all(map(compose.is_healthy_by_the_image, [HUB, workers[0]]))
        answer = json.loads(layerline("ask", "hello", "--raw", "--seed=1", "--max-tokens=8", "--json"))
        assert sorted(stage["worker"] for stage in answer["stages"]) == workers
        with Model(tiny_model, backend="cpu") as model:
            assert answer["tokens"] == model.generate("hello", Sampling(seed=1), raw=True, max_tokens=8).tokens

        key = f"-H=authorization: Bearer {layerline('keys', '--add', 'me').strip()}"
        assert json.loads(grpcurl(key, "localhost:7470", "grpc.health.v1.Health/Check").stdout)["status"] == "SERVING"
        assert "layerline.v1.Coordinator\n" in grpcurl(key, "localhost:7470", "list").stdout
        assert "API key is needed" in grpcurl("localhost:7470", "list").stderr
        assert "ll1-" not in compose.printed(HUB) + compose.log(HUB)

        compose.running[HUB].terminate()
        assert compose.running[HUB].wait(30) == 0
        eventually(lambda: not compose.is_healthy_by_the_image(workers[0]))


@needs("kubectl", BIN / "kubernetes-validate")
def test_the_kubernetes_manifests_fit_the_schema_and_the_commands(tmp_path):
    manifests = subprocess.check_output(["kubectl", "kustomize", ROOT / "deploy/kubernetes"], text=True)
    (tmp_path / "all.yaml").write_text(manifests)
    subprocess.run([BIN / "kubernetes-validate", "--strict", tmp_path / "all.yaml"], check=True)
    pods = [item["spec"]["template"] for item in yaml.safe_load_all(manifests) if item["kind"] == "StatefulSet"]
    assert len(pods) == 3
    for (container,) in (pod["spec"]["containers"] for pod in pods):
        assert_understood(container["args"], [variable["name"] for variable in container["env"]])
        listened_on = set(re.findall(r"(?:0\.0\.0\.0:|port=)(\d+)", " ".join(container["args"])))
        assert {str(port["containerPort"]) for port in container["ports"]} == listened_on
    assert load_policy(ROOT / "deploy/kubernetes/fleet.yaml").models


@needs("systemd-analyze")
@pytest.mark.parametrize("role", ["coordinator", "worker"])
def test_a_systemd_unit_is_sound(tmp_path, role):
    text = (ROOT / f"deploy/systemd/layerline-{role}.service").read_text().replace("/opt/layerline/bin", str(BIN))
    (unit := tmp_path / f"layerline-{role}.service").write_text(text)
    verdict = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    assert verdict.returncode == 0, verdict.stderr
    assert unit.name not in verdict.stderr  # an unknown key is only a warning
    command = shlex.split(re.search(r"^ExecStart=(.*)", text, re.MULTILINE)[1])
    assert_understood(command[1:], re.findall(r"(LAYERLINE_\w+)=", text))
