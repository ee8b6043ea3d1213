"""Our numbers against programs that we did not write: transformers (through golden files), gguf and llama.cpp."""

import json

import gguf
import pytest
from layerline.engine import Model, Sampling
from layerline.engine.files.gguf.file import GgufFile
from layerline.engine.graph.formats import FORMATS

from conftest import GOLDEN
from support import llama_cpp

GREEDY = Sampling(temperature=0)
NEAR_TIE = 0.02  # between transformers' two best logits
SMOLLM_GOLDEN = json.loads((GOLDEN / "smollm2.json").read_text())


def test_smollm_greedy_tokens_equal_transformers(smollm_f16):
    with Model(smollm_f16) as model:
        compared = 0
        for golden in SMOLLM_GOLDEN["answers"]:
            answer = model.generate(golden["prompt"], GREEDY, max_tokens=48)
            assert answer.prompt_tokens == golden["prompt_tokens"]
            for ours, theirs, margin in zip(answer.tokens, golden["tokens"], golden["margins"], strict=False):
                if ours != theirs:
                    assert margin < NEAR_TIE
                    break
                compared += 1
            else:
                assert answer.text == golden["text"]
    assert compared > 150


def test_smollm_tokenizer_equals_transformers(smollm):
    with Model(smollm) as model:
        for golden in SMOLLM_GOLDEN["texts"]:
            assert model.tokenize(golden["text"]) == golden["tokens"]


@pytest.mark.parametrize("fmt", FORMATS.values(), ids=FORMATS)
def test_format_records_match_the_gguf_package(fmt):
    kind = gguf.GGMLQuantizationType[fmt.name]
    assert (fmt.type_id, fmt.block_values, fmt.block_bytes) == (kind, *gguf.GGML_QUANT_SIZES[kind])


def test_our_reader_sees_what_the_gguf_package_sees(tiny_model):
    ours, theirs = GgufFile(tiny_model), gguf.GGUFReader(tiny_model)
    assert list(ours.header.tensors) == [tensor.name for tensor in theirs.tensors]
    for expected in theirs.tensors:
        tensor = ours.header.tensors[expected.name]
        assert list(tensor.shape) == expected.shape.tolist()
        assert b"".join(piece.tobytes() for _, piece in ours.read_rows(tensor)) == expected.data.tobytes()
    assert ours.header.metadata["tokenizer.ggml.tokens"].decode() == theirs.fields["tokenizer.ggml.tokens"].contents()


@llama_cpp.needs("llama-completion")
def test_llama_cpp_answers_from_our_file_as_transformers_does(smollm_f16):
    golden = SMOLLM_GOLDEN["answers"][0]
    options = "--jinja", "-st", "--temp", "0", "-n", "16", "-c", "256", "--no-display-prompt"
    text = llama_cpp.run("llama-completion", "-m", smollm_f16, "-p", golden["prompt"], *options).stdout
    assert golden["text"][:50] in text


@llama_cpp.needs("llama-quantize")
def test_a_file_quantized_by_llama_cpp_gives_sensible_text(smollm_f16, tmp_path):
    llama_cpp.run("llama-quantize", smollm_f16, tmp_path / "theirs.gguf", "Q8_0")
    with Model(tmp_path / "theirs.gguf") as model:
        assert "Paris" in model.generate("What is the capital of France?", GREEDY, max_tokens=16).text
