"""Decides what each step computes: continuous batching with chunked prefill. No sockets, clocks or tensors.

Stages run steps in the order they were sent, so a step may rely on whatever earlier steps write. The exception is a
step with several laps, which goes round the ring by itself: its pages stay untouched until its final result.
"""

from bisect import insort
from itertools import count
from operator import attrgetter
from typing import NamedTuple, Protocol

from ..engine.batch import NO_TOKEN, PAGE_TOKENS, Chunk, Limits
from ..engine.sinks import Sinks
from ..engine.units import ceil_div
from .pages import PagePool
from .rings import RingPool
from .states import StatePool
from .steps import Sequence, Step

MAX_SETUP_BYTES = 8 << 20  # of samplers that one step sets up, unless it has only one
MAX_LAPS = 64  # where pages are scarce, or are a ring
_ROOMY_LAPS = 512  # otherwise: each new grant pauses the streams for a trip to the coordinator
_CHUNKS_PER_STAGE = 10  # a prompt cut this finely keeps the ring full for about nine tenths of its prefill
_MOST_REPEATED_ROWS = 8  # that a recurrent sequence feeds again after wrong guesses, before it takes a step without
_UNSTABLE_TAIL = 8  # tokens at the end of a prompt, which a chat template may write differently in the next turn


_arrival = attrgetter("arrival")


class Drafter(Protocol):
    def would_guess(self, sequence: Sequence, streams: int) -> int: ...

    def guess(self, sequence: Sequence, streams: int) -> list[int] | None:
        """None if the guesses are still being made."""
        ...


class Shape(NamedTuple):
    """The pipeline, as far as scheduling cares."""

    stages: int
    limits: Limits
    efficient_rows: int
    sinks: Sinks | None = None


