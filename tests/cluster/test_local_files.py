"""Workers read the files that their machine has, and fetch only what it lacks."""

import json
import os

from layerline.client import Sampling
from layerline.engine import Model
from layerline.engine.files.gguf.file import GgufFile
from layerline.proto.served_files import announce_file
from layerline.worker.weights.copies import LocalCopies

from support.processes import pinned
from support.stores import write

SEEDED, OPTIONS = Sampling(temperature=1.2, seed=9), {"max_tokens": 20, "ignore_end": True}


def has_fetched(processes, name):
    return any((processes.folder / f"cache-{name}").glob("tensors-v1/" + "?" * 32))


def test_each_worker_reads_what_it_can_and_none_learns_a_path(processes, stores, tiny_model, tmp_path, monkeypatch):
    data, private = tiny_model.read_bytes(), tmp_path / "private-folder"
    other = data[:-40] + b"\1" * 40  # the same header, and other weights in the last stage
    processes.coordinator(write(private / "m.gguf", data), stages=pinned(near="0-1", store="2", folder="3", far="4-5"))
    processes.worker("near")
    monkeypatch.setenv("LAYERLINE_STATE_DIR", str(tmp_path / "elsewhere"))  # as in a container, or on another machine
    stores.ollama("any:name", data)
    processes.worker("store")
    monkeypatch.setenv("LAYERLINE_STORES", "lm-studio")
    write(tmp_path / "nas/a-broken.gguf", data[:-100]), write(tmp_path / "nas/deep/er/b.gguf", data)
    processes.worker("folder", "--local-copy", tmp_path / "nas")
    stores.lm_studio("acme/other/other-Q8_0.gguf", other)
    processes.worker("far")
    processes.ready(stages=4)
    with Model(tiny_model, backend="cpu") as model:
        expected = model.generate([1, 2, 3], SEEDED, **OPTIONS).tokens
    assert processes.client.generate([1, 2, 3], SEEDED, **OPTIONS).tokens == expected
    names = "near", "store", "folder", "far"
    assert [has_fetched(processes, name) for name in names] == [False, False, False, True]
    assert ["Reading" in processes.log(name) for name in names] == [False, True, True, False]
    assert private.name not in "".join(map(processes.log, names)) + json.dumps(processes.status())


def test_ollamas_model_and_projector_are_both_mapped(processes, stores, encoders):
    model, projector = ((encoders / name).read_bytes() for name in ("gemma3.gguf", "mmproj-gemma3.gguf"))
    stores.ollama("eye:4b", model, projector=projector)
    processes.coordinator("eye:4b")
    processes.worker("near")
    served = processes.ready(stages=1)
    assert (served["name"], "vision" in served["capabilities"]) == ("eye:4b", True)
    assert not has_fetched(processes, "near") and "Reading" not in processes.log("near")


def test_only_an_announced_file_that_is_unchanged_is_taken_on_trust(stores, tiny_model, tmp_path):
    path, copies = write(tmp_path / "m.gguf", tiny_model.read_bytes()), LocalCopies([])
    identity = GgufFile(path).identity
    assert copies.very_file(identity) is copies.very_file(str(path)) is None
    announce_file(identity, path)
    assert copies.very_file(identity).path == path
    os.replace(write(tmp_path / "new.gguf", tiny_model.read_bytes()), path)
    assert copies.very_file(identity) is None
