"""Lark for the values in a tool call. llguidance's own JSON fixes the order of keys, which would change valid calls."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from .lark import ANY_TEXT, Lark, can_enforce, literal_pattern
from .schema_options import Schema, options_of, other_properties, properties_of, required_of

PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # templates print these for bare values

_SPACE = r"[ \t\r\n]{0,40}"
_INTEGER = "-?(0|[1-9][0-9]*)"
_NUMBER = _INTEGER + r"(\.[0-9]+)?([eE][+-]?[0-9]+)?"
_LETTER = r'([^"\\\x00-\x1f]|\\["\\\x2fbfnrt]|\\u[0-9a-fA-F]{4}(\\u[dD][c-fC-F][0-9a-fA-F]{2})?)'
_BARE_KEY = r"[^\s:{}<][^\n:{}<]{0,127}"
_BITS = 64  # of a rule's parameter, which records the keys that an object has had
_MAX_DEPTH = 32
_MAX_COUNT = 256  # longer limits on strings and arrays are left loose
_FORMATS = ("date", "time", "date-time", "duration", "uuid", "ipv4", "ipv6")
_INTEGER_LIMITS = ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf")


class Values:
    """For one tool. With a `quote`, keys are bare and strings stand unescaped between two of it."""

    def __init__(self, lark: Lark, root: Schema, quote: str = "") -> None:
        self._lark, self._root, self._quote = lark, root, quote
        self._rules: dict[int, str] = {}  # by a schema's identity, so that one may refer to itself
        self._comma, self._colon = lark.regex(f"{_SPACE},{_SPACE}"), lark.regex(f"{_SPACE}:{_SPACE}")

    def value(self, schema: Any, depth: int = 0) -> str:
        if not isinstance(schema, dict) or not schema or depth > _MAX_DEPTH:
            return self._anything()
        if id(schema) not in self._rules:
            options = options_of(schema, self._root)
            if not any(option["type"] in ("array", "object") for option in options):
                return self._lark.rule(" | ".join(map(self.option, options)))
            name = self._rules[id(schema)] = self._lark.reserve()
            self._lark.define(name, " | ".join(self.option(option, depth + 1) for option in options))
        return self._rules[id(schema)]

    def option(self, schema: Schema, depth: int = 0) -> str:
        """For one of `options_of`."""
        lark, kind = self._lark, schema["type"]
        if "enum" in schema:
            return self._one_of(schema["enum"])
        if kind == "object":
            return self.object(schema, is_closed=False, depth=depth)
        if kind == "array":
            return self._array(schema, depth)
        if kind == "string":
            return self._string(schema)
        if kind == "integer":
            exact = [name for name in _INTEGER_LIMITS if type(schema.get(name)) is int and abs(schema[name]) < 2**53]
            return self._limited(schema, exact) or lark.regex(_INTEGER)
        return lark.regex(_NUMBER) if kind == "number" else self._one_of([None] if kind == "null" else [True, False])

    def object(self, schema: Schema, is_closed: bool, depth: int = 0) -> str:
        lark = self._lark
        members = {
            name: f"{self._key(name)} {self._colon} {self.value(value, depth)}"
            for name, value in properties_of(schema).items()
        }
        other, others = "", other_properties(schema, is_closed)
        if others is not False:
            key = self._other_key(list(map(self._key_pattern, members)))
            other = f"{key} {self._colon} {self.value(others, depth)}"
        opening, closing = lark.regex(literal_pattern("{") + _SPACE), lark.regex(_SPACE + literal_pattern("}"))
        return lark.rule(f"{opening} {any_order(lark, members, required_of(schema), other, self._comma, closing)}")

    def _anything(self) -> str:
        name = "any_quoted_value" if self._quote else "any_value"
        if self._lark.claim(name):
            self._lark.define(name, " | ".join(map(self.option, options_of({}, {}))))
        return name

    def _array(self, schema: Schema, depth: int) -> str:
        lark, item = self._lark, self.value(None if "prefixItems" in schema else schema.get("items"), depth)
        least, most = _counts(schema, "minItems", "maxItems")
        more = "" if most == 1 else f"({self._comma} {item}){{{max(least - 1, 0)},{most - 1 if most else ''}}}"
        items = f"({item} {more}){'' if least else '?'}"
        return lark.rule(
            f"{lark.regex(literal_pattern('[') + _SPACE)} {items} {lark.regex(_SPACE + literal_pattern(']'))}"
        )

    def _string(self, schema: Schema) -> str:
        if quote := literal_pattern(self._quote):
            return self._lark.shortest(f"{quote}{ANY_TEXT}{quote}")
        least, most = _counts(schema, "minLength", "maxLength")
        # A pattern is left loose: llguidance would forbid valid escapes under it.
        limited = self._limited(schema, ["format"] * (schema.get("format") in _FORMATS))
        return limited or self._lark.regex(f'"{_LETTER}{{{least},{most or ""}}}"')

    def _limited(self, schema: Schema, keywords: Sequence[str]) -> str | None:
        limits = {"type": schema["type"]} | {name: schema[name] for name in keywords if name in schema}
        return self._lark.json(limits) if len(limits) > 1 and can_enforce(json.dumps(limits)) else None

    def _one_of(self, values: Sequence[Any]) -> str:
        if self._quote and isinstance(values[0], str):
            return self._lark.shortest(_either([self._quote + value + self._quote for value in values]))
        spellings = [spelling for value in values for spelling in _spellings(value)]
        return self._lark.regex(_either(spellings + ["None"] * bool(self._quote and values[0] is None)))

    def _other_key(self, named: list[str]) -> str:
        lark = self._lark
        if not self._quote:
            return lark.regex(f'"{_LETTER}*"', but_not=named)
        return f"({lark.regex(_BARE_KEY, named)} ({self._colon} {lark.regex('[A-Za-z_]+')})* | {self._string({})})"

    def _key(self, name: str) -> str:
        """A bare key is cut at its colons, or the greedy lexer would take a shorter key's colon for a part of it."""
        lark, parts = self._lark, [part.strip() for part in name.split(":")]
        if not self._quote or len(parts) == 1 or not all(parts):
            return lark.regex(self._key_pattern(name))
        bare = f" {self._colon} ".join(lark.regex(literal_pattern(part)) for part in parts)
        return f"({bare} | {lark.regex(literal_pattern(self._quote + name + self._quote))})"

    def _key_pattern(self, name: str) -> str:
        return _either([name, self._quote + name + self._quote] if self._quote else _spellings(name))