class Scheduler:
    def __init__(self, shape: Shape, keeps_prefixes: bool = True, drafter: Drafter | None = None) -> None:
        self.pool = (
            RingPool(shape.limits.pages, shape.sinks, keeps_prefixes)
            if shape.sinks
            else PagePool(shape.limits.pages, keeps_prefixes, shape.limits.host_pages)
        )
        self.computed_tokens = self.guessed_tokens = self.accepted_guesses = 0
        self._drafter = drafter
        self.states = StatePool(shape.limits.states, keeps_prefixes) if shape.limits.states else None
        self.waiting: list[Sequence] = []  # the oldest first
        self.running: list[Sequence] = []  # likewise
        self.in_flight: dict[int, Step] = {}
        self.limits = shape.limits
        self._shape, self._keeps_prefixes = shape, keeps_prefixes
        self._step_ids, self._sequence_ids, self._arrivals = count(1), count(1), count(1)
        self._ended: list[int] = []
        self._was_overtaken = False  # the oldest prompt, in the latest step that had any
        self._wants_reserved = False  # a waiting prompt would fit, but for the pages that are reserved for laps

    def add(self, sequence: Sequence) -> None:
        sequence.steps_in_flight, sequence.has_sampler, sequence.backup = 0, False, None
        sequence.arrival = next(self._arrivals)
        self._wait(sequence)

    def finish(self, sequence: Sequence) -> None:
        """Ends a sequence, wherever it is. What it has computed stays in the prefix cache."""
        sequence.is_finished = True
        if sequence in self.waiting:
            self.waiting.remove(sequence)
        elif sequence in self.running and not sequence.steps_in_flight:
            self._retire(sequence)

    def next_step(self) -> Step | None:
        """Call until it returns None, whenever anything has changed."""
        # One step more than there are stages lets each stage receive while it computes.
        if len(self.in_flight) > self._shape.stages:
            return None
        step = Step(0)
        decoding, is_short_of_pages = self._decode_group()
        self._add_prefill(step, decoding, may_admit=not is_short_of_pages)
        if not step.chunks and (not decoding or len(self.in_flight) >= self._shape.stages):
            return None
        # Guesses fill an idle pipeline. Beside a prompt, or with pages running out, they would only be in the way.
        guesses = {} if step.chunks or is_short_of_pages else self._guesses(step, decoding)
        if guesses is None:
            return None
        if not (step.chunks or guesses or is_short_of_pages):
            step.laps = self._reserve_laps(decoding)
        for sequence in decoding:
            self._add_chunk(step, sequence, len(sequence.tokens) - sequence.sent, guesses.get(sequence, []))
        step.copies = self.pool.take_copies()
        for sequence in step.members:  # only now: a page must not be copied by the step that writes it
            self.pool.publish(sequence.lease, sequence.tokens, sequence.sent)
        step.id, step.end_sampling, self._ended = next(self._step_ids), self._ended, []
        self.in_flight[step.id] = step
        return step

    def recalls(self) -> list[int]:
        """Steps whose laps should end now, because their members could be grouped better, guess, or have finished."""
        lapping = [step for step in self.in_flight.values() if step.laps > 1 and not step.is_recalled]
        if not lapping:
            return []
        others_wait = self._wants_reserved or any(
            sequence.is_ready_to_decode or not (sequence.has_sampler or sequence.is_finished)
            for sequence in self.running
        )
        recalled = [step for step in lapping if others_wait or any(map(self._should_stop_lapping, step.members))]
        for step in recalled:
            step.is_recalled = True
        return [step.id for step in recalled]

    def complete(self, step_id: int, tokens: list[int], is_final: bool) -> list[tuple[Sequence, int]]:
        """Takes the result of one lap. Returns the new tokens, without those that lie past a sequence's end."""
        step = self.in_flight[step_id]
        for sequence in step.members if not is_final else ():
            sequence.has_overrun |= sequence.is_finished
        drawn = [pair for pair in zip(step.sampled, tokens, strict=True) if pair[1] != NO_TOKEN]
        accepted = [pair for pair in drawn if not pair[0].is_finished]
        for sequence, token in accepted:
            sequence.tokens.append(token)
            # All but the newest are in the cache, and unless this lap is final, the last stage has sent that round.
            sequence.sent = len(sequence.tokens) - is_final
            sequence.is_finished = len(sequence.tokens) >= sequence.max_length
        self.computed_tokens += 0 if is_final else len(tokens)
        if step.guesses:
            self.accepted_guesses += len(drawn) - len(step.members)
            self._take_back_guesses(step)
        if is_final:
            del self.in_flight[step_id]
            for sequence in step.members:
                sequence.steps_in_flight -= 1
                if sequence.is_finished and not sequence.steps_in_flight:
                    self._retire(sequence)
                elif not sequence.steps_in_flight:
                    self.pool.trim(sequence.lease, len(sequence.tokens))
        return accepted

    def _wait(self, sequence: Sequence) -> None:
        sequence.uncached = len(sequence.tokens) - self.pool.cached_length(sequence.tokens, sequence.cache_salt)
        insort(self.waiting, sequence, key=_arrival)

    def _should_stop_lapping(self, sequence: Sequence) -> bool:
        drafter = self._drafter if sequence.may_guess and (not self.states or self.states.available) else None
        return sequence.is_finished or bool(drafter and drafter.would_guess(sequence, len(self.running)))

    def _guesses(self, step: Step, group: list[Sequence]) -> dict[Sequence, list[int]] | None:
        if not self._drafter:
            return {}
        offers = {
            sequence: self._drafter.guess(sequence, len(self.running)) for sequence in group if sequence.may_guess
        }
        if None in offers.values():
            return None
        guesses = {}
        room = min(self.limits.sequences - len(group), self.limits.rows - _unsent(group))
        for sequence, offer in offers.items():
            offer = (offer or [])[: min(room, sequence.max_length - len(sequence.tokens) - 1)]
            can_take_back = not self.states or (self.states.available and _unsent([sequence]) <= _MOST_REPEATED_ROWS)
            if offer and can_take_back and self.pool.extend(sequence.lease, len(sequence.tokens) + len(offer)):
                guesses[sequence], room = offer, room - len(offer)
                if self.states and sequence.state is not None:
                    sequence.backup = self.states.take()
                    step.state_copies.append((sequence.state, sequence.backup))
        return guesses

    def _take_back_guesses(self, step: Step) -> None:
        """Keys of wrong guesses are simply overwritten. A state goes back to before the step, and repeats the rest."""
        for sequence, chunk in zip(step.members, step.chunks, strict=True):
            if self.states and sequence.state is not None and sequence.backup is not None:
                if sequence.sent != chunk.position + len(chunk.tokens):
                    sequence.state, sequence.backup, sequence.sent = sequence.backup, sequence.state, chunk.position
                self.states.release(sequence.backup)
                sequence.backup = None

    def _decode_group(self) -> tuple[list[Sequence], bool]:
        """A stage's share of the decoding sequences, each with a page for its token; and whether pages ran out."""
        size = ceil_div(sum(sequence.has_sampler for sequence in self.running), self._shape.stages)
        group: list[Sequence] = []
        is_short, rows = False, 0
        for sequence in list(self.running):
            if len(group) == size or (sequence.is_ready_to_decode and rows + _unsent([sequence]) > self.limits.rows):
                break
            # The youngest gives way, so that the oldest always finishes. If it is in flight, that has to wait.
            while sequence.is_ready_to_decode and not self.pool.extend(sequence.lease, len(sequence.tokens)):
                is_short = True
                if self.running[-1].steps_in_flight:
                    return group, True
                self._retire(youngest := self.running[-1])
                self._wait(youngest)
            if sequence.is_ready_to_decode:
                group.append(sequence)
                rows += _unsent([sequence])
        return group, is_short

    def _add_prefill(self, step: Step, decoding: list[Sequence], may_admit: bool) -> None:
        """The shortest prompts go first, but the oldest never sits out two steps in a row."""
        self._wants_reserved = False
        left = {s: len(s.tokens) - s.sent for s in self.running if not s.has_sampler and not s.is_finished}
        if may_admit and len(self.running) < self.limits.sequences:
            left |= {sequence: sequence.uncached for sequence in self.waiting}
        if not left:
            return
        oldest, rows = min(left, key=_arrival), min(self._chunk_rows(), self.limits.rows - _unsent(decoding))
        for sequence in sorted(left, key=lambda s: (not (self._was_overtaken and s is oldest), left[s], s.arrival)):
            # A prompt that has overtaken this one would otherwise wait for a whole chunk of it after all.
            is_in_the_way = left[sequence] > rows and any(one.arrival > sequence.arrival for one in step.members)
            setups = sum(one.setup_bytes for one in step.begin_sampling)
            if rows <= 0 or is_in_the_way or (setups and setups + sequence.setup_bytes > MAX_SETUP_BYTES):
                break
            if sequence not in self.running and not (may_admit and self._admit(step, sequence)):
                # Others may pass the oldest only while it waits for still older ones, so its wait has an end.
                may_admit &= sequence is oldest and any(one.arrival < oldest.arrival for one in self.running)
                continue
            self._snapshot_if_due(step, sequence)
            taken = min(rows, min([len(sequence.tokens), *sequence.checkpoints]) - sequence.sent)
            self._add_chunk(step, sequence, taken, [])
            rows -= taken
        self._was_overtaken = oldest not in step.members

    def _chunk_rows(self) -> int:
        """Large chunks are efficient. Small ones fill the ring sooner, and keep other answers flowing."""
        stages, limits, efficient_rows, _ = self._shape
        if any(sequence.has_sampler and not sequence.is_finished for sequence in self.running):
            return efficient_rows
        if stages == 1:
            return limits.rows
        pending = sum(len(sequence.tokens) for sequence in (*self.running, *self.waiting))
        return max(1, pending // (_CHUNKS_PER_STAGE * stages * efficient_rows)) * efficient_rows

    def _admit(self, step: Step, sequence: Sequence) -> bool:
        if len(self.running) >= self.limits.sequences or (self.states and not self.states.available):
            return False
        tokens, salt = sequence.tokens, sequence.cache_salt
        cached, reusable, snapshot = 0, None, None
        if self.states:
            cached = self.pool.cached_length(tokens, salt)
            reusable, snapshot = self.states.longest_prefix(tokens[:cached], salt)
        # Each sequence that runs may soon need another page.
        missing = self.pool.pages_needed(tokens, reusable, salt) + len(self.running) - self.pool.available
        if missing > 0:
            self._wants_reserved |= missing <= sum(self.pool.surplus(s.lease, len(s.tokens)) for s in self.running)
            return False
        self.waiting.remove(sequence)
        lease = self.pool.lease(tokens, reusable, salt)
        sequence.id, sequence.lease, sequence.sent = next(self._sequence_ids) % 2**31, lease, lease.reused
        if sequence.reused is None:
            sequence.reused = lease.reused
        if self.states:
            sequence.state, sequence.has_overrun = self.states.take(), False
            if snapshot is not None and lease.reused and snapshot != sequence.state:
                step.state_copies.append((snapshot, sequence.state))
            # Where it parts from a cached text, others may too. And its next turn will share all but its tail.
            points = {at // PAGE_TOKENS * PAGE_TOKENS for at in (cached, len(tokens) - _UNSTABLE_TAIL)}
            sequence.checkpoints = sorted(at for at in points if at > lease.reused and self._keeps_prefixes)
        insort(self.running, sequence, key=_arrival)
        return True

    def _snapshot_if_due(self, step: Step, sequence: Sequence) -> None:
        if self.states and sequence.state is not None and sequence.checkpoints[:1] == [sequence.sent]:
            slot = self.states.snapshot(sequence.tokens[: sequence.checkpoints.pop(0)], sequence.cache_salt)
            if slot is not None:
                step.state_copies.append((sequence.state, slot))

    def _add_chunk(self, step: Step, sequence: Sequence, rows: int, guesses: list[int]) -> None:
        start, end = sequence.sent, sequence.sent + rows
        needs_output = end == len(sequence.tokens)
        step.members.append(sequence)
        tokens, pages = sequence.tokens[start:end] + guesses, sequence.lease.pages[:]
        outputs = needs_output + len(guesses)
        step.chunks.append(Chunk(sequence.id, tokens, start, pages, outputs, sequence.state, sequence.adapter))
        step.guesses += len(guesses)
        self.guessed_tokens += len(guesses)
        self.computed_tokens += len(tokens)
        sequence.sent, sequence.steps_in_flight = end, sequence.steps_in_flight + 1
        if needs_output and not sequence.has_sampler:
            sequence.has_sampler = True
            step.begin_sampling.append(sequence)

    def _reserve_laps(self, group: list[Sequence]) -> int:
        roomy = 0 if self._shape.sinks else self.pool.available // (2 * len(self.running)) * PAGE_TOKENS
        laps = min(
            max(MAX_LAPS, roomy), _ROOMY_LAPS, *(sequence.max_length - len(sequence.tokens) for sequence in group)
        )
        if not self._wants_reserved and self.pool.available >= len(self.running) * (MAX_LAPS // PAGE_TOKENS + 1):
            for sequence in group:
                self.pool.extend(sequence.lease, len(sequence.tokens) - 1 + laps)
        return min(laps, *(self.pool.reach(sequence.lease) + 1 - len(sequence.tokens) for sequence in group))

    def _retire(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.lease, sequence.tokens, sequence.sent)
        if self.states and sequence.state is not None:
            seen = [] if sequence.has_overrun else sequence.tokens[: sequence.sent]
            self.states.release(sequence.state, seen, sequence.cache_salt)
        if sequence.has_sampler:
            self._ended.append(sequence.id)
        sequence.has_sampler = False


def _unsent(sequences: list[Sequence]) -> int:
    return sum(len(sequence.tokens) - sequence.sent for sequence in sequences)
