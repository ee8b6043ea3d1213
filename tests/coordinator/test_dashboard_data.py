"""What the dashboard makes of saved benchmarks, and whom it gives the join token."""

import asyncio
import json

import pytest
from layerline.coordinator.cluster import Cluster
from layerline.coordinator.config.schema import Policy
from layerline.coordinator.dashboard.benchmarks import saved_results
from layerline.coordinator.dashboard.files import PUBLIC_FILES
from layerline.coordinator.dashboard.history import History
from layerline.coordinator.dashboard.routes import Dashboard
from layerline.coordinator.http.auth import guarded
from layerline.coordinator.http.routes import create_app
from layerline.coordinator.security.access import Access, SecuritySettings
from layerline.proto.net.addresses import Address

RESULT = {
    "backend": "cuda13",
    "workers": 2,
    "streams": 1,
    "depth": 256,
    "decode_gb_per_s": 4.0,
    "prefill_tokens_per_s": 300.0,
    "decode_tokens_per_s": 20.0,
    "total_tokens_per_s": 20.0,
    "first_token_ms": {"p50": 850.0, "p90": 860.0, "p99": 870.0},
    "between_tokens_ms": {"p50": 50.0, "p90": 51.0, "p99": 52.0},
    "stages": [{"backend": "cuda13", "device": "GPU"}, {"backend": "avx2", "device": "CPU"}],
}
# From before the host, the weights and settings at their defaults were recorded.
EARLY = {
    "version": 1,
    "model": "m",
    "time": "2026-01-01T00:00:00+00:00",
    "settings": {"temperature": 0.8, "repeat_penalty": 1.0, "threads": None, "tokens": 128, "rounds": 3},
    "results": [RESULT],
}


def test_early_results_open_and_no_path_is_shown(tmp_path):
    features = {"kv_quant": "q4_0", "kv_offload": 2**30, "draft": "/home/d.gguf", "lora": [{"path": "/home/a.gguf"}]}
    later = EARLY | {"time": "2026-01-02T00:00:00+00:00", "settings": EARLY["settings"] | features}
    (tmp_path / "2.json").write_text(json.dumps(EARLY))
    (tmp_path / "1.json").write_text(json.dumps(later))
    new, old = saved_results(tmp_path)["rows"]
    assert (old["model"], old["cache"], old["backend"], old["first_token_ms"]) == ("m", "f16", "cuda13 + avx2", 850)
    assert old["tokens"] == 128
    assert new["cache"] == "q4_0, offload 1.0 GiB"
    assert new["others"] == "draft d.gguf, adapter a.gguf, temperature 0.8"
    assert saved_results(tmp_path / "absent") == {"rows": [], "skipped": []}


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        ("", "not JSON"),
        pytest.param("[" * 100_000, "not JSON", id="deep"),
        ("[]", "did not write it"),
        (json.dumps(EARLY | {"version": 2}), "upgrade Layerline"),
        (json.dumps(EARLY | {"results": [RESULT | {"decode_tokens_per_s": float("nan")}]}), "0.decode_tokens_per_s"),
        (json.dumps(EARLY | {"results": [RESULT | {"stages": []}]}), "0.stages"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_file_is_named_and_hides_no_other(content, phrase, tmp_path):
    (tmp_path / "good.json").write_text(json.dumps(EARLY))
    (tmp_path / "bad.json").write_text(content)
    saved = saved_results(tmp_path)
    (skipped,) = saved["skipped"]
    assert (len(saved["rows"]), skipped["file"]) == (1, "bad.json")
    assert phrase in skipped["problem"]


def worker_command(access, http, caller, key=""):
    """Calls the application itself, so that the caller may have any address."""
    cluster, sent = Cluster(Policy(), []), []
    app = guarded(
        create_app(cluster, Dashboard(cluster, History(cluster), access, access.listen).router),
        access,
        http,
        PUBLIC_FILES,
    )
    scope = {"type": "http", "method": "GET", "path": "/dashboard/worker-command", "query_string": b""}

    async def send(message):
        sent.append(message)

    asyncio.run(app(scope | {"client": (caller, 1), "headers": [(b"x-api-key", key.encode())]}, None, send))
    return sent[0]["status"], sent[1]["body"].decode()


@pytest.mark.parametrize(
    ("http_host", "https", "caller", "is_admin", "is_given"),
    [
        ("127.0.0.1", False, "127.0.0.1", False, False),  # although this port asks for no key
        ("127.0.0.1", False, "127.0.0.1", True, True),
        ("192.0.2.1", False, "192.0.2.2", True, False),
        ("192.0.2.1", True, "192.0.2.2", True, True),
        ("192.0.2.1", True, "192.0.2.2", False, False),
    ],
)
def test_the_token_takes_the_admin_key_and_a_private_link(http_host, https, caller, is_admin, is_given, tmp_path):
    http = Address(http_host, 8080)
    access = Access(SecuritySettings(state_dir=tmp_path, https=https), Address("192.0.2.1", 7470), http)
    kept = access.keyring.vault.current
    status, text = worker_command(access, http, caller, kept.admin_key if is_admin else kept.api_keys["default"])
    assert (status, kept.join_token in text) == (200 if is_given else 403, is_given)


def test_workers_of_an_insecure_coordinator_are_told_to_say_so():
    http = Address("127.0.0.1", 8080)
    access = Access(SecuritySettings(secure=False), Address("192.0.2.1", 7470), http)
    assert "--coordinator 192.0.2.1:7470 --insecure" in worker_command(access, http, "127.0.0.1")[1]
