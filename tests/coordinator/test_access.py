"""What each port demands, which keys are in force, and what the coordinator prints about them."""

import asyncio
import errno
import json
import os
import sys

import pytest
from cryptography import x509
from layerline.cli.flags.security import SecurityFlags
from layerline.cli.main import app
from layerline.coordinator.http.auth import guarded
from layerline.coordinator.http.proxies import is_private
from layerline.coordinator.security.access import Access, SecuritySettings
from layerline.coordinator.security.gate import AccessInterceptor
from layerline.coordinator.security.vault import digest_of
from layerline.engine.errors import AccessError, LayerlineError
from layerline.proto.auth.private_files import own_secrets
from layerline.proto.auth.tokens import Token
from layerline.proto.net.addresses import Address
from starlette.requests import Request
from starlette.responses import Response
from typer.main import get_command

LOCAL, PUBLIC = Address("127.0.0.1", 1), Address("0.0.0.0", 2)


def started(folder, listen=PUBLIC, http=None, **settings):
    return Access(SecuritySettings(state_dir=folder, **settings), listen, http)


def scope_of(headers):
    raw = [(name.encode(), value.encode()) for name, value in headers.items()]
    return {"type": "http", "method": "GET", "path": "/v1/models", "headers": raw, "client": LOCAL}


def status_of(access, headers):
    """Of a request to an HTTP port on loopback."""
    sent = []

    async def send(message):
        sent.append(message)

    asyncio.run(guarded(Response(), access, LOCAL)(scope_of(headers), None, send))
    return sent[0]["status"]


def test_an_open_loopback_port_does_not_hand_out_keys_to_a_public_one(tmp_path):
    access = started(tmp_path, LOCAL, PUBLIC)
    gate = AccessInterceptor(access)
    gate._check("/layerline.v1.Coordinator/Status", "")
    gate._check("/layerline.v1.Admin/EditKeys", access.keyring.vault.current.admin_key)
    with pytest.raises(AccessError, match="admin key"):
        gate._check("/layerline.v1.Admin/EditKeys", "")


def test_a_removed_key_is_refused_although_the_shell_exports_it(tmp_path):
    made = started(tmp_path).keyring.vault.current.api_keys["default"]
    exported = made, "my-own", "my-other"
    access = started(tmp_path, api_keys=exported)
    vault = access.keyring.vault
    assert [access.caller_of(key).name for key in exported] == ["default", "given:1", "given:2"]
    for name in "default", "given:1":
        vault.remove_key(name)
    for coordinator in access, started(tmp_path, api_keys=exported):  # and after a restart
        assert list(coordinator.keyring.vault.key_digests()) == ["given:2"]
        coordinator.check_client("my-other")
        for key in exported[:2]:
            with pytest.raises(AccessError, match="has been removed"):
                coordinator.check_client(key)
    assert "my-o" not in (tmp_path / "coordinator-v1/secrets.json").read_text()


def test_a_replaced_admin_key_is_refused_although_the_shell_exports_it(tmp_path):
    old = started(tmp_path).keyring.vault.current.admin_key
    access = started(tmp_path, api_keys=(old,))
    access.keyring.vault.rotate_admin_key()
    with pytest.raises(AccessError):
        access.check_client(old)


@pytest.mark.parametrize("version", [1, 2])
def test_earlier_secrets_become_digests_even_if_a_first_try_fails(version, tmp_path, monkeypatch):
    pin = started(tmp_path).keyring.authority.pin
    join, admin, ada, default, worker = (str(Token.new(r, pin)) for r in ("join", "admin", "key", "key", "worker"))
    stored = {"join_token": join, "admin_key": admin, "api_keys": {"ada": ada, "default": default}}
    stored |= {"version": version, "workers": {"id": {"name": "a", "key": worker}}, "revoked": {"gone": 4e9}}
    stored |= {"removed_keys": [digest_of("removed")]} if version == 2 else {}
    (path := tmp_path / "coordinator-v1/secrets.json").write_text(json.dumps(stored))

    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(LayerlineError, match="No space left"):
        patch.setattr(os, "fsync", fail)
        started(tmp_path)
    assert json.loads(path.read_text()) == stored

    for _ in "migrating", "migrated":
        access = started(tmp_path, api_keys=("removed",))
        names = [access.caller_of(key).name for key in (ada, default, admin, digest_of(ada), "removed")]
        assert names == ["ada", "default", "(admin)", "(none)", "(none)" if version == 2 else "given:1"]
        assert (access.check_joiner(worker), access.check_joiner(join)) == ("id", None)
        assert access.keyring.vault.current.revoked == {"gone": 4e9}
        assert {name: str(key) for name, key in own_secrets(tmp_path).items()} == {"default": default, "(admin)": admin}
    added, (_, joined) = access.keyring.vault.add_key("bob"), access.keyring.vault.add_worker("b")
    on_disk = "".join(file.read_text() for file in path.parent.iterdir())
    assert [key for key in (ada, worker, added, joined) if key in on_disk] == []


def test_secrets_of_a_later_release_are_left_alone(tmp_path):
    started(tmp_path)
    path = tmp_path / "coordinator-v1/secrets.json"
    path.write_text(later := json.dumps(json.loads(path.read_text()) | {"version": 4}))
    with pytest.raises(LayerlineError, match="newer release"):
        started(tmp_path)
    assert path.read_text() == later


