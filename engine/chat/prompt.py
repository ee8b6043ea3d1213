"""From a chat to the text of its prompt, and to what its answer may hold."""

import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..errors import RequestError
from ..requests.request import Chat, Message, Tool
from . import history
from .expectation import Expectation, Start
from .formats import GENERIC, GPT_OSS
from .messages import with_whole_characters
from .template import ChatTemplate, UnfitMessagesError

_END_OF_PREFILL = f"\ufdd1{secrets.randbits(64)}\ufdd1"
_EXAMPLE = f"\ufdd2{secrets.randbits(64)}\ufdd2"  # stands for a call's form, whose control tokens must not be escaped
_TEMPLATE_LEVELS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # templates know three
_BUDGETS = {"minimal": 256, "low": 2048, "medium": 8192}  # in tokens, for a template that knows no levels
_LEVEL_VARIABLES = ("reasoning_effort", "reasoning_strength")
THINKING_VARIABLES = ("enable_thinking", *_LEVEL_VARIABLES)  # that a request's effort or budget sets


def render_chat(
    template: ChatTemplate, chat: Chat, messages: Sequence[Message], adds_space: bool
) -> tuple[str, Expectation]:
    """`messages` are the chat's, checked, or the latest of them. `adds_space` is the tokenizer's."""
    form, thought, last = template.format, template.format.thought, messages[-1]
    tools, variables = _tools_and_variables(template, chat)
    expected = Expectation(
        form,
        tools=[tool for tool in tools if chat.forced_tool in (None, tool.name)],
        must_call=chat.must_call,
        has_one_call=not chat.parallel_tool_calls or chat.forced_tool is not None,
    )
    begun_thought = ""
    if chat.continues:
        if len(messages) < 2:
            raise RequestError("there is only an assistant's message: put a user's before it")
        begun = last["content"]
        if thought and begun.lstrip().startswith(thought.opening):
            begun_thought = begun.lstrip()
        elif thought and not begun and "reasoning_content" in last:
            begun_thought = thought.opening + last["reasoning_content"]
        elif begun:
            return _continued(template, messages, tools, variables), expected
        messages = messages[:-1]
    text = _fitted(template, messages, tools, variables, opens_turn=True)
    ending = text.rstrip()
    if thought and begun_thought:
        words, closing, content = begun_thought.removeprefix(thought.opening).partition(thought.closing)
        text = ending.removesuffix(thought.opening) if ending.endswith(thought.opening) else text
        text += thought.opening + template.escaped(words) + closing + template.escaped(content)
        start = Start.IN_CONTENT if content.strip() else Start.AFTER_THOUGHT if closing else Start.IN_THOUGHT
        return text, replace(expected, start=start, continues_thought=bool(words.strip()))
    if not thought or (ending.endswith(thought.closing) and not form.channels):
        return text, replace(expected, start=Start.AFTER_THOUGHT, trims_start=adds_space or bool(tools))
    start = Start.IN_THOUGHT if ending.endswith(thought.opening) else Start.OPEN
    return text, replace(expected, start=start, trims_start=True)


def render_history(template: ChatTemplate, chat: Chat, messages: Sequence[Message]) -> str:
    """The messages alone, with no turn opened after them."""
    return _fitted(template, messages, *_tools_and_variables(template, chat), opens_turn=False)


def thinking_tokens(template: ChatTemplate, chat: Chat) -> int | None:
    """The most that its thought may have."""
    if chat.reasoning_effort == "none":
        return 0
    if chat.thinking_budget is not None or template.format.channels:  # those families know the levels
        return chat.thinking_budget
    return _BUDGETS.get(chat.reasoning_effort or "")


def _tools_and_variables(template: ChatTemplate, chat: Chat) -> tuple[list[Tool], dict[str, Any]]:
    tools = [replace(one, **with_whole_characters(vars(one))) for one in chat.offered_tools]
    return tools, _thinking_variables(template, chat) | with_whole_characters(dict(chat.template_kwargs))


def _thinking_variables(template: ChatTemplate, chat: Chat) -> dict[str, Any]:
    effort, variables = chat.reasoning_effort, {}
    if effort or chat.thinking_budget is not None:
        variables["enable_thinking"] = effort != "none" and chat.thinking_budget != 0
    if effort:
        is_known = effort == "max" and "'max'" in template.source
        variables |= dict.fromkeys(_LEVEL_VARIABLES, effort if is_known else _TEMPLATE_LEVELS.get(effort, effort))
    return variables


def _continued(
    template: ChatTemplate, messages: Sequence[Message], tools: list[Tool], variables: dict[str, Any]
) -> str:
    """The prompt up to the end of the last message's content."""
    *earlier, last = messages
    marked = [*earlier, last | {"content": _END_OF_PREFILL}]
    text, found, _ = _fitted(template, marked, tools, variables, opens_turn=False).partition(_END_OF_PREFILL)
    if not found:
        raise RequestError("the model's chat template leaves the last message out: end messages with a user's")
    if (thought := template.format.thought) and text.rstrip().endswith(thought.opening):
        text += thought.closing
    return text + template.escaped(last["content"])


def _fitted(
    template: ChatTemplate, messages: Sequence[Message], tools: list[Tool], variables: dict[str, Any], opens_turn: bool
) -> str:
    """Renders the history as it is if the template takes it, and otherwise in ever plainer shapes."""
    form = template.format.calls
    messages = messages if form is GENERIC else history.with_paired_calls(messages, form)
    has_later_system = any(one["role"] == "system" for one in messages[1:])
    messages = history.with_one_system_message(messages, has_later_system and template.keeps_later_system_messages)
    messages = history.with_calls_as_text(messages) if form is GENERIC else messages
    shape = template.call_shape if any("tool_calls" in message for message in messages) else history.CallShape()
    if template.format is GPT_OSS:
        messages = history.with_thinking_key(messages)
    if tools and form.example and (form is GENERIC or not template.lists_tools):
        messages = history.with_tools_explained(messages, tools, _EXAMPLE, tags_results=form is GENERIC)
    elif tools:
        variables = variables | {"tools": [tool.as_openai() for tool in tools]}
    refusals = []
    for reshape in list, history.alternating, history.without_system_role:
        for plain_schemas in (False, True)[: 1 + bool(tools)]:
            listed = {"tools": [history.with_plain_schema(one).as_openai() for one in tools]} if plain_schemas else {}
            try:
                return template.render(shape.given(reshape(messages)), variables | listed, opens_turn).replace(
                    _EXAMPLE, form.example
                )
            except UnfitMessagesError as refusal:
                refusals.append(refusal)
    raise refusals[0]
