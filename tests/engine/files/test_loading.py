"""Files, backends and batches are checked before native code sees them."""

import json
import os
import shutil
import struct
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from random import Random

import numpy as np
import psutil
import pytest
from layerline.engine import LayerlineError, Model
from layerline.engine.errors import RequestError
from layerline.engine.files.gguf.file import GgufFile
from layerline.engine.files.gguf.parser import parse_gguf
from layerline.engine.files.sources import convert_model
from layerline.engine.files.summary import summarize
from layerline.engine.graph.batch import Batch, Chunk, Limits
from layerline.engine.kv_cache.pages import CacheCopy, CacheGroup
from layerline.engine.loaded_model import LoadedModel
from layerline.engine.runtime.stage import Stage

from support import hf_models
from support.numbers import backend
from support.split_files import write_parts


def test_version_2_files_load(tiny_model, tmp_path):
    data = tiny_model.read_bytes()
    (tmp_path / "v2.gguf").write_bytes(data[:4] + struct.pack("<I", 2) + data[8:])
    with Model(tmp_path / "v2.gguf") as old, Model(tiny_model) as new:
        assert np.array_equal(old.logits([1, 2, 3]), new.logits([1, 2, 3]))


def mutated(data, places, header_end, random):
    """One to three changes: a byte, a whole number of 4 or 8 bytes, a cut, an insertion or a copy."""
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 1, 2, 3])):
        at, other = random.choice(places), random.choice(places)
        match random.randrange(12):
            case 0:
                return data[: random.choice([at, random.randrange(header_end), random.randrange(len(data))])]
            case 1:
                data[at : at + random.randrange(9)] = random.randbytes(random.randrange(9))
            case 2:
                data[at : at + 8] = data[other : other + 8]
            case 3 | 4 | 5:
                size = random.choice([4, 8])
                number = (1 << random.randrange(8 * size + 1)) - random.randrange(2)
                data[at : at + size] = (number % (1 << 8 * size)).to_bytes(size, "little")
            case _:
                data[at] = random.choice([0, 1, 2, 9, 0x7F, 0xFF, random.randrange(45), data[at] ^ 1 << at % 8])
    return data


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # a mutated type or offset makes weights of any value
@pytest.mark.parametrize("kind", ["whole", "first part", "later part", "qwen35moe", "gemma3"])
def test_mutated_headers_load_or_give_our_own_error(kind, tiny_model, tmp_path):
    """A hang meets pytest's timeout. Set FUZZ_ROUNDS for a longer run."""
    if kind in hf_models.CONFIGS:
        convert_model(str(hf_models.write_folder(kind, tmp_path)), path := tmp_path / "model.gguf")
    elif kind == "whole":
        path = Path(shutil.copy(tiny_model, tmp_path))
    else:
        path = write_parts(tiny_model, tmp_path)[0 if kind == "first part" else 2]
    data, random, refused = path.read_bytes(), Random(3), 0
    parsed = parse_gguf(data, "")
    lists = [range(span.start + 40, span.stop - 8) for span in parsed.value_spans.values()]
    places = sorted(set(range(parsed.data_start)).difference(*lists))  # all but the middle of long values
    rounds = int(os.environ.get("FUZZ_ROUNDS", 500 if kind == "whole" else 150))
    with address_space_limit(2 << 30):
        for _ in range(rounds):
            path.unlink()  # the last round's file may still be mapped
            path.write_bytes(mutated(data, places, parsed.data_start, random))
            try:
                json.dumps(summarize(GgufFile(path).header), allow_nan=False)
                with Model(path, backend="cpu", threads=1, context=64) as model:
                    model.generate("hi", max_tokens=2, raw=kind in hf_models.CONFIGS)
            except LayerlineError:
                refused += 1
    assert rounds / 2 < refused < rounds


@contextmanager
def address_space_limit(extra):
    """Makes a huge allocation fail even if its pages are never touched. Only Linux enforces this."""
    if sys.platform != "linux":
        yield
        return
    import resource

    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + extra, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def test_tensors_that_share_bytes_are_refused(tiny_model):
    data = bytearray(tiny_model.read_bytes())
    offset_at = data.index(b"output_norm.weight") + len("output_norm.weight") + 16  # past its shape and type
    data[offset_at : offset_at + 8] = struct.pack("<Q", 32)
    with pytest.raises(LayerlineError, match="overlaps"):
        parse_gguf(bytes(data), "")


def test_a_stage_reads_only_its_own_layers(tiny_model):
    model, read = LoadedModel(tiny_model), set()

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
        {"block_table": [[[0], [4]]]},
        {"block_table": [[[0]] * 5]},
        {"outputs": [4]},
        {"counts": [2, 1]},
        {"copies": [[0, 0, -1]]},
    ],
    ids=str,
)
def test_a_bad_batch_is_refused(change):
    GOOD.check(Limits(4, 128), 1100)
    with pytest.raises(RequestError):
        replace(GOOD, **{name: np.array(value, np.int32) for name, value in change.items()}).check(Limits(4, 128), 1100)


@pytest.mark.parametrize(("states", "copies"), [([None, None], []), ([1, 1], []), ([0, 3], []), ([0, 1], [(-1, 0)])])
def test_bad_recurrent_states_are_refused(states, copies):
    def check(states, copies):
        chunks = [Chunk(index, [1], 0, [index], state=state) for index, state in enumerate(states)]
        Batch.of(chunks, [CacheCopy(CacheGroup.STATE, *ends) for ends in copies]).check(
            Limits(4, 128, states=3), 1100, is_recurrent=True
        )

    check([2, 0], [(1, 0)])
    with pytest.raises(RequestError, match="state"):
        check(states, copies)
