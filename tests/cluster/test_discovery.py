"""Multicast stays inside network namespaces: no test may announce or browse on the machine's own network."""

import re
import sys

import pytest
from layerline.engine import Model, Sampling
from layerline.proto.auth.tokens import Token

from support.network import HUB, Hosts, can_make_namespaces
from support.processes import assert_one_line_error, eventually, layerline, pinned, secrets_in

needs_namespaces = pytest.mark.skipif(not can_make_namespaces(), reason="needs root, iproute2 and network namespaces")

ANNOUNCE_FALSELY = """
import sys, time
from layerline.proto.net.addresses import Address
from layerline.proto.net.discovery import announcing
with announcing(Address("0.0.0.0", 7470), sys.argv[1]):
    time.sleep(300)
"""


@needs_namespaces
def test_workers_find_their_own_coordinator_by_the_token_and_follow_it(tmp_path, tiny_model):
    with Hosts(tmp_path) as hosts:
        serving = "coordinator", "--model", tiny_model, "--listen", "0.0.0.0:7470"
        hosts.start("other", *serving, "--state-dir", tmp_path / "other")
        hosts.coordinator(tiny_model, "--announce", "--silence", 1.5, stages=pinned(a="0-2", b="3-5"))
        assert "  LAYERLINE_TOKEN=TOKEN layerline worker\n" in hosts.printed(HUB)
        pin = Token.parse(hosts.token).pin
        hosts.start("liar", ANNOUNCE_FALSELY, pin, host="other", program=[sys.executable, "-c"])

        eventually(lambda: hosts.printed("other"))
        quiet_token = secrets_in(tmp_path / "other")["join_token"]
        hosts.start("lost", "worker", "--token", quiet_token, "--wait", 0)
        hosts.joining = ["--token", hosts.token]
        hosts.worker("a"), hosts.worker("b")
        hosts.ready(stages=2)
        assert hosts.running["lost"].wait(30) == 1
        assert re.fullmatch(r"error: .* --announce, or give --coordinator\n", hosts.log("lost"))

        hosts.move(HUB)
        for name in "ab":
            eventually(lambda name=name: f" {hosts.addresses[HUB]}:7470, on" in hosts.log(name))
        hosts.ready(stages=2)
        with Model(tiny_model, backend="cpu") as model:
            expected = model.generate([1, 2, 3], Sampling(seed=1), max_tokens=8).tokens
        assert hosts.client.generate([1, 2, 3], Sampling(seed=1), max_tokens=8).tokens == expected
        assert hosts.running["liar"].poll() is None
        assert "joined" not in hosts.log("other")


@needs_namespaces
def test_workers_on_the_coordinators_machine_can_be_reached_by_the_others(tmp_path, tiny_model):
    """One names that machine, which Debian resolves to loopback there. One has only the token, with no announcement."""
    (tmp_path / "hosts").write_text("127.0.1.1 desk\n")
    as_on_debian = ["sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"', tmp_path / "hosts"]
    with Hosts(tmp_path) as hosts:
        hosts.coordinator(tiny_model, stages=pinned(far="0-1", named="2-3", bare="4-5"))
        hosts.worker("far")
        hosts.joining = ["--token", hosts.token]
        hosts.worker("named", "--coordinator=desk", host=HUB, prefix=as_on_debian)
        hosts.worker("bare", host=HUB)
        hosts.ready(stages=3)
        for name in ("named", "bare"):
            assert hosts.worker_status(name)["address"].startswith(f"{hosts.addresses[HUB]}:")


@needs_namespaces
def test_announcing_needs_a_network_and_a_token(tmp_path, tiny_model):
    with Hosts(tmp_path) as hosts:
        command = HUB, "coordinator", "--model", tiny_model, "--announce"
        assert_one_line_error(hosts.run(*command), "add --listen 0.0.0.0:7470")
        assert_one_line_error(hosts.run(*command, "--listen", "0.0.0.0", "--insecure"), "--insecure has none")


@pytest.mark.parametrize(
    ("content", "phrase"),
    [(None, "cannot be read"), (b" \r\n", "is empty"), (b"x", "not a join"), ("x".encode("utf-16"), "not UTF-8")],
)
def test_a_bad_token_file_is_refused(tmp_path, processes, content, phrase):
    if content:
        (tmp_path / "token").write_bytes(content)
    assert_one_line_error(layerline("worker", *processes.joining, "--token-file", tmp_path / "token"), phrase)
