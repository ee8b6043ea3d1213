"""What the scheduler works on."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

from ..engine.batch import Chunk
from .pages import Lease


@dataclass(eq=False)
class Sequence:
    tokens: list[int]  # the prompt, then the answer so far
    max_length: int
    owner: Any = None
    is_finished: bool = False
    reused: int | None = None  # prompt tokens found in the prefix cache
    adapter: int = 0
    tenant: str = ""  # stands for the API key of its request
    may_guess: bool = True
    options_bytes: int = 0  # of its grammar and logit bias, which travel with the step that sets its sampler up
    arrival: int = 0  # its place among all that the scheduler was given
    uncached: int = 0  # tokens that the prefix cache lacked when it began to wait
    # The rest holds while it is running, and starts afresh after a preemption or a new plan.
    id: int = 0
    lease: Lease = field(default_factory=Lease)
    sent: int = 0  # tokens that steps have carried
    steps_in_flight: int = 0
    has_sampler: bool = False
    # With recurrent layers:
    state: int | None = None  # its slot
    backup: int | None = None  # while guesses are checked, a slot with the state from before them
    checkpoints: list[int] = field(default_factory=list)  # positions still to be snapshotted, in order
    has_overrun: bool = False  # laps have taken its state past the tokens that it kept

    @property
    def cache_salt(self) -> bytes:
        """Only sequences with equal salts share cached tokens. A hit would show one tenant what another has sent."""
        return hashlib.blake2b(f"{self.adapter} {self.tenant}".encode(), digest_size=16).digest()

    @property
    def setup_bytes(self) -> int:
        return self.options_bytes + 4 * len(self.tokens)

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
    guesses: int = 0
    is_recalled: bool = False

    @property
    def sampled(self) -> list[Sequence]:
        """The sequence of each row that needs output."""
        return [member for member, chunk in zip(self.members, self.chunks, strict=True) for _ in range(chunk.outputs)]
