"""An answer as it grows, token by token."""

import codecs
import time
from collections.abc import Sequence

from ..errors import RequestError
from ..request import Completion, StageInfo
from .vocabulary import Vocabulary


class Answer:
    """Decides when an answer ends. It hands out only whole characters, and nothing that may become a stop string."""

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt: Sequence[int],
        budget: int,
        stop: Sequence[str] = (),
        ignore_end: bool = False,
    ) -> None:
        if not all(stop):
            raise RequestError("a stop string is empty: remove it")
        self.tokens: list[int] = []
        self.finish_reason: str | None = None
        self.end_tokens = frozenset() if ignore_end else vocabulary.end_tokens
        self._vocabulary, self._prompt, self.budget, self._stop = vocabulary, list(prompt), budget, stop
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._pieces: list[str] = []
        self._held = ""
        self._started = self._first_token = self._last_token = time.perf_counter()

    def add(self, token: int) -> str:
        """Returns the text that is now certain."""
        self._last_token = time.perf_counter()
        if not self.tokens:
            self._first_token = self._last_token
        self.tokens.append(token)
        is_end = token in self.end_tokens
        if is_end or len(self.tokens) == self.budget:
            self.finish_reason = "stop" if is_end else "length"
        data = b"" if is_end else self._vocabulary.bytes_of(token)
        text = self._held + self._decoder.decode(data, final=self.finish_reason is not None)
        if stops := [at for stop in self._stop if (at := text.find(stop)) >= 0]:
            self.finish_reason, certain = "stop", min(stops)
        else:
            certain = len(text) if self.finish_reason else unfinished_match(text, self._stop)
        self._held = text[certain:]
        self._pieces.append(text[:certain])
        return text[:certain]

    def completion(self, stages: list[StageInfo], cached_tokens: int = 0) -> Completion:
        decode_seconds = self._last_token - self._first_token
        return Completion(
            text="".join(self._pieces),
            tokens=self.tokens,
            prompt_tokens=self._prompt,
            finish_reason=self.finish_reason or "length",
            prefill_tokens_per_s=(len(self._prompt) - cached_tokens) / max(self._first_token - self._started, 1e-9),
            decode_tokens_per_s=(len(self.tokens) - 1) / decode_seconds if decode_seconds else 0.0,
            stages=stages,
            cached_tokens=cached_tokens,
        )


def unfinished_match(text: str, markers: Sequence[str]) -> int:
    """Where the longest tail of `text` that begins one of `markers` starts; `len(text)` if there is none."""
    longest = max(map(len, markers), default=0)
    for start in range(max(0, len(text) - longest + 1), len(text)):
        if any(marker.startswith(text[start:]) for marker in markers):
            return start
    return len(text)
