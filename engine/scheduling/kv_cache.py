"""The KV cache manager: gives each sequence what it needs in every cache group, and finds its longest cached prefix."""

from collections.abc import Collection
from enum import Enum, auto

from ..graph.batch import Limits
from ..kv_cache.pages import PAGE_TOKENS, CacheCopy, CacheGroup
from ..kv_cache.streaming import Sinks
from .page_pool import Lease, PagePool
from .ring_pool import RingPool
from .sequence import Sequence
from .state_pool import StatePool
from .window_pool import WindowPool

MAX_ITERATIONS = 64  # of a multi-step decode, where pages are scarce or are a ring buffer
_ROOMY_ITERATIONS = 512  # otherwise: each new grant pauses the streams for a trip to the coordinator
_UNSTABLE_TAIL = 8  # tokens at the end of a prompt, which a chat template may write differently in the next turn


class Admission(Enum):
    ADMITTED = auto()
    NO_ROOM = auto()
    ROOM_IS_RESERVED = auto()  # it would fit, but for the pages that multi-step decodes have taken in advance


class KvCacheManager:
    def __init__(
        self, limits: Limits, sinks: Sinks | None, window: int, keeps_prefixes: bool, whole_rows: int = 0
    ) -> None:
        self.pages = (
            RingPool(limits.pages, sinks, keeps_prefixes)
            if sinks
            else PagePool(limits.pages, keeps_prefixes, limits.host_pages)
        )
        self.windows = None
        if limits.window_pages:
            self.windows = WindowPool(limits.window_pages, window, keeps_prefixes, limits.host_window_pages, whole_rows)
        self.states = StatePool(limits.states, keeps_prefixes) if limits.states else None
        self._keeps_prefixes, self._is_ring = keeps_prefixes, sinks is not None
        self._state_copies: list[CacheCopy] = []

    @property
    def can_take_back_drafts(self) -> bool:
        """Keys of wrong draft tokens are simply overwritten, but a recurrent state needs a slot for a backup."""
        return not self.states or self.states.available > 0

    def cached_length(self, sequence: Sequence) -> int:
        """At most so many of its tokens need not be computed."""
        if sequence.is_scored or not self._keeps_prefixes:
            return 0
        return self.pages.cached_length(sequence.labels, sequence.cache_salt)

    def admit(self, sequence: Sequence, running: Collection[Sequence]) -> Admission:
        if self.states and not self.states.available:
            return Admission.NO_ROOM
        tokens, salt = sequence.labels, sequence.cache_salt
        cached, reusable, snapshot = self._longest_prefix(sequence)
        # Each sequence that runs may soon need another page.
        missing = [pool.pages_needed(tokens, reusable, salt) + len(running) - pool.available for pool in self._pools]
        if max(missing) > 0:
            reserved = (
                sum(pool.surplus(self._leases(other)[group], len(other.tokens)) for other in running)
                for group, pool in enumerate(self._pools)
            )
            is_reserved = all(short <= surplus for short, surplus in zip(missing, reserved, strict=True))
            return Admission.ROOM_IS_RESERVED if is_reserved else Admission.NO_ROOM
        sequence.lease = self.pages.lease(tokens, reusable, salt)
        sequence.window_lease = self.windows.lease(tokens, reusable, salt) if self.windows else Lease()
        sequence.sent = reused = sequence.lease.reused
        # Where it parts from a cached text, others may too. And its next turn will share all but its tail.
        sequence.resume_points = (cached, len(tokens) - _UNSTABLE_TAIL, len(tokens))
        if self.states:
            sequence.state, sequence.has_overrun = self.states.take(), False
            if snapshot is not None and reused and snapshot != sequence.state:
                self._state_copies.append(CacheCopy(CacheGroup.STATE, snapshot, sequence.state))
            points = {at // PAGE_TOKENS * PAGE_TOKENS for at in sequence.resume_points[:2]}
            # From within a tile, the next turn would have to encode it again.
            points = {tile.end if (tile := sequence.tile_at(at)) and at > tile.start else at for at in points}
            sequence.checkpoints = sorted(at for at in points if reused < at < len(tokens) and self._keeps_prefixes)
        return Admission.ADMITTED

    def begin_chunk(self, sequence: Sequence, rows: int) -> int:
        """Makes room for up to so many more rows of a prompt, and returns for how many."""
        if self.states and sequence.state is not None and sequence.checkpoints[:1] == [sequence.sent]:
            slot = self.states.snapshot(sequence.labels[: sequence.checkpoints.pop(0)], sequence.cache_salt)
            if slot is not None:
                self._state_copies.append(CacheCopy(CacheGroup.STATE, sequence.state, slot))
        end = min(sequence.sent + rows, len(sequence.tokens), *sequence.checkpoints)
        if self.windows:
            lease = sequence.window_lease
            end = min(end, self.windows.reach(lease) + self.windows.room(lease) * PAGE_TOKENS)
            self.windows.extend(lease, end)
        return end - sequence.sent

    def extend(self, sequence: Sequence, length: int) -> bool:
        """Whether it now has room for `length` tokens."""
        return self.pages.extend(sequence.lease, length) and (
            not self.windows or self.windows.extend(sequence.window_lease, length)
        )

    def reserve_iterations(self, group: list[Sequence], running: int, may_reserve: bool) -> int:
        """How many tokens the group can decode in one step, with pages taken in advance if there are plenty."""
        available = min(pool.available for pool in self._pools)
        roomy = 0 if self._is_ring else available // (2 * running) * PAGE_TOKENS
        left = (sequence.max_length - len(sequence.tokens) for sequence in group)
        iterations = min(max(MAX_ITERATIONS, roomy), _ROOMY_ITERATIONS, *left)
        if may_reserve and available >= running * (MAX_ITERATIONS // PAGE_TOKENS + 1):
            for sequence in group:
                self.extend(sequence, len(sequence.tokens) - 1 + iterations)
        reaches = (
            pool.reach(lease) + 1 - len(sequence.tokens)
            for sequence in group
            for pool, lease in zip(self._pools, self._leases(sequence), strict=False)
        )
        return min(iterations, *reaches)

    def back_up_state(self, sequence: Sequence) -> None:
        """Before its draft tokens are verified."""
        if self.states and sequence.state is not None:
            sequence.backup = self.states.take()
            self._state_copies.append(CacheCopy(CacheGroup.STATE, sequence.state, sequence.backup))

    def end_drafts(self, sequence: Sequence, start: int, end: int) -> None:
        """After a chunk from `start` to `end`. If a draft token was wrong, a state goes back to before the chunk."""
        if self.states and sequence.state is not None and sequence.backup is not None:
            if sequence.sent != end:
                sequence.state, sequence.backup, sequence.sent = sequence.backup, sequence.state, start
            self.states.release(sequence.backup)
            sequence.backup = None

    def take_copies(self) -> list[CacheCopy]:
        """They must reach the stages, in this order, before any more pages are used."""
        copies = [
            CacheCopy(CacheGroup(group), *ends) for group, pool in enumerate(self._pools) for ends in pool.take_copies()
        ]
        copies, self._state_copies = copies + self._state_copies, []
        return copies

    def publish(self, sequence: Sequence) -> None:
        """Offers what it has sent to other sequences, and lets go of what has left its window."""
        self.pages.publish(sequence.lease, sequence.labels, sequence.sent)
        if self.windows:
            self.windows.publish(sequence.window_lease, sequence.labels, sequence.sent)
            if sequence.backup is None:  # or it may have to go back
                self.windows.slide(sequence.window_lease, sequence.sent, sequence.resume_points)

    def trim(self, sequence: Sequence) -> None:
        """Takes back what it had in advance. None of its steps may be in flight."""
        self.pages.trim(sequence.lease, len(sequence.tokens))
        if self.windows:
            self.windows.trim(sequence.window_lease, len(sequence.tokens))
            self.publish(sequence)

    def release(self, sequence: Sequence) -> None:
        """What it has computed stays in the prefix cache."""
        for pool, lease in zip(self._pools, self._leases(sequence), strict=False):
            pool.release(lease, sequence.labels, sequence.sent)
        if self.states and sequence.state is not None:
            seen = [] if sequence.has_overrun else sequence.labels[: sequence.sent]
            self.states.release(sequence.state, seen, sequence.cache_salt)

    @property
    def _pools(self) -> list[PagePool | RingPool]:
        """By cache group."""
        return [self.pages, self.windows] if self.windows else [self.pages]

    def _leases(self, sequence: Sequence) -> tuple[Lease, Lease]:
        return sequence.lease, sequence.window_lease

    def _longest_prefix(self, sequence: Sequence) -> tuple[int, int | None, int | None]:
        """(the tokens that the full group has, how many of them every group has, the snapshot of the state there)"""
        if sequence.is_scored:
            return 0, 0, None
        if not (self.windows or self.states):
            return 0, None, None
        tokens, salt = sequence.labels, sequence.cache_salt
        cached = length = self.cached_length(sequence)
        while True:
            in_windows, snapshot = self.windows.longest_prefix(tokens[:length], salt) if self.windows else length, None
            length = in_windows
            if self.states:
                length, snapshot = self.states.longest_prefix(tokens[:in_windows], salt)
            if length == in_windows or not self.windows:
                return cached, length, snapshot
