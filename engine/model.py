"""A whole model in this process, with no cluster."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Self, Unpack

import numpy as np

from .arrays import Floats
from .backends.detect import Choice
from .backends.names import backend_name
from .errors import BackendError, ModelError, RequestError
from .features import Features
from .grammar.matcher import Matcher, TokenTable
from .loaded_model import LoadedModel
from .prepare import checked_tokens, prepare
from .requests.outputs import Completion, StageInfo
from .requests.request import Options, Prompt, request_of
from .runtime.offload import open_with_fallback
from .runtime.single_stage import SingleStage
from .sampling.params import Sampling, check_range
from .sampling.sampler import Sampler


class Model:
    """`source` is a GGUF path, a Hugging Face folder or `owner/repo[:QUANT]`.

    It has one KV cache, so calls from several threads take turns.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        backend: str | None = None,
        device: int | None = None,
        threads: int | None = None,
        context: int | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        features: Features | None = None,
    ) -> None:
        """Of `features`, offloading and drafts are for clusters, and do nothing here."""
        if features and len(features.lora) > 1:
            raise ModelError("one answer uses one adapter: give one, or serve several with a coordinator")
        for name, value in (("context", context), ("threads", threads)):
            check_range(name, 1 if value is None else value, 1, 2**31 - 1)
        folder = Path(cache_dir).expanduser() if cache_dir else None
        self._stored = LoadedModel.open(os.fspath(source), folder, features=features)
        try:
            pin = backend_name(backend) if backend else None
        except ValueError as error:
            raise BackendError(str(error)) from None
        opened = open_with_fallback(Choice(pin=pin, device=device, threads=threads))
        self.device = opened.device
        self._stage = SingleStage(self._stored, opened, context)
        self.context = self._stage.context
        self._lock, self._is_closed = threading.Lock(), False

    def generate(self, prompt: Prompt, sampling: Sampling | None = None, **options: Unpack[Options]) -> Completion:
        """`prompt` is a user's message (or with `raw`, text to continue), a list of messages, or token ids."""
        prepared = prepare(self._stored, request_of(prompt, sampling, options), self.context)
        tokens = prepared.tokens
        matcher = Matcher(self._token_table, prepared.grammar) if prepared.grammar else None
        sampler = Sampler(prepared.request.sampling, tokens, matcher=matcher)
        position = 0
        with self._sole_use():
            answer = prepared.new_answer()  # its clock starts after the wait
            while answer.finish_reason is None:
                *_, logits = self._forward(tokens, position, self._stage.limits.rows, every_row=False)
                position += len(tokens)
                tokens = [sampler.sample(logits[0])]
                answer.add(tokens[0], sampler.scores)
        stage = StageInfo("local", self.device.backend, self.device.name, (0, self._stage.layers[-1]))
        return answer.completion([stage])

    def tokenize(self, text: str) -> list[int]:
        """With no BOS and no control tokens."""
        return self._stored.tokenizer.encode(text)

    def logits(self, tokens: Sequence[int]) -> Floats:
        """[tokens, vocabulary]: row i scores what follows token i."""
        if not 0 < len(tokens) <= self.context:
            raise RequestError(f"there are {len(tokens)} tokens: give from 1 to {self.context}, the context")
        chunks = self._forward(
            checked_tokens(self._stored, tokens, "the list"), 0, self._stage.limits.sequences, every_row=True
        )
        with self._sole_use():
            return np.concatenate([logits.copy() for logits in chunks])

    def close(self) -> None:
        with self._lock:
            if not self._is_closed:
                self._is_closed = True
                self._stage.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @contextmanager
    def _sole_use(self) -> Iterator[None]:
        with self._lock:
            if self._is_closed:
                raise ModelError("the model is closed: open it again")
            yield

    @cached_property
    def _token_table(self) -> TokenTable:
        return TokenTable(self._stored.token_bytes(), sorted(self._stored.tokenizer.vocabulary.end_tokens))

    def _forward(self, tokens: Sequence[int], position: int, chunk_rows: int, every_row: bool) -> Iterator[Floats]:
        for start in range(0, len(tokens), chunk_rows):
            chunk = tokens[start : start + chunk_rows]
            end = start + len(chunk)
            outputs = len(chunk) if every_row else int(end == len(tokens))
            yield self._stage.feed(chunk, position + start, outputs)
