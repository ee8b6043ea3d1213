"""The bodies of OpenAI's routes, with the fields that llama-server and vLLM add."""

from dataclasses import replace
from typing import Any, ClassVar, Literal

from pydantic import AliasChoices, Field

from ...engine.errors import RequestError
from ...engine.requests.request import MAX_PROMPTS, Chat, Infill, Request
from ...engine.sampling.params import WHOLE_CONTEXT, Sampling, check_range
from .bodies import Body, List, Whole
from .image_parts import with_openai_image
from .tool_results import result_parts

_BANNED = -100  # the bias that llama-server's `false` stands for


class _StreamOptions(Body):
    include_usage: bool | None = None


class _NamedSchema(Body):
    content: Any = Field(None, alias="schema")


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None
    content: Any = Field(None, alias="schema")  # llama-server's form

    def schema_to_enforce(self) -> Any:
        schema = self.json_schema.content if self.json_schema else self.content
        if schema is None and self.type == "json_schema":
            raise RequestError("response_format has no schema: add json_schema.schema")
        return None if self.type == "text" else {"type": "object"} if schema is None else schema


class SamplingBody(Body):
    """The fields that llama-server and Ollama share. Each reads negative values in its own way."""

    temperature: float | None = None
    top_k: Whole | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = Field(
        default=None, validation_alias=AliasChoices("repeat_penalty", "repetition_penalty")
    )
    repeat_last_n: Whole | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: Whole = -1


class GenerationBody(SamplingBody):
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    n: Whole = 1
    max_tokens: Whole = Field(default=-1, validation_alias=AliasChoices("max_tokens", "n_predict"))
    max_completion_tokens: Whole | None = None
    stop: str | List[str] = ""
    stop_token_ids: List[int] = Field(default_factory=list)
    ignore_eos: bool = False
    response_format: ResponseFormat | None = None
    json_schema: Any = None
    grammar: str = ""
    logit_bias: Any = None  # pydantic cannot stop at a dictionary's first wrong item

    def _biases(self) -> dict[int, float]:
        given = {} if self.logit_bias is None else self.logit_bias
        pairs: Any = given.items() if isinstance(given, dict) else given if isinstance(given, list) else [None]
        if not all(map(_is_bias, pairs)):
            raise RequestError("logit_bias is not valid: give token ids, each with a number, as an object or as pairs")
        return {int(token): _BANNED if bias is False else bias for token, bias in pairs}

    def _request(self, prompt: Chat | Infill | str | list[int], logprobs: int | None) -> Request:
        """As in llama-server, -1 stands for no limit, or no seed."""
        limit = self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        schema = self.response_format.schema_to_enforce() if self.response_format else None
        sampling = Sampling.of(
            **self.model_dump(include={"temperature", "top_p", "min_p", "repeat_penalty"}),
            **self.model_dump(include={"presence_penalty", "frequency_penalty"}),
            top_k=0 if self.top_k == -1 else self.top_k,
            repeat_window=WHOLE_CONTEXT if self.repeat_last_n == -1 else self.repeat_last_n,
            seed=None if self.seed == -1 else self.seed,
            logit_bias=self._biases(),
            logprobs=logprobs,
        )
        return Request(
            prompt=prompt,
            sampling=sampling,
            max_tokens=None if limit == -1 else limit,
            stop=self.stop if isinstance(self.stop, list) else [self.stop],
            stop_tokens=self.stop_token_ids,
            ignore_end=self.ignore_eos,
            grammar=self.grammar or None,
            json_schema=self.json_schema if schema is None else schema,
            n=self.n,
        )


def _is_bias(pair: Any) -> bool:
    if not isinstance(pair, list | tuple) or len(pair) != 2 or type(pair[0]) not in (str, int):
        return False
    token, bias = str(pair[0]), pair[1]
    is_number = bias is False or (type(bias) in (int, float) and abs(bias) < 1e300)
    return len(token) < 10 and token.isascii() and token.isdigit() and is_number


class Reasoning(Body):
    """As the Responses API and OpenRouter have it."""

    effort: str | None = None
    max_tokens: Whole | None = None
    enabled: bool = True


class _Thinking(Body):
    """As Anthropic, DeepSeek and Z.ai have it."""

    type: str = ""
    budget_tokens: Whole | None = None


class ThinkingBody(Body):
    """Servers differ in how they name these, and so do their clients."""

    reasoning_effort: str | None = None
    reasoning: Reasoning = Reasoning()
    thinking: _Thinking = _Thinking()
    thinking_budget: Whole | None = Field(
        default=None, validation_alias=AliasChoices("thinking_budget", "thinking_token_budget", "reasoning_budget")
    )

    def thinking_fields(self, effort: str | None = None) -> dict[str, Any]:
        """Of a `Chat`. `effort` is from the API's own field. As in llama-server, a budget of -1 is none."""
        is_off = not self.reasoning.enabled or self.thinking.type == "disabled"
        effort = effort or self.reasoning_effort or self.reasoning.effort or ("high" if self.thinking.type else None)
        budgets = self.thinking_budget, self.reasoning.max_tokens, self.thinking.budget_tokens
        budget = next((one for one in budgets if one not in (None, -1)), None)
        return {"reasoning_effort": "none" if is_off else effort, "thinking_budget": budget}


class ChatBody(GenerationBody, ThinkingBody):
    image_field: ClassVar[str] = "messages"

    messages: List[Any]
    tools: List[Any] = Field(default_factory=list)
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    continue_final_message: bool = False
    add_generation_prompt: bool = True
    truncate: bool = False
    logprobs: bool = False
    top_logprobs: Whole = 0

    def requests(self) -> list[Request]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs: set that to true")
        chat = Chat(
            list(map(_with_plain_parts, self.messages)),
            self.tools,
            self.tool_choice,
            self.parallel_tool_calls,
            self.chat_template_kwargs,
            continue_final_message=self.continue_final_message or not self.add_generation_prompt,
            truncate=self.truncate,
            **self.thinking_fields(),
        )
        if chat.continue_final_message and not chat.continues:
            raise RequestError("only an assistant's text can be continued: end messages with that")
        return [self._request(chat, self.top_logprobs if self.logprobs else None)]


def _with_plain_parts(message: Any) -> Any:
    if not isinstance(message, dict) or not isinstance(parts := message.get("content"), list):
        return message
    return message | {
        "content": result_parts(parts) if message.get("role") == "tool" else list(map(with_openai_image, parts))
    }


class CompletionBody(GenerationBody):
    prompt: str | List[int] | List[str] | List[List[int]]
    logprobs: Whole | None = None
    echo: bool = False
    suffix: str = ""
    best_of: Whole | None = None

    def requests(self) -> list[Request]:
        if self.best_of not in (None, self.n):
            raise RequestError("best_of is not supported: ask for n choices with logprobs, and pick one")
        is_batch = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        prompts: Any = self.prompt if is_batch else [self.prompt]
        check_range("the number of prompts times n", len(prompts) * max(1, self.n), 1, MAX_PROMPTS)
        if self.suffix:
            if self.echo or not isinstance(prompts[0], str):
                raise RequestError("suffix goes with a prompt of text, and not with echo: leave one of them out")
            prompts = [Infill(prefix, self.suffix) for prefix in prompts]
        first = replace(self._request(prompts[0], self.logprobs), scores_prompt=self.echo and self.logprobs is not None)
        return [replace(first, prompt=prompt) for prompt in prompts]


class TokenizeBody(Body):
    content: str
    add_special: bool = False
    parse_special: bool = True
    with_pieces: bool = False


class DetokenizeBody(Body):
    tokens: List[int]
