"""Reads a call's arguments in the model's own syntax, and gives them out as JSON while they arrive."""

import json
import re
from collections.abc import Callable
from typing import Any

from ..grammar.lark import literal_pattern
from ..grammar.schema_options import Schema, options_of, properties_of, required_of, type_of
from ..grammar.values import PYTHON_WORDS
from ..requests.request import Tool
from ..text.scanner import Scanner, Waiting
from .formats import SPACE, CallFormat, TaggedArguments, pattern

Emit = Callable[[str], object]

OTHER_KEY = r'[^<>"\n]{1,128}'
_MAX_SHAPES = 16  # of a tool's arguments, whose types for one name are looked up
NOT_JSON: Any = object()
_STRUCTURE, _STRING_END = re.compile(r'[{}\[\]"]'), re.compile(r'(?:[^"\\]++|\\.)*+(")?', re.DOTALL)


class Mismatch(Exception):
    """The text is no call, or has been cut short."""


def read_arguments(text: Scanner, form: CallFormat, tool: Tool, emit: Emit) -> Waiting[None]:
    if isinstance(form.arguments, TaggedArguments):
        return (yield from _tags(text, form.arguments, pattern(*form.tail), tool, emit))
    yield from text.skip_space()
    if not text.text.startswith("{"):
        raise Mismatch
    yield from _quoted(text, form.arguments.quote, emit) if form.arguments.quote else _json(text, emit)


def loaded(source: str) -> Any:
    """The value, or NOT_JSON."""
    try:
        return json.loads(source, parse_constant=int)  # which refuses NaN
    except (ValueError, RecursionError):
        return NOT_JSON


def is_free_text(option: Schema) -> bool:
    """Whether a bare value may be any string. If not, whitespace around it does not count."""
    return option["type"] == "string" and not all(word and word == word.strip() for word in option.get("enum", [""]))


def _json(text: Scanner, emit: Emit) -> Waiting[None]:
    depth = 0
    while (yield from text.has_more()):
        found = _STRUCTURE.search(text.text)
        emit(text.take(found.end() if found else len(text.text)))
        if found and found[0] == '"':
            yield from _json_string(text, emit)
        elif found and not (depth := depth + (1 if found[0] in "{[" else -1)):
            return
    raise Mismatch


def _json_string(text: Scanner, emit: Emit) -> Waiting[None]:
    while found := _STRING_END.match(text.text):
        emit(text.take(found.end()))
        if found[1] or text.is_last:
            return
        yield


def _quoted(text: Scanner, quote: str, emit: Emit) -> Waiting[None]:
    depth, word = 0, list[str]()
    while marker := (yield from text.until([quote, *"{}[],:"], word.append)):
        bare, _ = "".join(word).strip(), text.take(len(marker))
        word.clear()
        emit(_string(bare) if bare and marker == ":" else PYTHON_WORDS.get(bare, bare))
        if marker == quote:
            yield from _bare_string(text, quote, emit)
            continue
        emit(marker + " " * (marker in ",:"))
        if not (depth := depth + (marker in "{[") - (marker in "}]")):
            return
    raise Mismatch


def _tags(text: Scanner, form: TaggedArguments, tail: str, tool: Tool, emit: Emit) -> Waiting[None]:
    shapes, separator = options_of(tool.parameters, tool.parameters), ""
    names = dict.fromkeys(name for shape in shapes for name in properties_of(shape))
    keys, endings = "|".join([*map(literal_pattern, names), OTHER_KEY]), (f"({pattern(one)})" for one in form.after_key)
    tag = re.compile(f"{SPACE}(?:(?={tail})|{pattern(form.before_key)}({keys})(?:{'|'.join(endings)}))")
    emit("{")
    while (found := (yield from text.match(tag))) and (name := found[1]) is not None:
        emit(f"{separator}{_string(name)}: ")
        schemas = [properties_of(shape)[name] for shape in shapes if name in properties_of(shape)] or [{}]
        options = [option for schema in schemas[:_MAX_SHAPES] for option in options_of(schema, tool.parameters)]
        is_optional = not all(name in required_of(shape) for shape in shapes)
        says_string = None if len(form.after_key) == 1 else found[2] is not None
        yield from _tag_value(text, form.value_end, options, is_optional, says_string, emit)
        separator = ", "
    if not found:
        raise Mismatch
    emit("}")


def _tag_value(
    text: Scanner, end: str, options: list[Schema], is_optional: bool, says_string: bool | None, emit: Emit
) -> Waiting[None]:
    kinds = {"number" if option["type"] == "integer" else option["type"] for option in options}
    words = [word for option in options if option["type"] == "string" for word in option.get("enum", [None])]
    is_text = any(map(is_free_text, options))
    if is_text and (says_string or (says_string is None and kinds <= {"string", "null"})):
        nulls = [] if says_string else ["null"] * (is_optional or "null" in kinds) + ["None"] * ("null" in kinds)
        return (yield from _text_or_null(text, end, [word for word in nulls if word not in words], emit))
    parts, marker = list[str](), end if is_text else end.lstrip()
    if not (yield from text.until([marker], parts.append)):
        raise Mismatch
    text.take(len(marker))
    given = "".join(parts).removeprefix("\n" * end.startswith("\n"))
    bare = given.strip()
    source = PYTHON_WORDS.get(bare, bare)
    value, others = loaded(source), (kinds - {"string"}) | ({"null"} if is_optional and bare == "null" else set())
    if says_string is False and None in words:
        others.add("string")
    is_json = value is not NOT_JSON and type_of(value) in others and (bare not in words or says_string is False)
    emit(source if is_json else _string(given if is_text else bare))


def _text_or_null(text: Scanner, end: str, nulls: list[str], emit: Emit) -> Waiting[None]:
    margin = "\n" * end.startswith("\n")
    for whole, value in {end: '""', **{margin + word + end: "null" for word in nulls}}.items():
        if (yield from text.accept(whole)):
            emit(value)
            return
    yield from text.accept(margin)
    yield from _bare_string(text, end, emit)


def _bare_string(text: Scanner, end: str, emit: Emit) -> Waiting[None]:
    emit('"')
    if not (yield from text.until([end], lambda part: emit(_string(part)[1:-1]))):
        raise Mismatch
    text.take(len(end))
    emit('"')


def _string(value: str) -> str:
    return json.dumps(value, ensure_ascii=False)
