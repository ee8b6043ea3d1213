"""Hosts in network namespaces of their own, joined by a bridge that leads nowhere else."""

import json
import os
import shutil
import subprocess
from contextlib import ExitStack

import pytest
from layerline.engine import Model, Sampling

from support.processes import LAYERLINE, eventually

pytestmark = pytest.mark.skipif(os.geteuid() != 0 or not shutil.which("ip"), reason="needs root and iproute2")

HOSTS = {name: f"192.0.2.{number}" for number, name in enumerate(["hub", "a", "b", "c"], 1)}
COORDINATOR = f"--coordinator={HOSTS['hub']}:7470"


def namespace(host):
    return f"layerline-{os.getpid()}-{host}"


def ip(host, command):
    subprocess.run(["ip", "-n", namespace(host), *command.split()], check=True)


def on(host):
    return ["ip", "netns", "exec", namespace(host)]


@pytest.fixture
def network():
    with ExitStack() as cleanup:
        for host, address in HOSTS.items():
            if subprocess.run(["ip", "netns", "add", namespace(host)]).returncode:
                pytest.skip("network namespaces cannot be made here")
            cleanup.callback(subprocess.run, ["ip", "netns", "delete", namespace(host)])
            if host == "hub":
                ip(host, "link add eth0 type bridge")
            else:
                ip("hub", f"link add to-{host} type veth peer name eth0 netns {namespace(host)}")
                ip("hub", f"link set to-{host} master eth0 up")
            for command in (f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
                ip(host, command)
        yield


def test_workers_that_cannot_see_the_model_give_the_one_process_answer(network, processes, smollm):
    def at_hub(*arguments):
        result = subprocess.run([*on("hub"), *LAYERLINE, *arguments, COORDINATOR, "--json"], capture_output=True)
        return json.loads(result.stdout or "null")

    ip("a", f"route add prohibit {HOSTS['b']}")
    processes.start(
        "coordinator", "coordinator", "--model", smollm, "--context=1024", "--listen=0.0.0.0:7470", prefix=on("hub")
    )
    blindfold = ["sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(smollm.parent)]
    for name in "abc":
        flags = (
            f"--name={name}",
            "--memory=150MiB",
            "--backend=cpu",
            "--threads=1",
            f"--cache-dir={processes.folder / name}",
        )
        processes.start(name, "worker", COORDINATOR, *flags, prefix=[*on(name), *blindfold])
    status = eventually(lambda: (s := at_hub("status")) and s["models"][0]["ready"] and len(s["links"]) == 6 and s)

    answer = at_hub("ask", "Why is the sky blue?", "--seed=3", "--max-tokens=40")
    with Model(smollm, backend="cpu") as model:
        assert answer["tokens"] == model.generate("Why is the sky blue?", Sampling(seed=3), max_tokens=40).tokens
    assert {stage["worker"] for stage in answer["stages"]} in ({"a", "c"}, {"b", "c"})
    problem = next(link["problem"] for link in status["links"] if link["problem"])
    assert HOSTS["a"] in problem
    assert HOSTS["b"] in problem
