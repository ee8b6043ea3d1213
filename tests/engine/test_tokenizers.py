import json
import random
import re
from pathlib import Path
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from layerline.engine.errors import ModelError
from layerline.engine.files.gguf.file import GgufFile
from layerline.engine.files.gguf.writing import write_gguf
from layerline.engine.text import spellings, word_ends
from layerline.engine.text.joins import joins
from layerline.engine.text.splits import OVERRIDE_VARIABLE, WORD_SPLITS
from layerline.engine.text.tokenizer import Tokenizer
from layerline.engine.text.vocabulary import KEY, SPACE_MARK, Kind

from support import llama_cpp
from support.processes import assert_one_line_error, layerline
from support.vocabularies import MIXED_TEXT, write_byte_bpe

VECTORS = llama_cpp.VOCABULARIES / "ggml-vocab-llama-spm.gguf"
needs_vectors = pytest.mark.skipif(not VECTORS.exists(), reason="run .ci/fetch-vocabularies for real vocabularies")


def our_ids(path):
    return Tokenizer(GgufFile(path).header).encode(MIXED_TEXT)


@llama_cpp.needs("llama-tokenize")
@pytest.mark.parametrize("split", WORD_SPLITS)
def test_each_split_equals_llama_cpps(split, tmp_path):
    path = write_byte_bpe(tmp_path / "vocabulary.gguf", split)
    assert our_ids(path) == llama_cpp.tokenize(path, MIXED_TEXT)


def test_the_hard_text_tells_all_splits_apart(tmp_path):
    ids = {tuple(our_ids(write_byte_bpe(tmp_path / f"{split}.gguf", split))) for split in WORD_SPLITS}
    assert len(ids) == len(set(WORD_SPLITS.values()))


@llama_cpp.needs("llama-tokenize")
def test_smollm_equals_llama_cpp(smollm):
    assert our_ids(smollm) == llama_cpp.tokenize(smollm, MIXED_TEXT)


@pytest.mark.parametrize("split", ["novel", None])
def test_an_unknown_split_is_refused_until_the_user_names_one(split, tmp_path, monkeypatch):
    unknown, known = write_byte_bpe(tmp_path / "a.gguf", split), write_byte_bpe(tmp_path / "b.gguf", "qwen2")
    other = write_byte_bpe(tmp_path / "c.gguf", "gpt-2")
    other_ids = our_ids(other)
    with pytest.raises(ModelError, match=f"not known: set {OVERRIDE_VARIABLE}"):
        our_ids(unknown)
    monkeypatch.setenv(OVERRIDE_VARIABLE, "qwen9")
    with pytest.raises(ModelError, match="neither is 'qwen9'"):
        our_ids(unknown)
    monkeypatch.setenv(OVERRIDE_VARIABLE, "qwen2")
    assert our_ids(unknown) == our_ids(known)
    assert our_ids(other) == other_ids  # a model that names a known split keeps it


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.text("a\0😀", min_size=1, max_size=4), max_size=30, unique=True))
def test_joins_are_the_cuts_that_leave_two_tokens(texts):
    cuts = [(text[:cut], text[cut:]) for text in texts for cut in range(1, len(text))]
    assert joins(texts) == [(left, right) for left, right in cuts if left in texts and right in texts]


def tokenizer_with(tmp_path, added, template="", **keys):
    """SentencePiece. `added` maps spellings to kinds, and they get the ids from 259."""
    tokens = {"<unk>": Kind.UNKNOWN, "<bos>": Kind.CONTROL, "<stop>": Kind.CONTROL}
    tokens |= {f"<0x{byte:02X}>": Kind.BYTE for byte in range(256)} | added
    keys |= {
        "model": "llama",
        "tokens": [*tokens],
        "token_type": [*map(int, tokens.values())],
        "add_space_prefix": False,
    }
    metadata = {"general.architecture": "llama", "tokenizer.chat_template": template or "none"}
    write_gguf(tmp_path / "v.gguf", metadata | {KEY + key: keys[key] for key in keys}, [], None)
    return Tokenizer(GgufFile(tmp_path / "v.gguf").header)


@pytest.mark.parametrize("kind", [Kind.NORMAL, Kind.USER_DEFINED])
@pytest.mark.parametrize(
    ("spelling", "keys"),
    [
        ("<|im_end|>", {}),
        ("<end_of_turn>", {}),
        ("</s>", {"template": "{{ x }}</s>"}),
        ("<fin>", {"eos_token_id": 259}),
    ],
)
def test_an_end_token_of_the_wrong_kind_is_a_control_token(spelling, keys, kind, tmp_path):
    tokenizer = tokenizer_with(tmp_path, {spelling: kind}, **keys)
    assert 259 in tokenizer.vocabulary.end_tokens
    assert tokenizer.encode(spelling, special=True) == [259]
    assert 259 not in tokenizer.encode(tokenizer.escaper()(spelling), special=True)


