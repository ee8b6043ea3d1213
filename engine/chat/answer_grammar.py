"""The grammar of a whole answer. Thoughts are free. It may stop an invalid call but never changes a valid one."""

import json

from ..grammar.lark import ANY_TEXT, Lark, literal_pattern
from ..grammar.schema_options import Schema, options_of, other_properties, properties_of, required_of
from ..grammar.values import PYTHON_WORDS, Values, any_order
from ..requests.request import Tool
from .arguments import OTHER_KEY, is_free_text
from .expectation import Expectation, Start
from .formats import SPACE, TaggedArguments, pattern


def answer_rule(lark: Lark, expected: Expectation, content: str | None, checks_arguments: bool = True) -> str | None:
    """`content` is what the user demands of the content. None if the answer is wholly free."""
    is_free = content is None and not expected.must_call
    if is_free and (not expected.tools or expected.format.calls.is_bare):
        return None
    calls = _calls(lark, expected, checks_arguments) if expected.tools else None
    if expected.format.channels:
        return _messages(lark, expected, content, calls)
    options = [] if expected.must_call else [content or lark.regex(ANY_TEXT)]
    if calls and is_free:
        rests = (opening.partition(" ") for opening in expected.format.calls.opening)
        options += [f"{lark.text_through(first)} {_marker(lark, space + rest)} {calls}" for first, space, rest in rests]
    elif calls:
        options.append(f"{_marker(lark, *expected.format.calls.opening)} {calls}")
    answer, thought = lark.rule(" | ".join(options)), expected.format.thought
    if thought is None or expected.start not in (Start.OPEN, Start.IN_THOUGHT):
        return answer
    thinking = f"{lark.text_through(thought.closing)} {'' if is_free else lark.regex(SPACE)} {answer}"
    thinking += f" | {lark.regex(ANY_TEXT)}" * is_free  # a model may make its call in the thought, and end there
    if expected.start is Start.IN_THOUGHT:
        return thinking
    return f"{lark.shortest(SPACE + literal_pattern(thought.opening))} ({thinking}) | {answer}"


def _messages(lark: Lark, expected: Expectation, content: str | None, calls: str | None) -> str:
    thought, channels = expected.format.thought, expected.format.channels
    assert thought and channels
    header = lark.shortest(SPACE + pattern(*channels.content_headers))
    earlier, rest = lark.shortest(SPACE + literal_pattern(thought.opening)), lark.text_through(thought.closing)
    last = [f"{lark.regex(SPACE + pattern(*expected.format.calls.opening))} {calls}"] if calls else []
    if not expected.must_call:
        last.append(f"{header} ({content or lark.regex(ANY_TEXT)})")
        earlier += "" if content else f" | {header}"
    messages = f"(({earlier}) {rest})* ({' | '.join(last)})"
    if expected.start is Start.IN_CONTENT:
        return f"{lark.regex(ANY_TEXT)} | {rest} {messages}"
    return f"{rest} {messages}" if expected.start is Start.IN_THOUGHT else messages


def _calls(lark: Lark, expected: Expectation, checks_arguments: bool) -> str:
    """From the first call's name on."""
    form = expected.format.calls
    after_name = lark.regex(pattern(*form.after_name) + ("" if isinstance(form.arguments, TaggedArguments) else SPACE))
    options = []
    for tool in expected.tools:
        tool = tool if checks_arguments else Tool(tool.name, "", {"type": "object"}, is_closed=False)
        options.append(f"{lark.terminal(f'{lark.text(tool.name)} {after_name}')} ({_arguments(lark, expected, tool)})")
    call = lark.rule(" | ".join(options))
    closings = [f" {closing}" if closing else "" for closing in form.closing]
    if expected.has_one_call or not form.next_opening:
        return lark.rule(f"{call} {_marker(lark, *closings)}")
    # Whitespace may also end the answer, or writing it would force another call.
    more = f"({lark.regex(SPACE + pattern(*form.next_opening))} {call})*"
    return lark.rule(f"{call} {more} {lark.regex(pattern(*closings) + SPACE)}")


def _arguments(lark: Lark, expected: Expectation, tool: Tool) -> str:
    """With the call's tail."""
    form = expected.format.calls.arguments
    tail = _marker(lark, *(f" {tail}" for tail in expected.format.calls.tail if tail))
    shapes = [one for one in options_of(tool.parameters, tool.parameters) if one["type"] == "object"] or [{}]
    if isinstance(form, TaggedArguments):
        values = Values(lark, tool.parameters)
        return " | ".join(_tags(lark, form, values, shape, tool, tail) for shape in shapes)
    values = Values(lark, tool.parameters, form.quote)
    return " | ".join(f"{values.object(shape, tool.is_closed)} {tail}" for shape in shapes)


def _tags(lark: Lark, form: TaggedArguments, values: Values, shape: Schema, tool: Tool, tail: str) -> str:
    before, after = SPACE + pattern(form.before_key), pattern(*form.after_key)
    text, end = lark.text_through(form.value_end), lark.regex(SPACE + literal_pattern(form.value_end.lstrip()))
    required, members = required_of(shape), {}
    needed, text_keys = set(required), []
    keys = {name: before + literal_pattern(name) + after for name in properties_of(shape)}
    for name, schema in properties_of(shape).items():
        options = options_of(schema, tool.parameters)
        if any(map(is_free_text, options)):
            members[name] = f"{lark.regex(keys[name])} {text}"
            text_keys.append(lark.regex(keys[name]))
            continue
        spellings = [_bare(lark, values, option) for option in options] + ['"null"'] * (name not in needed)
        members[name] = f"{lark.regex(keys[name] + SPACE)} ({' | '.join(spellings)}) {end}"
    other = ""
    if other_properties(shape, tool.is_closed) is not False:
        other = f"{lark.regex(before + OTHER_KEY + after, but_not=list(keys.values()))} {text}"
    last = (
        f"({' | '.join(text_keys)}) {lark.text_through(form.loose_ends[-1])}" if text_keys and form.loose_ends else ""
    )
    return any_order(lark, members, required, other, "", tail, last)


def _bare(lark: Lark, values: Values, option: Schema) -> str:
    if option["type"] == "string":
        return " | ".join(map(lark.text, option["enum"]))
    allowed = map(json.dumps, option.get("enum") or {"boolean": [True, False], "null": [None]}.get(option["type"], []))
    words = {spelling: word for word, spelling in PYTHON_WORDS.items()}
    return " | ".join([values.option(option), *(lark.text(words[one]) for one in allowed if one in words)])


def _marker(lark: Lark, *alternatives: str) -> str:
    return lark.regex(pattern(*alternatives)) if any(alternatives) else ""
