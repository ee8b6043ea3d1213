"""Decides what each step computes: continuous batching with chunked prefill. No sockets, clocks or tensors.

Stages run steps in the order they were sent, so a step may rely on whatever earlier steps write. The exception is a
step with several laps, which goes round the ring by itself: its pages stay untouched until its final result.
"""

from collections import deque
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

from ..engine.batch import PAGE_TOKENS, Chunk, Limits
from ..engine.units import ceil_div
from .pages import Lease, PagePool
from .states import StatePool

MAX_LAPS = 64
_CHUNKS_PER_STAGE = 10  # a prompt cut this finely keeps the ring full for about nine tenths of its prefill
_UNSTABLE_TAIL = 8  # tokens at the end of a prompt, which a chat template may write differently in the next turn


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then the answer so far
    max_length: int
    owner: Any = None
    is_finished: bool = False
    reused: int | None = None  # prompt tokens found in the prefix cache
    # The rest holds while it is running, and starts afresh after a preemption or a new plan.
    id: int = 0
    lease: Lease = field(default_factory=Lease)
    sent: int = 0  # tokens that steps have carried
    steps_in_flight: int = 0
    has_sampler: bool = False
    # With recurrent layers:
    state: int | None = None  # its slot
    checkpoints: list[int] = field(default_factory=list)  # positions still to be snapshotted, in order
    has_overrun: bool = False  # laps have taken its state past the tokens that it kept

    @property
    def is_ready_to_decode(self) -> bool:
        return self.has_sampler and not self.steps_in_flight


@dataclass
class Step:
    id: int
    members: list[Sequence] = field(default_factory=list)
    chunks: list[Chunk] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)
    state_copies: list[tuple[int, int]] = field(default_factory=list)
    begin_sampling: list[Sequence] = field(default_factory=list)
    end_sampling: list[int] = field(default_factory=list)
    laps: int = 1
    is_recalled: bool = False

    @property
    def sampled(self) -> list[Sequence]:
        return [sequence for sequence, chunk in zip(self.members, self.chunks, strict=True) if chunk.outputs]


class Shape(NamedTuple):
    """The pipeline, as far as scheduling cares."""

    stages: int
    limits: Limits
    efficient_rows: int


