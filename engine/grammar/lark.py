"""Builds Lark grammars, and refuses the ones that llguidance cannot enforce."""

import json
import time
from collections.abc import Sequence
from functools import lru_cache
from itertools import count
from typing import Any

from ..errors import RequestError
from ..requests.json_input import count_values
from .deep_stack import on_deep_stack
from .gbnf import gbnf_rules

MAX_GRAMMAR_BYTES = 256 << 10
_MAX_LARK_BYTES = 384 << 10  # one step may carry 64 of them
_MAX_CPU_SECONDS = 3  # references let a small schema stand for a huge one
MAX_SCHEMA_DEPTH = 32
MAX_SCHEMA_REFERENCES = 200

ANY_TEXT = "(?s:.*)"

# Bounded, or a weak model can pad its JSON with whitespace for ever.
_JSON_OPTIONS = {"whitespace_pattern": r"( |\n[ \t]{0,20})"}


class Lark:
    """Methods return expressions, and collect the rules that those need."""

    def __init__(self) -> None:
        self._rules: list[str] = []
        self._names: dict[str, str] = {}  # by definition, so that each is written once
        self._numbers, self._deadline = count(), time.thread_time() + _MAX_CPU_SECONDS

    def rule(self, body: str, attributes: str = "") -> str:
        return self._named("part", f"{attributes}: {body}")

    def terminal(self, body: str) -> str:
        return self._named("PART", f": {body}")

    def reserve(self) -> str:
        """A name for a rule that refers to itself."""
        return f"part{next(self._numbers)}"

    def claim(self, name: str) -> bool:
        """Whether the caller is the first to ask, and so has to define it."""
        is_new, self._names[name] = name not in self._names, name
        return is_new

    def define(self, name: str, body: str) -> None:
        self._rules.append(f"{name}: {body}")

    def text(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    def regex(self, pattern: str, but_not: Sequence[str] = ()) -> str:
        return self.terminal(f"/{pattern}/" + (f" & ~/{'|'.join(but_not)}/" if but_not else ""))

    def shortest(self, pattern: str) -> str:
        """It ends at its first match, even where other text could go on."""
        return self.rule(f"/{pattern}/", "[lazy]")

    def text_through(self, marker: str) -> str:
        """Any text, up to and including the first `marker`."""
        return self.shortest(ANY_TEXT + literal_pattern(marker))

    def json(self, schema: Any) -> str:
        schema = {} if schema is True else schema
        if not isinstance(schema, dict):
            raise RequestError("a JSON schema must be an object: correct it")
        count_values(schema, "the JSON schema", depth=MAX_SCHEMA_DEPTH)
        source = json.dumps(schema | {"x-guidance": _JSON_OPTIONS})
        if source.count('"$ref"') > MAX_SCHEMA_REFERENCES:
            raise RequestError(f"the JSON schema has more than {MAX_SCHEMA_REFERENCES} references: simplify it")
        return self.rule(f"%json {_checked_size(source)}")

    def gbnf(self, source: str) -> str:
        root, rules = gbnf_rules(_checked_size(source))
        self._rules += rules
        return root

    def grammar(self, start: str) -> str:
        from llguidance import LLMatcher

        # Without forcing, the model may spell fixed text in any tokens, and the last stage needs no tokenizer.
        grammar = "\n".join(['%llguidance {"no_forcing": true}', f"start: {start}", *self._rules, ""])
        if len(grammar.encode(errors="replace")) > _MAX_LARK_BYTES:
            raise RequestError(f"the grammar, schema and tools come to over {_MAX_LARK_BYTES >> 10} KiB: simplify them")
        try:
            is_error, messages = on_deep_stack(lambda: LLMatcher.validate_grammar_with_warnings(grammar))
        except UnicodeError:
            raise RequestError("the grammar is not valid Unicode: send it as UTF-8") from None
        if is_error:
            raise RequestError(f"the grammar or schema cannot be enforced ({first_line(messages[0])}): simplify it")
        return grammar

    def _named(self, prefix: str, definition: str) -> str:
        if time.thread_time() > self._deadline:
            raise RequestError("the tools' schemas take too long to compile: simplify them")
        if (key := prefix + definition) not in self._names:
            self._names[key] = f"{prefix}{next(self._numbers)}"
            self._rules.append(self._names[key] + definition)
        return self._names[key]


def literal_pattern(text: str) -> str:
    """A regular expression for exactly this text, which both Python and llguidance read."""
    return "".join(
        one if one.isalnum() or one in '_<>="' or not one.isascii() else f"\\x{ord(one):02x}" for one in text
    )


@lru_cache(maxsize=1024)
def can_enforce(schema_source: str) -> bool:
    try:
        return bool((lark := Lark()).grammar(lark.json(json.loads(schema_source))))
    except RequestError:
        return False


def first_line(message: str) -> str:
    """llguidance goes on to quote the Lark, which the user never wrote."""
    line = message.strip().partition("\n")[0]
    return (line.partition("): ")[2] if line.startswith("at ") else line)[:300]


def _checked_size(source: str) -> str:
    if len(source) > MAX_GRAMMAR_BYTES:
        raise RequestError(f"the grammar or schema is larger than {MAX_GRAMMAR_BYTES >> 10} KiB: simplify it")
    return source