def any_order(
    lark: Lark,
    members: Mapping[str, str],
    required: Sequence[str],
    other: str,
    separator: str,
    ending: str,
    last: str = "",
) -> str:
    """Each member at most once, the required ones among them, and any number of `other`. Then `ending`.

    `last` is a member that brings its own ending.
    """
    ordered = [members[name] for name in dict.fromkeys([*required, *members])]
    counted, free = ordered[:_BITS], [*ordered[_BITS:], *filter(None, [other])]
    if not counted:
        return f"({other} ({separator} {other})*)? {ending}" if other else ending
    member, rest, needed = lark.reserve(), lark.reserve(), min(len(required), _BITS)
    once = [f"{body} {rest}::set_bit({bit}) %if bit_clear({bit})" for bit, body in enumerate(counted)]
    lark.define(f"{member}::_", "\n | ".join([*once, *(f"{body} {rest}::_" for body in free), *filter(None, [last])]))
    has_more = "" if free else f" %if not(is_ones([0:{len(counted)}]))"
    has_enough = f" %if is_ones([0:{needed}])" if needed else ""
    lark.define(f"{rest}::_", f"{separator} {member}::_{has_more}\n | {ending}{has_enough}")
    return lark.rule(f"{member}::0x0" + ("" if needed else f" | {ending}"))


def _counts(schema: Schema, least_name: str, most_name: str) -> tuple[int, int]:
    """0 stands for no limit."""
    given = (schema.get(name) for name in (least_name, most_name))
    least, most = (count if type(count) is int and 0 < count <= _MAX_COUNT else 0 for count in given)
    return least, most if most >= least else 0


def _spellings(value: Any) -> list[str]:
    whole = [str(int(value))] if isinstance(value, float) and value.is_integer() else []
    return [json.dumps(value, ensure_ascii=False), json.dumps(value), *whole]


def _either(texts: Sequence[str]) -> str:
    return "|".join(map(literal_pattern, dict.fromkeys(texts)))
