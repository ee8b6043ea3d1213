"""From a request to what is run: prompt tokens, a grammar, and what to look for in the answer."""

import hashlib
import operator
from array import array
from bisect import bisect_left
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

from .chat.answer import Answer
from .chat.answer_grammar import answer_rule
from .chat.expectation import Expectation, Start
from .chat.messages import template_messages, with_whole_characters
from .chat.prompt import render_chat, thinking_tokens
from .errors import PromptTooLongError, RequestError, UnavailableError
from .grammar.lark import Lark
from .grammar.thinking_limit import ThinkingBudget
from .loaded_model import COMPLETION, LoadedModel
from .prompt_images import PlacedTile, PromptImages
from .requests.request import Chat, Infill, Request, answer_budget
from .requests.resume import ChangedError, Received, Resume
from .sampling.params import Sampling
from .scheduling.sequence import Sequence
from .scheduling.tiles import Tile

_ANSWER_SHARE = 4  # a truncated chat leaves a quarter of the context for its answer, or max_tokens if that is less


@dataclass(frozen=True)
class Prepared:
    request: Request  # its sampling has the model's defaults
    model: LoadedModel
    tokens: list[int]
    budget: int  # the most tokens that the answer may have
    grammar: str
    expected: Expectation
    thinking: ThinkingBudget | None = None
    dropped_messages: int = 0
    tiles: tuple[Tile, ...] = ()
    checkpoint: str = ""  # if the request may be resumed

    @property
    def received(self) -> list[Received]:
        """What the caller already has of each choice."""
        return list((self.request.resume or Resume()).choices) or [Received()] * self.request.n

    def new_sequence(self, sampling: Sampling) -> Sequence:
        """One token is drawn even if none is wanted: that ends the prompt."""
        length, is_scored = len(self.tokens), self.request.scores_prompt
        return Sequence(
            list(self.tokens), length + max(1, self.budget), sampling, length, scores_prompt=is_scored, tiles=self.tiles
        )

    def new_answer(self) -> Answer:
        model, request, vocabulary = self.model, self.request, self.model.tokenizer.vocabulary
        ends = vocabulary.end_tokens | (model.infill.end_tokens if isinstance(request.prompt, Infill) else frozenset())
        return Answer(
            model.bytes_with_markers if self.grammar or isinstance(request.prompt, Chat) else vocabulary.bytes_of,
            frozenset(request.stop_tokens).union(() if request.ignore_end else ends),
            self.tokens,
            self.budget,
            request.stop,
            self.expected,
            self.dropped_messages,
        )


class _ChatPrompt(NamedTuple):
    tokens: list[int]
    placed: list[PlacedTile]
    expected: Expectation
    dropped_messages: int


def prepare(model: LoadedModel, request: Request, context: int, tenant: str = "") -> Prepared:
    model.require(COMPLETION)
    images, placed, present_context = PromptImages(model, tenant), [], context
    if request.resume and request.resume.context:  # so that it drops the same turns, and ends at the same length
        context = min(request.resume.context, max(context, model.family.most_cache_tokens))
    request = replace(request, sampling=request.sampling.with_defaults(model.sampling_defaults))
    prompt, expected, thinking, dropped = request.prompt, Expectation(), None, 0
    if isinstance(prompt, Chat):
        tokens, placed, expected, dropped = _chat_tokens(model, prompt, images, request.max_tokens, context)
        thinking = _thinking_budget(model, prompt, expected)
    elif isinstance(prompt, Infill):
        _check_length(model, "".join([prompt.prefix, prompt.suffix, *map("\n".join, prompt.files)]), context)
        tokens = model.infill.prompt(Infill(**with_whole_characters(vars(prompt))))
    elif isinstance(prompt, str):
        _check_length(model, prompt, context)
        tokens = model.tokenizer.encode_prompt(with_whole_characters(prompt))
    else:
        answer_budget(len(prompt), None, context)  # before each token is looked at
        tokens = checked_tokens(model, prompt, "the prompt")
    checked_tokens(model, request.sampling.logit_bias, "logit_bias")
    checked_tokens(model, request.stop_tokens, "stop_token_ids")
    budget = answer_budget(len(tokens), request.max_tokens, context)
    grammar = _grammar(request, expected)
    prepared = Prepared(request, model, tokens, budget, grammar, expected, thinking, dropped)
    if request.resume:
        prepared = replace(prepared, checkpoint=_checkpoint(prepared, context))
        _check_resume(prepared, request.resume, present_context)
    return replace(prepared, tiles=images.tiles(placed))


