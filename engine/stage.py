"""A layer range on a backend, with its caches."""

import math
from dataclasses import dataclass, field

import numpy as np

from .backends.base import Backend
from .batch import Batch, Limits
from .errors import BackendError, LayerlineError, NumericError, RequestError
from .models import Family
from .reply import Scores
from .sampling import Sampler
from .tensors import Floats, TensorSource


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
        self._executable = backend.compile(self._program, source, limits)
        self.samplers: dict[int, Sampler] = {}  # by sequence

    @property
    def is_last(self) -> bool:
        return self._program.gives_logits

    def forward(self, batch: Batch, hidden: Floats | None = None) -> Floats:
        """Hidden states [rows, width] or, on the last stage, logits [outputs, vocabulary].

        The result is valid until the next call.
        """
        batch.check(self.limits, self.vocabulary, is_recurrent=bool(self._program.states))
        if self._program.input is not None:
            width = self._program.input.width
            if hidden is None or hidden.dtype != np.float32 or hidden.size != batch.rows * width:
                raise RequestError("a step's hidden states do not match its rows")
            hidden = hidden.reshape(batch.rows, width)
        values = self._executable.run(batch, hidden)
        # Checked where they arise, so that the right stage is blamed. Logits are checked as they are sampled.
        if not self.is_last and not math.isfinite(np.vdot(values, values)):
            is_bad = ~np.isfinite(values).all(axis=1)
            if is_bad.any():
                raise NumericError(np.unique(batch.sequences[batch.row_sequences[is_bad]]).tolist())
        return values

    def sample(self, batch: Batch, logits: Floats) -> Drawn:
        """A token for each row of `logits`. One sequence's failure leaves the others alone, unless it is numeric."""
        drawn = Drawn()
        for sequence, row in zip(batch.sequences.repeat(batch.outputs).tolist(), logits, strict=True):
            try:
                if sequence not in self.samplers:
                    raise BackendError("a step asks for a token of a sequence that has no sampler")
                sampler = self.samplers[sequence]
                drawn.tokens.append(sampler.sample(row))
                drawn.any_ended |= sampler.has_ended
                if sampler.scores:
                    drawn.scores[sequence] = sampler.scores
            except NumericError:
                raise NumericError([sequence]) from None
            except LayerlineError as error:
                drawn.tokens.append(0)
                drawn.failures[sequence], drawn.any_ended = error, True
        return drawn

    def close(self) -> None:
        self._executable.close()
