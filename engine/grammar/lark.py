"""Builds Lark grammars, and refuses the ones that llguidance cannot enforce."""

import json
from typing import Any

from ..errors import RequestError
from ..requests.json_input import count_values
from .deep_stack import on_deep_stack
from .gbnf import gbnf_rules

MAX_GRAMMAR_BYTES = 256 << 10
_MAX_LARK_BYTES = 384 << 10  # one step may carry 64 of them
MAX_SCHEMA_DEPTH = 32
MAX_SCHEMA_REFERENCES = 200

ANY_TEXT = "(?s:.*)"

# Bounded, or a weak model can pad its JSON with whitespace for ever.
_JSON_OPTIONS = {"whitespace_pattern": r"( |\n[ \t]{0,20})"}


class Lark:
    """Methods return expressions, and collect the rules that those need."""

    def __init__(self) -> None:
        self._rules: list[str] = []

    def rule(self, body: str, attributes: str = "") -> str:
        name = f"part{len(self._rules)}"
        self._rules.append(f"{name}{attributes}: {body}")
        return name

    def text(self, text: str) -> str:
        return json.dumps(text, ensure_ascii=False)

    def text_through(self, marker: str) -> str:
        """Any text, up to and including the first `marker`."""
        escaped = "".join(letter if letter.isalnum() else f"\\x{{{ord(letter):x}}}" for letter in marker)
        return self.rule(f"/{ANY_TEXT}{escaped}/", "[lazy]")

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


def first_line(message: str) -> str:
    """llguidance goes on to quote the Lark, which the user never wrote."""
    line = message.strip().partition("\n")[0]
    return (line.partition("): ")[2] if line.startswith("at ") else line)[:300]


def _checked_size(source: str) -> str:
    if len(source) > MAX_GRAMMAR_BYTES:
        raise RequestError(f"the grammar or schema is larger than {MAX_GRAMMAR_BYTES >> 10} KiB: simplify it")
    return source
