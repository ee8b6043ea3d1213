"""How each model family writes a tool call."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from ..grammar.lark import Lark
from ..requests.request import Message, Tool

Call = tuple[str, dict[str, Any]]  # (name, arguments)

_GENERIC_PROMPT = (
    "You can call these functions:\n{tools}\n\nTo call one, reply in this form:\n"
    '<tool_call>\n{{"name": "NAME", "arguments": {{...}}}}\n</tool_call>\n'
    "Its result then comes to you in <tool_response> tags."
)


class ToolFormat(ABC):
    opening = "<tool_call>"  # if empty, a call is the whole answer
    closing = "</tool_call>"

    @abstractmethod
    def rule(self, lark: Lark, tool: Tool) -> str:
        """What follows the opening, the closing included."""

    @abstractmethod
    def parse(self, body: str, tools: Sequence[Tool]) -> Call | None:
        """`body` lies between the opening and the closing."""


class Hermes(ToolFormat):
    """Hermes, Qwen2.5 and Qwen3: JSON between tags."""

    arguments_key = "arguments"

    def rule(self, lark: Lark, tool: Tool) -> str:
        margin = "\n" if self.opening else ""
        before = f'{margin}{{"name": {json.dumps(tool.name)}, "{self.arguments_key}": '
        return f"{lark.text(before)} {lark.json(tool.enforced_schema)} {lark.text('}' + margin + self.closing)}"

    def parse(self, body: str, tools: Sequence[Tool]) -> Call | None:
        call = _json_or(body, None)
        if not isinstance(call, dict) or call.get("name") not in [tool.name for tool in tools]:
            return None
        arguments = call.get("arguments", call.get("parameters", {}))
        return (call["name"], arguments) if isinstance(arguments, dict) else None


class Llama3(Hermes):
    """Bare JSON, one call per turn."""

    opening = closing = ""
    arguments_key = "parameters"


class Generic(Hermes):
    """For templates that know no tools: Hermes's format, explained in the system message."""

    def explain(self, messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
        turns: list[tuple[str, list[str]]] = []
        for message in messages:
            role, parts = message["role"], [message["content"]]
            if role == "tool":
                # Many templates insist that roles alternate.
                role, parts = turns.pop() if turns and turns[-1][0] == "user" else ("user", [])
                parts.append(f"<tool_response>\n{message['content']}\n</tool_response>")
            for call in message.get("tool_calls", ()):
                parts.append(f"{self.opening}\n{json.dumps(call['function'], ensure_ascii=False)}\n{self.closing}")
            turns.append((role, parts))
        plain = [{"role": role, "content": "\n".join(filter(None, parts))} for role, parts in turns]
        if not tools:
            return plain
        system = [plain.pop(0)["content"]] if plain[0]["role"] == "system" else []
        listing = "\n".join(json.dumps(tool.as_openai()["function"], ensure_ascii=False) for tool in tools)
        return [{"role": "system", "content": "\n\n".join([*system, _GENERIC_PROMPT.format(tools=listing)])}, *plain]


class Qwen35(ToolFormat):
    """Qwen3.5 and Qwen3-Coder: a tag per parameter. Strings are bare, and other values are JSON."""

    _VALUE_END = "\n</parameter>\n"

    def rule(self, lark: Lark, tool: Tool) -> str:
        parts = [lark.text(f"\n<function={tool.name}>\n")]
        definitions = {key: tool.parameters[key] for key in ("$defs", "definitions") if key in tool.parameters}
        for name, schema in _properties(tool).items():
            if not _is_string(schema):
                value = f"{lark.json(schema | definitions)} {lark.text(self._VALUE_END)}"
            elif isinstance(schema.get("enum"), list):
                value = f"({' | '.join(lark.text(f'{choice}{self._VALUE_END}') for choice in schema['enum'])})"
            else:
                value = lark.text_through(self._VALUE_END)
            opening = lark.text(f"<parameter={name}>\n")
            parts.append(f"({opening} {value}){'' if name in tool.parameters.get('required', ()) else '?'}")
        return " ".join([*parts, lark.text(f"</function>\n{self.closing}")])

    def parse(self, body: str, tools: Sequence[Tool]) -> Call | None:
        head, _, rest = body.strip().partition(">\n")
        tool = next((tool for tool in tools if head == f"<function={tool.name}"), None)
        *entries, tail = rest.split(self._VALUE_END)
        if tool is None or tail != "</function>":
            return None
        arguments = {}
        for entry in entries:
            name, _, value = entry.removeprefix("<parameter=").partition(">\n")
            arguments[name] = value if _is_string(_properties(tool).get(name, {})) else _json_or(value, value)
        return tool.name, arguments


def tool_format_of(template: str) -> ToolFormat:
    if "tools" in template:
        if "<tool_call>" in template:
            return Qwen35() if "<function=" in template else Hermes()
        if "ipython" in template:
            return Llama3()
    return Generic()


def _properties(tool: Tool) -> dict[str, dict[str, Any]]:
    return {name: schema if isinstance(schema, dict) else {} for name, schema in tool.parameters["properties"].items()}


def _is_string(schema: dict[str, Any]) -> bool:
    """Or a string that may be null, as optional parameters are often declared."""
    options = schema.get("anyOf") if isinstance(schema.get("anyOf"), list) else [schema]
    kinds = [option.get("type") for option in options or () if isinstance(option, dict)]
    kinds = [kind for entry in kinds for kind in (entry if isinstance(entry, list) else [entry]) if kind != "null"]
    return kinds == ["string"]


def _json_or(text: str, fallback: Any) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return fallback
