"""Answers in OpenAI's shapes. A whole answer is the same as one piece that holds everything.

Log-probabilities are left as iterators, for `long_json`.
"""

import secrets
import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

from ...engine.requests.outputs import Completion, Piece
from ...engine.sampling.params import Scores
from ...engine.text.vocabulary import Vocabulary
from .framing import Json

Speller = Callable[[Any], tuple[str, tuple[int, ...]]]  # a token's text and bytes

_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class AnswerFormat(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str, vocabulary: Vocabulary, n: int) -> None:
        self._n, self._vocabulary = n, vocabulary
        self._spelling = speller(vocabulary)
        self._envelope = {
            "id": f"{self.id_prefix}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }

    @abstractmethod
    def choice(self, piece: Piece, is_chunk: bool) -> Json:
        """Without its index and finish reason."""

    def chunk(self, piece: Piece) -> Json | None:
        if not (piece.text or piece.reasoning or piece.call_deltas or piece.logprobs or piece.completion):
            return None
        chunk = self._envelope | {"object": self.chunk_object, "choices": [self._full_choice(piece, is_chunk=True)]}
        return chunk | ({"timings": timings(piece.completion)} if piece.completion else {})

    def usage_chunk(self, completions: Sequence[Completion]) -> Json:
        return self._envelope | {"object": self.chunk_object, "choices": [], "usage": self._usage(completions)}

    def whole(self, pieces: Sequence[Piece]) -> Json:
        choices = [self._full_choice(piece, is_chunk=False) for piece in pieces]
        completions = [piece.completion for piece in pieces if piece.completion]
        ending = {"usage": self._usage(completions), "timings": timings(completions[0])}
        return self._envelope | {"object": self.whole_object, "choices": choices} | ending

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
            "completion_tokens_details": {"reasoning_tokens": sum(c.reasoning_tokens for c in completions)},
        } | ({"dropped_messages": dropped} if (dropped := completions[0].dropped_messages) else {})


class ChatFormat(AnswerFormat):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, model: str, vocabulary: Vocabulary, n: int) -> None:
        super().__init__(model, vocabulary, n)
        self._calls_sent: dict[int, dict[str, int]] = {}  # by choice, from its first chunk on: each call's index

    def choice(self, piece: Piece, is_chunk: bool) -> Json:
        message: Json = {} if piece.index in self._calls_sent else {"role": "assistant", "content": ""}
        sent = self._calls_sent.setdefault(piece.index, {})
        text = streamed_text(piece) if is_chunk else piece.text
        if text or (piece.tool_calls and not is_chunk):
            message["content"] = text or None
        if piece.reasoning:
            message["reasoning_content"] = piece.reasoning
        for call in piece.call_deltas if is_chunk else piece.tool_calls:
            entry: Json = {"function": {"arguments": call.arguments}}
            if call.id not in sent:
                sent[call.id] = len(sent)
                entry = {
                    "id": call.id,
                    "type": "function",
                    "function": {"name": call.name, "arguments": call.arguments},
                }
            message.setdefault("tool_calls", []).append(entry | ({"index": sent[call.id]} if is_chunk else {}))
        logprobs = {"content": scored_tokens(piece, self._spelling)} if piece.logprobs else None
        return {"delta" if is_chunk else "message": message, "logprobs": logprobs}


class CompletionFormat(AnswerFormat):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    scores_prompt = False

    def __init__(self, model: str, vocabulary: Vocabulary, n: int) -> None:
        super().__init__(model, vocabulary, n)
        self._letters_sent: Counter[int] = Counter()
        self._echoes: dict[int, tuple[str, Sequence[int]]] = {}  # by choice, until they are sent

    def echo(self, index: int, prompt: object, tokens: Sequence[int]) -> None:
        """Puts a prompt in front of a choice. A BOS that was added to a text is not shown."""
        if isinstance(prompt, str):
            has_added_bos = tokens[0] == (bos := self._vocabulary.bos) and not prompt.startswith(self._spelling(bos)[0])
            self._echoes[index] = prompt, tokens[has_added_bos:]
        else:
            self._echoes[index] = b"".join(map(self._vocabulary.bytes_of, tokens)).decode(errors="replace"), tokens

    def choice(self, piece: Piece, is_chunk: bool) -> Json:
        prompt, echoed = self._echoes.pop(piece.index, ("", ()))
        if not (piece.logprobs or (echoed and self.scores_prompt)):
            return {"text": prompt + piece.text, "logprobs": None}
        tokens, offsets = [*echoed, *piece.tokens], []
        # Nothing comes before the first token, so it has no score.
        rows = [*[None] * (len(echoed) - len(piece.prompt_logprobs)), *piece.prompt_logprobs, *piece.logprobs]
        for token in tokens:
            offsets.append(self._letters_sent[piece.index])
            self._letters_sent[piece.index] += sum(byte & 0xC0 != 0x80 for byte in self._spelling(token)[1])
        table = {
            "tokens": (self._spelling(token)[0] for token in tokens),
            "token_logprobs": (scores and max(scores.logprob, _LEAST_LOGPROB) for scores in rows),
            "top_logprobs": (scores and self._likeliest(scores) for scores in rows),
            "text_offset": iter(offsets),
        }
        return {"text": prompt + piece.text, "logprobs": table}

    def _likeliest(self, scores: Scores) -> Json:
        """Where tokens are spelt alike, the likelier stands."""
        likeliest: Json = {}
        for token, logprob in scores.top:
            likeliest.setdefault(self._spelling(token)[0], max(logprob, _LEAST_LOGPROB))
        return likeliest


def streamed_text(piece: Piece) -> str:
    """A call that was cut short has gone out as deltas already."""
    return piece.text.removesuffix(piece.cut_call)


def timings(whole: Completion) -> Json:
    """As llama-server reports them."""
    result: Json = {"cache_n": whole.cached_tokens}
    computed = len(whole.prompt_tokens) - whole.cached_tokens
    for name, count, speed in (
        ("prompt", computed, whole.prefill_tokens_per_s),
        ("predicted", len(whole.tokens), whole.decode_tokens_per_s),
    ):
        each = 1000 / speed if speed else 0.0
        result |= {
            f"{name}_n": count,
            f"{name}_ms": count * each,
            f"{name}_per_token_ms": each,
            f"{name}_per_second": speed,
        }
    return result


def scored_tokens(piece: Piece, spelling: Speller) -> Iterator[Json]:
    def scored(token: int, logprob: float) -> Json:
        text, data = spelling(token)
        return {"token": text, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": data}

    for token, scores in zip(piece.tokens, piece.logprobs, strict=False):
        yield scored(token, scores.logprob) | {"top_logprobs": [scored(*entry) for entry in scores.top]}


def speller(vocabulary: Vocabulary) -> Speller:
    return cache(
        lambda token: (spelt(vocabulary, token).decode(errors="backslashreplace"), tuple(vocabulary.bytes_of(token)))
    )


def spelt(vocabulary: Vocabulary, token: int) -> bytes:
    """A token's bytes or, for a control token, its name."""
    return vocabulary.bytes_of(token) or vocabulary.spelling_of(token if token < len(vocabulary) else None).encode()
