"""A layer range on a backend, with its caches."""

from collections.abc import Iterable

import numpy as np

from .backends.base import Backend
from .batch import Batch, Limits
from .errors import RequestError
from .models import Family
from .sampling import Sampler
from .tensors import Floats, TensorSource


class Stage:
    """Reads only the tensors of its own layers. One thread uses it at a time."""

    def __init__(self, family: Family, layers: range, backend: Backend, source: TensorSource, limits: Limits) -> None:
        self.layers = layers
        self.limits = limits
        self._vocabulary = family.vocabulary
        self._program = family.program(layers)
        self._executable = backend.compile(self._program, source, limits)
        self._samplers: dict[int, Sampler] = {}

    @property
    def is_last(self) -> bool:
        return self._program.gives_logits

    def forward(self, batch: Batch, hidden: Floats | None = None) -> Floats:
        """Hidden states [rows, width] or, on the last stage, logits [outputs, vocabulary].

        The result is valid until the next call.
        """
        batch.check(self.limits, self._vocabulary)
        if self._program.input is not None:
            width = self._program.input.width
            if hidden is None or hidden.dtype != np.float32 or hidden.size != batch.rows * width:
                raise RequestError("a step's hidden states do not match its rows")
            hidden = hidden.reshape(batch.rows, width)
        return self._executable.run(batch, hidden)

    def begin_sampling(self, sequence: int, sampler: Sampler) -> None:
        self._samplers[sequence] = sampler

    def end_sampling(self, sequences: Iterable[int]) -> None:
        for sequence in sequences:
            self._samplers.pop(sequence, None)

    def sample(self, batch: Batch, logits: Floats) -> list[int]:
        """A token for each row of `logits`."""
        sequences = batch.sequences.repeat(batch.outputs).tolist()
        if not all(sequence in self._samplers for sequence in sequences):
            raise RequestError("a step asks for a token of a sequence that has no sampler")
        return [self._samplers[sequence].sample(row) for sequence, row in zip(sequences, logits, strict=True)]

    def close(self) -> None:
        self._executable.close()
