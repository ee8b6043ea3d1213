"""A pipeline stage: a range of layers on a backend, with their KV cache."""

import logging
import math
from dataclasses import replace

import numpy as np

from ..arrays import Floats
from ..backends.base import Backend, Executable
from ..errors import BackendError, NumericError, RequestError
from ..graph.batch import Batch, ImagePart, Limits
from ..graph.footprint import footprint
from ..graph.tensors import TensorSource
from ..kv_cache.streaming import ENDLESS, STEP_ROWS
from ..models import Family
from ..models.draft_head import DraftHead
from ..sampling.on_device import DrawsTokens
from ..sampling.top_k import TOP_K_LEAST, HasTopK, TopK
from .draft_head import HeadRunner
from .expert_cache import CachedExperts
from .image_encoder import ImageEncoder
from .ngram_table import NgramTable
from .offload import OffloadingBackend, SplitExecutable

log = logging.getLogger(__name__)


class Stage:
    """Reads only the tensors of its own layers. One thread uses it at a time."""

    def __init__(
        self,
        family: Family,
        layers: range,
        backend: Backend,
        source: TensorSource,
        limits: Limits,
        draft_head: DraftHead | None = None,
    ) -> None:
        family.check_range(layers)
        self.layers = layers
        self.limits = limits
        self.vocabulary, self.pools = family.vocabulary, bool(family.pooled)
        self._program = family.program(layers)
        self._ring_reach = ENDLESS if family.sinks else 0
        if family.sinks and (limits.context != family.sinks.cache_tokens or limits.rows > STEP_ROWS):
            raise BackendError("a stage's limits do not suit its sinks")
        if limits.context > family.trained_context and family.takes_whole_texts:  # positions index a table
            raise BackendError("a stage's context is longer than its model's")
        program, self._ngrams = self._program, None
        if lookup := program.lookup:
            program, self._ngrams = replace(program, input=lookup.out, lookup=None), NgramTable(lookup, source, limits)
        self.executable: Executable
        size, offloading = family.features.expert_cache, backend if isinstance(backend, OffloadingBackend) else None
        has_host_experts = bool(offloading and offloading.host_layers(program))
        has_cached_experts = 0 < size < footprint(program, 0).experts
        if draft_head:
            if layers.start > draft_head.first_layer or layers.stop < family.layers:
                raise BackendError("the stage lacks a layer that the draft head reads")
            if has_host_experts or has_cached_experts:
                raise BackendError("a draft head needs all of the stage's experts on its device")
            self.executable = backend.compile(draft_head.after(program), source, limits)
        elif offloading and has_host_experts:
            self.executable = offloading.compile(program, source, limits, size)
        elif has_cached_experts:
            self.executable = CachedExperts(backend, program, source, limits, size)
        else:
            self.executable = backend.compile(program, source, limits)
        # Whether the host computes or reads weights in the middle of a step.
        self.needs_host = has_host_experts or isinstance(self.executable, CachedExperts | SplitExecutable)
        self.head = draft_head and HeadRunner(draft_head, self.executable, self._check)
        self.encoder = None
        try:
            if family.projector and layers.start == 0:
                self.encoder = ImageEncoder(family.projector, backend, source)
        except BaseException:
            self.executable.close()
            raise
        self._top_k_source = self.executable if isinstance(self.executable, HasTopK) else None
        can_draw = self.vocabulary >= TOP_K_LEAST
        self._drawer = self.executable if can_draw and isinstance(self.executable, DrawsTokens) else None
        self._lists_to_check = 3
        self._expected: Batch | None = None

    @property
    def is_last(self) -> bool:
        return self._program.gives_logits

    def expect(self, batch: Batch) -> None:
        """Checks a batch that is likely to run next, and works out its rows. Only its tokens may change until then."""
        self._check(batch)
        _ = batch.first_rows, batch.row_sequences, batch.row_positions, batch.output_rows
        self._expected = batch

    def image_rows(self, batch: Batch, part: ImagePart) -> Floats:
        """What the first stage takes in place of hidden states, in a step that has a chunk of an image."""
        if not self.encoder:
            raise RequestError("a step has an image for a stage with no encoder")
        self._check(batch)
        return self.encoder.input_for(batch, part)

    def pooled(self, batch: Batch, hidden: Floats | None = None) -> Floats:
        """On the last stage of a model that pools: a row for each text that ends in this step."""
        rows = self.forward(batch, hidden)
        if (is_bad := ~np.isfinite(rows).all(axis=1)).any():
            raise NumericError(batch.sequences[batch.row_sequences[batch.output_rows[is_bad]]].tolist())
        return rows

    def forward(self, batch: Batch, hidden: Floats | None = None) -> Floats:
        """Hidden states [rows, width] or, on the last stage, logits [outputs, vocabulary].

        The result is valid until the next call.
        """
        values = self.executable.run(batch, self._checked(batch, hidden))
        # Checked where they arise, so that the right stage is blamed. Logits are checked as they are sampled.
        if not self.is_last and not math.isfinite(np.vdot(values, values)):
            is_bad = ~np.isfinite(values).all(axis=1)
            if is_bad.any():
                raise NumericError(np.unique(batch.sequences[batch.row_sequences[is_bad]]).tolist())
        return values

    def logits(self, batch: Batch, hidden: Floats | None = None) -> Floats | TopK:
        """On the last stage: as `forward`, but a GPU keeps all but the best logits until they are asked for."""
        if not self._top_k_source:
            return self.forward(batch, hidden)
        lists = self._top_k_source.run_top_k(batch, self._checked(batch, hidden))
        if len(lists) and self._lists_to_check:  # the self-test's vocabulary is too small for them
            self._lists_to_check -= 1
            if not lists.is_right(0):
                log.warning("The GPU's choice of the best logits is wrong, so all are fetched: please report it")
                self._top_k_source = None
                return np.stack([lists.whole_row(row).copy() for row in range(len(lists))])
        return lists

    def can_draw(self, batch: Batch) -> bool:
        """Whether the GPU can sample this step. It does so only once its lists of the best logits have been checked."""
        is_trusted = self._drawer is not None and self._top_k_source is not None and not self._lists_to_check
        return is_trusted and batch.rows == len(batch.counts) == len(batch.output_rows) and not batch.purposes.any()

    @property
    def can_run_ahead(self) -> bool:
        """Whether it needs nothing from the host between one decode step and the next."""
        return self.layers.start == 0 and self.is_last and not (self.needs_host or self._ngrams)

    def start_drawing(self, batch: Batch, hidden: Floats | None, draws: np.ndarray, steps: int = 1) -> DrawsTokens:
        """The caller may draw again until there have been `steps` in all."""
        assert self._drawer
        hidden = self._checked(batch, hidden)
        if steps > 1:
            self._check(replace(batch, positions=batch.positions + np.int32(steps - 1)))
        self._drawer.start_drawing(batch, hidden, draws)
        return self._drawer

    def close(self) -> None:
        self.executable.close()
        if self.encoder:
            self.encoder.close()

    def _check(self, batch: Batch) -> None:
        batch.check(self.limits, self.vocabulary, bool(self._program.states), self._ring_reach)

    def _checked(self, batch: Batch, hidden: Floats | None) -> Floats | None:
        expected, self._expected = self._expected, None
        if batch is expected:
            batch.check_tokens(self.vocabulary)
        else:
            self._check(batch)
        if self._program.input is None or (self.encoder and not batch.token_types.any()):
            return self._ngrams.embed(batch) if self._ngrams else None
        if hidden is None or hidden.dtype != np.float32 or hidden.size != batch.rows * self._program.input.width:
            raise RequestError("a step's hidden states do not match its rows")
        return hidden.reshape(batch.rows, -1)
