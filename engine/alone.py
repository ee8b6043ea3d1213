"""A whole model as one stage, for one sequence at a time."""

from collections.abc import Sequence

from .backends.base import Backend
from .batch import Batch, Chunk, Limits, pages_for
from .footprint import fit_context, footprint
from .sinks import ENDLESS, STEP_ROWS
from .stage import Stage
from .stored_model import StoredModel
from .tensors import Floats


class LoneStage(Stage):
    def __init__(self, model: StoredModel, backend: Backend, context: int | None) -> None:
        family, layers = model.family, range(model.family.layers)
        rows = min(backend.max_rows, STEP_ROWS) if family.sinks else backend.max_rows
        needs = footprint(family.program(layers), rows)
        uncached = max(0, needs.experts - (model.features.expert_cache or needs.experts))
        room = needs.tokens_within(backend.device.memory + uncached)
        held = fit_context(family.most_cache_tokens, family.sinks.cache_tokens if family.sinks else context, room)
        self.context = context or ENDLESS if family.sinks else held
        self.adapter = 1 if model.adapters else 0
        super().__init__(family, layers, backend, model.file, Limits(pages_for(held), held, rows, states=1))

    def feed(self, tokens: Sequence[int], position: int, outputs: int) -> Floats:
        pages = range(min(self.limits.pages, pages_for(position + len(tokens))))
        return self.forward(Batch.of([Chunk(0, tokens, position, pages, outputs, 0, self.adapter)]))
