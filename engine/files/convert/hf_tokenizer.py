"""A Hugging Face tokenizer as GGUF metadata."""

import json
from typing import Any

import tokenizers
from pydantic import RootModel

from ...errors import ModelError
from ...text.splits import DIGIT_PATTERN, GPT2_PATTERN, WORD_SPLITS, chosen_split
from ...text.vocabulary import BYTE_SPELLING, KEY, SPACE_MARK, Kind, with_plain_spaces
from .hf_config import AddedToken, GenerationConfig, TokenizerConfig
from .hf_folder import HfFolder
from .sentencepiece_model import ScoredPiece, read_sentencepiece

Json = dict[str, Any]
_UNMERGED_SCORE = -1e9


def tokenizer_metadata(folder: HfFolder, size: int) -> Json:
    """`size` is the number of rows in the embedding, which may be more than the tokenizer has tokens."""
    tokenizer, settings = _tokenizer_json(folder), folder.settings(TokenizerConfig, "tokenizer_config.json")
    if tokenizer and any(step["type"] == "ByteLevel" for step in _steps(tokenizer, "pre_tokenizer")):
        pieces, keys = _byte_bpe(tokenizer, folder)
    else:
        pieces, adds_space = _sentencepiece(tokenizer, folder)
        keys = {"model": "llama", "pre": "default", "add_space_prefix": adds_space, "add_bos_token": True}
    for token, added in _added_tokens(folder, tokenizer, settings).items():
        if token not in pieces or pieces[token].kind != Kind.UNKNOWN:
            is_control = added.special or added.content.startswith("<|")
            pieces[token] = ScoredPiece(added.content, Kind.CONTROL if is_control else Kind.USER_DEFINED)
    if any(token >= size and piece.kind == Kind.NORMAL for token, piece in pieces.items()):
        raise ModelError(f"the tokenizer in {folder.path} has more tokens than the model: download both again")
    ordered = [pieces.get(token) or ScoredPiece(f"[PAD{token}]", Kind.UNUSED) for token in range(size)]
    keys["tokens"], keys["token_type"] = [piece.spelling for piece in ordered], [int(piece.kind) for piece in ordered]
    if keys["model"] == "llama":
        keys["tokens"] = [with_plain_spaces(piece.spelling, piece.kind) for piece in ordered]
        keys["scores"] = [piece.score for piece in ordered]
    if settings.add_bos_token is not None:
        keys["add_bos_token"] = settings.add_bos_token
    for role, named in (("bos", settings.bos_token), ("eos", settings.eos_token)):
        spelling = named.content if isinstance(named, AddedToken) else named
        if spelling in keys["tokens"]:
            keys[f"{role}_token_id"] = keys["tokens"].index(spelling)
    keys |= _other_end_tokens(folder, keys.get("eos_token_id"), ordered)
    metadata = {KEY + name: value for name, value in keys.items()}
    if template := _chat_template(folder, settings):
        metadata["tokenizer.chat_template"] = template
    return metadata


def _other_end_tokens(folder: HfFolder, eos: int | None, pieces: list[ScoredPiece]) -> dict[str, int]:
    """transformers stops at every id in generation_config.json. GGUF has three keys for them."""
    listed = folder.settings(GenerationConfig, "generation_config.json").eos_token_id
    ids = dict.fromkeys([listed] if isinstance(listed, int) else listed or [])
    others = [token for token in ids if token != eos and 0 <= token < len(pieces) and pieces[token].kind != Kind.NORMAL]
    roles = ("eos", "eot", "eom") if eos is None else ("eot", "eom")
    return {f"{role}_token_id": token for role, token in zip(roles, others, strict=False)}


def _tokenizer_json(folder: HfFolder) -> Json | None:
    """Passed through the library that defines the format, which checks it and brings old forms up to date."""
    if (text := folder.read("tokenizer.json")) is None:
        return None
    try:
        tokenizer = json.loads(tokenizers.Tokenizer.from_buffer(text).to_str())
    except Exception as error:  # the library raises no narrower type
        raise ModelError(f"{folder.path / 'tokenizer.json'} is malformed ({error}): download it again") from None
    if tokenizer["model"]["type"] != "BPE" or not tokenizer["model"]["merges"]:
        raise _unconvertible(folder)
    return tokenizer


