"""A Hugging Face tokenizer as GGUF metadata."""

import json
from typing import Any

import tokenizers
from pydantic import RootModel

from ...errors import ModelError
from ...text.split_patterns import DIGIT_PATTERN, GPT2_PATTERN
from ...text.splits import MAIN_NAMES, WORD_SPLITS, chosen_split
from ...text.vocabulary import BYTE_SPELLING, KEY, SPACE_MARK, Algorithm, Kind, with_plain_spaces
from .hf_config import AddedToken, GenerationConfig, TokenizerConfig
from .hf_folder import Folder
from .sentencepiece_model import ScoredPiece, read_sentencepiece

Json = dict[str, Any]
_UNMERGED_SCORE = -1e9


def check_convertible(folder: Folder) -> None:
    """Refuses a kind of tokenizer, or a split, that `tokenizer_metadata` would refuse."""
    _pieces_and_keys(tokenizer_json(folder), folder)


def tokenizer_metadata(folder: Folder, size: int) -> Json:
    """`size` is the number of rows in the embedding, which may be more than the tokenizer has tokens."""
    tokenizer, settings = tokenizer_json(folder), folder.settings(TokenizerConfig, "tokenizer_config.json")
    pieces, keys = _pieces_and_keys(tokenizer, folder)
    for token, added in added_tokens(folder, tokenizer, settings).items():
        if token not in pieces or pieces[token].kind != Kind.UNKNOWN:
            is_control = added.special or added.content.startswith("<|")
            pieces[token] = ScoredPiece(added.content, Kind.CONTROL if is_control else Kind.USER_DEFINED)
    if any(token >= size and piece.kind == Kind.NORMAL for token, piece in pieces.items()):
        raise ModelError(f"the tokenizer in {folder.path} has more tokens than the model: download both again")
    ordered = [pieces.get(token) or ScoredPiece(f"[PAD{token}]", Kind.UNUSED) for token in range(size)]
    keys["tokens"], keys["token_type"] = [piece.spelling for piece in ordered], [int(piece.kind) for piece in ordered]
    if keys["model"] != Algorithm.BYTE_BPE:
        keys["tokens"] = [with_plain_spaces(piece.spelling, piece.kind) for piece in ordered]
    if keys["model"] == Algorithm.SENTENCEPIECE:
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


def _pieces_and_keys(tokenizer: Json | None, folder: Folder) -> tuple[dict[int, ScoredPiece], Json]:
    if tokenizer and (tokenizer["model"]["type"] != "BPE" or not tokenizer["model"]["merges"]):
        raise _unconvertible(folder)
    steps = _steps(tokenizer, "pre_tokenizer") if tokenizer else []
    if tokenizer and any(step["type"] == "ByteLevel" for step in steps):
        return _byte_bpe(tokenizer, folder)
    original = folder.read("tokenizer.model")
    pieces, adds_space = _sentencepiece(original, tokenizer, folder)
    keys = {"add_space_prefix": adds_space, "add_bos_token": True}
    if tokenizer and original is None and not adds_space and any(map(_splits_at_spaces, steps)):  # Gemma's layout
        return pieces, {"model": "gemma4", "merges": _merges(tokenizer), **keys}
    return pieces, {"model": "llama", "pre": "default", **keys}


def _other_end_tokens(folder: Folder, eos: int | None, pieces: list[ScoredPiece]) -> dict[str, int]:
    """transformers stops at every id in generation_config.json. GGUF has three keys for them."""
    listed = folder.settings(GenerationConfig, "generation_config.json").eos_token_id
    ids = dict.fromkeys([listed] if isinstance(listed, int) else listed or [])
    others = [token for token in ids if token != eos and 0 <= token < len(pieces) and pieces[token].kind != Kind.NORMAL]
    roles = ("eos", "eot", "eom") if eos is None else ("eot", "eom")
    return {f"{role}_token_id": token for role, token in zip(roles, others, strict=False)}


def tokenizer_json(folder: Folder) -> Json | None:
    """Passed through the library that defines the format, which checks it and brings old forms up to date."""
    if (text := folder.read("tokenizer.json")) is None:
        return None
    try:
        return json.loads(tokenizers.Tokenizer.from_buffer(text).to_str())
    except Exception as error:  # the library raises no narrower type
        raise ModelError(f"{folder.path / 'tokenizer.json'} is malformed ({error}): download it again") from None


