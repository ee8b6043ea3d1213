"""A draft model: a small one that proposes a large one's next tokens."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from ..arrays import Floats, Ints
from ..backends.detect import Choice
from ..backends.host import default_threads
from ..backends.names import row_step
from ..errors import ModelError
from ..graph.batch import Batch, Chunk, Limits, common_length
from ..graph.footprint import DEFAULT_CONTEXT_CAP, MIN_CONTEXT, fit_context, footprint
from ..kv_cache.pages import pages_for
from ..loaded_model import LoadedModel
from ..sampling.drafts import draw_draft
from ..sampling.params import Sampling
from ..sampling.sampler import Sampler
from .offload import open_with_fallback
from .stage import Stage

LANES = 4  # texts that stay in its cache
_SPARE_TOKENS = 256  # at the end of a vocabulary, where models of one family differ in their special tokens


class DraftModel:
    def __init__(self, draft: LoadedModel, target: LoadedModel) -> None:
        if draft.family.pooled or target.family.pooled:
            raise ModelError("an embedding model or a reranker writes no text: leave draft out, or name another model")
        family, layers = draft.family, range(draft.family.layers)
        ours, theirs = (model.tokenizer.vocabulary.spellings for model in (draft, target))
        pairs = islice(zip(ours, theirs, strict=False), max(0, max(len(ours), len(theirs)) - _SPARE_TOKENS))
        if abs(len(ours) - len(theirs)) > 2 * _SPARE_TOKENS or any(mine != other for mine, other in pairs):
            raise ModelError("the draft model has another vocabulary: use a smaller model of the same family, or ngram")
        program = family.program(layers)
        if program.states:
            raise ModelError("a draft model with recurrent layers cannot take back a wrong draft token: use ngram")
        threads = max(1, default_threads() // 2)  # it runs while the stages do, and one may be on this machine
        backend = open_with_fallback(Choice(pin=target.features.draft_backend, threads=threads))
        needs = footprint(program, backend.max_rows, row_step(backend.device.backend))
        room = needs.tokens_within(backend.device.memory // 4) // LANES
        trained = min(family.trained_context, DEFAULT_CONTEXT_CAP)
        self._context = fit_context(trained, None, max(room, MIN_CONTEXT))
        self._vocabulary = min(family.vocabulary, target.family.vocabulary)
        limits = Limits(LANES * pages_for(self._context), self._context, backend.max_rows)
        self.memory = Counter({backend.device.memory_pool: needs.total(limits.pages)})
        self._stage, self._lock = Stage(family, layers, backend, draft.file, limits), threading.Lock()
        self._lanes: dict[int, Ints] = {
            lane: np.empty(0, np.int32) for lane in range(LANES)
        }  # the longest unused first
        self._tenants = [""] * LANES  # whose text each lane holds: reusing another's would show in the timing

    def drafts(self, tokens: Sequence[int], sampling: Sampling, tenant: str) -> Iterator[tuple[int, float]]:
        """How it would go on, with its confidence in each token. Each is made when it is asked for, on any thread."""
        text = np.array(tokens, np.int32)
        sampler = Sampler(replace(sampling, logit_bias={}, logprobs=None), tokens)
        while len(text) < self._context and text.max() < self._vocabulary:
            with self._lock:
                lane, known = self._best_lane(text[:-1], tenant)
                token, confidence = draw_draft(sampler, self._feed(lane, text[known:].tolist(), known))
                self._lanes[lane] = text
            text = np.append(text, np.int32(token))
            yield token, confidence

    def _best_lane(self, text: Ints, tenant: str) -> tuple[int, int]:
        """(a lane, how much of the text it holds). It is emptied meanwhile, in case the backend fails."""
        known = {
            lane: common_length(held, text) * (self._tenants[lane] == tenant) for lane, held in self._lanes.items()
        }
        lane = max(known, key=lambda lane: known[lane] if 2 * known[lane] > len(self._lanes[lane]) else 0)
        self._lanes[lane], self._tenants[lane] = self._lanes.pop(lane)[:0], tenant
        return lane, known[lane]

    def _feed(self, lane: int, tokens: list[int], position: int) -> Floats:
        size, rows = pages_for(self._context), self._stage.limits.rows
        pages = range(lane * size, lane * size + pages_for(position + len(tokens)))
        *earlier, last = (
            Chunk(0, tokens[start : start + rows], position + start, pages, 0) for start in range(0, len(tokens), rows)
        )
        for chunk in earlier:
            self._stage.forward(Batch.of([chunk]))
        return self._stage.forward(Batch.of([last._replace(outputs=1)]))[0, : self._vocabulary]