def checked_tokens(model: LoadedModel, tokens: Iterable[int], what: str) -> list[int]:
    size = model.family.vocabulary
    with suppress(TypeError):  # of one that is not an integer
        ids = list(map(operator.index, tokens))
        if min(ids, default=0) >= 0 and max(ids, default=0) < size:
            return ids
    raise RequestError(f"{what} has an unknown token: use ids from 0 to {size - 1}")


def _checkpoint(prepared: Prepared, context: int) -> str:
    """A seed that the caller did not choose is left out: any other goes on as well."""
    model, request = prepared.model, prepared.request
    sampling = vars(request.sampling) | {"logit_bias": sorted(request.sampling.logit_bias.items())}
    facts = model.stamp, model.adapter_number(request.model), prepared.budget, list(request.stop)
    described = repr((facts, sampling, prepared.thinking)).encode() + array("i", prepared.tokens).tobytes()
    return f"{context}-{hashlib.sha256(described).hexdigest()[:32]}"


def _check_resume(prepared: Prepared, resume: Resume, context: int) -> None:
    if resume.checkpoint not in ("", prepared.checkpoint):
        raise ChangedError
    for choice in (choice for choice in resume.choices if not choice.is_finished):
        if len(choice.tokens) >= max(1, prepared.budget):
            raise RequestError("resume has as many tokens as the answer may have: mark that choice as finished")
        checked_tokens(prepared.model, choice.tokens, "resume")
        if len(prepared.tokens) + len(choice.tokens) >= context:
            raise UnavailableError(f"the workers now hold only {context} tokens of context: add one")


def _check_length(model: LoadedModel, text: str, context: int) -> None:
    if len(text) > context * model.longest_token or model.tokenizer.surely_exceeds(text, context):
        raise PromptTooLongError(
            f"the prompt has {len(text)} characters, but the context holds {context} tokens: shorten the prompt"
        )


def _chat_tokens(
    model: LoadedModel, chat: Chat, images: PromptImages, max_tokens: int | None, context: int
) -> _ChatPrompt:
    """Where it is truncated, system messages and the user's latest always stay."""
    messages = template_messages(chat.messages, images.text_for)
    starts = [at for at, message in enumerate(messages) if message["role"] == "user"] or [0]
    latest = starts[-1]
    starts += [at for at in range(latest + 1, len(messages)) if messages[at]["role"] == "assistant"]  # an agent's steps

    @cache
    def from_message(first: int) -> _ChatPrompt:
        kept = [
            message for at, message in enumerate(messages) if at >= first or at == latest or message["role"] == "system"
        ]
        text, expected = render_chat(model.template, chat, kept, model.tokenizer.adds_space)
        _check_length(model, text, context)
        return _ChatPrompt(*images.tokenize(text), expected, len(messages) - len(kept))

    def fits(first: int) -> bool:
        try:
            return len(from_message(first).tokens) + min(context // _ANSWER_SHARE, max_tokens or context) <= context
        except PromptTooLongError:
            return False

    if not chat.truncate or fits(0):
        return from_message(0)
    return from_message(starts[bisect_left(starts, True, hi=len(starts) - 1, key=fits)])


def _thinking_budget(model: LoadedModel, chat: Chat, expected: Expectation) -> ThinkingBudget | None:
    tokens, thought = thinking_tokens(model.template, chat), expected.format.thought
    if tokens is None or thought is None or expected.start not in (Start.OPEN, Start.IN_THOUGHT):
        return None
    opening = thought.opening if expected.start is Start.OPEN else ""
    closing_tokens = model.tokenizer.encode(thought.closing, special=True)
    may_reopen = bool(opening and expected.format.channels)
    return ThinkingBudget(tokens, opening, thought.closing, closing_tokens, may_reopen)


def _grammar(request: Request, expected: Expectation) -> str:
    def built(checks_arguments: bool) -> str:
        lark, content = Lark(), None
        if request.grammar is not None:
            content = lark.gbnf(request.grammar)
        elif request.json_schema is not None:
            content = lark.json(request.json_schema)
        rule = answer_rule(lark, expected, content, checks_arguments)
        return lark.grammar(rule) if rule else ""

    try:
        return built(checks_arguments=True)
    except RequestError:
        if not expected.tools:
            raise
        return built(checks_arguments=False)  # the schemas are too large together: only the form and the names bind
