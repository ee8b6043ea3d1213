"""Fill-in-the-middle prompts, from the tokens that a code model was trained with."""

from ..errors import RequestError
from ..requests.request import Infill
from .tokenizer import Tokenizer

_SPELLINGS = {  # by the role's name in a GGUF file
    "fim_pre": ("<|fim_prefix|>", "<fim_prefix>", "<fim-prefix>", "<｜fim▁begin｜>", "<|code_prefix|>", "[PREFIX]"),
    "fim_suf": ("<|fim_suffix|>", "<fim_suffix>", "<fim-suffix>", "<｜fim▁hole｜>", "<|code_suffix|>", "[SUFFIX]"),
    "fim_mid": ("<|fim_middle|>", "<fim_middle>", "<fim-middle>", "<｜fim▁end｜>", "<|code_middle|>", "[MIDDLE]"),
    "fim_rep": ("<|repo_name|>", "<repo_name>", "<reponame>"),
    "fim_sep": ("<|file_sep|>", "<file_sep>", "<|file_separator|>"),
    "fim_pad": ("<|fim_pad|>", "<fim_pad>", "<fim-pad>"),
}
_OLDER_NAMES = {"fim_pre": "prefix", "fim_suf": "suffix", "fim_mid": "middle"}


class InfillTokens:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer, vocabulary = tokenizer, tokenizer.vocabulary
        self._tokens: dict[str, int] = {}
        for role, spellings in _SPELLINGS.items():
            named = [vocabulary.named(role), vocabulary.named(_OLDER_NAMES.get(role, role))]
            found = [token for token in (*named, *map(vocabulary.special.get, spellings)) if token is not None]
            self._tokens |= {role: found[0]} if found else {}
        self.is_supported = self._tokens.keys() >= _OLDER_NAMES.keys()
        self.end_tokens = frozenset(self._tokens.values())  # any of them starts something other than the middle

    def prompt(self, infill: Infill) -> list[int]:
        if not self.is_supported:
            raise RequestError("the model has no fill-in-the-middle tokens: leave the suffix out, or use a code model")
        tokenizer, tokens, encode = self._tokenizer, self._tokens, self._tokenizer.encode
        others = []
        for name, text in infill.files:
            separator = [tokens["fim_sep"], *encode(f"{name}\n")] if "fim_sep" in tokens else encode(f"\n\n{name}\n")
            others += separator + encode(text)
        if others and "fim_sep" in tokens:
            others += [tokens["fim_sep"], *encode("filename\n")]
        prefix, suffix = [tokens["fim_pre"], *encode(infill.prefix)], [tokens["fim_suf"], *encode(infill.suffix)]
        if tokenizer.vocabulary.spelling_of(tokens["fim_pre"]) == "[PREFIX]":  # Codestral goes on from the prefix
            return tokenizer.prompt_start + others + suffix + prefix
        return [*tokenizer.prompt_start, *others, *prefix, *suffix, tokens["fim_mid"]]
