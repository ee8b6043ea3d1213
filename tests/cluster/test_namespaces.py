"""Hosts in network namespaces of their own, with TLS on every link."""

import pytest
from layerline.engine import Model, Sampling

from support.chaos import KINDS, Chaos
from support.network import HUB, Hosts, can_make_namespaces
from support.processes import assert_one_line_error, eventually, pinned
from support.streams import Job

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
    status = eventually(lambda: (s := hosts.status())["models"][0]["ready"] and len(s["links"]) == 6 and s)

    asking = "ask", "Why is the sky blue?", "--seed=3", "--max-tokens=40", *hosts.joining[:2]
    assert_one_line_error(hosts.run("c", *asking), "needs an API key")
    with Model(smollm, backend="cpu") as model:
        expected = model.generate("Why is the sky blue?", Sampling(seed=3), max_tokens=40).text
    assert hosts.run("c", *asking, "--api-key", hosts.key).stdout == expected + "\n"
    assert set(hosts.holders()) in ({"a", "c"}, {"b", "c"})
    problem = next(link["problem"] for link in status["links"] if link["problem"])
    assert hosts.addresses["a"] in problem
    assert hosts.addresses["b"] in problem


def test_a_broken_link_a_pulled_cable_and_a_new_address_cost_no_step(hosts, tiny_hybrid):
    """A recurrent state would be spoilt by a step that is lost or applied twice."""
    hosts.coordinator(tiny_hybrid, "--silence", 1.5, stages=pinned(a="0-2", b="3-5"))
    for name in "ab":
        hosts.worker(name)
    hosts.ready(stages=2)
    job = Job(tiny_hybrid)
    with job.streaming(hosts) as streams:
        with hosts.parted("a", "b"):
            eventually(lambda: "cannot reach" in hosts.model()["detail"])
            assert hosts.states() == ["serving"] * 2
        streams.wait_for_tokens()
        with hosts.unplugged("a"):
            eventually(lambda: hosts.worker_status("a")["state"] == "away")
        streams.wait_for_tokens()
        hosts.move("b")
        eventually(lambda: hosts.worker_status("b")["address"].startswith(hosts.addresses["b"]))
    assert hosts.log(HUB).count("Placing") == 1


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
    report = Chaos(hosts, tiny_model, "2.8MiB", seed=1, silence=1.5, tokens=100).run(len(KINDS))
    assert report["answers"] >= 8
    assert report["plans"] > 1