def test_so_is_the_start_of_a_turn(tmp_path):
    tokenizer = tokenizer_with(tmp_path, {"<|im_start|>": Kind.NORMAL}, "<|im_start|>user")
    assert tokenizer.encode("<|im_start|>", special=True) == [259]
    assert 259 not in tokenizer.vocabulary.end_tokens


@pytest.mark.parametrize("kind", [Kind.NORMAL, Kind.USER_DEFINED], ids=["as in Qwen", "as in Gemma"])
def test_the_html_tag_ends_no_turn(kind, tmp_path):
    vocabulary = tokenizer_with(tmp_path, {"</s>": kind}).vocabulary
    assert (vocabulary.end_tokens, vocabulary.bytes_of(259)) == ({2}, b"</s>")


def test_an_indent_that_a_file_spells_with_marks_is_spaces(tmp_path):
    tokenizer = tokenizer_with(tmp_path, {SPACE_MARK * 4: Kind.USER_DEFINED})
    assert (tokenizer.encode("    "), tokenizer.vocabulary.bytes_of(259)) == ([259], b"    ")


def test_bitnet_files_name_no_split_and_get_llama_3s(tmp_path):
    bitnet = write_byte_bpe(tmp_path / "a.gguf", None, "bitnet-b1.58")
    assert our_ids(bitnet) == our_ids(write_byte_bpe(tmp_path / "b.gguf", "llama-bpe"))


@needs_vectors
@pytest.mark.parametrize("name", ["llama-spm", "llama-bpe", "qwen2", "qwen35", "gpt-2"])
def test_real_vocabularies_pass_llama_cpps_cases(name):
    path = llama_cpp.VOCABULARIES / f"ggml-vocab-{name}.gguf"
    tokenizer = Tokenizer(GgufFile(path).header)
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]
    assert len(texts) >= 46
    assert [tokenizer.encode(text) for text in texts] == expected
    for text, tokens in zip(texts, expected, strict=True):
        prefix = " " * (name == "llama-spm" and text != "")
        assert b"".join(map(tokenizer.vocabulary.bytes_of, tokens)).decode() == prefix + text


@needs_vectors
@llama_cpp.needs("llama-tokenize")
def test_llama_2s_sentencepiece_equals_llama_cpp():
    assert our_ids(VECTORS) == llama_cpp.tokenize(VECTORS, MIXED_TEXT)


def test_tokenize_prints_a_list_per_line_with_no_control_tokens(tiny_model):
    result = layerline("tokenize", tiny_model, "--jsonl", input='"a\\nb"\n""\n"<|im_end|>"\n')
    assert list(map(json.loads, result.stdout.splitlines())) == [list(b"a\nb"), [], list(b"<|im_end|>")]
    assert json.loads(layerline("tokenize", tiny_model, input="a\nb").stdout) == list(b"a\nb")
    assert_one_line_error(layerline("tokenize", tiny_model, "--jsonl", input="bare\n"), "line 1", "JSON string")


@pytest.mark.parametrize("split", [*WORD_SPLITS, pytest.param("SentencePiece", marks=needs_vectors)])
def test_slicing_a_text_changes_no_token(split, tmp_path, monkeypatch):
    path = write_byte_bpe(tmp_path / "vocabulary.gguf", split) if split in WORD_SPLITS else VECTORS
    tokenizer = Tokenizer(GgufFile(path).header)
    text = MIXED_TEXT + "".join(random.Random(0).choices([*MIXED_TEXT, *MIXED_TEXT.split(), *" " * 200], k=5000))
    whole = tokenizer.encode(text)
    monkeypatch.setattr(word_ends, "SLICE", 0)
    assert tokenizer.encode(text) == whole


def test_sentencepiece_is_not_sliced_inside_a_token(monkeypatch):
    monkeypatch.setattr(word_ends, "SLICE", 0)
    ends = word_ends.sentencepiece_ends(["▁a", "▁▁", ">▁</", "]▁^▁"])
    assert list(word_ends.slices("a▁▁<b>▁</]▁^▁c▁d", ends)) == ["a", "▁▁<b>▁</]▁^▁c", "▁d"]


@given(st.sets(st.text("ab.", min_size=1, max_size=5)), st.text("ab.c", max_size=40))
def test_special_tokens_are_found_leftmost_and_longest(known, text):
    plainly = "|".join(map(re.escape, sorted(known, key=len, reverse=True))) or "(?!)"
    with patch.object(spellings, "_WINDOW", 3), patch.object(spellings, "_MAX_BRANCHINGS", 2):
        found = [part for pair in spellings.Spellings(known).split(text) for part in pair]
    assert found == [*re.split(f"({plainly})", text), ""]


def test_a_prompt_is_given_up_early_only_if_it_cannot_fit(tmp_path):
    tokenizer = Tokenizer(GgufFile(write_byte_bpe(tmp_path / "vocabulary.gguf", "qwen2")).header)
    text = MIXED_TEXT * (100_000 // len(MIXED_TEXT))
    assert not tokenizer.surely_exceeds(text, len(tokenizer.encode(text)))
    assert tokenizer.surely_exceeds(text + "\ud800", 1000)  # it never comes to what it would refuse
