"""A Hugging Face tokenizer as GGUF metadata."""

from typing import Any

from ..errors import ModelError
from ..text.splits import DIGIT_PATTERN, GPT2_PATTERN, WORD_SPLITS
from ..text.vocabulary import KEY, Kind
from .hf_folder import HfFolder


def tokenizer_metadata(folder: HfFolder, size: int) -> dict[str, Any]:
    """`size` is the number of rows in the embedding, which may be more than the tokenizer has tokens."""
    tokenizer, settings = folder.json("tokenizer.json"), folder.json("tokenizer_config.json", required=False)
    split = _split_name(tokenizer)
    if split is None:
        raise ModelError(f"the tokenizer in {folder.path} cannot be converted: use a GGUF file of this model")
    spellings, kinds = [f"[PAD{token}]" for token in range(size)], [Kind.UNUSED] * size
    entries = [(token, spelling, Kind.NORMAL) for spelling, token in tokenizer["model"]["vocab"].items()]
    for added in tokenizer.get("added_tokens", []):
        is_control = added["special"] or added["content"].startswith("<|")
        entries.append((added["id"], added["content"], Kind.CONTROL if is_control else Kind.USER_DEFINED))
    for token, spelling, kind in entries:
        if token < size:
            spellings[token], kinds[token] = spelling, kind
    merges = tokenizer["model"]["merges"]
    metadata = {
        KEY + "model": "gpt2",
        KEY + "pre": split,
        KEY + "tokens": spellings,
        KEY + "token_type": [int(kind) for kind in kinds],
        KEY + "merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
        KEY + "add_bos_token": bool(settings.get("add_bos_token", WORD_SPLITS[split].adds_bos)),
    }
    for role in ("bos", "eos"):
        named = settings.get(f"{role}_token")
        spelling = named.get("content") if isinstance(named, dict) else named
        if spelling in spellings:
            metadata[f"{KEY}{role}_token_id"] = spellings.index(spelling)
    if template := _chat_template(folder, settings):
        metadata["tokenizer.chat_template"] = template
    return metadata


def _split_name(tokenizer: dict[str, Any]) -> str | None:
    root = tokenizer.get("pre_tokenizer") or {}
    steps = root.get("pretokenizers", [root])
    if tokenizer["model"].get("type", "BPE") != "BPE" or steps[-1].get("type") != "ByteLevel":
        return None
    patterns = []
    for step in steps:
        if step["type"] == "Digits" and step["individual_digits"]:
            patterns.append(DIGIT_PATTERN)
        elif step["type"] == "Split":
            patterns.append(step["pattern"].get("Regex"))
        elif step["type"] != "ByteLevel" or step.get("add_prefix_space"):
            return None
        elif step.get("use_regex", True):
            patterns.append(GPT2_PATTERN)
    return next((name for name, split in WORD_SPLITS.items() if split.patterns == tuple(patterns)), None)


def _chat_template(folder: HfFolder, settings: dict[str, Any]) -> str | None:
    if (separate := folder.path / "chat_template.jinja").is_file():
        return separate.read_text(encoding="utf-8")
    template = settings.get("chat_template")
    if isinstance(template, list):
        return next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template
