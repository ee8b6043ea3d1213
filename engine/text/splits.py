"""How each byte-BPE family cuts text into words before merging, by `tokenizer.ggml.pre`."""

import os
from typing import NamedTuple

from ..errors import ModelError
from ..graph.tensors import Header
from . import split_patterns as patterns
from .vocabulary import KEY

OVERRIDE_VARIABLE = "LAYERLINE_TOKENIZER_SPLIT"


class WordSplit(NamedTuple):
    patterns: tuple[str, ...]
    keeps_whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges say
    adds_bos: bool = False  # unless the file says otherwise
    spans_spaces: bool = False  # what no pattern matches, such as "= =", is one word


# Of several names for one split, `convert` writes the first.
_NAMES = {
    WordSplit((patterns.GPT2_PATTERN,)): (
        "gpt-2 phi-2 mpt olmo jais gigachat a.x-4.0 mellum exaone4 trillion granite-docling"
    ),
    WordSplit((patterns.DIGIT_PATTERN, patterns.GPT2_PATTERN)): (
        "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2"
    ),
    WordSplit(patterns.LLAMA3, keeps_whole_words=True, adds_bos=True): (
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2"
    ),
    WordSplit(patterns.LLAMA3, keeps_whole_words=True): "glm4 glm5",
    WordSplit(patterns.LLAMA3): "smaug-bpe dbrx chatglm-bpe",
    WordSplit(patterns.QWEN2): (
        "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge megrez stablelm2 hunyuan solar-open grok-2"
    ),
    WordSplit(patterns.QWEN35): "qwen35",
    WordSplit(patterns.TEKKEN, keeps_whole_words=True, adds_bos=True): "tekken pixtral",
    # OpenAI, Meta and Moonshot tokenize with tiktoken, which keeps whole words.
    WordSplit(patterns.GPT4O, keeps_whole_words=True): "gpt-4o llama4 inkling2",
    WordSplit(patterns.GPT4O): "minimax-m2 kanana2 talkie",
    WordSplit(patterns.KIMI_K2, keeps_whole_words=True): "kimi-k2",
    WordSplit(patterns.DEEPSEEK_V3): "deepseek-v3 joyai-llm hunyuan-dense hy_v4",
    WordSplit(patterns.DEEPSEEK_LLM, spans_spaces=True): "deepseek-llm",
    WordSplit(patterns.DEEPSEEK_CODER, spans_spaces=True): "deepseek-coder",
}
WORD_SPLITS = {name: split for split, names in _NAMES.items() for name in names.split()}
MAIN_NAMES = [names.split()[0] for names in _NAMES.values()]

# Microsoft's BitNet files name no split, and Ollama's say "default" for any that its converter did not know.
_UNNAMED_SPLITS = {  # by architecture
    "bitnet-b1.58": "llama-bpe",
    "bitnet-25": "llama-bpe",
    "qwen35": "qwen35",
    "qwen35moe": "qwen35",
    "mistral3": "tekken",
    "glm4moelite": "glm4",
    "gpt-oss": "gpt-4o",
    "gptoss": "gpt-4o",
}


def word_split(header: Header) -> WordSplit:
    name = header.value(KEY + "pre", str, "")
    if name in ("", "default"):
        name = _UNNAMED_SPLITS.get(header.value("general.architecture", str, ""), name)
    if name not in WORD_SPLITS:
        name = chosen_split(f"the tokenizer's split pattern {repr(name) + ' ' if name else ''}is not known")
    return WORD_SPLITS[name]


def chosen_split(problem: str) -> str:
    """The user's choice for a model whose own split is not known. A guess would give wrong tokens in silence."""
    name = os.environ.get(OVERRIDE_VARIABLE)
    if name not in WORD_SPLITS:
        found = f", and neither is {name!r}" if name else ""
        raise ModelError(f"{problem}{found}: set {OVERRIDE_VARIABLE} to the one it needs of {', '.join(MAIN_NAMES)}")
    return name
