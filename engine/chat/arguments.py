"""Reads a call's arguments in the model's own syntax, and gives them out as JSON while they arrive."""

import json
import math
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..grammar.lark import literal_pattern
from ..grammar.schema_options import Schema, fits, options_of, other_properties, properties_of, required_of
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
        return json.loads(source, parse_constant=_finite, parse_float=_finite)
    except (ValueError, RecursionError):
        return NOT_JSON


def is_free_text(option: Schema) -> bool:
    """Whether a bare value may be any string. If not, whitespace around it does not count."""
    return option["type"] == "string" and not all(word and word == word.strip() for word in option.get("enum", [""]))


def is_valid(arguments: dict[str, Any], tool: Tool) -> bool:
    """As far as the grammar would have checked."""
    root = tool.parameters
    given = {name: value for name, value in arguments.items() if value is not None or name in required_of(root)}
    with suppress(RecursionError):
        return any(fits(given, shape, root, tool.is_closed) for shape in options_of(root, root))
    return False


def _finite(source: str) -> float:
    if not math.isfinite(number := float(source)):
        raise ValueError(source)
    return number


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
    # A bare key may hold colons and commas. It ends at the colon that a value follows.
    mark, value = re.escape(quote), r"[-0-9{\[]|(?:true|false|null|None)\s*[,}]"
    key = re.compile(rf"\s*(?:(?=}}|{mark})|([^\s}}<][^<]*?)\s*:(?=\s*(?:{mark}|{value})))")
    nesting, word = "", list[str]()
    while marker := (yield from text.until([quote, *"{}[],:"], word.append)):
        bare, _ = "".join(word).strip(), text.take(len(marker))
        word.clear()
        emit(PYTHON_WORDS.get(bare, bare))
        if marker == quote:
            yield from _bare_string(text, [quote], emit)
            continue
        emit(marker + " " * (marker in ",:"))
        if not (nesting := nesting[:-1] if marker in "}]" else nesting + marker * (marker in "{[")):
            return
        if marker in "{," and nesting[-1] == "{" and (found := (yield from text.match(key))) and found[1]:
            emit(f"{_string(found[1])}: ")
    raise Mismatch


def _tags(text: Scanner, form: TaggedArguments, tail: str, tool: Tool, emit: Emit) -> Waiting[None]:
    root, separator = tool.parameters, ""
    shapes = options_of(root, root)
    names = dict.fromkeys(name for shape in shapes for name in properties_of(shape))
    keys, endings = "|".join([*map(literal_pattern, names), OTHER_KEY]), (f"({pattern(one)})" for one in form.after_key)
    tag = re.compile(f"{SPACE}(?:(?={tail})|{pattern(form.before_key)}({keys})(?:{'|'.join(endings)}))")
    emit("{")
    while (found := (yield from text.match(tag))) and (name := found[1]) is not None:
        emit(f"{separator}{_string(name)}: ")
        shapes = ([shape for shape in shapes if name in properties_of(shape)] or shapes)[:_MAX_SHAPES]
        by_shape = [options_of(properties_of(one).get(name, other_properties(one, False)), root) for one in shapes]
        options = [option for options in by_shape for option in options]
        is_optional = not all(name in required_of(shape) for shape in shapes)
        says_string = None if len(form.after_key) == 1 else found[2] is not None
        if any(map(is_free_text, options)) and (says_string or (says_string is None and _is_only_text(options))):
            yield from _text_or_null(text, form, [] if says_string else _nulls(options, is_optional), emit)
        else:
            emit(
                source := _typed((yield from _bare_value(text, form, options)), options, root, is_optional, says_string)
            )
            # In a union of objects, one argument may decide the types of the others.
            value = loaded(source)
            shapes = [one for one, its in zip(shapes, by_shape, strict=True) if _fits_any(value, its, root)] or shapes
        separator = ", "
    if not found:
        raise Mismatch
    emit("}")


def _is_only_text(options: list[Schema]) -> bool:
    return all(option["type"] in ("string", "null") for option in options)


def _nulls(options: list[Schema], is_optional: bool) -> list[str]:
    """The bare words that stand for null."""
    is_nullable, words = any(one["type"] == "null" for one in options), _words(options)
    return [word for word in ["null"] * (is_optional or is_nullable) + ["None"] * is_nullable if word not in words]


def _words(options: list[Schema]) -> list[str]:
    return [word for option in options if option["type"] == "string" for word in option.get("enum", [])]


def _fits_any(value: Any, options: list[Schema], root: Schema) -> bool:
    with suppress(RecursionError):
        return value is not NOT_JSON and any(fits(value, option, root) for option in options)
    return False


def _bare_value(text: Scanner, form: TaggedArguments, options: list[Schema]) -> Waiting[str]:
    parts, end = list[str](), form.value_end
    if not any(map(is_free_text, options)):
        yield from _through(text, [end.lstrip()], parts.append)
        return "".join(parts).strip()
    yield from _through(text, [end, *form.loose_ends], parts.append)
    return "".join(parts).removeprefix("\n" * end.startswith("\n"))


def _typed(given: str, options: list[Schema], root: Schema, is_optional: bool, says_string: bool | None) -> str:
    """As JSON. Where a string would do, it is anything else only if it fits the schema as that."""
    bare = given.strip()
    if bare in _nulls(options, is_optional):
        return "null"
    value, is_text = loaded(source := PYTHON_WORDS.get(bare, bare)), any(map(is_free_text, options))
    if says_string is not False and (bare in _words(options) or (is_text and isinstance(value, str))):
        return _string(given)
    return source if (_fits_any(value, options, root) if is_text else value is not NOT_JSON) else _string(given)


def _text_or_null(text: Scanner, form: TaggedArguments, nulls: list[str], emit: Emit) -> Waiting[None]:
    end, margin = form.value_end, "\n" * form.value_end.startswith("\n")
    for whole, value in {end: '""', **{margin + word + end: "null" for word in nulls}}.items():
        if (yield from text.accept(whole)):
            emit(value)
            return
    yield from text.accept(margin)
    yield from _bare_string(text, [end, *form.loose_ends], emit)


def _bare_string(text: Scanner, ends: list[str], emit: Emit) -> Waiting[None]:
    emit('"')
    yield from _through(text, ends, lambda part: emit(_string(part)[1:-1]))
    emit('"')


def _through(text: Scanner, ends: list[str], emit: Emit) -> Waiting[None]:
    """Of a loose end, only the closing tag is taken."""
    if not (end := (yield from text.until(ends, emit))):
        raise Mismatch
    text.take(len(end if end == ends[0] else ends[0].lstrip()))


def _string(value: str) -> str:
    return json.dumps(value, ensure_ascii=False)
