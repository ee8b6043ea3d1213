"""An answer as it grows, token by token."""

import codecs
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from ..requests.outputs import Completion, Piece, StageInfo
from ..requests.resume import ChangedError, Received
from ..sampling.params import Scores
from ..text.markers import unfinished_match
from .expectation import Expectation
from .splitter import Splitter


class Answer:
    """Decides when an answer ends. It hands out only whole characters, and nothing that may become a stop string.

    Stop strings bind the content alone: not a thought, and not a call.
    """

    def __init__(
        self,
        bytes_of: Callable[[int], bytes],
        end_tokens: Collection[int],
        prompt: Sequence[int],
        budget: int,
        stop: Sequence[str] = (),
        expected: Expectation | None = None,
        dropped_messages: int = 0,
    ) -> None:
        self.budget, self.end_tokens = budget, end_tokens
        self.finish_reason: str | None = None
        self.prompt_scores: list[Scores] = []  # they go out with the first token
        self._bytes_of, self._prompt, self._stop, self._dropped_messages = bytes_of, prompt, stop, dropped_messages
        self._splitter = Splitter(expected or Expectation())
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._whole = Piece()
        self._held, self._reasoning_tokens = "", 0
        self._stop_string: str | None = None
        self._resumed_at = 0  # in tokens
        self._call_ids: dict[str, str] = {}  # the caller's, for a call that began before that
        self._started = self._first_token = self._last_token = time.perf_counter()

    def resume(self, received: Received) -> None:
        """Reads again what the caller has, so that `add` returns exactly what follows."""
        for token in received.tokens:
            self.add(token)
            if self.finish_reason:
                raise ChangedError
        if self._whole.written_bytes != received.written_bytes:
            raise ChangedError
        if self._whole.call_deltas and received.call_id:
            self._call_ids[self._whole.call_deltas[-1].id] = received.call_id
        self._resumed_at = len(received.tokens)
        self._started = self._first_token = self._last_token = time.perf_counter()

    def add(self, token: int, scores: Scores | None = None) -> Piece:
        """Returns what is now certain."""
        self._last_token, piece = time.perf_counter(), Piece()
        if len(self._whole.tokens) == self._resumed_at:
            self._first_token, piece.prompt_logprobs = self._last_token, self.prompt_scores
        if self.budget:
            piece.tokens, piece.logprobs = [token], [scores] if scores else []
            self._read(token, piece)
        else:  # only the prompt was wanted
            self.finish_reason = "length"
        if ids := self._call_ids:
            piece.call_deltas = [replace(one, id=ids.get(one.id, one.id)) for one in piece.call_deltas]
            piece.tool_calls = [replace(one, id=ids.get(one.id, one.id)) for one in piece.tool_calls]
        self._whole.extend(piece)
        if self.finish_reason == "stop" and self._whole.tool_calls:
            self.finish_reason = "tool_calls"
        return piece

    def completion(self, stages: list[StageInfo], cached_tokens: int = 0) -> Completion:
        decoded, decode_seconds = len(self._whole.tokens) - self._resumed_at - 1, self._last_token - self._first_token
        if self._resumed_at:  # the cache may have had some of the answer too
            cached_tokens = min(cached_tokens, len(self._prompt) - 1)
        return self._whole.completed(
            prompt_tokens=list(self._prompt),
            finish_reason=self.finish_reason or "length",
            prefill_tokens_per_s=(len(self._prompt) - cached_tokens) / max(self._first_token - self._started, 1e-9),
            decode_tokens_per_s=decoded / decode_seconds if decode_seconds else 0.0,
            stages=stages,
            cached_tokens=cached_tokens,
            reasoning_tokens=self._reasoning_tokens,
            stop_string=self._stop_string,
            dropped_messages=self._dropped_messages,
        )

    def _read(self, token: int, piece: Piece) -> None:
        is_end = token in self.end_tokens
        if is_end or len(self._whole.tokens) + 1 >= self.budget:
            self.finish_reason = "stop" if is_end else "length"
        is_last = self.finish_reason is not None
        text = self._decoder.decode(b"" if is_end else self._bytes_of(token), final=is_last)
        self._splitter.feed(text, piece, is_last, was_cut=is_last and not is_end)
        self._reasoning_tokens += self._splitter.is_thinking or bool(piece.reasoning)
        content = self._held + piece.text
        if stops := [(at, stop) for stop in self._stop if (at := content.find(stop)) >= 0]:
            self.finish_reason, (certain, self._stop_string) = "stop", min(stops)
            piece.call_deltas, piece.tool_calls, piece.cut_call = [], [], ""
        else:
            certain = len(content) if is_last or piece.call_deltas else unfinished_match(content, self._stop)
        piece.text, self._held = content[:certain] + piece.cut_call, content[certain:]
