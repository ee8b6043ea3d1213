"""From a request for embeddings or scores to the texts that are run, and from their rows to the answer."""

from collections.abc import Sequence as Listed
from dataclasses import dataclass, field
from itertools import islice

import numpy as np

from .arrays import Floats
from .chat.messages import with_whole_characters
from .errors import ModelError, PromptTooLongError, RequestError
from .loaded_model import EMBEDDING, RERANK, LoadedModel
from .prepare import checked_tokens
from .requests.embedding import EmbedRequest, Pooled, PoolRequest, RerankRequest
from .scheduling.sequence import Sequence

_SHORT_LETTERS = 4096  # such texts are tokenized together, and longer ones only as far as they could fit
_TIKTOKEN_IDS = 100_000


@dataclass(frozen=True)
class PreparedTexts:
    """A text's tokens are `start`, its own, and `end`. So a query is kept once, however many documents it has."""

    request: PoolRequest
    own: list[list[int]]
    start: list[int] = field(default_factory=list)
    end: list[int] = field(default_factory=list)
    marks_second_text: bool = False

    def new_sequence(self, index: int, adapter: int = 0, tenant: str = "") -> Sequence:
        tokens, second = self.start + self.own[index] + self.end, len(self.start) * self.marks_second_text
        return Sequence(
            tokens, len(tokens), prompt_length=len(tokens), adapter=adapter, tenant=tenant, second_text=second
        )

    def answer(self, rows: Floats) -> Pooled:
        """`rows` has what the model gave for each text."""
        request, tokens = self.request, sum(map(len, self.own)) + len(self.own) * len(self.start + self.end)
        if isinstance(request, RerankRequest):  # of two, the chance of the first, which is "yes"
            return Pooled(rows[:, 0] if rows.shape[1] == 1 else np.exp(rows[:, 0] - np.logaddexp(*rows.T)), tokens)
        rows = np.ascontiguousarray(rows[:, : request.dimensions])
        if request.normalize:
            rows /= np.maximum(np.sqrt(np.einsum("ij,ij->i", rows, rows, dtype=np.float64)), 1e-12)[:, None]
        return Pooled(rows, tokens)


def prepare_texts(model: LoadedModel, request: PoolRequest, context: int) -> PreparedTexts:
    return (
        _to_embed(model, request, context) if isinstance(request, EmbedRequest) else _to_rank(model, request, context)
    )


def _to_embed(model: LoadedModel, request: EmbedRequest, context: int) -> PreparedTexts:
    model.require(EMBEDDING)
    if (request.dimensions or 0) > (width := model.family.result.width):
        raise RequestError(
            f"dimensions is {request.dimensions}, but this model's embeddings have {width}: ask for fewer"
        )
    start, end = model.tokenizer.text_start, model.tokenizer.text_end
    encoded = iter(_encoded(model, [text for text in request.texts if isinstance(text, str)], context))
    texts = []
    for index, text in enumerate(request.texts):
        if isinstance(text, str):
            tokens = start + next(encoded) + end
        else:
            tokens = _given_ids(model, text, context, f"input {index}")
        if not tokens:
            raise RequestError(f"input {index} is empty: give it some text")
        if len(tokens) > context:
            _require_truncation(request, f"input {index}", context)
            tokens = tokens[: context - len(end)] + end
        texts.append(tokens)
    return PreparedTexts(request, texts)


def _given_ids(model: LoadedModel, ids: Listed[int], context: int, what: str) -> list[int]:
    """LangChain sends tiktoken's ids by default. In a large vocabulary, only the lack of a frame gives them away."""
    start, end = model.tokenizer.text_start, model.tokenizer.text_end
    advice = "With LangChain, set check_embedding_ctx_length=False"
    try:
        tokens = checked_tokens(model, ids[: context + 1], what)
    except RequestError as error:
        raise RequestError(f"{error}. {advice}") from None
    is_framed = tokens[: len(start)] == start and list(ids[len(ids) - len(end) :]) == end
    if tokens and not is_framed and model.family.vocabulary >= _TIKTOKEN_IDS:
        raise RequestError(f"{what} does not start with {start} and end with {end}: send this model's ids. {advice}")
    return tokens


def _to_rank(model: LoadedModel, request: RerankRequest, context: int) -> PreparedTexts:
    model.require(RERANK)
    if not all(isinstance(text, str) for text in (request.query, *request.documents)):
        raise RequestError("the query or a document is not text: give strings")
    start, separator, end, space = _pair_frame(model, request.query, context)
    if len(start) > context // 2 and request.truncate:
        longest = max(map(len, _encoded(model, request.documents, context)))
        if len(start) > (kept := max(context // 2, context - longest - len(end))):
            start = start[: max(0, kept - len(separator))] + separator
    if (room := context - len(start) - len(end)) < 1:
        raise PromptTooLongError(f"the query fills the {context} tokens that the model takes: shorten it")
    documents = _encoded(model, [space + text for text in request.documents], room)
    for index in (index for index, tokens in enumerate(documents) if len(tokens) > room):
        _require_truncation(request, f"document {index}, with the query,", context)
    return PreparedTexts(request, [tokens[:room] for tokens in documents], start, end, model.family.marks_second_text)


def _pair_frame(model: LoadedModel, query: str, context: int) -> tuple[list[int], list[int], list[int], str]:
    """(the tokens before a document, the last of those that follow the query, those after it, the space before it)"""
    tokenizer, template = model.tokenizer, model.file.header.value("tokenizer.chat_template.rerank", str, "")
    if not model.family.is_causal:
        start = tokenizer.text_start + _encoded(model, [query], context)[0] + tokenizer.separator
        return start, tokenizer.separator, tokenizer.text_end, ""
    before, has_query, rest = template.partition("{query}")
    between, has_document, after = rest.partition("{document}")
    if not (has_query and has_document):
        raise ModelError("the model has no rerank template with a query and then a document: convert it again")
    between, space = between.rstrip(" "), between[len(between.rstrip(" ")) :]  # a space is part of the next word
    text = before + tokenizer.escaper()(with_whole_characters(query[: context * model.longest_token])) + between
    start = list(islice(tokenizer.tokens_of(text, special=True), context + 1))
    return start, tokenizer.encode(between, special=True), tokenizer.encode(after, special=True), space


def _encoded(model: LoadedModel, texts: Listed[str], most: int) -> list[list[int]]:
    """A text of more than `most` tokens may be cut, but stays longer than that."""
    tokenizer, texts = model.tokenizer, with_whole_characters(list(texts))
    short = iter(tokenizer.encode_many(text for text in texts if len(text) <= _SHORT_LETTERS))

    def long(index: int) -> list[int]:
        try:
            return [*islice(tokenizer.tokens_of(texts[index]), most + 1)]
        except RequestError as error:
            raise type(error)(f"text {index}: {error}") from None

    return [next(short) if len(text) <= _SHORT_LETTERS else long(index) for index, text in enumerate(texts)]


def _require_truncation(request: PoolRequest, what: str, context: int) -> None:
    if not request.truncate:
        raise PromptTooLongError(
            f"{what} has more than the {context} tokens that the model takes: shorten it, or set truncate"
        )
