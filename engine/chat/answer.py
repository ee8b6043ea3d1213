"""An answer as it grows, token by token."""

import codecs
import time
from collections.abc import Sequence

from ..requests.outputs import Completion, Piece, StageInfo
from ..sampling.params import Scores
from ..text.markers import unfinished_match
from ..text.vocabulary import Vocabulary
from .splitter import Expectation, Splitter


class Answer:
    """Decides when an answer ends. It hands out only whole characters, and nothing that may become a stop string."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt: Sequence[int],
        budget: int,
        stop: Sequence[str] = (),
        ignore_end: bool = False,
        splitter: Splitter | None = None,
    ) -> None:
        self.budget = budget
        self.finish_reason: str | None = None
        self.end_tokens = frozenset() if ignore_end else vocabulary.end_tokens
        self._vocabulary, self._prompt, self._stop = vocabulary, prompt, stop
        self._splitter = splitter or Splitter(Expectation())
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._whole = Piece()
        self._held = ""
        self._started = self._first_token = self._last_token = time.perf_counter()

    def add(self, token: int, scores: Scores | None = None) -> Piece:
        """Returns what is now certain."""
        self._last_token = time.perf_counter()
        if not self._whole.tokens:
            self._first_token = self._last_token
        piece = Piece(tokens=[token], logprobs=[scores] if scores else [])
        self._splitter.feed(self._certain_text(token), piece, is_last=self.finish_reason is not None)
        self._whole.extend(piece)
        if self.finish_reason == "stop" and self._whole.tool_calls:
            self.finish_reason = "tool_calls"
        return piece

    def completion(self, stages: list[StageInfo], cached_tokens: int = 0) -> Completion:
        decode_seconds = self._last_token - self._first_token
        return self._whole.completed(
            prompt_tokens=list(self._prompt),
            finish_reason=self.finish_reason or "length",
            prefill_tokens_per_s=(len(self._prompt) - cached_tokens) / max(self._first_token - self._started, 1e-9),
            decode_tokens_per_s=(len(self._whole.tokens) - 1) / decode_seconds if decode_seconds else 0.0,
            stages=stages,
            cached_tokens=cached_tokens,
        )

    def _certain_text(self, token: int) -> str:
        is_end = token in self.end_tokens
        if is_end or len(self._whole.tokens) + 1 >= self.budget:
            self.finish_reason = "stop" if is_end else "length"
        data = b"" if is_end else self._vocabulary.bytes_of(token)
        text = self._held + self._decoder.decode(data, final=self.finish_reason is not None)
        if stops := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
            self.finish_reason, certain = "stop", min(stops)
        else:
            certain = len(text) if self.finish_reason else unfinished_match(text, self._stop)
        self._held = text[certain:]
        return text[:certain]
