"""Files, backends and batches are checked before native code sees them."""

import struct
from dataclasses import replace

import numpy as np
import pytest
from layerline.engine import LayerlineError, Model
from layerline.engine.backends import detect
from layerline.engine.backends.cuda.probe import choose_version
from layerline.engine.batch import Batch, Chunk, Limits
from layerline.engine.errors import BackendError, RequestError
from layerline.engine.files.gguf_parser import parse_gguf
from layerline.engine.stage import Stage
from layerline.engine.stored_model import StoredModel

from support.numbers import backend


def test_version_2_files_load(tiny_model, tmp_path):
    data = tiny_model.read_bytes()
    (tmp_path / "v2.gguf").write_bytes(data[:4] + struct.pack("<I", 2) + data[8:])
    with Model(tmp_path / "v2.gguf") as old, Model(tiny_model) as new:
        assert np.array_equal(old.logits([1, 2, 3]), new.logits([1, 2, 3]))


def test_mutated_headers_load_or_give_our_own_error(tiny_model, tmp_path):
    data, random, refused = tiny_model.read_bytes(), np.random.default_rng(3), 0
    header_end = parse_gguf(data, "").data_start
    places = [*range(900), *range(header_end - 4500, header_end)]  # around the vocabulary
    for number in range(400):
        mutated = bytearray(data)
        mutated[random.choice(places)] = random.choice([0, 1, 2, 9, 0x7F, 0xFF])
        (path := tmp_path / f"{number}.gguf").write_bytes(mutated)
        try:
            with Model(path, backend="cpu", threads=1, context=64) as model:
                model.generate("hi", max_tokens=2)
        except LayerlineError:
            refused += 1
        path.unlink()
    assert 100 < refused < 400


def test_a_stage_reads_only_its_own_layers(tiny_model):
    model, read = StoredModel(tiny_model), set()

    class Watched:
        def read_rows(self, tensor):
            read.add(tensor.name)
            return model.file.read_rows(tensor)

    Stage(model.family, range(2, 4), backend("cpu"), Watched(), Limits(4, 128))
    assert read == {name for name in model.file.header.tensors if name.startswith(("blk.2.", "blk.3."))}


GOOD = Batch.of([Chunk(0, [1, 2, 3], 30, [0, 1])])


@pytest.mark.parametrize(
    "change",
    [
        {"tokens": [1, 2, 1100]},
        {"tokens": [1, 2, -1]},
        {"tokens": [1, 2]},
        {"positions": [62]},
        {"positions": [-1]},
        {"positions": [2**31 - 1]},
        {"page_table": [[0, 4]]},
        {"page_table": [[0] * 5]},
        {"outputs": [4]},
        {"counts": [2, 1]},
        {"copies": [[0, -1]]},
    ],
    ids=str,
)
def test_a_bad_batch_is_refused(change):
    GOOD.check(Limits(4, 128), 1100)
    with pytest.raises(RequestError):
        replace(GOOD, **{name: np.array(value, np.int32) for name, value in change.items()}).check(Limits(4, 128), 1100)


@pytest.mark.parametrize(
    ("driver", "capability", "installed", "version", "phrase"),
    [
        (13, (9, 0), [], 13, 'pip install "cupy-cuda13x[ctk]'),
        (12, (8, 6), [], 12, 'pip install "cupy-cuda12x[ctk]'),
        (13, (6, 1), [], 12, 'pip install "cupy-cuda12x[ctk]'),
        (12, (8, 6), [13], 12, "pip uninstall -y cupy-cuda13x"),
        (11, (8, 6), [12], 12, "update it"),
        (13, (5, 2), [12], 12, "too old"),
        (13, (9, 0), [12], 12, None),
    ],
)
def test_an_nvidia_host_is_told_what_to_install(driver, capability, installed, version, phrase):
    chosen, problem = choose_version([13, 12], driver, capability, installed)
    assert chosen == version
    assert phrase in problem if phrase else not problem


def test_a_forbidden_backend_is_never_probed(monkeypatch):
    monkeypatch.setattr("layerline.engine.backends.cuda.probe.probe_cuda", lambda names: pytest.fail("probed"))
    opened, _ = detect.open_backend(detect.Choice(forbid=["cuda", "avx512", "avx2"]))
    assert opened.device.backend == "generic"
    with pytest.raises(BackendError, match="forbids"):
        detect.open_backend(detect.Choice(pin="cuda", forbid=["cuda"]))