class Scheduler:
    def __init__(self, shape: Shape, keeps_prefixes: bool = True) -> None:
        self.pool = PagePool(shape.limits.pages, keeps_prefixes)
        self.states = StatePool(shape.limits.states, keeps_prefixes) if shape.limits.states else None
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # the oldest first
        self.in_flight: dict[int, Step] = {}
        self.limits = shape.limits
        self._shape, self._keeps_prefixes = shape, keeps_prefixes
        self._step_ids, self._sequence_ids = count(1), count(1)
        self._ended: list[int] = []

    def add(self, sequence: Sequence) -> None:
        sequence.steps_in_flight, sequence.has_sampler = 0, False
        self.waiting.append(sequence)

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
        if not step.chunks:
            if not decoding or len(self.in_flight) >= self._shape.stages:
                return None
            step.laps = 1 if is_short_of_pages else self._reserve_laps(decoding)
        for sequence in decoding:
            self._add_chunk(step, sequence, 1)
        for sequence in step.members:  # only now: a page must not be copied by the step that writes it
            self.pool.publish(sequence.lease, sequence.tokens, sequence.sent)
        step.id, step.end_sampling, self._ended = next(self._step_ids), self._ended, []
        self.in_flight[step.id] = step
        return step

    def recalls(self) -> list[int]:
        """Steps whose laps should end now, because their members could be grouped better or have finished."""
        lapping = [step for step in self.in_flight.values() if step.laps > 1 and not step.is_recalled]
        if not lapping:
            return []
        others_wait = any(
            sequence.is_ready_to_decode or not (sequence.has_sampler or sequence.is_finished)
            for sequence in self.running
        )
        recalled = [step for step in lapping if others_wait or any(member.is_finished for member in step.members)]
        for step in recalled:
            step.is_recalled = True
        return [step.id for step in recalled]

    def complete(self, step_id: int, tokens: list[int], is_final: bool) -> list[tuple[Sequence, int]]:
        """Takes the result of one lap. Returns the new tokens, without those that lie past a sequence's end."""
        step = self.in_flight[step_id]
        for sequence in step.members if not is_final else ():
            sequence.has_overrun |= sequence.is_finished
        accepted = [pair for pair in zip(step.sampled, tokens, strict=True) if not pair[0].is_finished]
        for sequence, token in accepted:
            sequence.tokens.append(token)
            sequence.sent += not is_final  # the last stage has sent it round already
            sequence.is_finished = len(sequence.tokens) >= sequence.max_length
        if is_final:
            del self.in_flight[step_id]
            for sequence in step.members:
                sequence.steps_in_flight -= 1
                if sequence.is_finished and not sequence.steps_in_flight:
                    self._retire(sequence)
        return accepted

    def _decode_group(self) -> tuple[list[Sequence], bool]:
        """A stage's share of the decoding sequences, each with a page for its token; and whether pages ran out."""
        size = ceil_div(sum(sequence.has_sampler for sequence in self.running), self._shape.stages)
        group: list[Sequence] = []
        is_short = False
        for sequence in list(self.running):
            if len(group) == size:
                break
            # The youngest gives way, so that the oldest always finishes. If it is in flight, that has to wait.
            while sequence.is_ready_to_decode and not self.pool.extend(sequence.lease, len(sequence.tokens)):
                is_short = True
                if self.running[-1].steps_in_flight:
                    return group, True
                self.waiting.appendleft(self.running[-1])
                self._retire(self.running[-1])
            if sequence.is_ready_to_decode:
                group.append(sequence)
        return group, is_short

    def _add_prefill(self, step: Step, decoding: list[Sequence], may_admit: bool) -> None:
        prefilling = deque(seq for seq in self.running if not seq.has_sampler and not seq.is_finished)
        rows = min(self._chunk_rows(), self.limits.rows - len(decoding))
        while rows > 0 and (prefilling or (may_admit and self._admit(step, prefilling))):
            sequence = prefilling.popleft()
            self._snapshot_if_due(step, sequence)
            taken = min(rows, min([len(sequence.tokens), *sequence.checkpoints]) - sequence.sent)
            self._add_chunk(step, sequence, taken)
            rows -= taken

    def _chunk_rows(self) -> int:
        """Large chunks are efficient. Small ones fill the ring sooner, and keep other answers flowing."""
        stages, limits, efficient_rows = self._shape
        if any(sequence.has_sampler and not sequence.is_finished for sequence in self.running):
            return efficient_rows
        if stages == 1:
            return limits.rows
        pending = sum(len(sequence.tokens) for sequence in (*self.running, *self.waiting))
        return max(1, pending // (_CHUNKS_PER_STAGE * stages * efficient_rows)) * efficient_rows

    def _admit(self, step: Step, prefilling: deque[Sequence]) -> bool:
        if not self.waiting or len(self.running) >= self.limits.sequences:
            return False
        tokens, cached, reusable, snapshot = self.waiting[0].tokens, 0, None, None
        if self.states:
            if not self.states.available:
                return False
            cached = self.pool.cached_length(tokens)
            reusable, snapshot = self.states.longest_prefix(tokens[:cached])
        lease = self.pool.lease(tokens, len(self.running), reusable)  # each that is running may soon need a page
        if lease is None:
            return False
        sequence = self.waiting.popleft()
        sequence.id, sequence.lease, sequence.sent = next(self._sequence_ids) % 2**31, lease, lease.reused
        if sequence.reused is None:
            sequence.reused = lease.reused
        if lease.copy:
            step.copies.append(lease.copy)
        if self.states:
            sequence.state, sequence.has_overrun = self.states.take(), False
            if snapshot is not None and snapshot != sequence.state:
                step.state_copies.append((snapshot, sequence.state))
            # Where it parts from a cached text, others may too. And its next turn will share all but its tail.
            points = {at // PAGE_TOKENS * PAGE_TOKENS for at in (cached, len(tokens) - _UNSTABLE_TAIL)}
            sequence.checkpoints = sorted(at for at in points if at > lease.reused and self._keeps_prefixes)
        self.running.append(sequence)
        prefilling.append(sequence)
        return True

    def _snapshot_if_due(self, step: Step, sequence: Sequence) -> None:
        if self.states and sequence.state is not None and sequence.checkpoints[:1] == [sequence.sent]:
            slot = self.states.snapshot(sequence.tokens[: sequence.checkpoints.pop(0)])
            if slot is not None:
                step.state_copies.append((sequence.state, slot))

    def _add_chunk(self, step: Step, sequence: Sequence, rows: int) -> None:
        start, end = sequence.sent, sequence.sent + rows
        needs_output = end == len(sequence.tokens)
        step.members.append(sequence)
        tokens, pages = sequence.tokens[start:end], sequence.lease.pages[:]
        step.chunks.append(Chunk(sequence.id, tokens, start, pages, needs_output, sequence.state))
        sequence.sent, sequence.steps_in_flight = end, sequence.steps_in_flight + 1
        if needs_output and not sequence.has_sampler:
            sequence.has_sampler = True
            step.begin_sampling.append(sequence)

    def _reserve_laps(self, group: list[Sequence]) -> int:
        laps = min(MAX_LAPS, *(sequence.max_length - len(sequence.tokens) for sequence in group))
        if self.pool.available >= len(self.running) * (MAX_LAPS // PAGE_TOKENS + 1):
            for sequence in group:
                self.pool.extend(sequence.lease, sequence.sent + laps)
        return min(laps, *(len(sequence.lease.pages) * PAGE_TOKENS - sequence.sent for sequence in group))

    def _retire(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self.pool.release(sequence.lease, sequence.tokens, sequence.sent)
        if self.states and sequence.state is not None:
            self.states.release(sequence.state, [] if sequence.has_overrun else sequence.tokens[: sequence.sent])
        if sequence.has_sampler:
            self._ended.append(sequence.id)
        sequence.has_sampler = False
