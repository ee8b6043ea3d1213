"""Has a release write all that users store, and packs that for test_stored_data.py. Its secrets protect nothing.

PYTHONPATH=tests PYTHON_WITH_THE_RELEASE -P tests/golden/store.py TINY_MODEL_OF_TWO_LAYERS.gguf
"""

import json
import os
import shutil
import sys
import tarfile
import tempfile
from importlib.metadata import version
from pathlib import Path

from layerline.engine import Sampling

from support.mock_hub import MockHub
from support.processes import Processes, eventually, layerline, layerline_json

FLEET = """
version: 1
models:
  - source: tiny.gguf
    name: stored
    context: 128
    cache_tokens: 256
    kv_quant: q8_0
    kv_offload: 1MiB
    draft: ngram
    goal: throughput
    recovery_wait: 30
    max_queue: 7
    stages: [{worker: a, layers: 0}, {worker: b, layers: 1}]
backends: {prefer: [cpu], forbid: [cuda]}
workers:
  - {match: {name: a}, backend: generic, memory: 64MiB, threads: 1}
  - {match: {labels: {site: lab}}, backend: generic}
"""

with tempfile.TemporaryDirectory() as scratch:
    folder, hub = Path(scratch, "stored"), MockHub()
    folder.mkdir()
    model = shutil.copy(sys.argv[1], folder / "tiny.gguf")
    (folder / "fleet.yaml").write_text(FLEET)
    hub.repos["acme/tiny"] = {"tiny-Q8_0.gguf": model.read_bytes()}
    os.environ |= {"HF_ENDPOINT": hub.url, "HF_HOME": scratch, "LAYERLINE_CACHE_DIR": str(folder / "cache")}
    assert layerline("pull", "acme/tiny").returncode == 0
    report = layerline_json("bench", model, "--backend=generic", "--depth=8", "--tokens=8", "--rounds=1", "--save")

    with Processes(folder, shows_logs=False) as cluster:
        flags = "--config", folder / "fleet.yaml", "--listen", cluster.address, "--state-dir", cluster.state
        cluster.start("coordinator", "coordinator", *flags, "--secure")
        cluster.use_secrets()
        cluster.worker("a"), cluster.worker("b", "--label=site=lab"), cluster.worker("revoked")
        cluster.ready(stages=2)
        eventually(lambda: len(cluster.states()) == 3)
        assert cluster.admin("revoke", "revoked").returncode == 0  # which also rotates the token
        facts = {
            "first_token": cluster.token,
            "token": cluster.admin("token").stdout.strip(),
            "key": cluster.admin("keys", "--add", "laptop").stdout.strip(),
            "admin_key": cluster.admin("keys", "--admin").stdout.strip(),
            "tokens": cluster.client.generate([1, 2, 3], Sampling(seed=1), max_tokens=16).tokens,
            "decode": report["results"][0]["decode_tokens_per_s"],
        }
    (folder / "facts.json").write_text(json.dumps(facts))

    def anonymous(member):
        member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
        return None if member.name.endswith((".log", ".out")) else member

    with tarfile.open(Path(__file__).with_name(f"stored-by-{version('layerline')}.tar.xz"), "w:xz") as archive:
        archive.add(folder, ".", filter=anonymous)
