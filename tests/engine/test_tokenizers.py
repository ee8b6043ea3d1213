import json
import random
import re
import time
import unicodedata
from functools import cache
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from layerline.engine.errors import ModelError, RequestError
from layerline.engine.files.gguf.file import GgufFile
from layerline.engine.files.gguf.writing import write_gguf
from layerline.engine.loaded_model import LoadedModel
from layerline.engine.text import spellings, word_ends
from layerline.engine.text.bpe import byte_bpe
from layerline.engine.text.joins import joins
from layerline.engine.text.splits import MAIN_NAMES, OVERRIDE_VARIABLE, WORD_SPLITS
from layerline.engine.text.tokenizer import Tokenizer
from layerline.engine.text.vocabulary import KEY, SPACE_MARK, Kind, Vocabulary

from support import llama_cpp
from support.changed_files import write_changed
from support.processes import assert_one_line_error, layerline
from support.vocabularies import (
    MIXED_TEXT,
    TEXTS,
    VECTORS,
    needs_vectors,
    wordpiece_tokenizer,
    write_byte_bpe,
    write_wordpiece,
)

SEPARATOR = "\n__ggml_vocab_test__\n"


def our_ids(path, text=MIXED_TEXT):
    return Tokenizer(GgufFile(path).header).encode(text)


@cache
def real_tokenizer(name):
    return Tokenizer(GgufFile(VECTORS / f"ggml-vocab-{name}.gguf").header)


