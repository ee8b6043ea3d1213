"""Answers in OpenAI's shapes. A whole answer is the same as one piece that holds everything.

Log-probabilities are left as iterators, for `long_json`.
"""

import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, partial

from ...engine.requests.outputs import Completion, Piece
from ...engine.text.vocabulary import Vocabulary
from .framing import Json

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class AnswerFormat(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, vocabulary: Vocabulary, n: int) -> None:
        self._n = n
        self._spelling = cache(partial(_spelling, vocabulary))
        self._envelope = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }

    @abstractmethod
    def choice(self, piece: Piece, is_chunk: bool) -> Json:
        """Without its index and finish reason."""

    def chunk(self, piece: Piece) -> Json | None:
        if not (piece.text or piece.reasoning or piece.tool_calls or piece.logprobs or piece.completion):
            return None
        return self._envelope | {"object": self.chunk_object, "choices": [self._full_choice(piece, is_chunk=True)]}

    def usage_chunk(self, completions: Sequence[Completion]) -> Json:
        return self._envelope | {"object": self.chunk_object, "choices": [], "usage": self._usage(completions)}

    def whole(self, completions: Sequence[Completion]) -> Json:
        pieces = (
            Piece(whole.text, whole.tokens, whole, whole.reasoning, whole.tool_calls, whole.logprobs, index)
            for index, whole in enumerate(completions)
        )
        choices = [self._full_choice(piece, is_chunk=False) for piece in pieces]
        return self._envelope | {"object": self.whole_object, "choices": choices, "usage": self._usage(completions)}

    def _full_choice(self, piece: Piece, is_chunk: bool) -> Json:
        reason = piece.completion.finish_reason if piece.completion else None
        return {"index": piece.index, **self.choice(piece, is_chunk), "finish_reason": reason}

    def _usage(self, completions: Sequence[Completion]) -> Json:
        prompts = completions[:: self._n]  # a prompt counts once, however many choices it has
        asked, answered = sum(len(c.prompt_tokens) for c in prompts), sum(len(c.tokens) for c in completions)
        return {
            "prompt_tokens": asked,
            "completion_tokens": answered,
            "total_tokens": asked + answered,
            "prompt_tokens_details": {"cached_tokens": sum(c.cached_tokens for c in prompts)},
        }

    def _scored(self, token: int, logprob: float) -> Json:
        text, data = self._spelling(token)
        return {"token": text, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": data}


class ChatFormat(AnswerFormat):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, vocabulary: Vocabulary, n: int) -> None:
        super().__init__(model, vocabulary, n)
        self._calls_sent: dict[int, int] = {}  # by choice, from its first chunk on

    def choice(self, piece: Piece, is_chunk: bool) -> Json:
        message: Json = {} if piece.index in self._calls_sent else {"role": "assistant", "content": ""}
        first_call = self._calls_sent.get(piece.index, 0)
        self._calls_sent[piece.index] = first_call + len(piece.tool_calls)
        if piece.text or (piece.tool_calls and not is_chunk):
            message["content"] = piece.text or None
        if piece.reasoning:
            message["reasoning_content"] = piece.reasoning
        if piece.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                | ({"index": index} if is_chunk else {})
                for index, call in enumerate(piece.tool_calls, first_call)
            ]
        scored = (
            self._scored(token, scores.logprob) | {"top_logprobs": [self._scored(*entry) for entry in scores.top]}
            for token, scores in zip(piece.tokens, piece.logprobs, strict=False)
        )
        logprobs = {"content": scored} if piece.logprobs else None
        return {"delta" if is_chunk else "message": message, "logprobs": logprobs}


class CompletionFormat(AnswerFormat):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, vocabulary: Vocabulary, n: int) -> None:
        super().__init__(model, vocabulary, n)
        self._letters_sent: Counter[int] = Counter()

    def choice(self, piece: Piece, is_chunk: bool) -> Json:
        if not piece.logprobs:
            return {"text": piece.text, "logprobs": None}
        offsets = []
        for token in piece.tokens:
            offsets.append(self._letters_sent[piece.index])
            self._letters_sent[piece.index] += sum(byte & 0xC0 != 0x80 for byte in self._spelling(token)[1])
        table = {
            "tokens": (self._spelling(token)[0] for token in piece.tokens),
            "token_logprobs": (max(scores.logprob, _LEAST_LOGPROB) for scores in piece.logprobs),
            "top_logprobs": self._likeliest(piece),
            "text_offset": iter(offsets),
        }
        return {"text": piece.text, "logprobs": table}

    def _likeliest(self, piece: Piece) -> Iterator[Json]:
        for scores in piece.logprobs:
            yield {self._spelling(token)[0]: max(logprob, _LEAST_LOGPROB) for token, logprob in scores.top}


def _spelling(vocabulary: Vocabulary, token: int) -> tuple[str, tuple[int, ...]]:
    return spelt(vocabulary, token).decode(errors="backslashreplace"), tuple(vocabulary.bytes_of(token))


def spelt(vocabulary: Vocabulary, token: int) -> bytes:
    """A token's bytes or, for a control token, its name."""
    return vocabulary.bytes_of(token) or vocabulary.spelling_of(token if token < len(vocabulary) else None).encode()