def test_usage_is_saved_in_batches_and_adds_up_between_coordinators(tmp_path):
    both = started(tmp_path), started(tmp_path)
    key, path = both[0].keyring.vault.add_key("ada"), tmp_path / "coordinator-v1/usage.json"

    def requests():
        access = started(tmp_path)
        return access.accounting.usage.of(access.caller_of(key).identity).requests

    for access in both:
        with access.caller_of(key).request("m", print) as ticket:
            ticket.open([])
    assert not path.exists()
    path.mkdir()  # so that saving fails, which must lose nothing
    asyncio.run(both[0].accounting.usage.save())
    path.rmdir()
    for access in both * 2:
        asyncio.run(access.accounting.usage.save())
    assert requests() == 2

    both[0].keyring.vault.remove_key("ada")
    key = both[0].keyring.vault.add_key("ada")
    assert requests() == 0
    path.write_text('{"version": 2}')
    assert (requests(), path.with_suffix(".unreadable").read_text()) == (0, '{"version": 2}')


def test_a_request_through_a_proxy_needs_a_key_if_there_are_keys(tmp_path):
    named = started(tmp_path, http=LOCAL, allowed_hosts=("llm.example",))
    key = named.keyring.vault.current.api_keys["default"]
    for host in "llm.example", "localhost":  # a proxy may pass on whatever its client says
        assert [status_of(named, {"host": host} | more) for more in ({}, {"x-api-key": key})] == [401, 200]
    unnamed = started(tmp_path, http=LOCAL)
    assert [status_of(unnamed, headers) for headers in ({}, {"x-forwarded-for": "192.0.2.1"})] == [200, 401]
    keyless = started(tmp_path, LOCAL, LOCAL, allowed_hosts=("llm.example",))
    assert status_of(keyless, {"host": "llm.example"}) == 200


@pytest.mark.parametrize(
    ("headers", "may_show"),
    [
        ({"host": "localhost:8080"}, True),
        ({"host": "llm.example"}, False),
        ({"host": "localhost", "x-forwarded-for": "192.0.2.1"}, False),
        ({"host": "llm.example", "x-forwarded-proto": "http"}, False),
        ({"host": "llm.example", "x-forwarded-proto": "https"}, True),
    ],
)
def test_the_dashboard_shows_the_token_through_a_proxy_only_if_that_has_tls(headers, may_show):
    assert is_private(Request(scope_of(headers)), uses_https=False) == may_show


@pytest.mark.parametrize(
    ("http", "flags", "uses_https"),
    [
        (PUBLIC, [], True),
        (PUBLIC, ["--no-https"], False),
        (PUBLIC, ["--insecure"], False),
        (LOCAL, [], False),
        (LOCAL, ["--https"], True),
    ],
)
def test_http_beyond_loopback_is_https_unless_that_is_turned_off(tmp_path, capsys, http, flags, uses_https):
    given = get_command(app).commands["coordinator"].make_context("coordinator", flags).params
    security = SecurityFlags(state_dir=tmp_path, https=given["https"], insecure=given["insecure"])
    access = security.access(LOCAL, http)
    assert access.uses_https == uses_https
    security.print_commands(access, LOCAL, is_announced=False)
    assert (f"curl --cacert {tmp_path}/coordinator-v1/ca.pem" in capsys.readouterr().out) == uses_https


def test_the_certificate_names_each_allowed_host(tmp_path):
    access = started(tmp_path, http=PUBLIC, allowed_hosts=("LLM.example:8443", "2001:db8::1"))
    certificate = x509.load_pem_x509_certificate(access.keyring.certificates.own().chain)
    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert {"llm.example", "2001:db8::1", "localhost"} <= {str(name.value) for name in names}


@pytest.mark.parametrize(("is_terminal", "hides"), [(True, False), (True, True), (False, False)])
def test_secrets_are_printed_only_to_a_terminal_and_never_as_arguments(
    tmp_path, capsys, monkeypatch, is_terminal, hides
):
    security = SecurityFlags(state_dir=tmp_path, secure=True, hide_secrets=hides)
    access = security.access(LOCAL, LOCAL)
    monkeypatch.setattr(sys.stdout, "isatty", lambda: is_terminal)
    security.print_commands(access, LOCAL, is_announced=False)
    printed, kept, shows = capsys.readouterr().out, access.keyring.vault.current, is_terminal and not hides
    token, key = (kept.join_token, kept.api_keys["default"]) if shows else ("TOKEN", "KEY")
    assert f"  LAYERLINE_TOKEN={token} layerline worker --coordinator {LOCAL}\n" in printed
    assert f"  LAYERLINE_API_KEY={key} layerline chat --coordinator {LOCAL}\n" in printed
    assert ("ll1-" in printed) == shows


def test_a_worker_that_enrols_again_and_again_does_not_push_the_others_keys_out(tmp_path, monkeypatch):
    monkeypatch.setattr("layerline.coordinator.security.vault._MAX_WORKERS", 3)
    vault = started(tmp_path).keyring.vault
    keys = [vault.add_worker(name)[1] for name in ("desk", *["phone"] * 4)]
    assert [bool(vault.worker_with(key)) for key in keys] == [True, False, False, True, True]
