"""What `convert` makes of each layout of tokenizer.json."""

import json

import pytest
from layerline.engine.files.convert.hf_folder import HfFolder
from layerline.engine.files.convert.hf_tokenizer import tokenizer_metadata
from layerline.engine.files.gguf.file import GgufFile
from layerline.engine.files.gguf.writing import write_gguf
from layerline.engine.text.splits import MAIN_NAMES, WORD_SPLITS
from layerline.engine.text.tokenizer import Tokenizer
from layerline.engine.text.vocabulary import KEY, SPACE_MARK
from tokenizers import Regex, normalizers, pre_tokenizers, processors
from tokenizers import Tokenizer as HfTokenizer

from support import hf_models
from support.vocabularies import MIXED_TEXT, sentencepiece_tokenizer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return hf_models.write_folder("llama-3", tmp_path_factory.mktemp("tokenizers") / "folder")


def metadata_of(tokenizer, folder):
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer_metadata(HfFolder(folder), tokenizer.get_vocab_size())


@pytest.mark.parametrize("name", MAIN_NAMES)
def test_each_split_is_known_by_its_patterns_whole_words_and_bos(name, folder):
    split = WORD_SPLITS[name]
    model = {"type": "BPE", "vocab": {"a": 0, "aa": 1}, "merges": ["a a"], "ignore_merges": split.keeps_whole_words}
    tokenizer = HfTokenizer.from_str(json.dumps({"model": model}))
    # DeepSeek writes line breaks into its patterns as they are.
    patterns = [pattern.replace(r"\r\n", "\r\n") if "deepseek" in name else pattern for pattern in split.patterns]
    steps = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(False, use_regex=False)])
    template = processors.TemplateProcessing("a $A" if split.adds_bos else "$A a", special_tokens=[("a", 0)])
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), template])
    metadata = metadata_of(tokenizer, folder)
    assert (metadata[KEY + "pre"], metadata[KEY + "add_bos_token"]) == (name, split.adds_bos)


def test_gemma_4s_layout_keeps_its_merges(folder, tmp_path):
    theirs = sentencepiece_tokenizer(360)
    theirs.normalizer = normalizers.Replace(" ", SPACE_MARK)
    theirs.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    metadata = metadata_of(theirs, folder)
    assert metadata[KEY + "model"] == "gemma4"
    write_gguf(tmp_path / "v.gguf", {"general.architecture": "gemma4", **metadata}, [], None)
    assert Tokenizer(GgufFile(tmp_path / "v.gguf").header).encode(MIXED_TEXT) == theirs.encode(MIXED_TEXT).ids
