"""How each model family writes its reasoning and its tool calls. The grammar and the parser both follow these.

A marker is literal text, but for the words in `_WILDCARDS`, and a space stands for optional whitespace.
A tuple holds alternatives.
"""

import re
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from functools import cache
from hashlib import blake2b

from ..grammar.lark import literal_pattern

SPACE = r"[ \t\r\n]{0,8}"  # bounded, or a weak model can pad a call for ever
_WILDCARDS = {" ": SPACE, "ANY_ID": "[0-9A-Za-z_.:-]{1,128}", "NUMBER": "[0-9]{1,6}"}


@dataclass(frozen=True)
class Thought:
    opening: str
    closing: str


@dataclass(frozen=True)
class Channels:
    """An answer is a run of messages, each with a header. A thought is one of them, and its closing parts them all."""

    content_headers: tuple[str, ...]


@dataclass(frozen=True)
class JsonArguments:
    """One object. With a `quote`, keys are bare and strings stand unescaped between two of it."""

    quote: str = ""


@dataclass(frozen=True)
class TaggedArguments:
    """A tag for each argument. Strings are bare, and other values are JSON."""

    before_key: str
    after_key: tuple[str, ...]  # of two, the first says that the value is a string, and the second that it is JSON
    value_end: str  # as it stands. If it begins with a line break, so does a value
    # Models may leave that line break out. A string then ends where a tag or the call's tail follows, as in these.
    loose_ends: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Calls are: opening NAME after_name ARGUMENTS tail (next_opening NAME after_name ARGUMENTS tail)* closing."""

    opening: tuple[str, ...]
    after_name: tuple[str, ...] = ("",)
    arguments: JsonArguments | TaggedArguments = JsonArguments()
    tail: tuple[str, ...] = ("",)
    next_opening: tuple[str, ...] = ()  # none if a turn has one call
    closing: tuple[str, ...] = ("",)
    is_bare: bool = False  # nothing marks a call, so it counts only if it is the whole answer
    example: str = ""  # for the system message, where the template does not list the tools
    history_id: Callable[[str, int], str] | None = None  # the id that the template wants for the nth call of a name

    @property
    def triggers(self) -> list[str]:
        """The text with which a call leaves the content."""
        return [opening.partition(" ")[0] for opening in self.opening]


@dataclass(frozen=True)
class ChatFormat:
    calls: CallFormat
    thought: Thought | None = None
    channels: Channels | None = None


def _nine_letters(name: str, number: int) -> str:
    return blake2b(f"{name} {number}".encode(), digest_size=5).hexdigest()[:9]


_NAME, _ARGUMENTS = '{ "name" : "', '" , "arguments" :'

HERMES = CallFormat(
    opening=(f"<tool_call> {_NAME}",),
    after_name=(_ARGUMENTS,),
    tail=("} </tool_call>",),
    next_opening=(f"<tool_call> {_NAME}",),
)
GENERIC = replace(HERMES, example='<tool_call>\n{"name": "NAME", "arguments": {...}}\n</tool_call>')
QWEN_XML = CallFormat(
    opening=("<tool_call> <function=", "<function="),
    after_name=(">",),
    arguments=TaggedArguments(
        "<parameter=", (">",), "\n</parameter>", ("</parameter>\n<parameter=", "</parameter>\n</function>")
    ),
    tail=("</function>",),
    next_opening=("</tool_call> <tool_call> <function=", "<tool_call> <function=", "<function="),
    closing=("</tool_call>", ""),
)
LLAMA_3 = CallFormat(
    opening=(_NAME, '{ "type" : "function" , "name" : "'),
    after_name=('" , "parameters" :', _ARGUMENTS),
    tail=("}",),
    is_bare=True,
)
GEMMA_4 = CallFormat(
    opening=("<|tool_call> call:",),
    arguments=JsonArguments(quote='<|"|>'),
    tail=("<tool_call|>",),
    next_opening=("<|tool_call> call:",),
)
GLM = CallFormat(
    opening=("<tool_call> ",),
    arguments=TaggedArguments("<arg_key>", ("</arg_key> <arg_value>",), "</arg_value>"),
    tail=("</tool_call>",),
    next_opening=("<tool_call> ",),
)
MINIMAX = CallFormat(
    opening=('<minimax:tool_call> <invoke name="',),
    after_name=('">',),
    arguments=TaggedArguments('<parameter name="', ('">',), "</parameter>"),
    tail=("</invoke>",),
    next_opening=('<invoke name="', '</minimax:tool_call> <minimax:tool_call> <invoke name="'),
    closing=("</minimax:tool_call>",),
)
KIMI = CallFormat(
    opening=("<|tool_calls_section_begin|> <|tool_call_begin|> functions.",),
    after_name=(":NUMBER <|tool_call_argument_begin|>",),
    tail=("<|tool_call_end|>",),
    next_opening=("<|tool_call_begin|> functions.",),
    closing=("<|tool_calls_section_end|>",),
    history_id="functions.{}:{}".format,
)
DEEPSEEK_V31 = CallFormat(
    opening=("<｜tool▁calls▁begin｜> <｜tool▁call▁begin｜>",),
    after_name=("<｜tool▁sep｜>",),
    tail=("<｜tool▁call▁end｜>",),
    next_opening=("<｜tool▁call▁begin｜>",),
    closing=("<｜tool▁calls▁end｜>",),
    example="<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>NAME<｜tool▁sep｜>{...}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
)
DEEPSEEK_R1 = replace(
    DEEPSEEK_V31,
    opening=("<｜tool▁calls▁begin｜> <｜tool▁call▁begin｜>function<｜tool▁sep｜>",),
    after_name=(" ```json",),
    tail=("``` <｜tool▁call▁end｜>",),
    next_opening=("<｜tool▁call▁begin｜>function<｜tool▁sep｜>",),
    example=DEEPSEEK_V31.example.replace("NAME<｜tool▁sep｜>{...}", "function<｜tool▁sep｜>NAME\n```json\n{...}\n```"),
)
DEEPSEEK_V32 = CallFormat(
    opening=('<｜DSML｜function_calls> <｜DSML｜invoke name="',),
    after_name=('">',),
    arguments=TaggedArguments(
        '<｜DSML｜parameter name="', ('" string="true">', '" string="false">'), "</｜DSML｜parameter>"
    ),
    tail=("</｜DSML｜invoke>",),
    next_opening=('<｜DSML｜invoke name="',),
    closing=("</｜DSML｜function_calls>",),
)
DEEPSEEK_V4 = replace(
    DEEPSEEK_V32, opening=('<｜DSML｜tool_calls> <｜DSML｜invoke name="',), closing=("</｜DSML｜tool_calls>",)
)
MISTRAL = CallFormat(
    opening=("[TOOL_CALLS] ",),
    after_name=("[ARGS]", "[CALL_ID]ANY_ID[ARGS]"),
    next_opening=("[TOOL_CALLS] ",),
    history_id=_nine_letters,
)
MISTRAL_NEMO = CallFormat(
    opening=(f"[TOOL_CALLS] [ {_NAME}",),
    after_name=(_ARGUMENTS,),
    tail=("}", ', "id" : "ANY_ID" }'),
    next_opening=(f", {_NAME}",),
    closing=("]",),
    history_id=_nine_letters,
)
NEMOTRON_V2 = replace(MISTRAL_NEMO, opening=(f"<TOOLCALL> [ {_NAME}",), closing=("] </TOOLCALL>",), history_id=None)

_CHANNELS = "<|channel|>commentary", "<|channel|>analysis"
_BODIES = tuple(f"{kind}<|message|>" for kind in ("", " json", " code", " <|constrain|> json"))
GPT_OSS = ChatFormat(
    CallFormat(
        opening=tuple(f"{channel} to=functions." for channel in ("", *_CHANNELS)),
        after_name=tuple(channel + body for channel in ("", *_CHANNELS) for body in _BODIES),
    ),
    Thought("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    Channels(tuple(f"<|channel|>{channel}{body}" for channel in ("final", "commentary") for body in _BODIES)),
)
_MUSE_CALL = 'to=ANY_ID<|message|> <atem:function_calls> <atem:invoke name="'
MUSE = ChatFormat(
    CallFormat(
        opening=(_MUSE_CALL,),
        after_name=('">',),
        arguments=TaggedArguments('<atem:parameter name="', ('">',), "</atem:parameter>"),
        tail=("</atem:invoke>",),
        next_opening=('<atem:invoke name="', f"</atem:function_calls> <|eom|><|start|>assistant {_MUSE_CALL}"),
        closing=("</atem:function_calls>",),
    ),
    Thought("to=self<|message|>", "<|eom|><|start|>assistant"),
    Channels(("to=user<|message|>", "<|message|>")),
)

# By what a template's source holds. The first that fits applies.
_WITH_CHANNELS = {
    ("<|channel|>", "<|message|>", "commentary", "functions."): GPT_OSS,
    ("<atem:invoke", "to=self"): MUSE,
}
_THOUGHTS: dict[tuple[str, ...], Thought] = {
    ("<|channel>thought",): Thought("<|channel>thought", "<channel|>"),
    ("[THINK]",): Thought("[THINK]", "[/THINK]"),
    ("</think>",): Thought("<think>", "</think>"),
}
_CALLS = {
    ("<|tool_call>call:",): GEMMA_4,
    ("<minimax:tool_call>",): MINIMAX,
    ("<|tool_call_argument_begin|>",): KIMI,
    ("｜DSML｜", "function_calls"): DEEPSEEK_V32,
    ("｜DSML｜",): DEEPSEEK_V4,
    ("<｜tool▁sep｜>", "```json"): DEEPSEEK_R1,
    ("<｜tool▁sep｜>",): DEEPSEEK_V31,
    ("[TOOL_CALLS]", "[ARGS]"): MISTRAL,
    ("[TOOL_CALLS]",): MISTRAL_NEMO,
    ("<TOOLCALL>",): NEMOTRON_V2,
    ("tools", "<tool_call>", "<arg_key>"): GLM,
    ("tools", "<tool_call>", "<function="): QWEN_XML,
    ("tools", "<tool_call>"): HERMES,
    ("tools", "ipython"): LLAMA_3,
}
_ALL_MARKERS = repr([astuple(one) for table in (_WITH_CHANNELS, _THOUGHTS, _CALLS) for one in table.values()])


def format_of(template: str) -> ChatFormat:
    def fits(marks: tuple[str, ...]) -> bool:
        return all(mark in template for mark in marks)

    if marks := next(filter(fits, _WITH_CHANNELS), None):
        return _WITH_CHANNELS[marks]
    return ChatFormat(
        _CALLS.get(next(filter(fits, _CALLS), ()), GENERIC), _THOUGHTS.get(next(filter(fits, _THOUGHTS), ()))
    )


def is_marker(spelling: str) -> bool:
    """Whether a control token is part of some format, so that the grammar and the parser must see its text."""
    return len(spelling) > 4 and spelling[0] in "<[｜" and spelling in _ALL_MARKERS


@cache
def pattern(*alternatives: str) -> str:
    """A regular expression that both Python and llguidance read."""
    parts = (re.split(f"({'|'.join(_WILDCARDS)})", marker) for marker in alternatives)
    return f"(?:{'|'.join(''.join(_WILDCARDS.get(part) or literal_pattern(part) for part in one) for one in parts)})"