def _unconvertible(folder: HfFolder) -> ModelError:
    return ModelError(f"the tokenizer in {folder.path} is neither byte BPE nor SentencePiece BPE: use another model")


def _steps(tokenizer: Json, stage: str) -> list[Json]:
    root = tokenizer[stage]
    return root.get("pretokenizers", root.get("normalizers", [root])) if root else []


def _byte_bpe(tokenizer: Json, folder: HfFolder) -> tuple[dict[int, ScoredPiece], Json]:
    patterns = _patterns(_steps(tokenizer, "pre_tokenizer"))
    split = next((name for name, split in WORD_SPLITS.items() if split.patterns == patterns), None)
    split = split or chosen_split(f"the split pattern in {folder.path / 'tokenizer.json'} is not known")
    pieces = {token: ScoredPiece(spelling, Kind.NORMAL) for spelling, token in tokenizer["model"]["vocab"].items()}
    merges = [" ".join(merge) for merge in tokenizer["model"]["merges"]]
    return pieces, {"model": "gpt2", "pre": split, "merges": merges, "add_bos_token": WORD_SPLITS[split].adds_bos}


def _patterns(steps: list[Json]) -> tuple[str, ...] | None:
    patterns = []
    for step in steps:
        if step["type"] == "Digits" and step["individual_digits"]:
            patterns.append(DIGIT_PATTERN)
        elif step["type"] == "Split":
            patterns.append(step["pattern"].get("Regex"))
        elif step["type"] != "ByteLevel" or step["add_prefix_space"]:
            return None
        elif step["use_regex"]:
            patterns.append(GPT2_PATTERN)
    return tuple(patterns)


def _sentencepiece(tokenizer: Json | None, folder: HfFolder) -> tuple[dict[int, ScoredPiece], bool]:
    """The pieces by id, and whether a space goes before the text."""
    if (original := folder.read("tokenizer.model")) is not None:
        pieces, adds_space = read_sentencepiece(original, str(folder.path / "tokenizer.model"))
        return dict(enumerate(pieces)), adds_space
    if tokenizer is None:
        raise ModelError(f"{folder.path} has no tokenizer.json or tokenizer.model: download it again")
    model, steps = tokenizer["model"], _steps(tokenizer, "normalizer") + _steps(tokenizer, "pre_tokenizer")
    if not model["byte_fallback"] or not steps or not all(map(_only_marks_spaces, steps)):
        raise _unconvertible(folder)
    # tokenizer.json has no scores, but lists its merges from the best score down.
    scores = {"".join(merge): float(-rank) for rank, merge in reversed(list(enumerate(model["merges"])))}
    by_id = {}
    for spelling, token in model["vocab"].items():
        kind = Kind.BYTE if BYTE_SPELLING.fullmatch(spelling) else Kind.NORMAL
        kind = Kind.UNKNOWN if spelling == model["unk_token"] else kind
        by_id[token] = ScoredPiece(spelling, kind, scores.get(spelling, _UNMERGED_SCORE))
    return by_id, any(step["type"] == "Prepend" or step.get("prepend_scheme", "never") != "never" for step in steps)


def _only_marks_spaces(step: Json) -> bool:
    if step["type"] == "Replace":
        return (step["pattern"], step["content"]) == ({"String": " "}, SPACE_MARK)
    return SPACE_MARK in (step.get("prepend"), step.get("replacement"))


def _added_tokens(folder: HfFolder, tokenizer: Json | None, settings: TokenizerConfig) -> dict[int, AddedToken]:
    """Three generations of transformers keep them in three files. The newest wins."""
    oldest = folder.settings(RootModel[dict[str, int]], "added_tokens.json").root
    added = {token: AddedToken(content=spelling) for spelling, token in oldest.items()} | settings.added_tokens_decoder
    return added | {entry["id"]: AddedToken(**entry) for entry in (tokenizer["added_tokens"] if tokenizer else [])}


def _chat_template(folder: HfFolder, settings: TokenizerConfig) -> str | None:
    if (separate := folder.read("chat_template.jinja")) is not None:
        return separate.decode("utf-8-sig", errors="replace")
    if isinstance(settings.chat_template, list):
        return next((entry.template for entry in settings.chat_template if entry.name == "default"), None)
    return settings.chat_template