def llama_cpps_cases(name):
    path = VECTORS / f"ggml-vocab-{name}.gguf"
    texts = Path(f"{path}.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    assert len(texts) >= 46
    return texts, [list(map(int, line.split())) for line in Path(f"{path}.out").read_text().splitlines()]


def text_for_llama_cpp(split):
    """Without what llama.cpp only approximates for this split. That is tested against the publisher's pattern."""
    text = MIXED_TEXT
    if split in ("tekken", "gpt-4o", "minimax-m2", "kimi-k2"):  # it knows the case of ASCII letters alone
        text = "".join(c for c in text if c.isascii() or unicodedata.category(c) not in ("Lu", "Ll", "Mn", "Mc"))
    if split in ("gpt-4o", "kimi-k2", "glm4"):  # it keeps no whole words, or did not
        text = text.replace(" return", " ")
    return text.lower() if split == "kimi-k2" else text


@llama_cpp.needs("llama-tokenize")
@pytest.mark.parametrize("split", [name for name in MAIN_NAMES if name != "deepseek-llm"])  # see the real vocabulary
def test_each_split_equals_llama_cpps(split, tmp_path):
    path, text = write_byte_bpe(tmp_path / "vocabulary.gguf", split), text_for_llama_cpp(split)
    assert our_ids(path, text) == llama_cpp.tokenize(path, text)


def test_the_hard_text_tells_all_splits_apart(tmp_path):
    ids = {tuple(our_ids(write_byte_bpe(tmp_path / f"{split}.gguf", split))) for split in MAIN_NAMES}
    assert len(ids) == len({split._replace(adds_bos=False) for split in WORD_SPLITS.values()})


def word_cutter(split, tmp_path):
    vocabulary = Vocabulary(GgufFile(write_byte_bpe(tmp_path / "vocabulary.gguf", split)).header)
    cut = byte_bpe(vocabulary, WORD_SPLITS[split]).pre_tokenizer.pre_tokenize_str
    return lambda text: [text[start:end] for _, (start, end) in cut(text)]


@pytest.mark.parametrize(
    ("split", "words"),
    [
        ("tekken", "Привет|Мир| ÉCOLEÉté| cafe\u0301|'s| हिन्दी| |1|2|;\n//"),
        ("gpt-4o", "Привет|Мир| ÉCOLEÉté| cafe\u0301's| हिन्दी| |123|4|;\n//| 中文Latin"),
        ("kimi-k2", "Привет|Мир| camel|Case'S| हिन्दी| |123|4|;\n|//| |中文|Latin"),
    ],
)
def test_words_end_where_the_publisher_ends_them_in_any_alphabet(split, words, tmp_path):
    assert word_cutter(split, tmp_path)(words.replace("|", "")) == words.split("|")


@pytest.mark.parametrize("split", MAIN_NAMES)
def test_no_long_run_takes_quadratic_time(split, tmp_path):
    tokenizer = Tokenizer(GgufFile(write_byte_bpe(tmp_path / "vocabulary.gguf", split)).header)
    start = time.process_time()
    assert tokenizer.encode("".join(unit * 30_000 + "1" for unit in " A"))
    assert time.process_time() - start < 1  # a scan from every character takes several seconds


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


def tokenizer_with(tmp_path, added, template="", architecture="llama", rows=None, **keys):
    """SentencePiece by default. `added` maps spellings to kinds, and they get the ids from 259."""
    tokens = {"<unk>": Kind.UNKNOWN, "<bos>": Kind.CONTROL, "<stop>": Kind.CONTROL}
    tokens |= {f"<0x{byte:02X}>": Kind.BYTE for byte in range(256)} | added
    usual = {
        "model": "llama",
        "tokens": [*tokens],
        "token_type": [*map(int, tokens.values())],
        "add_space_prefix": False,
    }
    metadata = {"general.architecture": architecture, "tokenizer.chat_template": template or "none"}
    metadata |= {KEY + key: value for key, value in (usual | keys).items() if value is not None}
    write_gguf(tmp_path / "v.gguf", metadata, [], None)
    embedding = {"token_embd.weight": np.zeros((rows, 1), np.float32)} if rows else {}
    return Tokenizer(GgufFile(tmp_path / "v.gguf").header.with_tensors(embedding))


@pytest.mark.parametrize(
    ("ends", "others"),
    [
        pytest.param("<|return|> <|call|> <|endoftext|>", "<|end|> <|start|> <|channel|> <|message|>", id="gpt-oss"),
        pytest.param("<|end|> <|endoftext|>", "<|user|> <|assistant|>", id="Phi-3"),
        pytest.param("<|user|> <|observation|> <|endoftext|>", "<|assistant|> [gMASK]", id="GLM"),
        pytest.param("<|im_end|> [EOS] [EOT]", "[BOS] <|im_middle|> <|tool_call_end|>", id="Kimi K2"),
        pytest.param("<|eot|> <|end_of_text|>", "<|eom|> <|start|> <|message|>", id="Muse"),
        pytest.param("[e~[", "]~b] ]~!b[", id="MiniMax"),
        pytest.param("</s>", "[INST] [/INST] [TOOL_CALLS]", id="Mistral"),
        pytest.param("<｜end▁of▁sentence｜>", "<｜User｜> <｜tool▁calls▁end｜>", id="DeepSeek"),
    ],
)
def test_each_family_ends_its_turn_where_it_should(ends, others, tmp_path):
    vocabulary = tokenizer_with(tmp_path, dict.fromkeys(f"{ends} {others}".split(), Kind.CONTROL)).vocabulary
    assert set(map(vocabulary.spelling_of, vocabulary.end_tokens)) == {"<stop>", *ends.split()}


def test_harmonys_end_of_a_message_ends_no_turn_even_if_the_file_says_so(tmp_path):
    added = dict.fromkeys(["<|end|>", "<|return|>", "<|call|>"], Kind.CONTROL)
    assert tokenizer_with(tmp_path, added, eos_token_id=260, eot_token_id=259).vocabulary.end_tokens == {260, 261}


def test_ollamas_list_of_end_tokens_is_obeyed(tmp_path):
    added = dict.fromkeys(["<a>", "<b>"], Kind.CONTROL)
    assert tokenizer_with(tmp_path, added, eos_token_ids=[2, 260, 999, -1]).vocabulary.end_tokens == {2, 260}


@pytest.mark.parametrize(("architecture", "text"), [("gemma3", b"a"), ("llama", "▁a".encode())])
def test_gemma_gets_no_leading_space_where_the_file_does_not_say(architecture, text, tmp_path):
    tokenizer = tokenizer_with(tmp_path, {}, architecture=architecture, add_space_prefix=None)
    assert tokenizer.encode("a") == [byte + 3 for byte in text]


def test_ollamas_gemma_4_merges_by_rank_and_starts_with_bos(tmp_path):
    added = dict.fromkeys(["a", "b", "c", "ab", "bc"], Kind.NORMAL)
    keys = {"pre": "gemma4", "merges": ["b c", "a b"], "scores": [-1.0 * token for token in range(264)]}
    keys |= {"bos_token_id": 1, "add_bos_token": False, "token_type": [3] * 3 + [1] * 261}
    tokenizer = tokenizer_with(tmp_path, added, **keys)
    assert tokenizer.encode_prompt("abc!") == [1, 259, 263, 3 + ord("!")]
    assert tokenizer.vocabulary.bytes_of(3 + ord("!")) == b"!"


def test_no_merge_makes_a_control_token_of_plain_text(tmp_path):
    added = {"<": Kind.NORMAL, ">": Kind.NORMAL, "<>": Kind.CONTROL}
    tokenizer = tokenizer_with(tmp_path, added, model="gemma4", merges=["< >"])
    assert (tokenizer.encode("<>"), tokenizer.encode("<>", special=True)) == ([259, 260], [261])


@pytest.mark.parametrize("kind", [Kind.NORMAL, Kind.USER_DEFINED, Kind.CONTROL])
@pytest.mark.parametrize("model", ["llama", "gemma4", "gpt2"])
def test_a_token_with_no_row_in_the_embedding_is_never_given(model, kind, tmp_path):
    added = {"a": Kind.NORMAL, "b": Kind.NORMAL, "ab": kind}
    keys = {"model": model, "pre": "tekken", "merges": ["a b"], "eot_token_id": 261, "eos_token_ids": [261]}
    assert tokenizer_with(tmp_path, added, rows=262, **keys).encode("ab", special=True) == [261]
    tokenizer = tokenizer_with(tmp_path, added, rows=261, **keys)
    assert tokenizer.encode("ab", special=True) == tokenizer.encode("ab") == [259, 260]
    assert 261 not in tokenizer.vocabulary.end_tokens


def test_a_model_that_lists_a_token_too_many_runs(tiny_model, tmp_path):
    header = GgufFile(tiny_model).header
    tokens, kinds = (header.metadata[KEY + key] for key in ("tokens", "token_type"))
    more = {"tokens": [*tokens.decode(), "<image>"], "token_type": [*kinds.tolist(), int(Kind.USER_DEFINED)]}
    path = write_changed(tiny_model, tmp_path / "more.gguf", {KEY + key: more[key] for key in more})
    result = layerline("run", path, "<image>", "--max-tokens=2", "--backend=cpu", "--threads=1")
    assert result.returncode == 0, result.stderr
    assert LoadedModel(path).tokenizer.encode_prompt("<image>") == list(b"<image>")


def test_far_more_tokens_than_rows_are_refused(tmp_path):
    with pytest.raises(ModelError, match="has 259 tokens, but its embedding has 2 rows"):
        tokenizer_with(tmp_path, {}, rows=2)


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


@pytest.mark.parametrize(
    ("architecture", "named", "split"),
    [
        ("bitnet-b1.58", None, "llama-bpe"),
        ("qwen35", "default", "qwen35"),
        ("mistral3", "default", "tekken"),
        ("gpt-oss", "default", "gpt-4o"),
    ],
)
def test_a_file_that_names_no_split_gets_its_architectures_only_one(architecture, named, split, tmp_path):
    unnamed = write_byte_bpe(tmp_path / "a.gguf", named, architecture)
    assert our_ids(unnamed) == our_ids(write_byte_bpe(tmp_path / "b.gguf", split))


@needs_vectors
@pytest.mark.parametrize(
    "name",
    [
        "llama-spm",
        "phi-3",
        "gemma-4",
        "llama-bpe",
        "qwen2",
        "qwen35",
        "gpt-2",
        "starcoder",
        "deepseek-llm",
        "deepseek-coder",
    ],
)
def test_real_vocabularies_pass_llama_cpps_cases(name):
    tokenizer, (texts, expected) = real_tokenizer(name), llama_cpps_cases(name)
    assert [tokenizer.encode(text) for text in texts] == expected
    for text, tokens in zip(texts, expected, strict=True):
        prefix = " " * (name in ("llama-spm", "phi-3") and text != "")
        assert b"".join(map(tokenizer.vocabulary.bytes_of, tokens)).decode() == prefix + text


@needs_vectors
@llama_cpp.needs("llama-tokenize")
@pytest.mark.parametrize("name", ["llama-spm", "gemma-4", "deepseek-llm"])
def test_real_vocabularies_equal_llama_cpp_on_the_hard_text(name):
    text = MIXED_TEXT + "".join("\n" * length + "a" for length in range(70))
    path = VECTORS / f"ggml-vocab-{name}.gguf"
    assert real_tokenizer(name).encode(text) == llama_cpp.tokenize(path, text)


@needs_vectors
@pytest.mark.parametrize(
    ("name", "ends"), [("gemma-4", {"<eos>", "<turn|>", "<|tool_response>"}), ("phi-3", {"<|end|>", "<|endoftext|>"})]
)
def test_real_vocabularies_have_the_right_end_tokens(name, ends):
    vocabulary = real_tokenizer(name).vocabulary
    assert set(map(vocabulary.spelling_of, vocabulary.end_tokens)) == ends


@needs_vectors
@llama_cpp.needs("llama-tokenize")
def test_phi_3_strips_whitespace_after_special_tokens_as_llama_cpp_does():
    text = "<s> a<|user|>\n Hi \n<|end|>\n<|assistant|>\t\r\nb </s> c<|endoftext|>\n<unk> d<|end|>\x1c"
    path = VECTORS / "ggml-vocab-phi-3.gguf"
    assert real_tokenizer("phi-3").encode(text, special=True) == llama_cpp.tokenize(path, text, special=True)


@pytest.mark.parametrize(("architecture", "kept"), [("phi3", b"a"), ("llama", b"\na")])
def test_only_phi_3_strips_and_not_after_a_token_that_a_user_spelt(architecture, kept, tmp_path):
    tokenizer = tokenizer_with(tmp_path, {"<|user|>": Kind.CONTROL}, architecture=architecture)
    assert tokenizer.encode("<|user|>\na", special=True) == [259, *(byte + 3 for byte in kept)]
    spelt = tokenizer.encode(tokenizer.escaper()("<|user|>\na"), special=True)
    assert spelt == [byte + 3 for byte in b"<|user|>\na"]


def test_tokenize_prints_a_list_per_line_with_no_control_tokens(tiny_model):
    result = layerline("tokenize", tiny_model, "--jsonl", input='"a\\nb"\n""\n"<|im_end|>"\n')
    assert list(map(json.loads, result.stdout.splitlines())) == [list(b"a\nb"), [], list(b"<|im_end|>")]
    assert json.loads(layerline("tokenize", tiny_model, input="a\nb").stdout) == list(b"a\nb")
    assert_one_line_error(layerline("tokenize", tiny_model, "--jsonl", input="bare\n"), "line 1", "JSON string")


@pytest.mark.parametrize("split", MAIN_NAMES)
def test_a_text_is_sliced_only_between_words(split, tmp_path, monkeypatch):
    monkeypatch.setattr(word_ends, "SLICE", 0)
    text = "".join(random.Random(0).choices([*"aAsé1٣'./=$_ \t\r\n\0中あ、。م😀\u0301\u3000", " ", "'s"], k=6000))
    cut, slices = (
        word_cutter(split, tmp_path),
        list(word_ends.slices(text, word_ends.byte_bpe_ends(WORD_SPLITS[split]))),
    )
    assert len(slices) > 500
    assert [word for part in slices for word in cut(part)] == cut(text)


@pytest.mark.parametrize(
    "name", ["tekken", *(pytest.param(name, marks=needs_vectors) for name in ("llama-spm", "gemma-4"))]
)
def test_slicing_a_text_changes_no_token(name, tmp_path, monkeypatch):
    if name in WORD_SPLITS:
        tokenizer = Tokenizer(GgufFile(write_byte_bpe(tmp_path / "vocabulary.gguf", name)).header)
    else:
        tokenizer = real_tokenizer(name)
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


def our_wordpiece(tmp_path, original=None, **keys):
    return Tokenizer(GgufFile(write_wordpiece(tmp_path / "v.gguf", original or wordpiece_tokenizer(), **keys)).header)


@needs_vectors
def test_wordpiece_passes_llama_cpps_cases():
    tokenizer, (texts, expected) = real_tokenizer("bert-bge"), llama_cpps_cases("bert-bge")
    assert tokenizer.encode_many(texts) == expected
    assert (tokenizer.text_start, tokenizer.separator, tokenizer.text_end) == ([101], [102], [102])
    assert b"".join(map(tokenizer.vocabulary.bytes_of, tokenizer.encode("Tokenizing Café"))) == b" tokenizing cafe"


@pytest.mark.parametrize(
    "settings",
    [{}, {"lowercase": False}, {"strip_accents": False}, {"lowercase": False, "strip_accents": True}],
    ids=str,
)
def test_wordpiece_equals_the_original_under_each_normalizer_however_it_is_sliced(settings, tmp_path, monkeypatch):
    original = wordpiece_tokenizer(**settings)
    tokenizer = our_wordpiece(tmp_path, original, **{f"normalizer.{key}": settings[key] for key in settings})
    text = f"{MIXED_TEXT} a\0b\x1cc\ufffd ΟΔΟΣ İ ##a ▁a {'a' * 100} {'a' * 101}"
    assert tokenizer.encode(text) == original.encode(text).ids
    monkeypatch.setattr(word_ends, "SLICE", 0)
    assert tokenizer.encode(text) == original.encode(text).ids


def test_wordpiece_composes_accents_if_the_file_says_so(tmp_path):
    original, keys = wordpiece_tokenizer(lowercase=False), {"normalizer.lowercase": False}
    for nfc in (True, False):
        composed, apart = our_wordpiece(tmp_path, original, **keys, **{"normalizer.nfc": nfc}).encode_many(
            ["ï", "i\u0308"]
        )
        assert (composed == apart) == nfc


def test_wordpiece_finds_added_words_in_any_case_and_control_tokens_only_if_asked(tmp_path):
    original = wordpiece_tokenizer()
    original.add_tokens(["covid-19"])
    tokenizer, text = our_wordpiece(tmp_path, original), "COVID-19 [SEP] a covid-19s"
    assert tokenizer.encode(text, special=True) == original.encode(text).ids
    assert 3 not in tokenizer.encode(text)


def test_wordpiece_takes_linear_time_and_long_texts_without_spaces(tmp_path):
    tokenizer, start = our_wordpiece(tmp_path), time.process_time()
    assert tokenizer.encode("a" * 200_000 + " e" + "\u0301" * 100_000) == [1, *tokenizer.encode("e")]
    assert time.process_time() - start < 2
    assert max(map(len, word_ends.slices("中文" * word_ends.MAX_WORD, word_ends.WORDPIECE_ENDS))) < 2 * word_ends.SLICE


@pytest.mark.parametrize(
    ("keys", "first", "last"),
    [
        ({}, 2, 3),
        ({"add_bos_token": False, "add_eos_token": False, "add_sep_token": False}, 2, 3),
        ({"cls_token_id": 4, "seperator_token_id": 0, "eos_token_id": 3}, 4, 0),
    ],
)
def test_bert_always_frames_a_text(keys, first, last, tmp_path):
    tokenizer = our_wordpiece(tmp_path, **keys)
    assert (tokenizer.text_start, tokenizer.separator, tokenizer.text_end) == ([first], [last], [last])
    assert tokenizer.encode("") == []


def test_wordpiece_without_its_control_tokens_is_refused(tmp_path):
    with pytest.raises(ModelError, match=r"has no \[CLS\] token"):
        our_wordpiece(tmp_path, tokens=["a"], token_type=[1])


@pytest.mark.parametrize(
    ("keys", "frame"),
    [
        ({}, ([1], [], [])),
        ({"add_eos_token": True}, ([1], [2], [2])),
        ({"add_bos_token": False, "add_eos_token": True}, ([], [2], [2])),
        ({"add_eos_token": True, "add_sep_token": True, "seperator_token_id": 0}, ([1], [2, 0], [2])),
    ],
)
def test_other_tokenizers_frame_a_text_as_their_keys_say_and_prompts_get_no_end(keys, frame, tmp_path):
    tokenizer = tokenizer_with(tmp_path, {}, **keys)
    assert (tokenizer.text_start, tokenizer.separator, tokenizer.text_end) == frame
    assert tokenizer.encode_prompt("a") == [*frame[0], 3 + ord("a")]


def test_many_texts_are_encoded_as_each_alone_is(tmp_path):
    texts = ["", *TEXTS * 100, "", "<x><bos>[CLS]<x>", MIXED_TEXT * 6, ""]
    byte_level = Tokenizer(GgufFile(write_byte_bpe(tmp_path / "bpe.gguf", "qwen2")).header)
    for tokenizer in (byte_level, our_wordpiece(tmp_path), tokenizer_with(tmp_path, {"<x>": Kind.USER_DEFINED})):
        assert tokenizer.encode_many(texts) == [tokenizer.encode(text) for text in texts]
        assert tokenizer.encode_many([]) == []
        with pytest.raises(RequestError, match="not valid Unicode"):
            tokenizer.encode_many(["a", "\ud800"])
