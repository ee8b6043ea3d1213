"""Flattens a tool's JSON schema into plain alternatives. What it does not follow, it leaves loose, never stricter."""

from collections.abc import Iterator
from itertools import islice
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

TYPES = ("string", "number", "boolean", "null", "array", "object")
_MORE_PROPERTIES = ("patternProperties", "dependentSchemas", "dependencies", "if", "unevaluatedProperties")
_MAX_OPTIONS = 256
_MAX_VISITS = 50_000  # to schemas, and to the keys of those that are merged
_MAX_DEPTH = 32


class _TooIntricate(Exception):
    pass


def options_of(schema: Any, root: Schema) -> list[Schema]:
    """A valid value fits one of them. Each has one `type` and no reference or combinator at its top.

    An `enum`, if there is one, holds values of that type.
    """
    try:
        flat = _Flattener(root).flatten(schema, 0)
    except _TooIntricate:
        flat = [{}]
    return [option for one in flat for option in _by_type(one)] or list(_by_type({}))


def fits(value: Any, option: Schema, root: Schema, is_closed: bool = False) -> bool:
    """Whether a value has the types, keys and enum values that one of `options_of` asks for."""

    def fits_any(item: Any, schema: Any) -> bool:
        return schema is not False and (
            not isinstance(schema, dict) or any(fits(item, one, root) for one in options_of(schema, root))
        )

    if option["type"] == "integer":
        return type(value) is int
    if option["type"] != type_of(value) or value not in option.get("enum", [value]):
        return False
    if isinstance(value, list) and "prefixItems" not in option:
        return all(fits_any(item, option.get("items")) for item in value)
    if isinstance(value, dict):
        named, others = properties_of(option), other_properties(option, is_closed)
        return value.keys() >= {*required_of(option)} and all(
            fits_any(value[key], named.get(key, others)) for key in value
        )
    return True


def other_properties(schema: Schema, is_closed: bool) -> Any:
    """The schema of the properties that it does not name, or False if there may be none."""
    return any(name in schema for name in _MORE_PROPERTIES) or schema.get("additionalProperties", not is_closed)


def type_of(value: Any) -> str:
    kinds = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}
    return kinds.get(type(value), "null")


def properties_of(schema: Schema) -> Schema:
    """With those that are only named as required."""
    return dict.fromkeys(required_of(schema), True) | _field(schema, "properties", dict)


def required_of(schema: Schema) -> list[str]:
    return list(dict.fromkeys(name for name in _field(schema, "required", list) if isinstance(name, str)))


class _Flattener:
    def __init__(self, root: Schema) -> None:
        self._root, self._visits = root, 0

    def flatten(self, schema: Any, depth: int) -> list[Schema]:
        self._visits += 1
        if depth > _MAX_DEPTH or self._visits > _MAX_VISITS:
            raise _TooIntricate
        if not isinstance(schema, dict):
            return [{}]
        # A value fits one member of each group.
        groups = [[part] for part in _field(schema, "allOf", list)]
        groups += filter(None, (_field(schema, "anyOf", list), _field(schema, "oneOf", list)))
        if reference := _field(schema, "$ref", str):
            groups.append([self._target(reference)])
        options = [schema]
        for group in groups:
            members = [option for member in group for option in self.flatten(member, depth + 1)]
            options = list(islice((self._both(a, b) for a in options for b in members), _MAX_OPTIONS + 1))
            if len(options) > _MAX_OPTIONS:
                raise _TooIntricate
        return options + [{"type": "null"}] * (schema.get("nullable") is True)

    def _target(self, reference: str) -> Any:
        start, *path = unquote(reference).split("/")
        found: Any = self._root if start == "#" else None
        for step in path:
            found = {str(at): one for at, one in enumerate(found)} if isinstance(found, list) else found
            found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
        return found

    def _both(self, first: Schema, second: Schema) -> Schema:
        """Where both have a keyword, one of the two is enforced."""
        properties = _field(first, "properties", dict) | _field(second, "properties", dict)
        required = required_of(first) + required_of(second)
        self._visits += len(first) + len(second) + len(properties) + len(required)
        if self._visits > _MAX_VISITS:
            raise _TooIntricate
        return first | second | {"properties": properties, "required": required}


def _by_type(schema: Schema) -> Iterator[Schema]:
    values = [schema["const"]] if "const" in schema else _field(schema, "enum", list)
    if values:
        for kind in dict.fromkeys(map(type_of, values)):
            listed = {} if kind in ("array", "object") else {"enum": [one for one in values if type_of(one) == kind]}
            yield {"type": kind} | listed
        return
    named = _field(schema, "type", list) or [schema.get("type")]
    for kind in dict.fromkeys(named) if all(kind in (*TYPES, "integer") for kind in named) else TYPES:
        yield {key: value for key, value in schema.items() if key != "enum"} | {"type": kind}


def _field(schema: Schema, name: str, kind: type) -> Any:
    return schema[name] if isinstance(schema.get(name), kind) else kind()
