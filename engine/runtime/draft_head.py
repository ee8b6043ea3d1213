"""Runs a draft head, after a step of the last stage has been sampled."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ..arrays import Floats
from ..backends.base import Executable
from ..errors import NumericError
from ..graph.batch import AXES, NO_TOKEN, Batch
from ..models.draft_head import DraftHead
from ..sampling.drafts import LEAST_CHANCE, draw_draft
from ..sampling.sampler import Sampler

_STORE, _DRAFT = 1, 2  # segments


class HeadRunner:
    def __init__(self, head: DraftHead, executable: Executable, check: Callable[[Batch], None]) -> None:
        self._head, self._executable, self._check = head, executable, check

    def drafts(
        self, batch: Batch, drawn: Sequence[int], samplers: Mapping[int, Sampler], most: int
    ) -> dict[int, list[tuple[int, float]]]:
        """By sequence: up to so many tokens to follow its latest, with confidences. Its pages must reach that far."""
        sequences, logits_after = self.follow(batch, drawn)
        forks = [samplers[sequence].fork() for sequence in sequences]
        made: list[list[tuple[int, float]]] = []
        tokens, chances = [fork.latest[1] for fork in forks], np.ones(len(forks))
        with suppress(NumericError):  # a damaged head drafts nothing
            while forks and len(made) < most and chances.max() >= LEAST_CHANCE:
                made.append(list(map(draw_draft, forks, logits_after(tokens))))
                tokens = [token for token, _ in made[-1]]
                chances *= [confidence for _, confidence in made[-1]]
        return {sequence: [row[at] for row in made] for at, sequence in enumerate(sequences)}

    def follow(self, batch: Batch, drawn: Sequence[int]) -> tuple[list[int], Callable[[list[int]], Floats]]:
        """Fills the head's cache for the step that has just run. `drawn` has a token or NO_TOKEN for each output.

        Returns the sequences that have a new token, and a function that takes a token of each, first that one and then
        its drafts in turn, and gives the logits for the next.
        """
        tokens, outputs = np.roll(batch.tokens, -1), np.flatnonzero(np.array(drawn) != NO_TOKEN)
        tokens[batch.first_rows + batch.counts - 1] = np.maximum(batch.next_tokens, 0)
        tokens[batch.output_rows[outputs]] = np.array(drawn, np.int32)[outputs]
        shifted = replace(batch, tokens=tokens, copies=batch.copies[:0])
        self._check(shifted)
        states = self._executable.run(shifted, None, _STORE)
        latest = dict(zip(batch.row_sequences[batch.output_rows[outputs]].tolist(), outputs.tolist(), strict=True))
        members, outputs = list(latest), list(latest.values())
        inputs = self._inputs(shifted, members, batch.output_rows[outputs], states[outputs])

        def logits_after(given: list[int]) -> Floats:
            rows, state = next(inputs)
            self._check(rows := replace(rows, tokens=np.array(given, np.int32)))
            return self._executable.run(rows, state, _DRAFT)

        return batch.sequences[members].tolist(), logits_after

    def _inputs(
        self, batch: Batch, members: list[int], rows: np.ndarray, states: Floats | None
    ) -> Iterator[tuple[Batch, Floats | None]]:
        """For each draft token, but for the tokens. After the first, the states are on the device."""
        positions, ones = batch.row_positions[rows], np.ones(len(rows), np.int32)
        places = batch.row_places[rows] if self._head.has_cache else (positions + 1).repeat(AXES).reshape(-1, AXES)
        own = {name: getattr(batch, name)[members] for name in ("sequences", "next_tokens", "adapters", "block_table")}
        slots = batch.states[members] if len(batch.states) else batch.states
        batch = replace(batch, **own, counts=ones, outputs=ones, purposes=0 * ones, states=slots, tokens=ones)
        while True:
            yield replace(batch, positions=positions, places=places, token_types=batch.token_types[:0]), states
            positions, places, states = positions + self._head.has_cache, places + self._head.has_cache, None
