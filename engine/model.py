"""A whole model in this process, with no cluster."""

import os
import threading
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self, Unpack

import numpy as np

from .arrays import Floats
from .backends.detect import Choice
from .backends.names import backend_name
from .errors import BackendError, ModelError, RequestError
from .features import Features
from .loaded_model import COMPLETION, LoadedModel
from .local_engine import LocalEngine, LocalRequest
from .prepare import checked_tokens, prepare
from .prepare_pooling import prepare_texts
from .requests.embedding import EmbedRequest, PoolRequest, RerankRequest
from .requests.outputs import Completion, Piece, StageInfo
from .requests.request import MAX_PROMPTS, Options, Prompt, listed, request_of
from .runtime.offload import open_with_fallback
from .runtime.single_stage import SingleStage
from .sampling.params import Sampling, check_range

_MOST_STATES = 8  # of a recurrent model, for running requests and cached prefixes


class Model:
    """`source` is a GGUF path, a Hugging Face folder or `owner/repo[:QUANT]`.

    Threads may share it: their requests are batched, and share one prefix cache.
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
        self._stage = SingleStage(self._stored, opened, context, _MOST_STATES)
        info = StageInfo("local", self.device.backend, self.device.name, (0, self._stage.layers[-1]))
        self._engine = LocalEngine(self._stored, self._stage, info)
        self.context, self.capabilities = self._stage.context, self._stored.capabilities
        self._lock, self._is_closed = threading.Lock(), False
        self._abandoned: list[LocalRequest] = []

    def stream(
        self, prompt: Prompt, sampling: Sampling | None = None, **options: Unpack[Options]
    ) -> Generator[Piece, None, None]:
        """`prompt` is a user's message (or with `raw`, text to continue), a list of messages, or token ids."""
        with self._opened([prompt], sampling, options) as (request,):
            while not (piece := self._next_piece(request)).completion:
                yield piece
        yield piece

    def generate(self, prompt: Prompt, sampling: Sampling | None = None, **options: Unpack[Options]) -> Completion:
        return self.generate_many([prompt], sampling, **options)[0]

    def generate_many(
        self, prompts: Iterable[Prompt], sampling: Sampling | None = None, **options: Unpack[Options]
    ) -> list[Completion]:
        """Answers them side by side, and returns them in order."""
        completions = []
        given = listed(prompts)
        for start in range(0, len(given), MAX_PROMPTS):  # the scheduler looks at all that wait, at every step
            with self._opened(given[start : start + MAX_PROMPTS], sampling, options) as requests:
                completions += map(self._completion, requests)
        return completions

    def embed(
        self, texts: str | Sequence[str | Sequence[int]], *, dimensions: int | None = None, truncate: bool = False
    ) -> Floats:
        """[texts, dimensions], each of length 1. One text alone gives one vector."""
        vectors = self._pool(EmbedRequest([texts] if isinstance(texts, str) else texts, dimensions, truncate))
        return vectors[0] if isinstance(texts, str) else vectors

    def rerank(self, query: str, documents: Sequence[str], *, truncate: bool = False) -> list[float]:
        """A score for each document, in their order. The higher it is, the better the document answers the query."""
        return self._pool(RerankRequest(query, documents, truncate)).tolist()

    def tokenize(self, text: str) -> list[int]:
        """With no BOS and no control tokens."""
        return self._stored.tokenizer.encode(text)

    def logits(self, tokens: Sequence[int]) -> Floats:
        """[tokens, vocabulary]: row i scores what follows token i."""
        self._stored.require(COMPLETION)
        if not 0 < len(tokens) <= self.context:
            raise RequestError(f"there are {len(tokens)} tokens: give from 1 to {self.context}, the context")
        checked, rows = (
            checked_tokens(self._stored, tokens, "the list"),
            min(self._stage.limits.rows, self._stage.limits.sequences),
        )
        chunks = {start: checked[start : start + rows] for start in range(0, len(checked), rows)}
        with self._sole_use():
            self._engine.forget_cache()
            return np.concatenate([self._stage.feed(chunk, at, len(chunk)).copy() for at, chunk in chunks.items()])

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
            while self._abandoned:
                self._engine.remove(self._abandoned.pop())
            yield

    @contextmanager
    def _opened(
        self, prompts: list[Prompt], sampling: Sampling | None, options: Options
    ) -> Iterator[list[LocalRequest]]:
        prepared = [prepare(self._stored, request_of(prompt, sampling, options), self.context) for prompt in prompts]
        with self._sole_use():
            requests = list(map(self._engine.add, prepared))
        try:
            yield requests
        finally:
            self._abandoned += (
                requests  # with no lock: the garbage collector may close a stream in the middle of a step
            )

    def _pool(self, request: PoolRequest) -> Floats:
        texts, rows = prepare_texts(self._stored, request, self.context), []
        for start in range(0, len(texts.own), MAX_PROMPTS):
            sequences = list(map(texts.new_sequence, range(len(texts.own))[start : start + MAX_PROMPTS]))
            with self._sole_use():
                rows.append(self._engine.pool(sequences))
        return texts.answer(np.concatenate(rows)).values

    def _next_piece(self, request: LocalRequest) -> Piece:
        """Whoever waits runs the next step, for all."""
        while True:
            with self._sole_use():
                if request.error:
                    raise request.error
                if request.unread.tokens or request.unread.completion:
                    piece, request.unread = request.unread, Piece()
                    return piece
                self._engine.step()

    def _completion(self, request: LocalRequest) -> Completion:
        while not (completion := self._next_piece(request).completion):
            pass
        return completion
