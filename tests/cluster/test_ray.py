"""A real Ray cluster of two nodes, in a network namespace that has nothing but loopback."""

import contextlib
import secrets
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from layerline.engine import Model, Sampling

from support.network import HUB, PORT, Hosts, can_make_namespaces
from support.processes import assert_one_line_error, eventually

RAY = Path(sys.executable).with_name("ray")
HEAD = "127.0.0.2:6379"  # Ray would swap 127.0.0.1 for the address of the host

pytestmark = pytest.mark.skipif(
    not (RAY.exists() and can_make_namespaces()), reason="needs the ray extra, root, iproute2 and network namespaces"
)


@pytest.fixture
def host(tmp_path, monkeypatch):
    # The paths of Ray's sockets must be short, and pytest's are not.
    with tempfile.TemporaryDirectory() as short, Hosts(tmp_path) as hosts:
        hosts.ip(HUB, "link delete eth0")
        monkeypatch.setenv("RAY_TMPDIR", short)
        monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        monkeypatch.delenv("RAY_ADDRESS", raising=False)
        monkeypatch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))
        monkeypatch.setenv("PYTHONUNBUFFERED", "1")
        yield hosts


def start_node(host, name, *flags):
    flags += "--block", "--num-cpus=0", "--num-gpus=0", "--object-store-memory=80000000", "--disable-usage-stats"
    host.start(name, "start", *flags, host=HUB, program=[RAY])
    eventually(lambda: "Ray runtime started" in host.printed(name) + host.log(name))


def workers_of(host):
    found = []
    for number in host.process_ids():
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [psutil.Process(number)] * ("--ends-with-input" in psutil.Process(number).cmdline())
    return found


def test_each_node_gets_a_worker_that_ray_restarts(host, tiny_model):
    assert_one_line_error(host.run(HUB, "ray", "up", "--address", HEAD), "no Ray cluster answers")
    host.coordinator(tiny_model, "--secure", "--listen", f"127.0.0.1:{PORT}", context=1024)
    start_node(host, "head", "--node-ip-address=127.0.0.2", "--head", "--include-dashboard=false", "--port=6379")
    up = HUB, "ray", "up", "--address", HEAD, "--coordinator", f"127.0.0.1:{PORT}", "--token"
    flags = "--", "--memory=2.8MiB", "--threads=1", "--backend=cpu"  # the model does not fit one worker

    refused = host.run(*up, host.token[:-32] + "0" * 32, *flags)
    assert refused.returncode == 1
    assert refused.stderr.startswith("error: 1 of 1 nodes have no worker:")
    assert "the token is wrong" in refused.stderr

    assert host.run(*up, host.token, *flags).stdout.count("joined") == 1
    (first,) = workers_of(host)
    assert host.token not in " ".join(first.cmdline())
    start_node(host, "node", "--node-ip-address=127.0.0.3", "--address", HEAD)
    assert host.run(*up, host.token, *flags).stdout.count("joined") == 2
    assert first in workers_of(host)
    host.ready(stages=2)

    first.kill()
    eventually(lambda: host.model()["recoveries"] == 1)
    host.ready(stages=2)
    with Model(tiny_model, backend="cpu") as model:
        expected = model.generate([1, 2, 3], Sampling(seed=1), max_tokens=8).tokens
    assert host.client.generate([1, 2, 3], Sampling(seed=1), max_tokens=8).tokens == expected

    assert host.run(HUB, "ray", "down", "--address", HEAD).stderr == "Workers stopped: 2\n"
    assert workers_of(host) == []
    eventually(lambda: host.states() == [])
