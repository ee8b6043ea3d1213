"""From a request to what is run: prompt tokens, a grammar, and what to look for in the answer."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from numbers import Integral

from .chat.answer import Answer
from .chat.messages import template_messages, without_system_role
from .chat.splitter import END_THINK, THINK, Expectation, Splitter
from .chat.tool_formats import Generic, ToolFormat, tool_format_of
from .errors import PromptTooLongError, RequestError
from .grammar.lark import ANY_TEXT, Lark
from .loaded_model import LoadedModel
from .requests.request import Chat, Request, Tool, answer_budget

_SPACE = r"/[ \n]{1,4}/?"


@dataclass(frozen=True)
class Prepared:
    request: Request  # its sampling has the model's defaults
    model: LoadedModel
    tokens: list[int]
    budget: int  # the most tokens that the answer may have
    grammar: str
    expected: Expectation

    def new_answer(self) -> Answer:
        vocabulary, request = self.model.tokenizer.vocabulary, self.request
        return Answer(vocabulary, self.tokens, self.budget, request.stop, request.ignore_end, Splitter(self.expected))


def prepare(model: LoadedModel, request: Request, context: int) -> Prepared:
    request = replace(request, sampling=request.sampling.with_defaults(model.sampling_defaults))
    prompt, expected = request.prompt, Expectation()
    if isinstance(prompt, Chat):
        prompt, expected = _render(model, prompt)
    if isinstance(prompt, str):
        if len(prompt) > context * model.longest_token or model.tokenizer.surely_exceeds(prompt, context):
            raise PromptTooLongError(
                f"the prompt has {len(prompt)} characters, but the context holds {context} tokens: shorten the prompt"
            )
        tokens = model.tokenizer.encode_prompt(prompt)
    else:
        answer_budget(len(prompt), None, context)  # before each token is looked at
        tokens = checked_tokens(model, prompt, "the prompt")
    checked_tokens(model, request.sampling.logit_bias, "logit_bias")
    budget = answer_budget(len(tokens), request.max_tokens, context)
    return Prepared(request, model, tokens, budget, _grammar(request, expected), expected)


def checked_tokens(model: LoadedModel, tokens: Iterable[int], what: str) -> list[int]:
    size = model.family.vocabulary
    if not all(isinstance(token, (int, Integral)) and 0 <= token < size for token in tokens):
        raise RequestError(f"{what} has an unknown token: use ids from 0 to {size - 1}")
    return [int(token) for token in tokens]


def _render(model: LoadedModel, chat: Chat) -> tuple[str, Expectation]:
    template, messages = model.template, template_messages(chat.messages)
    tool_format, tools = tool_format_of(template.source), chat.offered_tools
    variables = dict(chat.template_kwargs)
    if isinstance(tool_format, Generic):
        messages = tool_format.explain(messages, tools)
    elif tools:
        variables["tools"] = [tool.as_openai() for tool in tools]
    try:
        text = template.render(messages, variables)
    except RequestError:
        if len(messages) < 2 or messages[0]["role"] != "system":
            raise
        text = template.render(without_system_role(messages), variables)
    ending = text.rstrip()
    may_think = END_THINK in template.source and not ending.endswith(END_THINK)
    expected = Expectation(
        may_think, may_think and ending.endswith(THINK), tools, tool_format, model.tokenizer.adds_space
    )
    return text, expected


def _grammar(request: Request, expected: Expectation) -> str:
    lark, content, chat = Lark(), None, request.prompt
    if request.grammar is not None:
        content = lark.gbnf(request.grammar)
    elif request.json_schema is not None:
        content = lark.json(request.json_schema)
    is_free = content is None and not (isinstance(chat, Chat) and chat.must_call)
    if isinstance(chat, Chat) and expected.tools and expected.tool_format:
        content = _with_calls(lark, chat, expected.tool_format, content)
    if content is None:
        return ""
    # The constraint holds for the answer, not for the thinking before it.
    if expected.is_thinking:
        content = f"{lark.text_through(END_THINK)} {'' if is_free else _SPACE} ({content})"
    elif expected.may_think and not is_free:
        content = f"({lark.text(THINK)} {lark.text_through(END_THINK)} {_SPACE})? ({content})"
    return lark.grammar(content)


def _with_calls(lark: Lark, chat: Chat, tool_format: ToolFormat, content: str | None) -> str | None:
    """Adds the tool calls that `tool_choice` allows or demands to what the content may be."""
    opening = tool_format.opening
    if not (chat.must_call or content or opening):  # with no marker to go by, a bare call is only recognised
        return None
    tools: list[Tool] = [tool for tool in chat.offered_tools if chat.forced_tool in (None, tool.name)]
    calls = call = lark.rule(" | ".join(tool_format.rule(lark, tool) for tool in tools))
    if opening and chat.parallel_tool_calls and not chat.forced_tool:
        calls += f" ({lark.text(chr(10) + opening)} {call})*"
    only_calls = f"{lark.text(opening)} {calls}" if opening else calls
    if chat.must_call:
        return only_calls
    if content:
        return f"{content} | {only_calls}"
    return f"/{ANY_TEXT}/ | {lark.text_through(opening)} {calls}"