def _unconvertible(folder: Folder) -> ModelError:
    return ModelError(f"the tokenizer in {folder.path} is neither byte BPE nor SentencePiece BPE: use another model")


def _steps(tokenizer: Json, stage: str) -> list[Json]:
    if not (root := tokenizer[stage]):
        return []
    return next((root[key] for key in ("pretokenizers", "normalizers", "processors") if key in root), [root])


def _byte_bpe(tokenizer: Json, folder: Folder) -> tuple[dict[int, ScoredPiece], Json]:
    patterns, model = _patterns(_steps(tokenizer, "pre_tokenizer")), tokenizer["model"]
    templates = [step["single"] for step in _steps(tokenizer, "post_processor") if step.get("single")]
    adds_bos = any("SpecialToken" in template[0] for template in templates)

    def misfit(name: str) -> tuple[bool, bool]:
        """Llama 3, GLM and others share a pattern."""
        return WORD_SPLITS[name].keeps_whole_words != model["ignore_merges"], WORD_SPLITS[name].adds_bos != adds_bos

    split = min((name for name in MAIN_NAMES if WORD_SPLITS[name].patterns == patterns), key=misfit, default=None)
    split = split or chosen_split(f"the split pattern in {folder.path / 'tokenizer.json'} is not known")
    pieces = {token: ScoredPiece(spelling, Kind.NORMAL) for spelling, token in model["vocab"].items()}
    return pieces, {"model": "gpt2", "pre": split, "merges": _merges(tokenizer), "add_bos_token": adds_bos}


def _merges(tokenizer: Json) -> list[str]:
    return [" ".join(merge) for merge in tokenizer["model"]["merges"]]


def _patterns(steps: list[Json]) -> tuple[str, ...] | None:
    patterns = []
    for step in steps:
        if step["type"] == "Digits" and step["individual_digits"]:
            patterns.append(DIGIT_PATTERN)
        elif step["type"] == "Split":
            patterns.append(step["pattern"].get("Regex", "").replace("\r", r"\r").replace("\n", r"\n"))
        elif step["type"] != "ByteLevel" or step["add_prefix_space"]:
            return None
        elif step["use_regex"]:
            patterns.append(GPT2_PATTERN)
    return tuple(patterns)


def _sentencepiece(
    original: bytes | None, tokenizer: Json | None, folder: Folder
) -> tuple[dict[int, ScoredPiece], bool]:
    """The pieces by id, and whether a space goes before the text."""
    if original is not None:
        pieces, adds_space = read_sentencepiece(original, str(folder.path / "tokenizer.model"))
        return dict(enumerate(pieces)), adds_space
    if tokenizer is None:
        raise ModelError(f"{folder.path} has no tokenizer.json or tokenizer.model: download it again")
    model, steps = tokenizer["model"], _steps(tokenizer, "normalizer") + _steps(tokenizer, "pre_tokenizer")
    if any(step["type"] == "Replace" for step in steps):  # which leaves no space to split at
        steps = [step for step in steps if not _splits_at_spaces(step)]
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


def _splits_at_spaces(step: Json) -> bool:
    return step["type"] == "Split" and step["pattern"] == {"String": " "}


def added_tokens(folder: Folder, tokenizer: Json | None, settings: TokenizerConfig) -> dict[int, AddedToken]:
    """Three generations of transformers keep them in three files. The newest wins."""
    oldest = folder.settings(RootModel[dict[str, int]], "added_tokens.json").root
    added = {token: AddedToken(content=spelling) for spelling, token in oldest.items()} | settings.added_tokens_decoder
    return added | {entry["id"]: AddedToken(**entry) for entry in (tokenizer["added_tokens"] if tokenizer else [])}


def _chat_template(folder: Folder, settings: TokenizerConfig) -> str | None:
    if (separate := folder.read("chat_template.jinja")) is not None:
        return separate.decode("utf-8-sig", errors="replace")
    if folder.read("chat_template.json") is not None:  # a processor's, which knows of images
        settings = folder.settings(TokenizerConfig, "chat_template.json")
    if isinstance(settings.chat_template, list):
        return next((entry.template for entry in settings.chat_template if entry.name == "default"), None)
    return settings.chat_template
