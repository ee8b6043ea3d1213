"""A layer range on a backend, with its caches."""

import logging
import math
from dataclasses import dataclass, field

import numpy as np

from .backends.base import Backend, Executable
from .batch import NO_TOKEN, Batch, Limits
from .errors import BackendError, LayerlineError, NumericError, RequestError
from .expert_cache import CachedExperts
from .footprint import footprint
from .models import Family
from .reply import Scores
from .sampling import Sampler
from .shortlists import Shortlister, Shortlists
from .sinks import ENDLESS, STEP_ROWS
from .tensors import Floats, TensorSource

log = logging.getLogger(__name__)


@dataclass
class Drawn:
    tokens: list[int] = field(default_factory=list)
    scores: dict[int, Scores] = field(default_factory=dict)  # by sequence, where asked for
    failures: dict[int, LayerlineError] = field(default_factory=dict)
    any_ended: bool = False


class Stage:
    """Reads only the tensors of its own layers. One thread uses it at a time."""

    def __init__(self, family: Family, layers: range, backend: Backend, source: TensorSource, limits: Limits) -> None:
        self.layers = layers
        self.limits = limits
        self.vocabulary = family.vocabulary
        self._program = family.program(layers)
        self._ring_reach = ENDLESS if family.sinks else 0
        if family.sinks and (limits.context != family.sinks.cache_tokens or limits.rows > STEP_ROWS):
            raise BackendError("a stage's limits do not suit its sinks")
        self.executable: Executable
        if 0 < family.features.expert_cache < footprint(self._program, 0).experts:
            self.executable = CachedExperts(backend, self._program, source, limits, family.features.expert_cache)
        else:
            self.executable = backend.compile(self._program, source, limits)
        self._shortlister = self.executable if isinstance(self.executable, Shortlister) else None
        self._lists_to_check = 3
        self._expected: Batch | None = None
        self.samplers: dict[int, Sampler] = {}  # by sequence

    @property
    def is_last(self) -> bool:
        return self._program.gives_logits

    def expect(self, batch: Batch) -> None:
        """Checks a batch that is likely to run next, and works out its rows. Only its tokens may change until then."""
        self._check(batch)
        _ = batch.first_rows, batch.row_sequences, batch.row_positions, batch.output_rows
        self._expected = batch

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

    def score(self, batch: Batch, hidden: Floats | None = None) -> Floats | Shortlists:
        """On the last stage: as `forward`, but a GPU keeps all but the best logits until they are asked for."""
        if not self._shortlister:
            return self.forward(batch, hidden)
        lists = self._shortlister.run_shortlisted(batch, self._checked(batch, hidden))
        if len(lists) and self._lists_to_check:  # the self-test's vocabulary is too small for them
            self._lists_to_check -= 1
            if not lists.is_right(0):
                log.warning("The GPU's choice of the best logits is wrong, so all are fetched: please report it")
                self._shortlister = None
                return np.stack([lists.whole_row(row).copy() for row in range(len(lists))])
        return lists

    def sample(self, batch: Batch, logits: Floats | Shortlists) -> Drawn:
        """A token for each row of `logits`. One sequence's failure leaves the others alone, unless it is numeric.

        Where a sequence has several rows, its later tokens were guesses. The rows after a wrong one get NO_TOKEN.
        """
        drawn, inputs = Drawn(), batch.tokens.tolist()
        ends = (batch.first_rows + batch.counts).tolist()
        for sequence, outputs, end in zip(batch.sequences.tolist(), batch.outputs.tolist(), ends, strict=True):
            last = len(drawn.tokens) + outputs
            for guess in [*inputs[end - outputs + 1 : end], None] if outputs else ():
                if not self._draw(drawn, sequence, logits) or drawn.tokens[-1] != guess:
                    break
            drawn.tokens += [NO_TOKEN] * (last - len(drawn.tokens))
        return drawn

    def close(self) -> None:
        self.executable.close()

    def _check(self, batch: Batch) -> None:
        batch.check(self.limits, self.vocabulary, bool(self._program.states), self._ring_reach)

    def _checked(self, batch: Batch, hidden: Floats | None) -> Floats | None:
        expected, self._expected = self._expected, None
        if batch is expected:
            batch.check_tokens(self.vocabulary)
        else:
            self._check(batch)
        if self._program.input is None:
            return None
        if hidden is None or hidden.dtype != np.float32 or hidden.size != batch.rows * self._program.input.width:
            raise RequestError("a step's hidden states do not match its rows")
        return hidden.reshape(batch.rows, -1)

    def _draw(self, drawn: Drawn, sequence: int, logits: Floats | Shortlists) -> bool:
        """Adds the next row's token. Returns whether the sequence goes on."""
        row = len(drawn.tokens)
        try:
            if sequence not in self.samplers:
                raise BackendError("a step asks for a token of a sequence that has no sampler")
            sampler = self.samplers[sequence]
            if not isinstance(logits, Shortlists):
                token = sampler.sample(logits[row])
            elif (token := sampler.sample_ranked(*logits.ranked(row))) is None:
                token = sampler.sample(logits.whole_row(row))
        except NumericError:
            raise NumericError([sequence]) from None
        except LayerlineError as error:
            drawn.tokens.append(0)
            drawn.failures[sequence], drawn.any_ended = error, True
            return False
        drawn.tokens.append(token)
        drawn.any_ended |= sampler.has_ended
        if sampler.scores:
            drawn.scores[sequence] = sampler.scores
        return not sampler.has_ended
