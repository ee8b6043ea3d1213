import inspect
import json
import socket
import subprocess
import sys

import pytest
from layerline.cli.commands.doctor.command import doctor
from layerline.cli.commands.doctor.links import Links
from layerline.cli.commands.doctor.report import Check
from layerline.cli.commands.worker import worker
from layerline.proto.net.addresses import Address
from layerline.worker.settings import WorkerSettings

from support.network import HUB, Hosts, can_make_namespaces
from support.processes import assert_one_line_error, eventually, free_address, layerline, pinned

USES_GRPC_FIRST = """
import grpc
grpc.insecure_channel("127.0.0.1:7470")
from layerline.client import Client
Client("127.1").status()
"""

needs_namespaces = pytest.mark.skipif(not can_make_namespaces(), reason="needs root, iproute2 and network namespaces")


def states(report, section):
    return {check["name"]: check["state"] for check in report["checks"] if check["section"] == section}


def test_each_problem_is_named_and_no_secret_is_shown(tmp_path, monkeypatch):
    token, nowhere = f"ll1-join-{'a' * 32}-{'b' * 32}", free_address()
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("LAYERLINE_TOKEN", token)
    monkeypatch.setenv("LAYERLINE_API_KEY", "open-sesame")
    (tmp_path / "file").touch()
    with socket.create_server(("127.0.0.1", 0)) as server:
        taken = f"127.0.0.1:{server.getsockname()[1]}"
        flags = "--listen", taken, "--listen", nowhere, "--cache-dir", tmp_path / "file" / "open-sesame" / token
        result = layerline("doctor", "--coordinator", nowhere, *flags)
    assert (result.returncode, result.stderr) == (1, "")
    failures = [line.split(None, 1)[1] for line in result.stdout.splitlines() if "FAILED" in line]
    assert failures[0] == "Cache: ~/file/(hidden)/(hidden) cannot be written to: set --cache-dir"
    assert "already in use" in failures[1]
    assert failures[2].startswith(f"{nowhere}: connection refused")
    for phrase in (f"{nowhere}: free", "passes its self-test", "LAYERLINE_TOKEN is set", "Failures: 3."):
        assert phrase in result.stdout
    for secret in ("b" * 32, "open-sesame", str(tmp_path)):
        assert secret not in result.stdout


def test_it_takes_every_flag_of_a_worker_and_checks_what_they_ask_for(tmp_path):
    def flags_of(command):
        return set(inspect.signature(command).parameters) - {"supervised", "ends_with_input"}

    assert flags_of(worker) <= flags_of(doctor)
    health = free_address()
    flags = "--coordinator", free_address(), "--listen", free_address(), "--health", health, "--wait", 5, "--json"
    report = layerline("doctor", *flags, "--backend", "cpu", "--memory", "64MiB", "--local-copy", tmp_path / "no.gguf")
    assert states(json.loads(report.stdout), "worker") == {"Devices": "ok", "Local copy": "failed"}
    assert states(json.loads(report.stdout), "ports")[health] == "ok"
    assert "it would offer 64 MiB on" in report.stdout
    assert_one_line_error(layerline("doctor", *flags, "--memory", "much"), "--memory")


def test_health_needs_something_to_answer():
    assert_one_line_error(layerline("health", free_address(), "--alive"), "nothing answers")


@needs_namespaces
def test_a_name_means_what_the_system_says_and_an_unknown_one_is_called_that(tmp_path, tiny_model):
    """Like an mDNS name, "127.1" is known to the system's resolver, and not to gRPC's own."""
    with Hosts(tmp_path) as hosts:
        hosts.coordinator(tiny_model, "--insecure")
        eventually(lambda: hosts.printed(HUB))
        assert hosts.run(HUB, "status", "--coordinator", "127.1:7470").returncode == 0
        subprocess.run([*hosts.on(HUB), sys.executable, "-P", "-c", USES_GRPC_FIRST], check=True)
        for command in "status --coordinator", "drain a --coordinator", "worker --wait=0 --coordinator", "health":
            assert_one_line_error(hosts.run(HUB, *command.split(), "dsek.local"), "the host 'dsek.local' is unknown")


def test_doctor_calls_an_unknown_host_that(tmp_path, monkeypatch):
    def look_up(*arguments, **options):
        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    settings = WorkerSettings(coordinator=Address("dsek.local", 7470), name="a", cache_dir=tmp_path, state_dir=tmp_path)
    (check,) = Links(settings, None, None).check_coordinator()
    assert check == Check(
        "failed", "dsek.local:7470", "the host 'dsek.local' is unknown: check the name, or use its IP address"
    )


@needs_namespaces
def test_a_blocked_neighbour_is_found_and_the_fleet_is_left_as_it_was(tmp_path, tiny_model):
    with Hosts(tmp_path) as hosts:
        hosts.coordinator(tiny_model, stages=pinned(a="0-2", b="3-5"))
        hosts.worker("a"), hosts.worker("b")
        hosts.ready(stages=2)
        eventually(lambda: len(hosts.status()["links"]) == 2)
        hosts.add_host("c")
        hosts.ip("c", f"route add prohibit {hosts.addresses['b']}")

        result = hosts.run("c", "doctor", *hosts.joining, "--api-key", hosts.key, "--json")
        report = json.loads(result.stdout)
        assert (result.returncode, report["ok"]) == (0, True)
        assert states(report, "coordinator") == dict.fromkeys(
            [hosts.joining[1], "Joining", "Second port", "Model tiny"], "ok"
        )
        assert states(report, "neighbours") == {"a": "ok", "b": "warning", "a to b": "ok", "b to a": "ok"}
        assert "; through the coordinator, " in result.stdout
        assert hosts.token[-32:] not in result.stdout
        assert hosts.key[-32:] not in result.stdout

        result = hosts.run("c", "doctor", *hosts.joining[:3], hosts.token[:-32] + "0" * 32, "--json")
        assert states(json.loads(result.stdout), "coordinator")["Joining"] == "failed"

        result = hosts.run(HUB, "doctor", "--json", LAYERLINE_STATE_DIR=str(hosts.state))  # finds its own key
        assert result.returncode == 0, result.stdout
        assert set(states(json.loads(result.stdout), "neighbours").values()) == {"ok"}
        assert hosts.states() == ["serving"] * 2
        assert hosts.log(HUB).count("Placing") == 1
