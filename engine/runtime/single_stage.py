"""A whole model as one stage. `feed` and `score` run one sequence with no scheduler."""

from collections.abc import Sequence

from ..arrays import Floats
from ..backends.base import Backend
from ..backends.names import row_step
from ..graph.batch import Batch, Chunk, Limits, Purpose
from ..graph.footprint import encoder_bytes, expert_cache_bytes, fit_context, footprint
from ..kv_cache.pages import PAGE_TOKENS, pages_for
from ..kv_cache.sliding_window import window_pool_pages, window_span
from ..kv_cache.streaming import ENDLESS, STEP_ROWS
from ..loaded_model import LoadedModel
from ..sampling.verify import sample_batch
from .stage import Stage


class SingleStage(Stage):
    def __init__(self, model: LoadedModel, backend: Backend, context: int | None, most_states: int = 1) -> None:
        """It takes up to `most_states` slots of recurrent state, if they fit in half of what is left."""
        family, layers = model.family, range(model.family.layers)
        rows = min(backend.max_rows, STEP_ROWS) if family.sinks else family.step_rows(backend.max_rows)
        program, step = family.program(layers), row_step(backend.device.backend)
        needs, cached = footprint(program, rows, step), expert_cache_bytes(program, model.features.expert_cache, step)
        uncached = max(0, needs.experts - (cached or needs.experts))
        encoder = family.projector.programs.items() if family.projector else ()
        memory = backend.device.memory + uncached - sum(encoder_bytes(*part, step) for part in encoder)
        room = needs.tokens_within(memory)
        held = fit_context(family.most_cache_tokens, family.sinks.cache_tokens if family.sinks else context, room)
        self.context = context or ENDLESS if family.sinks else held
        self.adapter = 1 if model.adapters else 0
        # The sliding-window pool is used as a ring buffer, which must hold a window and a step's rows.
        pages, window_pages = pages_for(held), min(window_pool_pages(needs.window), pages_for(held))
        if family.pooled:  # a step's worth of short texts: each has a page that is partly empty, and one to spare
            pages = max(pages, min(pages_for(rows) + 2 * Limits.sequences, room // PAGE_TOKENS))
        if 0 < window_pages < pages:
            rows = min(rows, PAGE_TOKENS * (window_pages - window_span(needs.window)))
        spare = max(0, memory - needs.total(pages)) // 2
        self.window, states = needs.window, min(most_states, 1 + spare // needs.state) if needs.state else 0
        limits = Limits(pages, held, rows, states=states, window_pages=window_pages if window_pages < pages else 0)
        super().__init__(family, layers, backend, model.file, limits)

    def feed(self, tokens: Sequence[int], position: int, outputs: int) -> Floats:
        """Gives logits. A text starts at position 0, and goes on where the last call ended."""
        return self.forward(Batch.of([self._chunk(tokens, position, outputs)]))

    def score(self, tokens: Sequence[int], position: int, next_token: int) -> list[float]:
        """As `feed`, but gives the log-probability of the token that follows each of these."""
        chunk = self._chunk(tokens, position, len(tokens))._replace(purpose=Purpose.SCORE, next_token=next_token)
        batch = Batch.of([chunk])
        return [scores.logprob for scores in sample_batch({}, batch, self.forward(batch)).scored[chunk.sequence]]

    def _chunk(self, tokens: Sequence[int], position: int, outputs: int) -> Chunk:
        pages, ring = range(min(self.limits.pages, pages_for(position + len(tokens)))), self.limits.window_pages
        state = 0 if self.limits.states else None
        return Chunk(0, tokens, position, pages, outputs, state, self.adapter, [page % ring for page in pages if ring])
