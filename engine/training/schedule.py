"""Which examples each optimizer step takes, and how they are cut into micro-batches."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..units import ceil_div
from .settings import TrainingSettings
from .stage import MicroBatch

_USUAL_BATCH, _ENOUGH_STEPS = 8, 100


class Schedule:
    """It follows from the data and the settings alone, never from the workers."""

    def __init__(self, examples: Sequence[MicroBatch], settings: TrainingSettings) -> None:
        self._examples, self._seed = examples, settings.seed
        spare = len(examples) * settings.epochs // (_ENOUGH_STEPS * settings.grad_accum)
        self.batch_size = settings.batch_size or max(1, min(_USUAL_BATCH, spare))  # little data needs its steps more
        self.step_examples = min(len(examples), self.batch_size * settings.grad_accum)
        self.epoch_steps = ceil_div(len(examples), self.step_examples)
        self.steps = settings.epochs * self.epoch_steps
        self._order = -1, np.zeros(0, np.intp)  # of the latest epoch

    def examples(self, step: int) -> list[MicroBatch]:
        """`step` counts from 1. An epoch's steps differ in size by one example at most."""
        epoch, index = divmod(step - 1, self.epoch_steps)
        if self._order[0] != epoch:
            self._order = epoch, np.random.default_rng([self._seed, epoch + 1]).permutation(len(self._examples))
        start, stop = (at * len(self._examples) // self.epoch_steps for at in (index, index + 1))
        return [self._examples[at] for at in self._order[1][start:stop]]


def micro_batches(examples: Sequence[MicroBatch], most_examples: int, most_tokens: int) -> Iterator[MicroBatch]:
    """In order. An example with more tokens goes alone."""
    start = tokens = 0
    for at, example in enumerate(examples):
        if at > start and (at - start == most_examples or tokens + len(example.tokens) > most_tokens):
            yield MicroBatch.joined(examples[start:at])
            start, tokens = at, 0
        tokens += len(example.tokens)
    yield MicroBatch.joined(examples[start:])
