"""A BERT folder's tokenizer as GGUF metadata."""

from pydantic import BaseModel

from ...errors import ModelError
from ...text.vocabulary import KEY, SPACE_MARK, Kind
from ...text.wordpiece import CONTINUATION
from .hf_config import AddedToken, TokenizerConfig
from .hf_folder import Folder
from .hf_tokenizer import Json, added_tokens, tokenizer_json


class _Settings(TokenizerConfig):
    """tokenizer_config.json. What it says of the normalizer counts for more than tokenizer.json."""

    tokenizer_class: str | None = None
    do_lower_case: bool | None = None
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool = True
    cls_token: str | AddedToken = "[CLS]"
    sep_token: str | AddedToken = "[SEP]"
    unk_token: str | AddedToken = "[UNK]"
    pad_token: str | AddedToken | None = "[PAD]"
    mask_token: str | AddedToken | None = "[MASK]"


class _SentenceSettings(BaseModel):
    """sentence_bert_config.json"""

    do_lower_case: bool = False  # before the tokenizer sees the text


def wordpiece_metadata(folder: Folder, size: int) -> Json:
    """`size` is the number of rows in the embedding."""
    tokenizer, settings = tokenizer_json(folder), folder.settings(_Settings, "tokenizer_config.json")
    if not _is_berts(tokenizer, settings):
        raise ModelError(f"the tokenizer in {folder.path} is not BERT's usual WordPiece: use another model")
    words = {token: word for word, token in tokenizer["model"]["vocab"].items()} if tokenizer else _listed_words(folder)
    if max(words, default=0) >= size:
        raise ModelError(f"the tokenizer in {folder.path} has more tokens than the model: download both again")
    kinds = dict.fromkeys(words, Kind.NORMAL)
    for token, added in added_tokens(folder, tokenizer, settings).items():
        words[token], kinds[token] = added.content, Kind.CONTROL if added.special else Kind.USER_DEFINED
    named = _named_tokens(folder, settings, {word: token for token, word in words.items() if 0 <= token < size})
    kinds |= dict.fromkeys(named.values(), Kind.CONTROL)
    keys = {
        "model": "bert",
        "pre": "default",
        "tokens": [_marked(words[token], kinds[token]) if token in words else f"[PAD{token}]" for token in range(size)],
        "token_type": [int(kinds.get(token, Kind.UNUSED)) for token in range(size)],
        **{f"{role}_token_id": token for role, token in named.items()},
        "add_bos_token": True,
        "add_eos_token": True,
        "add_sep_token": False,  # the first text of a pair ends in one already
        **_normalizer_keys(folder, tokenizer["normalizer"] if tokenizer else {}, settings),
    }
    return {KEY + name: value for name, value in keys.items()}


def _is_berts(tokenizer: Json | None, settings: _Settings) -> bool:
    if not settings.tokenize_chinese_chars:
        return False
    if tokenizer is None:
        return settings.tokenizer_class in (None, "BertTokenizer", "BertTokenizerFast")
    usual = {
        "model": {"type": "WordPiece", "continuing_subword_prefix": CONTINUATION},
        "normalizer": {"type": "BertNormalizer", "clean_text": True, "handle_chinese_chars": True},
        "pre_tokenizer": {"type": "BertPreTokenizer"},
    }
    return all((tokenizer[stage] or {}).get(key) == value for stage in usual for key, value in usual[stage].items())


def _listed_words(folder: Folder) -> dict[int, str]:
    if (text := folder.read("vocab.txt")) is None:
        raise ModelError(f"{folder.path} has no tokenizer.json or vocab.txt: download it again")
    return dict(enumerate(line.decode(errors="replace") for line in text.splitlines()))


def _named_tokens(folder: Folder, settings: _Settings, ids: dict[str, int]) -> dict[str, int]:
    """By their roles in GGUF."""
    needed = {"bos": settings.cls_token, "unknown": settings.unk_token}
    needed |= dict.fromkeys(("eos", "seperator"), settings.sep_token)
    found = {}
    for role, named in (needed | {"padding": settings.pad_token, "mask": settings.mask_token}).items():
        spelling = named.content if isinstance(named, AddedToken) else named
        if spelling is not None and spelling in ids:
            found[role] = ids[spelling]
        elif role in needed:
            raise ModelError(f"the tokenizer in {folder.path} has no token {spelling!r}: download it again")
    return found


def _marked(word: str, kind: Kind) -> str:
    if kind == Kind.CONTROL:
        return word
    return word.removeprefix(CONTINUATION) if word.startswith(CONTINUATION) else SPACE_MARK + word


def _normalizer_keys(folder: Folder, normalizer: Json, settings: _Settings) -> dict[str, bool]:
    lowercase = normalizer.get("lowercase", True) if settings.do_lower_case is None else settings.do_lower_case
    strips = next(
        one for one in (settings.strip_accents, normalizer.get("strip_accents"), lowercase) if one is not None
    )
    lowercase |= folder.settings(_SentenceSettings, "sentence_bert_config.json").do_lower_case
    return {"normalizer.lowercase": lowercase} | ({} if strips == lowercase else {"normalizer.strip_accents": strips})
