"""Every port refuses what it should. `--secure` brings to loopback what is the default beyond it."""

import http.client
import json
import re
import ssl
import time
from dataclasses import replace

import grpc
import pytest
from cryptography import x509
from cryptography.hazmat.primitives.asymmetric import ec
from layerline.client import AccessError, Admin, Client
from layerline.coordinator.security.access import Access, SecuritySettings
from layerline.coordinator.security.authority import Authority, _key_pem
from layerline.proto import PROTOCOL
from layerline.proto import coordinator_pb2 as front
from layerline.proto import worker_pb2 as pb
from layerline.proto.auth.tokens import Token, bearer
from layerline.proto.auth.trust import COORDINATOR_NAME, WORKER_NAME, offered_chain
from layerline.proto.coordinator_pb2_grpc import AdminStub, CoordinatorStub
from layerline.proto.net.addresses import Address
from layerline.proto.net.channels import Tls, open_channel
from layerline.proto.worker_pb2_grpc import ControlStub, PeerStub, WeightsStub
from layerline.worker.session.enrolment import _new_key

from support import faulty
from support.processes import Processes, assert_one_line_error, eventually, free_address, layerline, pinned, secrets_in

HALVES = pinned(a="0-2", b="3-5")
PROMPT = "a very private question"
REFUSED, NO_HANDSHAKE = grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.UNAVAILABLE


def start(processes, model, *flags):
    processes.http, processes.control = free_address(), Address.parse(free_address())
    ports = "--http", processes.http, "--control-port", processes.control.port
    processes.coordinator(model, "--secure", *ports, *flags, stages=HALVES)
    processes.use_secrets()
    return processes


def add_workers(processes):
    for name in "ab":
        processes.worker(name)
    processes.ready(stages=2)


@pytest.fixture(scope="module")
def cluster(tiny_model, tmp_path_factory):
    with Processes(tmp_path_factory.mktemp("secure")) as processes:
        add_workers(start(processes, tiny_model, "--https"))
        yield processes


def ca_file(processes):
    return processes.state / "coordinator-v1" / "ca.pem"


def trust(processes):
    return Tls(ca_file(processes).read_bytes(), COORDINATOR_NAME)


def admin_key(processes):
    return secrets_in(processes.state)["admin_key"]


def outcome(address, tls, call):
    with open_channel(Address.parse(str(address)), tls) as channel:
        try:
            call(channel)
        except grpc.RpcError as error:
            return error.code()
    return grpc.StatusCode.OK


def enrol(processes, name, secret):
    """The credentials that a worker would get."""
    key, signing_request = _new_key()
    protocols = {"oldest_protocol": PROTOCOL, "newest_protocol": PROTOCOL}
    request = front.EnrolRequest(name=name, signing_request=signing_request, unix_time=time.time(), **protocols)
    with open_channel(Address.parse(processes.address), trust(processes)) as channel:
        enrolment = CoordinatorStub(channel).Enrol(request, metadata=bearer(secret))
    return replace(trust(processes), key=key, certificate=enrolment.certificate), enrolment.worker_key


def install_certificate(authority, key_file, certificate_file):
    """One that names this host, and nothing of Layerline's."""
    key = ec.generate_private_key(ec.SECP256R1())
    key_file.write_bytes(_key_pem(key))
    certificate_file.write_bytes(authority._issue(key.public_key(), "web", ["127.0.0.1"], [x509.OID_SERVER_AUTH]))


def web(address, path="/v1/models", context=None, method="GET", **headers):
    kind = http.client.HTTPSConnection if context else http.client.HTTPConnection
    connection = kind(address, timeout=60, **({"context": context} if context else {}))
    connection.request(method, path, headers={name.replace("_", "-"): value for name, value in headers.items()})
    with connection.getresponse() as response:
        response.text = response.read().decode()
    connection.close()
    return response


@pytest.mark.parametrize(
    ("listen", "http", "demands"),
    [("127.0.0.1", "localhost", (False, False)), ("0.0.0.0", "[::1]", (True, False)), ("[::1]", "desk", (False, True))],
)
def test_a_port_beyond_loopback_demands_a_key(tmp_path, listen, http, demands):
    access = Access(SecuritySettings(state_dir=tmp_path), Address.parse(listen), Address.parse(http))
    assert (access.grpc_needs_key, access.http_needs_key) == demands
    assert access.uses_tls == demands[0]


