import os
import shutil

import pytest
from layerline.engine import LayerlineError, Model, Sampling
from layerline.engine.files.gguf.file import GgufFile
from layerline.engine.files.sources import convert_model, model_name
from layerline.engine.graph.tensors import tensor_digest

from support import llama_cpp
from support.processes import layerline_json, pinned
from support.split_files import write_parts


@pytest.fixture
def parts(tiny_model, tmp_path):
    return write_parts(tiny_model, tmp_path / "parts")


def contents(path):
    file = GgufFile(path)
    tensors = {tensor: tensor_digest(file, tensor) for tensor in file.header.tensors.values()}
    return tensors, {key: file.encoded_value(key) for key in file.header.metadata if not key.startswith("split.")}


def test_any_part_opens_the_whole_model(tiny_model, parts):
    assert len(parts) == 4
    for part in parts:
        assert contents(part) == contents(tiny_model)
        assert model_name(str(part)) == "tiny"


@llama_cpp.needs("llama-gguf-split")
def test_files_split_and_merged_by_llama_cpp_load(tiny_model, tmp_path):
    llama_cpp.run("llama-gguf-split", "--split-max-tensors", 30, tiny_model, tmp_path / "a")
    llama_cpp.run("llama-gguf-split", "--merge", tmp_path / "a-00001-of-00003.gguf", tmp_path / "merged.gguf")
    assert contents(tmp_path / "a-00002-of-00003.gguf") == contents(tmp_path / "merged.gguf") == contents(tiny_model)


def test_convert_joins_the_parts(tiny_model, parts, tmp_path):
    convert_model(str(parts[1]), tmp_path / "joined.gguf", "Q8_0")
    assert contents(tmp_path / "joined.gguf")[0] == contents(tiny_model)[0]
    with pytest.raises(LayerlineError, match="another name"):
        convert_model(str(parts[1]), parts[2], "Q8_0")


def test_identity_covers_every_part(parts):
    before = GgufFile(parts[0]).identity
    assert GgufFile(parts[2]).identity == before
    os.utime(parts[3], (0, 0))
    assert GgufFile(parts[0]).identity != before


def test_missing_and_mismatched_parts_are_named(tiny_model, parts, tmp_path):
    def refused(path, phrase):
        with pytest.raises(LayerlineError, match=phrase):
            GgufFile(path)

    refused(shutil.copy(parts[0], tmp_path / "renamed.gguf"), "one of 4 parts")
    shutil.copy(write_parts(tiny_model, tmp_path / "other", 30)[3], parts[3])
    refused(parts[0], "hold 59 tensors, not 69")
    shutil.copy(parts[1], parts[2])
    refused(parts[0], "00003-of-00004.gguf is not part 3")
    parts[1].unlink()
    refused(parts[0], "00002-of-00004.gguf is missing")


def test_two_workers_serve_a_split_file(tiny_model, parts, processes):
    processes.coordinator(parts[2], stages=pinned(a="0-2", b="3-5"))
    processes.worker("a")
    processes.worker("b")
    processes.ready(2)
    answer = layerline_json("ask", "hi", "--coordinator", processes.address, "--temperature", 0, "--max-tokens", 12)
    with Model(tiny_model, backend="cpu") as model:
        assert answer["tokens"] == model.generate("hi", Sampling(temperature=0), max_tokens=12).tokens
