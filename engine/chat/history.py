"""Reshapes a history for templates that would refuse it, or leave part of it out."""

import json
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, groupby
from typing import NamedTuple

from ..grammar.schema_options import properties_of, required_of
from ..requests.request import Message, Tool
from .formats import CallFormat

_TOOLS_PROMPT = "You can call these functions:\n{tools}\n\nTo call one, reply in this form:\n{example}"
_RESULTS_PROMPT = "\nIts result then comes to you in <tool_response> tags."


class CallShape(NamedTuple):
    """What a template needs of a message with calls. DeepSeek R1's needs both."""

    has_null_content: bool = False
    has_text_arguments: bool = False

    def given(self, messages: Sequence[Message]) -> list[Message]:
        result = []
        for message in messages:
            if "tool_calls" in message and self.has_text_arguments:
                message = message | {"tool_calls": list(map(_with_text_arguments, message["tool_calls"]))}
            if "tool_calls" in message and self.has_null_content:
                result += [{"role": "assistant", "content": message["content"]}] * bool(message["content"])
                message = message | {"content": None}
            result.append(message)
        return result


def with_one_system_message(messages: Sequence[Message], keeps_later_ones: bool) -> list[Message]:
    """Joins those at the start. Later ones become the user's: at the front, they would spoil the prefix cache."""
    first = next((at for at, message in enumerate(messages) if message["role"] != "system"), len(messages))
    later = [one if keeps_later_ones or one["role"] != "system" else one | {"role": "user"} for one in messages[first:]]
    return [_joined(messages[:first]), *later] if first else later


def with_paired_calls(messages: Sequence[Message], form: CallFormat) -> list[Message]:
    """Each result follows its call, in the calls' order, and has its name. One with no call becomes the user's."""
    result, numbers = list[Message](), count()
    for turn, answers in _turns(messages):
        calls, pairs = turn.get("tool_calls", []), list[tuple[Message, list[Message]]]()
        paired_answers, others = _pair(calls, answers)
        for call, answer in zip(calls, paired_answers, strict=True):
            name, number = call["function"]["name"], next(numbers)
            identifier = form.history_id(name, number) if form.history_id else call["id"] or f"call_{number}"
            paired = [answer | {"tool_call_id": identifier, "name": name}] if answer else []
            pairs.append((call | {"id": identifier}, paired))
        if form.next_opening or not pairs:
            result += [turn | ({"tool_calls": [call for call, _ in pairs]} if pairs else {})] if turn else []
            result += [answer for _, paired in pairs for answer in paired]
        else:  # the template takes one call a turn
            for at, (call, paired) in enumerate(pairs):
                result += [({"role": "assistant", "content": ""} if at else turn) | {"tool_calls": [call]}, *paired]
        result += [{"role": "user", "content": _tagged_result(one)} for one in others]
    return result


def with_thinking_key(messages: Sequence[Message]) -> list[Message]:
    """gpt-oss's name for it. Its template refuses a call that has both thinking and content."""
    return [
        one | {"thinking": one["reasoning_content"]}
        if "reasoning_content" in one and not (one["content"] and "tool_calls" in one)
        else one
        for one in messages
    ]


def with_calls_as_text(messages: Sequence[Message]) -> list[Message]:
    """For templates that know no tools."""
    turns: list[tuple[str, list[str]]] = []
    for message in messages:
        role, parts = message["role"], [message["content"]]
        if role == "tool":
            role, parts = turns.pop() if turns and turns[-1][0] == "user" else ("user", [])
            parts.append(_tagged_result(message))
        for call in message.get("tool_calls", ()):
            parts.append(f"<tool_call>\n{json.dumps(call['function'], ensure_ascii=False)}\n</tool_call>")
        turns.append((role, parts))
    return [{"role": role, "content": "\n".join(filter(None, parts))} for role, parts in turns]


def with_tools_explained(
    messages: Sequence[Message], tools: Sequence[Tool], example: str, tags_results: bool
) -> list[Message]:
    listing = "\n".join(json.dumps(tool.as_openai()["function"], ensure_ascii=False) for tool in tools)
    text = _TOOLS_PROMPT.format(tools=listing, example=example) + _RESULTS_PROMPT * tags_results
    first = int(messages[0]["role"] == "system")
    return [_joined([*messages[:first], {"role": "system", "content": text}]), *messages[first:]]


def alternating(messages: Sequence[Message]) -> list[Message]:
    """The user's turns and the assistant's alternate, and the user's come first."""
    result: list[Message] = []
    for role, group in groupby(messages, lambda message: message["role"]):
        before = result[-1]["role"] if result else "system"
        if role == "assistant" and before == "system":
            result.append({"role": "user", "content": "..."})
        elif role == "user" and (before == "tool" or "tool_calls" in (result or [{}])[-1]):
            result.append({"role": "assistant", "content": "..."})
        turns = list(group)
        if role == "tool":
            result += turns
        elif (turn := _joined(turns))["content"] or "tool_calls" in turn or role != "assistant":
            result.append(turn)
        else:
            result.append(turn | {"content": "..."})
    return result if result[-1]["role"] != "system" else [*result, {"role": "user", "content": "..."}]


def without_system_role(messages: Sequence[Message]) -> list[Message]:
    return alternating([one | {"role": "user"} if one["role"] == "system" else one for one in messages])


def with_plain_schema(tool: Tool) -> Tool:
    """For a template that trips over a schema: each parameter has a type, and the rest in its description."""
    properties = {}
    for name, schema in properties_of(tool.parameters).items():
        kind = schema["type"] if isinstance(schema, dict) and isinstance(schema.get("type"), str) else "string"
        properties[name] = {"type": kind, "description": json.dumps(schema, ensure_ascii=False)}
    return replace(
        tool, parameters={"type": "object", "properties": properties, "required": required_of(tool.parameters)}
    )


def _pair(calls: Sequence[Message], answers: list[Message]) -> tuple[list[Message | None], list[Message]]:
    """(each call's result, the results that are left). By id, then by the tool's name, and last by their order."""
    paired: list[Message | None] = [None] * len(calls)
    for field, wanted in (
        ("tool_call_id", [call["id"] for call in calls]),
        ("name", [call["function"]["name"] for call in calls]),
        ("role", ["tool"] * len(calls)),
    ):
        waiting, left = defaultdict[str | None, deque[int]](deque), []
        for at, key in enumerate(wanted):
            waiting[key] += [at] * (paired[at] is None)
        for answer in answers:
            if places := waiting[answer.get(field)]:
                paired[places.popleft()] = answer
            else:
                left.append(answer)
        answers = left
    return paired, answers


def _turns(messages: Sequence[Message]) -> Iterator[tuple[Message, list[Message]]]:
    """Each message with the tool results that follow it. A system message among those comes after them."""
    turn, answers, notes = {}, list[Message](), list[Message]()
    for message in [*messages, {"role": "user"}]:
        if message["role"] == "tool":
            answers.append(message)
        elif message["role"] == "system" and "tool_calls" in turn:
            notes.append(message)
        else:
            yield turn, answers
            yield from ((note, []) for note in notes)
            turn, answers, notes = message, [], []


def _joined(messages: Sequence[Message]) -> Message:
    calls = [call for message in messages for call in message.get("tool_calls", ())]
    content = "\n\n".join(message["content"] for message in messages if message["content"])
    return messages[-1] | {"content": content} | ({"tool_calls": calls} if calls else {})


def _with_text_arguments(call: Message) -> Message:
    function = call["function"]
    return call | {"function": function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}}


def _tagged_result(message: Message) -> str:
    return f"<tool_response>\n{message['content']}\n</tool_response>"