def test_each_secret_opens_only_its_own_door(cluster):
    _, worker_key = enrol(cluster, "w", cluster.token)
    secrets = {"token": cluster.token, "worker": worker_key, "key": cluster.key, "admin": admin_key(cluster)}
    secrets |= {f"wrong {name}": secret[:-4] + "zzzz" for name, secret in secrets.items()} | {"none": None}

    def opens(call):
        codes = {
            name: outcome(cluster.address, trust(cluster), lambda c, s=s: call(c, bearer(s)))
            for name, s in secrets.items()
        }
        return {name for name, code in codes.items() if code != REFUSED}

    generation = front.GenerateRequest(text="hi", max_tokens=1)
    assert opens(lambda c, m: list(CoordinatorStub(c).Generate(generation, metadata=m))) == {"key", "admin"}
    assert opens(lambda c, m: CoordinatorStub(c).Status(front.StatusRequest(), metadata=m)) == {"key", "admin"}
    assert opens(lambda c, m: CoordinatorStub(c).Enrol(front.EnrolRequest(), metadata=m)) == {"token", "worker"}
    for method in front.DESCRIPTOR.services_by_name["Admin"].methods:
        if method.name != "RotateAdminKey":
            request = getattr(front, method.input_type.name)()

            def administer(channel, metadata, method=method, request=request):
                sent = iter([request]) if method.client_streaming else request
                reply = getattr(AdminStub(channel), method.name)(sent, metadata=metadata)
                return list(reply) if method.server_streaming else reply  # a stream fails only when it is read

            assert opens(administer) == {"admin"}, method.name
    assert outcome(cluster.address, None, lambda c: CoordinatorStub(c).Status(front.StatusRequest())) == NO_HANDSHAKE
    with pytest.raises(grpc.RpcError, match="another name"):
        enrol(cluster, "a", worker_key)

    https = ssl.create_default_context(cafile=ca_file(cluster))
    statuses = {
        name: web(cluster.http, context=https, authorization=f"Bearer {s}").status for name, s in secrets.items()
    }
    assert statuses == {name: 200 if name in ("key", "admin") else 401 for name in secrets}
    assert web(cluster.http, context=https, x_api_key=cluster.key).status == 200
    assert web(cluster.http, "/v1/completions", https, "POST").status == 401
    assert web(cluster.http, "/health", https).status == 200
    with pytest.raises((OSError, http.client.HTTPException)):
        web(cluster.http)


def test_the_workers_ports_need_a_certificate_of_this_cluster_that_is_not_revoked(cluster, tmp_path):
    member, _ = enrol(cluster, "guest", cluster.token)
    key, signing_request = _new_key()
    foreign = replace(member, key=key, certificate=Authority.kept_in(tmp_path, 60).certify_worker(signing_request, "x"))
    ring = cluster.worker_status("a")["address"]
    hello = pb.WorkerEvent(hello=pb.Hello(name="guest", problem="it is only a test"))
    doors = [
        (cluster.control, COORDINATOR_NAME, lambda c: WeightsStub(c).DigestTensors(pb.TensorNames())),
        (cluster.control, COORDINATOR_NAME, lambda c: list(WeightsStub(c).FetchTensor(pb.TensorRequest()))),
        (cluster.control, COORDINATOR_NAME, lambda c: WeightsStub(c).FetchVocabulary(pb.VocabularyRequest())),
        (cluster.control, COORDINATOR_NAME, lambda c: list(ControlStub(c).Session(iter([hello])))),
        (ring, WORKER_NAME, lambda c: PeerStub(c).Echo(pb.Ping())),
        (ring, WORKER_NAME, lambda c: PeerStub(c).Forward(iter([pb.Step()]))),
    ]

    def outcomes(tls):
        return {outcome(address, tls and tls.expecting(name), call) for address, name, call in doors}

    assert not outcomes(member) & {REFUSED, NO_HANDSHAKE}
    assert [outcomes(tls) for tls in (None, trust(cluster), foreign)] == [{NO_HANDSHAKE}] * 3
    assert outcome(ring, member, doors[-2][2]) == NO_HANDSHAKE  # a worker cannot pass for the coordinator
    impostor = pb.WorkerEvent(hello=pb.Hello(name="a"))
    assert outcome(cluster.control, member, lambda c: list(ControlStub(c).Session(iter([impostor])))) == REFUSED

    revoked = cluster.admin("revoke", "guest")
    cluster.token = secrets_in(cluster.state)["join_token"]
    assert (revoked.returncode, "ll1-" in revoked.stdout + revoked.stderr) == (0, False)  # this is no terminal
    eventually(lambda: outcomes(member) == {REFUSED})
    assert len(cluster.client.generate(PROMPT, max_tokens=5, ignore_end=True).tokens) == 5


