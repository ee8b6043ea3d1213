"""Hosts in network namespaces of their own, with TLS on every link."""

import os
import subprocess
import sys

import pytest
from layerline.engine import Model, Sampling

from support import faulty
from support.chaos import KINDS, Chaos
from support.network import HUB, Hosts, can_make_namespaces
from support.processes import assert_one_line_error, eventually, pinned
from support.streams import SEEDED, Job

pytestmark = pytest.mark.skipif(not can_make_namespaces(), reason="needs root, iproute2 and network namespaces")


@pytest.fixture
def hosts(tmp_path):
    with Hosts(tmp_path) as started:
        yield started


def test_workers_that_cannot_see_the_model_give_the_one_process_answer(hosts, smollm):
    for name in "ab":
        hosts.add_host(name)
    hosts.ip("a", f"route add prohibit {hosts.addresses['b']}")
    hosts.coordinator(smollm, context=1024)
    assert f"  LAYERLINE_TOKEN=TOKEN layerline worker {' '.join(hosts.joining[:2])}\n" in hosts.printed(HUB)
    blindfold = ["sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', str(smollm.parent)]
    for name in "abc":
        hosts.worker(name, "--memory=150MiB", prefix=blindfold)
    eventually(lambda: hosts.model()["ready"] and len(hosts.ways()) == 6)

    asking = "ask", "Why is the sky blue?", "--seed=3", "--max-tokens=40", *hosts.joining[:2]
    assert_one_line_error(hosts.run("c", *asking), "needs an API key")
    with Model(smollm, backend="cpu") as model:
        expected = model.generate("Why is the sky blue?", Sampling(seed=3), max_tokens=40).text
    assert hosts.run("c", *asking, "--api-key", hosts.key).stdout == expected + "\n"
    assert len(set(hosts.holders())) == 2
    assert {ends: way for ends, way in hosts.ways().items() if way != "direct"} == {"ab": "relayed", "ba": "relayed"}


def test_a_broken_link_a_pulled_cable_and_a_new_address_cost_no_step(hosts, tiny_hybrid):
    """A recurrent state would be spoilt by a step that is lost or applied twice."""
    hosts.coordinator(tiny_hybrid, "--silence", 1.5, stages=pinned(a="0-2", b="3-5"))
    for name in "ab":
        hosts.worker(name, program=faulty.paced())
    hosts.ready(stages=2)
    job = Job(tiny_hybrid)
    with job.streaming(hosts) as streams:
        with hosts.parted("a", "b"):
            eventually(lambda: "cannot reach" in hosts.model()["detail"])
            assert hosts.states() == ["serving"] * 2
            streams.wait_for_tokens()
            assert hosts.ways() == {"ab": "relayed", "ba": "relayed"}
        eventually(lambda: hosts.ways() == {"ab": "direct", "ba": "direct"})
        streams.wait_for_tokens()
        with hosts.unplugged("a"):
            eventually(lambda: hosts.worker_status("a")["state"] == "away")
        streams.wait_for_tokens()
        hosts.move("b")
        eventually(lambda: hosts.worker_status("b")["address"].startswith(hosts.addresses["b"]))
    assert hosts.log(HUB).count("Placing") == 1


@pytest.mark.parametrize(
    ("behind_nat", "ways"), [("b", {"ab": "reversed", "ba": "direct"}), ("ab", {"ab": "relayed", "ba": "relayed"})]
)
def test_workers_behind_nat_give_the_one_process_answer_and_outlive_a_kill(hosts, tiny_model, behind_nat, ways):
    for name in "ab":
        hosts.add_host(name, behind_nat=name in behind_nat)
    hosts.coordinator(tiny_model, context=1024)
    for name in "ab":
        hosts.worker(name, "--memory", "2.8MiB", program=faulty.paced())
    hosts.ready(stages=2)
    assert (sorted(hosts.holders()), hosts.ways()) == (["a", "b"], ways)
    with Job(tiny_model).streaming(hosts):  # which checks each answer, and that two workers made it
        hosts.kill("b")
        eventually(lambda: not hosts.model()["ready"])
        hosts.worker("b", "--memory", "2.8MiB")
        hosts.ready(stages=2)
    assert (sorted(hosts.holders()), hosts.ways()) == (["a", "b"], ways)

    assert hosts.admin("revoke", "b").returncode == 0
    assert hosts.running["b"].wait(60) == 1
    assert not [name for name in hosts.running if "Traceback" in hosts.log(name)]


def test_workers_that_joined_by_loopback_and_by_a_vpn_link_directly_on_the_lan(hosts, tiny_model):
    for name in "bc":
        hosts.add_host(name)
    hosts.ip(HUB, "address add 10.255.255.254/32 dev lo")  # as WSL2 has
    hosts.ip(HUB, "link add wg0 type bridge")
    hosts.ip(HUB, "link set wg0 up")
    hosts.ip(HUB, "address add 100.64.0.1/24 dev wg0")
    hosts.ip("b", "address add 100.64.0.2/24 dev eth0")
    hosts.ip(HUB, "route add 100.64.0.2 dev eth0")
    hosts.coordinator(tiny_model, stages=pinned(a="0-1", b="2-3", c="4-5"))
    assert f"layerline worker --coordinator {hosts.addresses[HUB]}:7470\n" in hosts.printed(HUB)
    hosts.worker("a", "--coordinator", "127.0.0.1:7470", host=HUB)
    hosts.worker("b", "--coordinator", "100.64.0.1:7470")
    hosts.worker("c")
    hosts.ready(stages=3)
    assert hosts.worker_status("b")["address"].startswith("100.64.0.2:")  # to which c has no route
    assert list(hosts.ways().values()) == ["direct"] * 6
    job = Job(tiny_model)
    assert hosts.client.generate("hi", SEEDED, **job.options[0]).tokens == job.expected[0].tokens


def test_the_printed_commands_work_on_a_network_with_only_ipv6(hosts, tiny_model):
    for number, name in enumerate((HUB, "a", "b"), 1):
        hosts.add_host(name)
        hosts.ip(name, "-4 address flush dev eth0")
        hosts.ip(name, f"address add 2001:db8::{number}/64 dev eth0 nodad")
    hosts.joining[1] = "[2001:db8::1]:7470"
    hosts.coordinator(tiny_model, "--http", "[::]:8080", stages=pinned(a="0-2", b="3-5"))
    assert "layerline worker --coordinator [2001:db8::1]:7470\n" in hosts.printed(HUB).replace("'", "")
    for name in "ab":
        hosts.worker(name)
    hosts.ready(stages=2)
    assert hosts.ways() == {"ab": "direct", "ba": "direct"}
    assert "The dashboard is at https://[2001:db8::1]:8080/" in hosts.log(HUB)
    fetch = "import sys, urllib.request as web; web.build_opener(web.ProxyHandler({})).open(sys.argv[1])"
    trusting = os.environ | {"SSL_CERT_FILE": str(hosts.state / "coordinator-v1" / "ca.pem")}
    for host, address in ("a", "[2001:db8::1]"), (HUB, "127.0.0.1"):
        command = [*hosts.on(host), sys.executable, "-P", "-c", fetch, f"https://{address}:8080/health"]
        subprocess.run(command, env=trusting, check=True)


def test_insecure_is_loud_and_must_be_asked_for_at_both_ends(hosts, tiny_model):
    hosts.coordinator(tiny_model, "--insecure")
    eventually(lambda: "--insecure" in hosts.printed(HUB))
    assert_one_line_error(hosts.run("a", "worker", *hosts.joining), "does not use TLS", "--insecure")
    assert_one_line_error(hosts.run("a", "status", *hosts.joining, "--api-key=k"), "nothing was sent")
    hosts.worker("a", "--insecure")
    hosts.ready(stages=1)
    assert ["INSECURE" in hosts.log(name) for name in (HUB, "a")] == [True, True]
    assert not hosts.state.exists()


def test_chaos(hosts, tiny_model):
    chaos = Chaos(hosts, tiny_model, "2.8MiB", seed=1, silence=1.5, tokens=100, program=faulty.paced())
    report = chaos.run(len(KINDS))
    assert report["answers"] >= 8
    assert report["plans"] > 1 and report["swaps"] >= 2
