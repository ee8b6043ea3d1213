"""What a caller asks for, in a cluster or in one process."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypedDict

from ..errors import PromptTooLongError, RequestError
from ..images import MAX_IMAGE_BYTES, bytes_of
from ..sampling.params import MAX_INT, Sampling, check_range
from .resume import Resume

Message = dict[str, Any]  # in OpenAI's form: {"role": ..., "content": ...}
ImageSource = bytes | str | os.PathLike[str]  # a file's bytes, its path, or a data URL

MAX_CHOICES = 16
MAX_STOPS, MAX_STOP_LENGTH = 32, 256
MAX_PROMPTS = 256  # of one request, times its choices
MAX_TOOLS = 1024
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_TOOL_NAME = re.compile(r"[\w.:-]{1,128}", re.ASCII)


@dataclass(frozen=True)
class Tool:
    name: str
    description: str
    parameters: dict[str, Any]  # a JSON schema
    is_closed: bool  # takes only the arguments that it names, unless its schema says otherwise: models invent others

    @classmethod
    def from_openai(cls, tool: Any) -> "Tool":
        function = tool.get("function") if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not _TOOL_NAME.fullmatch(str(function.get("name") or "")):
            raise RequestError('a tool is malformed: write {"type": "function", "function": {"name": "a_name", ...}}')
        given = function.get("parameters") or {}
        schema = {"type": "object", "properties": {}} | given if isinstance(given, dict) else {}
        if schema.get("type") != "object" or not (
            isinstance(schema["properties"], dict) and isinstance(schema.get("required", []), list)
        ):
            raise RequestError(f"the parameters of {function['name']} are not the schema of an object: correct them")
        return cls(
            str(function["name"]),
            str(function.get("description") or ""),
            schema,
            is_closed=not given or "properties" in given,
        )

    def as_openai(self) -> dict[str, Any]:
        return {
            "type": "function",
            "function": {"name": self.name, "description": self.description, "parameters": self.parameters},
        }


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    tools: Sequence[Any] = ()  # in OpenAI's form
    tool_choice: Any = "auto"  # "auto", "none", "required" or {"type": "function", "function": {"name": ...}}
    parallel_tool_calls: bool = True
    template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    reasoning_effort: str | None = None
    thinking_budget: int | None = None  # in tokens
    continue_final_message: bool = False  # if that is the assistant's
    truncate: bool = False  # drop the oldest turns when the context is full

    def __post_init__(self) -> None:
        if self.reasoning_effort not in (None, *EFFORTS):
            raise RequestError(f"the reasoning effort is not valid: use one of {', '.join(EFFORTS)}")
        check_range("the thinking budget", self.thinking_budget or 0, 0, MAX_INT)
        check_range("the number of tools", len(self.tools), 0, MAX_TOOLS)
        names = [tool.name for tool in self.offered_tools]
        if self.tool_choice not in ("auto", "none", "required") and self.forced_tool not in names:
            raise RequestError("tool_choice is not valid: use auto, none, required, or a function that is in tools")
        if self.must_call and not names:
            raise RequestError("tool_choice is required, but there are no tools: add some")

    @cached_property
    def offered_tools(self) -> list[Tool]:
        return [] if self.tool_choice == "none" else [Tool.from_openai(tool) for tool in self.tools]

    @property
    def forced_tool(self) -> str | None:
        function = self.tool_choice.get("function") if isinstance(self.tool_choice, dict) else None
        return function.get("name") if isinstance(function, dict) else None

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def continues(self) -> bool:
        last = self.messages[-1] if self.messages else None
        is_text = isinstance(last, dict) and last.get("role") == "assistant" and not last.get("tool_calls")
        return self.continue_final_message and is_text


@dataclass(frozen=True)
class Infill:
    """Asks for the text between two others."""

    prefix: str
    suffix: str
    files: Sequence[tuple[str, str]] = ()  # (name, text) of others, as context


@dataclass(frozen=True, kw_only=True)
class Request:
    """What every front end turns its own requests into."""

    prompt: Chat | Infill | str | Sequence[int]  # text is continued as it is
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None
    stop: Sequence[str] = ()
    stop_tokens: Sequence[int] = ()
    scores_prompt: bool = False  # report the log-probabilities of the prompt's tokens too
    ignore_end: bool = False
    grammar: str | None = None  # GBNF
    json_schema: Any = None
    n: int = 1
    model: str = ""  # if it names one of the model's adapters, that one applies
    resume: Resume | None = None

    def __post_init__(self) -> None:
        check_range("max_tokens", self.max_tokens or 0, 0, MAX_INT)
        check_range("the number of stop tokens", len(self.stop_tokens), 0, MAX_STOP_LENGTH)
        object.__setattr__(self, "stop", [stop for stop in self.stop if stop != ""])  # as forms send an empty field
        check_range("n", self.n, 1, MAX_CHOICES)
        if self.resume and self.resume.checkpoint and len(self.resume.choices) != self.n:
            raise RequestError(f"resume has {len(self.resume.choices)} choices, and n is {self.n}: send one for each")
        check_range("the number of stop strings", len(self.stop), 0, MAX_STOPS)
        for stop in self.stop:
            check_range("the length of a stop string", len(stop), 1, MAX_STOP_LENGTH)
        if self.grammar is not None and self.json_schema is not None:
            raise RequestError("there is both a grammar and a JSON schema: give one of them")
        chat = self.prompt
        is_bound = (
            self.grammar is not None or self.json_schema is not None or (isinstance(chat, Chat) and chat.must_call)
        )
        if is_bound and isinstance(chat, Chat) and chat.continues and chat.messages[-1].get("content"):
            raise RequestError("a begun answer cannot be held to a grammar, a schema or a call: leave one of them out")


class Options(TypedDict, total=False):
    """The keyword arguments of `Client` and `Model`."""

    system: str | None
    images: Sequence[ImageSource] | ImageSource  # go before the text of the user's last message
    raw: bool  # continue the text as it is, with no chat template
    max_tokens: int | None
    stop: Sequence[str]
    ignore_end: bool  # go on past end-of-turn tokens
    grammar: str | None
    json_schema: Any
    tools: Sequence[Any]
    tool_choice: Any
    parallel_tool_calls: bool
    chat_template_kwargs: Mapping[str, Any]
    reasoning_effort: str | None
    thinking_budget: int | None
    continue_final_message: bool
    truncate: bool


Prompt = str | Sequence[Message] | Sequence[int]


def listed(prompts: Iterable[Prompt]) -> list[Prompt]:
    """Text is iterable too, and would be answered letter by letter."""
    given = [None] if isinstance(prompts, str) else list(prompts)
    if any(prompt is None or isinstance(prompt, dict | int) for prompt in given):
        raise RequestError("generate_many takes a list of prompts, and this is one prompt: put it in a list")
    return [prompt for prompt in given if prompt is not None]


def request_of(prompt: Prompt, sampling: Sampling | None, options: Options, n: int = 1) -> Request:
    """`prompt` is a user's message (or with `raw`, text to continue), a list of messages, or token ids.

    It reads the files that `images` names, so it is for callers, and no server may use it.
    """
    if unknown := options.keys() - Options.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}; sampling settings go in Sampling(...)")
    given: Any = prompt
    if isinstance(given, str) and not options.get("raw"):
        given = [{"role": "user", "content": given}]
    if not isinstance(given, str) and len(given) and isinstance(given[0], dict):
        if options.get("raw"):
            raise RequestError("raw uses no chat template, so messages have no place: give text, or leave raw out")
        system = options.get("system")
        if images := options.get("images"):
            given = with_images(given, images)
        given = Chat(
            [*([] if system is None else [{"role": "system", "content": system}]), *given],
            options.get("tools", ()),
            options.get("tool_choice", "auto"),
            options.get("parallel_tool_calls", True),
            options.get("chat_template_kwargs", {}),
            options.get("reasoning_effort"),
            options.get("thinking_budget"),
            options.get("continue_final_message", False),
            options.get("truncate", False),
        )
    elif unused := _chat_options(options):
        kind = "raw" if isinstance(given, str) else "a prompt of token ids"
        raise RequestError(f"{kind} uses no chat template, so {unused[0]} has no place: leave it out, or send messages")
    stop = options.get("stop", ())
    return Request(
        prompt=given,
        sampling=sampling or Sampling(),
        max_tokens=options.get("max_tokens"),
        stop=[stop] if isinstance(stop, str) else stop,
        ignore_end=options.get("ignore_end", False),
        grammar=options.get("grammar"),
        json_schema=options.get("json_schema"),
        n=n,
    )


def with_images(messages: Sequence[Message], images: Sequence[ImageSource] | ImageSource) -> list[Message]:
    users = [index for index, one in enumerate(messages) if isinstance(one, dict) and one.get("role") == "user"]
    if not users:
        raise RequestError("images go with a user's message, and there is none: add one")
    is_one = isinstance(images, bytes | bytearray | str) or not isinstance(images, Iterable)
    sources: Any = [images] if is_one else images
    parts = [{"type": "image", "data": read_image(one, f"images[{index}]")} for index, one in enumerate(sources)]
    result, content = list(messages), messages[users[-1]].get("content")
    rest = content if isinstance(content, list) else [{"type": "text", "text": content}] if content else []
    result[users[-1]] = result[users[-1]] | {"content": parts + rest}
    return result


def read_image(source: Any, where: str) -> bytes:
    if isinstance(source, str) and (source.startswith("data:") or "://" in source[:16]):
        return bytes_of({"type": "image_url", "image_url": source}, where)
    if isinstance(source, str | os.PathLike):
        where = repr(os.fspath(source)[:200])
        try:
            with open(os.path.expanduser(source), "rb") as file:
                source = file.read(MAX_IMAGE_BYTES + 1)
        except (OSError, ValueError) as error:
            raise RequestError(f"cannot read {where} ({getattr(error, 'strerror', error)}): check the path") from None
    if not isinstance(source, bytes | bytearray | memoryview):
        raise RequestError(f"{where} is a {type(source).__name__}: give an image file's bytes, or its path")
    return bytes_of({"type": "image", "data": source}, where)


def _chat_options(options: Options) -> list[str]:
    """Those that are set, and that only a chat template can obey."""
    chat_only = "system", "tools", "chat_template_kwargs", "reasoning_effort", "continue_final_message", "truncate"
    names = [name for name in chat_only if options.get(name)] + ["images"] * bool(options.get("images"))
    names += ["thinking_budget"] * (options.get("thinking_budget") is not None)
    return names + ["tool_choice"] * (options.get("tool_choice") not in (None, "auto", "none"))


def answer_budget(prompt_length: int, max_tokens: int | None, context: int) -> int:
    """How many tokens an answer may have."""
    if prompt_length == 0:
        raise RequestError("the prompt is empty: give some text to continue")
    if prompt_length >= context:
        raise PromptTooLongError(
            f"the prompt has {prompt_length} tokens, but the context holds {context} with the answer: "
            "shorten the prompt or raise the context"
        )
    return min(context if max_tokens is None else max_tokens, context - prompt_length)