def test_commands_say_what_is_wrong_with_a_secret(cluster, tmp_path):
    there, other_pin = ("--coordinator", cluster.address), "0" * 32
    for token, phrase in [
        ([], "only workers that have its token"),
        (["--token", cluster.key], "not a join token"),
        (["--token", Token.parse(cluster.token)._replace(secret=other_pin)], "the token is wrong"),
        (["--token", Token.parse(cluster.token)._replace(pin=other_pin)], "not the cluster that the token belongs to"),
    ]:
        assert_one_line_error(layerline("worker", *there, *token), phrase)
    for options, phrase in [
        ({}, "needs an API key"),
        ({"api_key": cluster.token}, "the API key is wrong"),
        ({"api_key": "guess"}, "not trusted"),
        ({"api_key": cluster.key, "ca": other_pin}, "not the cluster"),
        ({"api_key": cluster.key, "ca": tmp_path / "absent.pem"}, "neither a pin nor a file"),
    ]:
        with Client(cluster.address, **options) as client, pytest.raises(AccessError, match=phrase):
            client.status()
    assert_one_line_error(layerline("drain", "a", *there, "--admin-key", cluster.key), "needs the admin key")


def test_keys_come_and_go_and_no_secret_or_prompt_is_logged_or_readable(cluster, monkeypatch):
    second = cluster.admin("keys", "--add", "ada").stdout.strip()
    assert cluster.admin("keys").stdout == "default\nada\n"
    with Client(cluster.address, api_key=second) as client:
        assert client.generate(PROMPT, max_tokens=1).tokens
        earlier = Admin(cluster.address, admin_key=admin_key(cluster))
        earlier.remove_key("ada")
        with pytest.raises(AccessError):
            client.status()
    assert earlier.rotate_admin_key() == admin_key(cluster)
    with pytest.raises(AccessError):
        earlier.key_names()
    monkeypatch.setenv("LAYERLINE_STATE_DIR", str(cluster.state))  # its owner needs no key on its own machine
    assert "layers 3-5" in layerline("status", "--coordinator", cluster.address).stdout

    assert not any(
        re.search(f"ll1-|{PROMPT}|PRIVATE KEY", cluster.log(name) + cluster.printed(name)) for name in cluster.running
    )
    kept = list(cluster.folder.glob("state*/**/*"))
    assert len(kept) > 8
    assert not [path for path in kept if path.stat().st_mode & 0o077]


def test_members_outlast_their_certificates_and_a_rotation_but_not_a_revocation(processes, tiny_model):
    add_workers(start(processes, tiny_model, "--certificate-hours", 6 / 3600, "--https"))
    first_token, front_port = processes.token, Address.parse(processes.address)
    first_certificate = offered_chain(front_port)[0]
    assert first_token not in processes.admin("token", "--rotate").stdout
    with pytest.raises(grpc.RpcError, match="has been rotated"):
        enrol(processes, "late", first_token)
    eventually(lambda: processes.log("a").count("Renewed") >= 2)  # the first ones have expired
    eventually(lambda: offered_chain(front_port)[0] != first_certificate)
    assert web(processes.http, "/health", ssl.create_default_context(cafile=ca_file(processes))).status == 200
    processes.kill("b")
    processes.worker("b")  # with the old token
    eventually(lambda: processes.log("coordinator").count("is ready") == 2)

    assert processes.admin("revoke", "b").returncode == 0
    assert processes.running["b"].wait(60) == 1
    assert processes.worker("b").wait(60) == 1
    assert processes.log("b").count("revoked") == 2
    assert processes.states() == ["spare"]


