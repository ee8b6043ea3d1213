from pathlib import Path

import pytest
from layerline.engine.files.gguf_file import GgufFile
from layerline.engine.stored_model import StoredModel
from layerline.engine.text.tokenizer import Tokenizer

VECTORS = Path(__file__).parents[3] / "shared/tokenizer-vectors/ggml-vocab-llama-spm.gguf"


@pytest.fixture(scope="module")
def model(tiny_model):
    return StoredModel(tiny_model)


@pytest.mark.skipif(not VECTORS.exists(), reason="llama.cpp's tokenizer vectors are absent")
def test_sentencepiece_passes_llama_cpps_cases():
    tokenizer = Tokenizer(GgufFile(VECTORS).header)
    texts = Path(f"{VECTORS}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in Path(f"{VECTORS}.out").read_text().splitlines()]
    assert len(texts) == 46
    assert [tokenizer.encode(text) for text in texts] == expected
    for text, tokens in zip(texts, expected, strict=True):
        assert b"".join(map(tokenizer.vocabulary.bytes_of, tokens)).decode()[1:] == text