@pytest.mark.parametrize(("who", "hours", "phrase"), [("worker", 0.75, "45 minutes ahead"), ("coordinator", 48, "")])
def test_clock_skew_is_named(processes, tiny_model, who, hours, phrase):
    (processes.folder / "clock").write_text(f"clock {hours * 3600}")
    skewed = {who: {"program": faulty.program(processes.folder / "clock")}}
    flags = "--model", tiny_model, "--listen", processes.address, "--state-dir", processes.state, "--secure"
    processes.start("coordinator", "coordinator", *flags, **skewed.get("coordinator", {}))
    processes.use_secrets()
    assert processes.worker("a", **skewed.get("worker", {})).wait(60) == 1
    assert re.fullmatch(f"error: .*clock skew.*{phrase}.*\n", processes.log("a"))


def test_users_own_certificates_and_keys(processes, tiny_model, tmp_path):
    company, public = (Authority.kept_in(tmp_path / name, 3600) for name in ("company", "public"))
    own = {flag: tmp_path / name for flag, name in (("--tls-key", "key.pem"), ("--tls-cert", "cert.pem"))}

    flags = [part for pair in own.items() for part in pair]
    install_certificate(public, *own.values())
    authority = "--ca-cert", tmp_path / "company/ca.pem", "--ca-key", tmp_path / "company/ca.key"
    start(processes, tiny_model, *flags, *authority, "--api-key", "first", "--api-key", "second")
    assert not re.search("first|second", processes.printed("coordinator"))
    assert f"--ca {company.pin}" in processes.printed("coordinator")
    processes.client = Client(processes.address, api_key="first", ca=company.pin)
    add_workers(processes)
    for ca in (tmp_path / "company/ca.pem", tmp_path / "public/ca.pem"):
        with Client(processes.address, api_key="second", ca=ca) as client:
            assert client.generate("hi", max_tokens=1).tokens

    renewed = Authority.kept_in(tmp_path / "renewed", 3600)
    for issuer in ("public", "renewed"):
        https = ssl.create_default_context(cafile=tmp_path / issuer / "ca.pem")
        assert web(processes.http, context=https, authorization="Bearer first").status == 200
        install_certificate(renewed, *own.values())
    mismatched = layerline(
        "coordinator",
        "--model",
        tiny_model,
        "--listen",
        free_address(),
        "--secure",
        *flags[2:],
        "--tls-key",
        authority[-1],
    )
    assert_one_line_error(mismatched, "is not the key of")


def test_a_web_page_cannot_drive_a_loopback_coordinator(processes, tiny_model):
    address, page = free_address(), "http://localhost:3000"
    processes.coordinator(tiny_model, "--http", address, "--allow-host", "host.docker.internal", "--allow-origin", page)
    eventually(lambda: "Serving OpenAI" in processes.log("coordinator"))
    for host, status in {
        "localhost:1": 200,
        "[::1]:1": 200,
        "host.docker.internal:1": 200,
        "rebound.test": 403,
    }.items():
        assert web(address, host=host).status == web(address, host=host, origin=f"http://{host}").status == status
    for origin in ("https://elsewhere.test", "null", "http://localhost:3001"):
        refusal = web(address, "/v1/completions", method="POST", origin=origin, content_type="text/plain")
        assert (refusal.status, refusal.headers["access-control-allow-origin"]) == (403, None)
    preflight = web(address, "/v1/completions", method="OPTIONS", origin=page, access_control_request_method="POST")
    for response in (preflight, web(address, origin=page)):
        assert (response.status, response.headers["access-control-allow-origin"]) == (200, page)
    assert not processes.state.exists()


def test_an_api_key_on_loopback_is_demanded_and_grants_no_administration(processes, tiny_model):
    processes.coordinator(tiny_model, "--http", address := free_address(), "--api-key", "k")
    eventually(lambda: "Serving OpenAI" in processes.log("coordinator"))
    assert [web(address, **headers).status for headers in ({}, {"authorization": "Bearer k"})] == [401, 200]
    assert json.loads(web(address, "/health").text)["error"]["message"] == "not ready"
    with pytest.raises(AccessError, match="an API key is needed"):
        processes.client.status()
    with pytest.raises(AccessError, match="needs the admin key"):
        Admin(processes.address, admin_key="k").resume("a")
    assert_one_line_error(processes.admin("resume", "a"), "there is no worker 'a'")
